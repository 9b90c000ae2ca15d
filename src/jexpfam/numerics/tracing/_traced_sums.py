"""Sums with a traced number of terms, even none, differentiable to any order in either mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jexpfam.numerics.tracing._jax_version import hoist
from jexpfam.numerics.tracing._lanes import compute_where, largest_in_any_lane

Terms = Callable[..., list[Array]]


def sum_terms(term: Callable[[Array], Array], count: Array) -> Array:
    """`Σ term(i)` for `i < count`. Past its own lane's `count`, a term must be zero.

    Each derivative is the same single loop over the derivatives of the terms, so nothing is stored
    for a backward pass. That suits terms that depend on few differentiated numbers.
    """
    pure, constants = hoist(term, jnp.int32(0))
    return _sum(_in_a_loop, lambda constants, index: [pure(constants, index)], count, constants)[0]


def scan_terms(term: Callable[[Array], Array], count: Array, most: int) -> Array:
    """`sum_terms` for `count ≤ most`, whose gradient is cheap however many numbers a term reads."""
    term, count = jax.checkpoint(term), largest_in_any_lane(count)
    zero = jnp.zeros_like(jax.eval_shape(term, np.int32(0)))

    def add(total: Array, index: Array) -> tuple[Array, None]:
        return total + jax.lax.cond(index < count, term, lambda _: zero, index), None

    return jax.lax.scan(add, zero, jnp.arange(most, dtype=jnp.int32))[0]


def term_where(needed: Array, term: Callable[[], Array]) -> Array:
    """`term() if needed else 0`, at the cost of `compute_where` and with derivatives as above."""
    pure, constants = hoist(term)
    return _sum(_where_needed, lambda constants, _: [pure(constants)], needed, constants)[0]


def _in_a_loop(terms: Terms, count: Array, zeros: list[Array]) -> list[Array]:
    def add(index: Array, sums: list[Array]) -> list[Array]:
        return jax.tree.map(jnp.add, sums, terms(index))

    return jax.lax.fori_loop(jnp.int32(0), largest_in_any_lane(count), add, zeros)


def _where_needed(terms: Terms, needed: Array, zeros: list[Array]) -> list[Array]:
    return compute_where(needed, lambda: terms(np.int32(0)), zeros)


def _sum(add_up: Terms, terms: Terms, count: Array, constants: list[Any]) -> list[Array]:
    @jax.custom_jvp
    def total(count: Array, constants: list[Any]) -> list[Array]:
        # Jitted so that it is traced once, for its shapes and for the sum.
        of_index = functools.partial(jax.jit(terms), constants)
        shapes = jax.eval_shape(of_index, np.int32(0))
        return add_up(of_index, count, [jnp.zeros(shape.shape, shape.dtype) for shape in shapes])

    def differentiate(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        count, constants = primals
        moving = {i: v for i, v in enumerate(tangents[1]) if not isinstance(v, SymbolicZero)}

        def with_jacobians(constants: list[Any], index: Array) -> list[Array]:
            def of_moving(*values: Array) -> tuple[list[Array], list[Array]]:
                replaced = dict(zip(moving, values, strict=True))
                outputs = terms([replaced.get(i, c) for i, c in enumerate(constants)], index)
                return outputs, outputs

            jacobian = jax.jacfwd(of_moving, tuple(range(len(moving))), has_aux=True)
            jacobians, outputs = jacobian(*(constants[i] for i in moving))
            return outputs + jax.tree.leaves(jacobians)

        sums = _sum(add_up, with_jacobians, count, constants)
        size = len(sums) // (1 + len(moving))
        jacobians = iter(sums[size:])
        changes = [sum(_apply(next(jacobians), v) for v in moving.values()) for _ in range(size)]
        return sums[:size], changes  # type: ignore[return-value]

    total.defjvp(differentiate, symbolic_zeros=True)
    return total(count, constants)


def _apply(jacobian: Array, tangent: Array) -> Array:
    spread = jnp.expand_dims(tangent, range(jacobian.ndim - tangent.ndim))
    return jnp.sum(jacobian * spread, axis=tuple(range(-tangent.ndim, 0)))
