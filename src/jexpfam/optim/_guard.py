"""Shortening a step that would leave the domain, run away, or exceed a bound on its KL."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._divergences import unbatched_kl
from jexpfam.core._family import Family, require_family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import walk_to
from jexpfam.numerics._arrays import FOR_SINGLE, epsilon, to_single
from jexpfam.numerics._bregman import finite_difference
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.optim._transformation import (
    like,
    over_members,
    require_leaves,
    require_non_negative,
    require_params,
)

# The search for a step of a given KL ends within this fraction below the bound.
_SLACK = 0.01
_MAX_TRIES = 40
# What a step's KL may exceed a bound by, and the most that it may exceed what `F` predicts.
_SPARE_KL, _MOST_EXCESS = 4, 1e6
# A step along which so little variance is left at its end has saturated the member.
_LEAST_CURVATURE = 1e-9


def keep_in_domain(family: Family) -> optax.GradientTransformationExtraArgs:
    """Shorten updates of natural parameters so that they stay in the family's domain.

    An update that stays inside is returned exactly as it came. Any other is halved until it goes
    at most half of the way to the boundary, for each member of the batch apart. An update that is
    NaN stays NaN. Put this last in a chain, after the learning rate.

    Args:
        family: The family. Each leaf of the parameters has shape `batch + param_shape`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from jexpfam import families, optim
        >>> optimizer = optax.chain(optax.sgd(1.0), optim.keep_in_domain(families.exponential()))
        >>> eta = jnp.array([-1.0, -1.0])
        >>> optimizer.update(jnp.array([-0.9, -3.0]), optimizer.init(eta), eta)[0].tolist()
        [0.9, 0.375]
    """
    require_family(family)

    def init(params: optax.Params) -> optax.EmptyState:
        require_leaves(family, params)
        for eta in jax.tree.leaves(params):
            _require_in_domain(family, eta)
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        require_params("keep_in_domain", params)
        return jax.tree.map(functools.partial(shorten, family), params, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def keep_from_running_away(family: Family) -> optax.GradientTransformationExtraArgs:
    """`keep_in_domain`, which also shortens an update until its `runaway_kl` is 1.

    The two are one link of a chain, so that a stored optimizer state keeps its structure.
    """
    inside = keep_in_domain(family)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        updates, state = inside.update(updates, state, params)
        shorten_runaway = functools.partial(_rescale, _trusted_size, family)
        return jax.tree.map(shorten_runaway, params, updates), state

    return optax.GradientTransformationExtraArgs(inside.init, update)


def limit_kl(family: Family, max_kl: float | Array) -> optax.GradientTransformation:
    """Shorten each member's update until `KL(old ‖ new)` is at most `max_kl`."""
    require_non_negative(max_kl=max_kl)
    return optax.stateless_with_tree_map(
        lambda step, eta: _rescale(_size_within_kl, family, eta, step, max_kl)
    )


@jax.jit
def shorten(family: Family, eta: Array, step: Array) -> Array:
    """`keep_in_domain` for one array of shape `batch + param_shape`."""
    return _rescale(_size_in_domain, family, eta, without_overflow(like(step, eta)))


def _size_in_domain(family: Family, eta: Array, step: Array) -> Array:
    def is_allowed(size: Array) -> Array:
        end = eta + size * step  # which the optimizer will round
        return is_reachable(family, eta, to_single(end) if FOR_SINGLE.value else end)

    is_valid = unbatched.in_domain(family, eta) & ~jnp.any(jnp.isnan(step))
    return allowed_size(is_allowed, is_valid, eta.dtype)


def _size_within_kl(family: Family, eta: Array, step: Array, bound: Array) -> Array:
    return size_within(lambda size: unbatched_kl(family, eta, eta + size * step), bound)


def _trusted_size(family: Family, eta: Array, step: Array) -> Array:
    one = jnp.ones((), eta.dtype)
    return size_within(lambda size: runaway_kl(family, eta, eta + size * step, size), one)


