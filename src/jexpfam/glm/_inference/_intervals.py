"""Confidence intervals for predictions."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._inputs import in_working_dtype
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._inference._covariance import predictor_covariance
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import Response
from jexpfam.glm._solving._basis import View
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import total
from jexpfam.numerics._static import bind

if TYPE_CHECKING:
    from jexpfam.glm._inference._result import Internals


@jax.jit(static_argnums=5)
def prediction_interval(
    response: Response,
    internals: "Internals",
    design: Design,
    offset: Array | None,
    critical: Array,
    kind: str,
) -> Array:
    """Lower and upper limits, on the last axis, at `critical` standard errors."""
    no_y = jnp.zeros(design.shape[0], design.dtype)
    batch = in_working_dtype(Batch(response, design, no_y, offset=offset))
    view = View(batch, internals.point.basis)
    z = view.predictor(internals.point.gamma)
    assert internals.covariance is not None
    # A robust covariance may have no Cholesky root.
    identity = jnp.eye(len(internals.covariance), dtype=internals.covariance.dtype)
    spread = critical**2 * predictor_covariance(view, len(z), internals.covariance, identity)
    on_link_scale = kind == "response" and len(z) == 1
    one_row = _through_link if on_link_scale else bind(_delta_method, kind=kind)
    return jnp.moveaxis(batch.map_rows(one_row, z, spread), -1, 0).astype(design.dtype)


def _delta_method(response: Response, z: Array, spread: Array, _: Any, kind: str) -> Array:
    def prediction(z: Array) -> Array:
        return z.reshape(response.predictor_shape) if kind == "linear" else _row.mean(response, z)

    slopes = jax.jacfwd(prediction)(z)
    variance = jnp.sum(slopes[..., None] * spread * slopes[..., None, :], axis=(-2, -1))
    half_width = jnp.sqrt(jnp.maximum(variance, 0))
    return jnp.stack([prediction(z) - half_width, prediction(z) + half_width], axis=-1)


def _through_link(response: Response, z: Array, spread: Array, _: Any) -> Array:
    """Map the interval of the one predictor, cut where it leaves the link's range."""
    centre, slope = jax.jvp(lambda z: _row.mean(response, z), (z,), (jnp.ones_like(z),))
    reach = jnp.sqrt(jnp.maximum(spread[0], 0)) * jnp.where(total(slope) < 0, -1, 1)

    def limit(side: Array) -> Array:
        share = _valid_share(*jax.lax.stop_gradient((response, z, side * reach, centre, side)))
        value = _row.mean(response, z + share * side * reach)
        at_pole = (share < 1) & (jnp.abs(value) * epsilon(z) ** 0.5 > jnp.abs(centre))
        return jnp.where(at_pole, side * jnp.inf, value)

    return jax.vmap(limit, out_axes=-1)(jnp.array([-1, 1], z.dtype))


def _valid_share(response: Response, z: Array, step: Array, centre: Array, side: Array) -> Array:
    """The share of `step` over which the mean stays valid and on its `side`; NaN if none is."""
    eps = epsilon(z)

    def is_valid(share: Array) -> Array:
        moved = z + share * step
        in_order = side * (_row.mean(response, moved) - centre) >= -8 * eps * jnp.abs(centre)
        return jnp.all(in_order) & _single.in_domain(response.family, _row.natural(response, moved))

    def bisect(state: tuple[Array, Array]) -> tuple[Array, Array]:
        share, gap = state
        return jnp.where(is_valid(share + gap), share + gap, share), gap / 2

    whole = is_valid(jnp.ones((), z.dtype))
    start = whole.astype(z.dtype), jnp.where(whole, 0, 0.5).astype(z.dtype)
    share = jax.lax.while_loop(lambda state: state[1] > 4 * eps, bisect, start)[0]
    return jnp.where(share > 0, share, jnp.nan)
