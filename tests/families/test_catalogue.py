"""Every family against its oracle, and against its own three functions."""

import jax
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from registry import CASES, is_real_scalar, stripped

import jexpfam as jef

each_family = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
COMMON = {"bernoulli", "categorical", "poisson", "exponential", "gamma", "normal"}


def test_the_registry_has_every_family():
    assert set(CASES) == set(jef.families.__all__) - {"boltzmann"}


@jax.jit
def describe(family, params, x):
    eta = jef.from_standard(family, **params)
    return {
        "eta": eta,
        "standard": jef.to_standard(family, eta),
        "log_prob": jef.log_prob(family, eta, x),
        "bare_log_prob": jef.log_prob(stripped(family), eta, x),
        "entropy": jef.entropy(family, eta),
        "mean": jef.mean(family, eta),
        "variance": jef.variance(family, eta),
    }


@pytest.mark.parametrize("name", slow_if(lambda name: name not in COMMON, CASES))
def test_against_the_oracle(name):
    case = CASES[name]
    params = {name: np.asarray(value) for name, value in case.params.items()}
    found = describe(case.family, params, np.asarray(case.x))
    for quantity in ("log_prob", "entropy", "mean", "variance"):
        expected = case.expected(quantity)
        assert_allclose(found[quantity], expected, rtol=1e-9, atol=1e-13, err_msg=quantity)
    assert_allclose(found["bare_log_prob"], case.expected("log_prob"), rtol=1e-9)
    for name, value in params.items():
        assert_allclose(found["standard"][name], value, rtol=1e-12, atol=1e-14)

    family = case.family
    report = jef.testing.check_family(family, found["eta"])
    assert {"convexity", "standard parameters"} <= set(report.passed)
    assert ("sampler" in report.passed) == (family.sampler is not None)
    # Of the vectors only the chain's are summed. The oracle's density, above, confirms the others.
    assert ("normalisation" in report.passed) == (is_real_scalar(case) or family.name == "chain")


@pytest.mark.slow
@each_family
def test_float32_stays_float32(case):
    def quantities(params, x):
        family = case.family
        eta = jef.from_standard(family, **params)
        moments = [f(family, eta) for f in (jef.entropy, jef.mean, jef.variance, jef.to_mean)]
        draws = jef.sample(jax.random.key(0), family, eta)
        return eta, jef.log_prob(family, eta, x), moments, draws

    params = {
        name: np.asarray(value, np.complex64 if np.iscomplexobj(value) else np.float32)
        for name, value in case.params.items()
    }
    results = jax.tree.leaves(jax.eval_shape(quantities, params, np.asarray(case.x)))
    assert {str(result.dtype) for result in results} <= {"float32", "complex64", "int64"}


@pytest.mark.parametrize(
    ("factory", "first", "second"),
    [
        (jef.families.binomial, (3,), (5,)),
        (jef.families.multinomial, (3, 4), (5, 4)),
        (jef.families.pareto, (1.0,), (2.0,)),
        (jef.families.weibull, (1.0,), (2.0,)),
        (jef.families.diagonal_normal, (4,), (4,)),
        (jef.families.inverse_wishart, (3,), (3,)),
        (jef.families.conway_maxwell_poisson, (), ()),
    ],
)
def test_another_call_of_a_factory_needs_no_new_program(factory, first, second):
    assert jax.tree.structure(factory(*first)) == jax.tree.structure(factory(*second))