def runaway_kl(family: Family, eta: Array, end: Array, size: Array) -> Array:
    """`KL(η ‖ end)`, or 0 for a whole step that has not run away.

    Where `F` is tiny, as for an unlikely class, a natural-gradient step overshoots, and each next
    one more so. Its KL is then above both twice what `F` predicts and the KL back, or it ends where
    `F` has vanished. An exact step to a far member seldom does either.
    """
    step, start = finite_difference(end, eta), unbatched.saturate(family, eta)

    def with_slope(t: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda eta: unbatched.partition(family, eta), (start + t * step,), (step,))

    ends = jnp.array([0, 1], eta.dtype)
    (values, slopes), (_, curvatures) = jax.jvp(
        jax.vmap(with_slope), (ends,), (jnp.ones_like(ends),)
    )
    rise, rounding = values[1] - values[0], 64 * epsilon(eta) * (abs(values[0]) + abs(slopes[0]))
    there, back = rise - slopes[0] - rounding, slopes[1] - rise
    overshoots = ~(there - curvatures[0] <= _SPARE_KL + jnp.minimum(back, _MOST_EXCESS))
    saturates = (there > _SPARE_KL) & (abs(curvatures[1]) < _LEAST_CURVATURE)
    return jnp.where((size < 1) | overshoots | saturates, there, 0)


@jax.jit(static_argnums=0)
def _rescale(
    size_of: Callable[..., Array], family: Family, eta: Array, step: Array, *settings: Array
) -> Array:
    """Multiply each member's step by `size_of(family, eta, step)`, which is not differentiated."""
    frozen, start, direction, settings = jax.lax.stop_gradient((family, eta, step, settings))
    sizes = over_members(size_of, frozen, {"params": start, "updates": direction}, *settings)
    return like(step * sizes.reshape(sizes.shape + (1,) * len(family.param_shape)), eta)


def without_overflow(step: Array) -> Array:
    """Make infinite entries the largest finite number, which halving can shorten."""
    return jnp.nan_to_num(step, nan=jnp.nan)


def allowed_size(is_allowed: Callable[[Array], Array], is_valid: Array, dtype: Any) -> Array:
    """1 if that size is allowed, or else half of the largest power of ½ that is.

    The spare halving keeps the point off the boundary. The size is NaN unless `is_valid`.
    """

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        size, had_room, _ = state
        allowed = is_allowed(size)
        done = (allowed & had_room) | (size == 0)
        return jnp.where(done, size, size / 2), allowed, ~done

    start = jnp.ones((), dtype), jnp.asarray(True), is_valid
    size = jax.lax.while_loop(lambda state: state[2], attempt, start)[0]
    return jnp.where(is_valid, size, jnp.nan)


def is_reachable(family: Family, eta: Array, end: Array) -> Array:
    """Whether `end` is in the domain, given that `eta` is, for one example.

    A declared `domain` settles that. Without one, `A` may be finite beyond a pole, so the way to
    `end` is walked in strides that are too short to cross one.
    """
    overflowed = jnp.any(jnp.isfinite(eta) & ~jnp.isfinite(end))
    inside = unbatched.in_domain(family, end) & ~overflowed
    return inside if family.domain is not None else walk_to(family, eta, end, inside)


def _require_in_domain(family: Family, eta: Array) -> None:
    inside = map_examples(unbatched.in_domain, family, {"params": eta})
    if is_concrete(inside) and not np.all(inside):
        raise ValueError(
            f"`params` must be natural parameters in the domain of the {family.name} family, but "
            f"{np.size(inside) - np.sum(inside)} of {np.size(inside)} are not. Make them with "
            "`jexpfam.from_standard` or `jexpfam.from_mean`. For the weights of a model, use "
            "`model_natural_gradient`."
        )


class _Bracket(NamedTuple):
    size: Array
    low: Array  # the largest size known to be allowed
    high: Array  # the least size known not to be
    tries: Array
    running: Array


def size_within(divergence: Callable[[Array], Array], bound: Array) -> Array:
    """1 if `divergence(1)` is at most `bound`, or else a size at which it is just below that."""

    def attempt(state: _Bracket) -> _Bracket:
        value = divergence(state.size)
        allowed = value <= bound
        low = jnp.where(allowed, state.size, state.low)
        high = jnp.where(allowed, state.high, state.size)
        # A short step's divergence is quadratic in its size. Bisection takes over where it is not.
        guess = state.size * jnp.sqrt(bound * (1 - _SLACK / 2) / value)
        trusted = (guess > low) & (guess < high) & ((state.tries < 3) | (low == 0))
        size = jnp.where(
            trusted, guess, jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 16)
        )
        done = allowed & ((state.size == 1) | (value >= bound * (1 - _SLACK)))
        return _Bracket(size, low, high, state.tries + 1, ~done & (state.tries < _MAX_TRIES))

    one = jnp.ones_like(bound)
    start = _Bracket(one, 0 * one, one, jnp.int32(0), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.running, attempt, start).low
