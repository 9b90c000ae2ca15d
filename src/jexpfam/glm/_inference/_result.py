"""The result of a GLM fit."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jexpfam.core._family import Family
from jexpfam.glm._data._inputs import require_aligned_by_response
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._data._running import holds_doubles, is_on_host
from jexpfam.glm._inference import _summary
from jexpfam.glm._inference._estimates import Estimates, tail_of
from jexpfam.glm._inference._identification import identified_rows
from jexpfam.glm._inference._new_rows import RowArguments
from jexpfam.glm._inference._predict import (
    explain_non_finite,
    predict_rows,
    prediction_intervals,
    reads_args,
    runner_for_new_rows,
)
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics._report import Report
from jexpfam.numerics.solvers._status import describe_status
from jexpfam.numerics.tracing._double import estimated, in_double
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind, pytree


@pytree
class Fit(Estimates):
    """A fitted GLM. It holds neither `X` nor `y`.

    A fit made on the host holds NumPy arrays in float64, and a traced one JAX arrays.
    After `fit_many` or `vmap` every array has a leading axis, and `fit[i]` is one of the fits.

    Attributes:
        response: The response, with any per-row `args` and with `auxiliary` in place.
        params: The intercept, if any, and then a coefficient for each column: shape `(1 + D,)`, or
            `(1 + D, K)` for `K` predictors. With a design for each predictor, `D` is the largest
            width, and the others are padded with zeros.
        covariance: Square over the flattened `params`; `None` for `cov_type=None`. It is NaN for
            aliased and divergent coefficients, for a lasso fit, and if the solver failed.
        deviance: Twice the log-likelihood short of the saturated model's, at dispersion 1; NaN
            where there is no such model.
        null_deviance: The deviance of the model with only the intercept and the offset.
        log_likelihood: Summed over the rows; NaN where the response has no density.
        aic: `−2 log L + 2 k`, where `k` counts an estimated dispersion or `θ`.
        bic: `−2 log L + k log n`.
        dispersion: The Pearson estimate, or 1 where it is fixed.
        df_residual: Observations less estimated coefficients; less their effective number if they
            are penalised.
        aliased: Which of `params` are collinear with earlier ones, and so set to 0.
        divergent: Which of `params` have no finite estimate, in a fit with status `BOUNDARY`. The
            others keep their errors, tests and intervals.
        auxiliary: The estimated `θ` of a negative binomial, the `auxiliary` vector of a
            `Likelihood`, or `None`.
        auxiliary_std_errors: Their standard errors; `None` if they or `covariance` are.
        num_observations: Rows of nonzero weight, counted with their frequencies.
        is_penalized: Whether `l1` or `l2` is in force.
        status: A `Status`, as an integer array.
        num_steps: Newton steps taken.
        cov_type: The kind of `covariance`.
    """

    def predict(
        self,
        X: Any,
        *,
        offset: Data | None = None,
        kind: str = "response",
        response: Likelihood | Family | None = None,
    ) -> Array:
        """Predict for new rows. `G` fits share `X`, and give shape `(G, N, ...)`.

        Rows that the data do not identify, such as an empty cell, get a warning.

        Args:
            X: As in `fit`. A data frame's columns are matched by name, and a formula encodes it
                as it did the training rows.
            offset: Required if the fit had one, unless a formula names its column. `G` fits take
                one for all, or one each along a leading axis.
            kind: `"response"`, `"natural_params"` or `"linear"`; see `glm.predict`.
            response: The response with the per-row `args` of these rows, where they matter.
        """
        return self._map_fits(_predict, X, offset, kind, response)

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        offset: Data | None = None,
        kind: str = "response",
        response: Likelihood | Family | None = None,
    ) -> Array:
        """Confidence intervals for the predicted mean, not for a new observation.

        With one predictor the interval is made on the link's scale, and holds only valid means.
        With several it comes from the delta method. It is NaN for a penalised fit, and for rows
        that the data do not identify. The arguments are
        those of `predict`, with `kind` either `"response"` or `"linear"`.

        Returns:
            The shape of `predict`, plus a last axis for the lower and the upper limit.
        """
        if kind not in ("response", "linear"):
            raise ValueError(f'`kind` must be "response" or "linear", not {kind!r}.')
        self._require_covariance("predict_interval")
        return self._map_fits(
            _predict_interval, X, offset, kind, response, tail_of(level), only_identified=True
        )

    def summary(self, level: float = 0.95, *, exponentiate: bool = False) -> Report:
        """The status, measures of fit and coefficients, as a string that a notebook renders.

        `exponentiate` shows odds ratios for a logit link, and rate ratios for a log link.
        """
        return _summary.summarize(self, level, exponentiate)

    def to_frame(
        self, level: float = 0.95, backend: str = "pandas", *, exponentiate: bool = False
    ) -> Any:
        """The coefficient table as a `"pandas"` or `"polars"` data frame.

        Its columns are `estimate`, `std_error`, `statistic`, `p_value`, `lower`, `upper` and
        `aliased`. The `name`, and the `fit` and `predictor` where there are several, make up the
        index in pandas and are leading columns in polars. For a formula's softmax, `predictor` is
        the label of the class. `exponentiate` applies `exp` to `estimate`, `lower` and `upper`;
        `std_error` stays on the scale of the link.
        """
        return _summary.to_frame(self, level, backend, exponentiate)

    def _map_fits(
        self,
        of_one: Callable[..., Array],
        X: Any,
        offset: Data | None,
        kind: str,
        response: Any,
        *others: Any,
        only_identified: bool = False,
    ) -> Array:
        """Read new rows; call `of_one(fit, offset, design, likelihood, *others)` for each fit."""
        batch_shape = self.status.shape
        labelled = self.response if response is None else response
        if batch_shape:
            require_aligned_by_response(self.response, X, offset=offset, response=labelled)
        elif reads_args(as_likelihood(labelled), kind):
            require_aligned(X=X, response=labelled)
        rows = self._schema.read(self.response, RowArguments(X, offset=offset))

        offset_shape = () if rows.offset is None else np.shape(rows.offset)
        is_shared = len(offset_shape) <= 1 + len(self.response.predictor_shape)
        if not is_shared and offset_shape[: len(batch_shape)] != batch_shape:
            raise ValueError(
                f"`offset` has shape {offset_shape}. Give one for all fits, or one for "
                f"each along leading axes of shape {batch_shape}."
            )
        likelihood = None if response is None else as_likelihood(response)
        inputs = self, rows.offset, rows.X._as_given, likelihood, *others
        each = bind(_each_fit, of_one=bind(of_one, kind=kind), offset_axis=None if is_shared else 0)
        if batch_shape and holds_doubles(self.params):  # which `vmap` alone would round
            result = (estimated if is_on_host(inputs) else in_double)(each, *inputs, like=rows.X)
        else:
            result = each(self, rows.offset, rows.X, likelihood, *others)
        explain_non_finite(result, rows.X, rows.offset if is_shared else None)
        identified = identified_rows(self, rows.X, rows.kept)
        rows = dataclasses.replace(rows, kept=identified) if only_identified else rows
        return rows.blank_dropped(result, len(batch_shape))

    def __len__(self) -> int:
        if not self.status.ndim:
            raise TypeError(
                "This is a single fit. Only those of `fit_many` or `vmap` have members."
            )
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Fit":
        members = np.arange(len(self))
        if is_concrete(index) and holds_doubles(self.params):
            return jax.tree.map(lambda leaf: np.asarray(leaf)[members[index]], self)
        return _take(self, members[index] if is_concrete(index) else index)

    def __repr__(self) -> str:
        names = f"names={self.names}, " if self._names.are_given and len(self.names) <= 20 else ""
        status = describe_status(self.status)
        return f"Fit({self.response}, {names}params={self.params}, status={status})"


def _each_fit(
    fit: Fit, offset: Any, *shared: Any, of_one: Callable[..., Array], offset_axis: int | None
) -> Array:
    def function(fit: Fit, offset: Any) -> Array:
        design, likelihood, *others = shared
        return of_one(fit, offset, design, likelihood or fit.response, *others)

    for _ in fit.status.shape:
        function = jax.vmap(function, (0, offset_axis))
    return function(fit, offset)


def _predict(fit: Fit, offset: Any, design: Design, likelihood: Likelihood, kind: str) -> Array:
    return predict_rows(likelihood, fit._schema.coefficients, fit.params, design, offset, kind)


def _predict_interval(
    fit: Fit, offset: Any, design: Design, likelihood: Likelihood, tail: Array, kind: str
) -> Array:
    operands = fit._internals, fit._test_df, tail
    run = runner_for_new_rows(likelihood, design, offset, kind, operands)
    return run.by_row(bind(prediction_intervals, kind=kind), *operands)


@jax.jit
def _take(fit: Fit, index: Array) -> Fit:
    return jax.tree.map(lambda leaf: leaf[index], fit)
