"""`glm.fit_path`: fits along a sequence of penalties, and cross-validation to choose among them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _ranges as ranges
from jexpfam.core._family import Family
from jexpfam.glm._data._batch import Batch, InMemory
from jexpfam.glm._data._design import column_names
from jexpfam.glm._data._inputs import explain_invalid, for_fitting, read_batch, read_penalty
from jexpfam.glm._data._model import Model, in_internal_shapes
from jexpfam.glm._data._padding import on_host, pad
from jexpfam.glm._fitting._fit import ADVICE, read_model, warn_if_rounded
from jexpfam.glm._fitting._path_result import Path
from jexpfam.glm._inference._new_rows import Schema
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import Response, with_response_args
from jexpfam.glm._solving._basis import View
from jexpfam.glm._solving._solver import solve
from jexpfam.glm._solving._start import take_census
from jexpfam.numerics._arrays import Data, as_numbers
from jexpfam.numerics._sharding import with_auto_axes
from jexpfam.numerics._status import ConvergenceWarning, Status, is_concrete, report, warn

# No ridge penalty zeroes a coefficient, so its path starts where this share of lasso would.
_LEAST_L1_RATIO = 1e-3
_NO_FOLD = -1


def fit_path(
    response: Response | Family,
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
) -> Path:
    """Fit the elastic net for a falling sequence of penalties, each starting from the last.

    At the penalty `λ` this is `fit` with `l1 = λ · l1_ratio` and `l2 = λ · (1 − l1_ratio)`. Columns
    are not standardised. All penalties and folds share one compiled solver; call it outside `jit`.

    Args:
        response: As in `fit`, like `X`, `y` and the arguments from `intercept` on.
        l1_ratio: 1 is the lasso, and 0 is ridge.
        penalties: The values of `λ`. By default they fall geometrically from the smallest one that
            zeroes every penalised coefficient.
        num_penalties: The length of the default sequence.
        min_ratio: Its last value over its first: 1e-4, or 1e-2 with more columns than rows.
        penalty_factors: Multiplies the penalty of each of `coef`; 0 leaves one free.
        folds: The number of random folds, or a fold's label for each row, or `None` to skip
            cross-validation. The repeats of a row with a frequency stay in one fold.
        seed: Seeds the random folds.

    Examples:
        >>> from jexpfam import glm
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> path = glm.fit_path(glm.poisson(), X, y, num_penalties=3, min_ratio=0.25, folds=None)
        >>> path.penalties.round(6).tolist(), path.num_nonzero.tolist()
        ([1.0, 0.5, 0.25], [0, 1, 1])
    """
    batch, layout = read_batch(response, X, y, intercept, weights, frequencies, offset)
    if not is_concrete(batch, l1_ratio, penalties, penalty_factors):
        raise TypeError("`fit_path` runs outside `jit`, `grad` and `vmap`. Inside, use `glm.fit`.")
    warn_if_rounded(X)
    if not 0 <= l1_ratio <= 1:
        raise ValueError(f"`l1_ratio` must be from 0 (ridge) to 1 (lasso), not {l1_ratio!r}.")
    factors = read_penalty(
        "penalty_factors", 1.0 if penalty_factors is None else penalty_factors, layout
    )
    if not np.any(factors) or not max(layout.widths):
        raise ValueError(
            "Nothing is penalised: `X` has no columns, or `penalty_factors` are all 0."
        )
    start = np.zeros(layout.params_shape)
    l1, l2 = factors * l1_ratio, factors * (1 - l1_ratio)
    if np.ndim(factors):
        l1, l2 = (p.reshape(len(p), *layout.predictor_shape[: p.shape[1] > 1]) for p in (l1, l2))
    model = read_model(batch, layout, l1, l2, start, None, False, max_steps)
    labels, num_folds = _assign_folds(batch, folds, seed)
    # The labels ride in the place of the clusters, so that they follow their rows.
    rows = dataclasses.replace(batch, clusters=labels)
    if (host_rows := on_host(rows)) is not None:
        rows = pad(host_rows)
    rows, model = jax.device_put((rows, model))

    dtype = batch.design.dtype
    if penalties is None:
        if min_ratio is None:
            min_ratio = 1e-4 if len(batch.y) > max(layout.widths) else 1e-2
        if not 0 < min_ratio < 1:
            raise ValueError(f"`min_ratio` must lie between 0 and 1, not {min_ratio!r}.")
        shares = np.geomspace(1, min_ratio, ranges.require_size("num_penalties", num_penalties))
        grid: Any = _largest_penalty(batch, rows, model, l1_ratio) * shares
    else:
        grid = np.asarray(as_numbers("penalties", penalties), float)
        if grid.ndim != 1 or not grid.size or not np.all(np.isfinite(grid) & (grid >= 0)):
            raise ValueError("`penalties` must be a list of finite numbers that are not negative.")
        grid = np.sort(grid)[::-1]
    grid = grid.astype(dtype)

    full = _follow(rows, model, grid, _NO_FOLD)
    _require_valid(batch, full.status[0])
    report(full.status, "glm.fit_path", ADVICE)
    scores = _cross_validate(rows, model, grid, num_folds) if num_folds else (None, None)
    schema = Schema(layout, offset is not None, column_names(X))
    grid, full, (mean, error) = jax.device_put((grid, full, scores))
    return Path(
        batch.response,
        grid,
        full.params,
        full.arg,
        mean,
        error,
        full.status,
        full.num_steps,
        float(l1_ratio),
        schema,
    )


class _Solution(NamedTuple):
    params: Any
    arg: Any
    status: Any
    num_steps: Any


def _require_valid(batch: Batch, status: Any) -> None:
    if status == Status.INVALID_DATA:
        explain_invalid(batch)
        report(status, "glm.fit_path", ADVICE)


def _assign_folds(batch: Batch, folds: Any, seed: int) -> tuple[Any, int]:
    """Each row's fold, counted from 0, and their number."""
    codes = np.zeros(len(batch.y), np.int32)
    if folds is None:
        return codes, 0
    used = np.asarray(batch.weights_or_ones()) != 0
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


