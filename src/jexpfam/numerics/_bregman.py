"""The Bregman divergence of a convex function, accurate where its three terms cancel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jexpfam.numerics._arrays import FOR_SINGLE, epsilon, nan_unless
from jexpfam.numerics._linalg import total
from jexpfam.numerics._sizes import MAX_UNROLLED_SUM
from jexpfam.numerics.special._logits import beyond_the_rest
from jexpfam.numerics.tracing._jax_version import Pure, hoist
from jexpfam.numerics.tracing._lanes import compute_in_blocks, compute_where

Convex = Callable[[Array], Array]
Screen = Callable[[], tuple[Any, Any]]

# The four-point Lobatto rule and its Kronrod extension, on [0, 1]. Both include the ends, which is
# where the curvature sits between saturated logits.
_OFFSETS = np.array([1, math.sqrt(2 / 3), math.sqrt(1 / 5)])
_NODES = (1 + np.concatenate([-_OFFSETS, [0], _OFFSETS[::-1]])) / 2
_FINE_WEIGHTS = np.array([77, 432, 625, 672, 625, 432, 77]) / 2940
_COARSE_WEIGHTS = np.array([1, 0, 5, 0, 5, 0, 1]) / 12
_MAX_PANELS = 300
# The relative error above which the three-term formula is replaced, by bytes to a float.
_TOLERANCE = {4: 3e-5, 8: 1e-11}


def bregman(f: Convex, a: Array, b: Array, screen: Screen) -> Array:
    """`f(a) − f(b) − (a − b)·∇f(b)` for one pair of points; never negative.

    Entries of `b` may be `−inf` if `f` stays finite there, and those of `a` if `b`'s are. Pairs for
    which rounding would spoil the formula get `∫ (1 − t) δᵀ∇²f(b + tδ) δ dt` instead, `δ = a − b`.

    `screen()` says whether the pair is valid, and whether its divergence is infinite. An invalid
    pair gets NaN, derivatives too. Masking here saves the caller a second pass over the batch.
    """
    (pure, constants), (screen, screen_constants) = hoist(f, b), hoist(screen)
    return _bregman(pure, screen, constants, screen_constants, a, b)


def finite_difference(a: Array, b: Array) -> Array:
    """`a − b`, and zero in entries where either is infinite."""
    return jnp.where(jnp.isinf(a) | jnp.isinf(b), 0, a - b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _bregman(
    pure: Pure, screen: Pure, constants: list[Any], screen_constants: list[Any], a: Array, b: Array
) -> Array:
    f = functools.partial(pure, constants)

    if FOR_SINGLE.value:
        valid, infinite = screen(screen_constants)
        return jnp.where(
            valid, jnp.where(infinite, jnp.inf, _with_digits_to_spare(f, a, b)), jnp.nan
        )

    def mark() -> Array:
        # −1 marks a value lost to rounding. A separate flag would cost XLA a second pass.
        value, size = _three_terms(f, a, b)
        valid, infinite = screen(screen_constants)
        value = jnp.where(infinite, jnp.inf, jnp.where(_is_spoilt(value, size), -1, value))
        return jnp.where(valid, value, jnp.nan)

    marked = mark() if b.size <= MAX_UNROLLED_SUM else compute_in_blocks(mark, b.size)
    marked = jax.lax.optimization_barrier(marked)
    return compute_where(marked < 0, lambda: _carefully(f, a, b)[0], marked)


@functools.partial(_bregman.defjvp, symbolic_zeros=True)
def _bregman_jvp(pure: Pure, screen: Pure, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiating the three terms would add and subtract `∇f(b)`, and lose what is small."""
    (constants, screen_constants, a, b), (constants_dot, _, a_dot, b_dot) = primals, tangents
    f = functools.partial(pure, constants)
    value = _bregman(pure, screen, *primals)
    valid, infinite = screen(jax.lax.stop_gradient(screen_constants))
    tangent = jnp.zeros_like(value)
    if not isinstance(a_dot, SymbolicZero):
        tangent += total(_gradient_change(f, a, b) * a_dot)
    if not isinstance(b_dot, SymbolicZero):
        tangent -= total(_hessian_product(f, b, finite_difference(a, b)) * b_dot)
    moved = {i: dot for i, dot in enumerate(constants_dot) if not isinstance(dot, SymbolicZero)}

    def of_constants(changed: dict[int, Array]) -> Array:
        merged = [changed.get(i, constant) for i, constant in enumerate(constants)]
        return _three_terms(functools.partial(pure, merged), a, b)[0]

    if moved:
        tangent += jax.jvp(of_constants, ({i: constants[i] for i in moved},), (moved,))[1]
    return value, nan_unless(valid, jnp.where(infinite, 0, tangent))


