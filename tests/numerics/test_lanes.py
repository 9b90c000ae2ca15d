import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jexpfam.numerics.tracing._lanes import compute_in_blocks, compute_where


def outer_map(function):
    return jax.jit(jax.vmap(jax.vmap(function, (None, 0)), (0, None)))


@pytest.mark.parametrize("shape", [(3, 5), (70, 61)])
def test_only_flagged_lanes_are_replaced(shape):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=shape[0]), rng.uniform(size=(shape[1], 2))
    select = outer_map(lambda a, b: compute_where(a > b[0], lambda: a + b, -jnp.ones(2)))
    for shift in (-1, -0.9, 0, 1):  # none, a few, half and all
        moved = a[:, None, None] + shift
        assert_array_equal(select(a + shift, b), np.where(moved > b[:, :1], moved + b, -1))


def test_the_work_follows_the_number_of_flags():
    calls = itertools.count()

    def costly(x):
        return jax.pure_callback(lambda x: (next(calls), -x)[1], x, x, vmap_method="expand_dims")

    x = np.arange(50_000.0)
    result = jax.jit(jax.vmap(lambda x: compute_where(x % 100 == 0, lambda: costly(x), x)))(x)
    assert_array_equal(result, np.where(x % 100 == 0, -x, x))
    assert next(calls) == 1


def test_blocks_cover_a_batch_that_they_do_not_divide():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(103, 3)), rng.normal(size=(7, 3))
    products = outer_map(lambda a, b: compute_in_blocks(lambda: jnp.sum(a * b), 1000))
    assert_allclose(products(a, b), a @ b.T, atol=1e-14)
