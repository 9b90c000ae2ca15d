"""Natural gradient descent: on natural parameters, on a model, or from any Fisher product."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._density import in_domain
from jexpfam.core._divergences import kl_divergence
from jexpfam.core._family import Family, require_family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._fisher import solve_fisher
from jexpfam.numerics._arrays import cast, float_dtype, leading_shape, nan_unless, result_type
from jexpfam.numerics._packing import join
from jexpfam.numerics._sizes import COLUMNS_AT_ONCE, MAX_DENSE_FISHER
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._linear import Account, solve_dense, solve_iteratively
from jexpfam.numerics.solvers._status import ConvergenceWarning, warn
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.optim._guard import (
    allowed_size,
    is_reachable,
    keep_from_running_away,
    limit_kl,
    runaway_kl,
    size_within,
    without_overflow,
)
from jexpfam.optim._transformation import (
    like,
    over_members,
    require_arguments,
    require_non_negative,
    require_params,
    require_shapes,
    scale_by_rate,
)

Product = Callable[[Any], Any]
# Does the work that all products of one solve share. As a `Partial`, it can be passed into `jit`.
Prepare = Callable[[], Product]

_SOLVERS = ("auto", "dense", "cg")
NaturalFn = Callable[[Any, Any], Array]

# A step whose estimated relative error is this large gets a warning.
_SPOILT = 0.5


@saved("optim.InverseFisherState")
class InverseFisherState(NamedTuple):
    """How the last solve went. For several leaves or members, each field is the largest of theirs.

    Attributes:
        num_products: How many Fisher-vector products it took.
        residual: `‖(F + λI) d − g‖ / ‖g‖`. Above the tolerance, the solve was cut short. A solve
            in closed form takes no product, and repeats its `step_error` here.
        step_error: An estimate of the relative error of `d`, from stopping early and from rounding.
            Near 1, or NaN, the step is not the natural gradient.
        num_dropped: Directions that got no step, since `F + λI` could not be told from zero there.
            `natural_gradient` does not count those that change no distribution; the others do.
    """

    num_products: Array
    residual: Array
    step_error: Array
    num_dropped: Array


def scale_by_inverse_fisher(
    fisher_vector_product: Callable[..., Any],
    damping: float | Array = 0.0,
    *,
    solver: str = "auto",
    max_cg_steps: int | Array = 200,
    tolerance: float | Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Turn a gradient `g` into `(F + λI)⁻¹ g`, for the Fisher information `F` of any model.

    Follow it with `optax.scale_by_learning_rate`. `F` may be singular if `g` is in its range.

    Args:
        fisher_vector_product: From `(params, v)` to `F v`, all pytrees of one structure. It also
            receives those extra arguments of `update`, such as `batch`, that it names.
        damping: `λ`, at least 0.
        solver: `"cg"` is preconditioned conjugate gradients, in memory linear in the parameters.
            `"dense"` forms and factors `F`, and is exact. `"auto"` is dense up to 256 parameters.
        max_cg_steps: The most products that one solve by conjugate gradients may take. A solve
            that is cut short still points downhill, and its state shows the residual.
        tolerance: It stops when the residual and the estimated error of the step are both this
            small, relatively. The default is `eps^⅔` of the dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jexpfam import optim
        >>> part = optim.scale_by_inverse_fisher(lambda params, v: jnp.array([4.0, 0.25]) * v)
        >>> params = jnp.zeros(2)
        >>> part.update(jnp.ones(2), part.init(params), params)[0].tolist()
        [0.25, 4.0]
    """
    if not callable(fisher_vector_product):
        raise TypeError("`fisher_vector_product` must be a function from `(params, v)` to `F v`.")

    def product_at(params: optax.Params, extra: Mapping[str, Any]) -> Prepare:
        # `jit` takes a function as an argument only if it is wrapped in `Partial`.
        named = _named_by(fisher_vector_product, extra)
        named = {k: Partial(v) if callable(v) else v for k, v in named.items()}
        return Partial(functools.partial, Partial(fisher_vector_product), params, **named)

    return _precondition(
        "scale_by_inverse_fisher", product_at, damping, solver, max_cg_steps, tolerance
    )


