"""Finite mixtures of any exponential family, fitted by expectation maximisation."""

from jexpfam.mixture._fit import Fit, fit
from jexpfam.mixture._model import (
    Mixture,
    cdf,
    log_cdf,
    log_prob,
    log_survival,
    quantile,
    responsibilities,
    sample,
)

__all__ = [
    "Fit",
    "Mixture",
    "cdf",
    "fit",
    "log_cdf",
    "log_prob",
    "log_survival",
    "quantile",
    "responsibilities",
    "sample",
]
