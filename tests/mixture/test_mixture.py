import jax
import numpy as np
import pandas as pd
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from plain_families import POISSON, gamma_eta, normal_eta
from scipy import special, stats
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

import jexpfam as jef
from jexpfam import Status, families, mixture

KEY = jax.random.key(0)
NORMALS = mixture.Mixture(families.normal(), [0.3, 0.7], normal_eta(np.array([-2.0, 1.0]), 0.5))


def assert_climbs(result):
    history, steps = np.asarray(result.history), int(result.num_steps)
    assert np.all(np.diff(history[: steps + 1]) >= 0) and np.isnan(history[steps + 1 :]).all()


def test_the_distribution():
    x = np.array([[-2.0, 0.0], [1.0, 40.0]])
    joint = stats.norm.logpdf(x[..., None], [-2, 1], 0.5) + np.log([0.3, 0.7])
    assert_allclose(mixture.log_prob(NORMALS, x), special.logsumexp(joint, axis=-1))
    assert_allclose(mixture.responsibilities(NORMALS, x), special.softmax(joint, axis=-1))
    draws = mixture.sample(KEY, NORMALS, 5000)
    test = stats.kstest(draws, lambda x: stats.norm.cdf(x[:, None], [-2, 1], 0.5) @ [0.3, 0.7])
    assert test.pvalue > 0.01


def test_a_labelled_normal_with_its_label_summed_out_is_a_mixture():
    family, x = families.bernoulli_normal(0.5), np.linspace(-3, 3, 7)
    eta = jef.from_standard(family, probs=0.7, loc=[-2.0, 1.0])
    labelled = np.stack(np.broadcast_arrays([[0], [1]], x), axis=-1)
    marginal = special.logsumexp(jef.log_prob(family, eta, labelled), axis=0)
    assert_allclose(marginal, mixture.log_prob(NORMALS, x))


@pytest.mark.slow
def test_iris_reaches_the_likelihood_of_scikit_learn():
    x = load_iris().data
    result = mixture.fit(KEY, families.multivariate_normal(4), pd.DataFrame(x), 3)
    theirs = GaussianMixture(3, tol=1e-10, reg_covar=0, max_iter=1000, random_state=0).fit(x)
    assert result.converged and not result.collapsed.any()
    assert_allclose(result.log_likelihood, len(x) * theirs.score(x), rtol=1e-7)
    assert_allclose([result.bic, result.aic], [theirs.bic(x), theirs.aic(x)], rtol=1e-7)
    assert_climbs(result)


@pytest.mark.slow
def test_gamma_components_are_recovered_from_many_blocks_of_rows():
    rng = np.random.default_rng(0)
    x = np.sort(np.r_[rng.gamma(2, 1, 6000), rng.gamma(30, 0.5, 3001)])
    result = mixture.fit(KEY, families.gamma(), x, 2, num_restarts=3)
    order = np.argsort(result.weights)
    weights, eta = np.asarray(result.weights)[order], np.asarray(result.natural_params)[order]
    assert_allclose(weights, [1 / 3, 2 / 3], atol=0.01)
    assert_allclose(eta, gamma_eta(np.array([31, 3]), np.array([0.5, 1])), rtol=0.1)
    densities = stats.gamma.pdf(x[:, None], eta[:, 0], scale=-1 / eta[:, 1])
    assert_allclose(result.log_likelihood, np.log(densities @ weights).sum(), rtol=1e-12)
    assert_climbs(result)


@pytest.mark.default_mode
@pytest.mark.slow
def test_von_mises_components_across_the_wrap_in_float32():
    rng = np.random.default_rng(0)
    x = np.r_[rng.vonmises(np.pi, 8, 700), rng.vonmises(0.5, 4, 300)].astype(np.float32)
    result = mixture.fit(KEY, families.von_mises(), x, 2)
    assert result.natural_params.dtype == result.bic.dtype == np.float64
    eta = np.asarray(result.natural_params)[np.argsort(result.weights)]
    assert_allclose(eta, [[4 * np.cos(0.5), 4 * np.sin(0.5)], [-8, 0]], atol=0.9)
    assert_climbs(result)


