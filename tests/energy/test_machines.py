import itertools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import energy

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
UPPER = np.triu(RNG.normal(size=(5, 5)), 1)
VISIBLE = energy.BoltzmannMachine(RNG.normal(size=5) / 2, UPPER + UPPER.T)
WEIGHTS = 2 * RNG.normal(size=(5, 3))
RESTRICTED = energy.RestrictedBoltzmannMachine(-WEIGHTS.sum(1) / 2, -WEIGHTS.sum(0) / 3, WEIGHTS)
BOTH = pytest.mark.parametrize("machine", [VISIBLE, RESTRICTED], ids=["visible", "restricted"])


def corners(size):
    return np.array(list(itertools.product([0.0, 1.0], repeat=size)))


def log_weights(machine):
    """For each visible state, from the joint density."""
    x, m = corners(5), jax.tree.map(np.asarray, machine)
    if isinstance(machine, energy.BoltzmannMachine):
        return x @ m.bias + np.sum(x @ m.couplings * x, axis=1) / 2
    h = corners(len(m.hidden_bias))
    joint = (x @ m.visible_bias)[:, None] + h @ m.hidden_bias + x @ m.weights @ h.T
    return special.logsumexp(joint, axis=1)


def exact_draws(machine, count):
    return np.random.default_rng(1).choice(
        corners(5), count, p=special.softmax(log_weights(machine))
    )


@pytest.mark.slow
@BOTH
def test_density_and_log_partitions(machine):
    expected = special.logsumexp(log_weights(machine))
    assert_allclose(jax.jit(type(machine).log_density)(machine, corners(5)), log_weights(machine))
    assert_allclose(machine.exact_log_partition(), expected)
    result = energy.estimate_log_partition(KEY, machine, num_chains=2000, num_steps=100)
    assert abs(result.log_partition - expected) < 3 * result.std_error < 0.01


@BOTH
def test_gibbs_chains_reach_the_model(machine):
    draws = np.asarray(energy.sample(KEY, machine, 2000, num_steps=100), int)
    counts = np.bincount(draws @ 2 ** np.arange(4, -1, -1), minlength=32)
    assert stats.chisquare(counts, 2000 * special.softmax(log_weights(machine))).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"persistent": False, "num_steps": 3}], ids=["pcd", "cd"])
def test_stochastic_fit_approaches_the_exact_one(options):
    x, family = exact_draws(VISIBLE, 2000), jef.families.boltzmann(5)
    exact = jef.to_standard(family, jef.fit(family, x).natural_params)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 3000))
    result = energy.fit_boltzmann(KEY, x > 0, optimizer, batch_size=400, num_epochs=600, **options)
    for name, value in exact.items():
        assert_allclose(getattr(result.params, name), value, atol=0.06)


@pytest.mark.slow
@pytest.mark.default_mode
def test_restricted_fit_reaches_the_likelihood_of_the_truth_in_float32():
    x = exact_draws(RESTRICTED, 2000).astype(np.float32)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 3000))
    fitted = energy.fit_rbm(KEY, x, 4, optimizer, batch_size=200, num_epochs=300).params
    index = (x @ 2 ** np.arange(4, -1, -1)).astype(int)
    found, true = (special.log_softmax(log_weights(m))[index].mean() for m in (fitted, RESTRICTED))
    independent = -stats.bernoulli(x.mean(axis=0)).entropy().sum()
    assert fitted.weights.dtype == np.float32
    assert independent + 0.05 < true < found + 0.003


def test_a_machine_prints_as_its_shapes():
    assert repr(VISIBLE) == "BoltzmannMachine(bias=float64[5], couplings=float64[5, 5])"


def test_refusals():
    options = {"optimizer": optax.sgd(0.1), "batch_size": 2, "num_epochs": 1}
    with pytest.raises(ValueError, match=r"`x` must be 0 or 1.*\(1, 0\) it is -1"):
        energy.fit_boltzmann(KEY, [[0, 1], [-1, 1]], **options)
    with pytest.raises(ValueError, match=r"shape \(N, units\)"):
        energy.fit_boltzmann(KEY, [0, 1], **options)
    with pytest.raises(ValueError, match="with 2 hidden units"):
        energy.fit_rbm(KEY, [[0, 1], [1, 1]], 2, init=RESTRICTED, **options)
    with pytest.raises(ValueError, match="must hold 5 units"):
        VISIBLE.log_density([0, 1])
    with pytest.raises(ValueError, match=r"`couplings` must have shape \[5, 5\]"):
        energy.sample(KEY, energy.BoltzmannMachine(VISIBLE.bias, np.zeros(5)), 1)
    with pytest.raises(TypeError, match="`key` must be a PRNG key"):
        energy.sample(0, VISIBLE, 1)
    with pytest.raises(TypeError, match="`params` of its result"):
        energy.sample(KEY, {}, 1)
    with pytest.raises(ValueError, match="estimate_log_partition"):
        energy.BoltzmannMachine(np.zeros(25), np.zeros((25, 25))).exact_log_partition()


def test_spins_are_not_states():
    with pytest.raises(ValueError, match="`x` must be 0 or 1"):
        VISIBLE.log_density([1, -1, 1, -1, 1])
