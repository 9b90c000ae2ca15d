"""Every built-in sampler's distribution, in float32 and at extreme members.

The oracles read their parameters back from the rounded `η`, in float64.
"""

import jax
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import jexpfam as jef
from jexpfam import families

pytestmark = pytest.mark.default_mode

KEY = jax.random.key(0)
NUM_DRAWS = 40_000
# The chance that one of the few hundred comparisons fails for a right sampler is under 1%.
LEVEL = 1e-5
EPS = float(np.finfo(np.float32).eps)
TINY = float(np.finfo(np.float32).tiny) / EPS  # the least draw


def draws_of(family, eta, count=NUM_DRAWS):
    """Each member's `η` and its draws, both in double precision."""
    eta = np.asarray(eta, np.float32)
    x = np.asarray(jef.sample(KEY, family, eta, count))
    assert x.dtype in (np.float32, np.complex64, np.int32) and np.isfinite(x).all()
    x = np.moveaxis(x, 0, 1).astype(np.result_type(x, float))
    return list(zip(eta.astype(float), x, strict=True))


def assert_follows(x, law, label, low=2 * TINY, high=np.inf):
    """Kolmogorov and Smirnov's test, which excuses one rounding, and draws pushed off an end."""
    # A thousand ranks have nearly the power of all, and some oracles are slow.
    count, ranks = len(x), np.linspace(0, len(x) - 1, 1000).astype(int)
    x = np.sort(x)[ranks]
    slack = EPS * np.abs(x)
    upper = np.where(x >= high, 1, law.cdf(x + slack))
    lower = np.where((x >= 0) & (x <= low), 0, law.cdf(x - slack))
    distance = max(np.max((ranks + 1) / count - upper), np.max(lower - ranks / count))
    assert distance < stats.kstwobign.isf(LEVEL) / np.sqrt(count), label


def assert_frequencies(found, chances, label):
    """The chi-squared test, and an exact one for each cell, which holds for rare cells too."""
    total = np.sum(found)
    tails = stats.binom.cdf(found, total, chances), stats.binom.sf(found - 1, total, chances)
    assert np.min(tails) > LEVEL / len(found), label
    common = total * chances > 5
    terms = (found - total * chances)[common] ** 2 / (total * chances[common])
    assert terms.sum() < stats.chi2.isf(LEVEL, common.sum()), label


def assert_counts_follow(x, law, label):
    """Frequencies between quantiles of the draws' own scale, out to the far tails."""
    steps = np.linspace(-5, 8, 53)
    edges = np.unique(np.r_[-1, 0, 1, 2, np.floor(law.mean() + law.std() * steps)])
    found = np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)
    assert_frequencies(found, np.diff(np.r_[0, law.cdf(edges), 1]).clip(0, 1), label)


def assert_no_integer_is_skipped(x, label):
    if x.std() > 100:
        assert_frequencies(np.bincount(x.astype(int) % 8, minlength=8), np.full(8, 1 / 8), label)


def with_trials(family, n):
    return family.replace(args=(np.asarray(n, np.int32),))


TRIALS = [
    (0, 0.5), (1, 0.3), (1, 1e-9), (5, 0.5), (19, 0.5), (20, 0.5), (21, 0.52), (50, 0.9),
    (1000, 0.0099), (1000, 0.0101), (10**6, 0.5), (2**24 + 1, 0.7), (10**8, 0.3), (10**9, 0.5),
    (10**9, 1e-12), (10**9, 2e-9), (10**9, 1.2e-8), (10**9 + 7, 1 - 3e-9), (10**9 + 7, 1 - 1e-7),
    (2**31 - 1, 0.5), (2**31 - 1, 1 - 1e-9), (7, 0.0), (10**9 + 7, 1.0),
]  # fmt: skip


def assert_binomial(x, n, eta):
    rarer = n - x if eta > 0 else x
    assert np.all((x >= 0) & (x <= n))
    assert_counts_follow(rarer, stats.binom(n, special.expit(-abs(eta))), (n, eta))
    assert_no_integer_is_skipped(x, (n, eta))


def test_binomial():
    trials, probs = zip(*TRIALS, strict=True)
    found = draws_of(with_trials(families.binomial(1), trials), special.logit(probs))
    for n, (eta, x) in zip(trials, found, strict=True):
        assert_binomial(x, n, eta)


