"""The exact fit from batches that do not fit in memory together."""

import dataclasses
import importlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jexpfam.core._family import Family
from jexpfam.core._rows import refuse_rows
from jexpfam.glm._data._batch import Batch, InMemory, block_rows, combine, per_row_args
from jexpfam.glm._data._design import column_names
from jexpfam.glm._data._inputs import explain_invalid, for_fitting, read_batch
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._model import MAX_DENSE_COEFFICIENTS, Layout, in_internal_shapes
from jexpfam.glm._data._padding import on_host, pad_to
from jexpfam.glm._fitting._fit import finish, read_model, report_fit, warn_if_rounded
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._statistics import describe
from jexpfam.glm._responses import _catalogue
from jexpfam.glm._responses._response import Response, as_response, with_response_args
from jexpfam.glm._solving._solver import solve
from jexpfam.glm._solving._start import take_census
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._newton import ON_HOST, Control
from jexpfam.numerics._status import Status

_KEYS = ("X", "y", "weights", "frequencies", "offset", "trials")
_CHUNK_ENTRIES = 1 << 20


def fit_stream(
    response: Response | Family,
    batches: Callable[[], Iterable[Any]],
    *,
    intercept: bool = True,
    l1: Data | None = None,
    l2: Data | None = None,
    init: Data | None = None,
    cov_type: str | None = "model",
    max_steps: int = 200,
    progress: bool = False,
) -> Fit:
    """Fit from a stream of batches, with the answers of `fit` and memory that does not grow.

    The stream is read once for each Newton step and about six times more. This function runs on
    the host, so it cannot be jitted or differentiated. The other arguments are those of `fit`.

    Args:
        response: A `Response` or a `Family`, whose `args` all rows share.
        batches: A function that returns a fresh iterator over the same rows at each call. Its items
            may have any number of rows. Each is a pair `(X, y)` with a dense `X`, or a mapping with
            `"X"`, `"y"` and any of `"weights"`, `"frequencies"`, `"offset"` and `"trials"`.
        progress: Whether to show a progress bar.

    Examples:
        >>> from jexpfam import glm
        >>> parts = [([[0], [0], [1]], [1, 3, 5]), ([[1]], [7])]
        >>> glm.fit_stream(glm.poisson(), lambda: iter(parts)).predict([[1]]).round(6).tolist()
        [6.0]
    """
    if not callable(batches):
        raise TypeError(
            "`batches` must be a function that returns a fresh iterator, since the data are read "
            "several times. For a list, pass `lambda: iter(parts)`."
        )
    response = as_response(response)
    if response.family.batch_shape:
        raise ValueError('A stream has no per-row `args`. Put `"trials"` in each batch instead.')
    # The automatic kind warns on import in a notebook without widgets, so it is loaded on demand.
    tqdm = importlib.import_module("tqdm.auto" if progress else "tqdm").tqdm
    with tqdm(unit=" rows", unit_scale=True, disable=not progress) as bar:
        stream = _Stream(response, batches, intercept, bar)
        if math.prod(stream.layout.params_shape) > MAX_DENSE_COEFFICIENTS or cov_type == "cluster":
            raise ValueError(
                f"`fit_stream` takes at most {MAX_DENSE_COEFFICIENTS} coefficients, and no "
                '`cov_type="cluster"`. Use `glm.fit`, with a sparse `X` or a `glm.design`.'
            )
        model = read_model(stream.example, stream.layout, l1, l2, init, cov_type, False, max_steps)
        model = in_internal_shapes(model, stream.example.design.dtype)
        census = take_census(stream)
        if not census.is_valid:
            stream.explain_invalid()
        optimum = solve(stream, model, census)
        if optimum.status == Status.INVALID_DATA:
            stream.explain_invalid()
        result = finish(describe(stream, model, census, optimum), response, stream.names)
    report_fit(result, "glm.fit_stream")
    return result


