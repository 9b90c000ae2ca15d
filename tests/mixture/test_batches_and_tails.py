"""A batch of mixtures, as a network's head gives it, and their tails."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import families, mixture

NORMAL = families.normal()
WEIGHTS = np.array([[0.2, 0.8], [0.5, 0.5], [1, 0]])
LOC, SCALE = np.array([[-3.0, 1], [0, 9], [2, 5]]), np.array([0.5, 2])


def batch():
    return mixture.Mixture(NORMAL, WEIGHTS, jef.from_standard(NORMAL, loc=LOC, scale=SCALE))


def test_a_batch_of_mixtures_broadcasts():
    x = np.array([[-1.0], [4.0]])
    joint = WEIGHTS * stats.norm.pdf(x[..., None], LOC, SCALE)
    assert_allclose(mixture.log_prob(batch(), x), np.log(joint.sum(-1)))
    assert_allclose(mixture.responsibilities(batch(), x), joint / joint.sum(-1, keepdims=True))
    draws = mixture.sample(jax.random.key(0), batch(), 4000)
    assert_allclose(draws.mean(axis=0), (WEIGHTS * LOC).sum(-1), atol=0.25)


@pytest.mark.default_mode
def test_a_weight_that_underflows_leaves_the_gradient_finite():
    def log_prob(logits):
        head = mixture.Mixture(NORMAL, jax.nn.softmax(logits), batch().natural_params)
        return mixture.log_prob(head, 4.0).sum()

    logits = np.float32([[0, 0], [0, -200], [1, 2]])
    posterior = special.softmax(logits + stats.norm.logpdf(4, LOC, SCALE), axis=1)
    assert_allclose(jax.grad(log_prob)(logits), posterior - special.softmax(logits, 1), atol=1e-6)


def test_tails_and_quantiles():
    x, p = np.array([[-300.0], [0.5], [200]]), np.array([[1e-200], [0.3], [0.999]])
    for found, tail in [
        (mixture.log_cdf, stats.norm.logcdf),
        (mixture.log_survival, stats.norm.logsf),
    ]:
        expected = special.logsumexp(tail(x[..., None], LOC, SCALE), -1, WEIGHTS)
        assert_allclose(found(batch(), x), expected, rtol=1e-10, atol=1e-15)
    points = np.asarray(mixture.quantile(batch(), p))
    assert_allclose(
        (WEIGHTS * stats.norm.cdf(points[..., None], LOC, SCALE)).sum(-1), np.tile(p, 3)
    )


def test_quantiles_of_counts():
    counts = mixture.Mixture(families.geometric(), [0.5, 0.5], np.log([0.1, 0.9]))
    steps = np.mean(stats.geom([[0.9], [0.1]], loc=-1).cdf(np.arange(99)), axis=0)
    assert_allclose(mixture.cdf(counts, np.arange(99)), steps)
    assert_allclose(
        mixture.quantile(counts, [0.1, 0.6, 0.99]), np.searchsorted(steps, [0.1, 0.6, 0.99])
    )


@pytest.mark.default_mode
@pytest.mark.parametrize("gap", [90, 1000])
def test_logits_bring_back_a_component_whose_weight_would_underflow(gap):
    loc, logits = np.array([0.0, 60.0]), np.float32([-gap, 0])
    eta = jef.from_standard(NORMAL, loc=np.float32(loc), scale=1.0)
    value, slope = jax.value_and_grad(
        lambda logits: mixture.log_prob(mixture.Mixture.from_logits(NORMAL, logits, eta), 0.0)
    )(logits)
    joint = logits + stats.norm.logpdf(0, loc)
    assert_allclose(value, special.logsumexp(joint), rtol=1e-6)
    assert_allclose(slope, [1, -1], rtol=1e-6)
    head = mixture.Mixture.from_logits(NORMAL, logits, eta)
    assert_allclose(mixture.responsibilities(head, 0.0), [1, 0], atol=1e-30)
    assert_allclose(mixture.log_cdf(head, 0.0), np.log(0.5) - gap, rtol=1e-6)


@pytest.mark.default_mode
def test_logits_far_from_zero_enter_whole():
    head = mixture.Mixture.from_logits(families.poisson(), [-1e6, -1e6 + 0.3], [0.0, 2.0])
    expected = special.logsumexp(special.log_softmax([0, 0.3]) - np.exp([0, 2]))
    assert_allclose(mixture.log_prob(head, 0), expected, rtol=1e-6)


def test_logits_give_the_mixture_of_their_softmax():
    with np.errstate(divide="ignore"):
        head = mixture.Mixture.from_logits(NORMAL, np.log(WEIGHTS) + 7, batch().natural_params)
    assert_allclose(head.weights, WEIGHTS)
    assert_allclose(mixture.log_prob(head, 1.0), mixture.log_prob(batch(), 1.0))
    assert_allclose(*(mixture.sample(jax.random.key(0), m, 4000) for m in (head, batch())))
    with pytest.raises(ValueError, match="`logits` must be"):
        mixture.log_prob(mixture.Mixture.from_logits(NORMAL, [0, np.nan], head.natural_params), 1)
