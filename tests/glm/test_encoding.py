"""Formulas against formulaic's own model matrix. Nothing here compiles a fit."""

import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest

from jexpfam import glm
from jexpfam.glm._formulas._encoding import Encoding
from jexpfam.glm._inference._new_rows import Rows

rng = np.random.default_rng(0)
DATA = {
    "y": rng.poisson(3, 40),
    "x": rng.normal(size=40),
    "scale": rng.uniform(1, 2, 40),
    "odd name": rng.normal(size=40),
    "g": rng.choice(["b", "a", "c"], 40).tolist(),
    "h": rng.choice(["u", "v", "w", "z"], 40).tolist(),
    "k": rng.integers(1, 4, 40),
    "flag": rng.random(40) < 0.5,
}
FRAME = pd.DataFrame(DATA, index=[7] * 40)


def learn(formula, frame, drop=False, **roles):
    given = Rows(frame, **roles)
    encoding = Encoding(formula, given, {"twice": np.square}, drop)
    return encoding, encoding.learn(given)[0]


def expanded(encoding, X):
    if isinstance(X, glm.Design):
        factors = zip(X.codes, X.levels, strict=True)
        X = np.hstack([X.columns.rows, *(np.eye(n)[np.asarray(c), 1:] for c, n in factors)])
    return X[:, encoding.order]


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "g + x + C(k) + flag + scale",
        "0 + g + x + h",
        "x*g*h",
        "g:h",
        "0 + g:h + x",
        "g/x + 2:scale",
        "C(g, contr.sum) * x + C(h, contr.helmert) + C(k, contr.poly)",
        "C(g, Treatment('c')) + C(h, contr.SAS) + C(k, levels=[3, 1, 2])",
        "poly(x, 3):g + bs(scale, df=4) + center(`odd name`)",
        "log(scale) + I(x**2) + twice(x + 1) + Q('odd name') + I(g == 'a') + C(x > 0)",
        ".",
    ],
)
def test_columns_and_names_are_formulaics(terms, library):
    frame = FRAME if library is pd else pl.DataFrame(DATA)
    _, want = formulaic.model_matrix(
        f"y ~ {terms}", pd.DataFrame(DATA), context={"twice": np.square}
    )
    encoding, rows = learn(f"y ~ {terms}", frame)
    assert ("Intercept",) * encoding.intercept + encoding.names[0] == tuple(want.columns)
    want = want.to_numpy(float)[:, int(encoding.intercept) :]
    np.testing.assert_allclose(expanded(encoding, rows.X), want, atol=1e-13)
    # A few new rows keep the training levels, centres and knots, also after pickling.
    again = pickle.loads(pickle.dumps(encoding)).read(Rows(frame[3:5]), observed=False)
    np.testing.assert_allclose(expanded(encoding, again.X), want[3:5], atol=1e-13)


def test_factors_and_their_interactions_stay_codes():
    X = learn("y ~ g*h + x", FRAME)[1].X
    assert X.columns.shape == (40, 1) and X.levels == (3, 4, 7)


def test_declared_level_orders_are_kept_and_unused_levels_dropped():
    order = ["c", "unused", "b", "a"]
    for frame in (
        FRAME.assign(g=pd.Categorical(DATA["g"], order)),
        pl.DataFrame(DATA).cast({"g": pl.Enum(order)}),
    ):
        assert learn("y ~ g", frame)[0].names == (("g[T.b]", "g[T.a]"),)


def test_small_integers_do_not_wrap_and_float32_is_kept():
    frame = {"y": [1, 2], "n": np.array([200, 100], np.uint8), "x": np.ones(2, np.float32)}
    X = learn("y ~ I(n**2) + x", frame)[1].X
    assert X.dtype == np.float32 and X[:, 0].tolist() == [40000, 10000]


@pytest.mark.parametrize("make", [pl.DataFrame, lambda d: pd.DataFrame(d).convert_dtypes()])
def test_missing_values(make):
    frame = make(
        {
            "y": [1, 2, 3, 4, 5, 6],
            "k": [None, 1, 2, 1, 2, 1],
            "g": ["only here", "a", None, "b", "a", "b"],
            "x": [1.5, 2.0, 3.0, 4.0, -1.0, 5.0],
            "unused": [None, 1.0, None, None, None, None],
        }
    )
    with pytest.raises(ValueError, match=r"Column `k` has 1 missing.*row 0.*drop"):
        learn("y ~ C(k)", frame)
    with pytest.raises(ValueError, match=r"`log\(x\)` has 1 missing.*row 4"):
        learn("y ~ log(x)", frame)
    encoding, rows = learn("y ~ k + g + log(x)", frame, drop=True)
    assert encoding.num_dropped == 3 and encoding.names == (("k", "g[T.b]", "log(x)"),)
    assert rows.frequencies.tolist() == [0, 1, 0, 1, 0, 1]
    assert rows.y[rows.kept].tolist() == [2, 4, 6]
    assert learn("y ~ C(k)", frame, drop=True)[0].names == (("C(k)[T.2]",),)


def test_named_columns_and_offset_terms():
    encoding, rows = learn(
        "y ~ x + offset(k)", FRAME, offset="log(scale)", weights="odd name", clusters="g"
    )
    np.testing.assert_allclose(rows.offset, np.log(DATA["scale"]) + DATA["k"])
    np.testing.assert_array_equal(rows.weights, DATA["odd name"])
    assert len(set(zip(rows.clusters, DATA["g"], strict=True))) == len(set(rows.clusters)) == 3
    new = {"x": [0.0], "k": [2], "scale": [np.e]}
    assert encoding.read(Rows(new), observed=False).offset == pytest.approx([3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign(g="new"), r"`g` holds levels.*'new'"),
        (lambda f: f.assign(k=9), r"`C\(k\)` holds levels.*9"),
        (lambda f: f.drop(columns="scale"), "no column `scale`"),
        (lambda f: f.assign(x="text"), "`x` held numbers"),
        (lambda f: f.assign(x=np.nan), "Column `x` has 40 missing"),
        (lambda f: f.assign(scale=0.0), r"`log\(scale\)` is infinite"),
    ],
)
def test_new_rows_that_do_not_fit_are_named(change, message):
    encoding, _ = learn("y ~ x + g + C(k) + log(scale)", FRAME)
    with pytest.raises(ValueError, match=message):
        encoding.read(Rows(change(FRAME)), observed=False)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ nothing", {}, "no column `nothing`"),
        ("y ~ log(nothing)", {}, "`nothing` in"),
        ("nothing ~ x", {}, "`nothing`"),
        ("y ~ x", {"weights": "nothing"}, "`nothing`"),
        ("y ~ x", {"weights": "g"}, "must hold numbers"),
        ("y ~ x", {"missing": "ignore"}, "`missing` must"),
        ("x", {}, "response on its left"),
        ("y ~ I(k^2)", {}, "a power is"),
        ("y ~ factor(g)", {}, "is R.s. Use `C"),
        ("y ~ x +* g", {}, "cannot be parsed"),
        ("y ~ x.mean()", {}, "one value for each"),
        ("y + k ~ x", {}, "has 2 columns"),
        ("g ~ x", {}, "holds 3 classes"),
        ("y ~ x | 0 + k", {}, "every part"),
        ("y ~ x:offset(k)", {}, "interaction"),
    ],
)
def test_bad_formulas_are_refused_before_any_fit(formula, options, message):
    with pytest.raises(ValueError, match=message):
        glm.fit_formula(glm.poisson(), formula, FRAME, **options)