@pytest.mark.slow
def test_binomial_with_a_float_count_or_more_trials_than_an_integer_holds():
    trials, logits = np.float32([1e9, 3e9, 1e12, 1e12, 1e30]), [20, -1, -27, -10, -65]
    found = draws_of(families.binomial(trials), logits)
    for n, (eta, x) in zip(trials.astype(float), found, strict=True):
        if n < 1e20:
            assert_binomial(x, int(n), eta)
        else:
            assert_counts_follow(x, stats.poisson(n * np.exp(eta)), n)
    with pytest.raises(ValueError, match=r"index \(2,\).*overflow int32"):
        draws_of(families.binomial(trials), [0, 0, 0, -30, -70])


@pytest.mark.slow
def test_counts_among_floats_do_not_overflow():
    family = jef.product(families.binomial(2.0**36), families.poisson(), families.normal())
    [(eta, x)] = draws_of(family, [[0, 24, 0, -0.5]])
    assert_follows(x[:, 0], stats.norm(2**35, 2**17), "binomial")
    assert_follows(x[:, 1], stats.norm(np.exp(eta[1]), np.exp(eta[1] / 2)), "poisson")


@pytest.mark.slow
def test_multinomial():
    trials = [0, 1, 30, 10**9 + 7, 10**9 + 7, 2**31 - 1, 2**24 + 1]
    logits = [[0, 0, 0, 0], [1, 0, -1, 2], [0, -np.inf, 1, -np.inf], [0, 1, 2, 0.5]]
    logits += [[-20, 0, -18, -22], [0, -21, 0, -np.inf], [1000, 1001, 990, 1002]]
    found = draws_of(with_trials(families.multinomial(1, 4), trials), logits)
    for n, (eta, x) in zip(trials, found, strict=True):
        assert_array_equal(x.sum(1), n)
        for classes in ([0], [1], [2], [3], [0, 2]):
            logit = special.logsumexp(eta[classes]) - special.logsumexp(np.delete(eta, classes))
            assert_binomial(x[:, classes].sum(1), n, logit)


def test_poisson():
    rates = [1e-30, 1e-4, 0.5, 3, 9.99, 10.01, 14.5, 100, 1e4, 1e7, 5e7, 2e9]
    for eta, x in draws_of(families.poisson(), [-np.inf, *np.log(rates)]):
        assert_counts_follow(x, stats.poisson(np.exp(eta)), eta)
        assert_no_integer_is_skipped(x, eta)


@pytest.mark.slow
def test_negative_binomial():
    sizes = np.float32([1e-3, 0.5, 0.5, 3, 1e4, 1e8, 1e8])
    probs = np.array([1e-4, 0.5, 1e-7, 0.999, 0.5, 1 - 1e-7, 0.2])
    found = draws_of(families.negative_binomial(sizes), np.log1p(-probs))
    for r, (eta, x) in zip(sizes, found, strict=True):
        assert_counts_follow(x, stats.nbinom(float(r), -np.expm1(eta)), (r, eta))
        if r > 0.1:
            assert_no_integer_is_skipped(x, (r, eta))


def test_geometric():
    for eta, x in draws_of(families.geometric(), [-30, -8, -1, -1e-3, -1e-7]):
        assert_counts_follow(x, stats.geom(-np.expm1(eta), loc=-1), eta)


def assert_table(x, log_masses, label):
    """Counts from 0 against a table of masses, in 200 cells of about equal chance."""
    cumulative = np.cumsum(special.softmax(log_masses))
    edges = np.unique(np.searchsorted(cumulative, np.linspace(0, 1, 201)[1:-1]))
    found = np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)
    assert_frequencies(found, np.diff(np.r_[0, cumulative[edges], 1]).clip(0, 1), label)


@pytest.mark.slow
def test_logarithmic():
    k = np.arange(1, 2e6)
    for eta, x in draws_of(families.logarithmic(), [-80, -15, -7, -1, -1e-2, -1e-5]):
        assert_table(x - 1, k * eta - np.log(k), eta)


@pytest.mark.slow
def test_conway_maxwell_poisson():
    k, members = np.arange(1e5), [[-10, 1], [-0.01, 0], [1, 0.2], [8, 1], [40, 20]]
    for eta, x in draws_of(families.conway_maxwell_poisson(), members, 5000):
        assert_table(x, k * eta[0] - eta[1] * special.gammaln(k + 1), eta)


