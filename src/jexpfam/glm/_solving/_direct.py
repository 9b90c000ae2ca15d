"""Plain Newton steps for fits that need no safeguard, with a certificate for each that needed none.

One response or a whole `Stack` of them takes its steps together, on a design that is already
orthonormal. Flat vectors have shape `(F,)` or `(G, F)`. A fit is certified if a full step led to a
negligible gain and left a well-conditioned Hessian unchanged, which rules out separation. Nothing
is repaired here: any other fit goes to the safe path.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._sources import HostRows
from jexpfam.glm._responses._calculus import derivatives
from jexpfam.glm._solving._basis import Basis, View
from jexpfam.glm._solving._descent import DRIFTING, unit_of_gain
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._solver import fixed_basis
from jexpfam.glm._solving._survey import row_totals, totals_from
from jexpfam.numerics._backend import HOST, solve_definite
from jexpfam.numerics._packing import triangle
from jexpfam.numerics.tracing._jax_version import HOST_COMPILER_OPTIONS

_MAX_PASSES = 40
# Gains, in the units of `unit_of_gain`: one that ends the search as on the safe path, one that is
# not worth a further pass, and one below which Newton's method must be converging fast.
_CONVERGED, _NEGLIGIBLE, _NEAR = np.finfo(float).eps ** 0.75, 1e-19, 1e-4
# The least share of a column's information that the earlier columns may leave unexplained.
_LEAST_PIVOT = 1e-5
# A relative rise of the objective that is put down to rounding.
_ROUNDING = 1e-13


class Frame(NamedTuple):
    """What the fits on one design share."""

    zero: Iterate  # holds the basis
    design: Dense  # in that basis, led by the intercept's column even if the model has none
    products: np.ndarray | None  # the rows' packed outer products, for many responses
    free: np.ndarray
    ridge: np.ndarray | None  # the Hessian of the penalty

    @classmethod
    def of(cls, batch: Batch, spec: Specification, for_many: bool) -> "Frame":
        """From the weights and the design of `batch`, with every column made dense."""
        batch = batch.replace(design=batch.design._expanded())
        weights = batch.weights_or_ones()
        basis = _plain_basis(batch.design._dense(), weights / weights.sum(), spec)
        basis = basis or fixed_basis(HostRows(batch), spec, weights.sum()).basis
        zero, dense = Iterate(basis, np.zeros(spec.coefficients.shape)), View(batch, basis).design
        columns = np.empty((len(batch.y), len(zero.gamma)), order="F")
        columns[:, 0], columns[:, 1:] = basis.transform[0, 0] or 1, dense._dense()
        free = (spec.coefficients.free & ~basis.aliased[:, None]).ravel()
        products = ridge = None
        if for_many:
            first, second, _ = triangle(len(zero.gamma))
            products = columns.take(first, axis=1) * columns.take(second, axis=1)
        if spec.penalty.l2 is not None:
            ridge = spec.penalty.add_curvature(np.zeros((len(free),) * 2), zero)
        return cls(zero, Dense(columns), products, free, ridge)


def _plain_basis(columns: Any, shares: Any, spec: Specification) -> Basis | None:
    """From one Cholesky factor; `None` unless no column is anywhere near being aliased."""
    if not spec.coefficients.free.all() or spec.penalty.l2 is not None:
        return None
    centre = shares @ columns
    centred = columns - centre
    gram = (centred.T * shares) @ centred
    root, transform = HOST.cholesky(gram), np.eye(1 + len(centre))
    if not (root.diagonal() ** 2 > _LEAST_PIVOT * (gram.diagonal() + centre**2)).all():
        return None
    transform[1:, 1:] = np.linalg.inv(root.T)
    return Basis(centre, transform, np.zeros(len(transform), bool))


def on_rows(function: Callable[..., Any], batch: Batch, *operands: Any) -> Any:
    """`function(batch, *operands)` in NumPy. It is compiled whole if the rows are JAX arrays."""
    if batch.backend is HOST:
        return function(batch, *operands)
    return jax.tree.map(np.asarray, _compiled(function, batch, *operands))


@jax.jit(static_argnums=0, compiler_options=HOST_COMPILER_OPTIONS)
def _compiled(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*operands)


def predictor(batch: Batch, vectors: Array, with_offset: bool = True) -> Array:
    """The linear predictors of all rows, of shape `(K, G·N)`."""
    columns, size = batch.design._dense(), batch.likelihood._num_predictors
    gamma = vectors.reshape(-1, columns.shape[1], size).transpose(2, 0, 1)
    z = gamma.reshape(-1, columns.shape[1]).dot(columns.T).reshape(size, -1)
    return z + batch.offset.T if with_offset and batch.offset is not None else z


def _pull_back(batch: Batch, values: Array) -> Array:
    """The weighted transpose of `predictor`, of shape `(G, F)`."""
    columns = batch.design._dense()
    sums = batch.weigh(values).reshape(-1, len(columns)).dot(columns)
    sums = sums.reshape(len(values), -1, columns.shape[1]).transpose(1, 2, 0)
    return sums.reshape(len(sums), -1)


def _survey(batch: Batch) -> tuple[Any, Array | None]:
    """Also `Σ w x y`, where `y` is one number."""
    is_number = batch.y.ndim == batch.likelihood._num_predictors == 1
    return row_totals(batch), _pull_back(batch, batch.y.real[None]) if is_number else None


def _toward(batch: Batch, target: Array) -> Array:
    z = batch.backend.xp.repeat(target.reshape(len(target), -1), batch.design.shape[0], axis=1)
    if batch.offset is not None:
        z = batch.backend.xp.where(batch.weights_or_ones()[None] != 0, z - batch.offset.T, 0)
    return _pull_back(batch, z)


def _sums(batch: Batch, products: Array | None, vectors: Array, share: Array) -> tuple[Array, ...]:
    """The loss, the squared residuals, the gradient and the blocks of the Hessian."""
    columns, rows = batch.design._dense(), batch.map_rows(derivatives, predictor(batch, vectors))
    information = rows.expected
    if rows.observed is not None:
        share = batch.for_rows(share)[None, None]
        information = share * rows.expected + (1 - share) * rows.observed
    weights = batch.weigh(information).reshape(-1, len(columns))
    blocks = (columns.T * weights[:, None]) @ columns if products is None else weights @ products
    squares = functools.reduce(operator.add, rows.residual**2)
    return *batch.sum(rows.loss, squares), _pull_back(batch, rows.residual), blocks


def _overshoot(batch: Batch, vectors: Array, steps: Array) -> Array:
    """The reciprocal of the largest multiple of each step at which no row crosses a pole."""
    z, change = predictor(batch, vectors), predictor(batch, steps, with_offset=False)
    limits = batch.map_rows(type(batch.likelihood)._step_limit, z, change)
    ratios = batch.backend.xp.where(batch.weights_or_ones() > 0, 1 / limits, 0)
    return ratios.reshape(-1, batch.design.shape[0]).max(axis=1).reshape(vectors.shape[:-1])


class Terms(NamedTuple):
    """Sums over the rows of each response, with the penalty."""

    value: Any
    gradient: Any
    hessian: Any
    dispersion: Any


class Found(NamedTuple):
    """Where the steps ended."""

    vectors: Any
    num_steps: Any
    is_certified: Any


class Problem:
    """Rows on the design of a `Frame`, in NumPy arrays. If it `compiles`, they become JAX's."""

    def __init__(self, batch: Batch, frame: Frame, compiles: bool = False) -> None:
        self.batch, self.frame = jax.device_put(batch) if compiles else batch, frame
        sums, self._moments = on_rows(_survey, self.batch)
        self.totals: Any = totals_from(batch, sums)
        self.is_intercept = np.arange(len(frame.free)) < frame.zero.gamma.shape[1]

    def terms(self, vectors: Any, share: Any, free: Any) -> Terms:
        """The Hessian has this `share` of the expected information, and the rest observed."""
        frame, lead, (width, size) = self.frame, vectors.shape[:-1], self.frame.zero.gamma.shape
        loss, squares, gradient, blocks = on_rows(_sums, self.batch, frame.products, vectors, share)
        if frame.products is not None:
            # With the responses innermost in memory, as `solve_definite` wants them.
            blocks = np.ascontiguousarray(blocks.T)[triangle(width)[2]].transpose(2, 0, 1)
        hessian = blocks.reshape(size, size, -1, width, width).transpose(2, 3, 0, 4, 1)
        hessian, gradient = hessian.reshape(*lead, len(free), -1), gradient.reshape(vectors.shape)
        value, dispersion = loss, squares / hessian[..., :size, :size].trace(0, -2, -1)
        if frame.ridge is not None:
            weight = self.totals.weight[..., None]
            pull = weight * (vectors @ frame.ridge)
            value, gradient = loss + (pull * vectors).sum(axis=-1) / 2, gradient + pull
            hessian = hessian + weight[..., None] * frame.ridge
        if np.count_nonzero(free) < len(free):
            gradient = np.where(free, gradient, 0)
            hessian = np.where(free & free[:, None], hessian, np.eye(len(free)))
        return Terms(value, gradient, hessian, dispersion)

    def start(self) -> Any:
        """Vectors near the pooled predictor, by the intercept alone if there is one."""
        target, free = self.totals.start.valid, self.frame.free
        if free[0] and self.batch.offset is None:
            return self.with_intercept(target)
        sums = on_rows(_toward, self.batch, target).reshape(*target.shape[1:], -1)
        movable = self.is_intercept if free[0] else free
        return np.where(movable, sums / self.totals.weight[..., None], 0)

    def with_intercept(self, z: Any) -> Any:
        """The vectors of a constant predictor, of shape `(K,)` or `(K, G)`."""
        vectors = np.zeros((*z.shape[1:], len(self.frame.free)))
        vectors[..., : len(z)] = z.T / self.frame.zero.basis.transform[0, 0]
        return vectors

    def first_step(self) -> tuple[Any, Any] | None:
        """From the pooled fit, where all rows are alike, a step needs no pass. Also the loss there."""
        (weight, *_, start), free = self.totals, self.frame.free
        if start.slopes is None:
            return None
        step = self._moments.reshape(*weight.shape, -1) / (weight * start.slopes[0])[..., None]
        step = np.where(free & ~self.is_intercept & np.isfinite(step), step, 0)
        # Spreading the predictor moves the mean of a curved link. Taking that back saves a step.
        shift = np.vecdot(step, step) * start.slopes[1] / (2 * start.slopes[0])
        step[..., 0] = np.where(abs(shift) < 1, -shift, 0)
        return step, weight * (start.least_loss + _ROUNDING * (abs(start.least_loss) + 1))

    def descend(
        self, start: Any, free: Any, max_steps: Any, stragglers: int = 0, first_step: Any = None
    ) -> Found:
        """Take Newton's steps in the `free` parameters, until only so many `stragglers` go on."""
        likelihood, weight, running = (
            self.batch.likelihood,
            self.totals.weight,
            self.totals.is_valid,
        )
        tried = vectors = start
        ceiling = gain = np.full(weight.shape, math.inf)
        is_certified = was_full = running & False
        num_steps, first, before = np.zeros(weight.shape, np.int32), None, None
        if first_step is not None:
            tried, ceiling, num_steps = start + first_step[0], first_step[1], num_steps + 1
        for _ in range(_MAX_PASSES):
            # As on the safe path, the observed information takes over as the gain falls.
            at = self.terms(tried, np.minimum(gain, 1) ** 0.5 / 2, free)
            first, (step, pivots) = first or at, solve_definite(at.hessian, -at.gradient)
            unit = weight * unit_of_gain(at.dispersion, first.dispersion, _CONVERGED, likelihood)
            left, moves = -np.vecdot(step, at.gradient) / unit, running & (at.value < ceiling)
            # Each step squares the gain, times a factor that the last two show.
            is_spent = (left <= _CONVERGED) | ((left**3 <= _NEGLIGIBLE * gain**2) & (gain < _NEAR))
            if np.count_nonzero(ends := moves & was_full & is_spent):
                is_certified = is_certified | (ends & _has_settled(at.hessian, pivots(), before()))
            is_fast = (left <= gain / 8) | ((gain > _NEAR) & (left > 0))
            goes_on = (moves & is_fast & (num_steps < max_steps)) | (~moves & (ceiling < math.inf))
            running, was_full, before = running & goes_on & ~is_certified, moves, pivots
            if likelihood._has_poles:
                overshoot = np.maximum(on_rows(_overshoot, self.batch, tried, step), 1)
                step, was_full = step / overshoot[..., None], moves & (overshoot == 1)
            new = tried, tried + step, at.value + _ROUNDING * (abs(at.value) + unit), left
            if np.count_nonzero(~moves):  # a step that was refused shrinks
                shorter = tried + 0.75 * running[..., None] * (vectors - tried)
                old = vectors, shorter, ceiling, gain
                new = (np.where(moves, a.T, b.T).T for a, b in zip(new, old, strict=True))
            vectors, tried, ceiling, gain = new
            num_steps = num_steps + (moves & running)
            if np.count_nonzero(running) <= stragglers:
                break
        best = np.where(is_certified[..., None], tried, vectors)
        return Found(best, num_steps, is_certified)


def _has_settled(hessian: Any, pivots: Any, before: Any) -> Any:
    """Whether a Hessian is well conditioned, and its pivots have not drifted from `before`."""
    is_regular = (pivots**2 > _LEAST_PIVOT * hessian.diagonal(0, -2, -1)).all(axis=-1)
    return is_regular & (2 * abs(np.log(pivots / before).sum(axis=-1)) < DRIFTING)
