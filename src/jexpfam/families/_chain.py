"""The linear chain, whose log partition is the forward algorithm."""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core._hooks import ClosedForms, Parameterization
from jexpfam.core.supports import _entrywise as supports
from jexpfam.families._common import ANY_ETA, factory_in_double
from jexpfam.numerics._chain import draw_path, log_total

Potentials = dict[str, Array]


@factory_in_double
def chain(length: int, num_states: int) -> Family:
    """A sequence of states in which neighbours interact: a Markov chain, or a linear random field.

    `η` is flat, and `ravel` makes it from `{"unary": (T, C), "pair": (C, C)}`. An entry of `−inf`
    forbids that state or transition. The marginals are `to_mean`, and `hmm.best_path` is the mode.
    Each takes time in proportion to `T C²`, as does an exact draw.

    - Observation: `T` whole numbers below `C`
    - s: `{unary: each step's one-hot state, pair: counts of transitions}`
    - M: `0`
    - A: `log Σ_x exp(η·s(x))`
    - Domain: any `η`
    - Standard: `unary` and `pair`

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> chain = jef.families.chain(3, 2)
        >>> never_back = [[0.0, 0.0], [-jnp.inf, 0.0]]
        >>> eta = jef.from_standard(chain, unary=jnp.zeros((3, 2)), pair=never_back)
        >>> chain.unravel(jef.to_mean(chain, eta))["unary"][:, 1].tolist()
        [0.25, 0.5, 0.75]
    """

    def counts(states: Array) -> Potentials:
        hot = jax.nn.one_hot(states.astype(int), num_states, dtype=states.dtype)
        return {"unary": hot, "pair": hot[:-1].T @ hot[1:]}

    return Family(
        sufficient_statistic=counts,
        log_base_measure=lambda x: 0.0,
        log_partition=_log_partition,
        event_shape=(length,),
        support=supports.integers(0, num_states - 1),
        sampler=lambda key, eta: draw_path(key, eta["unary"], eta["pair"]),
        standard=Parameterization(dict, lambda unary, pair: {"unary": unary, "pair": pair}),
        closed_forms=ClosedForms(
            mean=lambda eta: _moments(eta)[0], variance=lambda eta: _moments(eta)[1]
        ),
        **ANY_ETA,
    )


def _log_partition(eta: Potentials) -> Array:
    return log_total(eta["unary"], eta["pair"], len(eta["unary"]))


def _moments(eta: Potentials) -> tuple[Array, Array]:
    marginals = jax.grad(_log_partition)(eta)["unary"]
    states = jnp.arange(marginals.shape[1], dtype=marginals.dtype)
    mean = marginals @ states
    return mean, jnp.sum(marginals * (states[None] - mean[:, None]) ** 2, axis=1)
