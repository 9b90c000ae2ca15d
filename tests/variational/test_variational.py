"""Variational fits against conjugate posteriors, known optima and quadrature."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from plain_families import GAMMA, gamma_eta, normal_eta
from saved_objects import assert_same, globals_in
from scipy import optimize, special, stats
from sklearn.datasets import load_breast_cancer

import jexpfam as jef
from jexpfam import families, optim, supports, variational
from jexpfam.variational._pareto import pareto_shape

pytestmark = pytest.mark.default_mode

KEY, NORMAL = jax.random.key(0), families.normal()


def loc_and_scale(eta):
    return -eta[0] / (2 * eta[1]), (-2 * eta[1]) ** -0.5


@pytest.mark.parametrize(("loc", "scale"), [(3, 2), (1e3, 1e-4), (0, 1e6), (1e8, 1e3)])
def test_a_conjugate_target_is_exact_however_far_or_narrow(loc, scale):
    target = np.array([loc, scale], float)
    found = variational.fit(
        KEY, NORMAL, lambda x: -jnp.sum(((x - target[:1]) / target[1:]) ** 2) / 2
    )
    assert found.converged and found.pareto_k == 0 and found.elbo_std_error < 1e-6
    assert_allclose(loc_and_scale(found.natural_params), target, atol=1e-6 * scale, rtol=0)
    assert_allclose(found.elbo, np.log(2 * np.pi * scale**2) / 2, 1e-6)
    assert np.isfinite(found.history).sum() == found.num_steps
    assert_same(pickle.loads(pickle.dumps(found)), found)
    assert globals_in(pickle.dumps(found)) == {"jexpfam.restore"}


@pytest.mark.slow
def test_a_bare_family():
    family = GAMMA.replace(support=supports.positive())
    found = variational.fit(KEY, family, lambda x: 399 * jnp.log(x) - 1e4 * x)
    assert_allclose(found.natural_params, gamma_eta(400, 1e-4), 1e-8)
    assert_allclose(found.elbo, special.gammaln(400) - 400 * np.log(1e4), 1e-8)


@pytest.mark.slow
def test_logistic_regression_reaches_the_best_elbo():
    X, y = load_breast_cancer(return_X_y=True)
    X, normal = np.c_[np.ones(len(X)), stats.zscore(X)], families.multivariate_normal(31)

    def log_joint(w):
        return (y * (X @ w) - jax.nn.softplus(X @ w)).sum() + jax.scipy.stats.norm.logpdf(
            w, 0, 3
        ).sum()

    found = variational.fit(KEY, normal, log_joint)
    q = jax.tree.map(np.float64, jef.to_standard(normal, found.natural_params))
    loc, covariance = q["loc"], q["covariance"]
    z, shares = special.roots_hermitenorm(100)
    logits = (X @ loc)[:, None] + np.sqrt(((X @ covariance) * X).sum(axis=1))[:, None] * z
    fit = ((y[:, None] * logits - np.logaddexp(0, logits)) @ shares).sum() / shares.sum()
    kl = (np.trace(covariance) + loc @ loc) / 9 - 31 - np.linalg.slogdet(covariance / 9)[1]
    assert found.converged and abs(fit - kl / 2 + 58.65) < 0.01
    assert abs(found.elbo - (fit - kl / 2)) < 4 * found.elbo_std_error < 0.08


@pytest.mark.slow
def test_a_poisson_regression_on_raw_columns_which_overflows_at_the_start():
    rng = np.random.default_rng(0)
    X = rng.normal([0, 500, 0], [1, 100, 0.01], (2000, 3))
    y, normal = rng.poisson(np.exp(X @ [0.3, 0.002, 20])), families.multivariate_normal(3)
    found = variational.fit(KEY, normal, lambda w: (y * (X @ w) - jnp.exp(X @ w)).sum())
    mode = jef.glm.fit(jef.glm.poisson(), X, y, intercept=False)
    assert found.converged
    assert_allclose(
        (jef.mean(normal, found.natural_params) - mode.coef) / mode.std_errors, 0, atol=0.05
    )
    assert_allclose(jef.variance(normal, found.natural_params), mode.std_errors**2, 0.02)


@pytest.mark.slow
def test_a_mean_field_has_the_right_means_and_a_heavy_tail_of_weights():
    precision, loc = np.linalg.inv(0.98 + 0.02 * np.eye(2)), np.array([5.0, 7.0])
    pair = jef.independent(NORMAL, 2)
    found = variational.fit(KEY, pair, lambda x: -(x - loc) @ precision @ (x - loc) / 2)
    assert found.converged and found.pareto_k > 0.6
    assert_allclose(jef.mean(pair, found.natural_params), loc, atol=0.05)
    assert_allclose(jef.variance(pair, found.natural_params), 1 / np.diag(precision), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_density", "near"),
    [
        (lambda x: -jnp.log1p((x - 1000) ** 2), 1000),
        (lambda x: jnp.where(x > 0, 0, -5) - x**2 / 2, 0),
    ],
    ids=["remote Cauchy", "jump"],
)
def test_targets_on_which_the_draws_own_gradient_fails(log_density, near):
    grid = np.linspace(-30, 30, 60_000)
    heights = np.float64(log_density(near + grid))

    def loss(values):
        q = stats.norm(*values)
        return -q.entropy() - np.trapezoid(q.pdf(grid) * heights, grid)

    best = optimize.minimize(loss, [0.5, 1], method="Nelder-Mead").x
    found = jax.vmap(lambda key: variational.fit(key, NORMAL, log_density))(
        jax.random.split(KEY, 16)
    )
    loc, scale = loc_and_scale(found.natural_params.T)
    assert found.converged.all()
    assert_allclose(loc - near, best[0], atol=0.05 * best[1])
    assert_allclose(scale, best[1], 0.04)


def test_a_finite_support_is_summed():
    logits = jnp.array([0, -30.0, 5, 2])
    found = variational.fit(KEY, families.categorical(4), lambda x: logits[x])
    assert_allclose(found.natural_params - found.natural_params[0], logits, atol=1e-6)
    assert_allclose(found.elbo, special.logsumexp(np.float64(logits)), 1e-9)
    assert found.elbo_std_error == 0


@pytest.mark.slow
def test_discrete_families_that_are_too_large_to_sum():
    rng, bits = np.random.default_rng(0), jef.independent(families.bernoulli(), 40)
    field, couplings = rng.normal(size=40), np.triu(rng.normal(0, 0.1, (40, 40)), 1)
    eta = variational.fit(KEY, bits, lambda x: field @ x + x @ couplings @ x).natural_params
    assert_allclose(eta, field + (couplings + couplings.T) @ special.expit(eta), atol=0.08)
    logits, confident = np.linspace(-30, 30, 40), np.full(40, -15.0)
    found = variational.fit(KEY, bits, lambda x: logits @ x, init=confident)
    assert_allclose(found.natural_params, logits, atol=1e-6)
    counts = variational.fit(
        KEY, families.poisson(), lambda x: jax.scipy.stats.poisson.logpmf(x, 5e3), init=-12.0
    )
    assert_allclose(np.exp(counts.natural_params), 5000, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", [families.von_mises(), families.von_mises_fisher(3)])
def test_directions_leave_the_uniform_start(family):
    eta = np.array([3.0, -20.0, 1.0])[: family.param_shape[0]]
    found = variational.fit(KEY, family, lambda x: jef.log_prob(family, eta, x))
    assert_allclose(found.natural_params, eta, 1e-6)


@pytest.mark.slow
def test_derivatives_in_what_the_target_closes_over():
    def figures(target):
        found = variational.fit(KEY, NORMAL, lambda x: -((x - target[0]) ** 2) / (2 * target[1]))
        return jnp.append(found.natural_params, found.elbo)

    slopes = jax.jit(jax.jacrev(figures))(jnp.array([1.0, 2.0]))
    assert_allclose(slopes[:2], [[0.5, -0.25], [0, 0.125]], atol=1e-5)
    assert_allclose(slopes[2], [0, 0.25], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("log_density", [lambda x: jnp.log(x) - x, lambda x: 0 * x])
def test_a_target_that_is_not_finite_or_has_no_integral(log_density):
    with pytest.warns(jef.ConvergenceWarning, match="NON_FINITE"):
        assert not variational.fit(KEY, NORMAL, log_density).converged


@pytest.mark.slow
def test_too_few_steps_and_a_bad_start():
    def fit(init):
        return variational.fit(KEY, NORMAL, lambda x: -(x**4), init=init, max_steps=5)

    with pytest.warns(jef.ConvergenceWarning, match="MAX_STEPS"):
        assert fit([0, -1]).num_steps == 5
    with pytest.raises(ValueError, match="outside the domain"):
        fit([0, 1])


@pytest.mark.slow
def test_on_a_tpu_it_all_runs_in_float32(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    fit = jax.jit(lambda loc: variational.fit(KEY, NORMAL, lambda x: -((x - loc) ** 2) / 8))
    assert "xf64>" not in fit.lower(3.0).as_text()
    assert fit(3.0).converged
    assert_allclose(fit(3.0).natural_params, normal_eta(3, 2), 1e-4)


def test_refusals():
    with pytest.raises(ValueError, match="Sum over the data"):
        variational.fit(KEY, NORMAL, lambda x: x * np.ones(3))
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        variational.fit(KEY, NORMAL, jnp.negative, init=np.ones((3, 2)))
    with pytest.raises(ValueError, match="Add a support"):
        variational.fit(KEY, GAMMA, jnp.negative)
    with pytest.raises(TypeError, match="key"):
        variational.fit(NORMAL, jnp.negative)


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.9])
def test_the_pareto_shape_of_known_tails(shape):
    weights = stats.genpareto(shape, 1).rvs((40, 8192), random_state=0)
    assert abs(np.mean(jax.vmap(pareto_shape)(np.log(weights))) - shape) < 0.06


def test_the_elbo_of_a_discrete_family_has_its_gradient():
    def total(eta):
        rows, coin = [1.0, 2.0], families.bernoulli()
        return variational.elbo(KEY, coin, eta, lambda x, a: a * x, rows, num_samples=10**4).sum()

    value, slope = jax.jit(jax.value_and_grad(total))(jnp.zeros(2))
    assert_allclose([value, *slope], [1.5 + np.log(4), 0.25, 0.5], 0.02)


@pytest.mark.slow
def test_the_elbo_trains_on_minibatches():
    x = np.random.default_rng(0).normal(3, 1, 400)

    def loss_fn(eta, batch, key):
        return -variational.elbo(key, NORMAL, eta, lambda m: -200 * jnp.mean((batch - m) ** 2))

    natural = optim.natural_gradient(NORMAL, lambda step: 2 / (step + 4), max_kl=2.0)
    start = normal_eta(0.0, 1.0)
    result = optim.train(KEY, loss_fn, start, x, natural, batch_size=100, num_epochs=300)
    assert_allclose(loc_and_scale(result.params), [x.mean(), 0.05], atol=0.005)