def _three_terms(f: Convex, a: Array, b: Array) -> tuple[Array, Array]:
    """The divergence by its definition, and the size of the numbers that were rounded for it.

    Terms inside `f` are about as large as `|b|·∇f(b)`, even where they cancel.
    """
    gap, extent = finite_difference(a, b), jnp.where(jnp.isinf(b), 0, jnp.abs(b))
    if b.size <= MAX_UNROLLED_SUM:  # forward mode then fuses, and stores no gradients
        at_b, slope = jax.jvp(f, (b,), (gap,))
        inside = jnp.abs(slope) + jnp.abs(jax.jvp(f, (b,), (extent,))[1])
    else:
        at_b, gradient = jax.value_and_grad(f)(b)
        slope, inside = total(gap * gradient), total((jnp.abs(gap) + extent) * jnp.abs(gradient))
    at_a = f(a)
    return at_a - at_b - slope, 1 + jnp.abs(at_a) + jnp.abs(at_b) + inside


def _with_digits_to_spare(f: Convex, a: Array, b: Array) -> Array:
    """The divergence in float64, to the accuracy of float32.

    The formula then fails only for pairs so close that `f` is cubic between them. One point of
    `∫ δ·(∇f(b + tδ) − ∇f(b)) dt` is exact for those.
    """
    gap, extent = finite_difference(a, b), jnp.where(jnp.isinf(b), 0, jnp.abs(b))
    # Both points share one trace, so there is less to compile.
    values, slopes = jax.vmap(jax.value_and_grad(f))(jnp.stack([b, b + 2 / 3 * gap]))
    at_a, close = f(a), 3 / 4 * total(gap * (slopes[1] - slopes[0]))
    value = at_a - values[0] - total(gap * slopes[0])
    size = (
        1 + jnp.abs(at_a) + jnp.abs(values[0]) + total((jnp.abs(gap) + extent) * jnp.abs(slopes[0]))
    )
    return jnp.maximum(jnp.where(jnp.abs(close - value) <= 4 * epsilon(b) * size, close, value), 0)


def _is_spoilt(value: Array, size: Array) -> Array:
    return value * _TOLERANCE[value.dtype.itemsize] < epsilon(value) * size


def _hessian_product(f: Convex, point: Array, vector: Array) -> Array:
    return jax.jvp(jax.grad(f), (point,), (vector,))[1]


def _gradient_change(f: Convex, a: Array, b: Array) -> Array:
    """`∇f(a) − ∇f(b)`, as an integral for the pairs whose divergence is one."""
    change = jax.grad(f)(a) - jax.grad(f)(b)
    if FOR_SINGLE.value:
        return change
    spoilt = _is_spoilt(*_three_terms(f, a, b))
    accurate = compute_where(spoilt, lambda: _carefully(f, a, b, change)[1], change)
    return accurate + (change - jax.lax.stop_gradient(change))


