"""Many rows, many responses, streams and structured designs all give the plain fit's answers."""

import warnings

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import statsmodels.api as sm

import jexpfam as jef
from jexpfam import Status, glm

FIELDS = "params", "std_errors", "deviance", "null_deviance", "log_likelihood", "df_residual"


def assert_matches(fit, expected, rtol=1e-7):
    values = (
        expected.params,
        expected.bse,
        expected.deviance,
        expected.null_deviance,
        expected.llf,
        expected.df_resid,
    )
    for name, value in zip(FIELDS, values, strict=True):
        np.testing.assert_allclose(getattr(fit, name), value, rtol=rtol, atol=1e-9, err_msg=name)


def poisson_oracle(X, y, **options):
    return sm.GLM(y, sm.add_constant(X), sm.families.Poisson(), **options).fit(tol=1e-12)


def test_the_fast_path_and_what_it_must_hand_over(route):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90_001, 1)) + rng.normal(size=(90_001, 3)) / 2
    y = rng.poisson(np.exp(X @ [0.5, -0.2, 0.1]))
    X, y = X[np.argsort(y)], np.sort(y)
    fit = glm.fit(glm.poisson(), X, y)
    assert_matches(fit, poisson_oracle(X, y))
    assert fit.route == f"{route}, from a sample"

    far = glm.fit(glm.poisson(), X + np.array([1.7e9, 0, 0]), y)
    np.testing.assert_allclose(far.std_errors[1:], fit.std_errors[1:], rtol=1e-6)
    X[:, 2] = 0
    X[[7, 8], 2] = 1  # rows with no events, which a sample is unlikely to hold
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY"):
        glm.fit(glm.poisson(), X, y)
    y[8] = 1
    fit = glm.fit(glm.poisson(), X, y)
    assert_matches(fit, poisson_oracle(X, y), 1e-6)
    assert fit.route == route
    X[50_001, 1] = np.nan
    with pytest.raises(ValueError, match=r"`X` holds .* in row 50001"):
        glm.fit(glm.poisson(), X, y)


@pytest.mark.parametrize("level", [0, 7])  # counts that are tallied, and ones too large for that
def test_the_fast_path_measures_a_weighted_fit_with_an_offset(level):
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(60_000, 2)), rng.normal(level, 0.3, 60_000)
    y, repeats = rng.poisson(np.exp(offset + X[:, 0] / 3)), rng.integers(1, 4, 60_000)
    fit = glm.fit(glm.poisson(), X, y, frequencies=repeats, offset=offset)
    assert_matches(fit, poisson_oracle(X, y, freq_weights=repeats, offset=offset))
    ridge = glm.fit(glm.poisson(), X, y, offset=offset, l2=0.5)
    mean = ridge.predict(X, offset=offset)
    np.testing.assert_allclose(
        ridge.log_likelihood, scipy.stats.poisson.logpmf(y, mean).sum(), 1e-11
    )
    assert fit.route == ridge.route == "host, from a sample"


@pytest.mark.parametrize("odd", [255, 256, 2.5, -1, np.nan])
def test_one_odd_count_among_many_is_not_lost_in_their_tally(odd):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60_000, 1)), 1.0 * rng.poisson(3, 60_000)
    y[40_001] = odd
    if odd in (255, 256):
        expected = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-13)
        assert_matches(glm.fit(glm.poisson(), X, y), expected)
    else:
        with pytest.raises(ValueError, match="40001"):
            glm.fit(glm.poisson(), X, y)


def test_the_fast_path_ignores_junk_in_a_row_of_weight_zero(route):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 2))
    y = rng.poisson(np.exp(1 + X[:, 0] / 3))
    X[:2] = [[np.nan, 0], [1, np.inf]]
    fit = glm.fit(glm.poisson(), X, y, weights=np.arange(60_000) > 1)
    assert_matches(fit, poisson_oracle(X[2:], y[2:]))
    assert fit.route == f"{route}, from a sample"


@pytest.mark.parametrize("period", [3, 5, 11])
def test_a_panel_in_step_with_a_sample_stays_on_the_fast_path(period):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=80_000), np.eye(period)[np.arange(80_000) % period, 1:]]
    y = rng.poisson(np.exp(1 + X @ rng.normal(size=period) / 4))
    fit = glm.fit(glm.poisson(), X, y)
    assert_matches(fit, poisson_oracle(X, y))
    assert fit.route == "host, from a sample"