def _largest_penalty(batch: Batch, rows: Batch, model: Model, l1_ratio: float) -> float:
    """The least `λ` at which the gradient cannot move a penalised coefficient off zero."""
    limits = np.finfo(batch.design.dtype)
    endless = np.array([limits.max ** (0.5 if l1_ratio else 0.25)], limits.dtype)
    null = jax.tree.map(lambda values: values[0], _follow(rows, model, endless, _NO_FOLD))
    _require_valid(batch, null.status)
    largest = float(_steepest_slope(rows, model, null))
    largest *= l1_ratio / max(l1_ratio, _LEAST_L1_RATIO) if l1_ratio else 1 / _LEAST_L1_RATIO
    if null.status != Status.CONVERGED or not largest > 0:
        raise ValueError(
            "There is no path: without the penalised columns the fit has status "
            f"{Status(null.status).name}, and their largest gradient is {largest:.3g}. Check that "
            "`y` and `X` vary, and that the other columns do not separate the outcomes."
        )
    return largest * (1 + float(limits.eps) ** 0.6)  # so that rounding leaves none nonzero


def _follow(rows: Batch, model: Model, grid: np.ndarray, fold: int) -> _Solution:
    """Solve for each penalty without the rows of `fold`, and stack the results on the host."""
    last = before = np.zeros(model.layout.params_shape, grid.dtype)
    solutions, held = [], np.int32(fold)
    for i, penalty in enumerate(grid):
        # Between two changes of sign the path is nearly straight, so extrapolate it.
        is_known = i > 1 and grid[i - 1] != grid[i - 2]
        reach = (penalty - grid[i - 1]) / (grid[i - 1] - grid[i - 2]) if is_known else 0.0
        guess = last + grid.dtype.type(min(reach, 1)) * (last - before)
        guess = np.where(guess * last > 0, guess, 0)
        solutions.append(jax.device_get(_solve(rows, model, penalty, guess, held)))
        before, last = last, solutions[-1].params
    return jax.tree.map(lambda *values: np.stack(values), *solutions)


def _cross_validate(
    rows: Batch, model: Model, grid: np.ndarray, num_folds: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean held-out deviance at each penalty, and its standard error over the folds."""
    scores, sizes, num_failed = [], [], 0
    for fold in range(num_folds):
        solutions = _follow(rows, model, grid, fold)
        score, size = jax.device_get(_held_out(rows, model, solutions, np.int32(fold)))
        # A fit on the boundary still predicts as well as any.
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


def _with_rows(batch: Batch, chosen: Any) -> Batch:
    batch = for_fitting(batch)
    repeats = (
        jnp.ones(len(chosen), batch.design.dtype)
        if batch.frequencies is None
        else batch.frequencies
    )
    return dataclasses.replace(batch, frequencies=jnp.where(chosen, repeats, 0), clusters=None)


@jax.jit
@with_auto_axes
def _solve(batch: Batch, model: Model, penalty: Array, guess: Array, fold: Array) -> _Solution:
    source = InMemory(_with_rows(batch, batch.clusters != fold))
    model = in_internal_shapes(dataclasses.replace(model, init=guess), batch.design.dtype)
    l1, l2 = jax.tree.map(lambda factors: penalty * factors, (model.l1, model.l2))
    optimum = solve(source, dataclasses.replace(model, l1=l1, l2=l2), take_census(source))
    point, status = optimum.point, optimum.status
    params = model.layout.to_params(point.basis.expand(point.gamma))
    has_answer = (status != Status.INVALID_DATA) & (status != Status.NON_FINITE)
    return _Solution(jnp.where(has_answer, params, jnp.nan), point.arg, status, optimum.num_steps)


def _at(batch: Batch, model: Model, solution: _Solution) -> tuple[Batch, View, Array]:
    if solution.arg is not None:
        response = with_response_args(batch.response, [solution.arg])
        batch = dataclasses.replace(batch, response=response)
    view = View(batch)
    return batch, view, view.predictor(model.layout.from_params(solution.params))


@jax.jit
@with_auto_axes
def _steepest_slope(batch: Batch, model: Model, solution: _Solution) -> Array:
    """The largest gradient of the mean loss, relative to its coefficient's penalty."""
    batch, view, z = _at(for_fitting(batch), model, solution)
    model = in_internal_shapes(model, z.dtype)
    gradient = view.pull_back(batch.weigh(batch.map_rows(_row.residual, z)))
    factors = model.l2 if model.l1 is None else model.l1
    assert factors is not None
    slopes = jnp.where(factors > 0, jnp.abs(gradient) / factors, 0)
    return jnp.max(slopes) / jnp.sum(batch.weights_or_ones())


@jax.jit
@with_auto_axes
def _held_out(batch: Batch, model: Model, solutions: _Solution, fold: Array) -> tuple[Array, Array]:
    """The mean deviance of the rows of `fold` under each solution, and their total weight."""
    held = _with_rows(batch, batch.clusters == fold)
    recipe, weight = batch.response._recipe, jnp.sum(held.weights_or_ones())

    def score(solution: _Solution) -> Array:
        rows, _, z = _at(held, model, solution)
        if not recipe.has_deviance or recipe.estimates_arg:
            return -2 * rows.sum(rows.map_rows(_row.log_prob, z))
        return rows.sum(rows.map_rows(_row.deviance, z))

    return jax.lax.map(score, solutions) / weight, weight
