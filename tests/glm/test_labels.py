"""Every public argument that can carry labels is matched by them, or refused by its name."""

import functools
import inspect
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jexpfam as jef
from jexpfam import glm
from jexpfam.sklearn import GLMClassifier, GLMRegressor

pytestmark = [pytest.mark.default_mode, pytest.mark.filterwarnings("ignore:.*only 4 clusters")]

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"a": rng.normal(size=24), "b": rng.normal(size=24), "y": rng.poisson(3, 24)},
    index=[f"s{row}" for row in rng.permutation(24)],
).assign(w=1.0 + np.arange(24) % 3, n=12 + np.arange(24) % 5, firm=np.arange(24) % 4)
X, POISSON, FORMULA = FRAME[["a", "b"]], glm.poisson(), "y ~ a + b"
TABLE = pd.DataFrame([FRAME.y, FRAME.y + 1], index=["g1", "g2"])
PARAMS = pd.Series({"Intercept": 1.0, "a": 0.2, "b": -0.1})
FIT, FITS = (
    functools.cache(lambda f=f, y=y: f(POISSON, X, y))
    for f, y in ((glm.fit, FRAME.y), (glm.fit_many, TABLE))
)
PATH = functools.cache(lambda: glm.fit_path(POISSON, X, FRAME.y, num_penalties=2, folds=2))

# For each argument with rows, a value; and for each with names, one.
ROWS = {
    "y": FRAME.y,
    "Y": TABLE,
    "weights": FRAME.w,
    "frequencies": FRAME.w,
    "sample_weight": FRAME.w,
    "offset": FRAME.w,
    "clusters": FRAME.firm,
    "folds": FRAME.firm,
    "trials": FRAME.n,
    "response": FRAME.n,
    "context": FRAME.w,
    "categories": FRAME.firm,
}
NAMES = {
    "l1": pd.Series({"a": 0.5, "b": 0.0}),
    "l2": pd.Series({"a": 0.5, "b": 0.0}),
    "penalty_factors": pd.Series({"a": 2.0, "b": 1.0}),
    "init": PARAMS,
    "params": PARAMS,
    "hypothesis": PARAMS,
}
# The rows that all others are compared with, and those that have a test of their own below.
OTHERWISE = {"X", "frame", "batches", "value", "auxiliary"}
PLAIN = {
    *(
        "fit",
        "fits",
        "formula",
        "intercept",
        "cov_type",
        "firth",
        "max_steps",
        "missing",
        "options",
    ),
    *("kind", "level", "index", "test", "dispersion", "base_measure", "progress", "standardize"),
    *("l1_ratio", "penalties", "num_penalties", "min_ratio", "seed"),
}
CALLS = {
    **{
        name: lambda name=name: getattr(glm, name)
        for name in (
            "design",
            "diagnostics",
            "fit",
            "fit_formula",
            "fit_many",
            "fit_path",
            "fit_stream",
            "log_loss",
            "log_loss_and_grad",
            "marginal_effects",
            "moderated_theta",
            "predict",
            "profile_intervals",
            "term_tests",
            "wald_test",
        )
    },
    "Fit.predict": lambda: FIT().predict,
    "Fit.predict_interval": lambda: FIT().predict_interval,
    "Fit.predict of many": lambda: FITS().predict,
    "Path.predict": lambda: PATH().predict,
    "GLMRegressor.fit": lambda: GLMRegressor().fit,
    "GLMClassifier.fit": lambda: GLMClassifier().fit,
}


def call(name, **arguments):
    """The call with these arguments, and whatever else they need."""
    function = CALLS[name]()
    known = inspect.signature(function).parameters
    usual = {"response": POISSON, "X": X, "y": FRAME.y, "Y": TABLE, "frame": FRAME, "fit": FIT()}
    usual |= {"formula": FORMULA, "params": PARAMS, "batches": lambda: [(X, FRAME.y)]}
    usual |= {"num_penalties": 2, "folds": None}
    if "response" in arguments:
        arguments["response"] = jef.families.binomial(arguments["response"])
    if "clusters" in arguments:
        arguments["cov_type"] = "cluster"
    if "categories" in arguments:
        arguments["categories"] = [(arguments["categories"], 4)]
    if "context" in arguments:
        arguments["context"], usual["formula"] = {"z": arguments["context"]}, "y ~ I(a * z)"
    if name == "fit_path" and arguments.keys() & {"trials", "context"}:
        usual |= {"X": usual["formula"], "y": FRAME}
    return function(**{key: value for key, value in usual.items() if key in known} | arguments)


