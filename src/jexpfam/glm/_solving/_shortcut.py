"""The fast path for many rows: few passes over the data, and a certificate or nothing.

A strided sample is fitted on the safe path in float32, which gives a start, a basis and a Hessian.
Full-precision gradients then finish the fit, steered by one float32 Gram matrix. If the sample has
full rank and a finite optimum then so have all rows, and if the steps shrink fast down to the
tolerance then rounding has not interfered. Anything else goes to the safe path.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.glm._data._batch import Batch, InMemory
from jexpfam.glm._data._model import Model
from jexpfam.glm._solving._directions import factorize
from jexpfam.glm._solving._objective import Objective, information
from jexpfam.glm._solving._solver import Optimum, solve
from jexpfam.glm._solving._start import Census, take_census
from jexpfam.numerics import _newton
from jexpfam.numerics._arrays import cast, epsilon
from jexpfam.numerics._static import bind
from jexpfam.numerics._status import Status, first_status

_MIN_SAMPLE = 1 << 14
_ROWS_PER_COEFFICIENT = 200
# A Hessian from this many rows to a coefficient cuts the error about fifty times in each step.
_STEERING_ROWS_PER_COEFFICIENT = 2500
_MAX_STEPS = 10
# Primes, so that a stride does not fall in step with the period of a panel.
_STRIDES = (5, 7, 11, 17, 23, 37, 47, 59, 83, 127, 179, 251, 359, 509, 719, 1021, 2039, 4093)


class _Progress(NamedTuple):
    hessian: Array
    decrement: Array
    steps: Array


def sample_stride(batch: Batch, model: Model) -> int | None:
    """The stride of the sample, or `None` if the fast path does not apply."""
    if not model.mixes_columns or model.firth or batch.response._recipe.estimates_arg:
        return None
    return _stride(batch, model, _ROWS_PER_COEFFICIENT) if batch.design._can_sample else None


def _stride(batch: Batch, model: Model, rows_per_coefficient: int) -> int | None:
    size = model.layout.num_rows * model.layout.num_predictors
    wanted = max(_MIN_SAMPLE, rows_per_coefficient * size)
    return max((stride for stride in _STRIDES if stride * wanted <= len(batch.y)), default=None)


def try_shortcut(batch: Batch, model: Model, census: Census, stride: int) -> Optimum:
    """Return an optimum whose status is `CONVERGED` only if it is certified."""
    dtype, eps = batch.design.dtype, epsilon(census.weight)
    rough = _solve_sample(batch, model, stride)
    start = _cast(
        rough.point.with_basis_kind("lazy"),
        dtype,
    )
    objective = Objective(InMemory(batch), model, census.weight, rough.free)
    response = batch.response
    promising = (rough.status == Status.CONVERGED) & ~rough.is_rough & census.is_valid
    promising &= ~jnp.any(start.basis.aliased[1:])
    if model.cov_type is not None:
        # A Gram matrix of the raw columns loses the square of their condition number.
        transform = start.basis.transform[1:, 1:]
        promising &= jnp.all(jnp.sum(transform**2, axis=1) * _variances(transform) < eps**-0.4)

    def evaluate(gamma: Array) -> _newton.Point:
        terms = objective.terms(start.moved_to(gamma), hessian=False)
        return _newton.Point(terms.value, 8 * eps * terms.size, terms.gradient, terms)

    def hessian_of(rows: Batch, gamma: Array) -> Array:
        summed = InMemory(rows).total(
            bind(information, observed=not response._recipe.is_canonical, rough=True),
            _cast(start.moved_to(gamma), rows.design.dtype),
        )
        mean = (summed / jnp.sum(rows.weights_or_ones())).astype(dtype)
        return objective.with_ridge(mean, start.basis)

    def better_hessian(gamma: Array, before: _Progress, shrinking: Array) -> Array:
        """One is worth most after the first step, which removes most of the error."""
        hessian, is_slow = before.hessian, (before.steps > 1) & ~shrinking
        if (wide_stride := _stride(batch, model, _STEERING_ROWS_PER_COEFFICIENT)) is None:
            is_slow |= before.steps == 1
        else:
            hessian = jax.lax.cond(
                before.steps == 1,
                lambda: hessian_of(_sample(batch, wide_stride), gamma),
                lambda: before.hessian,
            )
        return jax.lax.cond(is_slow, lambda: hessian_of(batch, gamma), lambda: hessian)

    def propose(gamma: Array, at: _newton.Point, before: _Progress) -> _newton.Step:
        def newton_step(hessian: Array) -> tuple[Array, Array]:
            step = -factorize(hessian, rough.free).solve(at.gradient)
            return step, -jnp.sum(step * at.gradient)

        dispersion = at.extra.squared_residuals / at.extra.curvature
        unit = dispersion if response.estimate_dispersion else jnp.minimum(dispersion, 1)
        decrement = newton_step(before.hessian)[1]
        shrinking = decrement < 0.01 * before.decrement
        done = (before.steps > 1) & shrinking & (decrement < max(1e-7, 300 * eps) ** 2 * unit)
        hessian = better_hessian(gamma, before, shrinking)
        step, decrement = newton_step(hessian)
        progress = _Progress(hessian, decrement, before.steps + 1)
        return _newton.Step(step, -decrement, jnp.ones_like(decrement), done, progress)

    assert rough.hessian is not None
    progress = _Progress(rough.hessian.astype(dtype), jnp.zeros((), dtype), jnp.int32(0))
    gamma = jnp.where(promising, start.gamma, jnp.nan)
    solution = _newton.minimize(
        evaluate, propose, gamma, progress, jnp.minimum(_MAX_STEPS, model.max_steps)
    )
    status = first_status((~solution.step.done | solution.blocked, Status.MAX_STEPS))
    point = start.moved_to(solution.x + solution.step.direction)
    return Optimum(point, rough.free, status, solution.num_steps + 1, None, jnp.asarray(False))


def _variances(transform: Array) -> Array:
    """The variances of the columns that an upper triangular `transform` makes orthonormal."""
    identity = jnp.eye(len(transform), dtype=transform.dtype)
    return jnp.sum(jax.scipy.linalg.solve_triangular(transform, identity) ** 2, axis=0)


def _sample(batch: Batch, stride: int) -> Batch:
    design, rows = batch.design._sample(stride)
    return _cast(batch.select(lambda values: values[rows], design), jnp.float32)


def _solve_sample(batch: Batch, model: Model, stride: int) -> Optimum:
    model = _cast(dataclasses.replace(model, reweights=False, max_steps=30), jnp.float32)
    source = InMemory(_sample(batch, stride))
    return solve(source, model, take_census(source))


def _cast(tree: Any, dtype: jax.typing.DTypeLike) -> Any:
    def cast_floats(leaf: Array) -> Array:
        return cast(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else leaf

    return jax.tree.map(cast_floats, tree)
