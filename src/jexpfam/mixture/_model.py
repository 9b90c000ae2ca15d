"""A finite mixture as a distribution: its density, draws, tails and quantiles."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, require_family
from jexpfam.core._sampling import as_key, as_sample_shape, key_first
from jexpfam.core._sampling import sample as sample_family
from jexpfam.core._tails import Cumulative, cumulative, ends_of
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import (
    broadcast_over,
    cast_args,
    evaluate,
    has_nan,
    warn_if_outside,
    widen,
)
from jexpfam.numerics._arrays import Data, Shape, as_numbers, cast, float_dtype, nan_unless
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._variates import choose_by
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.special._tails import Tails, from_smaller
from jexpfam.numerics.tracing._jax_version import is_eager
from jexpfam.numerics.tracing._static import bind, pytree

# Caps the log density of a component of weight 0 above the mixture's, as 0 · inf would be NaN.
_LARGEST_GAP = 40.0
_LOGITS = ranges.Range("below inf, and not all −inf", lambda v: jnp.isfinite(jnp.max(v, axis=-1)))


@saved("mixture.Mixture")
@pytree
class Mixture:
    """The distribution `p(x) = Σ_k π_k p(x | η_k)`, or a batch of them.

    The batch axes of the fields broadcast, against each other and against observations.

    Attributes:
        family: The family of every component.
        weights: `π`, of shape `batch + (C,)` and with a sum of 1.
        natural_params: `η`, of shape `batch + (C,) + param_shape`.
    """

    family: Family
    weights: Array
    natural_params: Array

    @staticmethod
    def from_logits(family: Family, logits: Data, natural_params: Data) -> "Mixture":
        """The mixture with `π = softmax(logits)`, in which no weight or its gradient underflows.

        Examples:
            >>> import jexpfam as jef
            >>> poisson = jef.families.poisson()
            >>> faint = jef.mixture.Mixture.from_logits(poisson, [-200.0, 0.0], [0.0, 9.0])
            >>> float(jef.mixture.log_prob(faint, 0))
            -201.0
        """
        return _FromLogits(family, natural_params, as_numbers("logits", logits))  # type: ignore[call-arg, arg-type]

    @property
    def _given(self) -> Array:
        """What the weights were given as."""
        return as_numbers("weights", self.weights)

    def _checked(self, eta: Array) -> "Mixture":
        weights = ranges.require("weights", self._given, ranges.DISTRIBUTION)
        return Mixture(self.family, weights, eta)

    @staticmethod
    def _split(given: Array) -> "_Weights":
        return _Weights(given, jnp.zeros_like(given))


@saved("mixture.FromLogits")
@pytree
class _FromLogits(Mixture):
    logits: Array
    weights: ClassVar[Any] = property(lambda self: _softmax(self.logits))  # type: ignore[misc]

    @property
    def _given(self) -> Array:
        return self.logits

    def _checked(self, eta: Array) -> Mixture:
        logits = ranges.require_unrounded("logits", self.logits, _LOGITS)
        return Mixture.from_logits(self.family, logits, eta)

    @staticmethod
    def _split(given: Array) -> "_Weights":
        return _Weights(jnp.ones_like(given), jax.nn.log_softmax(given))

    def __repr__(self) -> str:
        return f"Mixture.from_logits({self.family}, {self.logits!s}, {self.natural_params!s})"


def _softmax(logits: Array) -> Array:
    """NumPy's logits keep their precision."""
    odds = backend_of(logits).xp.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


class _Weights(NamedTuple):
    """`π = factors · exp(logs)`. Factors have a derivative at zero, and logs do not underflow."""

    factors: Array
    logs: Array

    def log(self) -> Array:
        return self.logs + jnp.log(self.factors)

    def log_mean_exp(self, values: Array) -> Array:
        """`log Σ π exp(values)`, whose gradient is finite where a weight is zero."""
        top = jax.lax.stop_gradient(jnp.max(values + self.log()))
        is_empty = top == -jnp.inf
        gaps = values + self.logs - jnp.where(is_empty, 0, top)
        gaps = jnp.where(self.factors == 0, jnp.minimum(gaps, _LARGEST_GAP), gaps)
        mean = jnp.sum(self.factors * jnp.exp(gaps))
        return jnp.where(jnp.isinf(top), top, top + jnp.log(jnp.where(is_empty, 1, mean)))


