"""Models `p ∝ exp f_θ(x)` whose log partition is intractable, fitted without it."""

from jexpfam.energy._annealing import AnnealingResult, annealed_importance_sampling
from jexpfam.energy._learning import contrastive_loss, fit, log_likelihood_gradient, run_chains
from jexpfam.energy._local_fit import LocalEstimate
from jexpfam.energy._machines import (
    BoltzmannMachine,
    RestrictedBoltzmannMachine,
    estimate_log_partition,
    fit_boltzmann,
    fit_rbm,
    gibbs_kernel,
    sample,
)
from jexpfam.energy._pseudo_likelihood import pseudo_likelihood
from jexpfam.energy._score_matching import score_matching

__all__ = [
    "AnnealingResult",
    "BoltzmannMachine",
    "LocalEstimate",
    "RestrictedBoltzmannMachine",
    "annealed_importance_sampling",
    "contrastive_loss",
    "estimate_log_partition",
    "fit",
    "fit_boltzmann",
    "fit_rbm",
    "gibbs_kernel",
    "log_likelihood_gradient",
    "pseudo_likelihood",
    "run_chains",
    "sample",
    "score_matching",
]
