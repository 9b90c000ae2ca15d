"""Natural gradient descent, on natural parameters or on a model that yields them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jexpfam.core import _single
from jexpfam.core._batching import leading_shape, map_examples
from jexpfam.core._density import in_domain
from jexpfam.core._derivatives import to_mean
from jexpfam.core._family import Family, require_family
from jexpfam.numerics._arrays import cast, float_dtype, nan_unless
from jexpfam.optim._guard import allowed_size, is_reachable, keep_in_domain, without_overflow
from jexpfam.optim._inverse_fisher import Prepare, Product, precondition, solve_dense
from jexpfam.optim._transformation import (
    like,
    over_members,
    require_arguments,
    require_non_negative,
    require_params,
    scale_by_rate,
)

NaturalFn = Callable[[Any, Any], Array]

_MAX_PARAM_SIZE = 4096


def natural_gradient(
    family: Family, learning_rate: optax.ScalarOrSchedule, damping: float | Array = 0.0
) -> optax.GradientTransformationExtraArgs:
    """`η ← η − γ (F(η) + λI)⁻¹ ∇f`, shortened only where it would leave the domain.

    Without damping this is `η ← η − γ ∇μ f`, and on the log-loss at rate 1 it is Newton's method.
    For a family that is not minimal it is one of the steps that all give the same distribution.

    Args:
        family: The family, with at most 4096 natural parameters. Each leaf of the parameters has
            shape `batch + param_shape`, and each member of the batch has its own `F`.
        learning_rate: `γ`, or a schedule.
        damping: `λ`, at least 0.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> import jexpfam as jef
        >>> family, eta = jef.families.exponential(), jnp.array(-9.0)
        >>> optimizer = jef.optim.natural_gradient(family, 1.0)
        >>> state = optimizer.init(eta)
        >>> for _ in range(15):
        ...     gradient = jax.grad(jef.log_loss, 1)(family, eta, [1.0, 3.0])
        ...     updates, state = optimizer.update(gradient, state, eta)
        ...     eta = optax.apply_updates(eta, updates)
        >>> round(float(eta), 9)
        -0.5
    """
    require_family(family)
    if (size := math.prod(family.param_shape)) > _MAX_PARAM_SIZE:
        raise ValueError(
            f"`natural_gradient` factors the Fisher matrix, for up to {_MAX_PARAM_SIZE} natural "
            f"parameters, but the {family.name} family has {size}. Use the matrix-free "
            "`model_natural_gradient(family, lambda eta, batch: eta, ...)`."
        )
    require_non_negative(damping=damping)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        require_params("natural_gradient", params)
        return jax.tree.map(lambda *x: _direction(family, *x, damping), params, updates), state

    return optax.chain(
        optax.GradientTransformationExtraArgs(optax.init_empty_state, update),
        scale_by_rate(learning_rate),
        keep_in_domain(family),
    )


def model_natural_gradient(
    family: Family,
    natural_fn: NaturalFn,
    learning_rate: optax.ScalarOrSchedule,
    damping: float | Array = 1e-3,
    *,
    solver: str = "auto",
    max_cg_steps: int | Array = 200,
    tolerance: float | Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`θ ← θ − γ (mean JᵀF(η)J + λI)⁻¹ ∇f`, for a model `η = natural_fn(θ, batch)`.

    Call it as `update(grads, state, params, batch=batch)`, which `train` does. A step is shortened
    only if it would take some `η` of that batch out of the domain. On a canonical GLM, with rate 1
    and no damping, it is Fisher scoring.

    Args:
        family: The family of the model's output.
        natural_fn: From any pytree `params` and `batch` to shape `batch_shape + param_shape`. `F`
            is the mean over all of `batch_shape`, to match a loss that is that mean.
        learning_rate: `γ`, or a schedule.
        damping: `λ`, at least 0.
        solver: See `scale_by_inverse_fisher`. By default, memory is linear in the number of
            parameters once there are more than 256.
        max_cg_steps: See `scale_by_inverse_fisher`.
        tolerance: See `scale_by_inverse_fisher`.
    """
    require_family(family)
    require_arguments("natural_fn", natural_fn, "params", "batch")

    def product_at(params: optax.Params, extra: Mapping[str, Any]) -> Prepare:
        if "batch" not in extra:
            raise ValueError(
                "`model_natural_gradient` needs the data that `natural_fn` takes. Call "
                "`update(grads, state, params, batch=batch)`, with `batch=None` if there is none."
            )
        return Partial(_pullback_product, Partial(natural_fn), family, params, extra["batch"])

    def guard(updates: Any, state: Any, params: Any, *, batch: Any, **_: Any) -> tuple[Any, Any]:
        return _shorten_model_step(natural_fn, family, params, updates, batch), state

    return optax.chain(
        precondition(
            "model_natural_gradient", product_at, damping, solver, max_cg_steps, tolerance
        ),
        scale_by_rate(learning_rate),
        optax.GradientTransformationExtraArgs(optax.init_empty_state, guard),
    )


