"""Finite mixtures of any exponential family, fitted by expectation maximisation."""

from jexpfam.mixture._fit import Fit, fit
from jexpfam.mixture._model import Mixture, log_prob, responsibilities, sample

__all__ = ["Fit", "Mixture", "fit", "log_prob", "responsibilities", "sample"]
