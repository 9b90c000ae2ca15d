"""The whole fit on the direct path, for one response or for many in chunks."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._running import for_fitting
from jexpfam.glm._data._sources import Source
from jexpfam.glm._data._stack import Stack, has_own_weights, member, select
from jexpfam.glm._inference._direct_statistics import describe_direct
from jexpfam.glm._inference._statistics import Described
from jexpfam.glm._solving._direct import PATIENT, Patience, Problem
from jexpfam.glm._solving._frame import Frame
from jexpfam.glm._solving._objective import Specification
from jexpfam.numerics._sizes import (
    HOST_RESPONSE_ENTRIES,
    MIN_COMPILED_ENTRIES,
    MIN_LONG_ROWS,
    RESPONSES_PER_STRAGGLER,
)


def fit_directly(source: Source, spec: Specification) -> Described | None:
    """One fit; `None` unless it is certified."""
    batch = source.whole()
    frame = Frame.of(batch, spec, for_many=False)
    # Dense columns are aliased from left to right, which is wrong if a formula orders them anew.
    if spec.coefficients.order is not None and frame.zero.basis.aliased[1:].any():
        return None
    problem = Problem(batch.replace(design=frame.design), frame)
    found, null = problem.solve(spec, Patience())
    if not found.is_certified:
        return None
    described, is_certified = describe_direct(problem, spec, found, null)
    return described if is_certified else None


def fit_many_directly(many: Batch, spec: Specification) -> tuple[Described, np.ndarray]:
    """The fits of all responses, and which of them are certified. The others are void."""
    chunks = Chunks(many, spec)
    tables: list[np.ndarray] = []

    def fill(chosen: np.ndarray, patience: Patience) -> tuple[Described, np.ndarray]:
        for rows, problem in chunks.of(chosen):
            found = describe_direct(problem, spec, *problem.solve(spec, patience))
            results, structure = jax.tree.flatten(found)
            tables[:] = tables or [np.empty((len(many.y), *v.shape[1:]), v.dtype) for v in results]
            for table, values in zip(tables, results, strict=True):
                table[rows] = values
        return jax.tree.unflatten(structure, tables)

    # Fitting the slowest of each chunk again together costs less than making all wait for them.
    stragglers = chunks.size // RESPONSES_PER_STRAGGLER
    fits, is_certified = fill(np.arange(len(many.y)), Patience(stragglers))
    if is_certified.all():
        return fits, is_certified
    return fill(np.flatnonzero(~is_certified), PATIENT)


class Chunks:
    """Responses in chunks of one size. With very many rows in all, whole passes are compiled."""

    def __init__(self, many: Batch, spec: Specification) -> None:
        shared, (count, num_rows) = member(many, 0), many.y.shape[:2]
        if has_own_weights(many):
            is_used = (np.asarray(many.row_weights) > 0).any(axis=0)
            shared = shared.replace(weights=1.0 * is_used, frequencies=None)
        self._many, self._frame = many, Frame.of(shared, spec, for_many=True)
        entries = num_rows * many.likelihood._row_entries + len(self._frame.free) ** 2
        self.size = math.ceil(count / math.ceil(count * entries / HOST_RESPONSE_ENTRIES))
        self._compiles = count * num_rows >= MIN_COMPILED_ENTRIES
        # Short chunks are filled up with repeats, as far as it takes to reuse what was compiled.
        self._least = self.size if self._compiles else min(self.size, MIN_LONG_ROWS // num_rows + 1)
        if self._compiles:
            design, products = jax.device_put((self._frame.design, self._frame.products))
            self._frame = self._frame._replace(design=design, products=products)

    def of(self, chosen: np.ndarray) -> Iterator[tuple[Any, Problem]]:
        """The `chosen` responses, and the indices of those in each chunk."""
        for start in range(0, len(chosen), self.size):
            rows: Any = chosen[start : start + self.size]
            rows = np.resize(rows, max(len(rows), self._least))
            if (np.diff(rows) == 1).all():  # which needs no copy
                rows = slice(rows[0], rows[-1] + 1)
            stack = for_fitting(Stack.of(select(self._many, rows), self._frame.design))
            yield rows, Problem(stack, self._frame, self._compiles)
