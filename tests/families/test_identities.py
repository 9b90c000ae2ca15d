"""The identities of exponential families, on the built-in ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from registry import CASES

import jexpfam as jef

FIRST = [
    *("bernoulli", "binomial", "categorical", "poisson", "exponential", "gamma", "normal"),
    *("normal_known_scale", "multivariate_normal", "multivariate_normal_known_covariance"),
]
QUICK = ("categorical", "poisson", "normal")
GUESSED = ["logarithmic", "chi", "dirichlet", "continuous_bernoulli", "von_mises", "wishart"]
NUM_DRAWS = 20_000


@jax.jit
def derive(family, eta, other, x):
    def log_prob(eta):
        return jef.log_prob(family, eta, x)

    mu = jef.to_mean(family, eta)
    draws = jef.sample(jax.random.key(0), family, eta, NUM_DRAWS)
    return {
        "partition": jef.log_partition(family, jnp.stack([eta, other])),
        "mu": mu,
        "fisher": jef.fisher_information(family, eta),
        "third": jef.cumulant(family, eta, 3),
        "statistic": jef.sufficient_statistic(family, x),
        "gradient": jax.grad(log_prob)(eta),
        "hessian": jax.hessian(log_prob)(eta),
        "kl": jef.kl_divergence(family, eta, other),
        "dual": jef.convex_dual(family, mu),
        "mean_form": jef.log_prob_mean(family, mu, x),
        "entropy": jef.entropy(family, eta),
        "cross_entropy": jef.cross_entropy(family, eta, other),
        "scores": jef.score(family, eta, draws),
        "log_probs": jef.log_prob(family, jnp.stack([eta, other])[:, None], draws),
    }


def assert_mean(draws, expected):
    error = draws.std(axis=0) / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(axis=0) - expected) <= 5 * error + 1e-12)


@pytest.mark.parametrize("name", slow_if(lambda name: name not in QUICK, FIRST))
def test_identities(name):
    case = CASES[name]
    _, eta, other = np.asarray(case.eta)
    found = jax.tree.map(np.asarray, derive(case.family, eta, other, np.asarray(case.x[1])))
    mu, (own, others) = found["mu"], found["partition"]
    assert_allclose(found["gradient"], found["statistic"] - mu, atol=1e-12)
    assert_allclose(found["hessian"], -found["fisher"], atol=1e-11)
    assert_allclose(found["kl"], others - own - np.sum((other - eta) * mu), rtol=1e-11)
    assert_allclose(found["dual"], np.sum(eta * mu) - own, atol=1e-11)
    assert_allclose(found["mean_form"], case.expected("log_prob")[1], rtol=1e-9)

    scores, size = found["scores"].reshape(NUM_DRAWS, -1), eta.size
    fisher = found["fisher"].reshape(size, size)
    assert_mean(scores, 0)
    assert_mean(np.einsum("ni,nj->nij", scores, scores), fisher)
    assert_mean(np.einsum("ni,nj,nk->nijk", *[scores] * 3), found["third"].reshape([size] * 3))
    assert_mean(-found["log_probs"][0], found["entropy"])
    assert_mean(-found["log_probs"][1], found["cross_entropy"])
    assert_mean(found["log_probs"][0] - found["log_probs"][1], found["kl"])
    assert (np.linalg.matrix_rank(fisher) == size) == case.minimal


@jax.jit
def round_trip(family, eta):
    mu = jef.to_mean(family, eta)
    return mu, jef.to_mean(family, jef.from_mean(family, mu))


@pytest.mark.slow
@pytest.mark.parametrize("name", GUESSED)
def test_the_solver_inverts_the_mean_map_from_the_guess(name):
    assert_allclose(*round_trip(CASES[name].family, CASES[name].eta), rtol=1e-11, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["negative_binomial", "inverse_gaussian"])
def test_the_solver_needs_no_closed_form(name):
    plain = dataclasses.replace(CASES[name].family, closed_forms=jef.ClosedForms())
    assert_allclose(*round_trip(plain, CASES[name].eta), rtol=1e-11)


@pytest.mark.slow
def test_maximum_likelihood_is_the_textbook_estimate_and_may_be_on_the_boundary():
    family, x = jef.families.multivariate_normal(2), np.random.default_rng(0).normal(size=(8, 2))
    on_a_line, constant_column, equal = x[:, :1] * [1, -2] + 3, x * [1, 0] + 0.1, 0 * x + 0.3
    data = np.stack([x, on_a_line, constant_column, equal])

    @jax.jit
    def fit(data):
        estimate = jax.vmap(lambda x: jef.fit(family, x))(data)
        return estimate.status, jef.to_standard(family, estimate.natural_params)

    status, found = fit(data)
    assert status.tolist() == [jef.Status.CONVERGED] + [jef.Status.BOUNDARY] * 3
    for index, tolerance in enumerate([1e-13, 1e-6, 1e-13, 1e-13]):
        assert_allclose(found["loc"][index], data[index].mean(axis=0), atol=tolerance)
        assert_allclose(found["covariance"][index], np.cov(data[index].T, ddof=0), atol=tolerance)


def test_an_indefinite_covariance_is_infeasible():
    means = [[0, 0, 1, 2 * np.sqrt(2), 1], [2, 0, 1, 0, 1], [0, 0, 0, 0.5, 1]]
    assert np.isnan(jef.from_mean(jef.families.multivariate_normal(2), means)).all()
