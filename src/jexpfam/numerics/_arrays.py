"""Users' data as arrays, and the precision that they set."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._labels import columns_without_numbers
from jexpfam.numerics.tracing._jax_version import is_concrete

# Whatever `numpy.asarray` reads as numbers: arrays, scalars, lists, data frames and their columns.
Data: TypeAlias = Any
Shape = tuple[int, ...]

# True while float64 is at work on results that will be float32. It is part of `jit`'s cache key.
FOR_SINGLE = jax.make_user_context(default_value=False)


def as_numbers(name: str, value: Data) -> Any:
    """Return a JAX array, a NumPy array or a Python number, with no transfer to a device."""
    if isinstance(value, int) and abs(value) >= 2**31:
        return float(value)
    if isinstance(value, Array | int | float):
        return value
    if value is None:
        raise TypeError(f"`{name}` must hold numbers, but it is None.")
    if isinstance(value, str):
        raise ValueError(
            f"`{name}` must hold numbers, not the text {value!r}. For a column of a data frame, "
            "pass the column itself."
        )
    try:
        if isinstance(value, list | tuple) and value and not is_concrete(value):
            return jnp.asarray(value)
        if (
            hasattr(value, "schema")
            and not hasattr(value, "iloc")
            and columns_without_numbers(value)
        ):
            raise TypeError  # polars would turn dates into counts of days or of microseconds
        array = np.asarray(value)
        if array.dtype.kind == "O":
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        others = columns_without_numbers(value)
        cause = f"see its columns {others}" if others else error
        raise ValueError(
            f"`{name}` must be a rectangular array of numbers with no missing value ({cause}). "
            "Encode text, categories and dates as numbers first."
        ) from error
    if array.dtype.kind in "USMm":
        raise ValueError(
            f"`{name}` must hold numbers, but its dtype is {array.dtype}. "
            "Encode text, categories and dates as numbers first."
        )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, array)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        # Without x64, JAX would wrap these around at 2³¹.
        return array.astype(np.float64)
    return array


def as_numbers_or_indices(name: str, value: Data) -> Any:
    """`as_numbers`, but integers stay integers if they fit JAX's, so that they can index."""
    array = as_numbers(name, value)
    if isinstance(array, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        original = np.asarray(value)
        if original.dtype.kind in "iu" and original.size:
            narrow = jax.dtypes.canonicalize_dtype(original.dtype)
            if np.iinfo(narrow).min <= original.min() and original.max() <= np.iinfo(narrow).max:
                return original
    return array


def is_list_of_numbers(value: Any) -> bool:
    """Whether a list is meant as one array, and not as a pytree, going by its first entry."""
    if not isinstance(value, list) or not value:
        return False
    return np.isscalar(value[0]) or is_list_of_numbers(value[0])


def aligned_copy(values: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy that starts on a cache line, which JAX on a CPU takes over with no second copy."""
    memory = np.empty((size := values.size * np.dtype(dtype).itemsize) + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(values.shape)
    copy[...] = values
    return copy


def leading_shape(name: str, value: Any, trailing: Shape) -> Shape:
    """The batch axes of `value`, whose shape must end in `trailing`."""
    shape = np.shape(value)
    split = len(shape) - len(trailing)
    if split < 0 or shape[split:] != trailing:
        raise ValueError(
            f"`{name}` has shape {shape}, but for this family its last axes must be {trailing}."
        )
    return shape[:split]


def are_equal(first: Any, second: Any) -> bool:
    """Whether two pytrees have one structure and equal leaves. A traced leaf equals only itself."""
    (left, structure), (right, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    return bool(structure == other) and all(  # type: ignore[operator]
        a is b or (is_concrete(a, b) and np.array_equal(a, b, equal_nan=True))
        for a, b in zip(left, right, strict=True)
    )


def has_x64() -> bool:
    """Whether JAX keeps float64 here."""
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def float_dtype(*values: Any) -> np.dtype:
    """The dtype of a computation on `values`: that of their floats, and at least float32."""
    if FOR_SINGLE.value:
        return np.dtype(np.float64)
    if len(values) == 1 and isinstance(values[0], np.ndarray) and values[0].dtype.char in "fd":
        return jax.dtypes.canonicalize_dtype(values[0].dtype)  # the usual case, ten times as fast
    floats = [v for v in values if jnp.issubdtype(jnp.result_type(v), jnp.inexact)]
    dtype = jnp.result_type(*floats, float)
    return np.dtype(jnp.finfo(jnp.promote_types(dtype, jnp.float32)).dtype)


def cast(value: Any, dtype: Any) -> Array:
    """Cast to a real `dtype`, or to the complex one of that precision if `value` is complex."""
    if jnp.iscomplexobj(value):
        dtype = jnp.promote_types(dtype, jnp.complex64)
    return jnp.asarray(value, dtype)


def epsilon(value: Any) -> float:
    """The spacing of floats at 1, for the dtype of `value`."""
    dtype = value.dtype if hasattr(value, "ndim") else jnp.result_type(value)
    return _epsilon_of(jax.dtypes.canonicalize_dtype(dtype))


def result_type(value: Any) -> np.finfo:
    """The float type in which what is computed from `value` reaches the user."""
    return np.finfo(np.float32 if FOR_SINGLE.value else value.dtype)


def to_single(value: Array) -> Array:
    """The nearest float32, in the dtype of `value`. XLA may drop a cast there and back."""
    return jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)


def given_rounding(*values: Data) -> float:
    """The relative error with which the coarsest of some inputs was given; zero if it is whole."""
    dtypes = [getattr(value, "dtype", None) for value in jax.tree.leaves(values)]
    return max((_epsilon_of(d) for d in dtypes if d is not None and d == np.float32), default=0.0)


@functools.cache
def _epsilon_of(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps)


def nan_unless(ok: Array, tree: Any) -> Any:
    """Make values, and their gradients, NaN where `ok` is false. `where` would zero the latter."""
    if ok is True:
        return tree
    # Typed constants, since under x64 Python's would make a float64 mask in a float32 program.
    return jax.tree.map(lambda v: v * jnp.where(ok, *np.array([1, np.nan]).astype(v.dtype)), tree)


@jax.custom_jvp
def unfused(value: Array) -> Array:
    """The value, which XLA must compute before it is used. Its derivatives still fuse."""
    return jax.lax.optimization_barrier(value)


unfused.defjvp(lambda primals, tangents: (unfused(*primals), tangents[0]))


def describe_fields(result: Any) -> str:
    """A `repr` with the fields by shape, since their entries would fill a screen."""
    fields = (
        f"{name}={value.dtype}{list(value.shape)}" if hasattr(value, "shape") else f"{name}={value}"
        for name, value in vars(result).items()
    )
    return f"{type(result).__name__}({', '.join(fields)})"
