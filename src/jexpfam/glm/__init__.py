"""Generalised linear models for any family and link, on one solver and one tuned core."""

from jexpfam.glm import _saving  # noqa: F401 (it registers what is pickled)
from jexpfam.glm._data._design import design
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._fitting._fit import fit
from jexpfam.glm._fitting._formula import fit_formula
from jexpfam.glm._fitting._many import fit_many
from jexpfam.glm._fitting._moderation import moderated_theta
from jexpfam.glm._fitting._path import Path, fit_path
from jexpfam.glm._fitting._stream import fit_stream
from jexpfam.glm._fitting._term_tests import TermTests, term_tests
from jexpfam.glm._inference._anova import Anova, anova
from jexpfam.glm._inference._diagnostics import Diagnostics, diagnostics
from jexpfam.glm._inference._effects import MarginalEffects, marginal_effects
from jexpfam.glm._inference._predict import predict
from jexpfam.glm._inference._profile import profile_intervals
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._wald import WaldTest, wald_test
from jexpfam.glm._loss import log_loss, log_loss_and_grad
from jexpfam.glm._responses._catalogue import (
    beta,
    binomial,
    dirichlet,
    gamma,
    gaussian,
    gaussian_location_scale,
    inverse_gaussian,
    negative_binomial,
    poisson,
    quasi_binomial,
    quasi_poisson,
    softmax,
    tweedie,
)
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._links import Link
from jexpfam.glm._responses._ordinal import ordinal
from jexpfam.glm._responses._response import Response
from jexpfam.glm._responses._zero_inflated import zero_inflated

__all__ = [
    "Anova",
    "Design",
    "Diagnostics",
    "Fit",
    "Likelihood",
    "Link",
    "MarginalEffects",
    "Path",
    "Response",
    "TermTests",
    "WaldTest",
    "anova",
    "beta",
    "binomial",
    "design",
    "diagnostics",
    "dirichlet",
    "fit",
    "fit_formula",
    "fit_many",
    "fit_path",
    "fit_stream",
    "gamma",
    "gaussian",
    "gaussian_location_scale",
    "inverse_gaussian",
    "log_loss",
    "log_loss_and_grad",
    "marginal_effects",
    "moderated_theta",
    "negative_binomial",
    "ordinal",
    "poisson",
    "predict",
    "profile_intervals",
    "quasi_binomial",
    "quasi_poisson",
    "softmax",
    "term_tests",
    "tweedie",
    "wald_test",
    "zero_inflated",
]
