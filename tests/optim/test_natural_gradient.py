import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from descent import descend, first_update
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import families, optim

GAMMA = families.gamma()
X_GAMMA = np.random.default_rng(0).gamma(3.0, 0.5, 200)


def gamma_mean_and_fisher(eta):
    shape, rate = eta[0], -eta[1]
    fisher = [[special.polygamma(1, shape), 1 / rate], [1 / rate, shape / rate**2]]
    return np.array([special.digamma(shape) - np.log(rate), shape / rate]), np.array(fisher)


def gamma_gradient(eta):
    statistic = np.array([np.log(X_GAMMA).mean(), X_GAMMA.mean()], eta.dtype)
    return jef.to_mean(GAMMA, eta) - statistic


def test_step_follows_the_gradient_in_mean_parameters():
    eta = jnp.array([[2.0, -1.0], [5.0, -3.0]])

    def of_mean(mu):
        return jnp.sum(jnp.sin(mu))

    gradient = jax.jit(jax.grad(lambda eta: of_mean(jef.to_mean(GAMMA, eta))))(eta)
    step = first_update(optim.natural_gradient(GAMMA, 0.1), gradient, eta)
    assert_allclose(step, -0.1 * np.cos(jef.to_mean(GAMMA, eta)), rtol=1e-12)


def test_on_the_log_loss_it_is_newtons_method():
    eta = np.array([1.0, -1.0])
    path = descend(optim.natural_gradient(GAMMA, 1.0), gamma_gradient, eta, 8)
    for found in path:
        mean, fisher = gamma_mean_and_fisher(eta)
        eta = eta - np.linalg.solve(fisher, mean - [np.log(X_GAMMA).mean(), X_GAMMA.mean()])
        assert_allclose(found, eta, rtol=1e-10)
    shape, _, scale = stats.gamma.fit(X_GAMMA, floc=0)
    assert_allclose(path[-1], [shape, -1 / scale], rtol=1e-8)


def test_damping_adds_to_the_diagonal():
    eta, gradient = np.array([[2.0, -1.0], [5.0, -3.0]]), np.array([[0.3, -0.2], [0.1, 0.4]])
    step = first_update(optim.natural_gradient(GAMMA, 0.5, damping=0.7), gradient, eta)
    damped = np.array([gamma_mean_and_fisher(row)[1] + 0.7 * np.eye(2) for row in eta])
    assert_allclose(step, -0.5 * np.linalg.solve(damped, gradient[..., None])[..., 0], rtol=1e-12)


def test_logits_get_the_multiplicative_update_however_small_the_probability():
    family, cost = families.categorical(4), np.array([1.0, -2.0, 0.5, 3.0])
    eta = np.array([[0.1, 0.2, -0.3, 0.0], [0.0, -300.0, 0.5, -np.inf]])
    probs = special.softmax(eta, axis=1)
    gradient = probs * (cost - (probs @ cost)[:, None])
    moved = eta + first_update(optim.natural_gradient(family, 0.5), gradient, eta)
    assert_allclose(special.softmax(moved, axis=1), special.softmax(eta - cost / 2, axis=1), 1e-10)


def test_rows_that_share_a_parameter_average_their_information():
    trials = np.array([2.0, 10.0, 30.0])
    step = first_update(optim.natural_gradient(families.binomial(trials), 1.0), 0.7, 0.0)
    assert_allclose(step, -0.7 / (trials.mean() / 4))


@pytest.mark.default_mode
@pytest.mark.parametrize("rate", [1.0, 100.0])
def test_iterates_stay_in_the_domain_in_float32(rate):
    scales = 10.0 ** np.arange(-3, 4)
    eta = np.stack(np.meshgrid(scales, -scales), axis=-1).astype(np.float32)
    path = descend(optim.natural_gradient(GAMMA, rate), gamma_gradient, eta, 120)
    assert np.isfinite(path).all() and (path[..., 0] > 0).all() and (path[..., 1] < 0).all()
    if rate == 1:
        shape, _, scale = stats.gamma.fit(X_GAMMA, floc=0)
        assert_allclose(path[-1], np.broadcast_to([shape, -1 / scale], eta.shape), rtol=1e-4)


def test_a_step_is_differentiable():
    def step(eta):
        return first_update(optim.natural_gradient(families.poisson(), 1.0), 2.0, eta)

    assert_allclose(jax.jit(jax.grad(step))(0.5), 2 * np.exp(-0.5))


