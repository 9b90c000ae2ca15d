"""The main calls under `jax_numpy_rank_promotion="raise"`.

A promotion is refused while tracing, so most routes are traced and not compiled.
"""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from jexpfam import glm

RNG = np.random.default_rng(0)
X, WEIGHTS, OFFSET = RNG.normal(size=(40, 3)), RNG.uniform(1, 2, 40), RNG.normal(size=40) / 9
COUNTS, CLASSES = RNG.poisson(np.exp(1 + X[:, 0] / 2)), np.arange(40) % 3
ROWS = {"weights": WEIGHTS, "offset": OFFSET}
POISSON, SOFTMAX = glm.poisson(), glm.softmax(3)


@pytest.fixture(autouse=True)
def _strict():
    # Set globally, since `fit_many` works in threads of its own.
    before = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "raise")
    yield
    jax.config.update("jax_numpy_rank_promotion", before)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("response", "y", "options"),
    [
        (SOFTMAX, CLASSES, {"cov_type": "HC3", "weights": WEIGHTS, "frequencies": CLASSES + 1}),
        (POISSON, COUNTS, {"l1": 0.1, "l2": np.ones(3), "cov_type": None, **ROWS}),
        slow(SOFTMAX, CLASSES, {"cov_type": "cluster", "clusters": np.arange(40) // 4}),
        slow(SOFTMAX, CLASSES, {"l1": np.ones(3), "l2": 0.1, "cov_type": None}),
        slow(SOFTMAX, CLASSES, {"l2": np.ones((3, 2)), "init": np.zeros((4, 2))}),
        slow(glm.binomial("probit", COUNTS + 2), COUNTS, {"cov_type": "observed"}),
        slow(glm.binomial(), CLASSES > 0, {"firth": True}),
        slow(glm.negative_binomial(), COUNTS, ROWS),
        slow(glm.gamma(), WEIGHTS, {"intercept": False, "cov_type": "HC1"}),
        slow(glm.beta(), WEIGHTS - 1, {}),
        slow(glm.gaussian_location_scale(), WEIGHTS, {}),
        slow(glm.dirichlet(3), RNG.dirichlet(np.ones(3), 40), {}),
    ],
)
def test_a_traced_fit_and_its_inference(response, y, options):
    def run(X):
        fit = glm.fit(response, X, y, **options)
        if fit.covariance is None:
            return fit.predict(X, offset=options.get("offset"))
        return fit.p_values, fit.conf_int(), fit.predict_interval(X, offset=options.get("offset"))

    assert jax.tree.leaves(jax.eval_shape(run, X))


@pytest.mark.parametrize(("response", "y"), [(POISSON, COUNTS), (SOFTMAX, CLASSES)])
def test_the_loss_and_predictions_on_each_layout(response, y):
    factors = glm.design(X[:, :1], categories=[(CLASSES, 3)])
    params = np.zeros((5, 4, *response.predictor_shape))

    def run(params, X):
        both = glm.log_loss_and_grad(response, params, X, y, weights=WEIGHTS)
        gradient = jax.grad(glm.log_loss, 1)(response, params, X, y, weights=WEIGHTS)
        return both, gradient, glm.predict(response, params, X)

    for design in (X, factors, glm.design(scipy.sparse.csr_array(X))):
        assert jax.eval_shape(jax.vmap(run, (0, None)), params, design)[1].shape == params.shape


def test_a_formula_and_its_reports():
    frame = pd.DataFrame({"y": COUNTS, "x": X[:, 0], "z": X[:, 1], "w": WEIGHTS})
    fit = glm.fit_formula(glm.quasi_poisson(), "y ~ x + z", frame, weights="w")
    assert "Intercept" in str(fit.summary()) and fit.predict(frame).shape == (40,)
    assert glm.diagnostics(fit, frame).leverage.sum() == pytest.approx(3)


@pytest.mark.slow
@pytest.mark.parametrize(("response", "y"), [(glm.gaussian(), COUNTS), (SOFTMAX, CLASSES)])
def test_nested_fits_and_their_reports(response, y):
    small, large = (glm.fit(response, columns, y) for columns in (X[:, :1], X))
    assert 0 < glm.anova(small, large).p_values[1] < 1 and str(large.summary())
    assert glm.diagnostics(large, X, y).leverage.sum() == pytest.approx(large.params.size)


@pytest.mark.slow
@pytest.mark.parametrize(("response", "y"), [(POISSON, COUNTS), (SOFTMAX, CLASSES)])
def test_many_responses_a_stream_and_a_path(response, y):
    many = glm.fit_many(response, X, np.stack([y, y[::-1]]), weights=WEIGHTS)
    assert many.converged.all() and many.p_values.shape == many.params.shape
    assert len(many.predict(X)) == 2
    stream = glm.fit_stream(response, lambda: [(X[:25], y[:25]), (X[25:], y[25:])])
    assert stream.converged
    path = glm.fit_path(response, X, y, num_penalties=4, folds=2, weights=WEIGHTS)
    assert path.converged.all() and len(path.predict(X)) == 40


@pytest.mark.slow
def test_the_routes_for_structured_wide_and_long_designs():
    def traced(design, y, **options):
        return jax.eval_shape(lambda X: glm.fit(POISSON, X, y, **options).params, design).shape

    assert traced(glm.design(X, categories=[(CLASSES, 3)]), COUNTS) == (6,)
    assert traced(glm.design(scipy.sparse.csr_array(X)), COUNTS, weights=WEIGHTS) == (4,)
    assert traced(np.ones((40, 5000)), COUNTS, l2=1.0, cov_type=None) == (5001,)
    gradient = jax.grad(lambda X: glm.fit(glm.negative_binomial(), X, COUNTS).params[1])
    assert jax.eval_shape(gradient, X).shape == X.shape
    long = RNG.normal(size=(300_000, 3))
    assert glm.fit(POISSON, long, RNG.poisson(np.exp(long[:, 0] / 2))).converged
