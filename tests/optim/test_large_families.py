"""Natural gradient where the Fisher matrix cannot be formed, and steps of a bounded KL."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose

import jexpfam as jef
from jexpfam import families, optim

pytestmark = pytest.mark.default_mode


def normals(rng, size):
    family = families.diagonal_normal(size)
    return family, jef.from_standard(
        family, loc=rng.normal(size=(2, size)), scale=rng.uniform(0.1, 2, (2, size))
    )


def concentrations(rng):
    return jnp.asarray(0.05 + 30 * rng.poisson(0.3, (2, 10_000)), float)


def correlated(rng):
    family, roots = families.multivariate_normal(200), rng.normal(size=(2, 200, 400)) / 20
    return family, jef.from_standard(
        family, loc=rng.normal(size=(2, 200)), covariance=roots @ roots.mT
    )


DIRICHLET = families.dirichlet(10_000)
LARGE = {
    "diagonal_normal": lambda rng: normals(rng, 5000),
    "categorical": lambda rng: (
        families.categorical(50_000),
        3 * jnp.asarray(rng.normal(size=(2, 50_000))),
    ),
    "dirichlet": lambda rng: (DIRICHLET, concentrations(rng)),
    "multivariate_normal": correlated,
    "no formula": lambda rng: (
        DIRICHLET.replace(closed_forms=jef.ClosedForms()),
        concentrations(rng),
    ),
    "product": lambda rng: (jef.product(*[families.beta()] * 5000), concentrations(rng)),
}


def step_towards(optimizer, family, eta, target, **extra):
    def step(eta):
        gradient = jax.grad(lambda eta: jef.kl_divergence(family, eta, target).sum())(eta)
        return optimizer.update(gradient, optimizer.init(eta), eta, **extra)

    return jax.jit(step).lower(eta).compile()


@pytest.mark.parametrize("name", slow_if(lambda name: name in ("no formula", "product"), LARGE))
def test_a_step_on_the_kl_goes_straight_to_the_target_in_little_memory(name):
    family, (eta, target) = LARGE[name](np.random.default_rng(0))
    step = step_towards(optim.natural_gradient(family, 0.5), family, eta, target)
    update, state = step(eta)
    error = update - (target - eta) / 2
    error -= error.mean() * (name == "categorical")
    assert np.linalg.norm(error) < 2e-3 * np.linalg.norm(update)
    assert state[0].step_error < 0.05 and state[0].num_dropped == 0
    assert step.memory_analysis().temp_size_in_bytes < 200 * eta.nbytes


@pytest.mark.slow
def test_conjugate_gradients_stop_on_the_error_of_the_step():
    eta, target = concentrations(np.random.default_rng(0))
    errors = []
    for most in (8, 200):
        optimizer = optim.model_natural_gradient(
            DIRICHLET, lambda eta, _: eta, 0.01, 0.0, max_cg_steps=most
        )
        update, state = step_towards(optimizer, DIRICHLET, eta, target, batch=None)(eta)
        error = np.linalg.norm(100 * update - (target - eta)) / np.linalg.norm(target - eta)
        errors.append([error, state[0].step_error, state[0].num_products])
    assert errors[0][0] > 0.3 and errors[0][1] > 0.01
    assert errors[1][0] < 1e-3 and errors[1][2] < 100


def test_each_member_stops_at_the_bound_on_kl():
    family, (eta, target) = normals(np.random.default_rng(0), 3)
    eta = jnp.stack([eta, 1.001 * target, 1e4 * eta])
    update, _ = step_towards(optim.natural_gradient(family, 1.0, max_kl=0.01), family, eta, target)(
        eta
    )
    assert_allclose(update[1], target - eta[1], rtol=1e-3)
    assert_allclose(jef.kl_divergence(family, eta, eta + update)[::2], 0.00995, rtol=0.006)
    assert_allclose(update[0] / (target - eta[0]), update[0, 0] / (target - eta[0])[0], rtol=1e-3)


def test_a_model_stops_at_the_bound_on_its_mean_kl():
    rng, family = np.random.default_rng(0), families.categorical(4)
    X, y, weights = (
        np.float32(rng.normal(size=(50, 3))),
        rng.integers(4, size=50),
        jnp.zeros((3, 4)),
    )
    optimizer = optim.model_natural_gradient(family, lambda w, X: X @ w, 100.0, max_kl=0.02)
    gradient = jax.grad(lambda w: jef.log_loss(family, X @ w, y))(weights)
    update, _ = optimizer.update(gradient, optimizer.init(weights), weights, batch=X)
    assert_allclose(jef.kl_divergence(family, X @ weights, X @ update).mean(), 0.0199, rtol=0.006)