def _carefully(f: Convex, a: Array, b: Array, change: Any = 0) -> tuple[Array, Array]:
    """The divergence and the `change` of gradient, by integration where that can be trusted."""
    value, size = _three_terms(f, a, b)
    integral, eps = _integrate(f, a, b, _is_spoilt(value, size)), epsilon(value)
    # If the nodes missed a narrow peak, the integral and the formula differ by more than rounding.
    agrees = (
        jnp.abs(integral.divergence - value) <= min(eps ** (2 / 3), 1024 * eps) * size + eps**0.5
    )
    trusted = agrees & (integral.position >= 1)
    value = jnp.maximum(jnp.where(trusted, integral.divergence, value), 0)
    return value, jnp.where(trusted, integral.gradient_change, change)


class _Integral(NamedTuple):
    divergence: Array
    gradient_change: Array
    position: Array
    width: Array
    tolerance: Array
    peak: Array  # the largest curvature seen
    roughness: Array  # the relative error of the last panel, if it was rejected
    setbacks: Array
    panels: Array
    running: Array


def _integrate(f: Convex, a: Array, b: Array, active: Array) -> _Integral:
    """Integrate the curvature between two points, in panels of adaptive width."""
    eps = epsilon(b)
    nodes, fine, coarse = (
        jnp.asarray(v, b.dtype) for v in (_NODES, _FINE_WEIGHTS, _COARSE_WEIGHTS)
    )
    b = jnp.where(jnp.isinf(a), b, beyond_the_rest(b))
    # Floats are densest near zero, so the path starts from the smaller end.
    from_b = total(finite_difference(jnp.abs(a), jnp.abs(b))) >= 0
    start, gap = jnp.where(from_b, b, a), finite_difference(a, b)
    direction = jnp.where(from_b, gap, -gap)

    def at_node(t: Array) -> tuple[Array, Array]:
        product = _hessian_product(f, start + t * direction, gap)
        return product, total(product * gap)

    def add_panel(state: _Integral) -> _Integral:
        is_last = state.width >= 1 - state.position
        width = jnp.minimum(state.width, 1 - state.position)
        t = state.position + width * nodes
        products, curvatures = jax.vmap(at_node)(t)
        kernel = jnp.where(from_b, 1 - t, t)
        piece = width * jnp.sum(fine * kernel * curvatures)
        change = width * jnp.sum(jax.vmap(jnp.multiply)(fine, products), axis=0)
        peak = jnp.maximum(state.peak, jnp.max(curvatures))

        level = jnp.sum(fine * jnp.abs(curvatures))
        error = jnp.abs(jnp.sum((fine - coarse) * curvatures))
        roughness = error / level
        # An error that narrower panels twice fail to cure is noise in the curvature itself.
        setbacks = state.setbacks + ((roughness < 0.1) & (roughness > state.roughness / 2))
        tolerance = jnp.fmax(state.tolerance, jnp.where(setbacks > 1, 4 * roughness, 0))
        allowed = tolerance * (level + state.divergence + 1e-8 * peak)
        accepted = error <= allowed
        growth = jnp.where(error == 0, 4, jnp.clip(0.8 * (allowed / error) ** (1 / 6), 0.25, 4))
        finished = accepted & is_last
        return _Integral(
            state.divergence + jnp.where(accepted, piece, 0),
            state.gradient_change + jnp.where(accepted, change, 0),
            jnp.where(finished, 1, state.position + jnp.where(accepted, width, 0)),
            width * jnp.where(accepted, growth, jnp.minimum(growth, 0.5)),
            tolerance,
            peak,
            jnp.where(accepted, jnp.inf, roughness),
            jnp.where(accepted, 0, setbacks),
            state.panels + 1,
            ~finished & jnp.isfinite(error) & (width > eps) & (state.panels < _MAX_PANELS),
        )

    zero = jnp.zeros_like(active, b.dtype)
    # The fine rule's error is about the coarse rule's to the power 10/6.
    tolerance, count = zero + min(eps**0.5, 1e-5), jnp.zeros_like(active, jnp.int32)
    sums = zero, jnp.zeros_like(gap)
    state = _Integral(*sums, zero, zero + 1, tolerance, zero, zero + jnp.inf, count, count, active)
    return jax.lax.while_loop(lambda state: state.running, add_panel, state)
