"""The expectation of any function of the observation: summed, integrated or sampled."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import is_integrable, laid_out
from jexpfam.core._family import Family, first_member, require_family
from jexpfam.core._hooks import Function
from jexpfam.core._sampled_means import Draws, scored_parts, take_draws
from jexpfam.core._sampling import draw
from jexpfam.core.inputs._batching import (
    arg_operands,
    as_parameters,
    broadcast_over,
    cast_args,
    common_batch,
    has_nan,
    map_batches,
    warn_if_outside,
)
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.supports._entrywise import real
from jexpfam.numerics._arrays import (
    Data,
    Shape,
    as_numbers_or_indices,
    cast,
    float_dtype,
    nan_unless,
)
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics._sizes import MAX_ENUMERATED
from jexpfam.numerics.solvers._status import warn
from jexpfam.numerics.tracing._closures import as_operand, indexing_allowed
from jexpfam.numerics.tracing._double import rounded_once
from jexpfam.numerics.tracing._jax_version import is_eager

_DEFAULT_DRAWS = 1024


def expectation(
    f: Function,
    family: Family,
    eta: Data,
    *rows: Data,
    key: Array | None = None,
    num_samples: int | None = None,
    row_ndims: Sequence[int] = (),
) -> Any:
    """`E[f(x, *rows)]` for each member, differentiable in `eta`, `rows` and what `f` closes over.

    Without a key it is summed or integrated, in float64. With one it is a mean over draws, in the
    precision of `eta`, whose gradient is unbiased: it passes through continuous draws, so `f` must
    not jump along them, and is the score with a baseline for all others, factor by factor. Neither
    way has a derivative in the place of a jump of `f`.

    Args:
        f: From one observation and one entry of each of `rows` to an array, or a pytree of them.
            Whole numbers arrive as floats, or as integers if `f` indexes with them.
        family: The family. Without a key, its support must be a finite set, a small grid of
            integers, or for a scalar an interval or the integers.
        eta: Natural parameters, `batch + param_shape`.
        *rows: Arrays that broadcast against `batch`.
        key: A PRNG key, to sample.
        num_samples: Draws for each member, 1,024 by default.
        row_ndims: For each of `rows`, how many trailing axes belong to one entry. The default is 0.

    Returns:
        The result of `f`, with the batch axes in front. An integral that diverges, or that cannot
        be resolved, is NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> poisson = jef.families.poisson()
        >>> jef.expectation(lambda x, t: t**x, poisson, jnp.log(2.0), [0.5, 2.0]).tolist()
        [0.367879, 7.389056]
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function, not {f!r}. It comes first, before the family.")
    members = Members(family, eta, rows, row_ndims)
    if key is not None:
        draws, values = members.draw(key, f, _DEFAULT_DRAWS if num_samples is None else num_samples)
        return jax.tree.map(draws.mean, values)
    if num_samples is not None:
        raise ValueError("`num_samples` needs a `key`. Without one the expectation is exact.")
    _require_integrable(family)
    eta, named = members.eta, members.rows
    exact = functools.partial(_exact, f, {name: shape for name, (_, shape) in named.items()})
    result = rounded_once(exact, family, eta, [value for value, _ in named.values()], like=eta)
    if is_eager(result) and has_nan(result) and not warn_if_outside(family, {"eta": eta}):
        warn(
            "An expectation is NaN: it diverges, `f` is not finite where the member has mass, or "
            "`f` has too many jumps or waves to be integrated. For the last, pass a `key`."
        )
    return result


