"""Hidden Markov models whose states emit from any exponential family."""

from jexpfam.hmm._fit import Fit, fit
from jexpfam.hmm._model import (
    HMM,
    best_path,
    filtered,
    log_prob,
    most_likely_states,
    posterior,
    sample,
)

__all__ = [
    "HMM",
    "Fit",
    "best_path",
    "filtered",
    "fit",
    "log_prob",
    "most_likely_states",
    "posterior",
    "sample",
]
