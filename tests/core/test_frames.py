"""A location far from zero for its spread costs no more than the rounding of η, in float32.

The oracles take the rounded η as exact, and work in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import families, mixture, optim, supports
from jexpfam.testing import check_family

pytestmark = pytest.mark.default_mode

NORMAL, KEY = families.normal(), jax.random.key(0)
BARE = jef.Family(
    lambda x: jnp.stack([x, x**2]),
    lambda x: -0.5 * np.log(2 * np.pi),
    lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - jnp.log(-2 * eta[1]) / 2,
    support=supports.real(),
    domain=lambda eta: eta[1] < 0,
    interior_point=(0.0, -0.5),
)
FRAME = jef.Frame(lambda mu: mu[0], lambda eta, c: jnp.stack([eta[0] + 2 * c * eta[1], eta[1]]))
SCALAR = {
    "normal": NORMAL,
    "declared": BARE.replace(frame=FRAME),
    "log_normal": families.log_normal(),
    "diagonal": families.diagonal_normal(1),
    "isotropic": families.isotropic_normal(1),
    "multivariate": families.multivariate_normal(1),
    "product": jef.product(BARE.replace(frame=FRAME)),
}
each_normal = pytest.mark.parametrize(
    "name", slow_if(lambda name: name not in ("normal", "declared"), SCALAR)
)


def natural(loc, scale):
    return jnp.stack([loc / scale**2, -0.5 / scale**2], -1)


def standard(eta):
    eta = np.asarray(eta, float)
    return eta[..., 0] / (-2 * eta[..., 1]), (-2 * eta[..., 1]) ** -0.5


@each_normal
def test_kl_and_its_slopes(name):
    def kl(loc, scale):
        return jef.kl_divergence(SCALAR[name], natural(loc, scale), jnp.array([0, -0.5]))

    loc, scale = np.float32([3, 1, 1, -2, 0.01]), np.float32([1e-3, 1e-4, 1e-5, 1e-6, 1.01])
    value, slopes = jax.jit(jax.vmap(jax.value_and_grad(kl, (0, 1))))(loc, scale)
    loc, scale = np.float64([loc, scale])
    assert_allclose(value, (loc**2 + scale**2 - 1) / 2 - np.log(scale), rtol=1e-4)
    assert_allclose(slopes, [loc, scale - 1 / scale], rtol=1e-4)


@pytest.mark.parametrize("name", slow_if(lambda name: name != "normal", ["normal", "declared"]))
def test_other_divergences_of_two_narrow_members(name):
    p, q = natural(1000.0, 0.5), natural(1000.5, 1.0)
    (m, s), (n, t) = standard(p), standard(q)
    overlap = np.sqrt(2 * s * t / (s**2 + t**2)) * np.exp(-((m - n) ** 2) / (4 * (s**2 + t**2)))

    @jax.jit
    def divergences(family):
        renyi = jef.renyi_divergence(family, p, q, jnp.array([0.5, 1]))
        return *renyi, jef.hellinger_distance(family, p, q)

    kl = np.log(t / s) + (s**2 + (m - n) ** 2) / (2 * t**2) - 0.5
    assert_allclose(
        divergences(SCALAR[name]), [-2 * np.log(overlap), kl, np.sqrt(1 - overlap)], 2e-3
    )


@each_normal
def test_natural_gradient_leaves_a_narrow_start(name):
    family, prior = SCALAR[name], jnp.array([0, -0.5])
    optimizer = optim.natural_gradient(family, 0.1)

    def step(carry, _):
        eta, state = carry
        gradient = jax.grad(lambda eta: jef.kl_divergence(family, eta, prior).sum())(eta)
        update, state = optimizer.update(gradient, state, eta)
        return (eta + update, state), state[0].step_error

    start = natural(jnp.ones(2), jnp.array([1e-3, 1e-5]))
    (end, _), errors = jax.lax.scan(step, (start, optimizer.init(start)), None, 350)
    assert_allclose(end, [prior] * 2, atol=1e-3)
    assert errors[0] < 0.01


def test_without_a_frame_a_step_is_right_until_float64_loses_a_direction():
    optimizer, eta = optim.natural_gradient(BARE, 1.0), natural(1.0, 2.0**-13)
    gradient, state = jnp.array([1e-9, 2.1e-9]), optimizer.init(eta)
    framed = optim.natural_gradient(NORMAL, 1.0).update(gradient, state, eta)[0]
    assert_allclose(optimizer.update(gradient, state, eta)[0], framed, rtol=1e-5)
    eta = natural(1.0, 1e-9)
    with pytest.warns(jef.ConvergenceWarning, match="give the family a `frame`"):
        _, state = optimizer.update(jnp.array([1e-8, 1e-8]), optimizer.init(eta), eta)
    assert state[0].step_error >= 0.5


@each_normal
def test_fits_and_their_pieces(name):
    family, noise = SCALAR[name], np.random.default_rng(0).normal(size=500)
    x = np.float32(np.exp(30 + 1e-3 * noise) if name == "log_normal" else 1e4 + 0.5 * noise)
    exact = np.log(np.float64(x)) if name == "log_normal" else np.float64(x)
    x = x.reshape(-1, *family.event_shape)
    pieces = sum(jef.summarize(family, part) for part in np.split(x[np.argsort(exact)], 2))
    for estimate in jef.fit(family, x), jef.fit(family, pieces):
        loc, scale = standard(estimate.natural_params)
        assert estimate.converged
        assert_allclose(loc, exact.mean(), rtol=3e-7)
        assert_allclose(scale, exact.std(), rtol=1e-3 if name == "log_normal" else 1e-5)
        assert_allclose(estimate.std_errors[1], np.sqrt(0.5 / 500) / exact.var(), rtol=2e-3)
        if name != "log_normal":
            expected = stats.norm.logpdf(exact, exact.mean(), exact.std()).sum()
            assert_allclose(estimate.log_likelihood, expected, rtol=1e-4)


def test_a_summary_that_was_changed_by_hand_is_taken_at_its_word():
    first, second = (jef.summarize(NORMAL, x) for x in ([0.0, 2.0], [4.0, 6.0]))
    blend = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    assert_allclose(standard(jef.fit(NORMAL, blend).natural_params), [3, 5**0.5], rtol=1e-5)


@pytest.mark.slow
def test_a_correlated_fit_and_a_mixed_product():
    rng = np.random.default_rng(1)
    x = np.float32(rng.normal(size=(400, 12)) @ (np.eye(12) + 0.2) + 1e4 * rng.normal(size=12))
    family = families.multivariate_normal(12)
    estimate = jef.fit(family, x)
    found = jef.to_standard(family, estimate.natural_params)["covariance"]
    assert estimate.converged
    assert_allclose(found, np.cov(np.float64(x).T, ddof=0), rtol=1e-4)

    mixed, counts = jef.product(families.poisson(), NORMAL), rng.poisson(3, 400)
    eta = jef.fit(mixed, np.float32(np.c_[counts, x[:, 0]])).natural_params
    assert_allclose(
        [np.exp(eta[0]), standard(eta[1:])[1]], [counts.mean(), np.float64(x[:, 0]).std()], 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [families.normal_gamma(), families.normal_wishart(1)], ids=str)
def test_conjugate_families(family):
    def natural(loc, count, shape, rate):
        return np.float32([shape, -rate - count * loc**2 / 2, count * loc, -count / 2])

    # These are exact in float32. The two families agree in one dimension.
    p, q = (512, 2, 4, 3), (512.5, 4, 5, 2)
    (m, n, a, b), (m2, n2, a2, b2) = p, q
    of_gamma = (a - a2) * special.digamma(a) - special.gammaln(a) + special.gammaln(a2)
    of_gamma += a2 * np.log(b / b2) + a * (b2 - b) / b
    of_normal = (n2 / n - 1 - np.log(n2 / n) + n2 * a / b * (m - m2) ** 2) / 2
    assert_allclose(jef.kl_divergence(family, natural(*p), natural(*q)), of_gamma + of_normal, 0.02)


@pytest.mark.parametrize(
    "name", slow_if(lambda name: name != "normal", ["normal", "declared", "multivariate"])
)
@pytest.mark.slow
def test_a_mixture_with_a_far_cluster(name):
    family, spread = SCALAR[name], np.linspace(-1, 1, 20)
    for centres in (0, 8050), (20000, 20010):
        x = np.float32(np.add.outer(centres, spread))
        fit = mixture.fit(KEY, family, x.reshape(-1, *family.event_shape), 2)
        loc, scale = standard(fit.natural_params)
        assert fit.converged
        assert_allclose(np.sort(loc), centres, atol=0.01)
        assert_allclose(scale, np.float64(x).std(axis=1)[np.argsort(np.argsort(loc))], rtol=1e-4)


WRONG = {
    "changes the Fisher": jef.Frame(FRAME.centre, lambda eta, c: eta + c * jnp.array([0, -1.0])),
    "Check the sign": jef.Frame(FRAME.centre, lambda eta, c: FRAME.shift(eta, -c)),
    "give `frame.statistic`": jef.Frame(
        FRAME.centre, FRAME.shift, lambda x, c: jnp.stack([x - c, x**2])
    ),
    "not traceable, or gives a wrong shape": jef.Frame(lambda mu: mu, FRAME.shift),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_frame_is_named(message):
    family = BARE.replace(frame=WRONG[message], support=None, sampler=NORMAL.sampler)
    with pytest.raises(AssertionError, match=message):
        check_family(family, [2.0, -0.5])
