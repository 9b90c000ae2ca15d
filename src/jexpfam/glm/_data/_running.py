"""The one place that decides how a GLM call runs: from Python on the host, or traced whole.

Concrete data in the host's memory are worked on by NumPy, in float64 whatever JAX's setting, and
the results stay NumPy's. Anything else is traced: under a transformation, sharded, or on an
accelerator.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Design, widened
from jexpfam.glm._data._sources import HostRows, Source, TracedRows
from jexpfam.glm._responses._calculus import is_informative
from jexpfam.numerics._arrays import cast
from jexpfam.numerics._backend import host_precision
from jexpfam.numerics.tracing._double import compiled, in_double
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._sharding import is_on_cpu, with_auto_axes
from jexpfam.numerics.tracing._static import bind


def is_on_host(*trees: Any) -> bool:
    """Whether NumPy can read the arrays now, with no transfer but that of a few scalars."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array)]
    return is_eager(arrays) and all(not array.ndim or is_on_cpu(array) for array in arrays)


def in_numpy_if_near(values: Any) -> Any:
    """The array as NumPy's if that costs no transfer, so that preparing it compiles nothing."""
    return np.asarray(values) if is_on_host(values) else values


def can_fetch(*trees: Any) -> bool:
    """Whether this process can copy the arrays to NumPy now, from any of its devices."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array)]
    return is_concrete(arrays) and all(array.is_fully_addressable for array in arrays)


def to_host(tree: Any) -> Any:
    """The arrays in NumPy, with floats widened."""

    def convert(leaf: Any) -> Any:
        values = np.asarray(leaf)
        return values if values.dtype.kind in "biu" else widened(values)

    return jax.tree.map(convert, tree)


def compute(function: Callable[..., Any], *arrays: Any) -> Any:
    """A small function written for both backends, run on the host if its arrays can be fetched."""
    if not can_fetch(arrays):
        return compiled(function)(*arrays)
    with host_precision():
        return function(*to_host(arrays))


def for_fitting(batch: Batch) -> Batch:
    """Ignore rows that leave nothing to chance, such as zero trials."""
    if not any(batch.likelihood._per_row):
        return batch
    backend = batch.backend
    informative, valid = backend.stop_gradient(batch).map_rows(is_informative)
    # An invalid `y` in such a row must still fail the fit. It is marked by NaN in `y`, and not by
    # keeping the row's weight, so that fits under `vmap` over `y` still share their weights.
    hides_fault = (~informative & ~valid & (batch.weights_or_ones() != 0)).any()
    return batch.only(informative).replace(y=backend.xp.where(hides_fault, np.nan, batch.y))


def with_numbers_as(convert: Callable[[Any], Any], batch: Batch, design: Design) -> Batch:
    """Convert everything but the design and the groups."""
    columns = batch.y, batch.weights, batch.frequencies, batch.offset
    likelihood = batch.likelihood._with_args([convert(arg) for arg in batch.likelihood._args])
    converted: Any = (None if values is None else convert(values) for values in columns)
    return Batch(likelihood, design, *converted, batch.groups)  # type: ignore[call-arg]


def in_working_dtype(batch: Batch) -> Batch:
    """Cast a traced batch to the dtype of its design."""
    return with_numbers_as(lambda values: cast(values, batch.design.dtype), batch, batch.design)


def on_host(batch: Batch) -> Batch:
    """The batch in NumPy, with all but the design in float64."""
    batch = with_numbers_as(lambda v: widened(np.asarray(v)), batch, batch.design._on_host())
    return batch if batch.groups is None else batch.replace(groups=np.asarray(batch.groups))


Prepare = Callable[[Batch], Batch]


class OnHost:
    """Runs functions of a `Source` in NumPy."""

    dtype = np.dtype(np.float64)
    # Whether a call with other shapes or options costs a compilation.
    compiles = False

    def __init__(self, rows: HostRows) -> None:
        self.rows, self.batch = rows, rows.batch

    def __call__(self, function: Callable[..., Any], *operands: Any) -> Any:
        with host_precision():
            return function(self.rows, *to_host(operands))

    @classmethod
    def of(cls, batch: Batch, prepare: Prepare = for_fitting) -> Self:
        """For rows that may lie on any device."""
        with host_precision():
            return cls(HostRows(prepare(on_host(batch))))

    def only(self, chosen: np.ndarray) -> "OnHost":
        """The same runner on the chosen rows."""
        return OnHost(HostRows(self.rows.whole().take(chosen)))

    def by_row(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(batch, *operands)`, an array with the rows on its first axis."""
        with host_precision():
            operands = to_host(operands)
            return np.concatenate([function(block, *operands) for block in self.rows.blocks()])


