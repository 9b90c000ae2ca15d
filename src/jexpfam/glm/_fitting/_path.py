"""`glm.fit_path`: fits along a sequence of penalties, and cross-validation to choose among them."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._design import read_numbers
from jexpfam.glm._data._inputs import explain_invalid, read_batch, read_penalty, used_rows
from jexpfam.glm._data._names import columns_of
from jexpfam.glm._data._running import Runner, runner_for, sum_rows
from jexpfam.glm._data._sources import Source
from jexpfam.glm._fitting._advice import advice_for, warn_if_rounded
from jexpfam.glm._fitting._fit import read_specification
from jexpfam.glm._fitting._formula import read_formula
from jexpfam.glm._inference._estimates import HasCoefficients
from jexpfam.glm._inference._measures import summed_measures
from jexpfam.glm._inference._new_rows import RowArguments, Schema
from jexpfam.glm._inference._predict import explain_non_finite, predict_rows
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.glm._solving._basis import View, column_scales
from jexpfam.glm._solving._iterate import Iterate, summed_terms
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._orthogonalize import InitialBasis
from jexpfam.glm._solving._penalty import Penalty
from jexpfam.glm._solving._solver import fixed_basis, solve
from jexpfam.glm._solving._survey import Totals, survey
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics.solvers._status import (
    ConvergenceWarning,
    Status,
    describe_status,
    report,
    warn,
)
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._static import bind, pytree, static

# No ridge penalty zeroes a coefficient, so its path starts where this share of lasso would.
_LEAST_L1_RATIO = 1e-3


@pytree
class Path(HasCoefficients):
    """Fits to all rows along a sequence of penalties, which is the leading axis of every array.

    Attributes:
        response: The response.
        penalties: The values of `λ`, from the largest to the smallest.
        params: As `Fit.params`.
        auxiliary: As `Fit.auxiliary`.
        cv_deviance: The mean deviance of the held-out rows; `−2 log p` where there is none or
            `θ` is estimated. `None` without cross-validation.
        cv_std_error: Its standard error, from the spread of the folds.
        status: A `Status` for each fit.
        num_steps: The Newton steps of each fit.
        l1_ratio: The lasso's share of the penalty.
    """

    response: Likelihood
    penalties: Array
    params: Array
    auxiliary: Array | None
    cv_deviance: Array | None
    cv_std_error: Array | None
    status: Array
    num_steps: Array
    l1_ratio: float = static()
    _schema: Schema = static()

    @property
    def num_nonzero(self) -> Array:
        """How many of `coef` are not zero."""
        return (self.coef.reshape(len(self.coef), -1) != 0).sum(axis=1)

    @property
    def best_index(self) -> int:
        """The converged fit with the least `cv_deviance`."""
        return int(np.argmin(self._scores()))

    @property
    def one_se_index(self) -> int:
        """The most penalised fit whose `cv_deviance` is within a standard error of the least."""
        scores, best = self._scores(), self.best_index
        return int(np.argmax(scores <= scores[best] + np.asarray(self.cv_std_error)[best]))

    @property
    def best_penalty(self) -> Array:
        """The penalty at `best_index`."""
        return self.penalties[self.best_index]

    @property
    def one_se_penalty(self) -> Array:
        """The penalty at `one_se_index`."""
        return self.penalties[self.one_se_index]

    def predict(
        self,
        X: Any,
        index: int | None = None,
        *,
        offset: Data | None = None,
        kind: str = "response",
        response: Likelihood | None = None,
    ) -> Array:
        """`Fit.predict` for the fit at `index`, which is `best_index` by default."""
        index = range(len(self.params))[self.best_index if index is None else index]
        likelihood = self.response if response is None else as_likelihood(response)
        if response is None and self.auxiliary is not None:
            likelihood = likelihood._with_last_arg(self.auxiliary[index])
        require_aligned(X=X, response=response)
        rows = self._schema.read(self.response, RowArguments(X, offset=offset))
        result = predict_rows(
            likelihood, self._schema.coefficients, self.params[index], rows.X, rows.offset, kind
        )
        explain_non_finite(result, rows.X, rows.offset)
        return rows.blank_dropped(result)

    def _scores(self) -> np.ndarray:
        if self.cv_deviance is None:
            raise ValueError("This path was fitted with `folds=None`, so no penalty is the best.")
        scores = np.asarray(self.cv_deviance)
        usable = np.isfinite(scores) & (np.asarray(self.status) == Status.CONVERGED)
        if not usable.any():
            raise ValueError("No penalty has both a converged fit and a finite `cv_deviance`.")
        return np.where(usable, scores, np.inf)

    def __repr__(self) -> str:
        parts = [str(self.response), f"l1_ratio={self.l1_ratio:g}"]
        if isinstance(self.penalties, Array | np.ndarray) and is_concrete(self.penalties):
            grid = np.asarray(self.penalties)
            parts.append(f"{len(grid)} penalties from {grid[0]:.3g} to {grid[-1]:.3g}")
            with contextlib.suppress(ValueError):  # not every path has a best one
                parts.append(f"best_penalty={float(self.best_penalty):.3g}")
        return f"Path({', '.join(parts)}, status={describe_status(self.status)})"


def fit_path(
    response: Likelihood | Family,
    X: Any,
    y: Data,
    *,
    l1_ratio: float = 1.0,
    penalties: Data | None = None,
    num_penalties: int = 50,
    min_ratio: float | None = None,
    penalty_factors: Data | None = None,
    folds: int | Data | None = 5,
    seed: int = 0,
    intercept: bool = True,
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
    max_steps: int = 200,
    standardize: bool = False,
    trials: Data | str | None = None,
    missing: str = "raise",
    context: Mapping[str, Any] | None = None,
) -> Path:
    """Fit the elastic net for a falling sequence of penalties, each starting from the last.

    At the penalty `λ` this is `fit` with `l1 = λ · l1_ratio` and `l2 = λ · (1 − l1_ratio)`. Call it
    outside `jit`.

    Args:
        response: As in `fit`, like the arguments from `intercept` to `max_steps`.
        X: As in `fit`; or a formula, and then the per-row arguments may name columns, and `trials`,
            `missing` and `context` are those of `fit_formula`.
        y: As in `fit`; or the formula's data frame.
        l1_ratio: 1 is the lasso, and 0 is ridge.
        penalties: The values of `λ`. By default they fall geometrically from the smallest one that
            zeroes every penalised coefficient.
        num_penalties: The length of the default sequence.
        min_ratio: Its last value over its first: 1e-4, or 1e-2 with more columns than rows.
        penalty_factors: Multiplies the penalty of each of `coef`; 0 leaves one free.
        folds: The number of random folds, or a fold's label for each row, or `None` to skip
            cross-validation. The repeats of a row with a frequency stay in one fold.
        seed: Seeds the random folds.
        standardize: Whether to penalise as if each column had variance 1 over all rows, as glmnet
            does by default. Coefficients stay in the columns' own units.

    Examples:
        >>> from jexpfam import glm
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> path = glm.fit_path(glm.poisson(), X, y, num_penalties=3, min_ratio=0.25, folds=None)
        >>> path.penalties.round(6).tolist(), path.num_nonzero.tolist()
        ([1.0, 0.5, 0.25], [0, 1, 1])
    """
    if isinstance(X, str):
        if not intercept:
            raise TypeError('The formula sets the intercept: "y ~ 0 + x" leaves it out.')
        given = RowArguments(y, None, weights, frequencies, offset, None, trials)
        batch, schema, _ = read_formula(response, X, given, missing, context, l1_ratio != 0)
        require_aligned(frame=y, folds=folds)
    elif trials is not None or missing != "raise" or context is not None:
        raise TypeError("`trials`, `missing` and `context` go with a formula in the place of `X`.")
    else:
        batch, coefficients = read_batch(
            response, X, y, intercept, weights, frequencies, offset, folds=folds
        )
        schema = Schema(coefficients, offset is not None, columns_of(X))
    likelihood, coefficients = batch.likelihood, schema.coefficients
    if not is_eager(batch, l1_ratio, penalties, penalty_factors):
        raise TypeError("`fit_path` runs outside `jit`, `grad` and `vmap`. Inside, use `glm.fit`.")
    if not 0 <= l1_ratio <= 1:
        raise ValueError(f"`l1_ratio` must be from 0 (ridge) to 1 (lasso), not {l1_ratio!r}.")
    factors = 1.0 if penalty_factors is None else penalty_factors
    factors = read_penalty("penalty_factors", factors, schema.names(likelihood))
    if factors is None:
        raise ValueError(
            "Nothing is penalised: `X` has no columns, or `penalty_factors` are all 0."
        )
    spec = read_specification(likelihood, schema, l1_ratio, cov_type=None, max_steps=max_steps)
    labels, num_folds = _assign_folds(batch, folds, seed)
    run = runner_for(batch)
    warn_if_rounded(batch.design, run.dtype)
    scales = np.asarray(run(column_scales), float) if standardize else 1.0
    lasso, ridge = factors * scales, factors * scales**2
    l1 = l1_ratio * lasso if l1_ratio else None
    l2 = (1 - l1_ratio) * ridge if l1_ratio < 1 else None
    spec = spec.replace(penalty=Penalty(l1, l2))

    if penalties is None:
        if min_ratio is None:
            min_ratio = 1e-4 if len(batch.y) > max(coefficients.widths) else 1e-2
        if not 0 < min_ratio < 1:
            raise ValueError(f"`min_ratio` must lie between 0 and 1, not {min_ratio!r}.")
        shares = np.geomspace(1, min_ratio, ranges.require_size("num_penalties", num_penalties))
        largest = _largest_penalty(batch, run, spec, lasso) / max(l1_ratio, _LEAST_L1_RATIO)
        grid: Any = largest * shares
    else:
        grid = np.asarray(read_numbers("penalties", penalties), float)
        if grid.ndim != 1 or not grid.size or not np.all(np.isfinite(grid) & (grid >= 0)):
            raise ValueError("`penalties` must be a list of finite numbers that are not negative.")
        grid = np.sort(grid)[::-1]

    full = _follow(run, spec, grid)
    _require_valid(batch, full.status[0])
    report(full.status, "glm.fit_path", advice_for(likelihood))
    scores = _cross_validate(run, spec, grid, labels, num_folds) if num_folds else (None, None)
    params = np.stack([coefficients.to_params(beta) for beta in full.beta])
    arrays: Any = grid, params, full.auxiliary, *scores, full.status, full.num_steps
    return Path(likelihood, *arrays, float(l1_ratio), schema)  # type: ignore[call-arg]


class _PathFit(NamedTuple):
    beta: Any
    auxiliary: Any
    status: Any
    num_steps: Any
    point: Any


def _require_valid(batch: Batch, status: Any) -> None:
    if status == Status.INVALID_DATA:
        explain_invalid(batch)
        batch.likelihood._auxiliary.explain_no_fit()
        report(status, "glm.fit_path", advice_for(batch.likelihood))


def _assign_folds(batch: Batch, folds: Any, seed: int) -> tuple[Any, int]:
    """Each row's fold, counted from 0, and their number."""
    codes = np.zeros(len(batch.y), np.int32)
    if folds is None:
        return codes, 0
    used = used_rows(batch)
    if not used.any():
        explain_invalid(batch)
    if np.ndim(folds) == 0:
        count = ranges.require_size("folds", folds, least=2)
        if count > used.sum():
            raise ValueError(f"`folds` is {count}, but there are only {used.sum()} rows.")
        codes[used] = np.random.default_rng(seed).permutation(used.sum()) % count
        return codes, count
    if np.shape(folds) != used.shape:
        raise ValueError(
            f"`folds` must be a number or have shape {used.shape}, not {np.shape(folds)}."
        )
    names, codes[used] = np.unique(np.asarray(folds)[used].astype(str), return_inverse=True)
    if len(names) < 2:
        raise ValueError("`folds` must name at least two folds.")
    return codes, len(names)


