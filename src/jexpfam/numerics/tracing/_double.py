"""Computing in float64 inside a float32 program, and rounding once at the end."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import FOR_SINGLE, float_dtype, has_x64, to_single
from jexpfam.numerics.tracing._jax_version import call_within, convert_arrays_afresh, is_eager
from jexpfam.numerics.tracing._sharding import is_on_cpu
from jexpfam.numerics.tracing._static import pytree

_WIDER = {"float32": "float64", "complex64": "complex128"}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


class KeepsDigits:
    """A result that holds, beside its float32 `_figures`, what rounding took from them.

    `in_double` adds that back on the way in, and takes it off again on the way out. The two parts
    make 48 bits, and pass through `jit` and `scan` like any other leaves.
    """

    _figures: ClassVar[tuple[str, ...]]
    _remainders: Any  # by the name of the figure; `...` if it is not given

    def __post_init__(self) -> None:
        if self._remainders is ...:  # one made by hand must have the structure of a computed one
            figures = {name: getattr(self, name) for name in self._figures}
            numbers = [leaf for leaf in jax.tree.leaves(figures) if _holds_floats(leaf)]
            vars(self)["_remainders"] = (
                None if is_float64(numbers) else jax.tree.map(_blank, figures)
            )


def _holds_floats(leaf: Any) -> bool:
    return isinstance(leaf, float) or hasattr(leaf, "dtype")


def _blank(leaf: Any) -> Any:
    """No remainder. A leaf that stands for an array, as in `in_axes`, stands for that too."""
    return np.zeros(np.shape(leaf), np.float32) if _holds_floats(leaf) else leaf


@pytree
class _Constant(KeepsDigits):
    """A float64 input on its way through a `jit` that would round it."""

    _figures = ("value",)
    value: Any
    _remainders: Any = None


def in_double(function: Callable[..., Any], *args: Any, like: Any) -> Any:
    """`function(*args)`, compiled, in float64, with results in the precision of `like`.

    Derivatives of every order are in float64 too. On a TPU it all runs in that of `like`.
    `function` must be defined once, at module level or by `bind`, or each call compiles anew.
    Under a transformation it may be a `functools.partial`, which no cache then keeps.
    """
    is_passing = isinstance(function, functools.partial) and not is_eager(args)
    if is_float64(like) or (is_passing and jax.default_backend() == "tpu"):
        return (function if is_passing else compiled(function))(*args)
    has_wide_integers = has_x64()
    if _can_widen_now(args):
        with in_wide_mode():
            return _round_once_compiled(function, has_wide_integers, *args)
    if not has_wide_integers:
        args = jax.tree.map(_as_constant, args)
    if is_passing:
        return staged_in_double(function, *jax.tree.map(jnp.asarray, args))
    return _staged_compiled(function, *args)


def estimated(function: Callable[..., Any], *args: Any, like: Any) -> Any:
    """`in_double`, but outside `jit` nothing is rounded: the results are NumPy's, in float64.

    There `function` is not compiled either, so it may look at its data.
    """
    if not _can_widen_now(args):
        return in_double(function, *args, like=like)
    with contextlib.nullcontext() if is_float64(like) else in_wide_mode():
        return jax.device_get(function(*_widened(args)))


def rounded_once(function: Callable[..., Any], *args: Any, like: Any) -> Any:
    """`estimated`, but the result is rounded outside `jit` too, as `in_double` does."""
    result = estimated(function, *args, like=like)
    if not _can_widen_now(args):
        return result
    return jax.device_put(result if is_float64(like) else _narrowed(result, has_x64()))


compiled = functools.lru_cache(maxsize=4096)(jax.jit)


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """`compiled(function)(*args)`. Outside `jit` the results are NumPy's, which are quick."""
    result = compiled(function)(*args)
    return jax.tree.map(np.asarray, result) if is_eager(result) else result


def would_round(*trees: Any) -> bool:
    """Whether float32 would change any of the numbers that NumPy can read among the leaves."""

    def changes(values: np.ndarray) -> bool:
        if values.dtype.kind in "iu":
            return bool(values.size) and max(int(values.max()), -int(values.min())) > 2**24
        narrow = _NARROWER.get(values.dtype.name)
        return bool(narrow) and not np.array_equal(values.astype(narrow), values, equal_nan=True)

    def may_change(leaf: Any) -> bool:
        return not isinstance(leaf, Array) or (leaf.dtype == np.int32 and is_in_memory(leaf))

    with np.errstate(over="ignore"):
        return any(changes(np.asarray(v)) for v in jax.tree.leaves(trees) if may_change(v))


