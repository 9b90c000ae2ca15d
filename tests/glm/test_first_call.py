"""What a user meets in JAX's default mode: no compiling for new shapes, and float64's answers."""

import gc
import tracemalloc
import warnings
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

from jexpfam import Status, glm
from jexpfam.glm._solving import _direct

pytestmark = pytest.mark.default_mode

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": rng.normal(size=900), "g": rng.choice(list("abcd"), 900)})
FRAME["y"], FRAME["t"] = rng.poisson(np.exp(1 + FRAME.x / 3)), rng.uniform(1, 2, 900)


@pytest.fixture
def compilations():
    events = []

    def listen(name, seconds, **_):
        events.extend([name] * ("backend_compile" in name))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def analyse(formula, frame, **options):
    fit = glm.fit_formula(glm.poisson(), formula, frame, **options)
    fit.summary(), fit.predict(frame[:7]), fit.predict_interval(frame[:9]), fit.conf_int()


def test_after_a_first_fit_no_shape_or_option_compiles(compilations):
    analyse("y ~ x", FRAME)
    jax.jit(lambda x: x + 1)(1)
    assert compilations, "the counter is deaf"
    compilations.clear()
    analyse("y ~ x * g", FRAME[:899], cov_type="HC3")
    analyse("y ~ g + offset(log(t))", FRAME[:50], cov_type="observed", weights="t")
    analyse("y ~ poly(x, 3)", FRAME, cov_type="cluster", clusters=np.arange(900) % 30)
    glm.fit(glm.poisson(), scipy.sparse.csr_array(FRAME[["x", "t"]]), FRAME.y, l1=0.01).summary()
    glm.fit_path(glm.poisson(), "y ~ x + g", FRAME, num_penalties=3, folds=2).predict(FRAME)
    glm.fit_stream(glm.poisson(), lambda: [(FRAME[["x"]], FRAME.y)])
    assert not compilations


def test_after_a_first_batch_no_other_compiles(compilations):
    glm.fit_many(glm.poisson(), FRAME[["x"]], [FRAME.y] * 3).to_frame()
    compilations.clear()
    glm.fit_many(glm.poisson(), FRAME[["x", "t"]][:80], [FRAME.y[:80]] * 50).to_frame()
    assert not compilations


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_fits_of_many_shapes_leave_memory_flat(count, compilations):
    X, y = np.random.default_rng(1).normal(size=(1100, 6)), np.resize(FRAME.y, 1100)

    def memory_after(shapes):
        for k in shapes:
            glm.fit(glm.poisson(), X[: 60 + k, : 1 + k % 6], y[: 60 + k])
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays()), len(compilations)

    memory_after(range(6))
    tracemalloc.start()
    try:
        before, after = memory_after(range(6)), memory_after(range(6, 6 + count))
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 200_000 and after[1:] == before[1:]


@pytest.mark.parametrize("many", [False, True])
def test_ctrl_c_stops_a_fit_and_the_next_one_runs(monkeypatch, many):
    def fit():
        return (glm.fit_many if many else glm.fit)(
            glm.poisson(), FRAME[["x"]], [FRAME.y] * 2 if many else FRAME.y
        )

    expected = fit().params
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_direct, "solve_definite", mock.Mock(side_effect=KeyboardInterrupt))
        fit()
    assert not jax.config.jax_enable_x64
    np.testing.assert_array_equal(fit().params, expected)


def test_float64_input_is_never_rounded():
    seconds = 1.7e9 + 10 * FRAME.x.to_numpy()[:, None]  # which float32 would make a constant
    fit = glm.fit(glm.poisson(), seconds, FRAME.y)
    expected = sm.GLM(FRAME.y, sm.add_constant(seconds - 1.7e9), sm.families.Poisson()).fit(
        tol=1e-13
    )
    assert fit.params.dtype == np.float64
    assert_allclose([fit.params[1], fit.std_errors[1]], [expected.params.x1, expected.bse.x1], 2e-7)
    assert_allclose(fit.predict(seconds), expected.fittedvalues, 1e-6)


def rare_reference():
    rng = np.random.default_rng(2)
    region = np.r_[np.zeros(10, int), rng.integers(1, 12, 50_000)]
    year = rng.integers(2018, 2024, len(region)).astype(np.float32)[:, None]
    y = rng.poisson(np.exp(1.5 + region / 20))
    return glm.poisson(), glm.design(year, [(region, 12)]), y, {}


def sparse_years():
    X = np.c_[2005 + 12 * FRAME.x, FRAME.t].astype(np.float32)
    return glm.poisson(), glm.design(scipy.sparse.csr_array(X)), FRAME.y.to_numpy(), {}


def far_row():
    X = FRAME[["x", "t"]].to_numpy(np.float32)
    X[FRAME.y.argmax(), 0] = 99_999
    return glm.binomial(), X, FRAME.y.to_numpy() > 2, {}


def tiny_ridge():
    X = FRAME[["x"]].to_numpy(np.float32)[:40]
    return glm.binomial(), X, X[:, 0] > 0, {"l2": 1e-7}


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", [rare_reference, sparse_years, far_row, tiny_ridge])
def test_what_is_hard_for_float32_is_right_and_no_separation(case, traced):
    response, X, y, options = case()

    def fit(X):
        return glm.fit(response, X, y, **options)

    with jax.enable_x64(True):
        exact = fit(jax.tree.map(lambda v: np.asarray(v, float if v.dtype == "f" else None), X))
        params, errors = np.asarray(exact.params), np.asarray(exact.std_errors)
    found = (jax.jit(fit) if traced else fit)(X)
    assert found.converged and found.route.startswith("traced" if traced else "host")
    assert np.all(abs(found.params - params) < 0.01 * errors)
    assert_allclose(found.std_errors, errors, 2e-3 if traced else 1e-5)


def test_two_levels_without_events_are_found_in_few_steps():
    frame = FRAME.assign(y=FRAME.y * FRAME.g.isin(["a", "c"]))
    with warnings.catch_warnings(action="ignore"):
        fit = glm.fit_formula(glm.poisson(), "y ~ x + g", frame)
    assert fit.status == Status.BOUNDARY and fit.num_steps < 30
    assert fit.divergent.tolist() == [False, False, True, False, True]


def test_firth_finds_the_higher_maximum_past_a_far_row():
    fit = glm.fit(glm.binomial(), np.r_[1:12, 60.0][:, None], np.repeat([0, 1], 6), firth=True)
    assert_allclose(fit.params, [-6.14844357, 0.94768529], 1e-5)
