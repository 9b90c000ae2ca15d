"""From any real numbers to a member, and the other ways to give a covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import plain_families as plain
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from registry import CASES
from scipy import stats

import jexpfam as jef
from jexpfam import families

QUICK = ("normal", "gamma", "negative_binomial", "multivariate_normal", "pareto")
RNG = np.random.default_rng(0)


@jax.jit
def there_and_back(family, h):
    eta = jef.from_unconstrained(family, h)
    return eta, jef.in_domain(family, eta), jef.to_unconstrained(family, eta)


@pytest.mark.parametrize("name", slow_if(lambda name: name not in QUICK, CASES))
def test_every_built_in_map_is_a_bijection_onto_the_domain(name):
    case = CASES[name]
    h = 2 * np.random.default_rng(0).normal(size=(20, *case.family.param_shape))
    h[0], h[1:4] = 0, jef.to_unconstrained(case.family, case.eta)
    eta, inside, back = there_and_back(case.family, h)
    assert inside.all()
    assert_allclose(back, h, atol=1e-7)
    assert_allclose(eta[1:4], case.eta, rtol=1e-10, atol=1e-12)
    assert np.all(np.abs(jef.variance(case.family, eta[0])) < 20)


@pytest.mark.default_mode
@pytest.mark.parametrize("name", ["normal", "gamma", "beta", "geometric", "inverse_gaussian"])
def test_wild_outputs_stay_in_the_domain_in_float32(name):
    family = CASES[name].family
    h = np.float32(RNG.choice([-300, -30, 0.5, 30, 300], (40, *family.param_shape)))
    eta, inside, back = there_and_back(family, h)
    assert eta.dtype == np.float32 and inside.all()
    assert_allclose(back, h, rtol=1e-5)


@pytest.mark.default_mode
def test_a_random_output_gives_a_large_normal_that_float32_holds():
    family = families.multivariate_normal(64)
    h = np.float32(np.random.default_rng(0).normal(size=(4, *family.param_shape)))
    _, inside, back = there_and_back(family, h)
    assert inside.all()
    assert_allclose(back, h, atol=0.01)


def test_zero_is_the_standard_normal_and_the_slopes_are_those_of_a_location_and_a_log_scale():
    def standard(h):
        params = jef.to_standard(families.normal(), jef.from_unconstrained(families.normal(), h))
        return jnp.stack([params["loc"], params["scale"]])

    assert_allclose(standard([0, 0]), [0, 1])
    assert_allclose(jax.jacfwd(standard)(jnp.zeros(2)), np.eye(2))


def test_a_family_without_a_bound_gets_the_identity():
    for family in (plain.POISSON, plain.BERNOULLI, plain.with_exposure([1.0, 2.0])):
        assert_allclose(jef.from_unconstrained(family, [-3, 1]), [-3, 1])
    mixed = jef.product(plain.CATEGORICAL, families.exponential())
    assert_allclose(there_and_back(mixed, np.zeros(5))[0], [0, 0, 0, 0, -1])


FAR_BOUND = jef.Family(lambda x: x, None, lambda eta: -jnp.log(500 - eta))
BOUNDED = [plain.EXPONENTIAL, plain.NORMAL, plain.CHI_SQUARED, FAR_BOUND]


@pytest.mark.default_mode
@pytest.mark.parametrize(
    "family",
    slow_if(
        lambda family: family is not plain.GAMMA,
        [*BOUNDED, plain.GAMMA, jef.product(plain.POISSON, plain.EXPONENTIAL)],
    ),
)
def test_a_bound_without_a_map_gets_one_from_the_log_partition(family):
    h = np.float32(np.random.default_rng(0).normal(size=(300, *family.param_shape)))
    h *= np.float32([1, 10, 100] * 100).reshape(-1, *[1] * (h.ndim - 1))

    def round_trip(h):
        eta = jef.from_unconstrained(family, h)
        return jef.to_unconstrained(family, eta), eta

    back, slopes, eta = jax.jit(lambda h: jax.jvp(round_trip, [h], [h], has_aux=True))(h)
    assert_allclose([back, slopes], [h, h], rtol=1e-3, atol=1e-3)
    if family is plain.GAMMA:  # `gammaln` is finite beyond its pole
        assert np.all((eta[:, 0] > -1) & (eta[:, 1] < 0))
    elif family.name.startswith("product"):
        assert_allclose(eta[:, 0], h[:, 0])


@pytest.mark.slow
def test_a_bound_that_traced_args_hide_is_mapped_too():
    family = jef.Family(lambda x, a: x, None, lambda eta, a: -a * jnp.log(-eta), args=(2.0,))
    assert_allclose(jax.jit(jef.from_unconstrained)(family, 1.0), -1)  # η − 2/η = 1


def test_an_edge_at_which_the_mean_is_finite_is_refused_under_jit_too():
    stable = jef.Family(lambda x: x, None, lambda eta: (-eta) ** 1.5)
    with pytest.raises(ValueError, match=r"stays finite.*unconstrained=jexpfam\.Bijection"):
        jax.jit(lambda h: jef.from_unconstrained(stable, h))(-1.0)


def test_a_declared_map_is_used_checked_and_dropped_with_its_domain():
    below = jef.Bijection(lambda h: -jnp.exp(h), lambda eta: jnp.log(-eta))
    family = plain.EXPONENTIAL.replace(unconstrained=below)
    assert_allclose(jef.from_unconstrained(jef.transform(family, jnp.exp, jnp.log), 1), -np.e)
    assert "unconstrained" in jef.testing.check_family(family, -2.0).passed
    wrong = family.replace(unconstrained=jef.Bijection(below.forward, jnp.negative))
    with pytest.raises(AssertionError, match="round trip through `unconstrained`"):
        jef.testing.check_family(wrong, -2.0)
    assert family.replace(domain=lambda eta: eta < -1).unconstrained is None


def test_a_normal_takes_a_factor_or_a_precision():
    family, loc, x = families.multivariate_normal(3), *RNG.normal(size=(2, 3))
    factor = np.array([[1.0, 0, 0], [-2, 0.5, 0], [0.3, 1, 3]])
    covariance = factor @ factor.T
    for given in ({"scale_tril": factor}, {"precision": np.linalg.inv(covariance)}):
        eta = jef.from_standard(family, loc=loc, **given)
        expected = stats.multivariate_normal(loc, covariance).logpdf(x)
        assert_allclose(jef.log_prob(family, eta, x), expected)
    assert set(jef.to_standard(family, eta)) == {"loc", "covariance"}
    with pytest.raises(ValueError, match="lower triangular"):
        jef.from_standard(family, loc=loc, scale_tril=factor.T)

    pair = jef.product(families.bernoulli(), family)
    joint = jef.from_standard(pair, probs_0=0.5, loc_1=loc, scale_tril_1=factor)
    assert_allclose(joint[1:], eta)
    assert set(jef.to_standard(pair, joint)) == {"logits_0", "probs_0", "loc_1", "covariance_1"}


def test_packing_keeps_the_trace_of_a_product():
    a, b = (m + m.mT for m in RNG.integers(-5, 5, (2, 4, 3, 3)))
    assert_allclose(np.sum(jef.pack(a) * jef.pack(b), axis=1), np.einsum("nij,nji->n", a, b))
    assert_allclose(jef.unpack(jef.pack(a.tolist())), a)
    with pytest.raises(ValueError, match="length D"):
        jef.unpack(np.zeros(5))
    with pytest.raises(ValueError, match="square"):
        jef.pack(np.zeros((2, 3)))
