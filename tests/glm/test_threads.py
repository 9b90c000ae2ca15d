"""Work that is spread over the cores leaves the process as it found it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

from jexpfam import glm
from jexpfam.glm._data._host import map_on_cores


def blas_threads(_=None):
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.fixture(autouse=True)
def _two_blas_threads():
    with threadpool_limits(2, "blas"):
        if set(blas_threads()) != {2}:
            pytest.skip("this BLAS has no threads to limit")
        yield


def test_blas_is_limited_meanwhile_and_restored_after_an_error():
    assert all(1 in threads for threads in map_on_cores(blas_threads, [0, 1]))
    with pytest.raises(ZeroDivisionError):
        map_on_cores(lambda n: 1 / n, [1, 0])
    assert set(blas_threads()) == {2}


def test_a_call_within_a_call_does_not_wait_for_it():
    assert map_on_cores(lambda n: map_on_cores(abs, [n, -n]), [1, 2]) == [[1, 1], [2, 2]]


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
    assert set(blas_threads()) == {2}
