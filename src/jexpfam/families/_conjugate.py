"""The conjugate priors of a normal's mean and precision."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jexpfam.core._family import Family
from jexpfam.core._hooks import Bijection, ClosedForms, Frame, Parameterization
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.core.supports._constrained import Joint, positive_definite
from jexpfam.families._common import (
    ORDINARY_SHAPE,
    STANDARD_NORMAL_ENTROPY,
    anywhere,
    factory,
    invert,
    log_det,
    pole_at_zero,
    ratio_or_inf,
)
from jexpfam.families._gamma import gamma_entropy, guess_gamma, log_density_of_log
from jexpfam.families._matrix import (
    free_to_wishart,
    guess_wishart,
    natural_wishart,
    wishart_entropy,
    wishart_log_partition,
    wishart_log_prob,
    wishart_root,
    wishart_to_free,
    wishart_variance,
)
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._packing import pack, packed_identity, unpack
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import LOG_ROOT_TWO_PI, log_or_zero
from jexpfam.numerics.special._gamma import log_gamma_integral


@factory
def normal_gamma() -> Family:
    """A gamma precision `τ`, and a normal `m` around `loc` with the precision `count · τ`.

    A moment of `m` that does not exist is NaN for the mean and `inf` for the variance.

    - Observation: `(m, τ)`, with `τ > 0`
    - s: `(log τ, τ, τ m, τ m²)`
    - M: `−½ log(2π τ)`
    - A: `log Γ(a) − a log b − ½ log n`, where `η = (a, −b − n c²/2, n c, −n/2)`
    - Domain: `a`, `b` and `n` positive
    - Standard: `loc = c`, `count = n`, `concentration = a`, `rate = b`
    """

    def parts(eta: Array) -> tuple[Array, Array, Array, Array]:
        loc = eta[2] / (-2 * eta[3])
        return loc, -2 * eta[3], eta[0], -eta[1] - eta[2] * loc / 2

    def natural(loc: Array, count: Array, concentration: Array, rate: Array) -> Array:
        return jnp.stack([concentration, -rate - count * loc * loc / 2, count * loc, -count / 2])

    def log_partition(eta: Array) -> Array:
        _, count, shape, rate = parts(eta)
        return log_gamma_integral(shape, rate) - jnp.log(count) / 2

    def log_prob(eta: Array, x: Array) -> Array:
        (loc, count, shape, rate), log_precision = parts(eta), log_or_zero(x[1])
        marginal = log_density_of_log(shape, rate, x[1], log_precision)
        given = (jnp.log(count) - log_precision - count * x[1] * (x[0] - loc) ** 2) / 2
        return marginal + given - LOG_ROOT_TWO_PI + pole_at_zero(x[1], shape - 0.5)

    def draw(key: Array, eta: Array) -> Array:
        (loc, count, shape, rate), keys = parts(eta), jax.random.split(key)
        precision = variates.gamma(keys[0], shape, rate)
        deviation = jax.lax.rsqrt(count) * jax.lax.rsqrt(precision)
        return jnp.stack([loc + deviation * variates.normal(keys[1], loc), precision])

    def guess(mu: Array) -> Array:
        loc, (shape, negative_rate) = mu[2] / mu[1], guess_gamma(mu[:2])
        return natural(loc, 1 / (mu[3] - mu[2] * loc), shape, -negative_rate)

    def entropy(eta: Array) -> Array:
        _, count, shape, rate = parts(eta)
        return gamma_entropy(shape, rate, 0.5) + STANDARD_NORMAL_ENTROPY - jnp.log(count) / 2

    def mean(eta: Array) -> Array:
        loc, _, shape, rate = parts(eta)
        return jnp.stack([jnp.where(shape > 0.5, loc, jnp.nan), shape / rate])

    def variance(eta: Array) -> Array:
        _, count, shape, rate = parts(eta)
        return jnp.stack([ratio_or_inf(rate / count, shape - 1), shape / rate**2])

    def shift(eta: Array, centre: Array) -> Array:
        linear = eta[2] + 2 * centre[0] * eta[3]
        return jnp.stack([eta[0], eta[1] + centre[0] * (eta[2] + linear) / 2, linear, eta[3]])

    def from_free(h: Array) -> Array:
        shape = ORDINARY_SHAPE * positive(h[2])
        return natural(h[0], positive(h[1]), shape, shape * positive(-h[3]))

    def to_free(eta: Array) -> Array:
        loc, count, shape, rate = parts(eta)
        sizes = jnp.stack([count, shape / ORDINARY_SHAPE, shape / rate])
        return jnp.append(loc, from_positive(sizes))

    names = "loc", "count", "concentration", "rate"
    return Family(
        sufficient_statistic=lambda x: jnp.stack(
            [jnp.log(x[1]), x[1], x[1] * x[0], x[1] * x[0] ** 2]
        ),
        log_base_measure=lambda x: -jnp.log(x[1]) / 2 - LOG_ROOT_TWO_PI,
        log_partition=log_partition,
        event_shape=(2,),
        support=Joint(((supports.real(), (1,)), (supports.positive(), (1,)))),
        domain=anywhere,
        interior_point=(1.0, -1.0, 0.0, -0.5),
        sampler=draw,
        standard=Parameterization(
            lambda eta: dict(zip(names, parts(eta), strict=True)),
            natural,
            dict.fromkeys(names, ranges.POSITIVE) | {"loc": ranges.FINITE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=guess, log_prob=log_prob, entropy=entropy, mean=mean, variance=variance
        ),
        unconstrained=Bijection(from_free, to_free),
        frame=Frame(lambda mu: jnp.stack([mu[2] / mu[1], 0]), shift),
    )


@factory
def normal_wishart(dim: int) -> Family:
    """A Wishart precision `Λ`, and a normal `m` around `loc` with the precision `count · Λ`.

    A moment of `m` that does not exist is NaN for the mean and `inf` for the variance.

    - Observation: a `(D + 1) × D` matrix, `D = dim`, with `m` in row 0 and `Λ` below it
    - s: `(log det Λ, pack(Λ), Λ m, mᵀΛ m)`
    - M: `−½ D (log 2π + log det Λ)`
    - A: `log Γ_D(a) − a log det B − ½ D log n`, where `η = (a, pack(−B − n c cᵀ/2), n c, −n/2)`
    - Domain: `a > (D − 1)/2`, `B` positive definite, `n > 0`
    - Standard: `loc = c`, `count = n`, `df = 2a`, `scale = B⁻¹/2`
    """
    cut = -dim - 1

    def parts(eta: Array) -> tuple[Array, Array, Array, Array]:
        loc = eta[cut:-1] / (-2 * eta[-1])
        return loc, -2 * eta[-1], eta[0], eta[-1] * jnp.outer(loc, loc) - unpack(eta[1:cut])

    def natural(loc: Array, count: Array, shape: Array, rate: Array) -> Array:
        marginal = natural_wishart(shape, rate + count / 2 * jnp.outer(loc, loc))
        return jnp.concatenate([marginal, count * loc, -count[None] / 2])

    def statistic(x: Array) -> Array:
        m, precision = x[0], x[1:]
        return jnp.hstack([log_det(precision), pack(precision), precision @ m, m @ precision @ m])

    def log_partition(eta: Array) -> Array:
        _, count, shape, rate = parts(eta)
        return wishart_log_partition(shape, rate) - dim / 2 * jnp.log(count)

    def log_prob(eta: Array, x: Array) -> Array:
        loc, count, shape, rate = parts(eta)
        gap, precision = x[0] - loc, x[1:]
        given = (dim * jnp.log(count) + log_det(precision) - count * gap @ precision @ gap) / 2
        return wishart_log_prob(shape, rate, precision) + given - dim * LOG_ROOT_TWO_PI

    def draw(key: Array, eta: Array) -> Array:
        (loc, count, shape, rate), keys = parts(eta), jax.random.split(key)
        root = wishart_root(keys[0], shape, rate)
        noise = solve_triangular(root, variates.normal(keys[1], loc), trans=1, lower=True)
        return jnp.vstack([loc + noise * jax.lax.rsqrt(count), root @ root.T])

    def to_standard(eta: Array) -> dict[str, Array]:
        loc, count, shape, rate = parts(eta)
        return {"loc": loc, "count": count, "df": 2 * shape, "scale": invert(rate) / 2}

    def guess(mu: Array) -> Array:
        precision = unpack(mu[1:cut])
        loc = invert(precision) @ mu[cut:-1]
        return natural(loc, dim / (mu[-1] - mu[cut:-1] @ loc), *guess_wishart(mu[0], precision))

    def entropy(eta: Array) -> Array:
        _, count, shape, rate = parts(eta)
        given = dim * (STANDARD_NORMAL_ENTROPY - jnp.log(count) / 2)
        return wishart_entropy(shape, rate, dim / 2) + given

    def mean(eta: Array) -> Array:
        loc, _, shape, rate = parts(eta)
        return jnp.vstack([jnp.where(2 * shape > dim, loc, jnp.nan), shape * invert(rate)])

    def variance(eta: Array) -> Array:
        _, count, shape, rate = parts(eta)
        of_mean = ratio_or_inf(jnp.diagonal(rate) / count, shape - (dim + 1) / 2)
        return jnp.vstack([of_mean, wishart_variance(shape, rate)])

    def from_free(h: Array) -> Array:
        return natural(h[:dim], positive(h[dim]), *free_to_wishart(h[dim + 1 :]))

    def to_free(eta: Array) -> Array:
        loc, count, shape, rate = parts(eta)
        return jnp.hstack([loc, from_positive(count), wishart_to_free(shape, rate)])

    def centre(mu: Array) -> Array:
        loc = invert(unpack(mu[1:cut])) @ mu[cut:-1]
        return jnp.pad(loc[None], ((0, dim), (0, 0)))

    def shift(eta: Array, centre: Array) -> Array:
        linear = eta[cut:-1] + 2 * centre[0] * eta[-1]
        square = eta[1:cut] + pack(jnp.outer(centre[0], eta[cut:-1] + linear)) / 2
        return jnp.concatenate([eta[:1], square, linear, eta[-1:]])

    return Family(
        sufficient_statistic=statistic,
        log_base_measure=lambda x: -dim * (LOG_ROOT_TWO_PI + log_det(x[1:]) / 2),
        log_partition=log_partition,
        event_shape=(dim + 1, dim),
        support=Joint(((supports.real(), (1, dim)), (positive_definite(), (1, dim, dim)))),
        domain=anywhere,
        interior_point=np.hstack([dim, -dim * packed_identity(dim), np.zeros(dim), -0.5]),
        sampler=draw,
        standard=Parameterization(
            to_standard,
            lambda loc, count, df, scale: natural(loc, count, df / 2, invert(scale) / 2),
            {
                "loc": ranges.FINITE,
                "count": ranges.POSITIVE,
                "df": ranges.above(dim - 1),
                "scale": ranges.POSITIVE_DEFINITE,
            },
        ),
        closed_forms=ClosedForms(
            guess_from_mean=guess, log_prob=log_prob, entropy=entropy, mean=mean, variance=variance
        ),
        unconstrained=Bijection(from_free, to_free),
        frame=Frame(centre, shift),
    )