def test_bernoulli():
    for eta, x in draws_of(families.bernoulli(), [-np.inf, -30, -8, 0, 0.3, 8, 30, np.inf]):
        assert_frequencies(np.array([sum(x == 0), sum(x == 1)]), special.expit([-eta, eta]), eta)


def test_categorical():
    logits = np.random.default_rng(0).normal(size=(4, 300)) * [[0], [1], [30], [1]]
    logits[1] += 1e4
    logits[3, :100] = logits[3, -100:] = -np.inf
    for eta, x in draws_of(families.categorical(300), logits):
        assert_frequencies(np.bincount(x.astype(int), minlength=300), special.softmax(eta), eta)


@pytest.mark.slow
def test_boltzmann():
    family, states = families.boltzmann(4), (np.arange(16)[:, None] >> np.arange(4)) & 1
    statistics = np.asarray(jef.sufficient_statistic(family, states), float)
    members = np.random.default_rng(0).normal(size=(3, 10)) * [[0], [1], [50]]
    for eta, x in draws_of(family, members):
        found = np.bincount((x @ 2 ** np.arange(4)).astype(int), minlength=16)
        assert_frequencies(found, special.softmax(statistics @ eta), eta)


class Tabulated:
    """The law with that log density, integrated on a grid."""

    def __init__(self, grid, log_density):
        mass = integrate.cumulative_trapezoid(np.exp(log_density - log_density.max()), grid)
        self.cdf = lambda x: np.interp(x, grid, np.r_[0, mass / mass[-1]])


class Image:
    """The law of `x`, where a rising `function(x)` follows `law`."""

    def __init__(self, law, function):
        self.cdf = lambda x: law.cdf(function(x))


def normal_law(first, second):
    return stats.norm(-first / second / 2, (-2 * second) ** -0.5)


def tilted_law(eta):
    if abs(eta) < 1e-20:
        return stats.uniform()
    if eta < 0:
        return stats.truncexpon(-eta, scale=-1 / eta)
    return Image(stats.uniform(), lambda x: stats.truncexpon(eta, scale=1 / eta).sf(1 - x))


def inverse_gaussian_law(p, a, b):
    """The generalized one, on a grid of `log x` that spans its mass, however narrow."""

    def log_density(t):
        return p * t - (a * np.exp(t) + b * np.exp(-t)) / 2

    t = np.linspace(-60, 60, 200_001)
    t = t[log_density(t) > log_density(t).max() - 50]
    t = np.linspace(t[0], t[-1], 20_001)
    return Image(Tabulated(t, log_density(t)), np.log)


def standard(family, eta):
    with jax.enable_x64(True):
        return {name: np.asarray(v) for name, v in jef.to_standard(family, eta).items()}


