"""Minimising a loss that looks at one entry of an observation at a time, and so needs no `A`.

Each entry of each row has a few predictors, which are linear in `η`, and a convex loss of them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul, two_derivatives
from jexpfam.numerics._sizes import MIN_STATISTIC_BLOCK_ROWS, SUMMARY_BLOCK_ENTRIES
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._factor import factorize, factorize_any, least_lift
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.solvers._status import Status, first_status
from jexpfam.numerics.tracing._blocks import Block, sum_blocks
from jexpfam.numerics.tracing._static import pytree, static

_MAX_STEPS = 100
# A column is aliased if its pivot is within this factor of what keeps a singular matrix factorable.
_ALIASED_PIVOT = 1024
# On the way to infinity, Newton's last step is still this long in the metric of the start.
_RUNNING_STEP = 1e-5


class Sums(NamedTuple):
    """The loss and its derivatives, and if wanted the outer products of the rows' gradients."""

    value: Array
    gradient: Array
    hessian: Array
    spread: Array | None


@pytree
class LocalLoss:
    """`Σ_rows share · Σ_entries loss(design(x, entry) @ [η, 1])`.

    Attributes:
        design: From one row and the number of an entry to a matrix `(predictors, K + 1)`.
        shares: The rows' weights, with a sum of 1.
        columns: For each entry, the statistics that it can change; `None` for all of them.
    """

    design: Callable[[Array, Array], Array]
    x: Array
    shares: Array
    columns: Array | None
    loss: Callable[[Array], Array] = static()
    is_quadratic: bool = static()

    @property
    def _design_shape(self) -> tuple[int, ...]:
        return jax.eval_shape(self.design, self.x[0], np.int32(0)).shape

    @property
    def size(self) -> int:
        return self._design_shape[1] - 1

    def _total(self, function: Callable[[Array, Array], Any]) -> Any:
        def of_block(block: Block) -> Any:
            return function(block.take(self.x), block.count_once(block.take(self.shares), None))

        entries = self._design_shape[0] * self.size
        rows = max(
            SUMMARY_BLOCK_ENTRIES // entries, MIN_STATISTIC_BLOCK_ROWS // self._design_shape[0], 1
        )
        return sum_blocks(of_block, len(self.x), rows)

    def changed_statistics(self) -> Array:
        """For each entry and statistic, in how many blocks of rows the one changes the other."""

        def of_rows(x: Array, _: Array) -> Array:
            def of_entry(entry: Array) -> Array:
                return jnp.any(jax.vmap(self.design, (0, None))(x, entry)[..., :-1] != 0, (0, 1))

            return jax.lax.map(of_entry, jnp.arange(x[0].size, dtype=jnp.int32)).astype(jnp.int32)

        return self._total(of_rows)

    def sums(self, eta: Array, with_spread: bool = False) -> Sums:
        """One pass over the rows. What the caller does not use is not computed."""

        def of_rows(x: Array, shares: Array) -> Sums:
            shapes = (), (len(x), self.size), (self.size, self.size)
            start = tuple(jnp.zeros(shape, eta.dtype) for shape in shapes)
            add_entry = jax.checkpoint(functools.partial(self._add_entry, eta, x, shares))
            entries = np.arange(x[0].size, dtype=np.int32)
            (value, gradients, hessian), _ = jax.lax.scan(add_entry, start, entries)
            spread = matmul(gradients.T * shares[None], gradients) if with_spread else None
            return Sums(value, matmul(shares, gradients), hessian, spread)

        return self._total(of_rows)

    def _add_entry(self, eta: Array, x: Array, shares: Array, sums: Any, entry: Array) -> Any:
        """A step of a `scan` over entries, which carries the loss, each row's gradient and `H`."""
        value, gradients, hessian = sums
        used: Any = slice(self.size) if self.columns is None else self.columns[entry]
        square = (used, used) if self.columns is None else jnp.ix_(used, used)
        table = jax.vmap(self.design, (0, None))(x, entry)
        design, offset = table[..., used], table[..., -1]  # rows × predictors × statistics
        predictors = jnp.sum(design * eta[used][None, None], axis=2) + offset
        values, slopes, curvatures = jax.vmap(lambda z: two_derivatives(self.loss, z))(predictors)
        weighted = jnp.sum(curvatures[..., None] * design[:, None], axis=2) * shares[:, None, None]
        block = matmul(jax.lax.collapse(design, 0, 2).T, jax.lax.collapse(weighted, 0, 2))
        gradients = gradients.at[:, used].add(jnp.sum(slopes[..., None] * design, axis=1))
        return (value + jnp.sum(shares * values), gradients, hessian.at[square].add(block)), None


