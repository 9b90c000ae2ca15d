"""Values and derivatives where the textbook formulas fail."""

import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import families

LOGITS = np.array([-800.0, -40.0, 0.0, 40.0, 800.0])


@jax.jit
def log_prob_and_derivatives(family, eta, x):
    def one(eta, x):
        def log_prob(eta):
            return jef.log_prob(family, eta, x)

        return log_prob(eta), jax.grad(log_prob)(eta), jax.hessian(log_prob)(eta)

    return jax.vmap(one)(eta, x)


@jax.jit
def at(family, x, **params):
    eta = jef.from_standard(family, **params)
    return jef.log_prob(family, eta, x), jef.entropy(family, eta)


@pytest.mark.parametrize(("family", "n"), [(families.bernoulli(), 1), (families.binomial(5), 5)])
def test_extreme_logits(family, n):
    eta, x = np.tile(LOGITS, 2), np.repeat([0.0, n], 5)
    p, q = special.expit(eta), special.expit(-eta)
    value, slope, curvature = log_prob_and_derivatives(family, eta, x)
    assert_allclose(value, x * special.log_expit(eta) + (n - x) * special.log_expit(-eta), 1e-13)
    assert_allclose(slope, x * q - (n - x) * p, 1e-13)
    assert_allclose(curvature, -n * p * q, 1e-13)


def test_extreme_and_empty_classes():
    eta = np.stack([LOGITS, 0 * LOGITS, np.full(5, -np.inf)], axis=1)
    p, q = special.expit(LOGITS), special.expit(-LOGITS)
    value, slope, curvature = log_prob_and_derivatives(families.categorical(3), eta, np.zeros(5))
    direction = np.array([1, -1, 0])
    assert_allclose(value, special.log_expit(LOGITS), 1e-13)
    assert_allclose(slope, np.outer(q, direction), 1e-13)
    assert_allclose(curvature, -np.multiply.outer(p * q, np.outer(direction, direction)), 1e-13)
    assert_allclose(jef.fisher_information(families.categorical(3), eta), -curvature, 1e-13)


def test_an_empty_class_of_a_multinomial():
    probs = np.array([[0.25, 0.75, 0], [1, 0, 0]])
    log_prob, entropy = at(
        families.multinomial(4, 3), np.array([[1, 3, 0], [3, 1, 0]]), probs=probs
    )
    assert_allclose(log_prob, [stats.binom.logpmf(1, 4, 0.25), -np.inf])
    assert_allclose(entropy, [stats.binom.entropy(4, 0.25), 0], atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x", "statistic", "area"),
    [
        (families.von_mises(), 0.0, [1.0, 0], 2 * np.pi),
        (families.von_mises_fisher(3), [0, 1.0, 0], [0, 1.0, 0], 4 * np.pi),
    ],
)
def test_directional_families_are_uniform_at_zero(family, x, statistic, area):
    dim = len(statistic)
    value, slope, curvature = log_prob_and_derivatives(family, np.zeros((1, dim)), np.array([x]))
    assert_allclose(value[0], -np.log(area))
    assert_allclose(slope[0], statistic, atol=1e-15)
    assert_allclose(curvature[0], -np.eye(dim) / dim, atol=1e-14)


def test_the_continuous_bernoulli_is_uniform_at_zero():
    found = log_prob_and_derivatives(families.continuous_bernoulli(), np.zeros(1), np.ones(1))
    assert_allclose(np.ravel(found), [0, 0.5, -1 / 12])


@pytest.mark.default_mode
def test_a_large_poisson_count_in_float32():
    rate = np.float32([1e7, 1e-6, 0])
    log_prob, entropy = at(families.poisson(), np.float32([1e7, 0, 0]), rate=rate)
    assert_allclose(log_prob, [-8.977986, -1e-6, 0], 2e-6)
    assert_allclose(entropy, [9.477986, 1.4815511e-5, 0], 2e-6)


@pytest.mark.default_mode
def test_an_overdispersed_entropy_in_float32():
    # With so many failures the count is a gamma variable.
    _, entropy = at(families.negative_binomial(3.0), np.float32(0), probs=np.float32(1e-7))
    assert_allclose(entropy, stats.gamma(3, scale=1e7).entropy(), 1e-5)


