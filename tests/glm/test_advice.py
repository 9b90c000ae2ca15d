"""A warning of separation names its cause alone, and only remedies that work."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest

from jexpfam import ConvergenceWarning, glm

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": rng.normal(size=120), "z": rng.normal(size=120), "g": list("abc") * 40})
FRAME = FRAME.assign(
    sign=FRAME.x > 0,
    both=FRAME.x + FRAME.z > 0,
    rare=(rng.random(120) < 0.5) & (FRAME.g != "c"),
    band=np.digitize(FRAME.x, [-0.5, 0.5]),
    nothing=0,
)


@pytest.mark.parametrize(
    ("response", "formula", "cause", "remedies"),
    [
        (glm.binomial(), "sign ~ z + x + g", "of x have", {"firth", "l2"}),
        (glm.binomial(), "both ~ z + x + g", "of some columns have", {"firth", "l2"}),
        (glm.binomial(), "rare ~ x * g + z", "of g[T.c] have", {"firth", "l2"}),
        (glm.ordinal(3), "band ~ z + x + g", "of x have", {"l2"}),
        (glm.quasi_poisson(), "rare ~ z + g", "of g[T.c] have", {"l2"}),
        (glm.poisson(), "nothing ~ x + g", "whatever the columns", {"firth"}),
    ],
)
def test_the_cause_is_named_and_each_remedy_works(response, formula, cause, remedies):
    with pytest.warns(ConvergenceWarning, match=re.escape(cause)) as seen:
        glm.fit_formula(response, formula, FRAME)
    advised = set(re.findall(r"`(\w+)=", str(seen[0].message)))
    assert advised == remedies
    for name in advised:
        with warnings.catch_warnings(action="error"):
            glm.fit_formula(response, formula, FRAME, **{name: {"firth": True, "l2": 1e-3}[name]})


def test_a_penalty_is_not_advised_where_it_has_failed():
    with pytest.warns(ConvergenceWarning, match="An intercept has no finite estimate"):
        glm.fit_formula(glm.binomial(), "nothing ~ x", FRAME, l2=1e-3)
