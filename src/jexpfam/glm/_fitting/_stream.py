"""The exact fit from batches that do not fit in memory together."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jexpfam.core._family import Family
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._inputs import explain_invalid, read_batch
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._names import columns_of
from jexpfam.glm._data._running import OnHost, for_fitting, on_host
from jexpfam.glm._data._sources import HostRows
from jexpfam.glm._fitting._advice import report_fit
from jexpfam.glm._fitting._fit import assemble, read_specification
from jexpfam.glm._fitting._routes import fit_safely
from jexpfam.glm._inference._identification import with_probes
from jexpfam.glm._inference._new_rows import Schema
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._backend import host_precision
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS
from jexpfam.numerics.solvers._status import Status

_KEYS = ("X", "y", "weights", "frequencies", "offset", "trials")


def fit_stream(
    response: Likelihood | Family,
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
        response: As in `fit`, with `args` that all rows share.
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
    likelihood = as_likelihood(response)
    if any(likelihood._per_row):
        raise ValueError('A stream has no per-row `args`. Put `"trials"` in each batch instead.')
    # `tqdm.auto` warns on import in a notebook without widgets, so it is loaded only if needed.
    tqdm = importlib.import_module("tqdm.auto" if progress else "tqdm").tqdm
    with tqdm(unit=" rows", unit_scale=True, disable=not progress) as bar:
        stream = _Stream(likelihood, batches, intercept, bar)
        schema, run = stream.schema, OnHost(stream)
        if schema.coefficients.is_wide or cov_type == "cluster":
            raise ValueError(
                f"`fit_stream` takes at most {MAX_DENSE_COEFFICIENTS} coefficients, and no "
                '`cov_type="cluster"`. Use `glm.fit`, with a sparse `X` or a `glm.design`.'
            )
        spec = read_specification(likelihood, schema, l1, l2, init, cov_type, False, max_steps)
        described = run(fit_safely, spec)
        if described.fields["status"] == Status.INVALID_DATA:
            stream.explain_invalid()
        likelihood = likelihood._for_observations("y", stream.batch.y.shape)
        result = assemble(described, likelihood, spec, schema)
        report_fit(result, "glm.fit_stream", run)
        return with_probes(result, run)


class _Stream(HostRows):
    """Rows that are read anew for each pass. Nothing of an item is kept when the next is drawn."""

    def __init__(
        self,
        likelihood: Likelihood,
        batches: Callable[[], Iterable[Any]],
        intercept: bool,
        bar: Any,
    ) -> None:
        self._likelihood, self._batches = likelihood, batches
        self._intercept, self._bar = intercept, bar
        self._settings = jax.config.jax_enable_x64, jax.config.jax_default_device, np.geterr()  # type: ignore[attr-defined]
        self._num_rows: int | None = None
        self._num_passes = 0
        self._form: Any = None
        self.schema: Schema
        first = next(self._read(), None)
        if first is None:
            raise ValueError("`batches()` gave no rows.")
        with host_precision():
            self.batch = jax.tree.map(np.copy, for_fitting(on_host(first[1])).take(slice(1)))

    def blocks(self) -> Iterator[Batch]:
        self._num_passes += 1
        self._bar.set_description(f"pass {self._num_passes}", refresh=False)
        self._bar.reset(self._num_rows)
        count = 0
        for _, batch in self._read():
            yield from HostRows(for_fitting(on_host(batch))).blocks()
            count += len(batch.y)
            self._bar.update(len(batch.y))
        if count != (self._num_rows or count) or count == 0:
            raise ValueError(
                f"`batches()` gave {count} rows this time, but {self._num_rows or 'some'} before. "
                "It must return a fresh iterator over the same rows at each call."
            )
        self._num_rows = count

    def transformed(self, *_: Any) -> None:
        return None

    def explain_invalid(self) -> None:
        """Raise for the first batch that holds invalid data."""
        for index, batch in self._read():
            if batch.row_weights is None or np.any(batch.row_weights):
                with _in_batch(index):
                    explain_invalid(batch)

    def _items(self) -> Iterator[Any]:
        """The user's code runs with the user's settings, so that each pass gives the same rows."""
        x64, device, errors = self._settings
        items, end = None, object()
        while True:
            with jax.enable_x64(x64), jax.default_device(device), np.errstate(**errors):
                items = iter(self._batches()) if items is None else items
                item = next(items, end)
            if item is end:
                return
            yield item

    def _read(self) -> Iterator[tuple[int, Batch]]:
        for index, item in enumerate(self._items()):
            with _in_batch(index):
                batch = self._read_one(item)
            if batch is not None:
                yield index, batch

    def _read_one(self, item: Any) -> Batch | None:
        if isinstance(item, tuple | list) and len(item) == 2:
            item = {"X": item[0], "y": item[1]}
        if not isinstance(item, Mapping) or not {"X", "y"} <= set(item) <= set(_KEYS):
            raise ValueError(f"an item must be `(X, y)`, or a mapping with keys among {_KEYS}.")
        if np.shape(item["y"])[:1] == (0,):
            return None
        likelihood, columns = self._likelihood, [item.get(key) for key in _KEYS[2:]]
        if columns[3] is not None:
            likelihood = likelihood._with_trials(np.broadcast_to(columns[3], np.shape(item["y"])))
        batch, coefficients = read_batch(
            likelihood, item["X"], item["y"], self._intercept, *columns[:3], trials=columns[3]
        )
        if not isinstance(batch.design, Dense):
            raise ValueError("`X` must be a dense array or a data frame.")
        # `read_batch` takes the trials of a one-row batch for a shared value.
        if columns[3] is not None:
            batch = batch.replace(likelihood=likelihood)
        schema = Schema(coefficients, batch.offset is not None, columns_of(item["X"]))
        form = schema, [column is None for column in columns], batch.design._dense().dtype
        if self._form is None:
            self._form, self.schema = form, schema
        if form != self._form:
            raise ValueError("its keys, its columns or the dtype of `X` differ from the first's.")
        return batch


@contextlib.contextmanager
def _in_batch(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In batch {index}: {error}") from None
