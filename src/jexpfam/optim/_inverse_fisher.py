"""Solving `(F + λI) d = g` from Fisher-vector products alone."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jexpfam.numerics._arrays import epsilon, float_dtype, nan_unless
from jexpfam.numerics._linalg import matmul, whiten
from jexpfam.optim._transformation import like, require_non_negative, require_params

Product = Callable[[Any], Any]
# A `jax.tree_util.Partial`, which does inside `jit` the work that all products of a solve share.
Prepare = Callable[[], Product]

# Up to this many parameters, one product for each is no dearer than iterating, and is exact.
_MAX_DENSE_SIZE = 256
_COLUMNS_AT_ONCE = 32
_SOLVERS = ("auto", "dense", "cg")


class InverseFisherState(NamedTuple):
    """How the last solve went.

    Attributes:
        num_products: How many Fisher-vector products it took.
        residual: `‖(F + λI) d − g‖ / ‖g‖`. Above the tolerance, the solve was cut short.
    """

    num_products: Array
    residual: Array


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
        solver: `"cg"` is conjugate gradients, in memory linear in the number of parameters.
            `"dense"` forms and factors `F`, and is exact. `"auto"` is dense up to 256 parameters.
        max_cg_steps: The most products that one solve by conjugate gradients may take. A solve
            that is cut short still points downhill, and its state shows the residual.
        tolerance: The relative residual at which it stops. The default is `eps^⅔` of the dtype.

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

    def init(params: optax.Params) -> InverseFisherState:
        dtype = float_dtype(*jax.tree.leaves(params))
        return InverseFisherState(jnp.zeros((), jnp.int32), jnp.zeros((), dtype))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        require_params(name, params)
        gradient = like(jax.tree.map(jnp.asarray, updates), params)
        return _solve(product_at(params, extra), gradient, damping, max_cg_steps, tolerance, solver)

    return optax.GradientTransformationExtraArgs(init, update)


def solve_dense(matrix: Array, vector: Array) -> Array:
    """`H⁻ v` for a positive semidefinite `H`, differentiable in both."""
    frozen = jax.lax.stop_gradient(matrix)
    whitening, diagonal = whiten(frozen), jnp.diagonal(frozen)
    others = jnp.where(jnp.eye(len(matrix), dtype=bool), 0, frozen)
    spread = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.inf))
    is_loose = (matmul(jnp.abs(others), 1 / spread) < spread / 16) & jnp.isfinite(spread)

    def solve(_: Product, vector: Array) -> Array:
        # An entry with a tiny diagonal, such as a rare category, drowns in the rounding of the
        # eigenvectors. It is then hardly correlated with the rest, so its own row gives it.
        solution = whitening.solve(vector)
        return jnp.where(is_loose, (vector - matmul(others, solution)) / diagonal, solution)

    product = functools.partial(matmul, matrix)
    return jax.lax.custom_linear_solve(product, vector, solve, symmetric=True)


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
    # At unit size, squared lengths neither overflow nor vanish.
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(flat))).astype(dtype)
    scale = jnp.where(scale > 0, scale, 1)
    target = flat / scale
    with jax.default_matmul_precision("highest"):
        product = prepare()

    def damped(vector: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            image = product(unflatten(vector.astype(flat.dtype)))
        _require_same_shapes(image, gradient)
        return ravel_pytree(image)[0].astype(dtype) + damping.astype(dtype) * vector

    if solver == "dense" or (solver == "auto" and flat.size <= _MAX_DENSE_SIZE):
        matrix = jax.lax.map(damped, jnp.eye(flat.size, dtype=dtype), batch_size=_COLUMNS_AT_ONCE)
        matrix = (matrix + matrix.T) / 2
        solution, count = solve_dense(matrix, target), jnp.asarray(flat.size)
        residual = jnp.linalg.norm(matmul(matrix, solution) - target)
    else:
        stop = epsilon(target) ** (2 / 3) if tolerance is None else tolerance.astype(dtype)
        iterate = functools.partial(
            _conjugate_gradients, max_steps=max_steps.astype(dtype), tolerance=stop
        )
        solution, (count, residual) = jax.lax.custom_linear_solve(
            damped, target, iterate, symmetric=True, has_aux=True
        )
    relative = jax.lax.stop_gradient(residual / jnp.maximum(jnp.linalg.norm(target), 1))
    direction = nan_unless(jnp.isfinite(relative) & (damping.astype(dtype) >= 0), scale * solution)
    return unflatten(direction.astype(flat.dtype)), InverseFisherState(
        count.astype(jnp.int32), relative
    )


def _conjugate_gradients(
    product: Product, target: Array, max_steps: Array, tolerance: float | Array
) -> tuple[Array, tuple[Array, Array]]:
    """Return the solution, the count of products and the norm of the residual.

    Unlike `jax.scipy.sparse.linalg.cg`, it stops at a direction with no curvature, along which
    rounding would send the solution of a singular system to infinity.
    """
    first = jnp.sum(target**2)

    def iterate(state: Any) -> Any:
        solution, residual, direction, square, stiffest, count, _ = state
        image = product(direction)
        curvature, length = jnp.sum(direction * image), jnp.sum(direction**2)
        stiffest = jnp.maximum(stiffest, curvature / length)
        flat = curvature <= epsilon(target) * stiffest * length
        size = jnp.where(flat, 0, square / curvature)
        solution, residual = solution + size * direction, residual - size * image
        new_square = jnp.sum(residual**2)
        direction = residual + new_square / square * direction
        running = ~flat & (new_square > tolerance**2 * first) & (count + 1 < max_steps)
        return solution, residual, direction, new_square, stiffest, count + 1, running

    zero = jnp.zeros_like(first)
    start = jnp.zeros_like(target), target, target, first, zero, zero, first > 0
    solution, _, _, square, _, count, _ = jax.lax.while_loop(lambda s: s[-1], iterate, start)
    return solution, (count, jnp.sqrt(square))


def _named_by(function: Callable[..., Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    names = list(parameters)[2:]
    return {name: value for name, value in extra.items() if takes_all or name in names}


def _require_same_shapes(image: Any, params: optax.Params) -> None:
    found, wanted = (jax.tree.map(jnp.shape, tree) for tree in (image, params))
    if found != wanted:
        raise ValueError(
            f"`fisher_vector_product` must return the shapes of `params`, {wanted}, not {found}."
        )
