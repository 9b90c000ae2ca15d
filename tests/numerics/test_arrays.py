import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from jexpfam.numerics._arrays import as_numbers, float_dtype, nan_unless
from jexpfam.numerics.tracing._static import bind


@pytest.mark.parametrize(
    "value",
    [
        [1, 0, 1],
        (1.0, 0.0, 1.0),
        np.array([True, False, True]),
        np.array([1, 0, 1], np.uint8),
        np.array([1, 0, 1], ">f8"),
        np.array([1, 0, 1], object),
        pd.Series([1, 0, 1], index=[7, 3, 5]),
        pd.Series([1, 0, 1], dtype="Int64"),
        pl.Series([1, 0, 1]),
    ],
    ids=range(9),
)
def test_containers_become_arrays_that_jax_takes(value):
    assert_array_equal(jax.device_put(as_numbers("x", value)), [1, 0, 1])


@pytest.mark.parametrize(
    "value", [["a", "b"], [[1, 2], [3]], pd.Series(["a"]), np.array(["2020"], "datetime64[Y]")]
)
def test_what_is_not_numbers_is_refused_by_name(value):
    with pytest.raises(ValueError, match="`height` must"):
        as_numbers("height", value)


def test_masked_entries_become_nan():
    assert_array_equal(as_numbers("x", np.ma.array([1, 2], mask=[0, 1])), [1, np.nan])


def test_large_integers_do_not_wrap_without_x64():
    with jax.enable_x64(False):
        assert jnp.asarray(as_numbers("x", 2**40)) == 2.0**40
        assert jnp.asarray(as_numbers("x", np.array(2**40))) == 2.0**40


def test_only_float_arrays_set_the_precision():
    single = np.ones(1, np.float32)
    assert float_dtype(single, 1.0, np.ones(1, np.int32)) == np.float32
    assert float_dtype(np.ones(1, np.float16)) == np.float32
    assert float_dtype(np.ones(1, np.complex64)) == np.float32
    assert float_dtype(single, np.ones(1)) == float_dtype(1) == np.float64


def test_nan_reaches_gradients():
    gradient = jax.jit(jax.grad(lambda x: nan_unless(x > 0, 2 * x).sum()))(np.array([1.0, -1.0]))
    assert_array_equal(gradient, [2, np.nan])


def test_bindings_compare_by_value():
    assert len({bind(round, ndigits=1), bind(round, ndigits=1), bind(round, ndigits=2)}) == 2
    assert bind(round, ndigits=1)(0.26) == 0.3
