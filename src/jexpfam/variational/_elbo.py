"""The evidence lower bound of a member."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._averaging import Members
from jexpfam.core._density import log_prob
from jexpfam.core._family import Family
from jexpfam.core._hooks import Function
from jexpfam.core._sampling import key_first
from jexpfam.numerics._arrays import Data
from jexpfam.numerics.tracing._jax_version import is_concrete


@key_first
def elbo(
    key: Array,
    family: Family,
    eta: Data,
    log_density: Function,
    *rows: Data,
    num_samples: int = 16,
    row_ndims: Sequence[int] = (),
) -> Array:
    """An estimate of `E_q[log_density − log q]` for each member `q`, with an unbiased gradient.

    The gradient is that of `expectation` with a key. It leaves out the score inside `log q`, whose
    mean is zero, so its noise vanishes as `q` nears the target.

    Args:
        key: A PRNG key.
        family: The family of `q`.
        eta: Natural parameters, `batch + param_shape`. The result has shape `batch`.
        log_density: From one observation and one entry of each of `rows` to a scalar. It need not
            be normalised, and may close over a minibatch and a network's weights.
        *rows: Arrays that broadcast against `batch`, such as the data of each member.
        num_samples: Draws for each member. For a discrete family, one draw has no baseline.
        row_ndims: As for `expectation`.

    Examples:
        >>> import jax
        >>> import jexpfam as jef
        >>> exponential, key = jef.families.exponential(), jax.random.key(0)
        >>> float(jef.variational.elbo(key, exponential, -2.0, lambda x: -2 * x))
        -0.693147
    """
    members = Members(family, eta, rows, row_ndims)
    draws, values = members.draw(key, checked_density(log_density), num_samples)
    still = members.eta if is_concrete(members.eta) else jax.lax.stop_gradient(members.eta)
    return draws.mean(values - log_prob(family, still, draws.x))


def checked_density(log_density: Any) -> Function:
    """The function, which must return a scalar."""
    if not callable(log_density):
        raise TypeError(
            f"`log_density` must be a function of one observation, not {log_density!r}."
        )

    def scalar(*values: Array) -> Array:
        if (value := jnp.asarray(log_density(*values))).shape != ():
            raise ValueError(
                f"`log_density` must return a scalar for one observation of shape "
                f"{values[0].shape}, but it returns shape {value.shape}. Sum over the data."
            )
        return value

    return scalar