@pytest.mark.default_mode
def test_a_gamma_whose_mean_is_beyond_the_floats():
    for shape, rate in np.float32([[1e-20, 1e20], [1e10, 1e-30]]):
        found = jef.log_partition(families.gamma(), np.array([shape, -rate]))
        assert_allclose(found, math.lgamma(shape) - float(shape) * math.log(rate), rtol=1e-6)


def test_huge_and_tiny_shapes_in_float32():
    shape, x = np.float32([1e6, 1e-8]), np.float32([1.001e6, 1e-8])
    with mpmath.workdps(40):
        pairs = [
            (mpmath.mpf(float(a)), mpmath.mpf(float(v))) for a, v in zip(shape, x, strict=True)
        ]
        expected = [float((a - 1) * mpmath.log(v) - v - mpmath.loggamma(a)) for a, v in pairs]
    log_prob, _ = at(families.gamma(), x, concentration=shape, rate=np.float32(1))
    assert_allclose(log_prob, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "x", "params", "expected"),
    [
        (families.exponential(), [-3.0, 0], {"rate": 2.0}, [-np.inf, np.log(2)]),
        (
            families.gamma(),
            0.0,
            {"concentration": [0.5, 1, 2], "rate": 2.0},
            [np.inf, np.log(2), -np.inf],
        ),
        (families.chi(), 0.0, {"df": [0.5, 1, 2]}, [np.inf, stats.halfnorm.logpdf(0), -np.inf]),
        (
            families.beta(),
            [0, 1, 1.5],
            {"concentration1": 1.0, "concentration0": 3.0},
            [np.log(3), -np.inf, -np.inf],
        ),
        (families.log_normal(), [0.0, -1], {"loc": 0.0, "scale": 1.0}, -np.inf),
        (families.inverse_gamma(), [0.0, -1], {"concentration": 0.5, "scale": 1.0}, -np.inf),
        (families.inverse_gaussian(), [0.0, -1], {"loc": 1.0, "concentration": 1.0}, -np.inf),
        (families.pareto(2.0), [2.0, 1.9], {"concentration": 2.0}, [0, -np.inf]),
        (families.geometric(), [0, 1, 0.5], {"probs": 1.0}, [0, -np.inf, -np.inf]),
        (families.dirichlet(2), [[0.5, 0.6], [-1, 2]], {"concentration": [1.0, 1]}, -np.inf),
        (families.wishart(2), [[1.0, 2], [2, 1]], {"df": 3.0, "scale": np.eye(2)}, -np.inf),
    ],
)
def test_the_ends_of_the_support_and_beyond(family, x, params, expected):
    log_prob = jax.jit(lambda: jef.log_prob(family, jef.from_standard(family, **params), x))
    assert_allclose(log_prob(), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("family", "eta"),
    [
        (families.chi_squared(), -1.5),
        (families.dirichlet(2), [-1.5, -1.5]),
        (families.wishart(2), [0.4, -1.0, 0, -1]),
        (families.normal_gamma(), [1.0, -1, 2, -0.5]),
    ],
)
def test_outside_the_domain(family, eta):
    assert np.isnan(jef.log_partition(family, eta))


def test_moments_that_diverge_are_infinite():
    assert jef.mean(families.pareto(1.0), [-0.5, -2.0]).tolist() == [np.inf, 2.0]
    assert jef.variance(families.inverse_gamma(), [1.5, -1.0]) == np.inf


