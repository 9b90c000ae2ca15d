"""A response as users declare it, and how it reads their data."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._rows import check_finite, refuse_rows
from jexpfam.glm._responses._links import Link
from jexpfam.glm._responses._row import Auxiliary, RowModel, Start
from jexpfam.numerics._arrays import Data, Shape, are_equal, as_numbers
from jexpfam.numerics.tracing._static import Structure, origin


class Likelihood(RowModel):
    """A response from the log density of one row. It is taken wherever a `Response` is.

    Each function is written for one row, in JAX: `z` has `predictor_shape`, and `y` is one row of
    the data, as floats. With `auxiliary`, every function of `z` takes that vector last. Derivatives
    come from autodiff. Return NaN or `−inf` for a `z` that the model rules out.

    Args:
        log_prob: `log_prob(z, y)`, a scalar.
        predictor_shape: `()` for one linear predictor, or `(K,)`.
        mean: `mean(z)`, which `predict` returns. It may be a vector, such as class probabilities.
        start: A valid `z`, or a function from the mean of `y` to one. It is 0 by default.
        auxiliary: The first value of a vector of unconstrained parameters that all rows share, such
            as thresholds or a log scale. They are fitted with the coefficients, as `Fit.auxiliary`.
        information: `information(z, y)`, the expected information, square over `z` and then
            `auxiliary`. Without it the observed one is used, for `cov_type="model"` too.
        deviance: `deviance(z, y)`, the unit deviance. Without it `Fit.deviance` is NaN.
        is_valid: `is_valid(y)`, whether the model can produce a finite `y`.
        name: Shown in summaries.
        predictor_names: Labels for the predictors in a summary.
        auxiliary_names: Labels for the auxiliary parameters in a summary.

    Examples:
        >>> from jax.scipy import stats
        >>> from jexpfam import glm
        >>> robust = glm.Likelihood(lambda z, y: stats.t.logpdf(y - z, 4), mean=lambda z: z)
        >>> glm.fit(robust, [[0], [0], [1], [1]], [1, 3, 5, 7]).params.round(6).tolist()
        [2.0, 4.0]
    """

    name: str
    link: Link | None = None

    _functions: dict[str, Callable[..., Array]]
    _predictor_names: tuple[str, ...] | None = None
    # What each of several predictors gets of an offset that is one number for each row.
    _offset_shares: tuple[float, ...] | None = None
    # Whether `y` indexes classes whose order matters.
    _is_ordered = False
    # Whether the first of `_args` is an overdispersion, which the variance of tests rests on.
    _has_theta = False
    # The degrees of freedom of a variance that is held fixed, but was estimated beforehand.
    _dispersion_df: Any = None

    def __init__(
        self,
        log_prob: Callable[..., Array],
        predictor_shape: Shape = (),
        *,
        mean: Callable[..., Array] | None = None,
        start: Data | Callable[[Array], Array] = 0.0,
        auxiliary: Data | None = None,
        information: Callable[..., Array] | None = None,
        deviance: Callable[..., Array] | None = None,
        is_valid: Callable[[Array], Array] | None = None,
        name: str = "custom",
        predictor_names: Sequence[str] | None = None,
        auxiliary_names: Sequence[str] | None = None,
    ) -> None:
        roles = "mean", "information", "deviance", "is_valid"
        optional = zip(roles, (mean, information, deviance, is_valid), strict=True)
        functions = {"log_prob": log_prob} | {role: f for role, f in optional if f is not None}
        for role, function in functions.items():
            if not callable(function):
                raise TypeError(f"`{role}` must be a function, not {type(function).__name__}.")
        shape = tuple(
            ranges.require_size("predictor_shape", n) for n in np.atleast_1d(predictor_shape)
        )
        if len(shape) > 1:
            raise ValueError(f"`predictor_shape` must be `()` or `(K,)`, not {predictor_shape}.")
        size = math.prod(shape)
        if not callable(start):
            start = _finite_vector("start", start)
            if len(start) not in (1, size):
                raise ValueError(f"`start` must be one number or {size}, not {len(start)}.")
        first = () if auxiliary is None else _finite_vector("auxiliary", auxiliary)
        labels = {
            "predictor_names": _labels("predictor_names", predictor_names, size),
            "auxiliary_names": _labels("auxiliary_names", auxiliary_names, len(first)),
        }
        options = {"predictor_shape": shape, "start": start, "auxiliary": first or None}
        fields = {
            "name": name,
            "predictor_shape": shape,
            "_functions": functions,
            "_first_predictor": start,
            "_arg_ndims": (1,) * bool(first),
            "_auxiliary": Auxiliary(
                labels["auxiliary_names"] or tuple(f"auxiliary {i}" for i in range(len(first))),
                (first,) * bool(first),
            ),
            "_has_deviance": deviance is not None,
            "_predictor_names": labels["predictor_names"],
        }
        call = origin("glm.Likelihood", name=name, **functions, **options, **labels)
        args = (np.full(len(first), np.nan),) * bool(first)
        vars(self).update(fields, _args=args, _structure=Structure(call, fields))

    def __repr__(self) -> str:
        return f"Likelihood({self._title})"

    @property
    def _title(self) -> str:
        return self.name if self.link is None else f"{self.name}, {self.link.name} link"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Likelihood) and are_equal(self, other)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def _has_information(self) -> bool:
        """Whether the expected information is known."""
        return "information" in self._functions

    @property
    def _allows_firth(self) -> bool:
        return self._has_information and not self.estimate_dispersion and not self._auxiliary

    @property
    def _has_intercept(self) -> bool:
        return not self._auxiliary.are_thresholds

    # Checks of data, outside `jit`.

    def _for_observations(self, name: str, shape: Shape) -> Self:
        """Check the shape of all rows' observations, and remember that of one."""
        if not shape:
            raise ValueError(f"`{name}` must have a row for each observation, not be one number.")
        if type(self)._event_shape not in (None, shape[1:]):
            raise ValueError(f"`{name}` must have one entry for each row, not shape {shape}.")
        return self.tree_unflatten((self._structure, shape[1:]), self._args)

    def _spread_offset(self, offset: Any, num_rows: int) -> Any:
        """Give an axis of predictors to an offset that ends in its rows, if it has a place."""
        shape, shares = np.shape(offset), self._offset_shares
        if shares is None or shape[-1:] != (num_rows,) or shape[-2:] == (num_rows, len(shares)):
            return offset
        return offset[..., None] * np.array(shares, np.float32, ndmin=len(shape) + 1)

    @property
    def _trials(self) -> Any:
        """The mean of `y` over the prediction, which for a binomial is a probability."""
        return 1

    def _for_fractions(self) -> "Likelihood | None":
        """A response with this mean and variance that takes any `y` in range, if this does not."""
        return None

    def _with_trials(self, trials: Data) -> Self:
        raise ValueError(f'"trials" needs `glm.binomial()` or `glm.quasi_binomial()`, not {self}.')

    def _explain_invalid(self, y: Any, used: np.ndarray) -> None:
        """Raise for the first used row that is not `_is_valid`."""
        check_finite("y", y, used)
        invalid = ~np.asarray(jax.vmap(self._is_valid)(jnp.asarray(y, float))) & used
        refuse_rows("y", y, invalid, f"the {self.name} likelihood cannot produce that.")

    def _explain_no_start(self) -> None:
        """Raise if the declaration is why no valid coefficients were found."""

    def _needs_row_args(self, kind: str) -> bool:
        """Whether this kind of prediction reads per-row `_args`. Raises for a kind it lacks."""
        if kind == "natural_params" or (kind == "response" and "mean" not in self._functions):
            raise ValueError(f'{self} has no {kind!r}. Give it a `mean`, or use `kind="linear"`.')
        return False

    # One row, from the declared functions.

    def _call(self, role: str, z: Array, *y: Array) -> Array:
        value = self._functions[role](z.reshape(self.predictor_shape), *y, *self._args)
        return jnp.asarray(value, z.dtype)

    def _log_prob(self, z: Array, y: Array) -> Array:
        value = self._call("log_prob", z, y)
        if value.size != 1:
            raise ValueError(
                f"`log_prob` must give one number for one row, but it gives shape {value.shape} "
                f"for `z` of shape {self.predictor_shape} and `y` of shape {y.shape}."
            )
        return value.reshape(())

    def _information(self, z: Array, y: Array, residual: Array) -> Array | None:
        """The expected Hessian of the loss, whose gradient is `residual`; `None` if unknown."""
        if not self._has_information:
            return None
        value, size = self._call("information", z, y), len(residual)
        if value.size != size**2:
            raise ValueError(f"`information` must have shape {(size, size)}, not {value.shape}.")
        return value.reshape(size, size)

    def _deviance(self, z: Array, y: Array) -> Array:
        return self._call("deviance", z, y).reshape(())

    def _mean(self, z: Array) -> Array:
        """The prediction on the scale of the response; NaN for a `z` that the model rules out."""
        return self._call("mean", z) if "mean" in self._functions else z[0] * jnp.nan

    def _is_valid(self, y: Array) -> Array:
        """Whether `y` can enter a fit."""
        valid = jnp.all(jnp.isfinite(y))
        if "is_valid" in self._functions and self._event_shape is not None:
            valid &= jnp.all(self._functions["is_valid"](y))
        return valid

    def _start(self, mean: Array) -> Start:
        first = vars(self)["_first_predictor"]
        z = jnp.asarray(first(mean) if callable(first) else first, mean.real.dtype)
        return Start(jnp.broadcast_to(z.reshape(-1), (self._num_predictors,)), None, None)


def _finite_vector(name: str, value: Data) -> tuple[float, ...]:
    vector = np.atleast_1d(np.asarray(as_numbers(name, value), float))
    if vector.ndim > 1 or not np.isfinite(vector).all():
        raise ValueError(f"`{name}` must be a vector of finite numbers, not {value!r}.")
    return tuple(vector.tolist())


def _labels(name: str, labels: Sequence[str] | None, count: int) -> tuple[str, ...] | None:
    if labels is not None and (isinstance(labels, str) or len(labels) != count):
        raise ValueError(f"`{name}` must be a list of {count} names, not {labels!r}.")
    return None if labels is None else tuple(map(str, labels))
