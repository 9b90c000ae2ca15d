"""Memory follows the job, and the solver does not depend on the number of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from scipy import special

import jexpfam as jef
from jexpfam import Status, families

pytestmark = pytest.mark.default_mode

BINS = jef.Family(lambda x: x == jnp.arange(20_000), None, jax.nn.logsumexp)
JOBS = {
    "tokens": (jef.fit, families.categorical(100_000), (100_000,)),
    "vectors": (jef.fit, families.multivariate_normal(200), (20_000, 200)),
    "bare": (jef.summarize, BINS, (100_000,)),
}


@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_if(lambda name: name == "vectors", JOBS))
def test_rows_by_statistics_are_never_held(name, weighted):
    function, family, shape = JOBS[name]
    x, weights = (jax.ShapeDtypeStruct(s, np.float32) for s in (shape, shape[:1]))
    use = (
        jax.jit(function)
        .lower(family, x, weights if weighted else None)
        .compile()
        .memory_analysis()
    )
    assert use.temp_size_in_bytes + use.output_size_in_bytes < 1e8


@pytest.mark.slow
def test_tokens_are_counted():
    rng, family = np.random.default_rng(0), families.categorical(5000)
    tokens, weights = rng.integers(5000, size=200_001), np.float32(rng.uniform(size=200_001))
    estimate, probs = (
        jef.fit(family, tokens, weights),
        np.bincount(tokens, weights) / np.float64(weights).sum(),
    )
    assert estimate.converged
    assert_allclose(estimate.mean_params, probs, rtol=2e-6)
    assert_allclose(estimate.std_errors, (probs * weights.sum()) ** -0.5, rtol=1e-4)
    tokens[tokens == 7] = 8
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY"):
        assert jef.fit(family, tokens, weights).natural_params[7] == -np.inf


@pytest.mark.slow
def test_a_large_covariance_is_formed_when_it_is_read():
    rng, family = np.random.default_rng(0), families.multivariate_normal(24)
    x = np.float32(rng.normal(size=(2, 500, 24)))
    estimates = jax.vmap(lambda x: jef.fit(family, x))(x)
    assert (
        estimates.converged.all() and max(leaf.size for leaf in jax.tree.leaves(estimates)) < 1000
    )
    identity = 500 * estimates.covariance @ jef.fisher_information(family, estimates.natural_params)
    assert_allclose(identity, [np.eye(324)] * 2, atol=1e-4)
    assert_allclose(estimates.std_errors**2, np.diagonal(estimates.covariance, 0, 1, 2), rtol=1e-5)
    x[0, :, 3] = x[0, :, 1] - x[0, :, 2]
    assert jax.vmap(lambda x: jef.fit(family, x))(x).status.tolist() == [Status.BOUNDARY, 0]


@pytest.mark.slow
def test_a_covariance_that_cannot_be_held_is_refused():
    x = np.float32(np.random.default_rng(0).normal(size=(10, 20_000)))
    estimate = jef.fit(families.diagonal_normal(20_000), x)
    assert_allclose(estimate.std_errors[1::2], 0.05**0.5 / x.var(axis=0), rtol=1e-4)
    with pytest.raises(ValueError, match="Use `std_errors`"):
        _ = estimate.covariance


@pytest.mark.slow
def test_a_large_dirichlet_is_fitted_without_its_fisher_matrix():
    rng = np.random.default_rng(0)
    x = rng.dirichlet(rng.uniform(0.5, 5, 10_000), 50)
    estimate = jef.fit(families.dirichlet(10_000), np.float32(x))
    eta = np.float64(estimate.natural_params)
    assert estimate.converged
    assert_allclose(special.digamma(eta) - special.digamma(eta.sum()), np.log(x).mean(0), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("per_row", [False, True])
def test_another_number_of_rows_does_not_trace_the_solver_again(per_row):
    calls, counts = [], []
    family = jef.Family(
        lambda x, t: x,
        None,
        lambda eta, t: t * jnp.exp(eta),
        args=(1.0,),
        interior_point=lambda t: calls.append(None) or 0.0,
    )
    for size in (5, 6, 70):
        exposure = np.full(size, 2, np.float32) if per_row else np.float32(2)
        estimate = jef.fit(family.replace(args=(exposure,)), np.arange(size))
        assert_allclose(np.exp(estimate.natural_params), (size - 1) / 4, rtol=1e-5)
        counts.append(len(calls))
    assert counts[0] == counts[-1] > 0