SHAPES = [1e-4, 0.02, 0.5, 0.999, 1.0, 1.5, 30, 1e3, 1e6, 1e9]
SCALES = [1e-12, 1e-3, 1.0, 1e12]
# A family, its members' standard parameters, and their law.
SCALARS = {
    "normal": (
        families.normal(),
        {"loc": [0, 1e4, -1e-10, 1e12], "scale": [1, 1, 1e-12, 1e15]},
        stats.norm,
    ),
    "gamma": (
        families.gamma(),
        {"concentration": SHAPES, "rate": [1, 1e3, 1e-20, 1, 1e20, 1, 3, 1e-9, 1e6, 1]},
        lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
    ),
    "beta": (
        families.beta(),
        {
            "concentration1": [1e-4, 1e-3, 0.5, 1, 0.1, 1e8, 1e9, 1e4],
            "concentration0": [1e-4, 5, 0.5, 1, 1e8, 1e8, 3e9, 2],
        },
        lambda concentration1, concentration0: stats.beta(concentration1, concentration0),
    ),
    "exponential": (
        families.exponential(),
        {"rate": [1e-30, 1, 1e30]},
        lambda rate: stats.expon(scale=1 / rate),
    ),
    "log_normal": (
        families.log_normal(),
        {"loc": [0, -50, 50, 0], "scale": [1e-4, 1, 3, 15]},
        lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
    ),
    "normal_known_scale": (
        families.normal_known_scale(1e-6),
        {"loc": [0, 1e-2]},
        lambda loc: stats.norm(loc, 1e-6),
    ),
    "laplace": (families.laplace(0.0), {"scale": SCALES}, stats.laplace),
    "gamma_known_shape": (
        families.gamma_known_shape(0.05),
        {"rate": [1e-3, 1, 1e12]},
        lambda rate: stats.gamma(0.05, scale=1 / rate),
    ),
    "inverse_gamma": (
        families.inverse_gamma(),
        {"concentration": [0.2, 1, 1e8], "scale": [1e-6, 1e12, 1]},
        lambda concentration, scale: stats.invgamma(concentration, scale=scale),
    ),
    "chi_squared": (families.chi_squared(), {"df": SHAPES}, stats.chi2),
    "chi": (families.chi(), {"df": [0.2, *SHAPES[2:]]}, stats.chi),
    "rayleigh": (families.rayleigh(), {"scale": SCALES}, stats.rayleigh),
    "half_normal": (families.half_normal(), {"scale": SCALES}, stats.halfnorm),
    "weibull": (
        families.weibull(0.2),
        {"scale": SCALES},
        lambda scale: stats.weibull_min(0.2, scale=scale),
    ),
    "pareto": (
        families.pareto(2.0),
        {"concentration": [0.3, 1, 1e4]},
        lambda concentration: stats.pareto(concentration, scale=2),
    ),
    "continuous_bernoulli": (
        families.continuous_bernoulli(),
        {"logits": [-1e20, -50, -1e-2, 0, 1e-3, 1e-2, 3, 1e4]},
        lambda logits, probs: tilted_law(logits),
    ),
    "inverse_gaussian": (
        families.inverse_gaussian(),
        {"loc": [1, 1, 1, 1e-6, 1e6], "concentration": [1e-8, 1, 1e6, 1e-3, 1]},
        lambda loc, concentration: inverse_gaussian_law(
            -0.5, concentration / loc**2, concentration
        ),
    ),
    "generalized_inverse_gaussian": (
        families.generalized_inverse_gaussian(),
        {"p": [0, -6, 50, 0.5], "a": [1e-4, 1e-2, 1e3, 1e3], "b": [1e-4, 20, 1e-3, 1e3]},
        inverse_gaussian_law,
    ),
    "von_mises": (
        families.von_mises(),
        {"loc": 0.0, "concentration": [1e-20, 0.1, 2, 1e3, 1e12]},
        lambda loc, concentration: stats.vonmises(concentration),
    ),
}
COMMON = "normal", "gamma", "beta", "exponential"


@pytest.mark.parametrize("name", slow_if(lambda name: name not in COMMON, SCALARS))
def test_real_scalars(name):
    family, params, law = SCALARS[name]
    eta = np.asarray(jef.from_standard(family, **params))
    params = standard(family, eta.astype(float))
    count = NUM_DRAWS if family.sampler else 5000
    for i, (_, x) in enumerate(draws_of(family, eta, count)):
        member = {name: values[i] for name, values in params.items()}
        assert_follows(x, law(**member), member, high=1 - EPS if name == "beta" else np.inf)


def assert_shares(x, own, rest):
    assert_follows(x, stats.beta(own, rest), (own, rest), high=1 - EPS)


def test_dirichlet():
    members = [[1e-4, 1e-4, 1e-4], [1e-2, 1, 100], [0.5, 1e8, 1e8], [1e9, 2e9, 3e9]]
    for eta, x in draws_of(families.dirichlet(3), members):
        assert_allclose(x.sum(1), 1, 2 * EPS)
        for own, shares in zip(eta, x.T, strict=True):
            assert_shares(shares, own, eta.sum() - own)


@pytest.mark.slow
def test_generalized_dirichlet():
    members = [[1, 1, 1, 1], [3, 0.1, 2, 0.2], [1e8, 2, 0.3, 1e8]]
    for eta, x in draws_of(families.generalized_dirichlet(3), members):
        assert_shares(x[:, 0], eta[0], eta[1])
        assert_shares(x[:, 1:].sum(1), eta[1], eta[0])
        assert_shares(x[:, 2] / x[:, 1:].sum(1), eta[3], eta[2])


