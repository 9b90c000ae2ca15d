"""Each member of `fit_many` is the single fit, whichever way the members run."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats as scipy_stats

import jexpfam as jef
from jexpfam import glm
from jexpfam.glm._fitting import _many_routes, _routes

rng = np.random.default_rng(0)
G, N = 18, 40
X, CODES = rng.normal(size=(N, 3)), np.arange(N) % 4
COUNTS = rng.negative_binomial(3, 1 / (1 + np.exp(rng.normal(size=(G, 3)) @ X.T / 2)))
COUNTS[0] = rng.binomial(4, 0.5, N)  # which has no overdispersion
POSITIVE, CLASSES = rng.gamma(3, size=(G, N)), rng.integers(3, size=(G, N))
TRIALS = np.r_[0, np.full(N - 1, 5)]
OWN = rng.uniform(0.5, 2, (G, N)) * (rng.random((G, N)) > 0.1)
SCALED = glm.Likelihood(lambda z, y, a: stats.norm.logpdf(y, z, jnp.exp(a[0])), auxiliary=[0])


def case(response, Y, design=X, slow=False, **options):
    name = "-".join([getattr(response, "name", "own"), *options])
    return pytest.param(response, design, Y, options, id=name, marks=[pytest.mark.slow] * slow)


CASES = [
    case(glm.poisson(), COUNTS),
    case(glm.poisson(), COUNTS, weights=OWN, offset=OWN, cov_type="HC3"),
    case(glm.poisson(), COUNTS, frequencies=TRIALS, intercept=False, init=np.zeros(3)),
    case(glm.poisson(), COUNTS, l1=0.3, l2=0.1),
    case(glm.poisson(), COUNTS, np.c_[X, X[:, 0]], l2=[0, 0.1, 0, 0]),
    case(glm.poisson(), COUNTS * (CODES != 3), glm.design(X, [(CODES, 4)]), max_steps=100),
    case(glm.poisson(), COUNTS, scipy.sparse.csr_array(X), cov_type=None),
    case(glm.poisson(), COUNTS, firth=True, slow=True),
    case(glm.gamma(), POSITIVE),
    case(glm.binomial("probit", TRIALS), np.minimum(COUNTS, TRIALS), slow=True),
    case(lambda i: glm.negative_binomial(1 + POSITIVE[i, :1]), COUNTS, offset=OWN[0]),
    case(glm.negative_binomial(), COUNTS),
    case(glm.softmax(3), CLASSES, cov_type="HC2"),
    case(glm.ordinal(3), CLASSES, slow=True),
    case(glm.zero_inflated(glm.poisson()), (3 + COUNTS) * (CLASSES > 0), (X, X[:, :1]), slow=True),
    case(glm.Response(jef.families.normal()), POSITIVE, X[:, :1], slow=True),
    case(SCALED, POSITIVE, cov_type="HC1"),
]


def assert_members_are_single_fits(response, design, Y, options, members):
    def response_of(index):
        return response(index) if callable(response) else response

    fits = glm.fit_many(response_of(slice(None)), design, Y, **options)
    for i in members:
        own = {k: v[i] if np.ndim(v) == 2 else v for k, v in options.items()}
        single = glm.fit(response_of(i), design, Y[i], **own)
        for name in ("status", "aliased", "divergent"):
            assert_array_equal(np.asarray(getattr(fits, name))[i], getattr(single, name), name)
        assert_allclose(
            *(
                np.where(single.divergent, 0, p)
                for p in (np.asarray(fits.params)[i], single.params)
            ),
            atol=1e-7,
        )
        for name in ("covariance", "deviance", "null_deviance", "aic", "dispersion", "auxiliary"):
            if (expected := getattr(single, name)) is not None:
                got = np.asarray(getattr(fits, name))[i]
                assert_allclose(got, expected, 1e-6, 1e-8, err_msg=name)
    return fits


@pytest.mark.filterwarnings("ignore:glm.fit")
@pytest.mark.parametrize(("response", "design", "Y", "options"), CASES)
def test_members_are_single_fits(response, design, Y, options):
    assert assert_members_are_single_fits(response, design, Y, options, range(G)).route == "host"


@pytest.mark.filterwarnings("ignore:glm.fit")
@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"MIN_COMPILED_ENTRIES": 1},
        {"MAX_OUTER_PRODUCTS": 1},
        pytest.param({"MAX_FITS_IN_TURN": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_stragglers_in_many_chunks_and_large_fits_in_turn(monkeypatch, limits):
    for name, value in {"HOST_RESPONSE_ENTRIES": 3000, **limits}.items():
        monkeypatch.setattr(_routes if name == "MAX_OUTER_PRODUCTS" else _many_routes, name, value)
    Y = np.tile(COUNTS, (4, 1))
    Y[5] *= CODES != 3  # it runs off, and takes more steps than the rest
    Y[40] = np.round(np.exp(12 * (CODES > 0) + X[:, 0]))  # it needs a basis of its own
    Y[71] = np.round(np.exp(19 * (CODES > 0) + X[:, 0]))  # alone, it needs dense columns
    design = glm.design(X, [(CODES, 4)])
    fits = assert_members_are_single_fits(glm.poisson(), design, Y, {}, [0, 5, 6, 40, 71])
    assert np.flatnonzero(fits.status).tolist() == [5]


def null_genes(count, scatter):
    rng = np.random.default_rng(1)
    means, depths = np.exp(rng.normal(4, 2, count).clip(1)), np.array([0.7, 1, 1.4, 0.8, 1.2, 1])
    theta = 1 / ((0.05 + 1 / means) * np.exp(rng.normal(0, scatter, count)))[:, None]
    counts = rng.negative_binomial(theta, theta / (theta + means[:, None] * depths))
    return np.repeat([[0.0], [1.0]], 3, axis=0), counts, np.log(depths), theta[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("scatter", [0, 0.5])
def test_a_screen_of_null_genes_holds_its_error_rate(scatter):
    group, counts, offset, truth = null_genes(60_000, scatter)
    counts[0], counts[1] = 0, [0, 0, 0, 60, 50, 70]
    theta = glm.moderated_theta(group, counts, offset=offset)
    # Even the true trend would be off by `scatter`.
    assert np.std(np.log(theta / truth)[2:]) < max(0.2, 0.95 * scatter)
    response = glm.negative_binomial(theta[:, None])
    with pytest.warns(jef.ConvergenceWarning):
        fits = [glm.fit_many(response, X, counts, offset=offset) for X in (group[:, :0], group)]
    p_values = glm.anova(*fits).p_values[:, 1]
    assert 0.03 < np.mean(p_values[2:] < 0.05) < 0.07
    assert 30 < np.sum(p_values[2:] < 1e-3) < 120
    assert np.sum(p_values[2:] < 1e-4) < 18
    assert p_values[1] < 1e-4


def test_a_moderated_theta_keeps_its_degrees_of_freedom():
    group, counts, offset, _ = null_genes(300, 0.5)
    theta, chosen = glm.moderated_theta(group, counts, offset=offset), counts.min(axis=1) > 0
    response = glm.negative_binomial(pickle.loads(pickle.dumps(theta))[chosen].reshape(-1, 1))
    fits = [glm.fit_many(response, X, counts[chosen], offset=offset) for X in (group[:, :0], group)]
    null, full = pickle.loads(pickle.dumps(fits))
    df = theta.df[chosen]
    assert_allclose(
        glm.anova(null, full).p_values[:, 1], scipy_stats.f.sf(null.deviance - full.deviance, 1, df)
    )
    assert_allclose(full.p_values[:, 1], 2 * scipy_stats.t.sf(abs(full.test_statistics[:, 1]), df))
    assert_allclose(glm.wald_test(full[3], "x0").p_value, full.p_values[3, 1])
    first = chosen.argmax()
    single = glm.fit(
        glm.negative_binomial(theta.clip(1e-3)[first]), group, counts[first], offset=offset
    )
    assert_allclose(single.p_values, full.p_values[0], 1e-6)
    assert type(np.median(theta)) is np.float64
    with pytest.warns(UserWarning, match="take each response's θ as known"):
        glm.fit_many(glm.negative_binomial(np.asarray(theta)[chosen, None]), group, counts[chosen])


def test_with_many_rows_theta_is_the_cox_reid_estimate():
    """The figure is from edgeR 3.40's `estimateGLMCommonDisp`, for three copies of this gene."""
    x = np.cos(np.arange(60.0))[:, None]
    y = np.round(np.exp(3 + x[:, 0] + 0.9 * np.sin(np.arange(60.0) ** 2)))
    assert_allclose(1 / glm.moderated_theta(x, [y] * 200), 0.323899, 0.05)  # half a grid step


def test_what_gives_no_moderated_theta_is_refused_and_too_few_rows_warn():
    group, counts, *_ = null_genes(20, 0)
    with pytest.warns(UserWarning, match="moderated_theta"):
        glm.fit_many(glm.negative_binomial(), group, counts + 1)
    with pytest.raises(ValueError, match="replicates"):
        glm.moderated_theta(group[2:4], counts[:, 2:4])
    with pytest.raises(ValueError, match="All counts are zero"):
        glm.moderated_theta(group, 0 * counts)
    counts[7, 2] = -1
    with pytest.raises(ValueError, match=r"response 7 .* row 2"):
        glm.moderated_theta(group, counts)
