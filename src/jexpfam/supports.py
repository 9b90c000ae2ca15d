"""The sets on which observations lie, for `Family(..., support=...)`."""

from jexpfam.core.supports._constrained import positive_definite, simplex, sphere
from jexpfam.core.supports._entrywise import Support, finite, integers, interval, positive, real

__all__ = [
    "Support",
    "finite",
    "integers",
    "interval",
    "positive",
    "positive_definite",
    "real",
    "simplex",
    "sphere",
]
