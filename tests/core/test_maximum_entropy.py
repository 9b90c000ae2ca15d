import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jexpfam as jef
from jexpfam import Status, supports

DIE = supports.integers(1, 6)


def identity(x):
    return x


def solver(statistic, support, **fields):
    """One program for all targets, left unoptimised since compiling it takes the longest."""
    return jax.jit(
        lambda target: jef.maximum_entropy(statistic, target, support, **fields),
    )


def test_die():
    die = jef.maximum_entropy(identity, 4.5, DIE)
    probs = np.exp(jef.log_prob(die.family, die.natural_params, np.arange(1, 7)))
    assert_allclose(probs, [0.0544, 0.0788, 0.1142, 0.1654, 0.2398, 0.3475], atol=5e-5)
    assert_allclose(die.log_likelihood, probs @ np.log(probs))
    assert_allclose(1 / die.covariance, probs @ (np.arange(1, 7) - 4.5) ** 2)


def test_bad_targets():
    with pytest.raises(ValueError, match="INFEASIBLE"):
        jef.maximum_entropy(identity, 7.0, DIE)
    with pytest.raises(ValueError, match="`target` must be finite"):
        jef.maximum_entropy(identity, np.nan, DIE)
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY"):
        jef.maximum_entropy(identity, 6.0, DIE)
    with pytest.raises(ValueError, match="`target` has shape"):
        jef.maximum_entropy(lambda x: jnp.stack([x, x**2]), 4.5, DIE)


@pytest.mark.slow
def test_a_mean_on_the_half_line_gives_the_exponential():
    solve = solver(identity, supports.positive(), interior_point=-1.0)
    for mean in (1e-4, 2.0, 1e5):
        assert_allclose(solve(mean).natural_params, -1 / mean, rtol=1e-10)
    assert solve(-1.0).status == Status.INFEASIBLE


@pytest.mark.slow
def test_four_moments_on_the_line():
    solve = solver(lambda x: jnp.stack([x, x**2, x**3, x**4]), supports.real())
    x = np.linspace(-20, 20, 4001)
    powers = x[:, None] ** np.arange(1, 5)
    for target in ([0, 1, 0, 2], [0, 1, 0, 2.9], [0, 1, 1, 5], [0, 1, 0.5, 3], [3, 10, 36, 137]):
        estimate = solve(np.array(target, float))
        assert estimate.converged, target
        density = np.exp(powers @ estimate.natural_params)
        assert_allclose(density @ powers / density.sum(), target, atol=1e-8, rtol=1e-9)
    normal = solve(np.array([0, 1, 0, 3.0]))
    assert_allclose(normal.natural_params, [0, -0.5, 0, 0], atol=1e-7)
    assert not solve(np.array([0, 1, 0, 4.0])).converged
    # Any distribution has a kurtosis of at least 1 plus the square of its skewness.
    for target in ([0, 1, 0, 0.5], [0, 1, 1, 1.5], [0, 1, 2, 3]):
        estimate = solve(np.array(target, float))
        assert estimate.status == Status.INFEASIBLE, target
        assert np.isnan(estimate.natural_params).all()
