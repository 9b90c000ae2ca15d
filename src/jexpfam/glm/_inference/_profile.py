"""Confidence intervals from the profile likelihood."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._sources import Source
from jexpfam.glm._inference._anova import require_testable, warn_if_robust
from jexpfam.glm._inference._estimates import tail_of
from jexpfam.glm._inference._new_rows import RowArguments
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import list_names
from jexpfam.glm._inference._tails import critical_value
from jexpfam.glm._inference._training import require_one_fit, training_runner
from jexpfam.glm._solving._basis import column_squares
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective, Specification
from jexpfam.numerics._arrays import Data, epsilon
from jexpfam.numerics.solvers._factor import factorize, factorize_any
from jexpfam.numerics.solvers._status import warn

_MAX_STEPS = 60
# In units of `χ²`: the gain at which a maximum is found, and the loss that counts as none.
_SETTLED, _FLAT = 1e-9, 1e-4


def profile_intervals(
    fit: Fit,
    X: Any,
    y: Data | None = None,
    level: float = 0.95,
    *,
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
) -> Array:
    """The values of each coefficient that a likelihood-ratio test accepts, as R's `confint`.

    At a limit, the deviance with all other parameters refitted has risen by `φ t²`, for the
    critical value `t` of `Fit.conf_int`. As in R, the `θ` of a negative binomial is held. A fit
    with `firth=True` profiles its penalised likelihood. A divergent coefficient has an infinite
    limit, and an aliased one NaN. Pass the data as for `diagnostics`.

    Returns:
        Shape `params.shape + (2,)`.

    Examples:
        >>> from jexpfam import glm
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> glm.profile_intervals(glm.fit(glm.poisson(), X, y), X, y)[1].round(3).tolist()
        [0.044, 2.373]
    """
    require_one_fit(fit, "profile_intervals")
    require_testable(fit, "profile_intervals")
    if fit._schema.encoding is not None and isinstance(y, float):
        level, y = y, None  # a formula needs no `y`, so the third argument may be the level
    run = training_runner(fit, RowArguments(X, y, weights, frequencies, offset))
    warn_if_robust("glm.profile_intervals", "`Fit.conf_int`", fit)
    limits, tried = run(_all_limits, fit, tail_of(level))
    if names := list_names(fit, (tried & np.isnan(limits).any(axis=1)).reshape(fit.params.shape)):
        warn(
            f"glm.profile_intervals: a limit of {names} is NaN, since the likelihood has no "
            "interior maximum on the way to it. Use `Fit.conf_int`, or a link such as `log`."
        )
    return limits.reshape(*fit.params.shape, 2)


class _Peak(NamedTuple):
    """The best point at one value of a coefficient, with derivatives in that value."""

    point: Iterate
    misfit: float  # in units of `χ²`
    slope: float
    curvature: float
    tangent: Any


class _Profile(NamedTuple):
    """The profile of the coefficient `row · vector`. `scale` takes the objective to `χ²`."""

    objective: Objective
    scale: float
    row: Any

    def peak(self, point: Iterate) -> _Peak | None:
        """By Newton's method in the directions that leave the coefficient as it is."""
        objective, free = self.objective, self.objective.free
        for _ in range(_MAX_STEPS):
            terms: Any = objective.terms(point, "both")
            if not np.isfinite(terms.value):
                return None
            factor = None if terms.observed is None else factorize(terms.observed, free)
            if factor is None or factor.failed:
                factor = factorize_any(terms.expected, free)
            toward, step = factor.solve(self.row), -factor.solve(terms.gradient)
            tangent = toward / (self.row @ toward)
            step = step - tangent * (self.row @ step)
            # Again, so that rounding does not move the coefficient.
            step = step - self.row * (self.row @ step) / (self.row @ self.row)
            gain = -terms.gradient @ step
            if gain < _SETTLED / self.scale + 16 * epsilon(step) * terms.size:
                values = terms.value - gain / 2, tangent @ terms.gradient, 1 / (self.row @ toward)
                return _Peak(point, *(self.scale * value for value in values), tangent)  # type: ignore[call-arg]
            trials = (point.moved_to(point.vector + step / 2**n) for n in range(_MAX_STEPS))
            better = next((p for p in trials if objective.value(p)[0] < terms.value), None)
            if better is None:
                return None
            point = better
        return None

    def limit(self, top: _Peak, side: int, critical: float, reach: float | None) -> float:
        """By Newton's method on the root of `χ²`, which is nearly straight, within a bracket.

        A divergent coefficient has a `reach`: if the profile is flat that far, it stays so.
        """
        start, inner, low, high = self.row @ top.point.vector, top, 0.0, np.inf
        distance = critical * np.sqrt(2 / top.curvature) if reach is None else reach / 16
        for _ in range(_MAX_STEPS):
            moved = inner.point.vector + side * (distance - low) * inner.tangent
            found = self.peak(top.point.moved_to(moved))
            if found is None:
                if (distance := (low + distance) / 2) - low < 1e-4 * distance:
                    return np.nan
                continue
            root = np.sqrt(max(found.misfit - top.misfit, 0))
            guess = distance + (critical - root) * 2 * root / (side * found.slope)
            if abs(root - critical) < 1e-4:
                return start + side * guess
            if root > critical:
                high = distance
            elif distance > (reach or np.inf) and root**2 < _FLAT:
                return side * np.inf
            else:
                inner, low = found, distance
            bound = min(high, 2 * distance)
            distance = guess if low < guess < bound else min(bound, (low + high) / 2)
        return side * np.inf if high == np.inf and low > 1e6 * abs(start) else np.nan


def _all_limits(source: Source, fit: Fit, tail: Any) -> tuple[np.ndarray, np.ndarray]:
    """The limits of the flattened `params`, and which of them the model estimates."""
    point, free, coefficients = fit._internals.point, fit._internals.free, fit._schema.coefficients
    weight: Any = source.batch.weights_or_ones().sum()
    objective = Objective(source, Specification(coefficients, fit._internals.penalty), weight, free)
    critical, places = critical_value(tail, fit._test_df), coefficients.flat_index
    squares = source.total(column_squares)
    limits, tried = np.full((len(places), 2), np.nan), (places >= 0) & free[places]
    for index, place in zip(np.flatnonzero(tried), places[tried], strict=True):
        chosen = point.coefficients(1.0 * (np.arange(len(free)) == place))
        row = point.flat(point.basis.pull_back(chosen)) * free
        profile, reach = _Profile(objective, 2 * weight / fit.dispersion, row), None
        if np.ravel(fit.divergent)[index]:
            unit = np.sqrt(weight / squares[place // coefficients.shape[1], 0])
            reach = 2 * max(abs(row @ point.vector), 8 * unit)
        if (top := profile.peak(point)) is not None:
            limits[index] = [profile.limit(top, side, critical, reach) for side in (-1, 1)]  # type: ignore[arg-type]
    return limits, tried
