"""A hidden Markov model as a distribution. Given the observations, its states form a chain."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, layout_of, require_family
from jexpfam.core._sampling import as_key, key_first
from jexpfam.core._sampling import sample as sample_family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import (
    broadcast_over,
    cast_args,
    has_nan,
    map_examples,
    widen,
)
from jexpfam.hmm import _states
from jexpfam.hmm._sequences import (
    are_present,
    are_valid,
    as_sequences,
    family_of_rows,
    require_per_step,
    to_rows,
)
from jexpfam.mixture._model import warn_of_components
from jexpfam.numerics import _chain as chains
from jexpfam.numerics._arrays import (
    Data,
    Shape,
    as_numbers,
    cast,
    float_dtype,
    nan_unless,
)
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._double import in_double
from jexpfam.numerics.tracing._jax_version import is_eager
from jexpfam.numerics.tracing._static import bind, pytree


@saved("hmm.HMM")
@pytree
class HMM:
    """The distribution `p(z, x) = initial[z₁] Π_t transitions[z_t, z_{t+1}] Π_t p(x_t | η[z_t])`.

    Attributes:
        family: The family that every state emits from. Its `args` may differ by step.
        initial: Shape `(C,)`, with a sum of 1.
        transitions: Shape `(C, C)`. Row `i` is the distribution of the state after `i`.
        natural_params: `η`, of shape `(C,) + param_shape`. Axes in front of that broadcast against
            the `batch + (T,)` of the observations, so a network can give each step its own.
    """

    family: Family
    initial: Array
    transitions: Array
    natural_params: Array


def log_prob(model: HMM, x: Data, *, lengths: Data | None = None) -> Array:
    """`log Σ_z p(z, x)`, one number for each sequence.

    It is differentiable in the whole model. The first derivative holds at a chance of zero too.

    Args:
        model: An `HMM` or a `Fit`.
        x: One sequence, of shape `(T,) + event_shape`; a padded batch, with `batch` axes in front;
            or a list of sequences of any lengths.
        lengths: Shape `batch`. Later steps of `x`, of `args` and of `η` may hold anything.

    Examples:
        >>> import jexpfam as jef
        >>> stay = [[1.0, 0.0], [0.0, 1.0]]
        >>> coins = jef.hmm.HMM(jef.families.bernoulli(), [0.5, 0.5], stay, [0.0, float("inf")])
        >>> jef.hmm.log_prob(coins, [[1, 1], [0]]).tolist()
        [-0.470004, -1.386294]
    """
    return _evaluate(_states.log_prob, model, x, lengths)


def posterior(model: HMM, x: Data, *, lengths: Data | None = None) -> Array:
    """`p(z_t | all of x)`, of shape `batch + (T, C)`. The arguments are those of `log_prob`.

    It is zero at the padding, and NaN for a sequence that the model cannot produce.
    """
    return _evaluate(_states.posterior, model, x, lengths)


def filtered(model: HMM, x: Data, *, lengths: Data | None = None) -> Array:
    """`p(z_t | x₁ … x_t)`, with the arguments and the shape of `posterior`."""
    return _evaluate(_states.filtered, model, x, lengths)


def most_likely_states(model: HMM, x: Data, *, lengths: Data | None = None) -> Array:
    """The Viterbi path `argmax_z p(z, x)`, of shape `batch + (T,)`, for `log_prob`'s arguments.

    It is −1 at the padding, and throughout a sequence whose `log_prob` is not finite.
    """
    return _evaluate(_states.most_likely_states, model, x, lengths)


def best_path(family: Family, eta: Data) -> Array:
    """The likeliest sequence of a chain, from shape `batch + param_shape` to `batch + (T,)`.

    `family` is `families.chain`, or your own with the statistic `{"unary", "pair"}` and no base
    measure. Where every path is forbidden the result is −1.

    Examples:
        >>> import jexpfam as jef
        >>> chain = jef.families.chain(3, 2)
        >>> eta = chain.ravel({"unary": [[2, 0], [0, 1], [2, 0]], "pair": [[1, 0], [0, 1]]})
        >>> jef.hmm.best_path(chain, eta).tolist()
        [0, 0, 0]
    """
    return map_examples(_best_path, family, {"eta": eta}, always_double=True)


@key_first
def sample(key: Array, model: HMM, length: int | Sequence[int]) -> tuple[Array, Array]:
    """Draw `(states, observations)`, of shapes `(T,)` and `(T,) + event_shape`.

    `length` is `T`, or a shape `batch + (T,)` for several sequences.
    """
    key, model = as_key(key), checked(model)
    sizes = length if isinstance(length, Sequence) else (length,)
    steps = tuple(ranges.require_size("length", size) for size in sizes)
    require_per_step("The family's `args`", model.family.batch_shape, steps)
    require_per_step("`natural_params`", _member_batch(model), steps)
    state_key, draw_key = jax.random.split(key)
    states, eta = _draw_states(state_key, model, steps)
    return states, sample_family(draw_key, model.family, eta)


def checked(model: HMM, name: str = "model") -> HMM:
    """The model with arrays for fields, or an error that says what is wrong with it."""
    if not isinstance(model, HMM):
        raise TypeError(f"`{name}` must be an HMM or its Fit, not a {type(model).__name__}.")
    require_family(model.family)
    fields = {key: as_numbers(key, getattr(model, key)) for key in ("initial", "transitions")}
    eta, shape = as_numbers("natural_params", model.natural_params), model.family.param_shape
    size, square = map(np.shape, fields.values())
    if len(size) != 1 or square != 2 * size or np.shape(eta)[-1 - len(shape) :] != size + shape:
        raise ValueError(
            f"`{name}` must have `initial` of shape (C,), `transitions` of shape (C, C) and "
            f"`natural_params` of shape (C,) + {shape}, not {size}, {square} and {np.shape(eta)}."
        )
    chances = (ranges.require_unrounded(*named, ranges.DISTRIBUTION) for named in fields.items())
    return HMM(model.family, *chances, eta)  # type: ignore[call-arg, arg-type]


def _member_batch(model: HMM) -> Shape:
    return np.shape(model.natural_params)[: -1 - len(model.family.param_shape)]


def _evaluate(function: Callable[..., Array], model: HMM, x: Data, lengths: Data | None) -> Array:
    model = checked(model)
    x, lengths = as_sequences(model.family, x, lengths)
    steps = np.shape(x)[: np.ndim(lengths) + 1]
    require_per_step("`natural_params`", _member_batch(model), steps)
    mapped = bind(_over_sequences, function=function, steps=steps)
    result, is_spoilt = in_double(mapped, model, x, lengths, like=model.natural_params)
    if is_eager(model, is_spoilt) and is_spoilt:
        warn_of_components(model.family, model.natural_params)
    return result


def _over_sequences(
    model: HMM, x: Array, lengths: Array, function: Callable[..., Array], steps: Shape
) -> tuple[Array, Array]:
    """`function` of each sequence's `Chain`, and whether any holds NaN."""
    dtype, size = float_dtype(model.natural_params), len(model.initial)
    present, shape = are_present(lengths, steps), (size, *model.family.param_shape)
    family = family_of_rows(cast_args(model.family, dtype), present)
    x = widen(family, "x", to_rows(x, len(family.event_shape), present), dtype)
    eta = to_rows(cast(model.natural_params, dtype), len(shape), present)
    operands = {"natural_params": (eta, shape), "x": (x, family.event_shape)}
    log_probs = broadcast_over(jax.vmap(unbatched.log_prob, (None, 0, None)), family, operands)
    log_probs = jnp.where(present.reshape(-1, 1), log_probs, 0).reshape(-1, steps[-1], size)
    chances = cast(model.initial, dtype), cast(model.transitions, dtype)

    def of_sequence(log_probs: Array, length: Array) -> Array:
        emissions = nan_unless(are_valid(length, steps[-1]), log_probs)
        length = jnp.clip(length.astype(int), 1 - (length == 0), steps[-1])
        return function(_states.Chain(*chances, emissions, length))

    result = jax.vmap(of_sequence)(log_probs, lengths.reshape(-1))
    return result.reshape(steps[:-1] + result.shape[1:]), has_nan(log_probs)