def _largest_penalty(batch: Batch, run: Runner, spec: Specification, lasso: Any) -> float:
    """The least multiple of the factors `lasso` at which no coefficient can move off zero."""
    limits = np.finfo(run.dtype)
    endless = np.array([limits.max ** (0.25 if spec.penalty.is_smooth else 0.5)], float)
    null = jax.tree.map(lambda values: values[0], _follow(run, spec, endless))
    _require_valid(batch, null.status)
    gradient, weight = sum_rows(run, _gradient, null.point)
    slopes = abs(np.asarray(gradient, float)) / float(weight)
    largest = float((slopes[lasso > 0] / lasso[lasso > 0]).max())
    if null.status != Status.CONVERGED or not largest > 0:
        raise ValueError(
            "There is no path: without the penalised columns the fit has status "
            f"{Status(int(null.status)).name}, and their largest gradient is {largest:.3g}. "
            "Check that `y` and `X` vary, and that the other columns do not separate the outcomes."
        )
    return largest * (1 + float(limits.eps) ** 0.6)  # so that rounding leaves none nonzero


def _follow(run: Runner, spec: Specification, grid: np.ndarray) -> _PathFit:
    """Solve for each penalty in turn, and stack the solutions."""
    last = before = np.zeros(spec.coefficients.shape)
    solutions, prepared = [], run(_prepare, spec)
    for i, penalty in enumerate(grid):
        # Between two changes of sign the path is nearly straight, so extrapolate it.
        is_known = i > 1 and grid[i - 1] != grid[i - 2]
        reach = (penalty - grid[i - 1]) / (grid[i - 1] - grid[i - 2]) if is_known else 0.0
        guess = last + min(reach, 1) * (last - before)
        guess = np.where(guess * last > 0, guess, 0)
        scaled, solution = spec.replace(penalty=spec.penalty.times(penalty), init=guess), None
        # Trusting the guess saves passes over the rows. Traced, it would compile a second solver.
        if i and not run.compiles:
            solution = run(_solve, scaled.replace(trusts_init=True), *prepared)
        if solution is None or solution.status != Status.CONVERGED:
            solution = jax.device_get(run(_solve, scaled, *prepared))
        solutions.append(solution)
        before, last = last, solution.beta
    return jax.tree.map(lambda *values: np.stack(values), *solutions)


