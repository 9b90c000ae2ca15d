"""The result of a GLM fit."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core._rows import check_finite
from jexpfam.glm._data._design import check_design
from jexpfam.glm._data._inputs import read_design, read_offset
from jexpfam.glm._data._model import Layout
from jexpfam.glm._inference import _summary
from jexpfam.glm._inference._intervals import prediction_interval
from jexpfam.glm._inference._new_rows import Rows, Schema
from jexpfam.glm._inference._predict import predict, response_for
from jexpfam.glm._inference._report import Report
from jexpfam.glm._inference._tails import critical_value, two_sided_tail
from jexpfam.glm._responses._response import Response, as_response
from jexpfam.glm._solving._objective import Point
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._static import static
from jexpfam.numerics._status import HasStatus, describe_status, is_concrete

if TYPE_CHECKING:
    from jexpfam.glm._formulas._encoding import Encoding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Internals:
    """The fit in the solver's basis, where quadratic forms in `x` do not cancel."""

    point: Point
    free: Array
    covariance: Array | None
    l2: Array | None
    layout: Layout = static()
    has_offset: bool = static()
    firth: bool = static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(HasStatus):
    """A fitted GLM. It holds neither `X` nor `y`.

    After `fit_many` or `vmap` every array has a leading axis, and `fit[i]` is one of the fits.

    Attributes:
        response: The response, with any per-row `args` and an estimated `θ`.
        params: The intercept, if any, and then a coefficient for each column: shape `(1 + D,)`, or
            `(1 + D, K)` for `K` predictors. With a design for each predictor, `D` is the largest
            width, and the others are padded with zeros.
        covariance: Square over the flattened `params`; `None` for `cov_type=None`. It is NaN for
            aliased coefficients, for a lasso fit, and unless the fit converged.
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
        auxiliary: The estimated `θ` of a negative binomial, or `None`.
        num_observations: Rows of nonzero weight, counted with their frequencies.
        is_penalized: Whether `l1` or `l2` is in force.
        status: A `Status`, as an integer array.
        num_steps: Newton steps taken.
        cov_type: The kind of `covariance`.
    """

    response: Response
    params: Array
    covariance: Array | None
    deviance: Array
    null_deviance: Array
    log_likelihood: Array
    aic: Array
    bic: Array
    dispersion: Array
    df_residual: Array
    aliased: Array
    auxiliary: Array | None
    num_observations: Array
    is_penalized: Array
    status: Array
    num_steps: Array
    _internals: Internals
    cov_type: str | None = static()
    _column_names: tuple[str, ...] | None = static(None)
    _encoding: "Encoding | None" = static(None)

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each row of `params`: a data frame's columns, or else `x0`, `x1`, ..."""
        layout = self._internals.layout
        columns = self._column_names or tuple(f"x{i}" for i in range(max(layout.widths)))
        return ("Intercept",) * layout.intercept + columns

    @property
    def intercept(self) -> Array:
        """The first row of `params`; zeros for a model without an intercept."""
        first = self.params[(slice(None),) * self.status.ndim + (0,)]
        return first if self._internals.layout.intercept else jnp.zeros_like(first)

    @property
    def coef(self) -> Array:
        """`params` without the intercept."""
        rows = slice(int(self._internals.layout.intercept), None)
        return self.params[(slice(None),) * self.status.ndim + (rows,)]

    @property
    def std_errors(self) -> Array | None:
        """The roots of the diagonal of `covariance`, in the shape of `params`; `None` if it is."""
        return None if self.covariance is None else _std_errors(self.params, self.covariance)

    @property
    def test_statistics(self) -> Array:
        """`params / std_errors`, the t or z values; NaN for a penalised fit."""
        return _wald_tests(self.params, *self._uncertainty("test_statistics"))[0]

    @property
    def p_values(self) -> Array:
        """Two-sided, for each of `params` being 0; NaN for a penalised fit.

        As in R, they use Student's t with `df_residual` where the dispersion is estimated, and
        otherwise the normal.
        """
        return _wald_tests(self.params, *self._uncertainty("p_values"))[1]

    def conf_int(self, level: float = 0.95) -> Array:
        """Wald intervals that agree with `p_values`, of shape `params.shape + (2,)`."""
        return _wald_intervals(self.params, *self._uncertainty("conf_int"), _tail(level))

    def predict(
        self,
        X: Any,
        *,
        offset: Data | None = None,
        kind: str = "response",
        response: Response | Family | None = None,
    ) -> Array:
        """Predict for new rows. `G` fits share `X`, and give shape `(G, N, ...)`.

        Args:
            X: As in `fit`. A data frame's columns are matched by name, and a formula encodes it
                as it did the training rows.
            offset: Required if the fit had one, unless a formula names its column. `G` fits take
                one for all, or one each along a leading axis.
            kind: `"response"`, `"natural_params"` or `"linear"`; see `glm.predict`.
            response: The response with the per-row `args` of these rows, where they matter.
        """

        def of_one(fit: Fit, response: Response, X: Any, offset: Array | None) -> Array:
            params = (
                fit.params if fit._encoding is None else fit._encoding.in_design_order(fit.params)
            )
            intercept = fit._internals.layout.intercept
            return predict(response, params, X, intercept=intercept, offset=offset, kind=kind)

        return self._map_fits(of_one, X, offset, response)

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        offset: Data | None = None,
        kind: str = "response",
        response: Response | Family | None = None,
    ) -> Array:
        """Confidence intervals for the predicted mean, not for a new observation.

        With one predictor the interval is made on the link's scale, and holds only valid means.
        With several it comes from the delta method. It is NaN for a penalised fit. The arguments
        are those of `predict`, with `kind` either `"response"` or `"linear"`.

        Returns:
            The shape of `predict`, plus a last axis for the lower and the upper limit.
        """
        if kind not in ("response", "linear"):
            raise ValueError(f'`kind` must be "response" or "linear", not {kind!r}.')
        tail = _tail(level)

        def of_one(fit: Fit, response: Response, X: Any, offset: Array | None) -> Array:
            _, df, is_penalized = fit._uncertainty("predict_interval")
            design, layout = read_design(response, X, fit._internals.layout.intercept)
            response = response_for(response, kind, design.shape[0])
            offset = read_offset(offset, design.shape[0], layout)
            critical = _critical(df, is_penalized, tail)
            return prediction_interval(response, fit._internals, design, offset, critical, kind)

        return self._map_fits(of_one, X, offset, response)

    def summary(self, level: float = 0.95) -> Report:
        """The status, measures of fit and coefficients, as a string that a notebook renders."""
        return _summary.summarize(self, level)

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """The coefficient table as a `"pandas"` or `"polars"` data frame.

        Its columns are `estimate`, `std_error`, `statistic`, `p_value`, `lower`, `upper` and
        `aliased`. The `name`, and the `fit` and `predictor` where there are several, make up the
        index in pandas and are leading columns in polars.
        """
        return _summary.to_frame(self, level, backend)

    @property
    def _schema(self) -> Schema:
        internals = self._internals
        return Schema(internals.layout, internals.has_offset, self._column_names, self._encoding)

    def _uncertainty(self, caller: str) -> tuple[Array, Array, Array]:
        """The covariance, the degrees of freedom of the tests, and whether a penalty voids them."""
        if self.covariance is None:
            raise ValueError(
                f"`{caller}` needs a covariance, which `cov_type=None` skipped. "
                'Fit again with a `cov_type` such as "model".'
            )
        df = self.df_residual
        if not self.response.estimate_dispersion:
            df = jnp.full_like(df, jnp.inf)
        return self.covariance, df, self.is_penalized

    def _map_fits(
        self, of_one: Callable[..., Array], X: Any, offset: Data | None, response: Any
    ) -> Array:
        """Read new rows, and apply `of_one(fit, response, X, offset)` to each fit."""
        batch_shape, layout = self.status.shape, self._internals.layout
        rows = self._schema.read(self.response, Rows(X, offset=offset))

        def mapped(fit: Fit, offset: Array | None) -> Array:
            return of_one(
                fit, fit.response if response is None else as_response(response), rows.X, offset
            )

        offset_shape = () if rows.offset is None else np.shape(rows.offset)
        is_shared = len(offset_shape) <= 1 + len(layout.predictor_shape)
        if not is_shared and offset_shape[: len(batch_shape)] != batch_shape:
            raise ValueError(
                f"`offset` has shape {offset_shape}. Give one for all fits, or one for "
                f"each along leading axes of shape {batch_shape}."
            )
        function: Callable[..., Array] = mapped
        for _ in batch_shape:
            function = jax.vmap(function, (0, None if is_shared else 0))
        result = function(self, rows.offset)
        if is_concrete(result, rows.offset) and jnp.isnan(result).any():
            check_design(read_design(self.response, rows.X, layout.intercept)[0])
            if rows.offset is not None and is_shared:
                check_finite("offset", rows.offset)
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
        return _take(self, members[index] if is_concrete(index) else index)

    def __repr__(self) -> str:
        names = f"names={self.names}, " if self._column_names and len(self.names) <= 20 else ""
        status = describe_status(self.status)
        return f"Fit({self.response}, {names}params={self.params}, status={status})"


