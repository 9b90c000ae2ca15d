"""Models that the caller writes: a normal, as if its log partition were unknown."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jexpfam as jef
from jexpfam import energy

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def log_density(params, x):
    return -0.5 * ((x - params["loc"]) / jnp.exp(params["log_scale"])) ** 2


def metropolis(key, params, x):
    step, threshold = jax.random.logistic(key, (2,), x.dtype)
    gain = log_density(params, x + step) - log_density(params, x)
    return jnp.where(gain > threshold, x + step, x)  # Barker's rule


def test_gradient_is_data_minus_model():
    data, samples, params = RNG.normal(size=5), RNG.normal(size=7), {"loc": 1.0, "log_scale": 0.0}
    found = jax.jit(energy.log_likelihood_gradient, static_argnums=0)(
        log_density, params, data, samples
    )
    assert_allclose(found["loc"], data.mean() - samples.mean())
    assert_allclose(found["log_scale"], np.mean((data - 1) ** 2) - np.mean((samples - 1) ** 2))


def test_fit_approaches_maximum_likelihood():
    data, start = RNG.normal(3, 0.5, 1000), {"loc": 0.0, "log_scale": 0.0}
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1000))
    options = {"batch_size": 200, "num_epochs": 200, "num_steps": 5}
    result = energy.fit(KEY, log_density, metropolis, start, data, optimizer, **options)
    found = result.params["loc"], np.exp(result.params["log_scale"])
    assert_allclose(found, [data.mean(), data.std()], atol=0.02)
    assert result.state.shape == (200,) and abs(result.state.mean() - 3) < 0.15


def test_annealing_finds_the_log_partition_and_owns_up_when_it_cannot():
    def anneal(loc):
        return energy.annealed_importance_sampling(
            KEY,
            log_density,
            metropolis,
            {"loc": loc, "log_scale": -1.0},
            base_params={"loc": 0.0, "log_scale": 0.0},
            base_samples=np.random.default_rng(1).normal(size=500),
            base_log_partition=np.log(2 * np.pi) / 2,
            num_steps=300,
        )

    result = anneal(1.0)
    assert result.converged and "status=CONVERGED" in repr(result)
    assert abs(result.log_partition - (np.log(2 * np.pi) / 2 - 1)) < 3 * result.std_error < 0.06
    with pytest.warns(jef.ConvergenceWarning, match="Raise `num_steps`"):
        assert anneal(50.0).status == jef.Status.MAX_STEPS
    with pytest.warns(jef.ConvergenceWarning, match="not finite"):
        anneal(np.nan)


def test_refusals():
    with pytest.raises(ValueError, match="pass the data and the chains as floats"):
        energy.run_chains(KEY, lambda key, params, x: x + 0.5, None, [1, 2])
    with pytest.raises(ValueError, match="must return a scalar"):
        energy.contrastive_loss(lambda w, x: w * x, 1.0, np.ones((3, 2)), np.ones((3, 2)))
    options = {"batch_size": 1, "num_epochs": 1, "persistent": False, "chains": [1.0]}
    with pytest.raises(ValueError, match="persistent=True"):
        energy.fit(KEY, log_density, metropolis, {}, [1.0], optax.sgd(0.1), **options)
