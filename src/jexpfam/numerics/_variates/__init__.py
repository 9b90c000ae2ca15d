"""Random draws for one example that hold at the extremes, and compile to few kernels."""

from jexpfam.numerics._variates._bits import as_threefry, bernoulli, exponential, normal, split
from jexpfam.numerics._variates._counts import (
    Count,
    CountSampler,
    as_integer,
    binomial,
    multinomial,
    poisson,
)
from jexpfam.numerics._variates._gamma import above_zero, dirichlet, gamma
from jexpfam.numerics._variates._inverse_gaussian import inverse_gaussian
from jexpfam.numerics._variates._sphere import polar_angle

__all__ = [
    "Count",
    "CountSampler",
    "above_zero",
    "as_integer",
    "as_threefry",
    "bernoulli",
    "binomial",
    "dirichlet",
    "exponential",
    "gamma",
    "inverse_gaussian",
    "multinomial",
    "normal",
    "poisson",
    "polar_angle",
    "split",
]
