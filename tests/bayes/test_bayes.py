import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import bayes, families

KEY = jax.random.key(0)
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])
LOC, POINTS = np.array([1.0, -1.0]), np.array([[0.0, 0.5], [4.0, -3.0]])
SECOND = COVARIANCE + np.outer(LOC, LOC)


def with_count_of_three(family, mu):
    """A prior, less the check that it is proper, which would be compiled for every family."""
    return bayes.Prior(family, jnp.asarray(mu, float), jnp.asarray(3.0))


def student(loc, variance):
    return stats.t(6, loc, np.sqrt(variance * 4 / 6))


PREDICTIVES = {
    "bernoulli": ((), 0.25, [0, 1, 2], stats.bernoulli(0.25).logpmf),
    "binomial": ((10,), 4, [0, 3, 10, 11], stats.betabinom(10, 12, 18).logpmf),
    "categorical": ((3,), [0.2, 0.3, 0.5], [0, 2], lambda x: np.log([0.2, 0.5])),
    "multinomial": (
        (4, 2),
        [1, 3],
        [[0, 4], [3, 1]],
        lambda x: stats.dirichlet_multinomial.logpmf(x, [3, 9], 4),
    ),
    "poisson": ((), 2, [0, 5, 400, -1], stats.nbinom(6, 0.75).logpmf),
    "geometric": ((), 2, [0, 5, 400], stats.betanbinom(1, 4, 6).logpmf),
    "negative_binomial": ((5,), 2, [0, 5, 400], stats.betanbinom(5, 16, 6).logpmf),
    "exponential": ((), 2, [0, 5, 1e6, -1], stats.lomax(4, scale=6).logpdf),
    "gamma_known_shape": ((2.5,), 2, [0.1, 50], stats.betaprime(2.5, 8.5, scale=6).logpdf),
    "normal_known_scale": ((3,), 2, [0, 50], stats.norm(2, np.sqrt(12)).logpdf),
    "normal": ((), [1, 3], [0, 1e4], student(1, 2).logpdf),
    "log_normal": ((), [1, 3], [0.1, 9], lambda x: student(1, 2).logpdf(np.log(x)) - np.log(x)),
    "diagonal_normal": (
        (2,),
        [1, 3, -1, 2],
        POINTS,
        lambda x: student(LOC, np.array([2, 1])).logpdf(x).sum(1),
    ),
    "multivariate_normal_known_covariance": (
        (COVARIANCE,),
        LOC,
        POINTS,
        stats.multivariate_normal(LOC, COVARIANCE * 4 / 3).logpdf,
    ),
    "multivariate_normal": (
        (2,),
        [*LOC, SECOND[0, 0], SECOND[0, 1] * 2**0.5, SECOND[1, 1]],
        POINTS,
        stats.multivariate_t(LOC, COVARIANCE * 4 / 6, df=6).logpdf,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PREDICTIVES)
def test_exact_predictive(name):
    args, mu, x, oracle = PREDICTIVES[name]
    prior, x = with_count_of_three(getattr(families, name)(*args), mu), np.array(x)
    found = jax.jit(functools.partial(bayes.log_predictive, method="exact"))(prior, x)
    assert_allclose(found, oracle(x), rtol=1e-10)


def test_update_in_any_order_and_evidence():
    family, x = families.poisson(), np.array([3, 0, 7, 2])
    prior = bayes.prior(family, 2.0, 3)
    posterior = bayes.update(prior, x)
    others = [
        bayes.update(bayes.update(prior, x[2:]), x[:2]),
        bayes.update(prior, jef.summarize(family, x[:2]) + jef.summarize(family, x[2:])),
        bayes.update(posterior, []),
    ]
    for other in [posterior, *others]:
        assert_allclose([other.mean_params, other.count], [18 / 7, 7])
    expected = special.gammaln(18) - special.gammaln(6) + 6 * np.log(3) - 18 * np.log(7)
    assert_allclose(bayes.log_evidence(prior, x), expected - special.gammaln(x + 1).sum())
    assert_allclose(bayes.conjugate(posterior).natural_params, [18, -7])
    rates = np.exp(bayes.sample(KEY, posterior, 2000))
    assert stats.kstest(rates, stats.gamma(18, scale=1 / 7).cdf).pvalue > 1e-3


def test_an_unseen_category_keeps_some_probability():
    prior = bayes.prior(families.categorical(3), np.full(3, 1 / 3, np.float32), 3)
    eta = bayes.mode(bayes.update(prior, [0, 1], weights=[5, 2]))
    assert eta.dtype == np.float32
    assert_allclose(jax.nn.softmax(eta), [0.6, 0.3, 0.1], rtol=1e-5)


@pytest.mark.slow
def test_quadrature_for_a_users_family_with_a_bounded_domain():
    rayleigh = jef.Family(lambda x: x**2, jnp.log, lambda eta: -jnp.log(-2 * eta))
    count, x = np.array([0.05, 3, 1e5]), 1.7
    prior = bayes.Prior(rayleigh, np.full(3, 2.0), count)
    expected = stats.lomax(count + 1, scale=2 * count).logpdf(x**2) + np.log(2 * x)
    assert_allclose(jax.jit(bayes.log_predictive)(prior, x), expected, atol=1e-9)


@pytest.mark.slow
def test_quadrature_draws_stop_at_a_pole():
    """This log partition is finite and convex again beyond its pole at zero."""
    family = jef.Family(
        jnp.log, lambda x: -x - jnp.log(x), jax.scipy.special.gammaln, interior_point=1.0
    )
    prior = bayes.Prior(family, jnp.asarray(-1.0), jnp.asarray(0.5))
    draws = jax.jit(lambda prior: bayes.sample(KEY, prior, 1000))(prior)
    grid = np.linspace(1e-9, 30, 30001)
    cdf = np.cumsum(np.exp(0.5 * (-grid - special.gammaln(grid))))
    assert stats.kstest(draws, lambda eta: np.interp(eta, grid, cdf / cdf[-1])).pvalue > 1e-3


@pytest.mark.slow
def test_laplace_must_be_named_and_approaches_the_exact_evidence():
    family = families.categorical(3).replace(log_partition=jax.nn.logsumexp)
    mu, x = np.array([0.2, 0.3, 0.5]), np.repeat([0, 1, 2], [300, 100, 50])
    prior = bayes.Prior(family, mu, np.array(1000.0))
    with pytest.raises(ValueError, match='method="laplace"'):
        bayes.log_evidence(prior, x)

    @jax.jit
    def laplace(prior):
        draws = bayes.sample(KEY, prior, 4000, method="laplace")
        return bayes.log_evidence(prior, x, method="laplace"), draws[:, 0] - draws[:, 1]

    def log_beta(alpha):
        return special.gammaln(alpha).sum() - special.gammaln(alpha.sum())

    evidence, contrast = laplace(prior)
    assert_allclose(evidence, log_beta(1000 * mu + np.bincount(x)) - log_beta(1000 * mu), atol=1e-3)
    assert_allclose(
        [contrast.mean(), contrast.var()], [np.log(2 / 3), 1 / 200 + 1 / 300], rtol=0.08
    )


@pytest.mark.parametrize(
    ("mu", "count", "cause"),
    [(2.0, 0, "`count` must be positive"), (0.0, 3, "on the edge"), (-1.0, 3, "not the mean")],
)
def test_an_improper_prior_says_why(mu, count, cause):
    with pytest.raises(ValueError, match=cause) as error:
        bayes.prior(families.poisson(), mu, count)
    assert "improper" in str(error.value)


def test_refusals():
    prior = with_count_of_three(families.poisson(), 2.0)
    with pytest.raises(ValueError, match="row 1"):
        bayes.update(prior, np.array([3, -1, 7, 2]))
    with pytest.raises(ValueError, match="`method` must be"):
        bayes.log_predictive(prior, 1, method="mcmc")
    with pytest.raises(ValueError, match="share the family's `args`"):
        bayes.update(with_count_of_three(families.binomial([2, 3]), [1, 1]), [1, 1])
    impostor = dataclasses.replace(families.poisson(), log_partition=jnp.cosh)
    with pytest.raises(ValueError, match="no exact form"):
        bayes.conjugate(with_count_of_three(impostor, 1.0))


def test_a_pair_follows_the_log_partition_and_not_the_name():
    def standard(family, mu):
        return jef.to_standard(*bayes.conjugate(bayes.prior(family, mu, 3)))

    poisson, gamma = families.poisson(), {"concentration": 6, "rate": 3}
    assert standard(poisson.replace(name="visits"), 2.0) == pytest.approx(gamma)
    assert standard(dataclasses.replace(poisson, name="visits"), 2.0) == pytest.approx(gamma)
    assert standard(jef.transform(poisson, jnp.negative, jnp.negative), 2.0) == pytest.approx(gamma)
    assert standard(jef.product(poisson, families.binomial(4)), [2.0, 1.0]) == pytest.approx(
        {"concentration_0": 6, "rate_0": 3, "concentration1_1": 3, "concentration0_1": 9}
    )