def _best_path(family: Family, eta: Array) -> Array:
    parts: Any = layout_of(family).unravel(eta)
    ndims = isinstance(parts, dict) and {name: np.ndim(part) for name, part in parts.items()}
    if ndims != {"unary": 2, "pair": 2}:
        raise TypeError(
            f"`best_path` needs a chain, whose statistic is two matrices, `unary` and `pair`, not "
            f"{family}. For the states of an HMM, use `most_likely_states`."
        )
    return chains.best_path(parts["unary"], parts["pair"], len(parts["unary"]))


@jax.jit(static_argnums=2)
def _draw_states(key: Array, model: HMM, steps: Shape) -> tuple[Array, Array]:
    """The states, and the member that each step emits from."""
    eta, size = model.natural_params, len(model.initial)
    unary = jnp.zeros((steps[-1], size), model.initial.dtype).at[0].set(jnp.log(model.initial))
    keys = jax.random.split(key, np.prod(steps[:-1], dtype=int))
    pair = jnp.log(model.transitions).astype(unary.dtype)
    states = jax.vmap(lambda key: chains.draw_path(key, unary, pair))(keys).reshape(steps)
    members = jnp.broadcast_to(eta, (*steps, size, *model.family.param_shape))
    chosen = members[*jnp.indices(steps, sparse=True), states]
    return states, nan_unless(jnp.all(states >= 0), cast(chosen, float_dtype(eta)))
