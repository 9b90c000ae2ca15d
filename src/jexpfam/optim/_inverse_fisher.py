"""Solving `(F + λI) d = g` from Fisher-vector products alone."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jexpfam.numerics._arrays import float_dtype, nan_unless
from jexpfam.numerics._sizes import COLUMNS_AT_ONCE, MAX_DENSE_FISHER
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._linear import Account, solve_dense, solve_iteratively
from jexpfam.optim._transformation import like, require_non_negative, require_params

Product = Callable[[Any], Any]
# A `jax.tree_util.Partial`, which does inside `jit` the work that all products of a solve share.
Prepare = Callable[[], Product]

_SOLVERS = ("auto", "dense", "cg")


@saved("optim.InverseFisherState")
class InverseFisherState(NamedTuple):
    """How the last solve went. For several leaves or members, each field is the largest of theirs.

    Attributes:
        num_products: How many Fisher-vector products it took.
        residual: `‖(F + λI) d − g‖ / ‖g‖`. Above the tolerance, the solve was cut short. A formula
            forms no product, and gives its `step_error` here too.
        step_error: An estimate of the relative error of `d`, from stopping early and from rounding.
            Near 1, or NaN, the step is not the natural gradient.
        num_dropped: Directions that got no step, since `F + λI` could not be told from zero there.
            `natural_gradient` leaves out those that change no distribution; a model cannot tell.
    """

    num_products: Array
    residual: Array
    step_error: Array | float = 0.0
    num_dropped: Array | int = 0


def initial_state(params: optax.Params) -> InverseFisherState:
    """The state before any solve."""
    return as_state(Account(*jnp.zeros(4, float_dtype(*jax.tree.leaves(params)))))


def as_state(account: Account) -> InverseFisherState:
    """The public form of a solver's account."""
    count, residual, error, dropped = account
    return InverseFisherState(count.astype(jnp.int32), residual, error, dropped.astype(jnp.int32))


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
        # As pytrees, functions can pass through `jit`.
        named = _named_by(fisher_vector_product, extra)
        named = {k: Partial(v) if callable(v) else v for k, v in named.items()}
        return Partial(functools.partial, Partial(fisher_vector_product), params, **named)

    return precondition(
        "scale_by_inverse_fisher", product_at, damping, solver, max_cg_steps, tolerance
    )


def precondition(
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

    return optax.GradientTransformationExtraArgs(initial_state, update)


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
        _require_same_shapes(image, gradient)
        return ravel_pytree(image)[0].astype(dtype) + damping.astype(dtype) * vector

    if solver == "dense" or (solver == "auto" and flat.size <= MAX_DENSE_FISHER):
        matrix = jax.lax.map(damped, jnp.eye(flat.size, dtype=dtype), batch_size=COLUMNS_AT_ONCE)
        matrix = (matrix + matrix.T) / 2
        solution, account = solve_dense(matrix, flat.astype(dtype))
    else:
        solution, account = solve_iteratively(damped, flat.astype(dtype), max_steps, tolerance)
    direction = nan_unless(jnp.isfinite(account.residual) & (damping.astype(dtype) >= 0), solution)
    return unflatten(direction.astype(flat.dtype)), as_state(account)


def _named_by(function: Callable[..., Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    names = list(parameters)[2:]
    return {name: value for name, value in extra.items() if takes_all or name in names}


def _require_same_shapes(image: Any, params: optax.Params) -> None:
    chex.assert_trees_all_equal_shapes(
        image,
        params,
        custom_message="`fisher_vector_product` must return the shapes of `params`.",
        exception_type=ValueError,
    )
