"""Arrays of independent observations agree with their entries."""

import jax
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from registry import CASES
from scipy import stats

import jexpfam as jef
from jexpfam import bayes, families
from jexpfam.core._family import origin_of

KEY = jax.random.key(0)
NAMES = ["normal", "binomial", "dirichlet", "categorical", "multivariate_normal", "pareto"]


@pytest.mark.parametrize("name", slow_if(lambda name: name != "normal", NAMES))
def test_quantities_are_those_of_the_entries(name):
    case = CASES[name]
    family = jef.independent(case.family, (1, 3))

    @jax.jit
    def derive(params, x):
        eta = jef.from_standard(family, **params)
        free = jef.from_unconstrained(family, jef.to_unconstrained(family, eta))
        draws = jef.sample(KEY, family, eta, 5)
        found = [jef.log_prob(family, eta, x), jef.entropy(family, eta), jef.mean(family, eta)]
        return eta, free, jef.to_standard(family, eta), jef.log_prob(family, eta, draws), found

    params = {key: np.asarray(value)[None] for key, value in case.params.items()}
    eta, free, standard, of_draws, found = derive(params, np.asarray(case.x)[None])
    assert_allclose([eta, free], [case.eta.ravel()] * 2, atol=1e-12)
    for key, value in params.items():
        assert_allclose(standard[key], value, atol=1e-12, strict=True)
    assert of_draws.shape == (5,) and np.isfinite(of_draws).all()
    assert_allclose(found[:2], [case.expected("log_prob").sum(), case.expected("entropy").sum()])
    assert_allclose(found[2], case.expected("mean")[None], atol=1e-12)


def test_args_run_over_the_entries_and_then_over_rows():
    trials = np.array([[[1, 5, 9]], [[2, 2, 3]]])
    family = jef.independent(families.binomial(trials), (2, 3))
    assert family.batch_shape == (2,) and family.event_shape == (2, 3)
    x = np.array([[1, 2, 3], [0, 1, 0]])
    expected = stats.binom.logpmf(x, trials, 0.5).sum(axis=(1, 2))
    assert_allclose(jef.log_prob(family, np.zeros(6), x), expected)
    assert_allclose(
        np.isfinite(jef.log_prob(family, np.zeros(6), x + np.array([0, 1, 0]))), [True, False]
    )
    with pytest.raises(ValueError, match="must broadcast to `shape`"):
        jef.independent(families.binomial([1, 2]), (2, 3))


def test_a_fit_and_a_prior_treat_each_entry_alone():
    family = jef.independent(families.poisson(), (2, 2))
    x = np.random.default_rng(0).poisson(3, (20, 2, 2))
    estimate = jef.fit(family, x)
    assert_allclose(jef.to_standard(family, estimate.natural_params)["rate"], x.mean(axis=0))
    assert_allclose(estimate.std_errors, x.sum(axis=0).ravel() ** -0.5)
    posterior = bayes.update(bayes.Prior(family, np.ones(4), np.ones(())), x)
    assert_allclose(posterior.mean_params, (x.sum(axis=0).ravel() + 1) / 21)


def test_the_program_does_not_grow_with_the_shape():
    def size(shape):
        family = jef.independent(families.normal(), shape)

        def loss(loc):
            eta = jef.from_standard(family, loc=loc, scale=loc)
            return jef.log_prob(family, eta, jef.sample(KEY, family, eta))

        return jax.jit(loss).lower(np.ones(shape)).as_text().count("\n")

    assert size((300, 200)) == size((30, 20))


def test_equal_calls_give_equal_families_with_a_plain_origin():
    first, second = (jef.independent(families.binomial(3), shape) for shape in (4, [4]))
    assert first == second != jef.independent(families.binomial(3), (2, 2))
    assert "function" not in repr(origin_of(first))
