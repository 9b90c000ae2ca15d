"""Families made from families, users' own included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jexpfam as jef
from jexpfam import families

PLAIN = jef.Family(lambda x: x, lambda x: 0.0, lambda eta: -jnp.log(-eta))


def rescale(x):
    return 0.1 * x + 1


def restore(y):
    return (y - 1) / 0.1


@pytest.mark.slow
def test_a_product_carries_args_standard_parameters_and_moments():
    trials = np.array([3, 10])
    pair = jef.product(families.binomial(trials), families.normal(), families.normal())

    @jax.jit
    def describe(pair):
        eta = jef.from_standard(pair, probs_0=0.3, loc_1=1.0, scale_1=2.0, loc_2=0.0, scale_2=1.0)
        log_prob = jef.log_prob(pair, eta, np.array([[[2, 0.5, 0]], [[4, 0.5, 0]]]))
        back = jef.from_mean(pair, jef.to_mean(pair, eta))
        draws = jef.sample(jax.random.key(0), pair, eta, 2000)
        return log_prob, jef.variance(pair, eta), eta - back, draws

    log_prob, variance, error, draws = describe(pair)
    normals = stats.norm.logpdf([0.5, 0], [1, 0], [2, 1]).sum()
    assert_allclose(log_prob, stats.binom.logpmf([[2], [4]], trials, 0.3) + normals)
    assert_allclose(variance, [[0.63, 4, 1], [2.1, 4, 1]])
    assert_allclose(error, 0, atol=1e-14)
    assert_allclose(np.cov(draws[:, 1].T), np.diag(variance[1]), atol=0.4)


def test_a_product_of_three_plain_functions_can_be_solved():
    pair = jef.product(PLAIN, families.poisson())
    assert_allclose(jax.jit(jef.from_mean)(pair, np.array([4.0, 1.0])), [-0.25, 0], atol=1e-14)
    expected = stats.expon.entropy() + stats.poisson(1).entropy()
    assert_allclose(jef.entropy(pair, [-1.0, 0.0]), expected)
    with pytest.raises(ValueError, match="Add a support"):
        jef.entropy(jef.product(PLAIN.replace(log_base_measure=jnp.log), PLAIN), [-1.0, -1.0])


def test_repeated_calls_need_no_new_program():
    def structures(trials):
        base = families.binomial(trials)
        made = jef.product(base, PLAIN), jef.transform(base, rescale, restore)
        return [jax.tree.structure(family) for family in made]

    assert structures(3) == structures(4)


def test_a_decreasing_transform_finds_its_jacobian_and_its_support():
    power = jef.transform(families.exponential(), lambda x: jnp.exp(-x), lambda y: -jnp.log(y))
    y, law = np.array([0.3, 1.5, -1.0]), stats.beta(2.5, 1)
    found = jax.jit(lambda: (jef.log_prob(power, -2.5, y), jef.entropy(power, -2.5)))()
    assert_allclose(found[0], law.logpdf(y))
    assert_allclose(found[1], law.entropy())


@pytest.mark.slow
def test_a_transform_of_counts_has_no_jacobian():
    family, law = jef.transform(families.poisson(), rescale, restore), stats.poisson(np.e)
    y = np.array([rescale(3), 1.35, 0.9])

    @jax.jit
    def describe():
        return jef.log_prob(family, 1.0, y), jef.entropy(family, 1.0), jef.variance(family, 1.0)

    log_prob, entropy, variance = describe()
    assert_allclose(log_prob, [law.logpmf(3), -np.inf, -np.inf])
    assert_allclose([entropy, variance], [law.entropy(), np.e / 100])


def test_a_transform_of_a_finite_family():
    spin = jef.transform(families.bernoulli(), lambda x: 2 * x - 1, lambda y: (y + 1) / 2)
    found = jax.jit(lambda: (jef.log_prob(spin, 1.0, [1, 0]), jef.mean(spin, 1.0)))()
    assert_allclose(found[0], [-np.log1p(np.exp(-1)), -np.inf])
    assert_allclose(found[1], np.tanh(0.5))


def test_rounding_does_not_put_a_transformed_count_off_its_support():
    family = jef.transform(families.categorical(4), lambda x: 0.1 * x - 0.3, lambda y: 10 * y + 3)
    found = jax.jit(jef.log_prob)(family, np.zeros(4), np.array([0.0, -0.1, -0.15, 0.1]))
    assert_allclose(np.exp(found), [0.25, 0.25, 0, 0])


def test_a_transform_of_a_family_whose_support_differs_per_row():
    bounded = jef.Family(
        lambda x, high: x,
        lambda x, high: 0.0,
        lambda eta, high: jnp.log(jnp.expm1(eta * high) / eta),
        args=(np.array([1.0, 3.0]),),
        support=lambda high: jef.supports.interval(0, high),
    )
    found = jax.jit(jef.log_prob)(jef.transform(bounded, rescale, restore), -1.0, 1.2)
    assert_allclose(found, stats.truncexpon.logpdf(1.2, [1, 3], 1, 0.1))


def test_a_transform_of_vectors_excludes_what_only_its_inverse_reaches():
    roots = jef.transform(jef.product(*[families.exponential()] * 2), jnp.sqrt, jnp.square)
    y = np.array([[0.5, 2.0], [-0.5, 2.0]])
    found = jax.jit(jef.log_prob)(roots, np.full(2, -0.5), y)
    assert_allclose(found, stats.rayleigh.logpdf(y).sum(axis=1))


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        jef.product()
    with pytest.raises(TypeError, match="Did you mean to call it"):
        jef.product(families.normal)
    with pytest.raises(ValueError, match="`inverse` must undo `forward`"):
        jef.transform(families.isotropic_normal(2), jnp.sum, jnp.log)
    with pytest.raises(ValueError, match="Pass `log_det_jacobian`"):
        jef.log_prob(jef.transform(families.dirichlet(2), jnp.log, jnp.exp), [1, 1], [-1, -1])
