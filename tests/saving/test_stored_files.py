"""The files of format 1 open, and give the answers that they gave when they were written."""

import concurrent.futures
import copy
import dataclasses
import multiprocessing
import pickle
import runpy
from pathlib import Path

import jax
import joblib
import numpy as np
import pytest
from marks import slow_if
from saved_objects import NEW_ROWS, answers, assert_same, globals_in
from test_public_api import exported

import jexpfam as jef
from jexpfam import glm

FOLDER = Path(__file__).with_name("format_1")
GROUPS = {group.__name__: group for group in runpy.run_path(FOLDER / "write.py")["GROUPS"]}


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


def assert_gives(value, expected):
    found = answers(value)
    assert found["kind"] == expected["kind"]
    for name in expected.keys() - {"kind"}:
        dtype = expected[name].dtype  # a fit now shows the float64 digits that it kept hidden
        assert found[name].dtype in (dtype, np.float64 if isinstance(value, glm.Fit) else dtype)
        tolerance = 1e-6 if dtype == np.float32 else 1e-9
        np.testing.assert_allclose(found[name], expected[name], tolerance, err_msg=str(name))


@pytest.mark.parametrize("name", GROUPS)
def test_a_stored_file_gives_its_answers(name):
    assert globals_in((FOLDER / f"{name}.pkl").read_bytes()) == {"jexpfam.restore"}
    for value, expected in stored(name):
        assert_gives(value, expected)


@pytest.mark.parametrize("name", ["built_in_families", "responses"])
def test_a_stored_declaration_is_the_one_made_today(name):
    today = GROUPS[name]()
    for value, _ in stored(name):
        assert_same(value, today[today.index(value)])


@pytest.mark.parametrize(
    "name", slow_if(lambda name: name not in ("built_in_families", "responses"), GROUPS)
)
def test_what_is_made_today_is_plain_data_too(name):
    for value in GROUPS[name]():
        data = pickle.dumps(value)
        assert globals_in(data) == {"jexpfam.restore"}
        for twin in (pickle.loads(data), copy.deepcopy(value)):
            assert repr(twin) == repr(value)
            assert_gives(twin, answers(value))


def test_every_public_result_is_in_a_stored_file():
    names = b"".join(path.read_bytes() for path in FOLDER.glob("*.pkl"))
    records = {
        name.removeprefix("jexpfam.")
        for name, value in exported()
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    }
    # These two are abstract, and these two hold nothing but a user's functions.
    records -= {"glm.Design", "supports.Support", "Frame", "Parameterization"}
    # These are scikit-learn's estimators and no results. It pickles them in its own way.
    records -= {"sklearn.GLMClassifier", "sklearn.GLMRegressor"}
    assert not [name for name in records if name.encode() not in names]


def test_a_loaded_fit_compiles_nothing_new(caplog):
    def use(fit):
        return fit.summary(), fit.predict_interval(X), jax.jit(glm.Fit.conf_int)(fit)

    X, y = np.arange(12.0).reshape(6, 2) ** 0.5, [0, 1, 0, 3, 9, 2]
    fit = glm.fit(glm.poisson(), X, y)
    expected = use(fit)
    assert globals_in(pickle.dumps(fit)) == {"jexpfam.restore"}
    with jax.log_compiles():
        found = use(pickle.loads(pickle.dumps(fit)))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text
    np.testing.assert_equal(*jax.device_get((found[1:], expected[1:])))
    assert found[0] == expected[0]


def test_a_float64_fit_is_not_rounded_silently():
    fit = stored("regressions")[2][0]
    expected = fit.predict(NEW_ROWS)
    data, on_device = pickle.dumps(fit), pickle.dumps(jax.device_put(fit))
    with jax.enable_x64(False):
        np.testing.assert_array_equal(pickle.loads(data).predict(NEW_ROWS), expected)
        with pytest.warns(UserWarning, match="This Fit was saved in float64"):
            rounded = pickle.loads(on_device)
        np.testing.assert_allclose(rounded.predict(NEW_ROWS), expected, rtol=1e-6)


@pytest.mark.slow
def test_other_processes_predict_and_print_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(jef.__file__).parents[1]))
    joblib.dump(stored("regressions")[2][0], tmp_path / "fit.joblib")
    fit = joblib.load(tmp_path / "fit.joblib")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(fit.summary).result() == fit.summary()
        np.testing.assert_array_equal(
            pool.submit(fit.predict, NEW_ROWS).result(), fit.predict(NEW_ROWS)
        )
    own = jef.Family(lambda x: x, None, lambda eta: eta**2 / 2)
    (estimate,) = joblib.Parallel(2)([joblib.delayed(jef.fit)(own, [1.0, 2.0])])
    assert estimate.natural_params == pytest.approx(1.5)
