"""A fitted member's standard parameters, with their errors by the delta method."""

from collections import OrderedDict
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, layout_of, map_row_args
from jexpfam.core._standard import unbatched_standard
from jexpfam.core.inputs._batching import broadcast_over, cast_args
from jexpfam.core.solvers._fisher import frame_of, interior_rank, solve_fisher
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._packing import join
from jexpfam.numerics._report import number
from jexpfam.numerics._sizes import COLUMNS_AT_ONCE, MAX_DENSE_FISHER

_MAX_LINES = 1000


def parameter_table(
    family: Family, eta: Array, count: Array, covariance: Array | None, level: float
) -> tuple[list[list[str]], list[str]]:
    """Rows of text under a header, and notes. Without a `covariance` it is `F⁻¹ / count`."""
    names = _names(jax.eval_shape(_shown, _first_row(family), eta))
    values, errors, is_identified, is_shared = map(
        np.asarray, _figures(family, eta, count, covariance)
    )
    z, errors = NormalDist().inv_cdf((1 + level) / 2), np.where(is_identified, errors, np.nan)
    table = [["", "Estimate", "Std. Error", f"{50 * (1 - level):.4g}%", f"{50 * (1 + level):.4g}%"]]
    for name, value, error in zip(names, values.tolist(), errors.tolist(), strict=False):
        ends = number(value - z * error), number(value + z * error)
        table.append([name, number(value), number(error, 5), *ends])
    notes = {
        f"{len(names) - _MAX_LINES} more parameters are not shown.": len(names) > _MAX_LINES,
        "A parameter without an error is not identified: other values give the same fit.": (
            not is_identified.all()
        ),
        "The standard parameters depend on `args`. These are the first row's.": not is_shared,
    }
    return table, [note for note, applies in notes.items() if applies]


def _first_row(family: Family) -> Family:
    return map_row_args(lambda arg: arg[0], family)


def _shown(family: Family, eta: Array) -> dict[str, Any]:
    """The standard parameters as real arrays, or else the natural ones."""
    if not family.standard:
        parts, _ = jax.tree.flatten_with_path(layout_of(family).unravel(eta))
        return OrderedDict((f"η{jax.tree_util.keystr(path)}", part) for path, part in parts)
    shown: dict[str, Any] = OrderedDict()  # JAX would sort a plain dict
    for name, value in unbatched_standard(cast_args(family, eta.dtype), eta).items():
        is_complex = jnp.iscomplexobj(value)
        shown |= (
            {f"{name}.real": value.real, f"{name}.imag": value.imag}
            if is_complex
            else {name: value}
        )
    return shown


def _names(params: dict[str, Any]) -> list[str]:
    return [
        f"{name}{list(index) or ''}" for name, v in params.items() for index in np.ndindex(v.shape)
    ]


@jax.jit
def _figures(
    family: Family, eta: Array, count: Array, covariance: Array | None
) -> tuple[Array, Array, Array, Array]:
    def flat(family: Family, eta: Array) -> Array:
        return join(list(_shown(family, eta).values()))[:_MAX_LINES]

    first = cast_args(_first_row(family), eta.dtype)
    with jax.default_matmul_precision("highest"):
        values, pull = jax.vjp(lambda eta: flat(first, eta), eta)
        is_minimal = interior_rank(first) == eta.size if eta.size <= MAX_DENSE_FISHER else False
        # For a narrow member, `JᵀF⁻¹J` would cancel anywhere but in its own frame.
        local, _, to_local = frame_of(first, eta)

        def of_entry(index: Array) -> tuple[Array, Array]:
            (slope,) = pull((jnp.arange(len(values)) == index).astype(eta.dtype))
            moved = to_local(slope.reshape(-1)).reshape(eta.shape)
            solution = solve_fisher(first, local, moved, jnp.zeros((), eta.dtype))[0]
            miss = jnp.abs(unbatched.fisher_product(first, local, solution) - moved)
            is_identified = is_minimal | ~(
                jnp.sum(miss) > epsilon(eta) ** 0.25 * jnp.sum(jnp.abs(moved))
            )
            if covariance is None:
                return jnp.sum(moved * solution) / count, is_identified
            slope = slope.reshape(-1)
            return slope @ covariance.reshape(eta.size, eta.size) @ slope, is_identified

        variances, is_identified = jax.lax.map(
            of_entry, jnp.arange(len(values)), batch_size=COLUMNS_AT_ONCE
        )
        rows = broadcast_over(lambda row: flat(row, eta), cast_args(family, eta.dtype), {})
    is_shared = ~jnp.any(
        jnp.abs(rows - jnp.broadcast_to(values, rows.shape)) > 1e-5 * jnp.abs(rows)
    )
    return values, jnp.sqrt(variances), is_identified, is_shared
