"""Formulas against formulaic's own model matrix. Nothing here compiles a fit."""

import datetime
import decimal
import fractions
import io
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jexpfam import glm
from jexpfam.glm._formulas._encoding import Encoding
from jexpfam.glm._inference._new_rows import RowArguments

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

GAUSSIAN = glm.gaussian()


def learn(formula, frame, drop=False, **roles):
    given = RowArguments(frame, **roles)
    encoding = Encoding(formula, given, {"twice": np.square}, drop)
    return encoding, encoding.learn(given, GAUSSIAN)


def expanded(encoding, X):
    X = X._expanded().rows
    return X if encoding.order is None else X[:, encoding.order]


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
    again = pickle.loads(pickle.dumps(encoding)).read(
        GAUSSIAN, RowArguments(frame[3:5]), observed=False
    )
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
    X = learn("y ~ I(n**2) + x", frame)[1].X.rows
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
    assert encoding.read(GAUSSIAN, RowArguments(new), observed=False).offset == pytest.approx([3])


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
        encoding.read(GAUSSIAN, RowArguments(change(FRAME)), observed=False)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ nothing", {}, "no column `nothing`"),
        ("y ~ log(nothing)", {}, "`nothing` in"),
        ("nothing ~ x", {}, "`nothing`"),
        ("y ~ x", {"weights": "nothing"}, "`nothing`"),
        ("y ~ x", {"weights": "g"}, "must hold numbers"),
        ("y ~ x", {"clusters": ["g", DATA["h"]]}, "names or columns"),
        ("y ~ x", {"missing": "ignore"}, "`missing` must"),
        ("x", {}, "response on its left"),
        ("y ~ I(k^2)", {}, "a power is"),
        ("y ~ factor(g)", {}, "is R.s. Use `C"),
        ("y ~ x +* g", {}, "cannot be parsed"),
        ("y ~ ns(x, 3)", {}, r"is R.s. Use `cr\(x, df=3"),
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


def columns_of(formula, frame, **roles):
    encoding, rows = learn(formula, frame, **roles)
    return expanded(encoding, rows.X)


ODD_NAMES = [
    "1",
    "0",
    ".",
    "class",
    "a:b",
    "log(x)",
    "offset(x)",
    "a b",
    "a b c",
    "a.b",
    "it's",
    "µ",
]


@pytest.mark.parametrize("name", [*ODD_NAMES, "scale", "C"])
def test_any_name_is_that_column_and_no_other(name):
    frame = {"y": DATA["y"], "x": DATA["scale"], name: DATA["x"]}
    encoding, rows = learn("y ~ . + log(x)", frame)
    assert encoding.names == (("x", name, "log(x)"),) and rows.offset is None
    np.testing.assert_array_equal(rows.X.rows.T, [DATA["scale"], DATA["x"], np.log(DATA["scale"])])
    got = columns_of(f"y ~ `{name}` + scale(`{name}`, center=False, scale=2)", frame)
    np.testing.assert_array_equal(got.T, [DATA["x"], DATA["x"] / 2])
    assert learn(f"exp(`{name}`) ~ .", frame)[0].names == (("y", "x"),)


@pytest.mark.parametrize("left", ["a.b", "Q('a.b')", "I(`a.b`.abs())"])
def test_a_dot_leaves_out_the_response_however_it_is_written(left):
    assert learn(f"{left} ~ .", {"a.b": DATA["y"], "x": DATA["x"]})[0].names == (("x",),)


def test_each_transform_has_its_own_state():
    a, b = 100 * DATA["x"], DATA["scale"]
    frame = pd.DataFrame({"y": DATA["y"], "fee ($)": a, "fee (%)": b})
    terms = "center(`fee ($)`) + center(`fee (%)`) + I(center(`fee ($)`) * center(`fee ($)`))"
    encoding, _ = learn(f"y ~ {terms}", frame)
    want = np.c_[a - a.mean(), b - b.mean(), (a - a.mean()) ** 2]
    np.testing.assert_allclose(
        encoding.read(GAUSSIAN, RowArguments(frame[:3]), False).X.rows, want[:3]
    )


