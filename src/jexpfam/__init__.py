"""Exponential families and GLMs on JAX, derived from three functions."""

from jexpfam import (
    bayes,
    energy,
    families,
    glm,
    hmm,
    mixture,
    optim,
    supports,
    testing,
    variational,
)
from jexpfam.core._averaging import expectation
from jexpfam.core._density import (
    in_domain,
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
from jexpfam.core._divergences import (
    bregman_divergence,
    chernoff_information,
    dual_divergence,
    hellinger_distance,
    kl_divergence,
    renyi_divergence,
)
from jexpfam.core._duality import convex_dual, fisher_information_mean, from_mean, log_prob_mean
from jexpfam.core._estimate import Estimate
from jexpfam.core._estimation import fit
from jexpfam.core._expectations import cross_entropy, entropy, mean, variance
from jexpfam.core._family import Family
from jexpfam.core._hooks import Bijection, ClosedForms, Frame, Parameterization
from jexpfam.core._losses import expected_log_loss, log_loss
from jexpfam.core._maximum_entropy import maximum_entropy
from jexpfam.core._sampling import sample
from jexpfam.core._standard import from_standard, to_standard
from jexpfam.core._summary import Summary, summarize
from jexpfam.core._tails import cdf, log_cdf, log_survival, quantile
from jexpfam.core._unconstrained import from_unconstrained, to_unconstrained
from jexpfam.core.combinators._independent import independent
from jexpfam.core.combinators._product import product
from jexpfam.core.combinators._transform import transform
from jexpfam.core.combinators._truncate import truncate
from jexpfam.numerics._packing import pack, unpack
from jexpfam.numerics.saving._format import restore
from jexpfam.numerics.solvers._status import ConvergenceWarning, Status

__version__ = "0.3.0"

__all__ = [
    "Bijection",
    "ClosedForms",
    "ConvergenceWarning",
    "Estimate",
    "Family",
    "Frame",
    "Parameterization",
    "Status",
    "Summary",
    "bayes",
    "bregman_divergence",
    "cdf",
    "chernoff_information",
    "convex_dual",
    "cross_entropy",
    "cumulant",
    "dual_divergence",
    "energy",
    "entropy",
    "expectation",
    "expected_log_loss",
    "families",
    "fisher_information",
    "fisher_information_mean",
    "fisher_vector_product",
    "fit",
    "from_mean",
    "from_standard",
    "from_unconstrained",
    "glm",
    "hellinger_distance",
    "hmm",
    "in_domain",
    "independent",
    "is_minimal",
    "kl_divergence",
    "log_cdf",
    "log_loss",
    "log_partition",
    "log_prob",
    "log_prob_mean",
    "log_survival",
    "maximum_entropy",
    "mean",
    "mixture",
    "optim",
    "pack",
    "product",
    "pullback_fisher",
    "quantile",
    "renyi_divergence",
    "restore",
    "sample",
    "score",
    "score_covariance",
    "sufficient_statistic",
    "summarize",
    "supports",
    "testing",
    "to_mean",
    "to_standard",
    "to_unconstrained",
    "transform",
    "truncate",
    "unpack",
    "variance",
    "variational",
]
