"""Data as users hold them, and the messages for bad data."""

import jax
import numpy as np
import pandas as pd
import pytest

import jexpfam as jef
from jexpfam import glm

X = np.array([[0, 0], [1, 0], [0, 1], [1, 1], [2, 0], [0, 2]], float)
Y = np.array([1, 3, 2, 6, 4, 0])


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


def test_lists_frames_integers_and_booleans_fit_as_arrays_do():
    expected = glm.fit(glm.poisson(), X, Y).params
    frame = pd.DataFrame({"a": X[:, 0].astype(int), "b": pd.array(X[:, 1], dtype="Int64")})
    for design, y in [
        (X.tolist(), Y.tolist()),
        (frame, pd.Series(Y)),
        (jax.numpy.asarray(X), Y * 1.0),
    ]:
        np.testing.assert_allclose(glm.fit(glm.poisson(), design, y).params, expected, rtol=1e-12)
    flags = glm.fit(glm.poisson(), X > 0, Y > 1).params
    np.testing.assert_allclose(flags, glm.fit(glm.poisson(), 1.0 * (X > 0), 1.0 * (Y > 1)).params)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"X": X[:, 0]}, r"`X` must have shape \(rows, columns\).*X\[:, None\]"),
        ({"X": X[:0], "y": Y[:0]}, "`X` has no rows"),
        ({"X": changed(X, (3, 1), np.nan)}, "`X` holds .* in row 3"),
        ({"X": changed(X, (2, 0), np.inf)}, "`X` holds .* in row 2"),
        ({"X": pd.DataFrame({"a": list("uvwxyz")})}, r"`X` must be .* numbers.*columns \['a'\]"),
        ({"y": Y[:5]}, "`X` has 6 rows, but `y` has shape"),
        ({"y": Y[:, None]}, r"`y` must have shape.*`y\[:, 0\]`"),
        ({"y": changed(Y, 4, np.nan)}, "`y` holds nan in row 4"),
        ({"y": changed(Y, 1, -1)}, "`y` holds -1.* in row 1.*off the support"),
        ({"y": changed(Y, 1, 0.5)}, "row 1.*quasi_poisson"),
        ({"weights": changed(Y, 2, -1), "offset": 0.0 * Y}, "`weights` holds -1.* in row 2"),
        ({"weights": 0.0 * Y, "offset": 0.0 * Y}, "`weights` are all zero"),
        ({"weights": 1.0 + Y, "offset": changed(Y, 5, np.inf)}, "`offset` holds inf in row 5"),
        ({"weights": Y[:3]}, r"`weights` must have shape \(6,\)"),
        ({"frequencies": -Y}, "`frequencies` holds -1"),
        ({"offset": X}, r"`offset` must have shape \(6,\)"),
        ({"l2": -1.0}, "`l2` must be finite and at least 0"),
        ({"l1": [1.0, 1.0, 1.0]}, "`l1` must be one number or have the shape of `coef`"),
        ({"init": [0.0, 0.0]}, r"`init` has shape \(2,\).*\(3,\)"),
        ({"cov_type": "HC9"}, "`cov_type` must be one of"),
        ({"cov_type": "cluster"}, "`clusters` and .* go together"),
        ({"cov_type": "cluster", "clusters": [1, 1, None, 2, 2, 2]}, "`clusters` holds missing"),
        ({"response": glm.binomial(trials=[9, 9])}, "batch shape .* 6 rows"),
        ({"response": glm.gaussian(), "firth": True}, "`firth` needs a fixed dispersion"),
        ({"X": np.zeros((6, 5000))}, "5001 coefficients.*cov_type=None"),
    ],
)
def test_bad_input_names_the_argument_and_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        glm.fit(**({"response": glm.poisson(), "X": X, "y": Y} | arguments))


