"""A family knows what it is, and a changed one keeps no formula of the old."""

import dataclasses
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import plain_families as plain
import pytest
from numpy.testing import assert_allclose
from registry import CASES
from scipy import stats

import jexpfam as jef
from jexpfam import families, supports

POISSON = families.poisson()
DOUBLED = {
    "log_partition": lambda eta: 2 * jnp.exp(eta),
    "log_base_measure": lambda x: x * jnp.log(2.0) + POISSON.log_base_measure(x),
}
REPLACE = pytest.mark.parametrize("replace", [jef.Family.replace, dataclasses.replace])
CALLS = """[
    families.poisson(), families.binomial(3), families.binomial(4), families.categorical(3),
    families.categorical(4), families.poisson().replace(name="visits"),
    families.multivariate_normal_known_covariance([[2.0]]), families.conway_maxwell_poisson(),
    jef.product(families.normal(), families.gamma()),
    jef.product(families.gamma(), families.normal()), glm.poisson(), glm.poisson("sqrt"),
    glm.gamma(), glm.softmax(3), glm.softmax(4), glm.negative_binomial(),
    glm.gaussian_location_scale(), glm.Response(families.exponential(), "log"),
]"""


NAMES = {"jax": jax, "jef": jef, "families": families, "glm": jef.glm}


def test_objects_are_equal_exactly_when_the_same_call_made_them():
    first, second = eval(CALLS, NAMES), eval(CALLS, NAMES)
    assert [[a == b for b in second] for a in first] == np.eye(len(first), dtype=bool).tolist()
    assert list(map(hash, first)) == list(map(hash, second))


def test_the_record_is_the_same_in_another_process():
    show = f"[str(jax.tree.structure(made)) for made in {CALLS}]"
    code = f"import jax, jexpfam as jef; from jexpfam import families, glm; print(ascii({show}))"
    there = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert there.stdout.strip() == ascii(eval(show, NAMES)) and " at 0x" not in there.stdout


def test_every_built_in_records_its_own_constructor():
    for case in CASES.values():
        assert f"'families.{case.family.name}'" in str(jax.tree.structure(case.family))


def test_equal_families_share_a_trace_though_their_functions_are_new():
    from jexpfam.core.combinators import _product, _transform

    def make():
        _product._product.cache_clear()
        _transform._transform.cache_clear()
        return jef.product(jef.transform(families.normal(), jnp.exp, jnp.log), POISSON)

    chex.clear_trace_counter()
    function = jax.jit(chex.assert_max_traces(lambda family: len(family.args), n=1))
    first, second = make(), make()
    assert first.log_partition is not second.log_partition and first == second
    assert function(first) == function(second)


@pytest.mark.slow
@REPLACE
def test_new_functions_drop_the_old_formulas(replace):
    family, oracle = replace(POISSON, **DOUBLED), stats.poisson(2)

    @jax.jit
    def derived(eta):
        draws = jef.sample(jax.random.key(0), family, eta, 4000)
        exact = jef.mean(family, eta), jef.log_prob(family, eta, 1), jef.from_mean(family, 2 + eta)
        return exact, draws.mean()

    exact, sampled = derived(0.0)
    assert_allclose(exact, [2, oracle.logpmf(1), 0], atol=1e-8)
    assert_allclose(sampled, 2, atol=0.1)
    with pytest.raises(ValueError, match="no standard parameters"):
        jef.to_standard(family, 0.0)


@REPLACE
def test_a_formula_given_with_the_change_is_kept_and_those_beside_it_are_not(replace):
    forms = jef.ClosedForms(variance=DOUBLED["log_partition"])
    assert replace(POISSON, closed_forms=forms, **DOUBLED).closed_forms == forms
    carried = dataclasses.replace(POISSON.closed_forms, variance=forms.variance)
    assert dataclasses.replace(POISSON, closed_forms=carried, **DOUBLED).closed_forms == forms


@REPLACE
def test_a_new_statistic_keeps_what_speaks_only_of_the_log_partition(replace):
    old = families.exponential()
    family = replace(
        old, sufficient_statistic=jnp.square, log_base_measure=lambda x: jnp.log(2 * x)
    )
    kept = {name: getattr(old.closed_forms, name) for name in ("from_mean", "kl_divergence")}
    assert family.closed_forms == jef.ClosedForms(**kept)
    assert (family.domain, family.standard, family.sampler) == (old.domain, old.standard, None)


@REPLACE
def test_other_changes_keep_everything(replace):
    assert replace(families.binomial(3), args=(4,)) == families.binomial(4)
    assert replace(POISSON, name="visits").closed_forms == POISSON.closed_forms
    assert replace(POISSON, log_partition=POISSON.log_partition) == POISSON


@REPLACE
def test_a_summed_log_partition_is_summed_anew(replace):
    die = jef.Family.from_support(lambda x: x, None, supports.integers(1, 6))
    changed = replace(die, support=supports.integers(1, 4)), replace(die, log_base_measure=jnp.log)
    assert_allclose([jef.log_partition(family, 0.0) for family in changed], np.log([4, 21]))


def test_a_transform_of_a_product_keeps_certain_outcomes():
    shifted = jef.transform(
        jef.product(*[families.bernoulli()] * 2), jnp.add, jnp.subtract, args=(1.0,)
    )
    assert_allclose(jef.kl_divergence(shifted, [np.inf, 0], [0.0, 0.0]), np.log(2))


@pytest.mark.parametrize(
    ("family", "support"),
    [
        (families.poisson(), supports.integers(1)),
        (families.exponential(), supports.real()),
        (families.binomial(5), supports.finite([0, 1, 5])),
        (families.dirichlet(3), supports.sphere()),
        (plain.POISSON, supports.integers(1)),
        (plain.POISSON, supports.positive()),
        (plain.NORMAL, supports.positive()),
        (plain.GAMMA, supports.real()),
        (plain.EXPONENTIAL, supports.real()),
        (plain.POISSON, supports.integers(0, 100)),
        (families.half_normal(), supports.real()),
        (families.binomial([5, 10]), supports.integers(0, 5)),
    ],
)
def test_a_support_that_the_old_log_partition_does_not_fit_is_refused(family, support):
    with pytest.raises(ValueError, match="truncate"):
        family.replace(support=support)


def test_the_same_set_in_other_words_is_a_support():
    listed = families.binomial(5).replace(support=supports.finite(range(6)))
    assert_allclose(jnp.exp(jef.log_prob(listed, 0.3, jnp.arange(-1, 8))).sum(), 1)
    for family, support in (
        (plain.CATEGORICAL, supports.integers(0, 3)),
        (plain.with_exposure(1e6), supports.integers()),
        (families.von_mises(), supports.interval(0, 2 * np.pi)),
    ):
        assert family.replace(support=support).support == support
