"""With x64 off, three textbook functions give float64's answers, and inputs are not rounded."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import plain_families as plain
import pytest
from jax.scipy.special import gammaln, i0e
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jexpfam as jef
from jexpfam import bayes, families, glm, supports

pytestmark = pytest.mark.default_mode

BETA = jef.Family(
    lambda x: jnp.stack([jnp.log(x), jnp.log(1 - x)]),
    lambda x: -jnp.log(x * (1 - x)),
    lambda eta: gammaln(eta).sum() - gammaln(eta.sum()),
)
FAR = np.float32([1e4, -0.5])
SECONDS = 1_700_000_000 + np.int64(60 * np.random.default_rng(0).normal(size=500))


def test_a_declared_normal_far_from_zero_under_every_transformation():
    def density(eta, x):
        return jef.log_prob(plain.NORMAL, eta, x)

    x = np.float32([9999.5, 10_002])
    for found in (density(FAR, x), jax.jit(density)(FAR, x), jax.vmap(density, (None, 0))(FAR, x)):
        assert found.dtype == np.float32
        assert_allclose(found, stats.norm(1e4).logpdf(x), rtol=1e-6)
    score = [2, 10_002**2 - 1e8 - 1]
    assert_allclose(jax.grad(density)(FAR, x[1]), score, rtol=1e-6)
    assert_allclose(jax.jacfwd(lambda eta: density(eta, x))(FAR)[1], score, rtol=1e-6)
    assert_allclose(jax.jit(jax.hessian(density))(FAR, x[1]), [[-1, -2e4], [-2e4, -4e8]], rtol=1e-6)


def test_single_precision_is_one_field_which_new_functions_drop():
    def has_doubles(family):
        return "f64" in jax.jit(jef.log_prob).lower(family, FAR, 1.0).as_text()

    quick, normal = plain.NORMAL.replace(single_precision=True), families.normal()
    assert has_doubles(plain.NORMAL) and not has_doubles(quick) and not has_doubles(normal)
    assert jef.product(quick, normal).single_precision
    assert not jef.product(plain.NORMAL, normal).single_precision
    assert not normal.replace(log_base_measure=None).single_precision


def test_the_kl_of_large_shapes_and_of_close_pairs():
    p, q = np.float32([2, 1e6]), np.float32([3, 4e6])
    (a, b), (c, d) = np.float64([p, q])
    expected = special.betaln(c, d) - special.betaln(a, b) + (a - c) * special.digamma(a)
    expected += (b - d) * special.digamma(b) + (c - a + d - b) * special.digamma(a + b)
    assert_allclose(jax.jit(jef.kl_divergence)(BETA, p, q), expected, rtol=1e-6)
    gaps = np.float32([0, 1e-9, 1e-6, 1e-4])
    assert_allclose(jef.kl_divergence(plain.BERNOULLI, np.float32(0), gaps), gaps**2 / 8, rtol=1e-6)


def test_a_function_may_close_over_tracers_and_use_what_jax_traces_late():
    def density(scale):
        def partition(eta):
            return jnp.log(i0e(scale * eta)) + scale * eta

        return jef.log_prob(jef.Family(lambda x: scale * jnp.cos(x), None, partition), 2.0, 0.0)

    scales = np.float32([1, 5])
    expected = 2 * (
        1 - special.i1e(2.0 * scales.astype(float)) / special.i0e(2.0 * scales.astype(float))
    )
    assert_allclose(jax.jit(jax.vmap(jax.grad(density)))(scales), expected, rtol=1e-5)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_numpy_table_serves_both_precisions(ours_first):
    table, order = np.array([0.1, 0.7]), np.array([1, 0])

    def partition(eta):
        return jnp.sum(table * jnp.exp(eta)[order])

    family, eta = jef.Family(lambda x: x, None, partition, event_shape=(2,)), jnp.zeros(2)
    calls = [jax.jit(lambda eta: jef.log_partition(family, eta)), jax.jit(partition)]
    assert_allclose([call(eta) for call in calls[:: 1 if ours_first else -1]], 0.8, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jexpfam.ConvergenceWarning")
def test_a_truncated_normal_far_from_zero_is_right_or_flagged():
    def fit(centre):
        x = centre + 5 * np.random.default_rng(0).normal(size=500)
        return jef.fit(jef.truncate(families.normal(), centre - 25, centre + 25), x)

    centred, years = fit(0.5), fit(2000.5)
    assert years.converged and years.num_params == 2
    assert_allclose(years.natural_params[1], centred.natural_params[1], rtol=1e-7)
    assert fit(1.7e9 + 0.5).status == jef.Status.BOUNDARY


@pytest.mark.slow
def test_many_successes_and_failures_are_still_one_parameter():
    both = jef.Family(lambda x: [x, 1000 - x], None, lambda eta: 1000 * jax.nn.logsumexp(eta))
    estimate = jef.fit(both, [400, 420])
    assert estimate.converged and estimate.num_params == 1


def test_a_dtype_fixed_as_float32_is_refused_with_the_remedy():
    def partition(eta):
        return jax.lax.fori_loop(0, 2, lambda _, total: total + jnp.exp(eta), np.float32(0))

    with pytest.raises(ValueError, match="single_precision=True"):
        jef.log_prob(jef.Family(lambda x: x, None, partition), 0.0, 1)
    assert (
        jef.log_prob(jef.Family(lambda x: x, None, partition, single_precision=True), 0.0, 1) == -2
    )


@pytest.mark.filterwarnings("error")
def test_numbers_enter_whole_and_an_estimate_keeps_its_digits():
    normal, oracle = families.normal(), stats.norm(SECONDS.mean(), SECONDS.std())
    estimate = pickle.loads(pickle.dumps(jef.fit(normal, SECONDS)))
    assert_allclose(estimate.aic, 4 - 2 * oracle.logpdf(SECONDS).sum(), rtol=1e-9)
    found = jef.log_prob(normal, estimate.natural_params, SECONDS)
    assert_allclose(found, oracle.logpdf(SECONDS), rtol=1e-6)
    assert_allclose(jef.quantile(normal, [0, -0.5], 1 - 1e-9), stats.norm.isf(1e-9), rtol=1e-6)
    traced = jax.jit(lambda: jef.log_prob(normal, estimate.natural_params, SECONDS))()
    assert_allclose(traced, oracle.logpdf(SECONDS), rtol=1e-5)
    laplace = families.laplace(1_700_000_000)
    assert_allclose(jef.log_prob(laplace, -1.0, 1_700_000_003), -3 - np.log(2), rtol=1e-6)


def test_constants_enter_whole_under_jit_too():
    x = 1e4 + np.array([1e-4, 2e-4])
    slopes = jax.jit(lambda eta: jef.score(plain.NORMAL, eta, x))(FAR)
    assert_allclose(slopes[:, 0], [1e-4, 2e-4], rtol=1e-6)


def test_a_summary_and_a_prior_keep_their_digits_through_jit():
    years = np.float32(np.random.default_rng(0).normal(2000, 1, (3, 50)))

    def add(summary, x):
        return summary + jef.summarize(plain.NORMAL, x), None

    empty = jef.Summary(plain.NORMAL, jnp.zeros(()), jnp.zeros(2), jnp.zeros(()))
    summary, _ = jax.lax.scan(add, empty, years)
    assert summary.mean_statistic.dtype == np.float32
    assert_allclose(
        -0.5 / jef.fit(plain.NORMAL, summary).natural_params[1], years.var(dtype=float), 1e-6
    )

    prior, counts = bayes.prior(families.bernoulli(), 0.5, 2), np.float32([1e7 - 3, 3])
    posterior = pickle.loads(pickle.dumps(jax.jit(bayes.update)(prior, np.float32([1, 0]), counts)))
    assert_allclose(bayes.conjugate(posterior).natural_params, [1e7 - 2, 4], rtol=1e-6)


def test_a_prior_may_name_the_axes_of_a_batch():
    priors = bayes.prior(families.poisson(), np.float32([2, 3]), 1)
    counts = jax.vmap(lambda prior: prior.count, (bayes.Prior(priors.family, 0, 0),))(priors)
    assert_array_equal(counts, [1, 1])


def test_the_evidence_of_large_counts():
    x = np.random.default_rng(0).poisson(5e4, 1000)
    shape = 5e4 + x.sum()
    expected = special.gammaln(shape) - special.gammaln(5e4) - shape * np.log(1001)
    found = bayes.log_evidence(bayes.prior(families.poisson(), 5e4, 1), x)
    assert_allclose(found, expected - special.gammaln(x + 1.0).sum(), rtol=1e-6)


def test_a_new_length_compiles_nothing():
    x, compiled = np.random.default_rng(0).gamma(3000, size=9000), []

    def listen(name, *_, **__):
        compiled.append("backend_compile" in name)

    jef.fit(plain.GAMMA, x[:20])
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        estimates = [jef.fit(plain.GAMMA, x[:length]) for length in (21, 4096, 9000)]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(compiled)
    shape, _, scale = stats.gamma.fit(x, floc=0)
    assert_allclose(estimates[-1].natural_params, plain.gamma_eta(shape, scale), rtol=1e-7)
    assert_allclose(
        estimates[-1].log_likelihood, stats.gamma.logpdf(x, shape, 0, scale).sum(), 1e-9
    )


def test_a_bound_or_a_point_and_its_float32_are_one_number():
    assert_allclose(
        jef.log_prob(families.pareto(0.7), -2.0, np.float32(0.7)), np.log(2 / 0.7), 1e-6
    )
    three = jef.Family.from_support(lambda x: x, None, supports.finite([0.1, 0.7, 0.9]))
    assert_allclose(jef.log_prob(three, 0.0, np.float32([0.7, 0.8])), [-np.log(3), -np.inf], 1e-6)
    assert_allclose(jef.cdf(three, 0.0, np.float32(0.7)), 2 / 3, rtol=1e-6)
    assert jef.log_prob(families.pareto(1.7e9), -2.0, 1.7e9 - 1) == -np.inf


def test_a_mean_that_rounding_moved_off_the_boundary_is_on_it():
    x = np.float32([0.1, 0.7, 3.3, 17.1])
    mu = jef.sufficient_statistic(families.normal(), x)
    found = jef.log_prob_mean(families.normal(), mu, np.stack([x, x + 1]))
    assert_array_equal(found, [[np.inf] * 4, [-np.inf] * 4])
    assert_allclose(jef.convex_dual(families.normal(), [2000, 2000**2 + 1]), -0.5, rtol=1e-6)


@pytest.mark.slow
def test_rounded_frequencies_are_a_mean():
    probs = np.float32(np.random.default_rng(0).dirichlet(np.ones(4), 20))
    assert_allclose(jax.nn.softmax(jef.from_mean(plain.CATEGORICAL, probs)), probs, atol=1e-6)


@pytest.mark.slow
def test_a_statistic_beyond_float32_is_right_or_flagged():
    weibull, x = families.weibull(10.0), np.float32([7500, 8000, 9000])
    found = jef.log_prob(weibull, jef.from_standard(weibull, scale=6000.0), x[0])
    assert_allclose(found, stats.weibull_min(10, scale=6000).logpdf(7500), rtol=1e-5)
    assert_allclose(jef.fit(weibull, x).natural_params, -1 / np.mean(np.float64(x) ** 10))
    assert jax.jit(jef.fit)(weibull, x).status == jef.Status.NON_FINITE


@pytest.mark.slow
def test_a_quartic_off_centre_is_the_centred_one():
    quartic = jef.Family.from_support(lambda x: x ** np.arange(1, 5), None, supports.real())
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(55, 6, 100), rng.normal(80, 6, 170)]
    estimate, centred = jef.fit(quartic, x), jef.fit(quartic, (x - 70) / 10)
    assert estimate.converged
    assert_allclose(estimate.log_likelihood, centred.log_likelihood - 270 * np.log(10), rtol=1e-8)


@pytest.mark.slow
def test_a_traced_regression_of_a_declared_family():
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(200, 1)))
    y, params = np.float32(rng.poisson(1e6 * np.exp(0.01 * X[:, 0]))), np.float32([13.8155, 0.01])
    found = jax.jit(lambda params: glm.log_loss(plain.POISSON, params, X, y))(params)
    rates = np.exp(params[0] + np.float64(X[:, 0]) * params[1])
    assert_allclose(found, -stats.poisson.logpmf(np.float64(y), rates).mean(), rtol=1e-4)