def test_refusals():
    with pytest.raises(ValueError, match="`damping` must be"):
        optim.natural_gradient(GAMMA, 1.0, damping=-1.0)
    with pytest.raises(ValueError, match="in the domain of the gamma family"):
        optim.natural_gradient(GAMMA, 1.0).init(jnp.array([1.0, 1.0]))
    with pytest.raises(ValueError, match="last axes must be"):
        optim.natural_gradient(GAMMA, 1.0).init(jnp.ones(3))
    with pytest.raises(ValueError, match="`max_kl` must be"):
        optim.natural_gradient(GAMMA, 1.0, max_kl=-1.0)
    with pytest.raises(ValueError, match="Make a list into an array"):
        optim.natural_gradient(GAMMA, 1.0).init([1.0, -1.0])
    with pytest.raises(TypeError, match="a number or a schedule"):
        optim.natural_gradient(GAMMA, optax.adam(0.1))
    with pytest.raises(TypeError, match=r"function of `\(params, batch\)`"):
        optim.model_natural_gradient(GAMMA, lambda params: params, 1.0)
    with pytest.raises(ValueError, match="batch=batch"):
        first_update(optim.model_natural_gradient(GAMMA, linear, 1.0), jnp.ones(2), jnp.ones(2))
    with pytest.raises(ValueError, match="`solver` must be"):
        optim.model_natural_gradient(GAMMA, linear, 1.0, solver="lu")
    with pytest.raises(ValueError, match="shapes of `params`"):
        first_update(optim.scale_by_inverse_fisher(lambda p, v: v[:1]), jnp.ones(2), jnp.ones(2))


def linear(params, X):
    return X @ params


def fisher_scoring(family, X, y, params, num_steps, **options):
    optimizer = optim.model_natural_gradient(family, linear, 1.0, damping=0.0, **options)
    gradient = jax.grad(lambda params: jef.log_loss(family, X @ params, y))
    return descend(optimizer, gradient, params, num_steps, batch=X)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_on_a_canonical_glm_it_is_fisher_scoring_in_any_linear_coordinates(solver):
    rng = np.random.default_rng(1)
    X = sm.add_constant(rng.normal(size=(300, 4)))
    y = rng.poisson(np.exp(X @ [0.5, 0.3, -0.2, 0.0, 0.4]))
    history = sm.GLM(y, X, sm.families.Poisson()).fit(start_params=np.zeros(5)).fit_history
    expected = np.array(history["params"][2:6])
    changes = np.stack([np.eye(5), rng.normal(size=(5, 5)) * 10.0 ** np.linspace(-1, 1, 5)])

    def path(change):
        found = fisher_scoring(families.poisson(), X @ change, y, np.zeros(5), 4, solver=solver)
        return found @ change.T

    assert_allclose(jax.vmap(path)(changes), [expected, expected], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_a_singular_model_needs_no_damping(solver):
    rng = np.random.default_rng(2)
    X, y = sm.add_constant(rng.normal(size=(300, 2))), rng.integers(0, 3, 300)
    start = np.zeros((3, 3), np.float32)
    path = fisher_scoring(families.categorical(3), X.astype("f4"), y, start, 30, solver=solver)
    expected = sm.MNLogit(y, X).fit(disp=False).predict(X)
    assert_allclose(special.softmax(X @ np.asarray(path[-1]), axis=1), expected, atol=1e-5)


def test_a_models_outputs_stay_in_the_domain():
    rng = np.random.default_rng(3)
    X = sm.add_constant(rng.uniform(size=200))
    y = rng.exponential(1 / (X @ [0.1, 1.0]))
    path = fisher_scoring(families.exponential(), X, y, np.array([-50.0, 0.0]), 30)
    assert (path @ X.T < 0).all()
    assert_allclose(X.T @ (y + 1 / (X @ path[-1])), 0, atol=1e-8)


@pytest.mark.slow
def test_a_network_of_100_000_parameters_in_linear_memory():
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(16, 400)) / 20, rng.normal(size=16)
    params = {"first": rng.normal(size=(400, 250)), "last": rng.normal(size=(250, 2)) / 50}
    family, damping = families.normal(), 0.1

    def network(params, X):
        out = jnp.tanh(X @ params["first"]) @ params["last"]
        return jnp.stack([out[:, 0], -jnp.exp(out[:, 1])], axis=1)

    @jax.jit
    def step_and_its_image(params):
        gradient = jax.grad(lambda p: jef.log_loss(family, network(p, X), y))(params)
        optimizer = optim.model_natural_gradient(family, network, 0.01, damping)
        step = first_update(optimizer, gradient, params, batch=X)

        # The Fisher information is the curvature of the KL divergence.
        def divergence(p):
            eta, start = network(p, X), network(params, X)
            linear = jnp.sum(jef.to_mean(family, start) * eta, axis=1)
            return jnp.mean(jef.log_partition(family, eta) - linear)

        image = jax.jvp(jax.grad(divergence), (params,), (step,))[1]
        return [ravel_pytree(tree)[0] for tree in (gradient, step, image)]

    compiled = step_and_its_image.lower(params).compile()
    gradient, step, image = compiled(params)
    assert gradient.size > 100_000
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * gradient.nbytes
    assert_allclose(image + damping * step, -0.01 * gradient, atol=1e-10)


