import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jexpfam.numerics._linalg import generalized_inverse, inner, pseudo_inverse, whiten


def matrices(size):
    """One semidefinite matrix of each rank from 0 to `size`, with its axes in far-apart units."""
    factor = np.random.default_rng(size).normal(size=(size, size))
    unit = np.stack([factor[:, :rank] @ factor[:, :rank].T for rank in range(size + 1)])
    units = np.geomspace(1e-6, 1e6, size)
    return unit, np.outer(units, units)


@pytest.mark.parametrize("size", [1, 2, 4, 9])
def test_whitening_finds_the_rank_in_any_units(size):
    unit, units = matrices(size)
    basis, kept = map(np.asarray, jax.jit(jax.vmap(whiten))(unit * units))
    assert kept.sum(axis=1).tolist() == list(range(size + 1))
    assert_allclose(basis.mT @ (unit * units) @ basis, kept[:, None] * np.eye(size), atol=1e-9)


def test_inverses_of_singular_matrices():
    unit, units = matrices(4)
    inverse = np.asarray(jax.jit(jax.vmap(generalized_inverse))(unit * units)) * units
    assert_allclose(unit @ inverse @ unit, unit, atol=1e-10)
    invert = jax.jit(jax.vmap(pseudo_inverse))
    assert_allclose(invert(unit), np.linalg.pinv(unit, rtol=1e-10), atol=1e-9)
    assert_allclose(invert(unit * units)[-1] * units, np.linalg.inv(unit[-1]), rtol=1e-9)


@pytest.mark.parametrize("size", [2, 6])
def test_zero_times_infinity_is_zero(size):
    a, b = np.r_[-np.inf, np.full(size - 1, 2.0)], np.r_[0, np.ones(size - 1)]
    assert jax.jit(inner)(a, b) == 2 * (size - 1)
