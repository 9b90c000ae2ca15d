"""A built-in family gives what its three functions give, whatever its optional fields."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from registry import CASES, stripped

import jexpfam as jef


def assert_agree(derive, bare, case):
    eta, x = np.asarray(case.eta), np.asarray(case.x)
    operands = eta, np.roll(eta, 1, axis=0), x
    found, expected = (jax.jit(derive)(family, *operands) for family in (bare, case.family))
    for name, value in expected.items():
        assert not np.isnan(value).any(), name
        assert_allclose(found[name], value, rtol=1e-7, atol=1e-9, err_msg=name)
    return expected


def direct(family, eta, other, x):
    """What needs no support, and a built-in may compute by a formula of its own."""
    return {
        "in_domain": jef.in_domain(family, eta),
        "log_partition": jef.log_partition(family, eta),
        "log_prob": jef.log_prob(family, eta, x),
        "score": jef.score(family, eta, x),
        "to_mean": jef.to_mean(family, eta),
        "fisher_information": jef.fisher_information(family, eta),
        "fisher_vector_product": jef.fisher_vector_product(family, eta, other),
        "kl_divergence": jef.kl_divergence(family, eta, other),
    }


def compound(family, eta, other, x):
    """All else that needs no support."""
    mu, estimate = jef.to_mean(family, eta), jef.fit(family, x)
    return {
        "cumulant": jef.cumulant(family, eta, 3),
        "log_loss": jef.log_loss(family, eta, x),
        "expected_log_loss": jef.expected_log_loss(family, other, mu),
        "renyi_divergence": jef.renyi_divergence(family, eta, other, 0.3),
        "hellinger_distance": jef.hellinger_distance(family, eta, other),
        "chernoff_information": jef.chernoff_information(family, eta, other),
        "convex_dual": jef.convex_dual(family, mu),
        "dual_divergence": jef.dual_divergence(family, mu, jnp.roll(mu, 1, axis=0)),
        "log_prob_mean": jef.log_prob_mean(family, mu, x),
        "fisher_information_mean": jef.fisher_information_mean(family, mu),
        "fit": jef.to_mean(family, estimate.natural_params),
        "log_likelihood": estimate.log_likelihood,
    }


def integrated(family, eta, other, x):
    """What is summed or integrated over the support."""
    return {
        "entropy": jef.entropy(family, eta),
        "cross_entropy": jef.cross_entropy(family, eta, other),
        "mean": jef.mean(family, eta),
        "variance": jef.variance(family, eta),
        "quantile": jef.quantile(family, eta, 0.3),
        "log_cdf": jef.log_cdf(family, eta, x),
        "log_survival": jef.log_survival(family, eta, x),
    }


@pytest.mark.parametrize("name", slow_if(lambda name: name != "poisson", CASES))
def test_direct(name):
    family, bare = CASES[name].family, stripped(CASES[name].family)
    mu = assert_agree(direct, bare, CASES[name])["to_mean"]
    # Where `A` is an integral, the solver needs the support to keep off the edge of the domain.
    if name not in ("conway_maxwell_poisson", "generalized_inverse_gaussian"):
        # Through the mean again, since a family that is not minimal has many answers.
        assert_allclose(jef.to_mean(family, jef.from_mean(bare, mu)), mu, rtol=1e-7, atol=1e-9)


# Each takes long to compile, so one family stands for those with a frame, and one for the rest.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "poisson"])
def test_compound(name):
    assert_agree(compound, stripped(CASES[name].family), CASES[name])


# For the other families, `test_catalogue.py` and `test_tails.py` compare these with oracles.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gamma", "poisson"])
def test_integrated(name):
    family = CASES[name].family
    assert_agree(integrated, stripped(family, support=family.support), CASES[name])
