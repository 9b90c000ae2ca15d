"""The result of a GLM fit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.glm._layouts import static
from jexpfam.glm._model import Layout
from jexpfam.glm._objective import Point
from jexpfam.glm._predict import predict
from jexpfam.glm._response import Response
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._status import HasStatus, describe_status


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
    """A fitted GLM. It holds neither `X` nor `y`. After `fit_many` every array has a leading axis.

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

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each row of `params`: a data frame's columns, or else `x0`, `x1`, ..."""
        layout = self._internals.layout
        columns = self._column_names or tuple(f"x{i}" for i in range(max(layout.widths)))
        return ("Intercept",) * layout.intercept + columns

    @property
    def std_errors(self) -> Array | None:
        """The roots of the diagonal of `covariance`, in the shape of `params`."""
        if self.covariance is None:
            return None
        return jnp.sqrt(jnp.diagonal(self.covariance, axis1=-2, axis2=-1)).reshape(
            self.params.shape
        )

    def predict(
        self, X: Any, *, offset: Data | None = None, kind: str = "response", response: Any = None
    ) -> Array:
        """Predict for new rows; see `glm.predict`."""
        intercept = self._internals.layout.intercept
        return predict(
            response or self.response, self.params, X, intercept=intercept, offset=offset, kind=kind
        )

    def __repr__(self) -> str:
        return f"Fit({self.response}, params={self.params}, status={describe_status(self.status)})"
