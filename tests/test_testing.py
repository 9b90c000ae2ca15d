import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jexpfam as jef
from jexpfam import ClosedForms, Parameterization, supports
from jexpfam.testing import check_family

# Sums compile far faster than integrals, so most faults are planted in a coin.
COIN = jef.Family(
    lambda x: x, lambda x: 0.0, lambda eta: jnp.log1p(jnp.exp(eta)), support=supports.integers(0, 1)
)
RAYLEIGH = jef.Family(lambda x: x**2, jnp.log, lambda eta: -jnp.log(-2 * eta))


def flip(key, eta):
    return jax.random.bernoulli(key, jax.nn.sigmoid(eta))


FAULTS = {
    "not convex.*sign": {"log_partition": lambda eta: -COIN.log_partition(eta)},
    "add -0.25 to `log_partition`": {"log_partition": lambda eta: COIN.log_partition(eta) + 0.25},
    "its gradient is": {"log_partition": jnp.exp},
    "its gradient.*A sign": {
        "log_partition": lambda eta: COIN.log_partition(eta) - 2 * eta * jax.nn.sigmoid(0.7)
    },
    "outside the domain": {"log_partition": lambda eta: -jnp.log(-eta)},
    "derivatives.*not finite": {
        "log_partition": lambda eta: jnp.where(eta > 0, eta**2, jnp.sqrt(-eta))
    },
    "must return a scalar": {"log_base_measure": lambda x: jnp.zeros(2)},
    "not traceable": {"log_partition": lambda eta: eta if eta > 0 else -eta},
    "`domain` is false": {"domain": lambda eta: eta < 0},
    "`interior_point` is outside": {"domain": lambda eta: eta > 0, "interior_point": -1.0},
    "`sampler` disagrees": {"sampler": lambda key, eta: flip(key, -eta), "interior_point": 0},
    "off the support": {"sampler": lambda key, eta: 2 * flip(key, eta), "interior_point": 0},
    "`sampler` is not traceable": {"sampler": lambda key, eta: jnp.ones(2), "interior_point": 0},
    "closed_forms.entropy": {"closed_forms": ClosedForms(entropy=jnp.exp)},
    "closed_forms.variance": {"closed_forms": ClosedForms(variance=jax.nn.sigmoid)},
    "closed_forms.from_mean": {"closed_forms": ClosedForms(from_mean=jnp.log)},
    "closed_forms.log_prob": {"closed_forms": ClosedForms(log_prob=lambda eta, x: eta * x)},
    "round trip": {
        "standard": Parameterization(lambda eta: {"odds": jnp.exp(eta)}, lambda odds: odds)
    },
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(AssertionError, match=message):
        check_family(dataclasses.replace(COIN, **FAULTS[message]), 0.7)


def test_a_sound_family_passes_on_a_batch():
    family = dataclasses.replace(COIN, sampler=flip, interior_point=0)
    report = check_family(family, [-15.0, 0.0, 3.0])
    assert {"normalisation", "sampler"} <= set(report.passed) and not report.skipped


def test_without_a_support_it_says_what_it_could_not_check():
    assert "normalisation, since the family names no support" in repr(check_family(RAYLEIGH, -0.5))


def test_integrals_find_a_wrong_constant_and_a_divergence():
    family = jef.Family(
        lambda x, c: x**2,
        lambda x, c: jnp.log(x),
        lambda eta, c: -jnp.log(c * jnp.abs(eta)),
        args=(2.0,),
        support=supports.positive(),
    )
    assert "normalisation" in check_family(family, -0.5).passed
    with pytest.raises(AssertionError, match=r"add -0\.6931472 to"):
        check_family(dataclasses.replace(family, args=(1.0,)), -0.5)
    with pytest.raises(AssertionError, match="no finite integral"):
        check_family(family, 0.5)
