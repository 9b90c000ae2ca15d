"""Plain Newton steps for fits that need no safeguard, with a certificate for each that needed none.

One response or a whole `Stack` of them takes its steps together, on the design of a `Frame`. A fit
is certified if a full step led to a negligible gain and left a well-conditioned Hessian unchanged,
which rules out separation. A patient search also follows a separated fit until its gains fade.
Nothing is repaired here: any other fit goes to the safe path.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._solving import _frame
from jexpfam.glm._solving._descent import DRIFTING, unit_of_gain
from jexpfam.glm._solving._frame import LEAST_PIVOT, Frame
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._survey import is_pooled, totals_from
from jexpfam.numerics._backend import HOST, solve_definite
from jexpfam.numerics._packing import triangle
from jexpfam.numerics.tracing._jax_version import jit_for_host

_MAX_PASSES = 60
# Gains, in the units of `unit_of_gain`: one that ends the search as on the safe path, one that is
# not worth a further pass, and one below which Newton's method must be converging fast.
_CONVERGED, _NEGLIGIBLE, _NEAR = np.finfo(float).eps ** 0.75, 1e-19, 1e-4
# The most by which the logarithm of one pivot may have changed in the last step.
_SETTLED = 0.02
# A relative rise of the objective that is put down to rounding.
_ROUNDING = 1e-13


class Patience(NamedTuple):
    """When a search gives up on a response."""

    stragglers: int = 0  # once no more than so many go on
    slowest: float = 1 / 8  # if a small gain exceeds this share of the last


# On the way to the boundary, each gain is about 1/e of the last.
PATIENT = Patience(slowest=0.6)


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
    has_faded: Any  # not certified, though two full steps in a row gained next to nothing


class Problem:
    """Rows on the design of a `Frame`, in NumPy arrays. If it `compiles`, they become JAX's."""

    def __init__(self, batch: Batch, frame: Frame, compiles: bool = False) -> None:
        self.batch, self.frame = jax.device_put(batch) if compiles else batch, frame
        sums, self._moments = self.total(_frame.first_sums)
        self.totals: Any = totals_from(batch, sums, with_slopes=True)
        self._is_intercept = np.arange(len(frame.free)) < frame.zero.gamma.shape[1]

    def total(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(batch, *operands)` in NumPy. It is compiled whole if the rows are JAX's."""
        if self.batch.backend is HOST:
            return function(self.batch, *operands)
        return jax.tree.map(np.asarray, _compiled(function, self.batch, *operands))

    def solve(self, spec: Specification, patience: Patience) -> tuple[Found, Any]:
        """The model, and the vectors of the null model. It is certified only if both are."""
        start, free, first_step, has_null = self.start(), self.frame.free, None, True
        if not free[0] or self.batch.likelihood._has_deviance is False:
            null = np.zeros_like(start)
        elif is_pooled(self.batch, self.totals):
            null, first_step = self._with_intercept(self.totals.start.pooled), self._first_step()
        else:
            found = self.descend(start, self._is_intercept, _MAX_PASSES, patience)
            start = null = found.vectors
            has_null = found.is_certified | found.has_faded
        if spec.init is not None:
            init = free * self.frame.zero.basis.contract(spec.init).ravel()
            both = np.broadcast_to(init, start.shape), start
            given, default = (self.terms(v, 0 * self.totals.weight, free).value for v in both)
            is_better = given <= np.fmin(default, np.inf)
            start, first_step = np.where(is_better[..., None], *both), None
        found = self.descend(start, free, spec.max_steps, patience, first_step)
        is_certified, has_faded = found.is_certified & has_null, found.has_faded & has_null
        return found._replace(is_certified=is_certified, has_faded=has_faded), null

    def terms(self, vectors: Any, share: Any, free: Any) -> Terms:
        """The Hessian has this `share` of the expected information, and the rest observed."""
        frame, lead, (width, size) = self.frame, vectors.shape[:-1], self.frame.zero.gamma.shape
        loss, squares, gradient, blocks = self.total(
            _frame.newton_sums, frame.products, vectors, share
        )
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
            return self._with_intercept(target)
        sums = self.total(_frame.pull_toward, target).reshape(*target.shape[1:], -1)
        movable = self._is_intercept if free[0] else free
        return np.where(movable, sums / self.totals.weight[..., None], 0)

    def _with_intercept(self, z: Any) -> Any:
        """The vectors of a constant predictor, of shape `(K,)` or `(K, G)`."""
        vectors = np.zeros((*z.shape[1:], len(self.frame.free)))
        vectors[..., : len(z)] = z.T / self.frame.zero.basis.transform[0, 0]
        return vectors

    def _first_step(self) -> tuple[Any, Any] | None:
        """The step from the pooled fit, which needs no pass, and the loss that it must beat."""
        weight, start, free = self.totals.weight, self.totals.start, self.frame.free
        if start.slopes is None or start.least_loss is None:
            return None
        step = self._moments.reshape(*weight.shape, -1) / (weight * start.slopes[0])[..., None]
        step = np.where(free & ~self._is_intercept & np.isfinite(step), step, 0)
        # Spreading the predictor moves the mean of a curved link. Taking that back saves a step.
        shift = np.vecdot(step, step) * start.slopes[1] / (2 * start.slopes[0])
        step[..., 0] = np.where(abs(shift) < 1, -shift, 0)
        ceiling = weight * (start.least_loss + _ROUNDING * (abs(start.least_loss) + 1))
        # Where that loss is unknown, as for all zeros, the search begins at the start itself.
        return step * np.isfinite(ceiling)[..., None], np.fmin(ceiling, np.inf)

    def descend(
        self, start: Any, free: Any, max_steps: Any, patience: Patience, first_step: Any = None
    ) -> Found:
        """Take Newton's steps in the `free` parameters."""
        likelihood, weight = self.batch.likelihood, self.totals.weight
        running, before = self.totals.is_valid, lambda: np.nan  # the last pass's pivots
        # `tried` replaces `vectors` if its value is under the `ceiling`. It promises this `gain`.
        tried = vectors = start
        ceiling = gain = np.full(weight.shape, math.inf)
        is_certified = has_faded = was_full = np.zeros(weight.shape, bool)
        num_steps, first = np.zeros(weight.shape, np.int32), None
        if first_step is not None:
            tried, ceiling, num_steps = start + first_step[0], first_step[1], num_steps + 1
        for count in range(_MAX_PASSES):
            # As on the safe path, the observed information takes over as the gain falls.
            at = self.terms(tried, np.minimum(gain, 1) ** 0.5 / 2, free)
            first, (step, pivots) = first or at, solve_definite(at.hessian, -at.gradient)
            unit = weight * unit_of_gain(at.dispersion, first.dispersion, _CONVERGED, likelihood)
            left, moves = -np.vecdot(step, at.gradient) / unit, running & (at.value < ceiling)
            # Each step squares the gain, times a factor that the last two show.
            is_spent = (left <= _CONVERGED) | ((left**3 <= _NEGLIGIBLE * gain**2) & (gain < _NEAR))
            if np.count_nonzero(ends := moves & was_full & is_spent):
                is_certified = is_certified | (ends & _has_settled(at.hessian, pivots(), before()))
                is_faint = np.maximum(left, gain) * self.totals.observations**0.5 <= _CONVERGED
                # A start at the optimum is as faint, and only needs another pass to settle.
                has_faded = has_faded | (ends & is_faint & ~is_certified & (count > 2))
                running = running & ~is_certified & ~has_faded
            is_fast = is_spent | (left <= gain * patience.slowest) | ((gain > _NEAR) & (left > 0))
            goes_on = (moves & is_fast & (num_steps < max_steps)) | (~moves & (ceiling < math.inf))
            running, was_full, before = running & goes_on, moves, pivots
            if likelihood._has_poles:
                overshoot = np.maximum(self.total(_frame.overshoot, tried, step), 1)
                step, was_full = step / overshoot[..., None], moves & (overshoot == 1)
            new: Any = tried, tried + step, at.value + _ROUNDING * (abs(at.value) + unit), left
            if np.count_nonzero(~moves):  # a step that was refused shrinks
                shorter = tried + 0.75 * running[..., None] * (vectors - tried)
                old = vectors, shorter, ceiling, gain
                new = (np.where(moves, a.T, b.T).T for a, b in zip(new, old, strict=True))
            vectors, tried, ceiling, gain = new
            num_steps = num_steps + (moves & running)
            if np.count_nonzero(running) <= patience.stragglers:
                break
        best = np.where(is_certified[..., None], tried, vectors)
        return Found(best, num_steps, is_certified, has_faded)


def _has_settled(hessian: Any, pivots: Any, before: Any) -> Any:
    """Whether a Hessian is well conditioned, and its pivots have not drifted from `before`."""
    is_regular = (pivots**2 > LEAST_PIVOT * hessian.diagonal(0, -2, -1)).all(axis=-1)
    drift = 2 * np.log(pivots / before)
    return is_regular & (abs(drift).max(axis=-1) < _SETTLED) & (abs(drift.sum(axis=-1)) < DRIFTING)


@jit_for_host
def _compiled(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*operands)