def test_student_t_by_its_own_fisher_information():
    df, x = 3.0, 5 + 0.01 * np.random.default_rng(5).standard_t(3, 500)

    def loss(p):
        return -jnp.mean(jax.scipy.stats.t.logpdf(x, df, p["loc"], jnp.exp(p["log_scale"])))

    def product(p, v, *, df):
        precision = (df + 1) / (df + 3) * jnp.exp(-2 * p["log_scale"])
        return {"loc": precision * v["loc"], "log_scale": 2 * df / (df + 3) * v["log_scale"]}

    optimizer = optax.chain(optim.scale_by_inverse_fisher(product), optax.scale(-1.0))
    path = descend(optimizer, jax.grad(loss), {"loc": 4.0, "log_scale": 0.0}, 40, df=df, other=1)
    _, loc, scale = stats.t.fit(100 * (x - 5), fdf=df)
    found = [100 * (path["loc"][-1] - 5), 100 * np.exp(path["log_scale"][-1])]
    assert_allclose(found, [loc, scale], atol=2e-4)


def test_a_solve_that_is_cut_short_says_so_and_points_downhill():
    diagonal, gradient = np.arange(1.0, 301), np.ones(300)
    part = optim.scale_by_inverse_fisher(lambda _, v: diagonal * v, max_cg_steps=3)
    direction, state = part.update(gradient, part.init(gradient), gradient)
    assert state.num_products == 3 and direction @ gradient > 0
    assert_allclose(state.residual, np.linalg.norm(diagonal * direction - 1) / np.sqrt(300))
    assert not part.update(0 * gradient, state, gradient)[0].any()


@pytest.mark.slow
@pytest.mark.default_mode
@pytest.mark.parametrize("is_model", [False, True])
@pytest.mark.parametrize(
    ("family", "start", "x"),
    [
        (families.categorical(3), [0.0, 4.0, 0.0], [0, 0, 1, 2, 2, 2, 2, 1, 0, 2]),
        (jef.Family(lambda x: x, None, jax.nn.softplus), 30.0, [0, 1, 0, 0]),
        (families.poisson(), -5.0, [900, 1100]),
    ],
)
def test_a_confident_start_does_not_run_away(family, start, x, is_model):
    def loss_fn(eta, batch, key):
        return jef.log_loss(family, eta, batch)

    optimizer = optim.natural_gradient(family, 0.5)
    if is_model:
        optimizer = optim.model_natural_gradient(family, lambda eta, _: eta, 0.5, damping=1e-6)
    options = {"batch_size": len(x), "num_epochs": 60}
    result = optim.train(jax.random.key(0), loss_fn, jnp.array(start), x, optimizer, **options)
    assert_allclose(jef.to_mean(family, result.params), jef.fit(family, x).mean_params, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", [families.categorical(10), families.bernoulli()])
def test_whole_steps_converge_from_any_logits(family):
    rng, optimizer = np.random.default_rng(0), optim.natural_gradient(family, 1.0)
    start, target = (rng.normal(0, scale, (500, *family.param_shape)) for scale in (8, 1.5))
    mu, state = jef.to_mean(family, target), optimizer.init(start)

    def step(_, eta):
        return eta + optimizer.update(jef.to_mean(family, eta) - mu, state, eta)[0]

    assert_allclose(jef.to_mean(family, jax.lax.fori_loop(0, 200, step, start)), mu, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "start", "target"),
    [
        (families.normal(), [0, -0.5], [10, -0.2]),
        (GAMMA, [100.0, -10], [20, -0.5]),
        (families.poisson(), 0.0, 4.0),
        (families.bernoulli(), -5.0, 6.0),
    ],
)
def test_a_whole_step_on_the_kl_lands_on_a_far_target(family, start, target):
    start = jnp.array(start)
    gradient = jax.grad(jef.kl_divergence, 1)(family, start, target)
    assert_allclose(
        start + first_update(optim.natural_gradient(family, 1.0), gradient, start), target
    )
