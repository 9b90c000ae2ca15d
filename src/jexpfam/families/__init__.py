"""The catalogue of families. A factory's arguments are the family's fixed quantities."""

from jexpfam.families._discrete import bernoulli, binomial, categorical, poisson
from jexpfam.families._positive import exponential, gamma
from jexpfam.families._real import (
    multivariate_normal,
    multivariate_normal_known_covariance,
    normal,
    normal_known_scale,
)

__all__ = [
    "bernoulli",
    "binomial",
    "categorical",
    "exponential",
    "gamma",
    "multivariate_normal",
    "multivariate_normal_known_covariance",
    "normal",
    "normal_known_scale",
    "poisson",
]
