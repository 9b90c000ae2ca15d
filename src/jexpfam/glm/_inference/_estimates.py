"""The numbers of a fit, and the Wald tests that follow from them alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._names import Names
from jexpfam.glm._data._running import compute
from jexpfam.glm._inference._new_rows import Schema
from jexpfam.glm._inference._tails import critical_value, two_sided_tail
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._penalty import Penalty
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._status import HasStatus
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import pytree, static

_ROUTES = ("host", "host, from a sample", "traced", "traced, from a sample")


@pytree
class Internals:
    """The fit in the solver's basis, where quadratic forms in `x` do not cancel."""

    point: Iterate
    free: Array
    covariance: Array | None
    num_clusters: Array | None
    penalty: Penalty
    route: Array


class Term(NamedTuple):
    """Rows of `params` that are tested together, for one predictor or else for all."""

    name: str
    factors: frozenset[str | int]
    predictor: int | None
    rows: np.ndarray
    shape: tuple[int, int]  # of `params`, as a matrix

    @property
    def mask(self) -> np.ndarray:
        """Over the flattened `params`."""
        mask = np.zeros(self.shape, bool)
        mask[self.rows, slice(None) if self.predictor is None else self.predictor] = True
        return mask.ravel()


class HasCoefficients(HasStatus):
    """Names and splits the `params` of a result. They have the leading axes of its `status`."""

    response: Likelihood
    params: Array
    _schema: Schema

    def __post_init__(self) -> None:
        """Make NumPy's arrays as immutable as JAX's, so that `params -= step` changes no fit."""
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                vars(self)[name] = view = value.view()
                view.flags.writeable = False

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each row of `params`: a data frame's columns, or else `x0`, `x1`, ..."""
        return self._names.rows

    @property
    def _names(self) -> Names:
        return self._schema.names(self.response)

    @property
    def intercept(self) -> Array:
        """The first row of `params`; zeros for a model without an intercept."""
        first, has_one = self._rows_of_params(0), self._schema.coefficients.intercept
        return first if has_one else backend_of(first).xp.zeros_like(first)

    @property
    def coef(self) -> Array:
        """`params` without the intercept."""
        return self._rows_of_params(slice(int(self._schema.coefficients.intercept), None))

    def _rows_of_params(self, rows: int | slice) -> Array:
        return self.params[(slice(None),) * self.status.ndim + (rows,)]


@pytree
class Estimates(HasCoefficients):
    """The fields of a `Fit`, where they are documented. Tables and tests need only these."""

    response: Likelihood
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
    _schema: Schema = static()
    divergent: Array
    auxiliary_std_errors: Array | None

    @property
    def _rounding(self) -> float:
        """The relative precision of the measures of fit."""
        return float(np.finfo(self.null_deviance.dtype).eps)

    @property
    def terms(self) -> dict[str, np.ndarray]:
        """For each term but the intercept, its places in `names` and in the rows of `params`.

        Without a formula each column is a term. Where each predictor has its own design, a key
        starts with the predictor, as in `"mean: x"`.
        """
        return {term.name: term.rows for term in self._terms}

    @property
    def _terms(self) -> list[Term]:
        coefficients, encoding = self._schema.coefficients, self._schema.encoding
        terms, first, is_shared = [], int(coefficients.intercept), len(coefficients.widths) == 1
        shape = coefficients.params_shape[0], coefficients.shape[1]
        for k, width in enumerate(coefficients.widths):
            places: dict[Any, list[int]] = {}
            for row in range(first, first + width):
                factors = (row,) if encoding is None else encoding.terms[k][row - first]
                places.setdefault(factors, []).append(row)
            prefix = "" if is_shared else f"{self._names.predictors[k]}: "
            names = self._names.by_design[k]
            for factors, rows in places.items():
                name = prefix + (names[rows[0] - first] if encoding is None else ":".join(factors))
                predictor = None if is_shared else k
                terms.append(Term(name, frozenset(factors), predictor, np.array(rows), shape))
        return terms

    @property
    def route(self) -> str:
        """How the fit ran: `"host"` or `"traced"`, and then any `", from a sample"`."""
        return _ROUTES[np.asarray(self._internals.route).flat[0]]

    @property
    def std_errors(self) -> Array | None:
        """The roots of the diagonal of `covariance`, in the shape of `params`; `None` if it is."""
        return None if self.covariance is None else self._wald(_std_errors, "std_errors")

    @property
    def test_statistics(self) -> Array:
        """`params / std_errors`, the t or z values; NaN for a penalised fit."""
        return self._wald(_ratios, "test_statistics")

    @property
    def p_values(self) -> Array:
        """Two-sided, for each of `params` being 0; NaN for a penalised fit.

        As in R, they use Student's t with `df_residual` where the dispersion is estimated, and
        otherwise the normal. A `moderated_theta` brings degrees of freedom of its own.
        """
        return self._wald(_p_values, "p_values")

    def conf_int(self, level: float = 0.95) -> Array:
        """Wald intervals that agree with `p_values`, of shape `params.shape + (2,)`."""
        return self._wald(_intervals, "conf_int", tail_of(level))

    def _require_covariance(self, caller: str) -> None:
        if self.covariance is None:
            raise ValueError(
                f"`{caller}` needs a covariance, which `cov_type=None` skipped. "
                'Fit again with a `cov_type` such as "model".'
            )

    @property
    def _has_exact_variance(self) -> bool:
        """Whether tests use the normal and `χ²`, and not t and F."""
        return not self.response.estimate_dispersion and self.response._dispersion_df is None

    @property
    def _test_df(self) -> Array:
        """The df of Student's t: infinite for a known dispersion, and NaN for a penalised fit."""
        own, xp = self.response._dispersion_df, backend_of(self.df_residual).xp
        if own is not None:
            df = xp.reshape(own, (*self.status.shape, -1))[..., 0]
        else:
            df = self.df_residual if self.response.estimate_dispersion else np.inf
        return xp.where(self.is_penalized, np.nan, df)

    def _wald(self, function: Callable[..., Array], caller: str, *others: Any) -> Array:
        self._require_covariance(caller)
        return compute(function, self.params, self.covariance, self._test_df, *others)


def tail_of(level: float) -> float:
    """The probability outside an interval."""
    if is_concrete(level) and not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95; not {level!r}.")
    return 1 - level


def _per_fit(value: Array, params: Array) -> Array:
    return value.reshape(value.shape + (1,) * (params.ndim - value.ndim))


def _std_errors(params: Array, covariance: Array, *_: Any) -> Array:
    xp = backend_of(params).xp
    return xp.sqrt(xp.diagonal(covariance, axis1=-2, axis2=-1)).reshape(params.shape)


def _ratios(params: Array, covariance: Array, df: Any) -> Array:
    ratios = params / _std_errors(params, covariance)
    return backend_of(params).xp.where(_per_fit(df != df, params), np.nan, ratios)


def _p_values(params: Array, covariance: Array, df: Any) -> Array:
    return two_sided_tail(_ratios(params, covariance, df), _per_fit(df, params))


def _intervals(params: Array, covariance: Array, df: Any, tail: Array) -> Array:
    xp = backend_of(params).xp
    critical = critical_value(xp.asarray(tail, params.dtype), df)
    reach = _per_fit(critical, params) * _std_errors(params, covariance)
    return xp.stack([params - reach, params + reach], axis=-1)
