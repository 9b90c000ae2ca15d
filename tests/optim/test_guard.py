import jax.numpy as jnp
import numpy as np
import pytest
from descent import first_update
from jax.scipy.special import gammaln
from numpy.testing import assert_array_equal

import jexpfam as jef
from jexpfam import families, optim


def plain(log_partition, statistic=lambda x: x):
    return jef.Family(statistic, lambda x: 0.0, log_partition)


def log_uniform(rng, shape):
    return 10 ** rng.uniform(-3, 2, shape)


# Each has a sampler of the domain, a test for it, and an `A` that is finite outside.
CASES = {
    "declared": (
        families.gamma(),
        lambda rng: log_uniform(rng, (400, 2)) * [1, -1],
        lambda eta: (eta[:, 0] > 0) & (eta[:, 1] < 0),
    ),
    "chi_squared": (
        plain(lambda eta: gammaln(eta + 1) + (eta + 1) * np.log(2)),
        lambda rng: log_uniform(rng, 400) - 1,
        lambda eta: eta > -1,
    ),
    "beta": (
        plain(lambda eta: gammaln(eta).sum() - gammaln(eta.sum()), lambda x: jnp.stack([x, -x])),
        lambda rng: log_uniform(rng, (400, 2)),
        lambda eta: (eta > 0).all(axis=1),
    ),
    "two_poles": (
        plain(lambda eta: -jnp.log(jnp.cos(eta))),
        lambda rng: rng.uniform(-1.5, 1.5, 400) * rng.integers(0, 2, 400),
        lambda eta: np.abs(eta) < np.pi / 2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float64") for name in CASES), ("chi_squared", "float32")]
)
def test_only_steps_that_would_leave_are_shortened(name, dtype):
    family, draw, contains = CASES[name]
    rng = np.random.default_rng(0)
    eta = draw(rng).astype(dtype)
    wild = rng.normal(size=eta.shape) * log_uniform(rng, eta.shape)
    step = np.concatenate([(draw(rng) - eta)[:100], wild[100:]]).astype(dtype)
    found = np.asarray(first_update(optim.keep_in_domain(family), step, eta))
    inside = contains(eta + step)
    assert 50 < inside.sum() < 350
    assert_array_equal(found[inside], step[inside])
    assert contains(eta + 2 * found)[~inside].all()
    assert not contains(eta + 4 * found)[~inside].any()


def test_a_long_step_with_no_pole_in_the_way_is_left_alone():
    step = np.array([200.0, -5000.0, 0.0])
    assert_array_equal(first_update(optim.keep_in_domain(plain(jnp.exp)), step, np.zeros(3)), step)


def test_overflow_is_shortened_and_nan_is_passed_on():
    step = np.array([1e4, np.inf, np.nan, 1.0])
    found = first_update(optim.keep_in_domain(families.poisson()), step, np.zeros(4))
    assert (found[:2] > 100).all() and np.isfinite(np.exp(found[:2])).all()
    assert_array_equal(found[2:], step[2:])
