"""The main calls as most users make them: x64 off, and data as they hold them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm
from marks import slow_if
from numpy.testing import assert_allclose
from scipy import stats

import jexpfam as jef
from jexpfam import bayes, families, glm, mixture, optim

pytestmark = [pytest.mark.default_mode, pytest.mark.filterwarnings("ignore:.*is float64")]

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(200, 2)) * (RNG.uniform(size=(200, 2)) < 0.7)
Y = RNG.poisson(np.exp(1 + X @ [0.5, -0.25]))
REFERENCE = sm.GLM(Y, sm.add_constant(X), sm.families.Poisson()).fit()


def assert_is_the_reference(fit):
    assert fit.converged and fit.params.dtype == np.float64
    assert_allclose(fit.params, REFERENCE.params, rtol=1e-4)
    assert_allclose(fit.std_errors, REFERENCE.bse, rtol=1e-4)


class TestFamilies(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_densities_fits_and_draws(self):
        family, oracle = families.gamma(), stats.gamma(3, scale=0.5)
        x = oracle.rvs(500, random_state=0)
        eta = jef.from_standard(family, concentration=3, rate=2)
        assert eta.dtype == np.float32
        assert_allclose(self.variant(jef.log_prob)(family, eta, x), oracle.logpdf(x), atol=1e-5)
        assert_allclose(self.variant(jef.entropy)(family, eta), oracle.entropy(), rtol=1e-5)
        shape, _, scale = stats.gamma.fit(x, floc=0)
        estimate = self.variant(jef.fit)(family, x)
        assert_allclose(estimate.natural_params, [shape, -1 / scale], rtol=1e-4)
        draws = self.variant(lambda key: jef.sample(key, family, eta, 2000))(KEY)
        assert stats.kstest(draws, oracle.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "layout",
    slow_if(
        lambda layout: layout not in ("dense", "dok_array"),
        ["dense", "list", "frame", "csr_array", "coo_matrix", "dok_array", "lil_array"],
    ),
)
def test_a_regression_on_each_kind_of_design(layout):
    dense = {"dense": np.asarray, "list": np.ndarray.tolist, "frame": pd.DataFrame}
    design = (dense.get(layout) or getattr(scipy.sparse, layout))(X)
    fit = glm.fit(glm.poisson(), design, Y)
    assert_is_the_reference(fit)
    assert_allclose(fit.predict(design), REFERENCE.mu, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, dict])
def test_a_formula_with_a_text_column(make):
    group = np.where(X[:, 0] > 0, "high", "low")
    fit = glm.fit_formula(glm.poisson(), "y ~ g", make({"y": Y, "g": group.tolist()}))
    high, low = (np.log(Y[group == level].mean()) for level in ("high", "low"))
    assert_allclose(fit.params, [high, low - high], rtol=1e-4)
    assert "g[T.low]" in str(fit.summary())


@pytest.mark.slow
def test_many_fits_a_stream_and_a_path():
    many = glm.fit_many(glm.poisson(), X, np.stack([Y, Y]))
    assert_allclose(many.params, [REFERENCE.params] * 2, rtol=1e-4)
    parts = [(X[:120], Y[:120]), (X[120:], Y[120:])]
    assert_is_the_reference(glm.fit_stream(glm.poisson(), lambda: iter(parts)))
    assert_allclose(glm.fit_path(glm.poisson(), X, Y).params[-1], REFERENCE.params, atol=0.02)


@pytest.mark.slow
def test_training():
    def loss(params, batch, key):
        return glm.log_loss(glm.poisson(), params, *batch)

    result = optim.train(
        KEY, loss, jnp.zeros(3), (X, Y), optax.sgd(0.1), batch_size=200, num_epochs=200
    )
    assert_allclose(result.params, REFERENCE.params, rtol=1e-3)


@pytest.mark.slow
def test_a_mixture_and_a_posterior():
    fit = mixture.fit(KEY, families.poisson(), [0, 1, 2, 1, 40, 50], 2)
    assert_allclose(np.sort(np.exp(fit.natural_params)), [1, 45], rtol=1e-4)
    posterior = bayes.update(bayes.prior(families.poisson(), 2.0, 1), [3, 7])
    assert_allclose(bayes.log_predictive(posterior, 4), stats.nbinom.logpmf(4, 12, 0.75), rtol=1e-5)