@pytest.mark.slow
def test_vmap_over_more_designs_than_one_block_of_lanes():
    rng = np.random.default_rng(8)
    X = rng.normal(size=(71, 1000, 3))
    Y = rng.poisson(np.exp(X @ [0.3, 0, -0.2])).astype(float)
    fits = jax.vmap(lambda X, y: glm.fit(glm.poisson(), X, y))(X, Y)
    for lane in (0, 34, 35, 36, 70):
        assert_matches(fits[lane], poisson_oracle(X[lane], Y[lane]))


@pytest.fixture(scope="module")
def factors():
    rng = np.random.default_rng(1)
    dense, first, second = (
        rng.normal(size=(600, 2)),
        rng.integers(0, 6, 600),
        rng.integers(0, 4, 600),
    )
    expanded = np.c_[dense, np.eye(6)[first, 1:], np.eye(4)[second, 1:]]
    return dense, first, second, expanded, rng.poisson(np.exp(expanded @ rng.normal(size=10) / 3))


def test_codes_and_sparse_matrices_match_the_expanded_design(factors):
    dense, first, second, expanded, y = factors
    expected = poisson_oracle(expanded, y)
    for X in (glm.design(dense, [(first, 6), (second, 4)]), scipy.sparse.csc_array(expanded)):
        fit = glm.fit(glm.poisson(), X, y)
        assert_matches(fit, expected)
        np.testing.assert_allclose(fit.predict(X), expected.fittedvalues, rtol=1e-8)


def test_factors_that_share_a_code_match_the_expanded_design():
    rng, levels = np.random.default_rng(0), (3, 40, 2, 25, 4)
    codes, y = [rng.integers(0, count, 900) for count in levels], rng.integers(0, 3, 900)
    design = glm.design(None, list(zip(codes, levels, strict=True)))
    X = np.hstack([np.eye(count)[each, 1:] for each, count in zip(codes, levels, strict=True)])
    fit = glm.fit(glm.poisson(), design, y, cov_type="HC0")
    assert_matches(fit, sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(cov_type="HC0"))
    coded, dense = (glm.fit(glm.softmax(3), rows, y, l2=0.01) for rows in (design, X))
    np.testing.assert_allclose(coded.predict(design), dense.predict(X), 1e-7)