def test_the_calls_are_all_that_take_data():
    functions = (name for name in glm.__all__ if inspect.isfunction(getattr(glm, name)))
    for name in set(functions) - CALLS.keys():
        assert not {"X", "frame"} & inspect.signature(getattr(glm, name)).parameters.keys()


@pytest.mark.parametrize("name", CALLS)
def test_every_argument_is_matched_or_refused(name):
    arguments = inspect.signature(CALLS[name]()).parameters.keys() - PLAIN - OTHERWISE
    assert arguments <= ROWS.keys() | NAMES.keys()
    for argument in arguments & ROWS.keys() - ({"response"} if name == "fit_stream" else set()):
        with pytest.raises(ValueError, match=rf"`{argument}\S*` .*in different orders"):
            call(name, **{argument: ROWS[argument].sort_index(axis=ROWS[argument].ndim - 1)})
    for argument in arguments & NAMES.keys():
        value = NAMES[argument]
        results = [call(name, **{argument: v}) for v in (value[::-1], value.to_numpy())]
        results = [getattr(r, "params", getattr(r, "statistic", r)) for r in results]
        assert_allclose(*(np.hstack(r) if isinstance(r, tuple) else r for r in results), 1e-12)
        with pytest.raises(ValueError, match=rf"`{argument}` .*lacks \['a'\].*unknown \['A'\]"):
            call(name, **{argument: value.rename({"a": "A"})})


MOVED = FRAME.sort_index()
SPREAD = glm.gaussian_location_scale()


@pytest.mark.parametrize(
    ("argument", "attempt"),
    [
        ("X[1]", lambda: glm.fit(SPREAD, (X, MOVED[["a"]]), FRAME.y.to_numpy())),
        ("y", lambda: glm.fit(POISSON, glm.design(X), MOVED.y)),
        ("clusters[1]", lambda: call("fit", clusters=[FRAME.firm, MOVED.w])),
        ("response", lambda: glm.fit(jef.families.binomial(MOVED.n), X, FRAME.y)),
        ("response", lambda: glm.fit(glm.zero_inflated(glm.binomial(trials=MOVED.n)), X, FRAME.y)),
        ("family", lambda: jef.fit(jef.families.binomial(MOVED.n), FRAME.y)),
        ("weights", lambda: call("fit_formula", frame=dict(FRAME), weights=MOVED.w)),
        ("Y[1]", lambda: call("fit_many", Y=[FRAME.y, MOVED.y])),
        ("Y", lambda: call("fit_many", Y=pl.from_pandas(TABLE[MOVED.index]))),
        ("offset", lambda: call("fit_many", offset=TABLE[::-1])),
        ("offset", lambda: FITS().predict(X, offset=TABLE[MOVED.index])),
        (
            "trials",
            lambda: glm.fit_stream(
                glm.binomial(), lambda: [{"X": X, "y": FRAME.y, "trials": MOVED.n}]
            ),
        ),
        (
            "value",
            lambda: glm.wald_test(
                FIT(), pd.DataFrame(np.eye(3)[1:], ["p", "q"]), value=pd.Series({"q": 1, "p": 0})
            ),
        ),
        ("y", lambda: glm.fit(POISSON, X, MOVED.y.rename({"s0": "typo"}))),
    ],
)
def test_labels_inside_other_objects_are_read_too(argument, attempt):
    with pytest.raises(ValueError, match=rf"`{re.escape(argument)}` .*in different orders"):
        attempt()


def test_a_header_of_text_is_compared_with_an_index_of_numbers():
    table = TABLE.set_axis([str(100 + row) for row in range(24)][::-1], axis=1)
    with pytest.raises(ValueError, match="in different orders"):
        glm.fit_many(POISSON, X.set_axis(range(100, 124)), table)


def test_a_lag_and_a_fresh_index_are_paired_by_position():
    expected = glm.fit(POISSON, X[:-1].to_numpy(), FRAME.y[1:].to_numpy()).params
    shuffled = X[:-1].set_axis(rng.permutation(30)[:23])
    for rows, y in ((X[:-1], FRAME.y[1:]), (shuffled, FRAME.y[1:].reset_index(drop=True))):
        assert_allclose(glm.fit(POISSON, rows, y).params, expected, 1e-12)


