import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plain_families import BIVARIATE_NORMAL, CATEGORICAL, GAMMA, POISSON, gamma_eta, with_exposure
from scipy import special, stats

import jexpfam as jef
from jexpfam import Status, families

COUNTS = np.array([3.0, 0.0, 7.0, 2.0])


@pytest.mark.slow
def test_gamma_fits_match_scipy_and_are_asymptotically_normal():
    x = np.random.default_rng(0).gamma(2.5, 3.0, (2000, 1000))
    estimates = jax.vmap(lambda x: jef.fit(GAMMA, x))(x)
    assert estimates.converged.all()
    shape, _, scale = stats.gamma.fit(x[0], floc=0)
    assert_allclose(estimates.natural_params[0], gamma_eta(shape, scale), rtol=1e-9)
    assert_allclose(estimates.log_likelihood[0], stats.gamma.logpdf(x[0], shape, 0, scale).sum())

    errors = np.asarray(estimates.natural_params) - gamma_eta(2.5, 3.0)
    distances = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(estimates.covariance), errors)
    assert stats.kstest(distances, stats.chi2(2).cdf).pvalue > 0.01


@pytest.mark.slow
def test_a_plain_multivariate_normal():
    x = np.random.default_rng(0).normal(size=(50, 2)) @ [[30, 0.1], [0, 0.01]] + [100, -1]
    estimate = jef.fit(BIVARIATE_NORMAL, pd.DataFrame(x))
    covariance, eta = np.cov(x.T, bias=True), np.asarray(estimate.natural_params)
    precision = -(eta[2:].reshape(2, 2) + eta[2:].reshape(2, 2).T)
    assert_allclose(precision, np.linalg.inv(covariance), rtol=1e-8)
    expected = stats.multivariate_normal.logpdf(x, x.mean(axis=0), covariance).sum()
    assert_allclose(estimate.log_likelihood, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [CATEGORICAL, families.categorical(4)], ids=["plain", "built_in"]
)
def test_an_empty_category_is_a_boundary(family):
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY"):
        estimate = jef.fit(family, [0, 1, 2, 0, 0, 0, 2, 0, 0, 0])
    assert_allclose(estimate.mean_params, [0.7, 0.1, 0.2, 0])
    assert_allclose(special.softmax(estimate.natural_params), [0.7, 0.1, 0.2, 0], atol=1e-15)
    assert_allclose(estimate.log_likelihood, np.log([0.7, 0.1, 0.2]) @ [7, 1, 2])
    assert "status=BOUNDARY" in repr(estimate)

    estimate = jef.fit(family, [0, 1, 1, 2, 2, 2, 3, 3, 3, 3])
    p = np.array([0.1, 0.2, 0.3, 0.4])
    assert_allclose(estimate.covariance, np.linalg.pinv(np.diag(p) - np.outer(p, p), 1e-9) / 10)


def test_weights_count_as_repeated_rows():
    weighted = jef.fit(POISSON, [3, np.nan, 7, 2], [2, 0, 1, 3])
    assert_allclose(weighted.natural_params, np.log(19 / 6))
    assert_allclose(weighted.covariance, 1 / 19)
    assert_allclose(weighted.log_likelihood, stats.poisson.logpmf([3, 3, 7, 2, 2, 2], 19 / 6).sum())


def test_a_valid_row_of_weight_zero_may_be_impossible_under_the_estimate():
    with pytest.warns(jef.ConvergenceWarning):
        assert jef.fit(families.poisson(), [0, 0, 0, 5], [1, 1, 1, 0]).log_likelihood == 0


@pytest.mark.slow
def test_per_row_args_and_derivatives_in_everything():
    def fitted(x, weights, exposure):
        estimate = jef.fit(with_exposure(exposure), x, weights)
        return estimate.natural_params, estimate

    weights, exposure = np.array([1.0, 2.0, 0.0, 0.5]), np.array([1.0, 0.1, 5.0, 2.0])
    with jax.checking_leaks():
        solve = jax.jit(jax.grad(fitted, (0, 1, 2), has_aux=True))
        gradients, estimate = solve(COUNTS, weights, exposure)
    events, time = weights @ COUNTS, weights @ exposure
    assert_allclose(estimate.natural_params, np.log(events / time))
    assert_allclose(estimate.covariance, 1 / events)
    rates = exposure * events / time
    assert_allclose(estimate.log_likelihood, weights @ stats.poisson.logpmf(COUNTS, rates))
    expected = weights / events, COUNTS / events - exposure / time, -weights / time
    assert_allclose(gradients, expected, atol=1e-14)

    exposure[2] = np.nan
    assert_allclose(solve(COUNTS, weights, exposure)[1].natural_params, np.log(events / time))


def test_each_lane_has_its_own_status():
    x = np.array([COUNTS, 0 * COUNTS, -0.1 * COUNTS, [1, np.nan, 1, 1], COUNTS])
    weights = np.r_[np.ones((4, 4)), [[1, -1, 1, 1]]]
    estimates = jax.vmap(jef.fit, (None, 0, 0))(POISSON, x, weights)
    names = [Status(int(status)).name for status in estimates.status]
    assert names == ["CONVERGED", "BOUNDARY", "INFEASIBLE", "INVALID_DATA", "INVALID_DATA"]
    assert estimates.converged.tolist() == [True, False, False, False, False]
    assert_allclose(np.exp(estimates.natural_params), [3, 0, np.nan, np.nan, np.nan], atol=1e-15)


def test_summaries_add_up_to_the_whole():
    parts = [([3, 1], [1, 1]), ([7, 2], [1, 4]), ([np.nan, 9], [0, 0])]
    summary = sum(jef.summarize(POISSON, x, weights) for x, weights in parts)
    got, expected = jef.fit(POISSON, summary), jef.fit(POISSON, [3, 1, 7, 2], [1, 1, 1, 4])
    for field in ("natural_params", "mean_params", "covariance", "log_likelihood"):
        assert_allclose(getattr(got, field), getattr(expected, field), rtol=1e-13)
    with pytest.raises(ValueError, match="summary is empty"):
        jef.fit(POISSON, jef.summarize(POISSON, *parts[2]))


def test_a_batch_of_summaries_warns_once():
    family = families.poisson()
    summaries = jax.vmap(lambda x: jef.summarize(family, x))(np.array([[1, 3], [0, 0], [-1, 2]]))
    with pytest.warns(jef.ConvergenceWarning, match="2 of 3 members") as caught:
        estimates = jef.fit(family, summaries)
    assert len(caught) == 1
    assert_array_equal(estimates.mean_params, [2, 0, np.nan])


@pytest.mark.default_mode
def test_equal_values_stay_on_the_boundary_in_float32():
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY"):
        estimate = jef.fit(families.normal(), np.full(100_000, 0.1, np.float32))
    assert estimate.mean_params[0] == np.float32(0.1)
