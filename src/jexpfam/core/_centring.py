"""The mean statistic of data around their own centre, which keeps a small spread far from zero."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.numerics._arrays import Shape, epsilon
from jexpfam.numerics.saving._format import saved


@saved("centred mean")
class Centred(NamedTuple):
    """`mean` is that of `s(x − centre)`, and `row` is one of the observations."""

    mean: Array
    centre: Array
    row: Array

    def operands(self, family: Family, name: str) -> Mapping[str, tuple[Array, Shape]]:
        """The fields, each with the shape of one example, for `broadcast_over`."""
        batch_ndim = self.mean.ndim - len(family.param_shape)
        return {f"{name}.{key}": (v, v.shape[batch_ndim:]) for key, v in self._asdict().items()}


def mean_around(family: Family, data: Centred, centre: Array) -> Array:
    """The mean statistic around another centre, for one example.

    Moving the observations is an affine map of the statistic. Its linear part is the transpose of
    the frame's, and the one known row gives the constant.
    """
    gap = data.mean - unbatched.statistic_around(family, data.row, data.centre)
    _, pull = jax.vjp(
        lambda eta: unbatched.shift(family, eta, data.centre - centre), jnp.zeros_like(gap)
    )
    return unbatched.statistic_around(family, data.row, centre) + pull(gap)[0]


def best_known(family: Family, data: Centred, mu: Array) -> tuple[Array, Array]:
    """The centred mean and its centre; or `μ` and zero, if someone has changed `μ` alone."""
    zero = jnp.zeros_like(data.centre)
    frozen, still = jax.lax.stop_gradient((family, data))
    size = jnp.maximum(jnp.abs(mu), jnp.abs(unbatched.statistic(frozen, still.row)))
    agrees = jnp.max(jnp.abs(mean_around(frozen, still, zero) - mu)) <= 256 * epsilon(mu) * jnp.max(
        size
    )
    return jnp.where(agrees, data.mean, mu), jnp.where(agrees, data.centre, zero)
