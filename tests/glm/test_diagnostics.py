import numpy as np
import pytest
import statsmodels.api as sm
from glm_data import COUNTS, OFFSET, PER_ROW, WEIGHTS, X, on_first_columns, quasi_fit, quasi_oracle
from numpy.testing import assert_allclose
from scipy import stats

import jexpfam as jef
from jexpfam import glm

ONES = np.ones(60)


def test_against_statsmodels():
    rows = glm.diagnostics(quasi_fit(), X, COUNTS, **PER_ROW, frequencies=ONES)
    oracle = quasi_oracle()
    influence = oracle.get_influence(observed=False)
    assert_allclose(rows.fitted, oracle.mu, 1e-8)
    assert_allclose(rows.leverage, influence.hat_matrix_diag, 1e-7)
    assert_allclose(rows.deviance_residuals, oracle.resid_deviance, 1e-7)
    assert_allclose(rows.pearson_residuals, oracle.resid_pearson, 1e-7)
    assert_allclose(rows.cooks_distance, influence.cooks_distance[0], 1e-6)


def test_frequencies_equal_repeated_rows_in_every_statistic():
    frequencies = np.resize([2.0, 0, 1, 0, 3, 0], 60)
    index = np.repeat(np.arange(60), frequencies.astype(int))
    per_row = {name: values[index] for name, values in PER_ROW.items()}
    junk = np.where(frequencies > 0, COUNTS, np.nan)
    short, long = (
        quasi_fit(y=junk, frequencies=frequencies),
        quasi_fit(X[index], COUNTS[index], **per_row),
    )
    for name in ("params", "covariance", "p_values", "deviance", "null_deviance", "df_residual"):
        assert_allclose(getattr(short, name), getattr(long, name), 1e-8, err_msg=name)
    got = glm.diagnostics(short, X, junk, **PER_ROW, frequencies=frequencies)
    want = glm.diagnostics(long, X[index], COUNTS[index], **per_row, frequencies=ONES)
    for name, values in vars(got).items():
        assert_allclose(values[index], getattr(want, name), 1e-8, err_msg=name)
    assert not np.any(got.cooks_distance[frequencies == 0])


def test_other_rows_than_the_fits_are_refused():
    fit = quasi_fit()
    with pytest.raises(ValueError, match="`deviance`"):
        glm.diagnostics(fit, X, COUNTS, weights=WEIGHTS[::-1], offset=OFFSET, frequencies=ONES)
    with pytest.raises(ValueError, match="`num_observations`"):
        glm.diagnostics(fit, X, COUNTS, **PER_ROW, frequencies=2 * ONES)
    with pytest.raises(ValueError, match="offset"):
        glm.diagnostics(fit, X, COUNTS, weights=WEIGHTS)


def poisson_fit(X, y=COUNTS, **options):
    return glm.fit(glm.poisson(), X, y, **options)


def test_f_tests_use_the_dispersion_of_the_largest_model():
    table = glm.anova(*(on_first_columns(quasi_fit, count) for count in (1, 2, 3)))
    ratios = -np.diff([quasi_oracle(count).deviance for count in (1, 2, 3)]) / quasi_oracle().scale
    assert table.test == "F" and "Pr(>F)" in repr(table)
    assert_allclose(table.statistic[1:], ratios, 1e-7)
    assert_allclose(table.to_frame().p_values[1:], stats.f.sf(ratios, 1, 56), 1e-6)


def test_likelihood_ratio_test_in_either_order():
    fits = on_first_columns(poisson_fit, 1), poisson_fit(X)
    small, large = (sm.Poisson(COUNTS, sm.add_constant(X[:, :k])).fit(disp=0).llf for k in (1, 3))
    for table in (glm.anova(*fits), glm.anova(*fits[::-1])):
        assert table.test == "chi2" and table.df[1] == 2
        assert table.p_values[1] == pytest.approx(stats.chi2.sf(2 * (large - small), 2), 1e-6)


def test_fits_that_cannot_be_compared_are_refused():
    small = on_first_columns(poisson_fit, 1)
    with pytest.warns(jef.ConvergenceWarning):
        unfinished = poisson_fit(X, max_steps=1)
    others = {
        "different rows": poisson_fit(X[1:], COUNTS[1:]),
        "`y` or the weights differ": poisson_fit(X, COUNTS + 1),
        "different responses": quasi_fit(),
        "did not converge": unfinished,
        "equally large": small,
        "fits worse": poisson_fit(X[::-1]),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            glm.anova(small, other)
    with pytest.raises(ValueError, match="null deviances"):
        glm.anova(on_first_columns(quasi_fit, 1), quasi_fit(y=COUNTS + 1))
