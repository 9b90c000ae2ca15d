"""Losses over several axes, with masks and with soft targets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jexpfam as jef
from jexpfam import families

RNG = np.random.default_rng(0)
CLASSES = families.categorical(5)
LOGITS, TOKENS = RNG.normal(size=(3, 4, 5)), RNG.integers(5, size=(3, 4))
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]], bool)
TERMS = np.asarray(optax.softmax_cross_entropy_with_integer_labels(LOGITS.astype("f"), TOKENS))


@pytest.mark.parametrize(
    ("axis", "weights"),
    [((0, 1), MASK), (None, None), (-1, MASK), (0, MASK), (1, [1, 2, 0, 3]), ((1, 0), MASK)],
)
def test_weighted_means_over_any_axes(axis, weights):
    whole = np.broadcast_to(1 if weights is None else weights, TERMS.shape)
    expected = np.average(TERMS, axis, whole)
    assert_allclose(jef.log_loss(CLASSES, LOGITS, TOKENS, weights, axis=axis), expected, rtol=1e-6)
    soft = jef.expected_log_loss(CLASSES, LOGITS, np.eye(5)[TOKENS], weights, axis=axis)
    assert_allclose(soft, expected, rtol=1e-6)


@pytest.mark.default_mode
@pytest.mark.parametrize("is_shared", [False, True])
def test_padding_may_hold_anything(is_shared):
    logits = np.float32(LOGITS[0] if is_shared else LOGITS)
    junk = logits if is_shared else np.where(MASK[..., None], logits, np.nan)

    def plain(logits):
        whole = jnp.broadcast_to(logits, LOGITS.shape)
        return optax.softmax_cross_entropy_with_integer_labels(whole, TOKENS).mean(where=MASK)

    def hard(logits, mask):
        return jef.log_loss(CLASSES, logits, np.where(MASK, TOKENS, -100), mask, axis=(0, 1))

    def soft(logits, mask):
        targets = np.where(MASK[..., None], np.eye(5)[TOKENS], np.nan)
        return jef.expected_log_loss(CLASSES, logits, targets, mask, axis=(0, 1))

    expected = jax.value_and_grad(plain)(logits)
    for loss in (hard, soft):
        value, gradient = jax.jit(jax.value_and_grad(loss))(junk, MASK)
        assert value.dtype == np.float32
        assert_allclose(value, expected[0], rtol=1e-6)
        assert_allclose(gradient, expected[1], atol=1e-7)


def test_soft_targets_give_the_cross_entropy_and_the_gap_of_the_means():
    normal, eta, teacher = families.normal(), np.array([[1.0, -2.0]]), np.array([[0.5, -0.5]])
    mu = jef.to_mean(normal, teacher)
    value, gradient = jax.value_and_grad(jef.expected_log_loss, 1)(normal, eta, mu)
    expected = stats.norm(0.5).expect(lambda x: -stats.norm.logpdf(x, 0.25, 0.5))
    assert_allclose(value + np.log(2 * np.pi) / 2, expected)
    assert_allclose(gradient, jef.to_mean(normal, eta) - mu)


def test_soft_targets_at_infinite_logits():
    eta, mu = [[np.inf, np.inf, -np.inf, -np.inf]], [[1, 0.9, 0, 0.1]]
    assert_array_equal(jef.expected_log_loss(families.bernoulli(), eta, mu), [0, np.inf] * 2)
    loss = jax.value_and_grad(jef.expected_log_loss, 1)
    value, gradient = loss(families.categorical(3), np.array([0, 0, -np.inf]), [[0.75, 0.25, 0]])
    assert_allclose([value, *gradient], [np.log(2), -0.25, 0.25, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 2}, "distinct batch axes"),
        ({"axis": (0, -2)}, "distinct batch axes"),
        ({"axis": 0.5}, "must be an int"),
        ({"weights": np.ones(4)}, r"shape \(3,\).*whole batch shape \(3, 4\)"),
        ({"weights": ~MASK, "axis": 1}, r"all zero along `axis` at index \[0\]"),
    ],
)
def test_errors_name_the_argument(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jef.log_loss(CLASSES, LOGITS, TOKENS, **options)


TEXTBOOK_COIN = jef.Family(lambda x: x, None, lambda eta: jnp.log(1 + jnp.exp(eta)))


@pytest.mark.default_mode
@pytest.mark.parametrize(
    ("family", "eta", "possible", "impossible"),
    [
        (TEXTBOOK_COIN, 1.0, [0, 0.5, 1, 1.000001], [-0.1, 1.1, 255]),
        (families.poisson(), 1.0, [0, 1e9], [-1]),
        (families.binomial(7), 1.0, [0, 7], [8]),
        (families.categorical(2), [0, 0], [[0, 1], [0.5, 0.502]], [[1, 1], [0, 0], [-1, 2]]),
        (
            families.categorical(40),
            np.zeros(40),
            np.eye(40)[:2],
            [np.ones(40), np.r_[3, -2, np.zeros(38)]],
        ),
        (
            jef.Family(lambda x: x, None, jax.nn.logsumexp, event_shape=3),
            [0, 0, 0],
            [[0.333] * 3],
            [[1] * 3],
        ),
        (
            jef.Family(lambda x: x, None, lambda eta: eta + 1e-6 * eta**2),
            0.0,
            [1, 1.1, -9],
            np.zeros(0),
        ),
        (families.normal(), [0, -1], [[1000.1, 1000.1**2], [0, 1]], [[3, 1]]),
        (families.gamma(), [1, -1], [[np.log(5), 5], [0, 9]], [[3, 1], [0, -1]]),
        (jef.independent(TEXTBOOK_COIN, 2), [0, 0], [[0, 1]], [[0.5, 128]]),
    ],
)
def test_soft_targets_that_no_member_has(family, eta, possible, impossible):
    targets = np.concatenate([possible, impossible], dtype=float)
    losses = jax.jit(lambda mu: jef.expected_log_loss(family, eta, mu[None]))(targets)
    assert_array_equal(np.isnan(losses), np.arange(len(targets)) >= len(possible))


def test_an_impossible_soft_target_is_refused_outside_jit():
    with pytest.raises(ValueError, match="no member of the bernoulli family"):
        jef.expected_log_loss(families.bernoulli(), np.ones(2), [0, 255])