class Minimum(NamedTuple):
    """`covariance` is the sandwich for a total weight of 1."""

    eta: Array
    covariance: Array
    aliased: Array
    curvature: Array  # the Hessian's diagonal at zero
    status: Array
    num_steps: Array


def minimize(loss: LocalLoss, least_curvature: Array, is_differentiable: bool) -> Minimum:
    """Solve for the statistics that the data identify, from the left, and hold the rest at 0."""
    frozen, zero = jax.lax.stop_gradient(loss), jnp.zeros(loss.size, loss.shares.dtype)
    first = frozen.sums(zero)
    curvature = jnp.diagonal(first.hessian)
    free = _identified(first.hessian, curvature > least_curvature)
    if loss.is_quadratic:
        factor = factorize_any(first.hessian, free)
        eta = zero
        for _ in range(3):  # the later rounds undo the factor's lift
            eta -= factor.solve(jnp.where(free, first.gradient + matmul(first.hessian, eta), 0))
        last_step, is_done, num_steps = zero, jnp.asarray(True), jnp.int32(1)
    else:
        eta, last_step, is_done, num_steps = _descend(frozen, first, free)
    if is_differentiable:
        eta = implicit_root(lambda eta: jnp.where(free, loss.sums(eta).gradient, eta), eta)

    end = loss.sums(eta, with_spread=True)
    assert end.spread is not None
    root = factorize(end.hessian, free, least_lift(end.hessian)).inverse_root()
    inverse = jnp.where(free[None] & free[:, None], matmul(root, root.T), 0)
    covariance = matmul(inverse, matmul(end.spread, inverse))

    is_running = jnp.any(jnp.abs(last_step) * jnp.sqrt(curvature) > _RUNNING_STEP)
    # If the loss has a slope along a direction with no curvature, it has no minimum.
    is_sloped = (end.gradient**2 > epsilon(eta) ** 0.5 * jnp.diagonal(end.spread)) & (
        end.gradient**2 > least_curvature
    )
    status = first_status(
        (~jnp.isfinite(first.value + jnp.sum(first.gradient + curvature)), Status.NON_FINITE),
        (is_running | jnp.any(is_sloped & ~free), Status.BOUNDARY),
        (~is_done, Status.MAX_STEPS),
    )
    return Minimum(eta, covariance, ~free, curvature, status, num_steps)


def _identified(hessian: Array, varies: Array) -> Array:
    factor = factorize_any(hessian, varies)
    return varies & (jnp.diagonal(factor.root) ** 2 > _ALIASED_PIVOT * factor.lift)


def _descend(loss: LocalLoss, first: Sums, free: Array) -> tuple[Array, Array, Array, Array]:
    eps = epsilon(first.value)

    def evaluate(eta: Array) -> _newton.Point:
        sums = jax.lax.cond(jnp.any(eta != 0), loss.sums, lambda _: first, eta)
        gradient = jnp.where(free, sums.gradient, 0)
        return _newton.Point(sums.value, 64 * eps * sums.value, gradient, sums.hessian)

    def propose(eta: Array, at: _newton.Point, _: None) -> _newton.Step:
        step = -factorize_any(at.extra, free).solve(at.gradient)
        slope = jnp.sum(step * at.gradient)
        return _newton.Step(step, slope, jnp.ones_like(slope), -slope < 64 * eps, None)

    end = _newton.minimize(evaluate, propose, jnp.zeros_like(first.gradient), None, _MAX_STEPS)
    return end.x + end.step.direction, end.step.direction, end.step.done, end.num_steps + 1
