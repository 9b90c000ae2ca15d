import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import families


def random_machine(size):
    rng = np.random.default_rng(size)
    upper = np.triu(rng.normal(size=(size, size)), 1) / np.sqrt(size)
    return {"bias": rng.normal(size=size) / 2, "couplings": upper + upper.T}


def enumerate_states(bias, couplings):
    x = np.array(list(itertools.product([0.0, 1.0], repeat=len(bias))))
    return x, special.log_softmax(x @ bias + np.sum(x @ couplings * x, axis=1) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 9])
def test_against_a_plain_enumeration(size):
    family, machine = families.boltzmann(size), random_machine(size)
    x, log_probs = enumerate_states(**machine)
    probs, eta = np.exp(log_probs), jef.from_standard(family, **machine)
    statistic = np.asarray(jef.sufficient_statistic(family, x))
    centred = statistic - probs @ statistic
    assert_allclose(jef.log_prob(family, eta, x), log_probs)
    assert_allclose(jef.fisher_information(family, eta), centred.T * probs @ centred, atol=1e-14)
    assert_allclose(jef.entropy(family, eta), -probs @ log_probs)
    assert_allclose(jef.to_standard(family, eta)["couplings"], machine["couplings"])
    assert jef.log_prob(family, eta, np.full(size, 2)) == -np.inf


def test_draws_follow_the_density():
    family, machine = families.boltzmann(9), random_machine(9)
    eta, probs = jef.from_standard(family, **machine), np.exp(enumerate_states(**machine)[1])
    draws = np.asarray(jef.sample(jax.random.key(0), family, eta, (100_000,)), int)
    counts = np.bincount(draws @ 2 ** np.arange(8, -1, -1), minlength=512)
    assert stats.chisquare(counts, 100_000 * probs).pvalue > 0.001


@pytest.mark.slow
def test_twenty_units_against_a_transfer_matrix_in_bounded_memory():
    family, bias, coupling = families.boltzmann(20), np.linspace(-1, 1, 20), 0.7
    eta = jef.from_standard(family, bias=bias, couplings=coupling * np.eye(20, k=1))
    message = np.array([1, np.exp(bias[0])])
    for b in bias[1:]:
        message = message @ np.exp([[0, b], [0, b + coupling]])
    assert_allclose(jef.log_partition(family, eta), np.log(message.sum()))
    fisher = jax.jit(jef.fisher_information).lower(family, eta).compile()
    assert fisher.memory_analysis().temp_size_in_bytes < 100e6


def test_extremes():
    family = families.boltzmann(2)
    assert_allclose(jef.to_mean(family, [-np.inf, 0.0, 1.0]), [0, 0.5, 0])
    entropy = jef.entropy(family, np.float32([30, -30, 0]))
    assert entropy.dtype == np.float32
    assert_allclose(entropy, 2 * 31 * np.exp(-30), rtol=1e-5)


def test_refusals():
    with pytest.raises(ValueError, match=r"24 units.*jexpfam\.energy"):
        families.boltzmann(25)
    with pytest.raises(ValueError, match="symmetric or upper triangular"):
        jef.from_standard(families.boltzmann(2), bias=[0, 0], couplings=[[0, 0], [1, 0]])
