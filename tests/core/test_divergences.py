"""KL against mpmath, where the three terms of the Bregman formula cancel."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plain_families import CATEGORICAL, EXPONENTIAL, GAMMA, NORMAL, POISSON
from scipy import special

import jexpfam as jef
from jexpfam import families

INF = np.inf


def exact_kl(log_partition, eta_p, eta_q):
    def one(p, q):
        p, q = ([mp.mpf(float(v)) for v in np.atleast_1d(eta)] for eta in (p, q))

        def along(t):
            return log_partition(*(a + t * (b - a) for a, b in zip(p, q, strict=True)))

        return float(along(1) - along(0) - (along(step) - along(-step)) / (2 * step))

    with mp.workdps(250):
        step = mp.mpf(10) ** -80
        return np.array([one(p, q) for p, q in zip(eta_p, eta_q, strict=True)])


def log_sum_exp(*eta):
    return mp.log(mp.fsum(map(mp.exp, eta)))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 5e-5)])
def test_close_and_saturated_logits(dtype, rtol):
    levels = np.array([-60, -40, -20, -3, 0, 0.7, 10, 20, 40, 60])
    p, q = np.meshgrid(levels, np.r_[levels, -800, 800])
    near = levels + np.array([[1e-9], [-1e-5], [1e-3], [-0.02], [0.3]])
    p, q = np.r_[p, q, near * 0 + levels].ravel(), np.r_[q, p, near].ravel()
    p, q = p.astype(dtype), q.astype(dtype)
    got, expected = (
        jef.kl_divergence(families.bernoulli(), p, q),
        exact_kl(lambda eta: log_sum_exp(0, eta), p, q),
    )
    assert_allclose(got, expected, rtol=rtol, atol=1e6 * np.finfo(dtype).tiny)


def test_a_large_batch_with_pairs_at_every_distance():
    rng = np.random.default_rng(0)
    shape, rate = 10 ** rng.uniform(-1, 3, (2, 3000))
    p = np.c_[shape - 1, -rate]
    q = p + np.c_[shape, rate] * rng.uniform(-1, 1, p.shape) * 10 ** rng.uniform(-9, 0, (3000, 1))
    got = np.asarray(jef.kl_divergence(GAMMA, p, q))
    expected = exact_kl(lambda a, b: mp.loggamma(a + 1) - (a + 1) * mp.log(-b), p[::60], q[::60])
    assert np.all(got > 0)
    assert_allclose(got[::60], expected, rtol=1e-10)


def test_many_classes_with_one_dominant_or_a_common_shift():
    rng = np.random.default_rng(0)
    p, q = rng.normal(size=(2, 20_000, 8))
    p[:3, 2], q[:3, 2] = [22, 44, 100], [48, 25, 300]
    p[3] += 1e6
    q[4] = p[4] + 50 + 1e-5 * q[4]
    got = jef.kl_divergence(families.categorical(8), p, q)
    assert_allclose(got[:5], exact_kl(log_sum_exp, p[:5], q[:5]), rtol=1e-8)
    expected = special.rel_entr(special.softmax(p, axis=1), special.softmax(q, axis=1)).sum(axis=1)
    assert_allclose(got[5:], expected[5:], rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_noisy_partition_never_gives_a_negative_divergence(dtype):
    rng = np.random.default_rng(0)
    p = rng.normal(size=(500, 4)) * 30
    q = p + rng.normal(size=p.shape) * 10 ** rng.uniform(-8, 1, (500, 1))
    p, q = p.astype(dtype), q.astype(dtype)
    got = jef.kl_divergence(CATEGORICAL, p, q)
    log_p, log_q = (special.log_softmax(eta.astype(float), axis=1) for eta in (p, q))
    assert np.all(got >= 0)
    expected = np.sum(np.exp(log_p) * (log_p - log_q), axis=1)
    assert_allclose(got, expected, rtol=1e-4, atol=1000 * np.finfo(dtype).eps)


def derivatives(family, p, q):
    """The value, gradient and Hessian of KL in `(p, q)`, for each pair."""

    def kl(pair):
        return jef.kl_divergence(family, pair[0], pair[1])

    def gradient_twice(pair):
        value, gradient = jax.value_and_grad(kl)(pair)
        return gradient, (value, gradient)

    compute = jax.jit(jax.vmap(jax.jacfwd(gradient_twice, has_aux=True)))
    hessian, (value, gradient) = compute(np.stack([p, q], axis=1))
    return np.asarray(value), np.asarray(gradient), np.asarray(hessian)


def test_derivatives_keep_their_digits_at_equal_and_saturated_logits():
    p = np.array([0, 0, 1, 40, 40, -40, 800, -800, 800])
    q = np.array([0, 1e-9, -2, 40, 41, -45, 800, 40, 40])
    _, gradient, hessian = derivatives(families.bernoulli(), np.r_[p, INF, 1], np.r_[q, 2, INF])
    variance_p, variance_q = (special.expit(eta) * special.expit(-eta) for eta in (p, q))
    mean_gap = special.expit(-np.minimum(p, q)) * special.expit(np.maximum(p, q))
    mean_gap *= -np.expm1(-np.abs(q - p)) * np.sign(q - p)
    assert_allclose(gradient[:-2], np.c_[variance_p * (p - q), mean_gap], rtol=1e-10)
    corner = variance_p * (1 + np.tanh(p / 2) * (q - p))
    expected = np.c_[corner, -variance_p, -variance_p, variance_q]
    assert_allclose(hessian[:-2].reshape(-1, 4), expected, rtol=1e-10)
    assert_allclose(gradient[-2:], [[0, -special.expit(-2)], [0, 0]])


def test_empty_categories():
    p = np.array([[0.25, 0.75, 0], [0.25, 0.75, 0], [0.5, 0.25, 0.25], [0.5, 0.5, 0]])
    q = np.array([[0.5, 0.5, 0], [0.5, 0.25, 0.25], [0.5, 0.5, 0], [0.5, 0.5, 1e-20]])
    with np.errstate(divide="ignore"):
        value, gradient, hessian = derivatives(families.categorical(3), np.log(p), np.log(q))
    assert_allclose(value, [0.1308120359, special.rel_entr(p[1], q[1]).sum(), INF, 1e-20])
    assert_allclose(gradient[:2, 1], (q - p)[:2])
    assert np.isfinite(gradient).all() and np.isfinite(hessian).all()


def test_certain_outcomes():
    p, q = [INF, -INF, INF, INF, -INF, 0, INF], [INF, -INF, 40, 0, -40, INF, -INF]
    expected = [0, 0, np.exp(-40), np.log(2), np.exp(-40), INF, INF]
    assert_allclose(jef.kl_divergence(families.bernoulli(), p, q), expected, rtol=1e-11)


def test_nan_outside_the_domain_reaches_both_gradients():
    both = jax.vmap(jax.value_and_grad(jef.kl_divergence, (1, 2)), (None, 0, 0))
    value, gradients = jax.jit(both)(EXPONENTIAL, np.array([-1.0, -1, 1]), np.array([-2.0, 1, -1]))
    assert_allclose([value[0], gradients[0][0], gradients[1][0]], [1 - np.log(2), 1, -0.5])
    assert np.isnan([value[1:], gradients[0][1:], gradients[1][1:]]).all()


def test_derivatives_in_args_and_in_values_that_a_family_closes_over():
    def kl(a, b):
        functions = lambda x, t: x, lambda x, t: 0.0, lambda eta, t: b * t * jnp.exp(eta)
        return jef.kl_divergence(jef.Family(*functions, args=(a,)), 0.0, 1.0)

    a, b = np.array([2.0, 3.0]), np.array([5.0, 7.0])
    value, gradients = jax.jit(jax.vmap(jax.value_and_grad(kl, (0, 1))))(a, b)
    assert_allclose([value, *gradients], (np.e - 2) * np.array([a * b, b, a]))


@pytest.mark.slow
@pytest.mark.parametrize("family", [POISSON, families.poisson()], ids=["plain", "built_in"])
def test_the_dual_divergence_is_half_the_deviance(family):
    y, mu = np.array([[0], [1], [3], [3.0001], [-1]]), np.array([0, 1, 3])
    expected = np.where(y < 0, np.nan, special.kl_div(y, mu))
    assert_allclose(jef.dual_divergence(family, y, mu), expected, rtol=1e-6, atol=1e-30)


def test_the_dual_divergence_of_a_point_mass_is_infinite():
    mu_p, mu_q = [[0, 1], [1, 1], [0, 1], [1, 1]], [[1, 2], [0, 1], [1, 1], [1, 1]]
    assert_allclose(jef.dual_divergence(families.normal(), mu_p, mu_q), [0.5, INF, INF, 0])


def test_bregman_divergence_of_any_function():
    a, b = np.array([[0.2, 0.8], [0.5, 0.5]]), np.array([0.5, 0.5])
    negative_entropy = jax.jit(lambda p: jnp.sum(p * jnp.log(p), axis=-1))
    got = jef.bregman_divergence(negative_entropy, a, b)
    assert_allclose(got, special.rel_entr(a, b).sum(axis=1))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_kl_exports_for_accelerators(platform):
    eta = jax.ShapeDtypeStruct((5000, 2), np.float32)
    function = jax.jit(lambda p, q: jef.kl_divergence(NORMAL, p, q))
    exported = jax.export.export(function, platforms=[platform])(eta, eta)
    assert_array_equal(exported.out_avals[0].shape, (5000,))