def _cross_validate(
    run: Runner, spec: Specification, grid: np.ndarray, labels: np.ndarray, num_folds: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean held-out deviance at each penalty, and its standard error over the folds."""
    scores, sizes, num_failed = [], [], 0
    for fold in range(num_folds):
        solutions = _follow(run.only(labels != fold), spec, grid)
        score, size = jax.device_get(run.only(labels == fold)(_held_out, solutions.point))
        # A fit on the boundary has no finite coefficients, but its predictions are valid.
        scores.append(np.where(np.isin(solutions.status, (0, Status.BOUNDARY)), score, np.nan))
        sizes.append(size)
        num_failed += int(np.count_nonzero(solutions.status))
    if num_failed:
        warn(
            f"glm.fit_path: {num_failed} of {num_folds * len(grid)} fits to the folds did not "
            "converge. Where one gave no usable answer, `cv_deviance` is NaN.",
            ConvergenceWarning,
        )
    with np.errstate(invalid="ignore"):
        mean = np.average(scores, axis=0, weights=sizes)
        variance = np.average((np.array(scores) - mean) ** 2, axis=0, weights=sizes)
    return mean, np.sqrt(variance / (num_folds - 1))


def _prepare(source: Source, spec: Specification) -> tuple[Totals, InitialBasis | None]:
    """What all penalties share. A basis that mixes columns depends on the ridge."""
    totals = survey(source)
    return totals, None if spec.mixes_columns else fixed_basis(source, spec, totals.weight)


def _solve(
    source: Source, spec: Specification, totals: Totals, initial: InitialBasis | None
) -> _PathFit:
    optimum, likelihood = solve(source, spec, totals, initial), source.batch.likelihood
    point, status = optimum.point, optimum.status
    has_answer = (status != Status.INVALID_DATA.value) & (status != Status.NON_FINITE.value)
    auxiliary = None if point.auxiliary is None else point.fitted(likelihood)._args[-1]
    beta = source.backend.xp.where(has_answer, point.beta, np.nan)
    return _PathFit(beta, auxiliary, status, optimum.num_steps, point)


def _gradient(batch: Batch, point: Iterate) -> tuple[Array, Array]:
    """The gradient of the summed loss in `beta`, and the total weight."""
    residual = point.replace(holds_auxiliary=True).derivatives(batch)[1].residual
    return View(batch).pull_back(batch.weigh(residual)), batch.weights_or_ones().sum()


def _held_out(held: Source, points: Iterate) -> tuple[Array, Array]:
    """The mean deviance of the rows at each point, and their total weight."""
    likelihood, weight = held.batch.likelihood, held.batch.weights_or_ones().sum()
    has_deviance = bool(likelihood._has_deviance)

    def score(index: Array) -> Array:
        point = jax.tree.map(lambda values: values[index], points)
        sums = held.total(bind(summed_measures, with_deviance=has_deviance), point)
        if sums.log_prob is None and sums.deviance is None:
            return 2 * held.total(summed_terms, point).value
        return sums.deviance if has_deviance and point.auxiliary is None else -2 * sums.log_prob

    backend = held.backend
    return backend.map(score, backend.xp.arange(len(points.gamma))) / weight, weight
