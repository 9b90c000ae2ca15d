"""Conjugate priors for any family: updates, modes, evidence, prediction and posterior draws."""

from jexpfam.bayes._inference import Conjugate, conjugate, log_evidence, log_predictive, sample
from jexpfam.bayes._prior import Prior, mode, prior, update

__all__ = [
    "Conjugate",
    "Prior",
    "conjugate",
    "log_evidence",
    "log_predictive",
    "mode",
    "prior",
    "sample",
    "update",
]
