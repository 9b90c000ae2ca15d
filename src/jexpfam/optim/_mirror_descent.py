"""Mirror descent: parameters are means, and steps are taken in natural parameters."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._duality import from_mean
from jexpfam.core._family import Family, require_family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.numerics._arrays import epsilon, leading_shape, nan_unless
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.optim._guard import shorten
from jexpfam.optim._transformation import (
    like,
    needs_true_gradient,
    require_leaves,
    require_params,
    scale_by_rate,
    with_extra_args,
    without_cached_gradient,
)


@saved("optim.MirrorDescentState")
class MirrorDescentState(NamedTuple):
    """The iterate in the dual space, where a weight too small for a float is still held.

    Attributes:
        natural_params: The iterate. `params` are its means, rounded.
        inner_state: The state of the rate's schedule, or of the optimizer that stands for it.
        displayed: The `params` that the last step led to. Where the next step is given others, it
            starts from those.
    """

    natural_params: optax.Params
    inner_state: optax.OptState
    displayed: optax.Params


def mirror_descent(
    family: Family, learning_rate: optax.ScalarOrSchedule | optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """`μ ← ∇A(∇A*(μ) − γ ∇f)`, which minimises `γ ∇f·μ' + KL(μ' ‖ μ)` over `μ'`.

    It visits the same distributions as `natural_gradient` does in natural parameters, with no
    linear solve, and stays in the domain in the same way. A mean on the boundary stays there. In a
    chain it comes last.

    An optimizer in place of `γ` is given `∇f` as its gradient, and a line search in it sees
    `η ↦ f(∇A(η))` and the gradient of that. So `optax.chain(optax.sgd(1.0), search)` is mirror
    descent with a searched rate. L-BFGS, and any optimizer with both a memory and a search, runs
    wholly on that function. Pass `value`, `grad` and `value_fn` in terms of the means.

    Args:
        family: The family. Each leaf of the parameters is a mean, `batch + param_shape`.
        learning_rate: `γ`, a schedule, or an optax optimizer to run in the dual space.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from jexpfam import families, optim
        >>> optimizer, rate = optim.mirror_descent(families.poisson(), 1.0), jnp.array(6.0)
        >>> updates, _ = optimizer.update(jnp.log(3.0), optimizer.init(rate), rate)
        >>> round(float(optax.apply_updates(rate, updates)), 9)
        2.0
    """
    require_family(family)

    def to_dual(mu: Array) -> Array:
        require_leaves(family, mu)
        batch = leading_shape("params", mu, family.param_shape)
        if np.broadcast_shapes(batch, family.batch_shape) != batch:
            raise ValueError(
                f"The family's `args` have batch shape {family.batch_shape} and each row has its "
                f"own mean, but `params` has batch shape {batch}."
            )
        eta = from_mean(family, mu)
        if is_concrete(eta) and np.isnan(np.asarray(eta)).any():
            raise ValueError(
                f"`params` must be mean parameters, but no member of the {family.name} family has "
                "some of these means. Make them from natural parameters with `jexpfam.to_mean`."
            )
        return eta

    moves = (functools.partial(function, family) for function in (_follow, _limit, _settle))
    return _descent("mirror_descent", learning_rate, _Mirror(to_dual, *moves))


def exponentiated_gradient(
    learning_rate: optax.ScalarOrSchedule | optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """`w_k ← w_k exp(−γ ∂f/∂w_k) / Z`, which is mirror descent on the simplex.

    The last axis of each leaf of the parameters must be non-negative and sum to 1. A weight that
    starts at 0 stays there, but one that shrinks, however far, can grow back. In a chain it comes
    last.

    Args:
        learning_rate: `γ`, a schedule, or an optax optimizer to run on the logarithms. See
            `mirror_descent` for one with a line search.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from jexpfam import optim
        >>> optimizer, w = optim.exponentiated_gradient(1.0), jnp.array([0.5, 0.5])
        >>> updates, _ = optimizer.update(jnp.log(jnp.array([1.0, 3.0])), optimizer.init(w), w)
        >>> optax.apply_updates(w, updates).round(9).tolist()
        [0.75, 0.25]
    """

    def to_dual(weights: Array) -> Array:
        if np.ndim(weights) == 0:
            raise ValueError(
                "Each leaf of `params` must be an array of weights, not a scalar. Make a list into "
                "an array."
            )
        return jnp.log(ranges.require("params", weights, ranges.DISTRIBUTION))

    mirror = _Mirror(to_dual, _follow_on_simplex, _limit_on_simplex, _settle_on_simplex)
    return _descent("exponentiated_gradient", learning_rate, mirror)


class _Mirror(NamedTuple):
    """A dual space, for one leaf of the parameters.

    Attributes:
        to_dual: From a mean to `η`.
        follow: From `(η, displayed, params)` to `η`, restarted where the caller changed `params`.
        limit: From `(η, step)` to the step that can be taken.
        settle: From `η` to the form in which it is kept, and its mean.
    """

    to_dual: Callable[[Array], Array]
    follow: Callable[[Array, Array, Array], Array]
    limit: Callable[[Array, Array], Array]
    settle: Callable[[Array], tuple[Array, Array]]


def _descent(
    name: str, learning_rate: optax.ScalarOrSchedule | optax.GradientTransformation, mirror: _Mirror
) -> optax.GradientTransformationExtraArgs:
    is_optimizer = hasattr(learning_rate, "init") and hasattr(learning_rate, "update")
    inner = with_extra_args(learning_rate if is_optimizer else scale_by_rate(learning_rate))

    def init(params: optax.Params) -> MirrorDescentState:
        dual = jax.tree.map(mirror.to_dual, params)
        inner_state = inner.init(jax.tree.map(_unless_infinite, dual, dual))
        displayed = jax.tree.map(lambda eta, mu: jnp.array(mu, eta.dtype), dual, params)
        return MirrorDescentState(dual, inner_state, displayed)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        require_params(name, params)
        dual = jax.tree.map(mirror.follow, state.natural_params, state.displayed, params)
        gradient, finite = (jax.tree.map(_unless_infinite, dual, x) for x in (updates, dual))
        if needs_true_gradient(state.inner_state):
            gradient = _dual_gradient(mirror, dual, gradient)
        if is_optimizer and "value_fn" in extra:
            extra["value_fn"] = _dual_loss(mirror, dual, params, extra["value_fn"])
        if is_optimizer and "grad" in extra:
            extra["grad"] = _dual_gradient(mirror, dual, extra["grad"])
        steps, inner_state = inner.update(gradient, state.inner_state, finite, **extra)
        dual, means = _arrive(mirror, dual, jax.tree.map(mirror.limit, dual, like(steps, dual)))
        updates = jax.tree.map(_difference, params, like(means, params))
        displayed = like(optax.apply_updates(params, updates), dual)
        # A line search caches its last gradient for the caller, but here that is the dual one.
        return updates, MirrorDescentState(dual, without_cached_gradient(inner_state), displayed)

    return optax.GradientTransformationExtraArgs(init, update)


def _arrive(mirror: _Mirror, dual: Any, steps: Any) -> tuple[Any, Any]:
    """The dual point after these steps, and its means."""
    pairs = jax.tree.map(lambda eta, step: mirror.settle(eta + step), dual, steps)
    dual, means = (jax.tree.map(lambda _, p, i=i: p[i], dual, pairs) for i in range(2))
    return dual, means


def _dual_gradient(mirror: _Mirror, dual: Any, gradient: Any) -> Any:
    """`∇η f = F(η) ∇μ f`."""

    def of_leaf(eta: Array, gradient: Array) -> Array:
        _, pull_back = jax.vjp(lambda eta: mirror.settle(eta)[1], eta)
        return _unless_infinite(eta, pull_back(_unless_infinite(eta, gradient))[0])

    return jax.tree.map(of_leaf, dual, gradient)


def _dual_loss(
    mirror: _Mirror, dual: Any, params: Any, value_fn: Callable[..., Array]
) -> Callable[..., Array]:
    """`η ↦ f(∇A(η))`, for the points that a line search tries from `dual`."""

    def held_on_boundary(eta: Array, mean: Array) -> Array:
        return jnp.where(jnp.isinf(eta), jax.lax.stop_gradient(mean), mean)

    # A line search passes on only those extra arguments that the signature of `value_fn` names.
    @functools.wraps(value_fn)
    def loss(point: Any, /, *args: Any, **named: Any) -> Array:
        steps = jax.tree.map(lambda eta, end: _unless_infinite(eta, end - eta), dual, point)
        limited = jax.tree.map(mirror.limit, dual, steps)
        means = jax.tree.map(held_on_boundary, dual, _arrive(mirror, dual, limited)[1])
        value = value_fn(like(means, params), *args, **named)
        is_inside = jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, limited, steps))).all()
        # Huge but finite: if backtracking meets only infinities, its rate stays at 0 ever after.
        return jnp.where(is_inside, value, jnp.finfo(value.dtype).max / 2)

    return loss


def _unless_infinite(eta: Array, value: Array) -> Array:
    """Zero `value` on the boundary, where nothing moves and the gradient may be undefined."""
    return jnp.where(jnp.isinf(eta), 0, jnp.asarray(value, eta.dtype))


@jax.jit
def _difference(old: Array, new: Array) -> Array:
    """`new − old`, nudged so that adding it to `old` gives 0 only if `new` is 0."""
    change = new - old
    return jnp.where(change == -old, change * jnp.where(new == 0, 1, 1 - epsilon(new)), change)


def _changed(displayed: Array, params: Array, ndim: int) -> Array:
    """Which rows, each of `ndim` axes, differ by more than rounding."""
    differs = jnp.abs(params - displayed) > 8 * epsilon(params) * jnp.abs(displayed)
    return jnp.any(differs, axis=tuple(range(-ndim, 0)), keepdims=True)


@jax.jit
def _follow(family: Family, eta: Array, displayed: Array, params: Array) -> Array:
    changed = _changed(displayed, params, len(family.param_shape))

    def restart() -> Array:
        return jnp.where(changed, from_mean(family, params.astype(eta.dtype)), eta)

    return jax.lax.cond(jnp.any(changed), restart, lambda: eta)


@jax.jit
def _follow_on_simplex(logits: Array, displayed: Array, weights: Array) -> Array:
    changed = _changed(displayed, weights, 1)
    return jnp.where(changed, jnp.log(jnp.where(changed, weights, 1).astype(logits.dtype)), logits)


@jax.jit
def _limit(family: Family, eta: Array, step: Array) -> Array:
    # At a limit such as η = −inf the guard may give NaN, so such entries take no step.
    return _unless_infinite(eta, shorten(family, eta, step))


@jax.jit
def _settle(family: Family, eta: Array) -> tuple[Array, Array]:
    return map_examples(_recentre, family, {"params": eta})


def _recentre(family: Family, eta: Array) -> tuple[Array, Array]:
    """Return `η` and its mean, less any large constant whose removal leaves that mean alone.

    A gradient with a large common part moves all logits together, and they would lose digits.
    """
    mean = unbatched.mean_map(family, unbatched.saturate(family, eta))
    if eta.size == 1:
        return eta, mean
    offset = jax.lax.stop_gradient(jnp.max(eta))
    error = jnp.abs(unbatched.mean_map(family, eta - offset) - mean)
    same = jnp.all(error <= 64 * epsilon(eta) * jnp.abs(mean)) & jnp.all(jnp.isfinite(mean))
    movable = same & (jnp.abs(offset) > 1) & unbatched.in_domain(family, eta - offset)
    return jnp.where(movable, eta - offset, eta), mean


@jax.jit
def _limit_on_simplex(logits: Array, step: Array) -> Array:
    return nan_unless(jnp.all(jnp.isfinite(step), axis=-1, keepdims=True), step)


@jax.jit
def _settle_on_simplex(logits: Array) -> tuple[Array, Array]:
    logits = jax.nn.log_softmax(logits)
    return logits, jnp.exp(logits)