def test_bad_responses_and_links_are_refused():
    with pytest.raises(TypeError, match=r"glm.poisson\(\)"):
        glm.fit(glm.poisson, X, Y)
    with pytest.raises(ValueError, match="named links are identity, log"):
        glm.poisson("exp")
    with pytest.raises(ValueError, match="`power` must be 0, or at least 1"):
        glm.tweedie(0.5)


@pytest.mark.slow
def test_under_jit_and_vmap_each_lane_has_its_own_status():
    responses = np.stack([Y, changed(Y, 0, np.nan), 0 * Y, changed(Y, 0, -2)])
    fits = jax.jit(jax.vmap(lambda y: glm.fit(glm.poisson(), X, y)))(responses)
    names = [jef.Status(status).name for status in fits.status.tolist()]
    assert names == ["CONVERGED", "INVALID_DATA", "BOUNDARY", "INVALID_DATA"]
    np.testing.assert_allclose(fits.params[0], glm.fit(glm.poisson(), X, Y).params, rtol=1e-10)
    assert np.isnan(fits.params[1]).all()


def test_repeats_and_similar_sizes_compile_nothing(caplog):
    rng = np.random.default_rng(0)

    def run(rows, trials):
        response = glm.binomial(trials=trials)
        glm.fit(response, rng.normal(size=(rows, 2)), rng.integers(0, 4, rows), l2=trials / 100)

    run(40, 3)
    with jax.log_compiles():
        for rows in (40, 41, 57):
            run(rows, rows)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_rounding_float64_data_warns_only_where_it_happens():
    with jax.enable_x64(False):
        assert glm.fit(glm.poisson(), X, Y).params.dtype == np.float64
        with pytest.warns(UserWarning, match="`X` is float64.*jax_enable_x64"):
            jax.eval_shape(lambda y: glm.fit(glm.poisson(), X, y), Y)


def test_pandas_rows_in_another_order_are_refused_not_paired_by_position():
    frame = pd.DataFrame({"a": X[:, 0], "y": Y, "w": 1 + X[:, 1]})
    moved = frame.sort_values("y")
    for call in (
        lambda: glm.fit(glm.poisson(), frame[["a"]], moved.y),
        lambda: glm.fit(glm.poisson(), frame[["a"]], Y, cov_type="cluster", clusters=moved.w),
        lambda: glm.fit_formula(glm.poisson(), "y ~ a", moved, weights=frame.w),
        lambda: jef.fit(jef.families.poisson(), frame.y, moved.w),
    ):
        with pytest.raises(ValueError, match="same rows in different orders"):
            call()
    relabelled = pd.Series(Y, index=range(10, 16))
    fits = glm.fit(glm.poisson(), pd.DataFrame(X), relabelled), glm.fit(glm.poisson(), X, Y)
    np.testing.assert_allclose(fits[0].params, fits[1].params, rtol=1e-12)


@pytest.mark.parametrize(
    "formula, message",
    [("y ~ a + (1|g)", "no mixed models"), ("y ~ as.factor(g)", "C\\(g\\)"), ("y/g ~ a", "trials")],
)
def test_habits_from_r_get_their_translation(formula, message):
    with pytest.raises(ValueError, match=message) as caught:
        glm.fit_formula(glm.poisson(), formula, {"y": Y, "a": X[:, 0], "g": X[:, 1]})
    assert "\x1b" not in str(caught.value)


def test_a_dict_of_scalars_is_one_new_row():
    fit = glm.fit_formula(glm.poisson(), "y ~ a + b", {"y": Y, "a": X[:, 0], "b": X[:, 1]})
    np.testing.assert_allclose(fit.predict({"a": 1, "b": 1}), np.exp([fit.params.sum()]))
    assert "names=('Intercept', 'a', 'b')" in repr(fit)


@pytest.mark.parametrize("response", [glm.binomial, glm.quasi_binomial])
def test_trials_in_the_wrong_place_are_told_the_right_one(response):
    with pytest.raises(TypeError, match="trials=10"):
        response(10)
    with pytest.raises(ValueError, match=r"fit_formula.*trials='n'"):
        response(trials="n")