class _Stream:
    """A source that reads its rows anew for each pass, in chunks of one shape."""

    control: Control = ON_HOST

    def __init__(
        self, response: Response, batches: Callable[[], Iterable[Any]], intercept: bool, bar: Any
    ) -> None:
        self.response, self.batches, self.intercept, self.bar = response, batches, intercept, bar
        self.num_rows: int | None = None
        self.num_passes = 0
        self.names: tuple[str, ...] | None = None
        self.form: Any = None
        self.layout: Layout
        first = next(self._read(), None)
        if first is None:
            raise ValueError("`batches()` gave no rows.")
        self.size = block_rows(first[1].design.shape[1], _CHUNK_ENTRIES)
        self.example = for_fitting(pad_to(_rows(first[1], 0, 1), 2))

    def total(self, function: Callable[..., Any], *operands: Any, light: bool = False) -> Any:
        self.num_passes += 1
        self.bar.set_description(f"pass {self.num_passes}", refresh=False)
        self.bar.reset(self.num_rows)
        sums = pending = None
        for chunk in itertools.chain(self._chunks(), [None]):
            # Lagging by one chunk lets the device work while the next is read.
            started = None if chunk is None else _run(function, light, chunk, operands)
            if pending is not None:
                wide = jax.tree.map(lambda v: np.asarray(v, np.float64), pending)
                sums, last = wide if sums is None else combine(sums, wide), pending
            pending = started
        return jax.tree.map(
            lambda value, like: jax.device_put(np.asarray(value, like.dtype)), sums, last
        )

    def explain_invalid(self) -> None:
        """Raise for the first batch that holds invalid data."""
        for index, batch in self._read():
            if batch.row_weights is not None and not np.any(batch.row_weights):
                continue
            try:
                explain_invalid(batch)
            except ValueError as error:
                raise ValueError(f"In batch {index}: {error}") from None

    def _chunks(self) -> Iterator[Batch]:
        pieces: list[Batch] = []
        count = 0
        for _, batch in self._read():
            start = 0
            while start < len(batch.y):
                stop = min(len(batch.y), start + self.size - count % self.size)
                pieces.append(_rows(batch, start, stop))
                count, start = count + stop - start, stop
                if count % self.size == 0:
                    yield _join(pieces, self.size)
                    pieces = []
            self.bar.update(len(batch.y))
        if count != (self.num_rows or count) or count == 0:
            raise ValueError(
                f"`batches()` gave {count} rows this time, but {self.num_rows or 'some'} before. "
                "It must return a fresh iterator over the same rows at each call."
            )
        self.num_rows = count
        if pieces:
            yield _join(pieces, self.size)

    def _read(self) -> Iterator[tuple[int, Batch]]:
        for index, item in enumerate(self.batches()):
            try:
                batch = self._read_one(item)
            except ValueError as error:
                raise ValueError(f"In batch {index}: {error}") from None
            if batch is not None:
                yield index, batch

    def _read_one(self, item: Any) -> Batch | None:
        if isinstance(item, tuple | list) and len(item) == 2:
            item = {"X": item[0], "y": item[1]}
        if not isinstance(item, Mapping) or not {"X", "y"} <= set(item) <= set(_KEYS):
            raise ValueError(f"an item must be `(X, y)`, or a mapping with keys among {_KEYS}.")
        if np.shape(item["y"])[:1] == (0,):
            return None
        response = self.response
        if item.get("trials") is not None:
            if response.name not in ("binomial", "quasi_binomial") or response.link is None:
                raise ValueError('`"trials"` needs `glm.binomial()` or `glm.quasi_binomial()`.')
            trials = np.broadcast_to(item["trials"], np.shape(item["y"]))
            response = _with_trials(response, trials)
        columns = (item.get(key) for key in _KEYS[2:5])
        batch, layout = read_batch(self.response, item["X"], item["y"], self.intercept, *columns)
        batch = on_host(jax.device_get(dataclasses.replace(batch, response=response)))  # type: ignore[assignment]
        if batch is None:
            raise ValueError("`X` must be a dense array or a data frame.")
        form = jax.tree.structure(batch), layout, batch.design.dtype, column_names(item["X"])
        if self.form is None:
            warn_if_rounded(item["X"])
            self.form, self.layout, self.names = form, layout, form[-1]
        if form != self.form:
            raise ValueError("its keys, its columns or the dtype of `X` differ from the first's.")
        return batch


def _with_trials(response: Response, trials: np.ndarray) -> Response:
    """The response with per-row trials, checked on the host so that no shape is compiled."""
    is_whole = (trials % 1 == 0) | response.estimate_dispersion
    refuse_rows("trials", trials, ~((trials >= 0) & is_whole), "trials must be counts.")
    template = getattr(_catalogue, response.name)(response.link, 2)
    return with_response_args(template, [trials.astype(float)])


def _rows(batch: Batch, start: int, stop: int) -> Batch:
    assert isinstance(batch.design, Dense)
    return batch.select(lambda values: values[start:stop], Dense(batch.design.rows[start:stop]))


def _join(pieces: list[Batch], size: int) -> Batch:
    def concatenate(*values: Any) -> Any:
        return np.concatenate(values) if np.ndim(values[0]) and len(values) > 1 else values[0]

    shared = pieces[0].response if not any(per_row_args(pieces[0].response)) else None
    if shared is None:
        return pad_to(jax.tree.map(concatenate, *pieces), size)
    rows = jax.tree.map(concatenate, *(dataclasses.replace(p, response=None) for p in pieces))  # type: ignore[arg-type]
    return pad_to(dataclasses.replace(rows, response=shared), size)


@jax.jit(static_argnums=(0, 1))
def _run(function: Callable[..., Any], light: bool, chunk: Batch, operands: tuple[Any, ...]) -> Any:
    return InMemory(for_fitting(chunk)).total(function, *operands, light=light)
