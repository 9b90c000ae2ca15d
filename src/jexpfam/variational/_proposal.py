"""Draws that also visit the states which a member all but rules out.

A state that is never drawn gives neither a gradient nor any noise, and would pass for converged.
So in about one factor of each draw, an ordinary member stands in, and weights undo that.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core._sampled_means import Draws, Scored, take_draws
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics._packing import join


def defensive_draws(key: Array, family: Family, eta: Array, count: int, scored: Scored) -> Draws:
    """About `count` weighted draws of the member `eta`."""
    if not any(scored.eta):
        return take_draws(key, family, eta, count, scored)
    ordinary, (key, coin_key) = interior_point(family, eta.dtype), jax.random.split(key)
    # Factors whose derivative passes through their draws stay as they are.
    ordinary = jnp.where(np.reshape(scored.eta, eta.shape), ordinary, eta)
    chance = 1 / (1 + _num_factors(family))
    coins = jax.random.uniform(coin_key, (count, *eta.shape), eta.dtype) < chance
    if family._traits.factors is None:  # two members are cheaper to draw from than one for each
        coins = jnp.stack([jnp.zeros(eta.shape, bool), jnp.ones(eta.shape, bool)])

    def members(eta: Array) -> Array:
        return jax.vmap(lambda coins: _mixed(family, eta, ordinary, coins))(coins)

    def log_weight(x: Array) -> Array:
        return _log_weight(family, eta, ordinary, unbatched.statistic(family, x), chance=chance)

    draws = take_draws(key, family, eta, count // len(coins), scored, members)
    return draws._replace(weights=jax.lax.stop_gradient(jnp.exp(jax.vmap(log_weight)(draws.x))))


def _num_factors(family: Family) -> int:
    if (factors := family._traits.factors) is None:
        return 1
    pairs = zip(factors.blanks, factors.runs, strict=True)
    return sum(_num_factors(blank) * run.repeats for blank, run in pairs)


def _mixed(family: Family, eta: Array, ordinary: Array, coins: Array) -> Array:
    if (factors := family._traits.factors) is not None:
        return join(factors.map(_mixed, family.args, eta, ordinary, coins))
    return jnp.where(coins.ravel()[0], ordinary, eta)


def _log_weight(family: Family, eta: Array, ordinary: Array, s: Array, *, chance: float) -> Array:
    if (factors := family._traits.factors) is not None:
        of_factor = functools.partial(_log_weight, chance=chance)
        return jnp.sum(join(factors.map(of_factor, family.args, eta, ordinary, s)))
    ratio = unbatched.dual_value(family, ordinary, s) - unbatched.dual_value(family, eta, s)
    return -jnp.logaddexp(math.log1p(-chance), math.log(chance) + ratio)
