"""Models `p ∝ exp f_θ(x)` whose log partition is intractable, learned through Markov chains."""

from jexpfam.energy._annealing import AnnealingResult, annealed_importance_sampling
from jexpfam.energy._learning import contrastive_loss, fit, log_likelihood_gradient, run_chains
from jexpfam.energy._machines import (
    BoltzmannMachine,
    RestrictedBoltzmannMachine,
    estimate_log_partition,
    fit_boltzmann,
    fit_rbm,
    gibbs_kernel,
    sample,
)

__all__ = [
    "AnnealingResult",
    "BoltzmannMachine",
    "RestrictedBoltzmannMachine",
    "annealed_importance_sampling",
    "contrastive_loss",
    "estimate_log_partition",
    "fit",
    "fit_boltzmann",
    "fit_rbm",
    "gibbs_kernel",
    "log_likelihood_gradient",
    "run_chains",
    "sample",
]