def natural_gradient(
    family: Family,
    learning_rate: optax.ScalarOrSchedule,
    damping: float | Array = 0.0,
    *,
    max_kl: float | Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`η ← η − γ (F(η) + λI)⁻¹ ∇f`, shortened only where it would leave the domain or run away.

    Without damping this is `η ← η − γ ∇μ f`, and on the log-loss at rate 1 it is Newton's method.
    For a family that is not minimal it is one of the steps that all give the same distribution.
    A step runs away if its KL is far above what `F` predicts, as from confident logits.

    The solve uses the family's structure, and past 256 parameters without any, conjugate gradients.
    The first part of the state is an `InverseFisherState`, which tells when rounding has spoilt a
    step. Outside `jit` that also warns.

    Args:
        family: The family. Each leaf of the parameters has shape `batch + param_shape`, and each
            member of the batch has its own `F`.
        learning_rate: `γ`, or a schedule.
        damping: `λ`, at least 0.
        max_kl: If given, each member's step is shortened until `KL(old ‖ new)` is just below it.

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
    require_non_negative(damping=damping)

    def solve(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        require_params("natural_gradient", params)
        updates, state = _directions(family, params, updates, damping)
        if is_concrete(state) and state.step_error >= _SPOILT:
            warn(
                "natural_gradient: rounding has spoilt this step, as the Fisher information of "
                f"the {family.name} family is nearly singular there. Add `damping`, enable x64, or "
                "for a location far from zero centre the data or give the family a `frame`.",
                ConvergenceWarning,
            )
        return updates, state

    parts = [
        optax.GradientTransformationExtraArgs(_initial_state, solve),
        scale_by_rate(learning_rate),
        keep_from_running_away(family),
    ]
    return optax.chain(*parts) if max_kl is None else optax.chain(*parts, limit_kl(family, max_kl))


def model_natural_gradient(
    family: Family,
    natural_fn: NaturalFn,
    learning_rate: optax.ScalarOrSchedule,
    damping: float | Array = 1e-3,
    *,
    solver: str = "auto",
    max_cg_steps: int | Array = 200,
    tolerance: float | Array | None = None,
    max_kl: float | Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`θ ← θ − γ (mean JᵀF(η)J + λI)⁻¹ ∇f`, for a model `η = natural_fn(θ, batch)`.

    Call it as `update(grads, state, params, batch=batch)`, which `train` does. A step is shortened
    only if it would take some `η` of that batch out of the domain, or if on average they run away,
    as for `natural_gradient`. On a canonical GLM, with rate 1 and no damping, it is Fisher scoring.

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
        max_kl: If given, a step is shortened until the mean of `KL(old ‖ new)` over the batch is
            just below it.
    """
    require_family(family)
    require_arguments("natural_fn", natural_fn, "params", "batch")
    if max_kl is not None:
        require_non_negative(max_kl=max_kl)

    def product_at(params: optax.Params, extra: Mapping[str, Any]) -> Prepare:
        if "batch" not in extra:
            raise ValueError(
                "`model_natural_gradient` needs the data that `natural_fn` takes. Call "
                "`update(grads, state, params, batch=batch)`, with `batch=None` if there is none."
            )
        return Partial(_pullback_product, Partial(natural_fn), family, params, extra["batch"])

    def guard(updates: Any, state: Any, params: Any, *, batch: Any, **_: Any) -> tuple[Any, Any]:
        return _shorten_model_step(natural_fn, family, params, updates, batch, max_kl), state

    return optax.chain(
        _precondition(
            "model_natural_gradient", product_at, damping, solver, max_cg_steps, tolerance
        ),
        scale_by_rate(learning_rate),
        optax.GradientTransformationExtraArgs(optax.init_empty_state, guard),
    )


def _initial_state(params: optax.Params) -> InverseFisherState:
    """The state before any solve."""
    return _as_state(Account(*jnp.zeros(4, float_dtype(*jax.tree.leaves(params)))))


def _as_state(account: Account) -> InverseFisherState:
    """The public form of a solver's account."""
    count, residual, error, dropped = account
    return InverseFisherState(count.astype(jnp.int32), residual, error, dropped.astype(jnp.int32))


def _precondition(
    name: str,
    product_at: Callable[[optax.Params, Mapping[str, Any]], Prepare],
    damping: float | Array,
    solver: str,
    max_cg_steps: int | Array,
    tolerance: float | Array | None,
) -> optax.GradientTransformationExtraArgs:
    """The transformation that inverts the product `product_at(params, extra_args)()`."""
    if solver not in _SOLVERS:
        raise ValueError(f"`solver` must be one of {_SOLVERS}, not {solver!r}.")
    require_non_negative(damping=damping, max_cg_steps=max_cg_steps)
    if tolerance is not None:
        require_non_negative(tolerance=tolerance)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        require_params(name, params)
        gradient = like(jax.tree.map(jnp.asarray, updates), params)
        return _solve(product_at(params, extra), gradient, damping, max_cg_steps, tolerance, solver)

    return optax.GradientTransformationExtraArgs(_initial_state, update)


@jax.jit(static_argnames="solver")
def _solve(
    prepare: Prepare,
    gradient: Any,
    damping: Array,
    max_steps: Array,
    tolerance: Array | None,
    solver: str,
) -> tuple[Any, InverseFisherState]:
    flat, unflatten = ravel_pytree(gradient)
    dtype = float_dtype(flat)
    with jax.default_matmul_precision("highest"):
        product = prepare()

    def damped(vector: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            image = product(unflatten(vector.astype(flat.dtype)))
        require_shapes(image, gradient, "`fisher_vector_product` must return the shapes")
        return ravel_pytree(image)[0].astype(dtype) + damping.astype(dtype) * vector

    if solver == "dense" or (solver == "auto" and flat.size <= MAX_DENSE_FISHER):
        matrix = jax.lax.map(damped, jnp.eye(flat.size, dtype=dtype), batch_size=COLUMNS_AT_ONCE)
        matrix = (matrix + matrix.T) / 2
        solution, account = solve_dense(matrix, flat.astype(dtype))
    else:
        solution, account = solve_iteratively(damped, flat.astype(dtype), max_steps, tolerance)
    direction = nan_unless(jnp.isfinite(account.residual) & (damping.astype(dtype) >= 0), solution)
    return unflatten(direction.astype(flat.dtype)), _as_state(account)


def _named_by(function: Callable[..., Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    names = list(parameters)[2:]
    return {name: value for name, value in extra.items() if takes_all or name in names}


@jax.jit
def _directions(
    family: Family, params: Any, gradients: Any, damping: Array
) -> tuple[Any, InverseFisherState]:
    require_shapes(gradients, params, "A gradient must have the shape")

    leaves, structure = jax.tree.flatten(params)
    pairs = zip(leaves, jax.tree.leaves(gradients), strict=True)
    solved = [
        over_members(_direction, family, {"params": eta, "grads": g}, damping, always_double=True)
        for eta, g in pairs
    ]
    blank = Account(*jnp.zeros(4, float_dtype(*leaves)))
    worst = jax.tree.map(lambda *v: jnp.max(join(list(v))), blank, *(part[1] for part in solved))
    return jax.tree.unflatten(structure, [part[0] for part in solved]), _as_state(worst)


def _direction(
    family: Family, eta: Array, gradient: Array, damping: Array
) -> tuple[Array, Account]:
    direction, account = solve_fisher(family, eta, gradient, damping)
    # A tiny F can make the direction overflow. Kept finite, it is shortened by the guard.
    largest = float(result_type(eta).max)
    direction = jnp.clip(jnp.nan_to_num(direction), -largest, largest)
    account = jax.tree.map(lambda value: jnp.nan_to_num(value, nan=1), account)
    # A gradient that is not finite is no fault of rounding, and must not be reported as one.
    sound = jnp.isfinite(gradient) & (damping >= 0)
    error = nan_unless(jnp.all(sound), account.step_error)
    return nan_unless(sound, direction), account._replace(step_error=error)


def _natural_params(natural_fn: NaturalFn, family: Family, params: Any, batch: Any) -> Array:
    """The model's `η`, with a row for each row of the family's `args`."""
    eta = cast(natural_fn(params, batch), float_dtype(*jax.tree.leaves(params)))
    own = leading_shape("natural_fn(params, batch)", eta, family.param_shape)
    return jnp.broadcast_to(eta, jnp.broadcast_shapes(own, family.batch_shape) + family.param_shape)


def _pullback_product(natural_fn: NaturalFn, family: Family, params: Any, batch: Any) -> Product:
    """`v ↦ mean JᵀF J v`, with the model and `∇A` evaluated once for all `v`."""
    eta, push = jax.linearize(lambda p: _natural_params(natural_fn, family, p, batch), params)
    _, fisher_product = jax.linearize(lambda eta: map_examples(_slope, family, {"eta": eta}), eta)
    pull, share = jax.linear_transpose(push, params), math.prod(family.param_shape) / eta.size
    return lambda v: pull(share * fisher_product(push(v)))[0]


def _slope(family: Family, eta: Array) -> Array:
    return nan_unless(unbatched.in_domain(family, eta), unbatched.centred_mean_map(family, eta))


@jax.jit(static_argnums=0)
def _shorten_model_step(
    natural_fn: NaturalFn,
    family: Family,
    params: Any,
    updates: Any,
    batch: Any,
    max_kl: Array | None,
) -> Any:
    updates = jax.tree.map(without_overflow, like(updates, params))
    family, start, direction, batch = jax.lax.stop_gradient((family, params, updates, batch))
    eta = _natural_params(natural_fn, family, start, batch)

    def end_at(size: Array) -> Array:
        moved = optax.apply_updates(start, jax.tree.map(lambda step: size * step, direction))
        return _natural_params(natural_fn, family, moved, batch)

    def is_allowed(size: Array) -> Array:
        return jnp.all(map_examples(is_reachable, family, {"eta": eta, "end": end_at(size)}))

    def runaway(part: Array) -> Array:
        ends = {"eta": eta, "end": end_at(part * size)}
        return jnp.mean(map_examples(runaway_kl, family, ends, {}, {"size": part}))

    def divergence(part: Array) -> Array:
        return jnp.mean(kl_divergence(family, eta, end_at(part * size)))

    is_valid = jnp.all(in_domain(family, eta)) & ~jnp.any(jnp.isnan(ravel_pytree(direction)[0]))
    size = allowed_size(is_allowed, is_valid, eta.dtype)
    size *= size_within(runaway, jnp.ones_like(size))
    if max_kl is not None:
        size *= size_within(divergence, jax.lax.stop_gradient(max_kl).astype(eta.dtype))
    return like(jax.tree.map(lambda step: size * step, updates), params)