class Traced:
    """Runs functions of a `Source` under `jit`. A new closure compiles again, so use `bind`."""

    compiles = True

    def __init__(self, batch: Batch, prepare: Prepare) -> None:
        self.batch, self.dtype, self._prepare = batch, batch.design.dtype, prepare

    def __call__(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self._run(bind(_on_any_mesh, of=function, prepare=self._prepare), operands)

    def only(self, chosen: np.ndarray) -> "Traced":
        return Traced(self.batch.only(chosen), self._prepare)  # type: ignore[arg-type]

    def by_row(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self._run(bind(_by_row, of=function), operands)

    def _run(self, function: Callable[..., Any], operands: Any) -> Any:
        return compiled(function)(self.batch, operands)


class TracedInDouble(Traced):
    """For float64 coefficients, whose terms may cancel beyond the digits of float32."""

    def _run(self, function: Callable[..., Any], operands: Any) -> Any:
        return on_rows_in_double(function, self.batch, operands)


def on_rows_in_double(function: Callable[..., Any], batch: Batch, *operands: Any) -> Any:
    """`function(batch, *operands)` in float64, with results in the dtype of the design."""
    whole = batch.replace(design=batch.design._as_given)
    return in_double(function, whole, *operands, like=batch.design)


Runner = OnHost | Traced


def runner_for(batch: Batch, *operands: Any, prepare: Prepare = for_fitting) -> Runner:
    """The way to fit these rows."""
    if is_on_host(batch, operands):
        return OnHost.of(batch, prepare)
    # Move NumPy data once, and not in each stage. JAX arrays stay, as they may span processes.
    if is_eager(batch):
        batch = jax.tree.map(lambda v: v if isinstance(v, Array) else jax.device_put(v), batch)
    return Traced(batch, prepare)


def runner_for_fitted(batch: Batch, fitted: Any, prepare: Prepare = for_fitting) -> Runner:
    """The way to apply `fitted` parameters to these rows, with all the digits that they have."""
    if is_on_host(batch, fitted):
        return OnHost.of(batch, prepare)
    return (TracedInDouble if holds_doubles(fitted) else Traced)(batch, prepare)


def holds_doubles(tree: Any) -> bool:
    """Whether any leaf is NumPy's float64, which JAX may be set to round."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))
    return any(array.size and array.dtype == np.float64 for array in arrays)


def sum_rows(run: Runner, function: Callable[..., Any], *operands: Any) -> Any:
    """`Source.total` of a function of a `Batch`, on the rows of a runner."""
    return run(bind(_total, of=function), *operands)


def _total(source: Source, *operands: Any, of: Callable[..., Any]) -> Any:
    return source.total(of, *operands)


def run_traced(function: Callable[..., Any], prepare: Prepare, batch: Batch, operands: Any) -> Any:
    """Call `function` with traced rows, and with floats of the design's dtype."""
    return function(TracedRows(prepare(in_working_dtype(batch))), *_like(batch, operands))


def _like(batch: Batch, operands: Any) -> Any:
    def convert(leaf: Any) -> Any:
        is_float = np.issubdtype(jax.typeof(leaf).dtype, np.floating)
        return cast(leaf, batch.design.dtype) if is_float else leaf

    return jax.tree.map(convert, operands)


def _by_row(batch: Batch, operands: Any, of: Callable[..., Any]) -> Any:
    """Without `with_auto_axes`, so that the result keeps the sharding of the rows."""
    return of(in_working_dtype(batch), *_like(batch, operands))


def _on_any_mesh(*inputs: Any, of: Callable[..., Any], prepare: Prepare) -> Any:
    return with_auto_axes(functools.partial(run_traced, of, prepare))(*inputs)
