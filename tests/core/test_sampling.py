import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jexpfam as jef
from jexpfam import families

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
