"""Fits start no threads, and may run side by side in the user's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import statsmodels.api as sm
from numpy.testing import assert_allclose

from jexpfam import glm


def test_a_large_fit_starts_no_thread(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", None)
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    assert glm.fit(glm.binomial(), X, X[::-1, 0] > 0).converged


def test_fits_from_several_threads_agree():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70_000, 6))
    y = rng.poisson(np.exp(X[:, 0] / 3))
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda _: glm.fit(glm.poisson(), X, y), range(3)))
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-13)
    for fit in fits:
        np.testing.assert_array_equal(fit.params, fits[0].params)
        assert_allclose(fit.params, expected.params, atol=1e-9)
        assert_allclose(fit.std_errors, expected.bse, rtol=1e-6)