@pytest.mark.parametrize(
    "values",
    [
        [decimal.Decimal(k) / 4 for k in range(40)],
        [fractions.Fraction(k, 4) if k % 2 else k / 4 for k in range(40)],
        pd.Series([decimal.Decimal(k) / 4 for k in range(40)], dtype="object"),
    ],
)
def test_numbers_held_as_objects_are_numbers(values):
    got = columns_of("y ~ v + exp(v) + I(v.astype(object))", {"y": DATA["y"], "v": values})
    want = np.arange(40) / 4
    np.testing.assert_allclose(got.T, [want, np.exp(want), want])


@pytest.mark.parametrize(
    "make",
    [
        lambda k: datetime.date(2024, 1, k),
        lambda k: datetime.time(k),
        lambda k: datetime.timedelta(k),
        lambda k: pd.Period("2024-01") + k,
    ],
)
def test_times_are_a_factor_only_on_request(make):
    frame = {"y": DATA["y"], "t": [make(int(k)) for k in DATA["k"]]}
    with pytest.raises(ValueError, match=r"`t` .*Convert it to numbers.*`C\(...\)`"):
        learn("y ~ t", frame)
    np.testing.assert_array_equal(columns_of("y ~ C(t)", frame), columns_of("y ~ C(k)", FRAME))


def test_numbers_among_text_warn():
    with pytest.warns(UserWarning, match="`v` holds objects of type float and str"):
        learn("y ~ v", {"y": [1, 2, 3], "v": [1.5, "n/a", 2.5]})


@pytest.mark.parametrize(
    ("term", "want"),
    [
        ("I(k**3)", lambda k: k**3),
        ("log(k * k * k)", lambda k: 3 * np.log(k)),
        ("np.power(k, 4)", lambda k: k**4),
        ("k.pow(4)", lambda k: k**4),
        ("twice(k * k)", lambda k: k**4),
        ("poly(k, 3, raw=True)", lambda k: k**3),
        ("I(k**-1)", lambda k: 1 / k),
        ("I(k**3 > 0)", np.ones_like),
        ("I(k - 2 * k)", np.negative),
        ("I((k > 0) + (k > 1))", lambda k: 2 + 0 * k),
        ("I((k * 10**11 + 1) % 2)", np.ones_like),
        ("np.char.str_len(np.char.mod('%s', k // 10**6))", lambda k: 1 + (k >= 1e7)),
        ("exp10(k // 10**6)", lambda k: 10 ** (k / 1e6)),
    ],
)
def test_integer_arithmetic_is_exact(term, want):
    k = 10**6 * np.arange(1, 41, dtype=np.uint64)
    got = columns_of(f"y ~ {term}", {"y": DATA["y"], "k": k})
    np.testing.assert_allclose(got[:, -1], want(k.astype(float)), 1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "term",
    [
        "I((x - x.mean()) / np.std(x))",
        "I(x / max(x))",
        "I(k - k.min())",
        "I((day - day.min()).dt.days)",
        "C(x > x.quantile(0.3))",
        "np.digitize(x, np.quantile(x, [0.2, 0.7]))",
        "np.max([x, scale], axis=0)",
        "I(x * np.ones(len(x)))",
        "cr(x, df=3, constraints='center')",
    ],
)
def test_summaries_are_those_of_the_training_rows(term):
    frame = FRAME.assign(day=pd.date_range("2024-01-01", periods=40))
    encoding, rows = learn(f"y ~ {term}", frame)
    again = encoding.read(GAUSSIAN, RowArguments(frame[3:5]), observed=False)
    np.testing.assert_allclose(expanded(encoding, again.X), expanded(encoding, rows.X)[3:5])