@pytest.mark.slow
def test_weights_statuses_and_derivatives_for_a_plain_family():
    counts, frequencies = np.arange(10.0), np.array([300, 200, 90, 60, 70, 80, 80, 60, 50, 40.0])

    def larger_rate(x, weights):
        result = mixture.fit(KEY, POISSON, x, 2, weights, tolerance=0, max_steps=400)
        return jax.numpy.exp(result.natural_params.max()), result

    x, weights = np.tile(counts, (5, 1)), np.tile(frequencies, (5, 1))
    weights[1:3, 4] += [1, -1]
    x[3, 0], weights[4, 0] = np.nan, -1
    solve = jax.jit(jax.vmap(jax.value_and_grad(larger_rate, 1, has_aux=True)))
    (rates, results), gradients = solve(x, weights)
    assert results.status.tolist() == 3 * [Status.CONVERGED] + 2 * [Status.INVALID_DATA]
    assert np.isnan(rates[3:]).all()
    # At the optimum each rate is the mean of the counts that its component is responsible for.
    joint = (
        stats.poisson.pmf(counts[:, None], np.exp(results.natural_params[0])) * results.weights[0]
    )
    members = frequencies[:, None] * joint / joint.sum(axis=1, keepdims=True)
    assert_allclose(np.exp(results.natural_params[0]), counts @ members / members.sum(0), rtol=1e-6)
    assert_allclose(results.log_likelihood[0], frequencies @ np.log(joint.sum(axis=1)))
    assert_allclose(gradients[0, 4], (rates[1] - rates[2]) / 2, rtol=0.02)


@pytest.mark.slow
def test_trial_counts_may_differ_per_row():
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 40, 5000)
    x, family = rng.binomial(trials, rng.choice([0.1, 0.6], 5000)), families.binomial(trials)
    start = mixture.Mixture(family, [0.5, 0.5], [-1.0, 1.0])
    result = mixture.fit(KEY, family, x, 2, init=start)
    members = np.asarray(mixture.responsibilities(result, x))
    assert_allclose(special.expit(result.natural_params), x @ members / (trials @ members), 1e-4)
    assert_allclose(special.expit(result.natural_params), [0.1, 0.6], atol=0.01)
    assert_allclose(result.history[0], mixture.log_prob(start, x).sum())


@pytest.mark.slow
def test_a_product_whose_probabilities_reach_zero_and_one_has_not_collapsed():
    family = jef.product(families.bernoulli(), families.normal())
    noise = np.random.default_rng(0).normal(size=100)
    label = np.arange(100) < 30
    result = mixture.fit(KEY, family, np.c_[label, noise + 20 * label], 2)
    assert result.converged
    parts = [stats.norm.logpdf(v, v.mean(), v.std()).sum() for v in (noise[:30], noise[30:])]
    assert_allclose(result.log_likelihood, sum(parts) + 30 * np.log(0.3) + 70 * np.log(0.7))


@pytest.mark.slow
@pytest.mark.parametrize("spike", [0.0, 7.0])
def test_collapse_is_reported_and_a_prior_prevents_it(spike):
    x = spike + np.r_[np.zeros(40), np.random.default_rng(0).normal(5, 1, 60)]
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY.*prior_count"):
        result = mixture.fit(KEY, families.normal(), x, 2)
    assert result.collapsed.tolist() == (result.weights < 0.5).tolist()
    assert np.isfinite(result.log_likelihood) and "BOUNDARY" in repr(result)
    assert_climbs(result)

    result = mixture.fit(KEY, families.normal(), x, 2, prior_count=1.0)
    assert result.converged
    assert_climbs(result)