def _tail(level: float) -> float:
    if is_concrete(level) and not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95; not {level!r}.")
    return 1 - level


def _per_fit(value: Array, params: Array) -> Array:
    return value.reshape(value.shape + (1,) * (params.ndim - value.ndim))


@jax.jit
def _take(fit: Fit, index: Array) -> Fit:
    return jax.tree.map(lambda leaf: leaf[index], fit)


@jax.jit
def _std_errors(params: Array, covariance: Array) -> Array:
    return jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1)).reshape(params.shape)


@jax.jit
def _wald_tests(
    params: Array, covariance: Array, df: Array, is_penalized: Array
) -> tuple[Array, Array]:
    ratios = params / _std_errors(params, covariance)
    ratios = jnp.where(_per_fit(is_penalized, params), jnp.nan, ratios)
    return ratios, two_sided_tail(ratios, _per_fit(df, params))


@jax.jit
def _critical(df: Array, is_penalized: Array, tail: Array) -> Array:
    return jnp.where(is_penalized, jnp.nan, critical_value(jnp.asarray(tail, df.dtype), df))


@jax.jit
def _wald_intervals(
    params: Array, covariance: Array, df: Array, is_penalized: Array, tail: Array
) -> Array:
    reach = _per_fit(_critical(df, is_penalized, tail), params) * _std_errors(params, covariance)
    return jnp.stack([params - reach, params + reach], axis=-1)