@pytest.mark.parametrize(
    "term", ["x.rank()", "np.cumsum(x)", "I(x.groupby(g).transform('mean'))", "own(x)"]
)
def test_other_terms_that_depend_on_other_rows_warn(term, recwarn):
    encoding = Encoding(f"y ~ {term}", RowArguments(FRAME), {"own": lambda x: x / x.max()}, False)
    encoding.learn(RowArguments(FRAME), GAUSSIAN)
    encoding.read(GAUSSIAN, RowArguments(FRAME), observed=False)
    assert not recwarn
    with pytest.warns(UserWarning, match="depends on the other rows"):
        encoding.read(GAUSSIAN, RowArguments(FRAME[3:9]), observed=False)


def test_an_offset_on_top_of_the_formulas_warns():
    encoding, _ = learn("y ~ x + offset(k)", FRAME)
    with pytest.warns(UserWarning, match=r"added to the formula's own `offset\(k\)`"):
        rows = encoding.read(GAUSSIAN, RowArguments(FRAME, offset=np.ones(40)), observed=False)
    np.testing.assert_array_equal(rows.offset, DATA["k"] + 1)


def test_level_orders_are_kept_in_any_container():
    order = ["c", "b", "a"]
    coded = pa.array(pd.Categorical(DATA["g"], order))
    enum, table = pl.Series(DATA["g"], dtype=pl.Enum(order)), pa.table({"y": DATA["y"], "g": coded})
    dicts = [{"y": DATA["y"], "g": column} for column in (coded, table["g"], enum)]
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype), *dicts):
        encoding, rows = learn("y ~ g", frame)
        assert encoding.names == (("g[T.b]", "g[T.a]"),)
        np.testing.assert_array_equal(expanded(encoding, rows.X)[:, 0], FRAME.g == "b")


def test_a_spline_beyond_its_range_names_the_remedy():
    with pytest.raises(ValueError, match=r'beyond its range.*extrapolation="extend"'):
        learn("y ~ bs(x, df=4)", FRAME)[0].read(
            GAUSSIAN, RowArguments({"x": [9.0]}), observed=False
        )


def test_the_plain_form_holds_no_class_and_reads_the_same_rows():
    frame = FRAME.assign(day=pd.to_datetime(DATA["k"], unit="D"))
    formula = (
        "g ~ C(h, contr.poly) * scale(x) + C(day) + cr(scale, df=3, constraints='center') + "
        "poly(x, 2) + bs(x, df=4) + I(x - x.mean()) + C(pd.cut(x, [-9, 0, 9])) + offset(twice(k))"
    )
    context = {"pd": pd, "twice": np.square, "unused": lambda: 0}
    encoding = Encoding(formula, RowArguments(frame, weights="scale"), context, False)
    want = encoding.learn(RowArguments(frame, weights="scale"), GAUSSIAN)

    class OnlyNumPy(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith("numpy"), (module, name)
            return super().find_class(module, name)

    loaded = Encoding._from_plain(OnlyNumPy(io.BytesIO(pickle.dumps(encoding._to_plain()))).load())
    assert vars(loaded).keys() == vars(encoding).keys() and loaded.names == encoding.names
    got = loaded.read(GAUSSIAN, RowArguments(frame[3:6]), observed=True)
    np.testing.assert_allclose(expanded(loaded, got.X), expanded(encoding, want.X)[3:6], atol=1e-13)
    for role in ("y", "weights", "offset"):
        np.testing.assert_array_equal(getattr(got, role), getattr(want, role)[3:6])


def test_a_function_that_cannot_be_saved_is_named():
    fit = glm.fit_formula(glm.poisson(), "y ~ own(x)", FRAME, context={"own": lambda x: x})
    with pytest.raises(pickle.PicklingError, match=r"`own`, the function.*top level of a module"):
        pickle.dumps(fit)
