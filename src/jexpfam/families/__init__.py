"""The catalogue of families. A factory's arguments are the family's fixed quantities."""

from jexpfam.families._boltzmann import boltzmann
from jexpfam.families._bounded import beta, continuous_bernoulli, dirichlet, generalized_dirichlet
from jexpfam.families._chain import chain
from jexpfam.families._conjugate import normal_gamma, normal_wishart
from jexpfam.families._counts import (
    conway_maxwell_poisson,
    geometric,
    logarithmic,
    negative_binomial,
    poisson,
)
from jexpfam.families._directional import von_mises, von_mises_fisher
from jexpfam.families._finite import bernoulli, binomial, categorical, multinomial
from jexpfam.families._gamma import chi, chi_squared, gamma, gamma_known_shape, inverse_gamma
from jexpfam.families._inverse_gaussian import generalized_inverse_gaussian, inverse_gaussian
from jexpfam.families._matrix import inverse_wishart, wishart
from jexpfam.families._multivariate import (
    complex_normal,
    diagonal_normal,
    isotropic_normal,
    multivariate_normal_known_covariance,
)
from jexpfam.families._multivariate_normal import multivariate_normal
from jexpfam.families._positive import exponential, half_normal, pareto, rayleigh, weibull
from jexpfam.families._real import bernoulli_normal, laplace, log_normal, normal, normal_known_scale

__all__ = [
    "bernoulli",
    "bernoulli_normal",
    "beta",
    "binomial",
    "boltzmann",
    "categorical",
    "chain",
    "chi",
    "chi_squared",
    "complex_normal",
    "continuous_bernoulli",
    "conway_maxwell_poisson",
    "diagonal_normal",
    "dirichlet",
    "exponential",
    "gamma",
    "gamma_known_shape",
    "generalized_dirichlet",
    "generalized_inverse_gaussian",
    "geometric",
    "half_normal",
    "inverse_gamma",
    "inverse_gaussian",
    "inverse_wishart",
    "isotropic_normal",
    "laplace",
    "log_normal",
    "logarithmic",
    "multinomial",
    "multivariate_normal",
    "multivariate_normal_known_covariance",
    "negative_binomial",
    "normal",
    "normal_gamma",
    "normal_known_scale",
    "normal_wishart",
    "pareto",
    "poisson",
    "rayleigh",
    "von_mises",
    "von_mises_fisher",
    "weibull",
    "wishart",
]
