"""A negative binomial whose `θ` is not known: fitted with the rest, or estimated beforehand."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.inputs import _ranges as ranges
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._links import as_link
from jexpfam.glm._responses._response import Response
from jexpfam.glm._responses._row import Auxiliary
from jexpfam.glm._responses._unit_families import finite_theta
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.saving._format import VERSION, builds, restore
from jexpfam.numerics.special._gamma import digamma, gamma_excess

# Stands for `log θ = inf`, the Poisson limit.
_LIMIT = 80.0
# The likelihood need not be unimodal in `θ`, so all these are tried before the limit is kept.
_CANDIDATES = _LIMIT, -6.0, -3.0, -1.0, 0.5, 2.0, 4.0, 7.0, 11.0, 16.0


class _LogTheta(Auxiliary):
    allowed = ranges.Range("positive", lambda theta: theta > 0)
    limit_note = ", the Poisson limit"

    def to_vector(self, value: Array) -> Array:
        return jnp.minimum(jnp.log(value), _LIMIT)[None]

    def from_vector(self, vector: Array) -> Array:
        xp = backend_of(vector).xp
        return xp.where(vector[0] >= _LIMIT, np.inf, xp.exp(xp.minimum(vector[0], _LIMIT)))

    def slopes(self, value: Array) -> Array:
        return value


class EstimatedTheta(Response):
    """A negative binomial whose `θ` is fitted. The solver works on `log θ`."""

    _auxiliary = _LogTheta(("Theta",), tuple((value,) for value in _CANDIDATES), is_held=True)

    def _log_prob(self, z: Array, y: Array) -> Array:
        still, *row = jax.lax.stop_gradient((self, z, y))
        value = Response._log_prob(still, *row)
        log_mean = z[0] if self.link == as_link("log") else jnp.log(self._mean(z))
        return _with_score(value, log_mean, finite_theta(self._args[0]), y)

    def _loss(self, z: Array, y: Array) -> tuple[Array, Array]:
        return Likelihood._loss(self, z, y)  # the base measure depends on θ

    def _information(self, z: Array, y: Array, residual: Array) -> Array:
        """Diagonal, as `θ` is orthogonal to the mean. The squared score estimates `θ`'s entry."""
        return jnp.diag(jnp.append(super()._information(z, y, residual), residual[1] ** 2))

    def _explain_invalid(self, y: Any, used: np.ndarray) -> None:
        Response._explain_invalid(self._with_args([1.0]), y, used)


@jax.custom_jvp
def _with_score(log_prob: Array, log_mean: Array, theta: Array, y: Array) -> Array:
    """Attach hand-written derivatives to `log p`, since autodiff's take seconds to compile."""
    return log_prob


@_with_score.defjvp
def _score(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    _, log_mean, theta, y = primals
    mean = jnp.exp(log_mean)
    gap = (y - mean) / (theta + mean)
    log_ratio = jnp.where(
        gap > -0.5, jnp.log1p(jnp.maximum(gap, -0.5)), jnp.log((theta + y) / (theta + mean))
    )
    of_sum = gamma_excess(y + theta, 1)
    slopes = (
        theta * gap,
        of_sum - gamma_excess(theta, 1) + (log_ratio - gap),
        of_sum - digamma(y + 1) + log_ratio + log_mean,
    )
    return _with_score(*primals), sum(map(jnp.multiply, slopes, tangents[1:]))  # type: ignore[return-value]


class ModeratedTheta(np.ndarray):
    """Estimates of `θ`, each of which keeps its degrees of freedom when the array is indexed."""

    _df_by_value: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, values: np.ndarray, df: np.ndarray) -> Self:
        theta, order = values.view(cls), np.argsort(values, axis=None)
        theta._df_by_value = values.flat[order], df.flat[order]
        return theta

    @property
    def df(self) -> np.ndarray:
        """Those of a `χ²` that is as uncertain as the variance `μ + μ²/θ`."""
        return np.interp(np.asarray(self), *self._df_by_value)

    def __array_finalize__(self, source: Any) -> None:
        vars(self).update(getattr(source, "__dict__", {}))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """An operation such as `clip` keeps them, by the nearest values. A summary is plain."""
        result = super().__array_wrap__(array, context, False)
        return result if array.ndim and array.dtype == self.dtype else np.asarray(array)[()]

    def __getitem__(self, index: Any) -> Any:
        """One entry is an array too, since a scalar could not keep them."""
        entries = np.asarray(np.asarray(self)[index]).view(type(self))
        entries.__array_finalize__(self)
        return entries

    def __reduce__(self) -> Any:
        call = "glm.moderated_theta", {"values": np.array(self), "df": self.df}
        return restore, (VERSION, call)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))


builds("glm.moderated_theta")(ModeratedTheta.of)


class UncertainTheta(Response):
    """Its `args` are a `θ` that a fit holds fixed, and the degrees of freedom of its error."""

    @property
    def _dispersion_df(self) -> Any:
        return self._args[1]
