"""Shortening a step that would leave the domain, and no other."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, require_family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import walk_to
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.optim._transformation import like, over_members, require_leaves, require_params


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
        shortened = jax.tree.map(lambda eta, step: shorten(family, eta, step), params, updates)
        return like(shortened, params), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def shorten(family: Family, eta: Array, step: Array) -> Array:
    """`keep_in_domain` for one array of shape `batch + param_shape`."""
    step = without_overflow(like(step, eta))
    frozen, start, direction = jax.lax.stop_gradient((family, eta, step))
    size = over_members(_step_size, frozen, {"params": start, "updates": direction})
    return step * size.reshape(size.shape + (1,) * len(family.param_shape))


def without_overflow(step: Array) -> Array:
    """Make infinite entries the largest finite number, which halving can shorten."""
    return jnp.nan_to_num(step, nan=jnp.nan)


def allowed_size(is_allowed: Callable[[Array], Array], is_valid: Array, dtype: Any) -> Array:
    """1 if that is allowed, or else the first power of ½ that is allowed as its double is.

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


def _step_size(family: Family, eta: Array, step: Array) -> Array:
    is_valid = unbatched.in_domain(family, eta) & ~jnp.any(jnp.isnan(step))
    return allowed_size(
        lambda size: is_reachable(family, eta, eta + size * step), is_valid, eta.dtype
    )


def _require_in_domain(family: Family, eta: Array) -> None:
    inside = map_examples(unbatched.in_domain, family, {"params": eta})
    if is_concrete(inside) and not np.all(inside):
        raise ValueError(
            f"`params` must be natural parameters in the domain of the {family.name} family, but "
            f"{np.size(inside) - np.sum(inside)} of {np.size(inside)} are not. Make them with "
            "`jexpfam.from_standard` or `jexpfam.from_mean`. For the weights of a model, use "
            "`model_natural_gradient`."
        )
