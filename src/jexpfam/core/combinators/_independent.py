"""The family of an array of independent observations from one family."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import (
    Family,
    arg_batch_shapes,
    layout_of,
    require_family,
    standard_forms,
    with_args,
)
from jexpfam.core._hooks import Parameterization, Traits
from jexpfam.core.combinators._factors import Copies, EqualFactors, joint_family
from jexpfam.core.combinators._inheritance import recorded_as
from jexpfam.core.combinators._product import conjugate_of
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.supports._constrained import Joint
from jexpfam.core.supports._entrywise import Integers, Interval, Support
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics._layout import Layout
from jexpfam.numerics.saving._format import builds


def independent(family: Family, shape: int | Sequence[int]) -> Family:
    """The family of an array of independent observations, each with parameters of its own.

    An observation has shape `shape + family.event_shape`, and standard parameters have `shape` in
    front too. `η` is flat, and `ravel` makes it from the family's own with `shape` in front. `M`
    and `A` are sums. The time to compile does not depend on `shape`.

    Args:
        family: The family of one entry. The last batch axes of its `args` broadcast to `shape`,
            and any before those stay batch axes.
        shape: The shape of the array, such as that of an image.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> image = jef.independent(jef.families.bernoulli(), (2, 3))
        >>> eta = jef.from_standard(image, probs=jnp.full((2, 3), 0.5))
        >>> eta.shape, float(jef.log_prob(image, eta, jnp.ones((2, 3))))
        ((6,), -4.158883)
    """
    require_family(family)
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    shape = tuple(require_size("shape", size) for size in sizes)
    if not shape:
        return family
    batches = arg_batch_shapes(family)
    if any(m not in (1, n) for b in batches for m, n in zip(b[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"The last batch axes of the family's `args`, {batches}, must broadcast to `shape`, "
            f"{shape}. For one value to each whole array, add axes of length 1 after the rows."
        )
    pairs = zip(family.arg_ndims, batches, strict=True)
    arg_ndims = tuple(ndim + min(len(batch), len(shape)) for ndim, batch in pairs)
    blank = _build(family, param_shape=family.param_shape, shape=shape, arg_ndims=arg_ndims)
    return with_args(blank, family.args)


@builds("independent")
def _build(family: Family, **keywords: Shape) -> Family:
    return _independent(jax.tree.structure(family), **keywords)


@recorded_as("independent")
def _independent(blank: Family, param_shape: Shape, shape: Shape, arg_ndims: Shape) -> Family:
    run = EqualFactors(jax.tree.structure(blank), param_shape, math.prod(shape))
    copies = Copies(run, shape, arg_ndims)
    support: Any = blank.support or unbatched.known_support(blank)

    def layout(*args: Any) -> Layout:
        one = layout_of(with_args(blank, args))
        return dataclasses.replace(one, copies=shape + one.copies)

    if callable(support):
        support = functools.partial(_each_on_its_own, copies)
    elif support is not None and (type(support) not in (Interval, Integers) or blank.event_shape):
        support = Joint(((support, copies.event_shapes[0]),))
    return joint_family(
        copies,
        event_shape=shape + blank.event_shape,
        traits=Traits(conjugate=conjugate_of(copies), layout=layout),
        support=support,
        standard=[_standard(copies, form) for form in standard_forms(blank)],
        name=f"independent({blank.name}, {shape})",
    )


def _standard(copies: Copies, form: Parameterization) -> Parameterization:
    def to_standard(eta: Array, *args: Array) -> dict[str, Array]:
        (params,) = copies.map(lambda one, eta: form.to_standard(eta, *one.args), args, eta)
        return {name: v.reshape(copies.shape + v.shape[1:]) for name, v in params.items()}

    def from_standard(*args: Array, **params: Array) -> Array:
        def of_one(one: Family, params: dict[str, Array]) -> Array:
            return jnp.asarray(form.from_standard(*one.args, **params))

        rows = {name: v.reshape(-1, *v.shape[len(copies.shape) :]) for name, v in params.items()}
        return copies.map_pieces(of_one, args, [rows])[0].reshape(-1)

    return dataclasses.replace(form, to_standard=to_standard, from_standard=from_standard)


def _each_on_its_own(copies: Copies, *args: Array) -> Support:
    pairs = zip(args, copies.arg_ndims, copies.blanks[0].arg_ndims, strict=True)
    first = [arg[(0,) * (ndim - own)] if ndim > own else arg for arg, ndim, own in pairs]
    support: Any = unbatched.support_of(with_args(copies.blanks[0], first))
    return _Each(((support, copies.event_shapes[0]),), copies, args)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Each(Joint):
    """Arrays whose entries lie on the supports of their own `args`. `parts` holds the first."""

    copies: Copies
    args: tuple[Array, ...]

    def _map(self, function: Callable[[Any, Array], Array], x: Array) -> Array:
        def of_one(one: Family, x: Array) -> Array:
            return function(unbatched.support_of(one), x)

        return self.copies.joined(of_one, self.copies.event_shapes)(x, *self.args)

    def __repr__(self) -> str:
        return f"the arrays of entries on sets such as {self.parts[0][0]}"
