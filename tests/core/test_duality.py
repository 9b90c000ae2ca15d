"""The inverse mean map and the dual, mostly for families that give the solver no help."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plain_families import (
    BERNOULLI,
    CATEGORICAL,
    CHI_SQUARED,
    GAMMA,
    NORMAL,
    POISSON,
    gamma_eta,
    normal_eta,
)
from scipy import special, stats

import jexpfam as jef
from jexpfam import Status, families
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._moment_matching import match_moments

OK, EDGE, NONE = Status.CONVERGED, Status.BOUNDARY, Status.INFEASIBLE


def match(family, mu, dtype=float):
    return map_examples(match_moments, family, {"mu": np.asarray(mu, dtype)})[:3]


@pytest.mark.slow
def test_the_textbook_gamma_over_twelve_orders_of_magnitude():
    shapes = np.r_[np.geomspace(0.05, 2000, 30), np.geomspace(1e-6, 1e6, 13)]
    shape, scale = (v.ravel() for v in np.meshgrid(shapes, np.geomspace(1e-6, 1e6, 25)))
    mu = np.c_[special.psi(shape) + np.log(scale), shape * scale]
    edges = [[0, 1], [1, 1], [0, -1], [np.nan, 1]]
    eta, status, num_steps = match(GAMMA, np.r_[mu, edges])
    assert not np.any(status[:-4]) and num_steps.max() < 150
    error = np.abs((eta[:-4] + np.array([1, 0])) / np.c_[shape, -1 / scale] - 1).max(axis=1)
    # Rounding μ moves a large shape, and η = shape − 1 rounds a small one.
    assert np.all(error < 1e-13 * (shape + 1 / shape + 10))
    assert status[-4:].tolist() == [EDGE, NONE, NONE, Status.NON_FINITE]
    assert np.isnan(eta[-3:]).all()


def test_no_step_crosses_a_pole_to_a_false_root():
    half_df = np.array([1e-3, 0.05, 0.2, 0.785, 1, 1e6])
    # `gammaln` is finite and convex at η = −1.5, where its slope is that of a true root too.
    mu = np.log(2) + special.psi(np.r_[half_df, -0.5])
    eta = np.asarray(jef.from_mean(CHI_SQUARED, mu))
    assert_allclose(eta[:-1] + 1, half_df, rtol=1e-11)
    assert eta[-1] > -1
    assert_allclose(np.log(2) + special.psi(eta[-1] + 1), mu[-1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_scalar_limits_and_infeasible_means(dtype):
    tolerance = 100 * np.finfo(dtype).eps
    eta, status, _ = match(POISSON, [1e-30, 1e-6, 1e12, 0, -1e-3], dtype)
    assert status.tolist() == [OK, OK, OK, EDGE, NONE] and eta.dtype == dtype
    assert_allclose(np.exp(eta[:3]), [1e-30, 1e-6, 1e12], rtol=2 * tolerance)
    assert np.exp(eta[3]) < tolerance and np.isnan(eta[4])

    mu = [0.5, 1e-6, 1 - 1e-4, 0, 1, 1.001]
    eta, status, _ = match(BERNOULLI, mu, dtype)
    assert status.tolist() == [OK, OK, OK, EDGE, EDGE, NONE]
    assert_allclose(special.expit(eta[:5]), mu[:5], atol=tolerance)


def test_a_family_that_is_not_minimal():
    mu = np.array([[0.1, 0.2, 0.3, 0.4], [0.7, 0.1, 0.2, 0], [1, 0, 0, 0]])
    eta, status, _ = match(CATEGORICAL, np.r_[mu, [[0.5, 0.5, 0.1, -0.1], [0.2] * 4]])
    assert status.tolist() == [OK, EDGE, EDGE, NONE, NONE]
    assert_allclose(special.softmax(eta[:3], axis=1), mu, atol=1e-15)


@pytest.mark.slow
def test_the_dual_and_its_limits():
    mu = [[1.0, 5.0], [1e4, 1e8 + 1], [0, 1e-12], [1, 1], [0, 0], [1, 0.5]]
    dual = jef.convex_dual(NORMAL, mu)
    assert_allclose(dual[:3], -0.5 - 0.5 * np.log([4, 1, 1e-12]), rtol=1e-6)
    assert_array_equal(dual[3:], [np.inf, np.inf, np.nan])
    assert_allclose(jef.convex_dual(families.bernoulli(), [0, 0.5, 1]), [0, -np.log(2), 0])


@pytest.mark.slow
def test_the_duals_derivatives_are_eta_and_the_inverse_fisher_information():
    mu, eta = np.array([1.0, 5.0]), normal_eta(1.0, 2.0)

    def gradient_twice(mu):
        gradient = jax.grad(jef.convex_dual, 1)(NORMAL, mu)
        return gradient, gradient

    hessian, gradient = jax.jit(jax.jacfwd(gradient_twice, has_aux=True))(mu)
    inverse = np.linalg.inv([[4, 8], [8, 48]])
    assert_allclose(gradient, eta)
    assert_allclose(hessian, inverse)
    got = jef.fisher_information_mean(families.normal(), [mu, [1, 1]])
    assert_allclose(got, [inverse, np.full((2, 2), np.nan)])


@pytest.mark.slow
def test_implicit_derivatives_match_finite_differences():
    eta, step = gamma_eta(2.5, 0.7), 1e-6
    mu = np.array([special.psi(2.5) + np.log(0.7), 2.5 * 0.7])
    points = mu + step * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])
    both = jax.jacrev(lambda mu: (jef.from_mean(GAMMA, mu),) * 2, has_aux=True)
    jacobians, roots = map(np.asarray, jax.jit(jax.vmap(both))(points))
    assert_allclose(roots[0], eta)
    assert_allclose(jacobians[0].T, (roots[1:3] - roots[3:]) / (2 * step), rtol=1e-6)


@pytest.mark.parametrize("family", [POISSON, families.poisson()], ids=["plain", "built_in"])
def test_the_density_in_mean_form_holds_on_the_boundary(family):
    mu, x = np.array([[0], [2.5], [-1]]), np.array([0, 1, 7])
    assert_allclose(jef.log_prob_mean(family, mu, x), stats.poisson.logpmf(x, mu), atol=1e-15)


def test_a_family_with_no_valid_point_says_so():
    concave = jef.Family(lambda x: x, lambda x: 0.0, lambda eta: -(eta**2))
    with pytest.raises(ValueError, match="Check its sign"):
        jef.from_mean(concave, 1.0)


@pytest.mark.slow
def test_a_mean_beyond_an_edge_of_infinite_variance_has_no_member():
    stable = jef.Family(lambda x: x, None, lambda eta: (-eta) ** 1.5)
    assert_allclose(jef.from_mean(stable, [-1.0, 1.0]), [-4 / 9, np.nan])
