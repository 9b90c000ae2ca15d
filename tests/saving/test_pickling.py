"""Objects come back from a pickle as they were, through one loader and plain data."""

import copy
import dataclasses
import functools
import pickle
import warnings

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import gammaln, ndtr, ndtri
from registry import CASES
from saved_objects import assert_same, globals_in

import jexpfam as jef
from jexpfam import bayes, families, optim, supports


def again(value):
    return pickle.loads(pickle.dumps(value))


def identity(x, *_):
    return x


def counting_measure(x, *_):
    return -gammaln(x + 1.0)


def exposed(eta, exposure):
    return exposure * jnp.exp(eta)


@jax.jit
def doubled(eta):
    return 2 * jnp.exp(eta)


def table_rows(x, table):
    return {"row": table[x]}


def table_partition(eta, table):
    return jax.nn.logsumexp(table @ eta["row"])


def shifted(x, by):
    return x + by


def unshifted(y, by):
    return y - by


POISSON, NORMAL = families.poisson(), families.normal()
COMBINED = {
    "product": lambda: jef.product(POISSON, POISSON, families.binomial(7), NORMAL),
    "independent": lambda: jef.independent(families.binomial(np.array([3, 4])), (5, 2)),
    "matrix_args": lambda: jef.product(families.multivariate_normal_known_covariance(np.eye(3))),
    "transform": lambda: jef.transform(NORMAL, jnp.exp, jnp.log, name="log-normal"),
    "private_in_jax": lambda: jef.transform(NORMAL, ndtr, ndtri),
    "window": lambda: jef.truncate(NORMAL, -1.0, np.array([1.0, 2.0])),
    "above_zero": lambda: jef.truncate(POISSON, 1),
    "listed": lambda: jef.truncate(
        jef.Family.from_support(jnp.square, None, supports.finite([1, 2, 5])), 2
    ),
    "nested": lambda: jef.independent(jef.product(jef.truncate(families.gamma(), high=3.0)), 2),
    "renamed": lambda: POISSON.replace(name="visits"),
}
DECLARED = {
    "bare": lambda: jef.Family(identity, counting_measure, jnp.exp),
    "hooks": lambda: jef.Family(
        identity,
        counting_measure,
        exposed,
        args=(np.array([1.0, 2.0]),),
        support=supports.integers(),
        closed_forms=jef.ClosedForms(mean=exposed),
        unconstrained=jef.Bijection(identity, identity),
        interior_point=0.0,
    ),
    "structured": lambda: jef.Family(
        table_rows, None, table_partition, args=(np.eye(3),), arg_ndims=(2,), event_dtype=int
    ),
    "jitted": lambda: dataclasses.replace(POISSON, log_partition=doubled),
    "transform": lambda: jef.transform(POISSON, shifted, unshifted, args=(2.0,)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_built_in_family_is_the_same_one(name):
    family = CASES[name].family
    assert_same(again(family), family)
    assert again(family).log_partition == family.log_partition
    assert globals_in(pickle.dumps(family)) == {"jexpfam.restore"}


@pytest.mark.parametrize("name", COMBINED)
def test_a_combination_names_no_private_code(name):
    family = COMBINED[name]()
    assert_same(again(family), family)
    assert globals_in(pickle.dumps(family)) == {"jexpfam.restore"}


@pytest.mark.parametrize("name", DECLARED)
def test_a_users_family_pickles_when_its_functions_do(name):
    family = DECLARED[name]()
    assert_same(again(family), family)
    assert again(family).param_shape == family.param_shape
    others = globals_in(pickle.dumps(family)) - {"jexpfam.restore", "builtins.int"}
    assert all(name.startswith(__name__) for name in others)


def test_a_weakly_typed_array_stays_one():
    prior = bayes.Prior(POISSON, jnp.full((2, 3), 0.1).at[0, 1].set(7.0), jnp.full(3, 2))
    assert prior.mean_params.weak_type and prior.count.weak_type
    assert_same(again(prior), prior)


def test_a_partial_of_a_jax_function():
    family = again(jef.Family(functools.partial(jnp.multiply, 2.0), None, jax.nn.softplus))
    assert jef.sufficient_statistic(family, 3.0) == 6


def test_a_lambda_is_named_with_the_remedy_and_cloudpickle_takes_it():
    family = jef.product(jef.Family(identity, None, lambda eta: -jnp.log(-eta)))
    message = r"`log_partition`, the function <lambda> \(test_pickling.py, line \d+\).*top level"
    with pytest.raises(pickle.PicklingError, match=message):
        pickle.dumps(family)
    loaded = pickle.loads(cloudpickle.dumps(family))
    np.testing.assert_allclose(jef.to_mean(loaded, [-0.5]), [2.0])


def test_a_loaded_family_keeps_its_conjugate_pair_and_compiles_nothing(caplog):
    def use(family):
        posterior = bayes.update(bayes.prior(family, 2.0, 1.0), np.array([1.0, 2.0]))
        return bayes.conjugate(posterior).family

    family = families.binomial(7)
    use(family)
    with jax.log_compiles():
        assert use(again(family)) == families.beta()
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text


@pytest.mark.slow
def test_a_covariance_that_is_not_formed_stays_so():
    counts = np.random.default_rng(0).multinomial(1500, np.full(300, 1 / 300), 8)
    counts[0] *= 2
    estimate = jef.fit(families.multinomial(counts.sum(axis=1), 300), counts)
    assert len(pickle.dumps(estimate)) < 300 * 300  # an eighth of the matrix
    assert globals_in(pickle.dumps(estimate)) == {"jexpfam.restore"}
    assert_same(again(estimate), estimate)


def test_a_trained_model_with_its_optimizers_state_and_a_key():
    model = eqx.nn.MLP(2, 1, 3, 1, final_activation=jnp.tanh, key=jax.random.key(0))
    state = optax.adam(0.1).init(eqx.filter(model, eqx.is_array))
    losses = jnp.ones(3, jnp.bfloat16)
    result = optim.TrainResult(model, state, jax.random.key(1, impl="rbg"), losses, losses, 0, 3)
    loaded = again(result)
    assert jax.tree.structure(loaded) == jax.tree.structure(result)
    assert loaded.state == result.state and loaded.losses.dtype == jnp.bfloat16
    assert loaded.params(jnp.ones(2)) == model(jnp.ones(2))
    assert not any(name.startswith("jax") for name in globals_in(pickle.dumps(result)))


def test_rounding_to_float32_is_told():
    exact, rounded = (pickle.dumps(families.normal_known_scale(scale)) for scale in (0.5, 0.1))
    with jax.enable_x64(False):
        with pytest.warns(UserWarning, match="saved in float64.*jax_enable_x64"):
            assert pickle.loads(rounded).args[0].dtype == np.float32
        with warnings.catch_warnings(action="error"):
            assert pickle.loads(exact).args[0] == 0.5


def test_what_a_later_release_wrote():
    prior = bayes.prior(POISSON, 2.0, 1.0)
    version, (name, fields) = prior.__reduce_ex__(4)[1]
    assert_same(jef.restore(version, (name, fields | {"added_later": 1})), prior)
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        jef.restore(version + 1, (name, fields))
    with pytest.raises(ValueError, match=r"families.added_later.*Upgrade"):
        jef.restore(version, ("families.added_later", {}))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_needs_no_pickle(duplicate):
    family = jef.Family(lambda x, t: x, None, lambda eta, t: t * jnp.exp(eta), args=(np.ones(2),))
    for value in (family, bayes.Conjugate(family, jnp.ones(2)), COMBINED["transform"]()):
        assert_same(duplicate(value), value)
    assert (duplicate(family).args[0] is family.args[0]) == (duplicate is copy.copy)
    assert jax.jit(lambda family: duplicate(family).args[0])(family).shape == (2,)


@dataclasses.dataclass(frozen=True, eq=False)
class Even(type(supports.integers())):
    step: int = 2


def test_a_users_subclass_stays_one():
    assert again(Even(0, 10, 4)) == Even(0, 10, 4)