def test_errors_name_the_cause():
    normal, x = families.normal(), np.arange(100.0)
    for call, message in [
        (
            lambda: mixture.fit(KEY, normal, np.where(x == 3, np.nan, x), 2),
            "`x` holds nan in row 3",
        ),
        (lambda: mixture.fit(KEY, normal, x, 101), "only 100 rows"),
        (lambda: mixture.fit(KEY, normal, x, 0), "`num_components` must be at least 1"),
        (lambda: mixture.fit(0, normal, x, 2), "`key` must be"),
        (lambda: mixture.fit(KEY, normal, x, 2, prior_count=-1), "`prior_count` must be"),
        (lambda: mixture.fit(KEY, normal, x, 3, init=NORMALS), "one for each component"),
        (lambda: mixture.log_prob(mixture.Mixture(POISSON, [1, 1], [0, 0]), 1), "sum of 1"),
        (lambda: mixture.log_prob(mixture.Mixture(normal, [1], [0, -1]), 1), "natural_params"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def two_normals(first, second, scale):
    noise = np.random.default_rng(0).normal(size=400)
    return np.float32(np.repeat([first, second], 200) + scale * noise)


BEYOND_PLAIN_SUMS = [(1000, 1010, 1), (0, 5000, 1), (1e5, 1e5 + 10, 1)]


@pytest.mark.slow
@pytest.mark.default_mode
@pytest.mark.parametrize(
    "case", [(1000, 1010, 2), (0, 500, 1), (200, 202.5, 1), *BEYOND_PLAIN_SUMS]
)
def test_normals_far_from_zero_in_float32(case):
    x = two_normals(*case)
    result = mixture.fit(KEY, families.normal(), x, 2)
    column = x.astype(float)[:, None]
    theirs = GaussianMixture(2, tol=1e-9, max_iter=1000, random_state=0).fit(column)
    assert result.converged
    assert_allclose(result.log_likelihood / len(x), theirs.score(column), atol=1e-3)
    locs = jef.to_standard(result.family, result.natural_params)["loc"]
    # Overlapping components stop short on a flat likelihood; their standard errors are about 0.2.
    assert_allclose(np.sort(locs), np.sort(theirs.means_[:, 0]), atol=0.1)


@pytest.mark.default_mode
@pytest.mark.slow
def test_long_float32_sums_do_not_collapse_the_seeds():
    noise = stats.zscore(np.random.default_rng(0).normal(size=(2, 2000)), axis=1)
    x = np.float32([[1000], [1010]] + 2 * noise).ravel()
    result = mixture.fit(KEY, families.normal(), x, 2)
    assert result.converged
    standard = jef.to_standard(result.family, result.natural_params)
    assert_allclose(np.sort(standard["loc"]), [1000, 1010], atol=0.1)
    assert_allclose(standard["scale"], 2, rtol=0.05)


@pytest.mark.slow
@pytest.mark.default_mode
@pytest.mark.parametrize("case", BEYOND_PLAIN_SUMS)
def test_normals_far_from_zero_need_no_frame(case):
    x = two_normals(*case)
    result = mixture.fit(KEY, families.normal().replace(frame=None), x, 2)
    theirs = GaussianMixture(2, tol=1e-9, random_state=0).fit(x.astype(float)[:, None])
    assert result.converged
    assert_allclose(result.log_likelihood / len(x), theirs.score(x.astype(float)[:, None]), 1e-5)


@pytest.mark.slow
@pytest.mark.default_mode
def test_large_counts_in_float32():
    x = np.float32(np.random.default_rng(0).poisson([[20000], [40000]], (2, 200)))
    result = mixture.fit(KEY, families.poisson(), x.ravel(), 2)
    rates = x.mean(axis=1, dtype=float)
    assert result.converged
    assert_allclose(np.sort(np.exp(result.natural_params)), rates, rtol=1e-5)
    expected = stats.poisson.logpmf(x.astype(float), rates[:, None]).sum() - 400 * np.log(2)
    assert_allclose(result.log_likelihood, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "name", slow_if(lambda name: name != "poisson", ["poisson", "exponential"])
)
def test_seeds_go_by_the_familys_own_divergence(name):
    means = np.array([1, 30, 3000] if name == "poisson" else [1, 1e3, 1e6])
    x = getattr(np.random.default_rng(0), name)(np.repeat(means, 200))
    family = getattr(families, name)()
    fits = jax.vmap(lambda key: mixture.fit(key, family, x, 3, num_restarts=1))(
        jax.random.split(KEY, 20)
    )
    assert_allclose(np.sort(jef.mean(family, fits.natural_params)), [means] * 20, rtol=0.2)
