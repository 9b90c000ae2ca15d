"""Every built-in family, with a few members and an outside oracle for each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
from scipy import integrate, special, stats

import jexpfam as jef
from jexpfam import families


@dataclasses.dataclass(frozen=True)
class Case:
    """`oracle(**params)` is a frozen scipy distribution, or something with its methods."""

    family: jef.Family
    oracle: Callable[..., Any]
    params: dict[str, Any]  # standard parameters, with the members along the first axis
    x: Any  # one observation for each member
    minimal: bool = True

    @functools.cached_property
    def eta(self):
        return jef.from_standard(self.family, **self.params)

    def member(self, index):
        return self.oracle(**{name: np.asarray(v)[index] for name, v in self.params.items()})

    def expected(self, quantity):
        """`log_prob` at `x`, `entropy`, `mean` or `variance` of each member."""
        return np.array([_ask(self.member(i), quantity, x) for i, x in enumerate(self.x)])


def stripped(family, **fields):
    """A family of the same three functions, without any optional field but `fields`."""
    functions = family.sufficient_statistic, family.log_base_measure, family.log_partition
    shapes = {"arg_ndims": family.arg_ndims, "event_shape": family.event_shape}
    return jef.Family(*functions, args=family.args, **shapes, **fields)


def is_real_scalar(case):
    return not case.family.event_shape and np.isrealobj(case.x)


def _ask(oracle, quantity, x):
    if quantity == "log_prob":
        return (getattr(oracle, "logpmf", None) or oracle.logpdf)(np.asarray(x))
    return getattr(oracle, "var" if quantity == "variance" else quantity)()


@dataclasses.dataclass
class Given:
    """An oracle put together from parts, where scipy has no single object."""

    logpdf: Callable[..., Any]
    known_entropy: Any
    known_mean: Any
    known_variance: Any

    def entropy(self):
        return self.known_entropy

    def mean(self):
        return self.known_mean

    def var(self):
        return self.known_variance


def _table(weights):
    return stats.rv_discrete(values=(np.arange(len(weights)), weights / weights.sum()))


def _multinomial(logits):
    law = stats.multinomial(7, special.softmax(logits))
    return Given(law.logpmf, law.entropy(), law.mean(), np.diag(law.cov()))


def _conway_maxwell_poisson(rate, decay):
    counts = np.arange(400)
    return _table(special.softmax(counts * np.log(rate) - decay * special.gammaln(counts + 1)))


def _chain(unary, pair):
    paths = np.array(list(np.ndindex(2, 2, 2)))
    scores = unary[np.arange(3), paths].sum(1) + pair[paths[:, :-1], paths[:, 1:]].sum(1)
    chances = special.softmax(scores)
    mean = chances @ paths
    return Given(
        lambda x: np.log(chances[(paths == x).all(1)][0]),
        stats.entropy(chances),
        mean,
        chances @ (paths - mean) ** 2,
    )


def _summed(law):
    """scipy cuts the sum for the entropy of unbounded counts short."""
    return Given(law.logpmf, special.entr(law.pmf(np.arange(3000))).sum(), law.mean(), law.var())


def _normal(loc, covariance):
    law = stats.multivariate_normal(loc, covariance)
    return Given(law.logpdf, law.entropy(), law.mean, np.diag(law.cov))


def _complex_normal(loc, scale):
    law = stats.multivariate_normal([loc.real, loc.imag], scale**2 / 2)
    return Given(lambda z: law.logpdf([z.real, z.imag]), law.entropy(), loc, scale**2)


def _bernoulli_normal(probs, loc):
    label, mean = stats.bernoulli(probs), (1 - probs) * loc[0] + probs * loc[1]
    square = (1 - probs) * loc[0] ** 2 + probs * loc[1] ** 2 + 0.7**2
    return Given(
        lambda x: label.logpmf(x[0]) + stats.norm.logpdf(x[1], loc[int(x[0])], 0.7),
        label.entropy() + stats.norm(0, 0.7).entropy(),
        [probs, mean],
        [label.var(), square - mean**2],
    )


def _by_quadrature(log_kernel, points):
    """A density on the interval that `points` span."""

    def integral(f):
        return mpmath.quad(lambda x: f(x) * mpmath.exp(log_kernel(x)), points)

    mass = integral(lambda x: 1)
    mean = integral(lambda x: x) / mass
    return Given(
        lambda x: float(log_kernel(mpmath.mpf(float(x))) - mpmath.log(mass)),
        float(mpmath.log(mass) - integral(log_kernel) / mass),
        float(mean),
        float(integral(lambda x: (x - mean) ** 2) / mass),
    )


def _generalized_dirichlet(concentration1, concentration0):
    first, second = map(stats.beta, concentration1, concentration0)
    left = stats.beta(concentration0[0], concentration1[0])
    last = stats.beta(concentration0[1], concentration1[1])
    mean, square = (
        np.array(
            [first.moment(k), left.moment(k) * second.moment(k), left.moment(k) * last.moment(k)]
        )
        for k in (1, 2)
    )
    log_left = special.digamma(concentration0[0]) - special.digamma(sum(first.args))
    return Given(
        lambda x: first.logpdf(x[0]) + second.logpdf(x[1] / (1 - x[0])) - np.log1p(-x[0]),
        first.entropy() + second.entropy() + log_left,
        mean,
        square - mean**2,
    )


def _von_mises(loc, concentration):
    law = stats.vonmises(concentration, loc)
    length = special.i1(concentration) / special.i0(concentration)
    return Given(law.logpdf, law.entropy(), loc, 1 - length)


def _von_mises_fisher(loc, concentration):
    law = stats.vonmises_fisher(loc, concentration)
    length = 1 / np.tanh(concentration) - 1 / concentration
    variance = length / concentration + (1 - 3 * length / concentration - length**2) * loc**2
    return Given(law.logpdf, law.entropy(), length * loc, variance)


def _mean_log_det(df, scale):
    halves = (df - np.arange(len(scale))) / 2
    return special.digamma(halves).sum() + np.linalg.slogdet(2 * scale)[1]


def _inverse_wishart(df, scale):
    law, inverse = stats.invwishart(df, scale), np.linalg.inv(scale)
    entropy = stats.wishart(df, inverse).entropy() - 3 * _mean_log_det(df, inverse)
    return Given(law.logpdf, entropy, law.mean(), law.var())


def _normal_gamma(loc, count, concentration, rate):
    precision = stats.gamma(concentration, scale=1 / rate)
    marginal = stats.t(2 * concentration, loc, np.sqrt(rate / (concentration * count)))
    mean_log = integrate.quad(lambda t: np.log(t) * precision.pdf(t), 0, np.inf, epsabs=1e-12)[0]
    return Given(
        lambda x: precision.logpdf(x[1]) + stats.norm.logpdf(x[0], loc, (count * x[1]) ** -0.5),
        precision.entropy() + stats.norm(0, count**-0.5).entropy() - mean_log / 2,
        [marginal.mean(), precision.mean()],
        [marginal.var(), precision.var()],
    )


def _normal_wishart(loc, count, df, scale):
    precision, covariance = stats.wishart(df, scale), stats.invwishart(df, np.linalg.inv(scale))
    given = stats.multivariate_normal(loc, 1 / count).entropy() - _mean_log_det(df, scale) / 2
    return Given(
        lambda x: precision.logpdf(x[1:]) + _normal(loc, np.linalg.inv(count * x[1:])).logpdf(x[0]),
        precision.entropy() + given,
        np.vstack([loc, precision.mean()]),
        np.vstack([np.diag(covariance.mean()) / count, precision.var()]),
    )


_MATRICES = np.array([[[1.0, 0.3], [0.3, 2.0]], [[0.5, -0.4], [-0.4, 0.7]], [[3.0, 0], [0, 0.2]]])
_VECTORS = np.array([[0.5, -1.0], [0.0, 2.0], [-3.0, 0.1]])
_LOGITS = np.array([[0.0, 0.0, 0.0], [2.0, -1.0, 0.5], [-3.0, 4.0, 0.0]])
_SHARES = np.array([[0.2, 0.3, 0.5], [0.7, 0.1, 0.2], [0.05, 0.9, 0.05]])
_SCALES = [0.3, 1.0, 6.0]
_SHAPES = [0.6, 2.5, 40.0]
_REALS = [-1.5, 0.0, 4.0]
_POSITIVES = [0.4, 1.7, 5.0]


def _case(family, oracle, x, minimal=True, **params):
    return family.name, Case(family, oracle, params, x, minimal)


# fmt: off
CASES = dict([
    _case(families.bernoulli(), lambda probs: stats.bernoulli(probs), [0, 1, 1],
          probs=[0.1, 0.5, 0.93]),
    _case(families.binomial(9), lambda probs: stats.binom(9, probs), [0, 4, 9],
          probs=[0.02, 0.5, 0.8]),
    _case(families.chain(3, 2), _chain, [[0, 1, 1], [1, 0, 1], [0, 0, 0]], minimal=False,
          unary=np.sin(np.arange(18.0)).reshape(3, 3, 2), pair=_MATRICES * [1, -1]),
    _case(families.categorical(3), lambda logits: _table(np.exp(logits)), [0, 2, 1], False,
          logits=_LOGITS),
    _case(families.multinomial(7, 3), _multinomial, [[2, 2, 3], [7, 0, 0], [0, 6, 1]], False,
          logits=_LOGITS),
    _case(families.poisson(), lambda rate: _summed(stats.poisson(rate)), [0, 3, 52],
          rate=[0.2, 4.0, 60.0]),
    _case(families.geometric(), lambda probs: stats.geom(probs, loc=-1), [12, 0, 1],
          probs=[0.05, 0.5, 0.9]),
    _case(families.negative_binomial(2.5), lambda probs: _summed(stats.nbinom(2.5, probs)),
          [40, 0, 1], probs=[0.05, 0.5, 0.9]),
    _case(families.logarithmic(), lambda probs: _summed(stats.logser(probs)), [1, 2, 15],
          probs=[0.04, 0.5, 0.95]),
    _case(families.conway_maxwell_poisson(), _conway_maxwell_poisson, [0, 7, 3],
          rate=[0.7, 2.0, 30.0], decay=[1.0, 0.4, 2.5]),
    _case(families.normal(), lambda loc, scale: stats.norm(loc, scale), [0.3, -1.0, 2.0],
          loc=_REALS, scale=_SCALES),
    _case(families.log_normal(), lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
          _POSITIVES, loc=_REALS, scale=[0.3, 0.7, 0.1]),
    _case(families.normal_known_scale(0.7), lambda loc: stats.norm(loc, 0.7), [0.3, -1.0, 2.0],
          loc=_REALS),
    _case(families.laplace(1.5), lambda scale: stats.laplace(1.5, scale), _REALS, scale=_SCALES),
    _case(families.multivariate_normal(2), _normal, _VECTORS[::-1],
          loc=_VECTORS, covariance=_MATRICES),
    _case(families.multivariate_normal_known_covariance(_MATRICES[0]),
          lambda loc: _normal(loc, _MATRICES[0]), _VECTORS[::-1], loc=_VECTORS),
    _case(families.diagonal_normal(2), lambda loc, scale: _normal(loc, scale**2), _VECTORS[::-1],
          loc=_VECTORS, scale=_SHARES[:, :2]),
    _case(families.isotropic_normal(2), lambda loc, scale: _normal(loc, scale**2), _VECTORS[::-1],
          loc=_VECTORS, scale=_SCALES),
    _case(families.complex_normal(), _complex_normal, [1j, 2.0, -1 + 3j],
          loc=[0.5 + 1j, 0j, -2 - 1j], scale=_SCALES),
    _case(families.bernoulli_normal(0.7), _bernoulli_normal, [[0, 0.3], [1, 1.0], [1, -2.0]],
          probs=[0.2, 0.5, 0.9], loc=_VECTORS),
    _case(families.exponential(), lambda rate: stats.expon(scale=1 / rate), _POSITIVES,
          rate=_SCALES),
    _case(families.gamma(), lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
          _POSITIVES, concentration=_SHAPES, rate=_SCALES),
    _case(families.gamma_known_shape(2.5), lambda rate: stats.gamma(2.5, scale=1 / rate),
          _POSITIVES, rate=_SCALES),
    _case(families.inverse_gamma(),
          lambda concentration, scale: stats.invgamma(concentration, scale=scale), _POSITIVES,
          concentration=[5.5, 9.0, 40.0], scale=_SCALES),
    _case(families.chi_squared(), lambda df: stats.chi2(df), _POSITIVES, df=[1.3, 4.0, 90.0]),
    _case(families.chi(), lambda df: stats.chi(df), _POSITIVES, df=[1.3, 4.0, 90.0]),
    _case(families.rayleigh(), lambda scale: stats.rayleigh(scale=scale), _POSITIVES,
          scale=_SCALES),
    _case(families.half_normal(), lambda scale: stats.halfnorm(scale=scale), [0.0, 1.0, 3.0],
          scale=_SCALES),
    _case(families.weibull(2.6), lambda scale: stats.weibull_min(2.6, scale=scale), _POSITIVES,
          scale=_SCALES),
    _case(families.pareto(0.4), lambda concentration: stats.pareto(concentration, scale=0.4),
          _POSITIVES, concentration=[5.5, 9.0, 40.0]),
    _case(families.inverse_gaussian(),
          lambda loc, concentration: stats.invgauss(loc / concentration, scale=concentration),
          _POSITIVES, loc=_SCALES, concentration=_SHAPES),
    _case(families.generalized_inverse_gaussian(),
          lambda p, a, b: _by_quadrature(
              lambda x: (p - 1) * mpmath.log(x) - (a * x + b / x) / 2, [0, 1, 10, mpmath.inf]),
          _POSITIVES, p=_REALS, a=_SCALES, b=[2.0, 0.5, 3.0]),
    _case(families.beta(),
          lambda concentration1, concentration0: stats.beta(concentration1, concentration0),
          [0.1, 0.5, 0.95], concentration1=_SHAPES, concentration0=[0.9, 7.0, 3.0]),
    _case(families.continuous_bernoulli(),
          lambda logits: _by_quadrature(lambda x: logits * x, [0, 1]), [0.0, 0.4, 1.0],
          logits=[-6.0, 0.3, 1.5]),
    _case(families.dirichlet(3), lambda concentration: stats.dirichlet(concentration), _SHARES,
          concentration=[_SHAPES, [1.0, 1.0, 1.0], _POSITIVES]),
    _case(families.generalized_dirichlet(3), _generalized_dirichlet, _SHARES,
          concentration1=10 * _SHARES[:, :2], concentration0=[[2.0, 3.0], [0.9, 7.0], [30.0, 1.0]]),
    _case(families.von_mises(), _von_mises, [0.3, -3.0, 2.4],
          loc=[-1.5, 0.0, 2.5], concentration=_SHAPES),
    _case(families.von_mises_fisher(3), _von_mises_fisher, np.sqrt(_SHARES[::-1]),
          loc=np.sqrt(_SHARES) * [1, -1, 1], concentration=_SHAPES),
    _case(families.wishart(2), lambda df, scale: stats.wishart(df, scale), _MATRICES[::-1],
          df=[2.7, 5.0, 40.0], scale=_MATRICES),
    _case(families.inverse_wishart(2), _inverse_wishart, _MATRICES[::-1],
          df=[12.5, 16.0, 40.0], scale=_MATRICES),
    _case(families.normal_gamma(), _normal_gamma, np.stack([_REALS, _POSITIVES], axis=1),
          loc=[0.5, -1.0, 2.0], count=_SCALES, concentration=[4.5, 6.0, 20.0], rate=_POSITIVES),
    _case(families.normal_wishart(2), _normal_wishart,
          np.concatenate([_VECTORS[:, None], _MATRICES], axis=1),
          loc=_VECTORS[::-1], count=_SCALES, df=[10.5, 14.0, 40.0], scale=_MATRICES),
])
# fmt: on
