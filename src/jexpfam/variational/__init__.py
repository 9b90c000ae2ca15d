"""Variational inference: the member of a family that is nearest to an unnormalised density."""

from jexpfam.variational._elbo import elbo
from jexpfam.variational._fit import Approximation, fit

__all__ = ["Approximation", "elbo", "fit"]
