"""One sequence's states given its observations, with derivatives that hold at a chance of zero."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics import _chain as chains
from jexpfam.numerics._arrays import nan_unless, result_type


class Chain(NamedTuple):
    """A model's chances, and how well each state explains each step."""

    initial: Array
    transitions: Array
    emissions: Array  # `(T, C)` log densities
    length: Array

    @property
    def scores(self) -> tuple[Array, Array, Array]:
        """The `unary`, `pair` and `length` of `numerics._chain`."""
        return self.emissions.at[0].add(_log(self.initial)), _log(self.transitions), self.length


def _log(chances: Array) -> Array:
    """Its gradient at zero is zero, and not NaN. The rules below supply the true slope."""
    return jnp.where(chances == 0, -jnp.inf, jnp.log(jnp.where(chances == 0, 1, chances)))


@jax.custom_jvp
def log_prob(chain: Chain) -> Array:
    return chains.log_total(*chain.scores)


@log_prob.defjvp
def _log_prob_jvp(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    """Autodiff would go through the logarithms, which hide the slope in a chance of zero."""
    (chain,), (change,) = primals, tangents
    logs = _log(chain.initial), _log(chain.transitions), chain.emissions
    value, slopes = chains.slopes_in_chances(*logs, chain.length)
    return value, sum(jnp.sum(a * b) for a, b in zip(slopes, change, strict=False))  # type: ignore[return-value]


def _moved_by_zeros(function: Callable[[Chain], Array]) -> Callable[[Chain], Array]:
    """`function`, whose slopes in the chances of zero are taken where those are only tiny."""

    def differentiate(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
        still = jax.lax.stop_gradient(*primals)
        chances, tiny = still[:2], float(result_type(still.initial).max) ** -0.75
        lifted = [jnp.where(c == 0, tiny, c) for c in chances]
        steps = [jnp.where(c == 0, step, 0) for c, step in zip(chances, *tangents, strict=False)]
        _, hidden = jax.jvp(lambda *moved: function(Chain._make(moved + still[2:])), lifted, steps)
        value, change = jax.jvp(function, primals, tangents)
        return value, change + hidden

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(differentiate)
    return wrapped


@_moved_by_zeros
def posterior(chain: Chain) -> Array:
    log_total, smoothed, _ = chains.expected_counts(jnp.zeros_like(chain.initial), *chain.scores)
    return nan_unless(jnp.isfinite(log_total), smoothed)


@_moved_by_zeros
def filtered(chain: Chain) -> Array:
    unary, pair, length = chain.scores
    present = jnp.arange(len(unary))[:, None] < length
    return jnp.where(present, jax.nn.softmax(chains.forward(unary, pair)), 0)


def most_likely_states(chain: Chain) -> Array:
    return chains.best_path(*chain.scores)