def assert_white(z, label):
    """Each entry is standard normal, and so is a mix of them, with a chi-squared length."""
    for column in (*z.T, z.sum(1) / np.sqrt(z.shape[1])):
        assert_follows(column, stats.norm(), label)
    assert_follows(np.sum(z**2, axis=1), stats.chi2(z.shape[1]), label)


SIZES = np.array([[1, 1, 1], [1e-6, 1, 1e6], [1e8, 1e8, 1e8]])
CORRELATIONS = np.array([[1, 0.99, -0.3], [0.99, 1, -0.3], [-0.3, -0.3, 1]])
MATRICES = SIZES[:, :, None] * CORRELATIONS * SIZES[:, None]
VECTORS = {
    "diagonal": (families.diagonal_normal(3), {"loc": 100 * SIZES, "scale": SIZES}),
    "isotropic": (
        families.isotropic_normal(3),
        {"loc": 100 * SIZES[:, :1] * [1, 2, 3], "scale": SIZES[:, 0]},
    ),
    "full": (families.multivariate_normal(3), {"loc": 10 * SIZES, "covariance": MATRICES}),
    "known": (families.multivariate_normal_known_covariance(MATRICES[1]), {"loc": SIZES[1:2]}),
}


@pytest.mark.parametrize("name", slow_if(lambda name: name != "diagonal", VECTORS))
def test_normal_vectors(name):
    family, params = VECTORS[name]
    for eta, x in draws_of(family, jef.from_standard(family, **params)):
        member = standard(family, eta)
        if "scale" in member:
            root = np.eye(3) * member["scale"]
        else:
            root = np.linalg.cholesky(member.get("covariance", MATRICES[1]))
        assert_white(np.linalg.solve(root, (x - member["loc"]).T).T, member)


@pytest.mark.slow
def test_complex_normal():
    for eta, z in draws_of(families.complex_normal(), [[1e3, -1e3, -1], [0, 1e12, -1e20]]):
        parts = np.stack([z.real, z.imag], axis=1)
        assert_white((parts + eta[:2] / eta[2] / 2) * np.sqrt(-2 * eta[2]), eta)


@pytest.mark.slow
def test_bernoulli_normal():
    for eta, x in draws_of(
        families.bernoulli_normal(1.0), [[0, 100, -100], [-5, 0, 1], [30, 0, 0]]
    ):
        logit, labels = eta[0] + (eta[2] ** 2 - eta[1] ** 2) / 2, x[:, 0].astype(int)
        assert_frequencies(np.bincount(labels, minlength=2), special.expit([-logit, logit]), eta)
        assert_follows(x[:, 1] - eta[1:][labels], stats.norm(), eta)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [3, 50])
def test_von_mises_fisher(dim):
    members = np.outer([0, 1e-3, 5, 1e3, 1e10], np.eye(dim)[0])
    for (kappa, *_), x in draws_of(families.von_mises_fisher(dim), members, 10_000):
        assert_allclose(np.linalg.norm(x, axis=1), 1, 1e-6)
        across = np.linalg.norm(x[:, 1:], axis=1)
        t = np.linspace(0, min(np.pi, 30 / np.sqrt(kappa + 1)), 10_001)[1:-1]
        law = Tabulated(t, -2 * kappa * np.sin(t / 2) ** 2 + (dim - 2) * np.log(np.sin(t)))
        assert_follows(np.arctan2(across, x[:, 0]), law, kappa)
        half = dim / 2 - 1
        assert_follows(x[:, 1] / across, stats.beta(half, half, -1, 2), kappa)


DEGREES = [3.5, 5, 1e7]


def assert_wishart(x, df, scale):
    """Bartlett's factors of the whitened draws are independent chi and normal variables."""
    whiten = np.linalg.inv(np.linalg.cholesky(scale))
    x = whiten @ x @ whiten.T
    assert_follows(x[:, 0, 0], stats.chi2(df), df)
    assert_follows(np.trace(x, axis1=1, axis2=2), stats.chi2(3 * df), df)
    assert_white(x[:, 1:, 0] / np.sqrt(x[:, :1, 0]), df)


@pytest.mark.slow
@pytest.mark.parametrize("is_inverse", [False, True])
def test_wishart(is_inverse):
    family = (families.inverse_wishart if is_inverse else families.wishart)(3)
    for eta, x in draws_of(family, jef.from_standard(family, df=DEGREES, scale=MATRICES), 5000):
        member = standard(family, eta)
        undo = np.linalg.inv if is_inverse else np.asarray
        assert_wishart(undo(x), member["df"], undo(member["scale"]))