class Members:
    """A batch of members `eta`, each with one entry of each of `rows`.

    Attributes:
        rows: By its name in messages, each array and the shape of one of its entries.
        batch: The shape to which the members and the entries broadcast.
    """

    def __init__(
        self, family: Family, eta: Data, rows: Sequence[Data], row_ndims: Sequence[int]
    ) -> None:
        require_family(family)
        given = {f"rows[{i}]": row for i, row in enumerate(rows)}
        require_aligned(eta=eta, **given, family=family)
        values = {name: as_numbers_or_indices(name, row) for name, row in given.items()}
        ndims = np.atleast_1d(row_ndims).tolist() or [0] * len(rows)
        if len(ndims) != len(rows) or any(
            n > np.ndim(v) for n, v in zip(ndims, values.values(), strict=True)
        ):
            raise ValueError(
                f"`row_ndims` must give the trailing axes of each of `rows`, not {ndims}."
            )
        pairs = zip(values.items(), ndims, strict=True)
        self.rows = {name: (v, np.shape(v)[np.ndim(v) - ndim :]) for (name, v), ndim in pairs}
        self.family, self.eta = family, as_parameters("eta", eta)
        operands = {"eta": (self.eta, family.param_shape), **self.rows, **arg_operands(family)}
        advice = " If each entry of `rows` is a vector, say so with `row_ndims`." * bool(rows)
        self.batch = common_batch(operands, advice)

    def draw(self, key: Array, f: Function, num_samples: int) -> tuple[Draws, Any]:
        """Draws of each member, other ones for each of the rows that share it, and `f` at all."""
        family, count = self.family, require_size("num_samples", num_samples)
        xp = jnp if isinstance(self.eta, Array) else np
        spread = xp.broadcast_to(self.eta, self.batch + family.param_shape)
        draws = take_draws(key, family, spread, count, scored_parts(family))
        operands = {"x": (draws.x, family.event_shape), **self.rows}
        return draws, map_batches(of_observation(f, family), operands)


def of_observation(f: Function, family: Family) -> Function:
    """A user's function of one observation, as one from floats to floats."""
    support = unbatched.known_support(first_member(family))
    call = indexing_allowed(f, support is None or support.holds_integers)

    def of_floats(x: Array, *rows: Array) -> Any:
        given = x.astype(int) if family.event_dtype is int else x
        return jax.tree.map(lambda v: cast(v, x.real.dtype), call(given, *rows))

    return of_floats


def example_observation(family: Family, dtype: Any) -> Any:
    """The shape and the dtype of an observation, which may be complex."""
    if family.sampler is None:
        return jax.ShapeDtypeStruct(family.event_shape, dtype)
    eta = jax.ShapeDtypeStruct(family.param_shape, dtype)
    return jax.eval_shape(
        lambda *values: draw(jax.random.key(0), *values), first_member(family), eta
    )


def _require_integrable(family: Family) -> None:
    if family.support is None and not (family.sampler or family.event_shape):
        raise ValueError(
            f"An expectation needs to know where x lies. Add a support to the {family.name} "
            "family, such as `support=jexpfam.supports.positive()`, or give it a `sampler` and "
            "pass a `key`."
        )
    if not is_integrable(first_member(family)):
        raise ValueError(
            f"The {family.name} family has no support that can be summed or integrated: a scalar "
            f"on an interval or the integers, a finite set, or at most {MAX_ENUMERATED} integer "
            "vectors. Pass a `key`, such as `key=jax.random.key(0)`, to average over draws."
        )


def _exact(f: Function, shapes: Mapping[str, Shape], family: Family, eta: Any, rows: Any) -> Any:
    eta, rows = cast(eta, float_dtype(eta)), [jnp.asarray(row) for row in rows]
    entries = [jnp.zeros(s, row.dtype) for row, s in zip(rows, shapes.values(), strict=True)]
    x = jax.ShapeDtypeStruct(family.event_shape, eta.dtype)
    function = as_operand(of_observation(f, family), x, *entries)
    return _over_members(function, cast_args(family, eta.dtype), eta, rows, tuple(shapes.items()))


@jax.jit(static_argnums=4)
def _over_members(f: Function, family: Family, eta: Array, rows: list[Array], shapes: Any) -> Any:
    named = {name: (row, shape) for row, (name, shape) in zip(rows, shapes, strict=True)}
    operands = {"eta": (eta, family.param_shape), **named}
    return broadcast_over(functools.partial(_of_member, f), family, operands)


def _of_member(f: Function, family: Family, eta: Array, *rows: Array) -> Any:
    is_inside, centre = unbatched.in_domain(family, eta), None
    if family.frame and not family.frame.statistic and unbatched.support_of(family) == real():
        centre = unbatched.member_centre(family, eta)  # far from zero, `η·s(x)` has no digits left
    flat, unflatten = ravel_pytree(f(jnp.zeros(family.event_shape, eta.dtype), *rows))

    def real_parts(x: Array) -> Array:
        values = ravel_pytree(f(x if centre is None else x + centre, *rows))[0]
        return jnp.stack([values.real, values.imag]) if jnp.iscomplexobj(flat) else values

    means = laid_out(family, unbatched.shift(family, eta, centre)).expect(real_parts)
    means = means[0] + 1j * means[1] if jnp.iscomplexobj(flat) else means
    return unflatten(nan_unless(is_inside, means))