@jax.jit
def _direction(family: Family, eta: Array, gradient: Array, damping: Array) -> Array:
    if gradient.shape != eta.shape:
        raise ValueError(f"A gradient has shape {gradient.shape}, but `params` has {eta.shape}.")
    fisher = over_members(_single.fisher, jnp.mean, family, {"params": eta})
    size, damping = fisher.shape[-1], damping.astype(fisher.dtype)

    def solve(fisher: Array, vector: Array) -> Array:
        # Where F is at the edge of the floats, the answer may overflow; the guard shortens it.
        direction = solve_dense(fisher + damping * jnp.eye(size, dtype=fisher.dtype), vector)
        return nan_unless(jnp.all(jnp.isfinite(vector)) & (damping >= 0), jnp.nan_to_num(direction))

    vectors = gradient.astype(fisher.dtype).reshape(*fisher.shape[:-1])
    return jnp.vectorize(solve, signature="(k,k),(k)->(k)")(fisher, vectors).reshape(eta.shape)


def _natural_params(natural_fn: NaturalFn, family: Family, params: Any, batch: Any) -> Array:
    """The model's `η`, with a row for each row of the family's `args`."""
    eta = cast(natural_fn(params, batch), float_dtype(*jax.tree.leaves(params)))
    own = leading_shape("natural_fn(params, batch)", eta, family.param_shape)
    return jnp.broadcast_to(eta, jnp.broadcast_shapes(own, family.batch_shape) + family.param_shape)


def _pullback_product(natural_fn: NaturalFn, family: Family, params: Any, batch: Any) -> Product:
    """`v ↦ mean JᵀF J v`, with the model and `∇A` evaluated once for all `v`."""
    eta, push = jax.linearize(lambda p: _natural_params(natural_fn, family, p, batch), params)
    _, fisher_product = jax.linearize(lambda eta: to_mean(family, eta), eta)
    pull, share = jax.linear_transpose(push, params), math.prod(family.param_shape) / eta.size
    return lambda v: pull(share * fisher_product(push(v)))[0]


@jax.jit(static_argnums=0)
def _shorten_model_step(
    natural_fn: NaturalFn, family: Family, params: Any, updates: Any, batch: Any
) -> Any:
    updates = jax.tree.map(without_overflow, like(updates, params))
    family, start, direction, batch = jax.lax.stop_gradient((family, params, updates, batch))
    eta = _natural_params(natural_fn, family, start, batch)

    def is_allowed(size: Array) -> Array:
        moved = optax.apply_updates(start, jax.tree.map(lambda step: size * step, direction))
        end = _natural_params(natural_fn, family, moved, batch)
        return jnp.all(map_examples(is_reachable, family, {"eta": eta, "end": end}))

    is_valid = jnp.all(in_domain(family, eta)) & ~jnp.any(jnp.isnan(ravel_pytree(direction)[0]))
    size = allowed_size(is_allowed, is_valid, eta.dtype)
    return like(jax.tree.map(lambda step: size * step, updates), params)
