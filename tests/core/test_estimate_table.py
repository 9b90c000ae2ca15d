"""The table of a fit, its information criteria, and scaled summaries."""

import jax
import numpy as np
import plain_families as plain
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import families

RNG = np.random.default_rng(0)


def rows(estimate, **options):
    lines = estimate.summary(**options).splitlines()
    rules = [i for i, line in enumerate(lines) if line.startswith("---")]
    cells = [line.rsplit(maxsplit=4) for line in lines[rules[1] + 1 : rules[2]]]
    return {name: np.array(figures, float) for name, *figures in cells}


@pytest.mark.slow
@pytest.mark.default_mode
def test_a_narrow_normal_has_the_textbook_errors_in_float32():
    x = np.float32(RNG.normal(1000, 0.25, 400))
    estimate, scale = jef.fit(families.normal(), x), np.float64(x).std()
    table = rows(estimate, level=0.9)
    assert list(table) == ["loc", "scale"]
    assert_allclose(table["loc"][:2], [x.mean(), scale / 20], rtol=1e-3)
    interval = stats.norm.interval(0.9, scale, scale / 800**0.5)
    assert_allclose(table["scale"], [scale, scale / 800**0.5, *interval], rtol=1e-3)
    deviance = -2 * stats.norm.logpdf(x, np.float64(x).mean(), scale).sum()
    assert_allclose([estimate.aic, estimate.bic], deviance + np.array([4, 2 * np.log(400)]), 1e-3)


@pytest.mark.slow
def test_a_gamma_and_a_family_without_standard_parameters():
    x = RNG.gamma(3, 2, 200)
    shape, _, scale = stats.gamma.fit(x, floc=0)
    information = 200 * np.array(
        [[special.polygamma(1, shape), -scale], [-scale, shape * scale**2]]
    )
    errors = np.sqrt(np.diag(np.linalg.inv(information)))
    for family, names in [
        (families.gamma(), ["concentration", "rate"]),
        (plain.GAMMA, ["η[0]", "η[1]"]),
    ]:
        table = rows(jef.fit(family, x))
        assert_allclose([table[name][1] for name in names], errors, rtol=1e-4)


def test_logits_that_are_not_identified_have_no_error():
    estimate = jef.fit(families.categorical(3), [0, 1, 2], [10, 30, 60])
    table = rows(estimate)
    assert np.isnan(table["logits[1]"][1]) and "not identified" in estimate.summary()
    assert_allclose(table["probs[1]"][:2], [0.3, (0.3 * 0.7 / 100) ** 0.5], rtol=1e-4)
    assert_allclose(estimate.bic + 2 * estimate.log_likelihood, 2 * np.log(100))


@pytest.mark.slow
def test_rows_with_their_own_args_and_a_fit_on_the_boundary():
    table = rows(jef.fit(families.binomial([10, 20, 70]), [1, 4, 20]))
    assert_allclose(table["probs"][:2], [0.25, (0.25 * 0.75 / 100) ** 0.5], rtol=1e-4)
    with pytest.warns(jef.ConvergenceWarning):
        empty = jef.fit(families.poisson(), [0, 0])
    assert "BOUNDARY" in empty.summary() and np.isnan(rows(empty)["rate"][1])
    with pytest.raises(ValueError, match="several estimates"):
        jax.tree.map(lambda leaf: leaf[None], empty).summary()
    with pytest.raises(ValueError, match="`level`"):
        empty.summary(95)


def test_a_scaled_summary_is_one_with_scaled_weights():
    family, x = families.normal(), RNG.normal(size=(2, 5))
    old, new = (jef.summarize(family, part) for part in x)
    expected = jef.summarize(family, x.ravel(), np.repeat([0.25, 1], 5))
    for scaled in (
        0.25 * old,
        old * 0.25,
        np.float32(0.25) * old,
        jax.jit(lambda f: f * old)(0.25),
    ):
        assert_allclose((scaled + new).count, expected.count)
        assert_allclose((scaled + new).mean_statistic, expected.mean_statistic)
    with pytest.raises(ValueError, match="at least 0"):
        -1 * old