def test_a_series_in_the_context_goes_with_its_rows_in_arithmetic():
    frame = FRAME.set_axis(rng.permutation(24))
    fit = glm.fit_formula(POISSON, "y ~ I(a * z)", frame, context={"z": frame.w})
    assert_allclose(fit.params, glm.fit_formula(POISSON, "y ~ I(a * w)", frame).params, 1e-12)
    with pytest.raises(ValueError, match="context"):
        fit.predict(frame.sort_index())


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_columns_are_matched_by_name_in_any_frame(convert):
    frame = FRAME.reset_index(drop=True)
    fit = glm.fit(POISSON, convert(frame[["a", "b"]]), frame.y)
    assert fit.names == ("Intercept", "a", "b")
    assert_allclose(fit.predict(convert(frame[["w", "b", "a"]])), FIT().predict(X.to_numpy()))
    days = convert(frame[["a"]].assign(day=pd.date_range("2024-01-01", periods=24)))
    with pytest.raises(ValueError, match=r"columns \['day'\]"):
        glm.fit(POISSON, days, frame.y)


def test_a_prepared_design_keeps_its_names():
    assert glm.fit(POISSON, glm.design(X), FRAME.y).names == FIT().names
    with pytest.raises(ValueError, match="give its columns in order"):
        FIT().predict(glm.design(X[["b", "a"]]))


def test_several_predictors_are_matched_by_name():
    fit = glm.fit(SPREAD, (X, FRAME[["w"]]), FRAME.y)
    assert_allclose(fit.predict((X[["b", "a"]], FRAME[["a", "w"]])), fit.predict((X, FRAME[["w"]])))
    contrast = 0 * fit.to_frame().estimate
    contrast["loc", "b"] = 1
    assert_allclose(glm.wald_test(fit, contrast).p_value, fit.p_values[2, 0])
    offset = pd.DataFrame({"log scale": 0.0, "loc": FRAME.w})
    rows = X, FRAME[["w"]]
    assert_allclose(fit.predict(rows, offset=offset), fit.predict(rows) + FRAME.w)


def test_auxiliary_parameters_are_matched_by_name():
    loss = functools.partial(glm.log_loss, glm.ordinal(3), [0.1, 0.2], X, FRAME.y % 3)
    assert loss(auxiliary=pd.Series({"1|2": 1.0, "0|1": -1.0})) == loss(auxiliary=[-1.0, 1.0])


@pytest.mark.parametrize(
    "index", [np.arange(24.0), pd.CategoricalIndex(range(24)), [str(row) for row in range(24)]]
)
def test_labels_of_another_type_are_the_same_labels(index):
    y = FRAME.y.set_axis(pd.CategoricalIndex(range(24)[::-1], range(24)[::-1]))
    with pytest.raises(ValueError, match="in different orders"):
        glm.fit(POISSON, X.set_axis(index), y)


@pytest.mark.parametrize("term", ["firm.map(score)", "score[firm]", "score.loc[firm].to_numpy()"])
def test_a_table_in_the_context_is_no_column(term):
    context = {"score": pd.Series([9.0, 5, 2, 1], [3, 2, 1, 0])}
    fit = glm.fit_formula(POISSON, f"y ~ I({term})", FRAME, context=context)
    expected = np.exp(fit.intercept + fit.coef * context["score"].to_numpy())
    for rows in ({"firm": [3, 2, 1, 0]}, pd.DataFrame({"firm": [3, 2, 1, 0]}, [3, 2, 1, 0])):
        assert_allclose(fit.predict(rows), expected)


def test_a_fit_remembers_the_labels_that_its_predictions_need():
    with pytest.raises(ValueError, match="same responses in different orders"):
        FITS().predict(X, offset=TABLE[::-1])
    fit = glm.fit(glm.negative_binomial(FRAME.n), X, FRAME.y)
    assert_allclose(fit.predict(X[::-1]), fit.predict(X)[::-1])
    with pytest.raises(ValueError, match="same rows in different orders"):
        fit.predict(X[::-1], kind="natural_params")
    assert_allclose(fit.predict([X.iloc[0][::-1]]), fit.predict(X[:1]))


def test_designs_with_the_same_columns_take_their_plain_names():
    fits = (glm.fit(SPREAD, (X, X), FRAME.y, l2=l2) for l2 in (NAMES["l2"][::-1], [0.5, 0]))
    assert_allclose(*(fit.params for fit in fits))