def log_prob(mixture: Mixture, x: Data) -> Array:
    """`log Σ_k π_k p(x | η_k)`, from shape `batch + event_shape` to `batch`.

    Examples:
        >>> import jexpfam as jef
        >>> coins = jef.mixture.Mixture(jef.families.bernoulli(), [0.5, 0.5], [-3.0, 3.0])
        >>> float(jef.mixture.log_prob(coins, 1))
        -0.693147
    """
    return _evaluate(_log_prob, mixture, "x", x, is_observation=True)


def responsibilities(mixture: Mixture, x: Data) -> Array:
    """`p(k | x)`, of shape `batch + (C,)`. It is NaN for an `x` that no component can produce."""
    return _evaluate(_responsibilities, mixture, "x", x, is_observation=True)


@key_first
def sample(key: Array, mixture: Mixture, sample_shape: int | Sequence[int] = ()) -> Array:
    """Draw observations, of shape `sample_shape + batch + event_shape`."""
    key, mixture = as_key(key), checked(mixture)
    shape = as_sample_shape(sample_shape)
    label_key, draw_key = jax.random.split(key)
    eta = _draw_members(label_key, mixture, shape)
    return sample_family(draw_key, mixture.family, eta)


def cdf(mixture: Mixture, x: Data) -> Array:
    """`Σ_k π_k P(X ≤ x | η_k)`, for scalar observations `x` of shape `batch`.

    Examples:
        >>> import jexpfam as jef
        >>> waits = jef.mixture.Mixture(jef.families.exponential(), [0.5, 0.5], [-1.0, -2.0])
        >>> float(jef.mixture.cdf(waits, 1.0))
        0.748393
    """
    return jnp.exp(log_cdf(mixture, x))


def log_cdf(mixture: Mixture, x: Data) -> Array:
    """`log P(X ≤ x)`, which keeps its digits far into both tails. Shapes are as in `cdf`."""
    return _evaluate(_log_tails, mixture, "x", x)[0]


def log_survival(mixture: Mixture, x: Data) -> Array:
    """`log P(X > x)`. Shapes are as in `cdf`."""
    return _evaluate(_log_tails, mixture, "x", x)[1]


def quantile(mixture: Mixture, p: Data) -> Array:
    """The least `x` with `P(X ≤ x) ≥ p`, as for `jexpfam.quantile`."""
    return _evaluate(_quantile, mixture, "p", ranges.require_unrounded("p", p, ranges.PROBABILITY))


def checked(mixture: Mixture, name: str = "mixture") -> Mixture:
    """The mixture with arrays for fields, or an error that says what is wrong with it."""
    if not isinstance(mixture, Mixture):
        raise TypeError(f"`{name}` must be a Mixture or a Fit, not a {type(mixture).__name__}.")
    require_family(mixture.family)
    weights = mixture._given
    eta, shape = as_numbers("natural_params", mixture.natural_params), mixture.family.param_shape
    if not np.ndim(weights) or np.shape(eta)[-1 - len(shape) :] != np.shape(weights)[-1:] + shape:
        raise ValueError(
            f"`{name}` must have `weights` of shape (C,) and `natural_params` of shape (C,) + "
            f"{shape}, after any batch axes, not {np.shape(weights)} and {np.shape(eta)}."
        )
    return mixture._checked(eta)


def warn_of_components(family: Family, eta: Any) -> None:
    """Say why a result is NaN, if one of the `batch + (C,)` members is outside the domain."""
    by_component = jnp.moveaxis(eta, -1 - len(family.param_shape), 0)
    padding = range(1, 1 + len(family.batch_shape))
    warn_if_outside(family, {"natural_params": jnp.expand_dims(by_component, padding)})


