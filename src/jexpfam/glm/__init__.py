"""Generalised linear models for any family and link, on one solver and one tuned core."""

from jexpfam.glm._data._design import design
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._fitting._fit import fit
from jexpfam.glm._fitting._many import fit_many
from jexpfam.glm._fitting._path import fit_path
from jexpfam.glm._fitting._path_result import Path
from jexpfam.glm._fitting._stream import fit_stream
from jexpfam.glm._formulas._formula import fit_formula
from jexpfam.glm._inference._anova import Anova, anova
from jexpfam.glm._inference._diagnostics import Diagnostics, diagnostics
from jexpfam.glm._inference._predict import predict
from jexpfam.glm._inference._result import Fit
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
from jexpfam.glm._responses._links import Link
from jexpfam.glm._responses._response import Response

__all__ = [
    "Anova",
    "Design",
    "Diagnostics",
    "Fit",
    "Link",
    "Path",
    "Response",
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
    "negative_binomial",
    "poisson",
    "predict",
    "quasi_binomial",
    "quasi_poisson",
    "softmax",
    "tweedie",
]
