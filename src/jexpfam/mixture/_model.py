"""A finite mixture as a distribution."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _ranges as ranges
from jexpfam.core import _single
from jexpfam.core._batching import map_examples
from jexpfam.core._family import Family, require_family
from jexpfam.core._sampling import as_key, as_sample_shape, key_first
from jexpfam.core._sampling import sample as sample_family
from jexpfam.numerics._arrays import Data, as_numbers, cast, float_dtype, nan_unless


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """The distribution `p(x) = Σ_k π_k p(x | η_k)`.

    Attributes:
        family: The family of every component.
        weights: `π`, of shape `(C,)` and with a sum of 1.
        natural_params: `η`, of shape `(C,) + param_shape`.
    """

    family: Family
    weights: Array
    natural_params: Array


def log_prob(mixture: Mixture, x: Data) -> Array:
    """`log Σ_k π_k p(x | η_k)`, from shape `batch + event_shape` to `batch`.

    Examples:
        >>> import jexpfam as jef
        >>> coins = jef.mixture.Mixture(jef.families.bernoulli(), [0.5, 0.5], [-3.0, 3.0])
        >>> float(jef.mixture.log_prob(coins, 1))
        -0.693147
    """
    return _log_prob(checked(mixture), as_numbers("x", x))


def responsibilities(mixture: Mixture, x: Data) -> Array:
    """`p(k | x)`, of shape `batch + (C,)`. It is NaN for an `x` that no component can produce."""
    return _responsibilities(checked(mixture), as_numbers("x", x))


@key_first
def sample(key: Array, mixture: Mixture, sample_shape: int | Sequence[int] = ()) -> Array:
    """Draw observations, of shape `sample_shape + family.batch_shape + event_shape`."""
    key, mixture = as_key(key), checked(mixture)
    shape = as_sample_shape(sample_shape)
    label_key, draw_key = jax.random.split(key)
    eta = _draw_members(label_key, mixture, shape + mixture.family.batch_shape)
    return sample_family(draw_key, mixture.family, eta)


def checked(mixture: Mixture, name: str = "mixture") -> Mixture:
    """The mixture with arrays for fields, or an error that says what is wrong with it."""
    if not isinstance(mixture, Mixture):
        raise TypeError(f"`{name}` must be a Mixture or a Fit, not a {type(mixture).__name__}.")
    require_family(mixture.family)
    weights = as_numbers("weights", mixture.weights)
    eta, shape = as_numbers("natural_params", mixture.natural_params), mixture.family.param_shape
    if np.ndim(weights) != 1 or np.shape(eta) != np.shape(weights) + shape:
        raise ValueError(
            f"`{name}` must have `weights` of shape (C,) and `natural_params` of shape (C,) + "
            f"{shape}, not {np.shape(weights)} and {np.shape(eta)}. Use `jax.vmap` for a batch."
        )
    weights = ranges.require("weights", weights, ranges.DISTRIBUTION)
    dtype = float_dtype(eta)
    return Mixture(mixture.family, cast(weights, dtype), cast(eta, dtype))


def _log_joint(mixture: Mixture, x: Array) -> Array:
    def component(eta: Array) -> Array:
        return map_examples(_single.log_prob, mixture.family, {"eta": eta}, {"x": x})

    return jax.vmap(component, out_axes=-1)(mixture.natural_params) + jnp.log(mixture.weights)


@jax.jit
def _log_prob(mixture: Mixture, x: Array) -> Array:
    return jax.nn.logsumexp(_log_joint(mixture, x), axis=-1)


@jax.jit
def _responsibilities(mixture: Mixture, x: Array) -> Array:
    return jax.nn.softmax(_log_joint(mixture, x), axis=-1)


@jax.jit(static_argnums=2)
def _draw_members(key: Array, mixture: Mixture, shape: tuple[int, ...]) -> Array:
    labels = jax.random.choice(key, len(mixture.weights), shape, p=mixture.weights)
    return nan_unless(jnp.all(mixture.weights >= 0), mixture.natural_params[labels])