@pytest.mark.parametrize(
    ("family", "params", "culprit"),
    [
        (families.normal(), {"loc": 0.0, "scale": -1.0}, "scale"),
        (families.normal(), {"loc": 1j, "scale": 1.0}, "loc"),
        (families.geometric(), {"probs": 0.0}, "probs"),
        (families.categorical(2), {"probs": [0.5, 0.6]}, "probs"),
        (families.von_mises_fisher(2), {"loc": [1.0, 1], "concentration": 1.0}, "loc"),
        (families.wishart(2), {"df": 1.0, "scale": np.eye(2)}, "df"),
        (
            families.multivariate_normal(2),
            {"loc": [0.0, 0], "covariance": [[1.0, 2], [2, 1]]},
            "covariance",
        ),
    ],
)
def test_a_parameter_out_of_range_raises_or_is_nan(family, params, culprit):
    with pytest.raises(ValueError, match=f"`{culprit}` must be"):
        jef.from_standard(family, **params)
    arrays = {name: jnp.asarray(value) for name, value in params.items()}
    assert np.isnan(jax.jit(jef.from_standard)(family, **arrays)).all()


def test_fixed_quantities_out_of_range_are_refused():
    with pytest.raises(ValueError, match="`total_count` must be a whole number"):
        families.binomial(2.5)
    with pytest.raises(ValueError, match="`dim` must be at least 2"):
        families.dirichlet(1)


@pytest.mark.parametrize("name", families.__all__)
def test_a_factory_given_a_members_parameters_points_to_from_standard(name):
    with pytest.raises(TypeError, match=rf"`{name}\(.*\)`: .*from_standard"):
        getattr(families, name)(1, 2, 3)


def test_the_usual_slips_are_told_the_right_call():
    with pytest.raises(TypeError, match=r"from_standard\(family, \*\*params\).*by name"):
        jef.from_standard(families.gamma(), 2.0, 3.0)
    with pytest.raises(ValueError, match=r"scalars.*multivariate_normal\(2\)"):
        jef.fit(families.normal(), [[1.0, 2.0], [3.0, 5.0]])
    for call in (
        lambda: jef.sample(families.poisson(), 0.0, 10),
        lambda: jef.sample(families.poisson(), 0.0),
        lambda: jef.mixture.fit(families.poisson(), [1, 2, 3], 2),
    ):
        with pytest.raises(TypeError, match=r"PRNG key.*comes first"):
            call()


@pytest.mark.default_mode
def test_an_integer_count_stays_an_integer_and_a_negative_one_is_nan():
    made = [
        families.binomial(10),
        families.binomial([2, 3]),
        families.multinomial(np.int64(4), 3),
        families.negative_binomial(2),
    ]
    assert {leaf.dtype.kind for leaf in jax.tree.leaves(made)} == {"i"}
    assert families.binomial(10**12).args[0] == 10**12
    traced = jax.jit(lambda n: jef.mean(families.binomial(n), 0.0))(jnp.array([4, -4]))
    assert_allclose(traced, [2, np.nan])


@pytest.mark.slow
@pytest.mark.default_mode
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_tolerance_of_a_support_follows_the_dtype(dtype):
    x = jax.random.normal(jax.random.key(0), (100, 64), dtype)
    units, shares = x / jnp.linalg.norm(x, axis=-1, keepdims=True), jax.nn.softmax(x)
    exact = np.float64(units) / np.linalg.norm(np.float64(units), axis=-1, keepdims=True)
    sphere, eta = families.von_mises_fisher(64), jnp.ones(64)
    expected = stats.vonmises_fisher(np.ones(64) / 8, 8).logpdf(exact)
    assert_allclose(jef.log_prob(sphere, eta, units), expected, rtol=1e-5)
    assert np.all(jef.log_prob(sphere, eta, 1.1 * units) == -np.inf)
    assert np.isfinite(jef.summarize(families.dirichlet(64), shares).mean_statistic).all()


@pytest.mark.slow
def test_a_zero_in_the_batch_leaves_the_other_gradients_alone():
    family, eta = families.generalized_inverse_gaussian(), np.array([0.5, -1.0, -1.0])
    gradient = jax.grad(lambda eta: jef.log_prob(family, eta, [0, 1.6])[1])(eta)
    # With p = ½, this is the reciprocal of an inverse Gaussian of mean 1 and shape 2.
    assert_allclose(gradient[1:], [1.6 - 1.5, 1 / 1.6 - 1], rtol=1e-7)
    assert np.isfinite(gradient[0]) and jef.log_prob(family, eta, 0.0) == -np.inf
