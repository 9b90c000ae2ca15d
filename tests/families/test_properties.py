"""Round trips and inequalities at parameters that hypothesis chooses."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jexpfam as jef
from jexpfam import families

POSITIVE = st.floats(-3, 3).map(lambda power: 10.0**power)
PROBABILITY = st.floats(1e-9, 1 - 1e-9)


@jax.jit
def compare(family, first, second):
    p, q = jef.from_standard(family, **first), jef.from_standard(family, **second)
    own, other, middle = (jef.log_partition(family, eta) for eta in (p, q, (p + q) / 2))
    back = jef.to_standard(family, jef.from_mean(family, jef.to_mean(family, p)))
    return back, jef.kl_divergence(family, p, q), own, other, middle


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranges"),
    [
        (families.geometric(), {"probs": PROBABILITY}),
        (families.log_normal(), {"loc": st.floats(-1, 1), "scale": POSITIVE}),
        (families.beta(), {"concentration1": POSITIVE, "concentration0": POSITIVE}),
    ],
    ids=["geometric", "log_normal", "beta"],
)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_round_trips_and_inequalities(family, ranges, data):
    first, second = (data.draw(st.fixed_dictionaries(ranges)) for _ in range(2))
    back, kl, own, other, middle = compare(family, first, second)
    for name, value in first.items():
        assert_allclose(back[name], value, rtol=1e-7, atol=1e-12)
    # The Bhattacharyya distance is not negative, and KL is at least twice as large.
    distance, rounding = (own + other) / 2 - middle, 1e-13 * (1 + np.abs(own) + np.abs(other))
    assert distance >= -rounding
    assert kl >= max(2 * distance - rounding, 0)
