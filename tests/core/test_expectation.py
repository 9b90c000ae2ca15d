"""Expectations of any function, exact and sampled, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from plain_families import BERNOULLI, NORMAL, POISSON, normal_eta
from scipy import special, stats

import jexpfam as jef
from jexpfam import families, supports

pytestmark = pytest.mark.default_mode

KEY = jax.random.key(0)
REAL, COUNTS = NORMAL.replace(support=supports.real()), POISSON.replace(support=supports.integers())
STANDARD = normal_eta(0.0, 1.0)


def test_each_member_has_its_own_rows():
    def probit(z, sign):
        return jax.scipy.special.ndtr(sign * z)

    loc, scale, signs = np.array([0.5, -30, 2]), np.array([1, 3, 0.01]), [[1], [-1]]
    found = jef.expectation(probit, REAL, normal_eta(loc, scale), signs)
    assert found.dtype == np.float32
    assert_allclose(found, special.ndtr(signs * loc / np.hypot(1, scale)), 1e-6)


@pytest.mark.slow
def test_functions_that_lie_far_from_the_member_or_jump_or_peak():
    def f(x):
        bumps = jax.scipy.stats.norm.pdf(x, 2, np.array([0.01, 1e-3]))
        steps = [jnp.exp(9 * x), x > 0.3, x > 9, (x > 2) & (x < 2.01), jnp.sign(x - 1), 0.0]
        steps += [(x > 3) & (x < 3.02), 1 + ((x > 0.3) & (x < 0.32))]
        return {"bumps": bumps, "steps": jnp.array(steps), "wave": jnp.exp(3j * x)}

    found, tail = jef.expectation(f, REAL, STANDARD), stats.norm.sf
    assert_allclose(found["bumps"], stats.norm.pdf(2, 0, np.hypot(1, [0.01, 1e-3])), 1e-6)
    steps = [np.exp(40.5), tail(0.3), tail(9), tail(2) - tail(2.01), 2 * tail(1) - 1, 0]
    steps += [tail(3) - tail(3.02), 1 + tail(0.3) - tail(0.32)]
    assert_allclose(found["steps"], steps, 1e-6)
    assert_allclose(found["wave"], np.exp(-4.5), 1e-6)


@pytest.mark.slow
def test_logs_at_a_singular_end_and_a_member_far_from_zero():
    shapes = np.array([[0.5, 0.5], [0.01, 0.1]])
    logs = jef.expectation(lambda x: jnp.log(jnp.stack([x, 1 - x])), families.beta(), shapes)
    assert_allclose(logs, special.digamma(shapes) - special.digamma(shapes.sum(1))[:, None], 1e-6)
    far = jef.expectation(lambda x: (x - 1e6) ** 2, families.normal(), normal_eta(1e6, 1e-3))
    assert_allclose(far, 1e-6, 1e-5)


@pytest.mark.slow
def test_a_divergent_or_undefined_mean_is_nan_and_warns():
    with pytest.warns(UserWarning, match="diverges"):
        found = jef.expectation(lambda x: [jnp.exp(x**2), jnp.log(x), x**2], REAL, STANDARD)
    assert_allclose(found, [np.nan, np.nan, 1], 1e-6)


@pytest.mark.slow
def test_exact_gradients_reach_members_rows_and_closures_under_jit_and_vmap():
    def mean(eta, row, closed):
        return jef.expectation(lambda x, row: row * closed**x, COUNTS, eta, row)

    def closed_form(eta, row, closed):
        return row * jnp.exp(jnp.exp(eta) * (closed - 1))

    inputs = jnp.array([[0.0, 2.0], [1.0, -3.0], [0.5, 1.5]])
    found, wanted = (
        jax.jit(jax.vmap(jax.grad(f, (0, 1, 2))))(*inputs) for f in (mean, closed_form)
    )
    assert_allclose(found, wanted, 1e-5)


def test_classes_index_a_table_and_new_data_are_seen_without_compiling(caplog):
    def reward(x, bonus):
        return table[x] + bonus.sum()

    def mean(**options):
        logits, bonuses = np.array([0, -np.inf, 0]), np.ones((2, 4), int)
        classes = families.categorical(3)
        return jef.expectation(reward, classes, logits, bonuses, row_ndims=[1], **options)

    table = jnp.array([1.0, np.nan, 2.0])
    assert_allclose(mean(), [5.5, 5.5])
    table = jnp.array([3.0, 0.0, 5.0])
    with jax.log_compiles():
        assert_allclose(mean(), [8, 8])
    assert "_over_members" not in caplog.text
    assert_allclose(mean(key=KEY), [8, 8], atol=0.15)


def test_what_an_inner_jit_closes_over_is_not_mistaken():
    def mean_with(table):
        lookup = jax.jit(lambda x: table @ jnp.stack([1 - x, x]))
        return jef.expectation(lookup, families.bernoulli(), 0.0)

    assert [mean_with(np.array(table)) for table in ([0.0, 2.0], [4.0, 6.0])] == [1, 5]


def flip(key, eta):
    return jax.random.uniform(key) < jax.nn.sigmoid(eta)


def shifted_noise(key, eta):
    return -eta[0] / (2 * eta[1]) + jax.random.normal(key) * (-2 * eta[1]) ** -0.5


def signed_decay(key, eta):
    """Of `exp(η x − |x|)`. The side jumps with `η`, and the distance moves."""
    side = jnp.where(jax.random.uniform(key) < (1 + eta) / 2, 1, -1)
    return side * jax.random.exponential(jax.random.fold_in(key, 1)) / (1 - side * eta)


COIN = BERNOULLI.replace(sampler=flip)
PAIR = jef.product(families.poisson(), families.normal())
SAMPLED = {
    "poisson": (families.poisson(), 1.0),
    "coin with no support": (COIN, 0.3),
    "own normal": (NORMAL.replace(sampler=shifted_noise), [1.0, -0.5]),
    "branching": (
        jef.Family(
            lambda x: x, lambda x: -abs(x), lambda e: jnp.log(2 / (1 - e**2)), sampler=signed_decay
        ),
        0.2,
    ),
    "bare counts": (COUNTS, 1.0),
    "labelled": (families.bernoulli_normal(1.0), [0.0, 1.0, -1.0]),
    "uniform sphere": (families.von_mises_fisher(3), [0.0, 0.0, 0.0]),
    "uniform angle": (families.von_mises(), [0.0, 0.0]),
    "product": (jef.product(families.poisson(), families.normal(), COIN), [0.0, 1.0, -0.5, 0.0]),
    "transformed": (
        jef.transform(PAIR, jnp.negative, jnp.negative, log_det_jacobian=lambda y: 0.0),
        [0.0, 1.0, -0.5],
    ),
}


@pytest.mark.parametrize("name", slow_if(lambda name: name != "product", SAMPLED))
def test_the_sampled_slope_of_the_mean_statistic_is_the_fisher_information(name):
    family, eta = SAMPLED[name]

    def mean(eta):
        statistic = lambda x: jef.sufficient_statistic(family, x)  # noqa: E731
        return jef.expectation(statistic, family, eta, key=KEY, num_samples=100_000)

    wanted = jef.fisher_information(family, eta)
    assert_allclose(jax.jit(jax.jacrev(mean))(jnp.array(eta)), wanted, 0.04, 0.04)


@pytest.mark.slow
def test_continuous_factors_keep_their_paths_and_two_draws_are_unbiased():
    def slope(key, family, eta, f):
        return jax.grad(lambda e: jef.expectation(f, family, e, key=key, num_samples=2))(eta)

    keys, eta = jax.random.split(KEY, 20_000), jnp.array([0.0, 1.0, -0.5])
    slopes = jax.vmap(lambda key: slope(key, PAIR, eta, lambda x: 100 + x.sum()))(keys)
    assert_allclose(slopes[:, 1], 1, 1e-6)
    assert_allclose(slopes.mean(axis=0), [1, 1, 2], 0.04)
    assert_allclose(slope(KEY, SAMPLED["own normal"][0], eta[1:], lambda x: x)[0], 1, 1e-6)


@pytest.mark.slow
def test_a_sampled_gradient_reaches_args_and_closures():
    def mean(failures, scale):
        family = families.negative_binomial(failures)
        return jef.expectation(lambda x: scale * x, family, np.log(0.5), key=KEY, num_samples=10**5)

    assert_allclose(jax.jit(jax.grad(mean, (0, 1)))(3.0, 2.0), [2, 3], 0.04)


@pytest.mark.slow
def test_a_support_that_moves_with_traced_args():
    def mean_log(least):
        pareto = jef.Family(
            lambda x, least: jnp.log(x),
            lambda x, least: -jnp.log(x),
            lambda eta, least: eta * jnp.log(least) - jnp.log(-eta),
            args=(least,),
            sampler=lambda key, eta, least: least * jnp.exp(jax.random.exponential(key) / -eta),
        )
        return jef.expectation(jnp.log, pareto, -3.0, key=KEY)

    assert_allclose(jax.jit(jax.grad(mean_log))(2.0), 0.5, 1e-5)


def test_refusals():
    def refuses(message, family, eta, *rows, **options):
        with pytest.raises(ValueError, match=message):
            jef.expectation(lambda x, *_: x, family, eta, *rows, **options)

    refuses("Add a support", POISSON, 0.0)
    refuses("Pass a `key`", families.dirichlet(3), np.ones(3))
    refuses("needs a `key`", COUNTS, 0.0, num_samples=5)
    refuses("row_ndims", COUNTS, np.zeros(3), np.ones((3, 2)))
    refuses("different orders", COUNTS, pd.Series([0, 1]), pd.Series([0, 1], index=[1, 0]))
    with pytest.raises(TypeError, match="comes first"):
        jef.expectation(COUNTS, jnp.square, 0.0)