@pytest.mark.slow
def test_normal_gamma():
    family = families.normal_gamma()
    eta = jef.from_standard(
        family, loc=[0, 1, 0], count=[1e-8, 1, 1e8], concentration=[0.3, 2, 1e8], rate=[1, 5, 1e-6]
    )
    for row, x in draws_of(family, eta):
        member = standard(family, row)
        assert_follows(x[:, 1], stats.gamma(member["concentration"], 0, 1 / member["rate"]), member)
        z = (x[:, 0] - member["loc"]) * np.sqrt(member["count"] * x[:, 1])
        assert_follows(z, stats.norm(), member)


@pytest.mark.slow
def test_normal_wishart():
    family = families.normal_wishart(3)
    eta = jef.from_standard(
        family, loc=np.zeros(3), count=[1e-6, 1, 1e6], df=DEGREES, scale=MATRICES
    )
    for row, x in draws_of(family, eta, 5000):
        member = standard(family, row)
        assert_wishart(x[:, 1:], member["df"], member["scale"])
        squares = member["count"] * np.einsum("ni,nij,nj->n", x[:, 0], x[:, 1:], x[:, 0])
        assert_follows(squares, stats.chi2(3), member)


def test_a_gamma_draw_keeps_its_quantile_as_the_shape_moves():
    shapes = np.float32([0.02, 0.5, 1, 7, 100, 2800, 3000, 1e5, 1e8])
    draw = lambda a: jef.sample(KEY, families.chi_squared(), a, 50) / 2  # noqa: E731
    x, slopes = np.asarray(jax.jvp(draw, (shapes,), (np.ones_like(shapes),)), float)
    a, step = shapes.astype(float), 1e-5 * shapes.astype(float)
    level = special.gammainc(a, np.maximum(x, TINY))
    logs = [np.log(special.gammaincinv(a + sign * step, level)) for sign in (1, -1)]
    kept = x > TINY
    assert kept.mean(0).min() > 0.5 and np.isfinite(slopes).all()
    assert_allclose(slopes[kept], (x * (logs[0] - logs[1]) / (2 * step))[kept], 2e-4)


@pytest.mark.slow
def test_the_gradient_of_beta_draws_is_unbiased_where_the_gammas_underflow():
    eta = np.tile(np.float32([[0.005, 0.01], [0.5, 2], [1e6, 3e6]]), (NUM_DRAWS, 1, 1))
    slopes = np.asarray(jax.grad(lambda eta: jef.sample(KEY, families.beta(), eta).sum())(eta))
    expected = eta[0, :, ::-1] * [1, -1] / eta[0].sum(1, keepdims=True) ** 2
    slopes = slopes.astype(float)
    error = 5 * slopes.std(0) / np.sqrt(NUM_DRAWS)
    assert np.all(np.abs(slopes.mean(0) - expected) < error) and np.all(error < abs(expected) / 2)


BARE_GAMMA = jef.Family(
    lambda x: [jax.numpy.log(x), x],
    lambda x: -jax.numpy.log(x),
    lambda eta: jax.scipy.special.gammaln(eta[0]) - eta[0] * jax.numpy.log(-eta[1]),
    support=jef.supports.positive(),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "eta"),
    [
        (families.gamma(), [0.01, -100.0]),
        (BARE_GAMMA, [0.01, -1.0]),
        (families.inverse_gamma(), [0.01, -1.0]),
        (families.chi(), 0.01),
        (families.beta(), [0.01, 2.0]),
        (families.beta(), [2.0, 0.01]),
        (families.dirichlet(3), [0.01, 0.01, 0.01]),
    ],
)
def test_draws_that_underflow_keep_the_slope_of_their_logs(family, eta):
    def mean_statistic(eta):
        x = jef.sample(KEY, family, eta, NUM_DRAWS)
        return 1e6 * jef.sufficient_statistic(family, x).mean(0)  # as in the ELBO of many counts

    found = jax.jit(jax.jacrev(mean_statistic))(jax.numpy.array(eta))
    wanted = 1e6 * jef.fisher_information(family, eta)
    assert_allclose(found, wanted, 0.05, 0.01 * np.max(wanted))
