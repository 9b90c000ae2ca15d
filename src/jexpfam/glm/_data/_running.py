"""The one place that decides how a GLM call runs: from Python on the host, or traced whole.

Concrete data in the host's memory are worked on by NumPy, in float64 whatever JAX's setting, and
results are rounded once. Anything else is traced: under a transformation, sharded, or on an
accelerator.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._host import host_precision
from jexpfam.glm._data._layouts import Design, widened
from jexpfam.glm._data._sources import HostRows, Source, TracedRows
from jexpfam.glm._responses._calculus import is_informative
from jexpfam.numerics._arrays import cast
from jexpfam.numerics.tracing._jax_version import is_eager
from jexpfam.numerics.tracing._sharding import is_on_cpu, with_auto_axes
from jexpfam.numerics.tracing._static import bind


def is_on_host(*trees: Any) -> bool:
    """Whether NumPy can read the arrays now, with no transfer but that of a few scalars."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array)]
    return is_eager(arrays) and all(not array.ndim or is_on_cpu(array) for array in arrays)


class Destination(NamedTuple):
    """The dtype and the device of the results that are computed on the host."""

    dtype: np.dtype
    device: Any = None

    @classmethod
    def like(cls, tree: Any) -> Self:
        """Those of the first array of floats."""
        first = next(leaf for leaf in jax.tree.leaves(tree) if leaf.dtype.kind == "f")
        device = first.device if isinstance(first, Array) and first.committed else None
        return cls(jax.dtypes.canonicalize_dtype(first.dtype), device)

    def put(self, tree: Any) -> Any:
        """NumPy's arrays as JAX's, with floats rounded."""

        def rounded(values: Any) -> Any:
            values = np.asarray(values)
            return values.astype(self.dtype, copy=False) if values.dtype.kind == "f" else values

        with np.errstate(over="ignore"):
            return jax.device_put(jax.tree.map(rounded, tree), self.device)


@jax.tree_util.register_pytree_node_class
class Precise:
    """Float64 arrays from the host, which become rounded JAX arrays only when flattened.

    So later work on the host keeps every digit, and `jit` still sees ordinary leaves. `twins` pairs
    each rounded field of a result with the float64 array that it came from.
    """

    def __init__(self, value: Any, destination: Destination | None = None, twins: Any = ()) -> None:
        self.value, self._destination, self._twins = value, destination, twins

    def unrounded(self, array: Any) -> Any:
        return next((exact for rounded, exact in self._twins if rounded is array), array)

    @functools.cached_property
    def _arrays(self) -> Any:
        if self._destination is None:
            return self.value
        is_double = self._destination.dtype == np.float64
        with jax.ensure_compile_time_eval(), jax.enable_x64(is_double):
            return self._destination.put(self.value)

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self._arrays,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        return cls(*children)


def to_host(tree: Any) -> Any:
    """The arrays in NumPy, with floats widened."""

    def convert(leaf: Any) -> Any:
        values = np.asarray(leaf)
        return values if values.dtype.kind in "biu" else widened(values)

    return jax.tree.map(convert, tree)


def compute(function: Callable[..., Any], *arrays: Any, like: Array) -> Any:
    """`function(*arrays)` in the dtype of `like`, for a function written for both backends."""
    if not is_on_host(arrays, like):
        return _jitted(function)(*arrays)
    with host_precision():
        result = function(*to_host(arrays))
    return Destination.like(like).put(result)


_jitted = functools.cache(jax.jit)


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
    """Runs functions of a `Source` in NumPy. Their results stay there until they are delivered."""

    def __init__(self, rows: HostRows, destination: Destination) -> None:
        self.rows, self.batch, self.destination = rows, rows.batch, destination

    def __call__(self, function: Callable[..., Any], *operands: Any) -> Any:
        with host_precision():
            return function(self.rows, *to_host(operands))

    @classmethod
    def of(cls, batch: Batch, destination: Destination, prepare: Prepare = for_fitting) -> Self:
        """For rows that may lie on any device."""
        with host_precision():
            return cls(HostRows(prepare(on_host(batch))), destination)

    def only(self, chosen: np.ndarray) -> "OnHost":
        """The same runner on the chosen rows."""
        return OnHost(HostRows(self.rows.whole().take(chosen)), self.destination)

    def by_row(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Deliver `function(batch, *operands)`, an array with the rows on its first axis."""
        with host_precision():
            operands = to_host(operands)
            pieces = [function(block, *operands) for block in self.rows.blocks()]
        return self.deliver(np.concatenate(pieces))

    def deliver(self, tree: Any) -> Any:
        return self.destination.put(tree)


class Traced:
    """Runs functions of a `Source` under `jit`. A new closure compiles again, so use `bind`."""

    destination = None

    def __init__(self, batch: Batch, prepare: Prepare) -> None:
        self.batch, self._prepare = batch, prepare

    def __call__(self, function: Callable[..., Any], *operands: Any) -> Any:
        return _run_jitted(function, self._prepare, self.batch, operands)

    def only(self, chosen: np.ndarray) -> "Traced":
        return Traced(self.batch.only(chosen), self._prepare)  # type: ignore[arg-type]

    def by_row(self, function: Callable[..., Any], *operands: Any) -> Any:
        return _by_row_jitted(function, self.batch, operands)

    def deliver(self, tree: Any) -> Any:
        return tree


Runner = OnHost | Traced


def runner_for(batch: Batch, *operands: Any, prepare: Prepare = for_fitting) -> Runner:
    """The way to run functions of these rows and operands."""
    if not is_on_host(batch, operands):
        # Move NumPy data once, and not in each stage. JAX arrays stay, as they may span processes.
        if is_eager(batch):
            batch = jax.tree.map(lambda v: v if isinstance(v, Array) else jax.device_put(v), batch)
        return Traced(batch, prepare)
    return OnHost.of(batch, Destination.like(batch.design), prepare)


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


@jax.jit(static_argnums=0)
def _by_row_jitted(function: Callable[..., Any], batch: Batch, operands: Any) -> Any:
    """Without `with_auto_axes`, so that the result keeps the sharding of the rows."""
    return function(in_working_dtype(batch), *_like(batch, operands))


@jax.jit(static_argnums=(0, 1))
def _run_jitted(function: Callable[..., Any], prepare: Prepare, *inputs: Any) -> Any:
    return with_auto_axes(functools.partial(run_traced, function, prepare))(*inputs)
