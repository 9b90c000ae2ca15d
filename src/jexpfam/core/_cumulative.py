"""The distribution function of a scalar observation, its tails and its quantiles."""

import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core._tails import cumulative
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.numerics._arrays import Data


def cdf(family: Family, eta: Data, x: Data) -> Array:
    """`P(X ≤ x)` for a scalar observation, and any real `x`.

    A family without a formula must name its support, over which the density is then summed or
    integrated. The result is differentiable in `eta`, and NaN outside the domain.

    Args:
        family: The family.
        eta: Natural parameters, `batch + param_shape`.
        x: Shape `batch`, which the result has too. The batch axes broadcast.

    Examples:
        >>> import jexpfam as jef
        >>> jef.cdf(jef.families.poisson(), 0.0, [-1, 0, 1.5]).tolist()
        [0.0, 0.367879, 0.735759]
    """
    return map_examples(_cdf, family, {"eta": eta}, scalars={"x": x})


def log_cdf(family: Family, eta: Data, x: Data) -> Array:
    """`log P(X ≤ x)`, which keeps its digits far into both tails. Shapes are as in `cdf`."""
    return map_examples(_log_cdf, family, {"eta": eta}, scalars={"x": x})


def log_survival(family: Family, eta: Data, x: Data) -> Array:
    """`log P(X > x)`, the log-likelihood of a value censored at `x`. Shapes are as in `cdf`.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.log_survival(jef.families.normal(), [0.0, -0.5], 100.0))
        -5005.524
    """
    return map_examples(_log_survival, family, {"eta": eta}, scalars={"x": x})


def quantile(family: Family, eta: Data, p: Data) -> Array:
    """The least `x` with `P(X ≤ x) ≥ p`, as a float. Shapes are as in `cdf`.

    0 and 1 give the ends of the support. For a continuous family the result is differentiable in
    `eta` and `p`. A `p` that is no probability raises outside `jit`, and gives NaN inside.

    Examples:
        >>> import jexpfam as jef
        >>> jef.quantile(jef.families.normal(), [0.0, -0.5], [0.025, 1.0]).tolist()
        [-1.959964, inf]
    """
    p = ranges.require("p", p, ranges.PROBABILITY)
    return map_examples(_quantile, family, {"eta": eta}, scalars={"p": p})


def _log_cdf(family: Family, eta: Array, x: Array) -> Array:
    return cumulative(family, eta).log_tails(x)[0]


def _log_survival(family: Family, eta: Array, x: Array) -> Array:
    return cumulative(family, eta).log_tails(x)[1]


def _cdf(family: Family, eta: Array, x: Array) -> Array:
    return jnp.exp(_log_cdf(family, eta, x))


def _quantile(family: Family, eta: Array, p: Array) -> Array:
    return cumulative(family, eta).quantile(p)