@contextlib.contextmanager
def in_wide_mode() -> Iterator[None]:
    """A context in which all is float64, on behalf of a float32 program."""
    convert_arrays_afresh(_is_wide)
    with jax.enable_x64(True), FOR_SINGLE(True):
        yield


def _is_wide() -> bool:
    return FOR_SINGLE.value


def is_float64(like: Any) -> bool:
    """Whether results in the precision of `like` are not rounded at all."""
    return has_x64() and float_dtype(*jax.tree.leaves(like)) == np.float64


def _can_widen_now(args: Any) -> bool:
    return is_eager(args) and jax.default_backend() != "tpu"


def _as_constant(leaf: Any) -> Any:
    if would_round(leaf) and np.asarray(leaf).dtype.name in _NARROWER:
        return _narrowed(_Constant(np.asarray(leaf)), False)
    return leaf


def _round_once(function: Callable[..., Any], has_wide_integers: bool, *args: Any) -> Any:
    return _narrowed(function(*_widened(args)), has_wide_integers)


_round_once_compiled = jax.jit(_round_once, static_argnums=(0, 1))


def staged_in_double(function: Callable[..., Any], *args: Any) -> Any:
    """`in_double` for float32 within a traced program. Nothing is cached, so any closure serves."""
    rounded = functools.partial(_round_once, function, has_x64())
    return call_within(in_wide_mode, functools.partial(jax.enable_x64, has_x64()), rounded, *args)


_staged_compiled = jax.jit(staged_in_double, static_argnums=0)


def _widened(tree: Any) -> Any:
    """Floats in float64, unless on a TPU, with their remainders added."""

    def widen(node: Any) -> Any:
        if not isinstance(node, KeepsDigits):
            wider = FOR_SINGLE.value and _WIDER.get(str(getattr(node, "dtype", "")))
            return _cast(node, wider) if wider else node
        node = jax.tree.map(widen, node)
        figures = {
            name: jax.tree.map(_restored, getattr(node, name), remainder)
            for name, remainder in (node._remainders or {}).items()
        }
        node = dataclasses.replace(node, **figures, _remainders=None)
        return node.value if isinstance(node, _Constant) else node

    return jax.tree.map(widen, tree, is_leaf=lambda node: isinstance(node, KeepsDigits))


def _restored(value: Any, remainder: Any) -> Any:
    """A figure that a user has replaced since is changed by no more than its rounding."""
    if np.shape(value) != np.shape(remainder):
        return value
    remainder = remainder if isinstance(remainder, np.ndarray) else jax.lax.stop_gradient(remainder)
    return value + remainder * (abs(remainder) <= 2.0**-23 * abs(value))


def _narrowed(tree: Any, has_wide_integers: bool) -> Any:
    def narrow(node: Any) -> Any:
        if isinstance(node, KeepsDigits):
            lost = {name: jax.tree.map(_remainder, getattr(node, name)) for name in node._figures}
            return jax.tree.map(narrow, dataclasses.replace(node, _remainders=lost))  # type: ignore[type-var]
        name = str(getattr(node, "dtype", ""))
        if name == "int64" and not has_wide_integers:
            limits = np.iinfo(np.int32)  # a count that overflows is marked by the least integer
            node = node.__array_namespace__().where(node > limits.max, limits.min, node)
            return _cast(node.clip(limits.min), "int32")
        return _cast(node, _NARROWER[name]) if name in _NARROWER else node

    with np.errstate(all="ignore"):
        return jax.tree.map(narrow, tree, is_leaf=lambda node: isinstance(node, KeepsDigits))


def _remainder(value: Any) -> Any:
    if isinstance(value, Array):
        value = jax.lax.stop_gradient(value)
        rounded = value if jnp.iscomplexobj(value) else to_single(value)
        return jnp.where(jnp.isfinite(rounded), value - rounded, 0)
    rounded = value.astype(_NARROWER.get(value.dtype.name, value.dtype))
    return np.where(np.isfinite(rounded), value - rounded, 0)


def _cast(value: Any, dtype: str) -> Any:
    """What is on one CPU already goes through NumPy, since JAX would compile for each shape."""
    return (np.asarray(value) if is_in_memory(value) else value).astype(dtype)


def is_in_memory(*trees: Any) -> bool:
    """Whether NumPy can read every leaf now, with no transfer."""
    return all(
        not isinstance(leaf, Array) or (is_eager(leaf) and is_on_cpu(leaf))
        for leaf in jax.tree.leaves(trees)
    )