def test_nested_and_empty_levels_are_aliased_and_bad_codes_refused(factors):
    dense, first, _, _, y = factors
    with pytest.warns(UserWarning, match="aliased"):
        fit = glm.fit(glm.poisson(), glm.design(dense, [(first, 6), (first // 2, 4)]), y)
    np.testing.assert_array_equal(fit.aliased, np.arange(11) >= 8)
    with pytest.raises(ValueError, match=r"`categories\[0\]` holds 5.*from 0 to 4"):
        glm.design(dense, [(first, 5)])


def test_a_wide_problem_is_solved_without_its_hessian():
    rng = np.random.default_rng(2)
    X = scipy.sparse.random_array((20_000, 100_000), density=1e-4, rng=rng, format="csr")
    y = rng.logistic(size=20_000) < X @ rng.normal(size=100_000)
    with pytest.raises(ValueError, match=r"100001 coefficients.*cov_type=None"):
        glm.fit(glm.binomial(), X, y, l2=1e-5)
    fit = glm.fit(glm.binomial(), X, y, l2=1e-5, cov_type=None)
    error = np.asarray(fit.predict(X)) - y
    assert fit.converged and abs(error.mean()) < 1e-12
    np.testing.assert_allclose(X.T @ error / 20_000 / -1e-5, fit.params[1:], atol=1e-7)


def test_many_responses_across_chunks_with_bad_members():
    rng = np.random.default_rng(3)
    X, offset = rng.normal(size=(500, 3)), rng.normal(size=(601, 500)) / 3
    Y = rng.poisson(np.exp(rng.normal(size=(601, 3)) @ X.T / 3 + offset)).astype(float)
    Y[1], Y[2, 7] = 0, np.nan
    with pytest.warns(jef.ConvergenceWarning, match="2 of 601") as caught:
        fits = glm.fit_many(glm.poisson(), X, Y, offset=offset)
    assert len(caught) == 1 and fits.status[1:3].tolist() == [Status.BOUNDARY, Status.INVALID_DATA]
    for lane in (0, 3, 300, 401, 600):
        one = jax.tree.map(lambda leaf, lane=lane: leaf[lane], fits)
        assert_matches(one, poisson_oracle(X, Y[lane], offset=offset[lane]))


@pytest.mark.slow
def test_no_small_negative_binomial_fit_stops_below_the_true_likelihood():
    rng = np.random.default_rng(4)
    X, theta = rng.normal(size=(24, 2)), 10 ** rng.uniform(-0.7, 2.5, (400, 1))
    mean = np.exp(rng.uniform(0.5, 9, (400, 1)) + rng.normal(size=(400, 2)) @ X.T / 2)
    Y = rng.negative_binomial(theta, theta / (theta + mean))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jef.ConvergenceWarning)
        fits = glm.fit_many(glm.negative_binomial(), X, Y)
    truth = scipy.stats.nbinom.logpmf(Y, theta, theta / (theta + mean)).sum(1)
    assert fits.converged[(Y > 0).sum(1) > 3].all()
    assert np.all(fits.log_likelihood >= truth) and np.isinf(fits.auxiliary).any()


def test_a_stream_may_reuse_its_buffer_and_keeps_a_users_response():
    rng = np.random.default_rng(6)
    X, trials = rng.normal(size=(400, 2)), rng.integers(5, 30, 400)
    y = rng.binomial(trials, rng.beta(2, 2, 400))

    def response(trials):
        return glm.Response(jef.families.binomial(trials), estimate_dispersion=True)

    def batches():
        buffer = np.empty((100, 4))
        for part in np.split(np.c_[X, y, trials], 4):
            buffer[:] = part
            yield {"X": buffer[:, :2], "y": buffer[:, 2], "trials": buffer[:, 3]}

    fit = glm.fit_stream(response(1), batches)
    expected = sm.GLM(np.c_[y, trials - y], sm.add_constant(X), sm.families.Binomial()).fit()
    np.testing.assert_allclose(fit.params, expected.params, 1e-7)
    np.testing.assert_allclose(fit.dispersion, expected.pearson_chi2 / 397, 1e-7)


def test_a_stream_of_uneven_batches_gives_the_exact_fit(capsys):
    rng = np.random.default_rng(5)
    X, trials = rng.normal(size=(70_000, 2)) + np.array([2000, 0]), rng.integers(1, 9, 70_000)
    y = rng.binomial(trials, 1 / (1 + np.exp(-X[:, 1])))
    edges = [0, 1, 1, 40_000, 69_990, 70_000]

    def batches():
        for rows in map(slice, edges, edges[1:]):
            yield {"X": X[rows], "y": y[rows], "trials": trials[rows]}

    fit = glm.fit_stream(glm.binomial(), batches, progress=True)
    assert_matches(
        fit, sm.GLM(np.c_[y, trials - y], sm.add_constant(X), sm.families.Binomial()).fit(), 1e-6
    )
    assert "pass" in capsys.readouterr().err

    used_up = batches()
    with pytest.raises(ValueError, match="fresh iterator"):
        glm.fit_stream(glm.binomial(), lambda: used_up)
    y[40_002] = 99
    with pytest.raises(ValueError, match=r"In batch 3: `y` holds 99.* in row 2"):
        glm.fit_stream(glm.binomial(), batches)


def test_a_sparse_column_of_timestamps_is_not_aliased(factors):
    _, _, _, expanded, y = factors
    moved = expanded * np.r_[3e4, np.ones(9)] + np.r_[1.7e9, np.zeros(9)]
    fit = glm.fit(glm.poisson(), scipy.sparse.csc_array(moved), y)
    np.testing.assert_allclose(fit.deviance, poisson_oracle(expanded, y).deviance)


@pytest.mark.default_mode
def test_float32_sums_over_a_level_do_not_drift():
    design = glm.design(np.zeros((10**6, 0), np.float32), [(np.arange(10**6) % 2, 2)])
    y = np.zeros(10**6)
    gradient = glm.log_loss_and_grad(glm.poisson(), [np.log(0.21), 0], design, y)[1]
    np.testing.assert_allclose(gradient, [0.21, 0.105], rtol=2e-5)


def test_fit_many_traces_with_a_design_that_is_closed_over():
    X = jax.numpy.ones((8, 1))
    fits = jax.eval_shape(lambda Y: glm.fit_many(glm.poisson(), X, Y), np.ones((3, 8)))
    assert fits.params.shape == (3, 2)
