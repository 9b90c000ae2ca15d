"""A formula means what it says, or is refused; text as people type it is pointed out."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from jexpfam import glm

pytestmark = pytest.mark.default_mode

POISSON, ORDER = glm.poisson(), ["low", "mid", "high"]
FRAME = pd.DataFrame(
    {
        "y": [2, 3, 1, 4, 6, 5, 9, 7, 8, 14, 11, 17],
        "x": np.arange(12) - 3,
        "k": [0, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 1],
        "g": np.repeat(ORDER, 4),
    }
).assign(b=lambda d: d.k > 0, e=lambda d: np.where(d.k, "yes", "no"))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.5", "2", "-3e2"], r"numbers as text, such as \["),
        (["1,200", "$30", "none"], r"numbers as text.*beside \['none'\]"),
        (["a", "a ", "b"], r"case or spaces, \[\['a', 'a '\]\]"),
        (["New York", "new  york", "b"], "case or spaces"),
        (["a", "", "b"], r"levels \[''\], which look like missing"),
        (["a", "N/A", "b"], "look like missing"),
    ],
)
def test_doubtful_text_is_named_unless_it_is_declared_a_factor(container, values, message):
    columns = {"y": FRAME.y.tolist(), "t": values * 4}
    for formula in ("y ~ t", f"y ~ I(t == {values[0]!r})"):
        with pytest.warns(UserWarning, match=f"Column `t` .*{message}"):
            glm.fit_formula(POISSON, formula, container(columns))
    with warnings.catch_warnings(action="error"):
        glm.fit_formula(POISSON, "y ~ C(t)", container(columns))
        glm.fit_formula(POISSON, "y ~ t", pd.DataFrame(columns).astype({"t": "category"}))
        glm.fit_formula(POISSON, "y ~ t", pl.DataFrame(columns).cast({"t": pl.Categorical}))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ I(x > 0 & b)", {}, "in brackets"),
        ("y ~ I(b | x < 2)", {}, "in brackets"),
        ("y ~ {(x > 0 & k == 1)}", {}, "in brackets"),
        ("y ~ x", {"weights": "x > 0 & b"}, "in brackets"),
        ("y ~ I(~k)", {}, "== 0"),
        ("y ~ x + y", {}, "`y` is the response"),
        ("I(y) ~ x:C(y)", {}, "`y` is the response"),
    ],
)
def test_what_would_mean_something_else_is_refused(formula, options, message):
    with pytest.raises(ValueError, match=message):
        glm.fit_formula(POISSON, formula, FRAME, **options)


@pytest.mark.parametrize("term", ["I((x > 0) & b)", "I(((x > 0) & k) > 0)", "I(~(~b | (x <= 0)))"])
def test_logic_in_brackets_is_rs(term):
    assert_allclose(glm.fit_formula(POISSON, f"y ~ {term}", FRAME).params, [1.70474809, 0.49247649])


def test_the_reference_of_a_response_is_its_first_class():
    plain = glm.fit_formula(glm.binomial(), "e ~ x", FRAME)
    flipped = glm.fit_formula(glm.binomial(), "C(e, Treatment('yes')) ~ x", FRAME)
    assert_allclose(flipped.params, -plain.params)
    assert "0 = yes, 1 = no" in flipped.summary()
    with pytest.raises(ValueError, match="ordered classes and no reference"):
        glm.fit_formula(glm.ordinal(3), f"C(g, Treatment('mid'), {ORDER}) ~ k", FRAME)


@pytest.mark.parametrize("term", ["I(g >= 'mid')", "I(g.cat.codes > 0)"])
def test_new_rows_get_the_order_of_the_fit(term):
    ordered = FRAME.assign(g=pd.Categorical(FRAME.g, ORDER, ordered=True))
    fit = pickle.loads(pickle.dumps(glm.fit_formula(POISSON, f"y ~ {term}", ordered)))
    backwards = FRAME.assign(g=pd.Categorical(FRAME.g, ORDER[::-1], ordered=True))
    for rows in (FRAME, backwards, pl.DataFrame({"g": FRAME.g.tolist()})):
        assert_allclose(fit.predict(rows), np.repeat([2.5, 77 / 8], [4, 8]))
    with pytest.raises(ValueError, match=r"`g` holds \['top'\]"):
        fit.predict({"g": ["top"]})


def test_order_is_imposed_only_where_it_matters():
    days = pd.Series(pd.date_range("2024-01-01", periods=12))
    frame = FRAME.assign(
        g=pd.Categorical(FRAME.g, ORDER, ordered=True), day=days.astype("category")
    )
    fit = glm.fit_formula(POISSON, "y ~ I(g == 'low') + I(day.dt.day > 6)", frame)
    assert_allclose(fit.predict({"g": ["top"], "day": days[-1:]}), fit.predict(frame[-1:]))


def test_a_factor_that_is_mapped_to_numbers_is_a_number():
    frame, context = pl.from_pandas(FRAME), {"score": dict(zip(ORDER, [1, 2, 5], strict=True))}
    assert len(glm.fit_formula(POISSON, "y ~ g.map(score)", frame, context=context).params) == 2
