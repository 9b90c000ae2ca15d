import numpy as np
import pytest
from scipy import stats

from jexpfam.glm._inference._tails import critical_value, two_sided_tail

DF = np.array([0.5, 1, 2, 3.7, 10, 30, 200, 1e4, 1e7, np.inf])[:, None]


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 2e-12), (np.float32, 1e-4)])
def test_tail_is_accurate_far_out(dtype, rtol):
    t = np.array([0, 1e-6, -0.3, 1, 2, -5, 12, 36, 1e3, 1e8, 1e30, np.inf], dtype)
    got, want = two_sided_tail(t, DF.astype(dtype)), 2 * stats.t.sf(np.abs(t.astype(float)), DF)
    want[1] = 2 / np.pi * np.arctan2(1, np.abs(t.astype(float)))  # scipy loses digits near 0
    assert got.dtype == dtype
    np.testing.assert_allclose(got, want, rtol, 1e3 * np.finfo(dtype).tiny)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_critical_value(dtype, rtol):
    tail = np.array([0.9, 0.5, 0.05, 1e-3, 1e-9], dtype)
    want = stats.t.isf(tail.astype(float) / 2, DF)
    np.testing.assert_allclose(critical_value(tail, DF.astype(dtype)), want, rtol)


def test_no_degrees_of_freedom_or_no_statistic_give_nan():
    assert np.isnan(two_sided_tail(np.array([1.0, np.nan]), np.array([0.0, 5.0]))).all()