def _evaluate(
    function: Callable[..., Any],
    mixture: Mixture,
    name: str,
    value: Data,
    is_observation: bool = False,
) -> Any:
    """`_over_mixtures` with checks. Outside `jit` it warns of a component outside the domain."""
    mixture = checked(mixture)
    mapped = bind(_over_mixtures, function=function, name=name, is_observation=is_observation)
    eta, is_tail = mixture.natural_params, not is_observation
    inputs = mixture, as_numbers(name, value)
    result = evaluate(mapped, mixture.family, *inputs, like=eta, always_double=is_tail)
    if is_eager(mixture, result) and has_nan(result):
        warn_of_components(mixture.family, eta)
    return result


def _over_mixtures(
    family: Family,
    mixture: Mixture,
    value: Any,
    function: Callable[..., Any],
    name: str,
    is_observation: bool = False,
) -> Any:
    """Map `function(family, weights, eta, value)` over the batch axes of a checked mixture."""
    eta = cast(mixture.natural_params, float_dtype(mixture.natural_params))
    given = mixture._given
    family, size = cast_args(family, eta.dtype), given.shape[-1]
    value = widen(family, name, value, eta.dtype) if is_observation else cast(value, eta.dtype)
    operands = {
        "weights": (cast(given, eta.dtype), (size,)),
        "natural_params": (eta, (size, *family.param_shape)),
        name: (value, family.event_shape if is_observation else ()),
    }

    def of_one(family: Family, given: Array, eta: Array, value: Array) -> Any:
        return function(family, mixture._split(given), eta, value)

    return broadcast_over(of_one, family, operands)


def _log_prob(family: Family, weights: _Weights, eta: Array, x: Array) -> Array:
    return weights.log_mean_exp(jax.vmap(unbatched.log_prob, (None, 0, None))(family, eta, x))


def _responsibilities(family: Family, weights: _Weights, eta: Array, x: Array) -> Array:
    logs = jax.vmap(unbatched.log_prob, (None, 0, None))(family, eta, x)
    return jax.nn.softmax(logs + weights.log())


@jax.jit(static_argnums=2)
def _draw_members(key: Array, mixture: Mixture, sample_shape: Shape) -> Array:
    def of_one(family: Family, weights: _Weights, eta: Array, level: Array) -> Array:
        label = choose_by(level, weights.factors * jnp.exp(weights.logs))
        return nan_unless(~jnp.any(jnp.isnan(weights.log())), eta[label])

    eta = mixture.natural_params
    members = eta.shape[: eta.ndim - 1 - len(mixture.family.param_shape)]
    batch = np.broadcast_shapes(members, mixture.weights.shape[:-1], mixture.family.batch_shape)
    levels = jax.random.uniform(key, sample_shape + batch, float_dtype(eta))
    return _over_mixtures(mixture.family, mixture, levels, of_one, "draws")


def _log_tails(family: Family, weights: _Weights, eta: Array, x: Array) -> Tails:
    return _mixed(family, weights, eta).log_tails(x)


def _quantile(family: Family, weights: _Weights, eta: Array, p: Array) -> Array:
    return _mixed(family, weights, eta).quantile(p)


def _mixed(family: Family, weights: _Weights, eta: Array) -> Cumulative:
    def tails(x: Array) -> Tails:
        parts = jax.vmap(lambda eta: cumulative(family, eta).tails(x))(eta)
        lower, upper = (weights.log_mean_exp(part) for part in parts)
        is_known = ~jnp.isnan(lower + upper)
        sharp = from_smaller(lower, upper)
        return jnp.where(is_known, sharp[0], lower), jnp.where(is_known, sharp[1], upper)

    inside = jax.vmap(lambda eta: unbatched.in_domain(family, eta))(eta)
    is_valid = jnp.all(inside & ~jnp.isnan(weights.log()))
    return Cumulative(tails, *ends_of(family), unbatched.is_discrete(family), is_valid)
