"""Exponential families and GLMs on JAX, derived from three functions."""

from jexpfam import bayes, energy, families, glm, mixture, optim, supports, testing
from jexpfam.core._density import (
    in_domain,
    log_loss,
    log_partition,
    log_prob,
    score,
    sufficient_statistic,
)
from jexpfam.core._derivatives import (
    cumulant,
    fisher_information,
    fisher_vector_product,
    is_minimal,
    pullback_fisher,
    score_covariance,
    to_mean,
)
from jexpfam.core._divergences import bregman_divergence, dual_divergence, kl_divergence
from jexpfam.core._duality import convex_dual, fisher_information_mean, from_mean, log_prob_mean
from jexpfam.core._entropy import cross_entropy, entropy
from jexpfam.core._estimation import Estimate, fit
from jexpfam.core._family import ClosedForms, Family, Parameterization
from jexpfam.core._maximum_entropy import maximum_entropy
from jexpfam.core._moments import mean, variance
from jexpfam.core._product import product
from jexpfam.core._renyi import chernoff_information, hellinger_distance, renyi_divergence
from jexpfam.core._sampling import sample
from jexpfam.core._standard import from_standard, to_standard
from jexpfam.core._summary import Summary, summarize
from jexpfam.core._transform import transform
from jexpfam.numerics._status import ConvergenceWarning, Status

__all__ = [
    "ClosedForms",
    "ConvergenceWarning",
    "Estimate",
    "Family",
    "Parameterization",
    "Status",
    "Summary",
    "bayes",
    "bregman_divergence",
    "chernoff_information",
    "convex_dual",
    "cross_entropy",
    "cumulant",
    "dual_divergence",
    "energy",
    "entropy",
    "families",
    "fisher_information",
    "fisher_information_mean",
    "fisher_vector_product",
    "fit",
    "from_mean",
    "from_standard",
    "glm",
    "hellinger_distance",
    "in_domain",
    "is_minimal",
    "kl_divergence",
    "log_loss",
    "log_partition",
    "log_prob",
    "log_prob_mean",
    "maximum_entropy",
    "mean",
    "mixture",
    "optim",
    "product",
    "pullback_fisher",
    "renyi_divergence",
    "sample",
    "score",
    "score_covariance",
    "sufficient_statistic",
    "summarize",
    "supports",
    "testing",
    "to_mean",
    "to_standard",
    "transform",
    "variance",
]
