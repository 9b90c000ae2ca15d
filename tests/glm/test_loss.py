"""The batched loss and its gradient, on every layout of the design."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
import scipy.special
import scipy.stats as st

from jexpfam import families, glm

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 1, (30, 2))
PARAMS, WEIGHTS, OFFSET = np.array([0.3, 0.5, 0.2]), RNG.uniform(0, 2, 30), RNG.uniform(0, 1, 30)
Y = RNG.integers(1, 5, 30)


@pytest.mark.parametrize(
    "response, options, log_density",
    [
        (glm.gaussian(), {"dispersion": 2.0}, lambda z: st.norm.logpdf(Y, z, 2**0.5)),
        (glm.poisson(), {}, lambda z: st.poisson.logpmf(Y, np.exp(z))),
        (glm.binomial("probit", Y + 2), {}, lambda z: st.binom.logpmf(Y, Y + 2, st.norm.cdf(z))),
        (glm.gamma(), {"dispersion": 0.5}, lambda z: st.gamma.logpdf(Y, 2, scale=0.5 / z)),
        (
            glm.inverse_gaussian("log"),
            {"dispersion": 0.5},
            lambda z: st.invgauss.logpdf(Y, np.exp(z) / 2, scale=2),
        ),
        (
            glm.negative_binomial(),
            {"auxiliary": 3.0},
            lambda z: st.nbinom.logpmf(Y, 3, 3 / (3 + np.exp(z))),
        ),
        (glm.quasi_poisson(), {}, lambda z: -scipy.special.kl_div(Y, np.exp(z))),
        (families.normal_known_scale(2.0), {}, lambda z: st.norm.logpdf(Y, 4 * z, 2)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_loss_and_gradient_match_scipy(response, options, log_density):
    def expected(params):
        return -np.average(log_density(params[0] + X @ params[1:] + OFFSET), weights=WEIGHTS)

    value, gradient = glm.log_loss_and_grad(
        response, PARAMS, X, Y, weights=WEIGHTS, offset=OFFSET, **options
    )
    assert value == pytest.approx(expected(PARAMS), rel=1e-12)
    differences = [(expected(PARAMS + h) - expected(PARAMS - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-6)


def test_the_base_measure_can_be_dropped():
    z = X @ PARAMS[1:]
    value = glm.log_loss(glm.poisson(), PARAMS[1:], X, Y, intercept=False, base_measure=False)
    assert value == pytest.approx(np.mean(np.exp(z) - Y * z))


@pytest.fixture(scope="module")
def large():
    """Enough rows for three tiles, the last of which overlaps."""
    X = RNG.standard_normal((100_003, 64), np.float32)
    return X, glm.design(X)


@pytest.mark.parametrize("classes", [2, 4])
def test_prepared_and_plain_designs_match_optax(large, classes):
    X, prepared = large
    y = RNG.integers(0, classes, len(X))
    response = glm.binomial() if classes == 2 else glm.softmax(classes)
    params = RNG.standard_normal((65, *response.predictor_shape), np.float32) / 8

    def plain(params, X):
        logits = jnp.pad((params[0] + X @ params[1:]).reshape(len(X), -1), ((0, 0), (1, 0)))
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, classes)).mean()

    expected = jax.jit(jax.value_and_grad(plain))(params.astype(float), X)
    for result in (
        glm.log_loss_and_grad(response, params, X, y),
        glm.log_loss_and_grad(response, params, prepared, y),
        jax.value_and_grad(lambda p: glm.log_loss(response, p, prepared, y))(params),
    ):
        assert result[0].dtype == result[1].dtype == np.float32
        np.testing.assert_allclose(result[0], expected[0], rtol=1e-5)
        np.testing.assert_allclose(result[1], expected[1], atol=1e-6)
    linear = glm.predict(response, params, prepared, kind="linear")
    np.testing.assert_allclose(linear, params[0] + X @ params[1:], atol=1e-5)


def test_second_derivatives_and_derivatives_in_the_data_of_the_fused_loss(large):
    X, prepared = large
    y, params = RNG.integers(0, 2, len(X)), np.zeros(65, np.float32)
    gradient = jax.grad(lambda p: glm.log_loss(glm.binomial(), p, prepared, y))
    product = jax.jvp(gradient, (params,), (np.ones_like(params),))[1]
    np.testing.assert_allclose(product[1:], X.T @ (1 + X.sum(1, float)) / 4 / len(X), atol=1e-5)
    in_offset = jax.grad(lambda o: glm.log_loss(glm.binomial(), params, prepared, y, offset=o))(
        np.zeros(len(X))
    )
    np.testing.assert_allclose(in_offset * len(X), 0.5 - y, rtol=1e-5)


def test_bad_rows_raise_unless_their_weight_is_zero():
    bad_X, bad_y, weights = np.vstack([[np.nan, 0], X[1:]]), np.r_[-1, Y[1:]], np.arange(30) > 0
    with pytest.raises(ValueError, match=r"`X` holds .* in row 0"):
        glm.log_loss(glm.poisson(), PARAMS, bad_X, Y)
    with pytest.raises(ValueError, match=r"`y` holds -1.* in row 0"):
        glm.log_loss(glm.poisson(), PARAMS, X, bad_y)
    with pytest.raises(ValueError, match=r"`params` has shape \(2,\).*the intercept"):
        glm.log_loss(glm.poisson(), PARAMS[1:], X, Y)
    with pytest.raises(ValueError, match="`auxiliary`"):
        glm.log_loss(glm.negative_binomial(), PARAMS, X, Y)
    masked = jax.value_and_grad(
        lambda p: glm.log_loss(glm.poisson(), p, bad_X, bad_y, weights=weights)
    )(PARAMS)
    expected = glm.log_loss_and_grad(glm.poisson(), PARAMS, X[1:], Y[1:])
    np.testing.assert_allclose([masked[0], *masked[1]], [expected[0], *expected[1]])


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [np.asarray, glm.design])
def test_many_parameter_vectors_in_small_blocks_give_the_plain_loss_and_its_hessian(
    monkeypatch, prepare
):
    monkeypatch.setattr("jexpfam.glm._data._design.TILE_BYTES", 1 << 19)
    rng = np.random.default_rng(0)
    X, y, params = (
        rng.normal(size=(9001, 16)),
        rng.poisson(1, 9001),
        rng.normal(size=(3, 8, 17)) / 9,
    )
    design = prepare(X)

    def ours(params):
        return glm.log_loss_and_grad(glm.poisson(), params, design, y, base_measure=False)

    z, full = params @ np.c_[np.ones(9001), X].T, np.c_[np.ones(9001), X]
    values, gradients = jax.vmap(jax.vmap(ours))(params)
    np.testing.assert_allclose(values, (np.exp(z) - y * z).mean(-1))
    np.testing.assert_allclose(gradients, (np.exp(z) - y) @ full / 9001)
    first_rows = jax.vmap(jax.grad(lambda params: ours(params)[1][0]))(params[0])
    np.testing.assert_allclose(first_rows, np.exp(z[0]) @ full / 9001)
