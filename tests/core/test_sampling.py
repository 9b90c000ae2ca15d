import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from marks import slow_if
from numpy.testing import assert_allclose, assert_array_equal

import jexpfam as jef
from jexpfam import bayes, energy, families, mixture, optim

KEY = jax.random.key(0)


def test_per_row_args_get_independent_draws_of_the_input_precision():
    family = families.normal_known_scale([1.0, 10.0])
    draws = jef.sample(KEY, family, np.zeros((3, 1), np.float32), (4000,))
    assert draws.shape == (4000, 3, 2) and draws.dtype == np.float32
    assert_allclose(draws.std(0), np.tile([1, 10], (3, 1)), rtol=0.05)
    assert_allclose(np.corrcoef(draws.reshape(4000, 6).T), np.eye(6), atol=0.06)


def test_classes_are_indices_and_raw_keys_work():
    family, eta = families.categorical(3), np.log([0.25, 0.75, 1e-300])
    draws = jef.sample(KEY, family, eta, 4000)
    assert_allclose(np.bincount(draws) / 4000, [0.25, 0.75], atol=0.03)
    assert_array_equal(draws, jef.sample(jax.random.PRNGKey(0), family, eta, 4000))


def test_outside_the_domain_a_real_draw_is_nan():
    draws = jef.sample(KEY, families.exponential(), [-1.0, 1.0])
    assert draws[0] > 0 and np.isnan(draws[1])


@pytest.mark.parametrize("eta", [0.5, -1e-30], ids=["outside", "overflow"])
def test_a_failed_count_raises_or_is_marked(eta):
    family = families.geometric()
    with pytest.raises(ValueError, match=r"at index \(1,\) is outside the domain"):
        jef.sample(KEY, family, [-1.0, eta])
    draws = jax.jit(jef.sample)(KEY, family, jnp.array([-1.0, eta]))
    assert draws[0] >= 0 and draws[1] == np.iinfo(draws.dtype).min


def test_bad_arguments_are_named():
    family = families.exponential()
    with pytest.raises(TypeError, match="PRNG key"):
        jef.sample(0, family, -1.0)
    with pytest.raises(ValueError, match="single key"):
        jef.sample(jax.random.split(KEY), family, -1.0)
    with pytest.raises(ValueError, match="sample_shape"):
        jef.sample(KEY, family, -1.0, -2)
    with pytest.raises(ValueError, match="do not broadcast"):
        jef.sample(KEY, families.binomial([1, 2]), np.zeros(3))
    with pytest.raises(ValueError, match="one observation of shape"):
        jef.sample(KEY, dataclasses.replace(family, sampler=lambda key, eta: jnp.ones(2)), -1.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_key_gives_each_member_the_draw_that_jax_would(dtype):
    keys = jax.random.split(KEY, 200)
    draws = jef.sample(KEY, families.normal(), dtype([0, -0.5]), (50, 4))
    expected = jax.vmap(lambda key: jax.random.normal(key, (), dtype))(keys)
    assert_allclose(draws.ravel(), expected, atol=300 * np.finfo(dtype).eps)


# A float32 uniform of `jax.random` is 0 for the first seed, and its largest for the second.
@pytest.mark.default_mode
def test_the_ends_of_the_uniform_are_not_mistaken_for_rare_events():
    keys = jax.vmap(jax.random.key)(np.int32([780233, 20192286]))
    assert_array_equal(jax.vmap(jax.random.uniform)(keys), [0, 1 - 2.0**-23])

    def draws(family, *members):
        def one(key, eta):
            return family.sampler(key, eta, *family.args)

        return jax.jit(jax.vmap(jax.vmap(one, (0, None)), (None, 0)))(keys, np.float32(members))

    assert_array_equal(
        draws(families.bernoulli(), -25, 25, -15, 15), [[0, 0], [1, 1], [1, 0], [1, 0]]
    )
    # The second key's level is 1.2e-8, where a running sum in float32 is all rounding.
    assert_array_equal(draws(families.poisson(), -25, -17, 0, np.log(9))[:, 1], [0, 1, 10, 30])
    assert np.all(draws(families.continuous_bernoulli(), 1e4) > 0.99)
    assert_allclose(draws(families.exponential(), -1)[0], [481.5 / 2**32, 18.22], 0.01)


def _by_rejection(key, eta):
    """An exponential draw from a user's own loop, which stalls if lanes share a key."""

    def again(state):
        key, subkey = jax.random.split(state[0])
        return key, jax.random.uniform(subkey), state[2] + 1

    def searching(state):
        return (state[1] > 0.1) & (state[2] < 500)

    level = jax.lax.while_loop(searching, again, (key, 1.0, 0))[1]
    return jnp.log(10 * level) / eta


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_keys_of_other_generators(impl):
    family = families.exponential().replace(sampler=_by_rejection)
    with jax.default_prng_impl(impl):
        keys = jax.random.split(jax.random.key(0), 3)
        draws = jax.vmap(lambda key: jef.sample(key, family, -1.0, 4000))(keys)
        assert_array_equal(draws[2], jef.sample(jax.random.key_data(keys[2]), family, -1.0, 4000))
    assert draws.min() > 0
    assert_allclose([draws.mean(1), draws.std(1)], 1, 0.1)
    assert_allclose(np.corrcoef(draws), np.eye(3), atol=0.06)


def _noisy_fit(key):
    def loss(params, batch, key):
        return (params - jnp.mean(batch * jax.random.poisson(key, 20.0))) ** 2

    options = {"batch_size": 2, "num_epochs": 1}
    return optim.train(key, loss, 0.0, np.arange(6.0), optax.sgd(0.1), **options).params


COUNTS = mixture.Mixture(families.poisson(), [0.5, 0.5], [3.0, 5.0])
MACHINE = energy.RestrictedBoltzmannMachine(np.zeros(4), np.zeros(2), np.ones((4, 2)) / 4)
CALLS = {
    "sampler": lambda key: families.poisson().sampler(key, jnp.array(9.0)),
    "mixture": lambda key: mixture.sample(key, COUNTS, 20),
    "bayes": lambda key: bayes.sample(key, bayes.Prior(families.poisson(), 3.0, 2.0), 20),
    "energy": lambda key: energy.sample(key, MACHINE, 20, 3),
    "gibbs": lambda key: MACHINE.gibbs(key, np.zeros((20, 4))),
    "train": _noisy_fit,
}


@pytest.mark.parametrize("name", slow_if(lambda name: name != "sampler", CALLS))
def test_a_lane_of_rbg_keys_depends_on_its_own_key_alone(name):
    keys, call = jax.random.split(jax.random.key(0, impl="rbg"), 3), jax.jit(jax.vmap(CALLS[name]))
    results = call(keys)
    assert np.isfinite(results).all() and np.any(results[0] != results[1])
    assert_array_equal(call(keys[::-1]), results[::-1])


@pytest.mark.parametrize("family", [families.dirichlet(3), families.multinomial(40, 3)], ids=repr)
def test_each_shard_may_have_its_own_key(family):
    draw = jax.shard_map(
        lambda keys: jef.sample(keys[0], family, np.ones(3), 4),
        mesh=AbstractMesh((2,), ("shards",), (AxisType.Auto,)),
        in_specs=PartitionSpec("shards"),
        out_specs=PartitionSpec("shards"),
    )
    assert jax.eval_shape(draw, jax.random.split(KEY)).shape == (8, 3)
