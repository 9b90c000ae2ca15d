"""The family of a one-to-one function of another family's observation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import entropy, is_integrable, laid_out
from jexpfam.core._family import Family, require_family, with_args
from jexpfam.core._hooks import (
    FORMS_OF_PARTITION,
    ClosedForms,
    ConjugatePair,
    Frame,
    Function,
    Traits,
)
from jexpfam.core._sampling import draw
from jexpfam.core._tails import cumulative, ends_of
from jexpfam.core.combinators._inheritance import (
    for_any_args,
    inherited,
    inherited_layout,
    inherited_parameters,
    recorded_as,
)
from jexpfam.core.supports._constrained import Image, Joint
from jexpfam.core.supports._entrywise import Finite, Interval, Support, real
from jexpfam.core.supports._integration import lay_out
from jexpfam.numerics._arrays import Shape, as_numbers, cast, float_dtype
from jexpfam.numerics.saving._format import builds
from jexpfam.numerics.special._tails import Tails, finite_tails, swapped_unless
from jexpfam.numerics.tracing._jax_version import is_concrete


def transform(
    family: Family,
    forward: Function,
    inverse: Function,
    *,
    args: Sequence[Any] = (),
    log_det_jacobian: Function | None = None,
    support: Support | Callable[..., Support] | None = None,
    name: str | None = None,
) -> Family:
    """The family of `y = forward(x)`, for `x` from `family` and a one-to-one `forward`.

    Its statistic is `s(inverse(y))`, and its base measure `M(inverse(y)) + log |det ∂x/∂y|`,
    without the last term on a discrete support. `η`, `A`, the domain, the standard parameters and
    every divergence stay as they are. Define the functions once: new ones compile anew.

    Args:
        family: The family of `x`. If it is discrete, it must name its support.
        forward: From one `x` to `y`. On an interval it must be continuous.
        inverse: From one `y` to `x`.
        args: Fixed scalars that the three functions here take after their first argument. They
            follow the family's own `args`, and like those may differ per row.
        log_det_jacobian: From `y` to `log |det ∂x/∂y|`. By default it comes from autodiff, which
            needs `x` and `y` to be real, equal in size and free of constraints among entries.
        support: That of `y`, or a function from `args` to it. By default it is the image of the
            family's support.
        name: Shown in messages and summaries.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> log_normal = jef.transform(jef.families.normal(), jnp.exp, jnp.log)
        >>> eta = jef.from_standard(log_normal, loc=0.0, scale=1.0)
        >>> jef.log_prob(log_normal, eta, [1.0, -1.0]).tolist()
        [-0.918939, -inf]
    """
    require_family(family)
    for label, function in (("forward", forward), ("inverse", inverse)):
        if not callable(function):
            raise TypeError(f"`{label}` must be a function, not {function!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError("`args` must be a tuple with one entry per argument, such as `(scale,)`.")
    args = [as_numbers(f"args[{i}]", arg) for i, arg in enumerate(args)]
    blank = _build(
        family,
        forward=forward,
        inverse=inverse,
        num_args=len(args),
        log_det_jacobian=log_det_jacobian,
        support=support,
        name=name,
    )
    return with_args(blank, [*family.args, *args])


@builds("transform")
def _build(family: Family, **keywords: Any) -> Family:
    facts = for_any_args(lambda one: (unbatched.is_discrete(one), is_integrable(one)), family)
    blank = _transform(jax.tree.structure(family), *facts, **keywords)
    return with_args(blank, [*family.args, *[1.0] * keywords["num_args"]])


@recorded_as("transform")
def _transform(
    blank: Family,
    is_discrete: bool,
    can_integrate: bool,
    forward: Function,
    inverse: Function,
    num_args: int,
    log_det_jacobian: Function | None,
    support: Support | Callable[..., Support] | None,
    name: str | None,
) -> Family:
    cut = len(blank.args)  # where the base's `args` end
    event_shape = _output_shape(forward, inverse, blank.event_shape, num_args)

    def base(args: Sequence[Array]) -> Family:
        return with_args(blank, args[:cut])

    def source(y: Array, args: Sequence[Array]) -> Array:
        x = cast(inverse(y, *args[cut:]), jnp.finfo(y.dtype).dtype)
        return _snap(unbatched.known_support(base(args)), x)

    def maps(args: Sequence[Array]) -> tuple[Function, Function]:
        return (lambda x: forward(x, *args[cut:])), (lambda y: source(y, args))

    def log_volume(y: Array, args: Sequence[Array]) -> Array | float:
        if log_det_jacobian is not None:
            return log_det_jacobian(y, *args[cut:])
        if is_discrete:
            return 0.0
        return _log_det_jacobian(lambda y: inverse(y, *args[cut:]), y, base(args))

    def log_prob(eta: Array, y: Array, *args: Array) -> Array:
        # An end of the support may come from an infinite x, where the base density is zero.
        value = unbatched.log_prob(base(args), eta, source(y, args))
        return jnp.where(value == -jnp.inf, value, value + log_volume(y, args))

    def image(*args: Array) -> Support:
        if support is not None:
            return support(*args[cut:])  # type: ignore[operator]
        return _image(unbatched.support_of(base(args)), blank.event_shape, *maps(args))

    def sampler(key: Array, eta: Array, *args: Array) -> Array:
        return forward(draw(key, base(args), eta), *args[cut:])

    def moment(order: int) -> Function:
        return lambda eta, *args: laid_out(base(args), eta).moment(order, maps(args)[0])

    has_support = support is not None or blank.support is not None
    is_static = isinstance(support, Support) or not has_support
    fixed_image = support if is_static or cut + num_args else image()
    # Many `x` round to the end of a bounded image, so moments of `y` are integrated over `x`.
    is_lossy = is_discrete or _is_bounded(fixed_image)
    in_base = can_integrate and is_lossy and not event_shape

    def statistic_around(y: Array, centre: Array, *args: Array) -> Array:
        return unbatched.statistic_around(base(args), source(y, args), centre)

    def inner_product(eta: Array, y: Array, *args: Array) -> Array:
        return unbatched.inner_product(base(args), eta, source(y, args))

    def log_tails(eta: Array, y: Array, *args: Array) -> Tails:
        return _image_tails(base(args), eta, y, *maps(args))

    keep = functools.partial(inherited, num_added=num_args)
    pair, forms, frame = blank._traits.conjugate, blank.closed_forms, blank.frame
    return Family(
        sufficient_statistic=lambda y, *args: unbatched.statistic(base(args), source(y, args)),
        log_base_measure=lambda y, *args: (
            unbatched.base_measure(base(args), source(y, args)) + log_volume(y, args)
        ),
        log_partition=keep(blank.log_partition),
        event_shape=event_shape,
        support=support if is_static else image,
        domain=keep(blank.domain),
        sampler=sampler,
        closed_forms=ClosedForms(
            **{name: keep(getattr(forms, name)) for name in FORMS_OF_PARTITION},
            log_prob=log_prob,
            entropy=(lambda eta, *args: entropy(base(args), eta)) if is_discrete else None,
            mean=moment(1) if in_base else None,
            variance=moment(2) if in_base else None,
            inner_product=None if forms.inner_product is None else inner_product,
            log_tails=None if event_shape or blank.event_shape else log_tails,
        ),
        name=name or f"transform({blank.name})",
        frame=frame and Frame(keep(frame.centre), keep(frame.shift), statistic_around),
        _traits=Traits(
            conjugate=pair
            and ConjugatePair(pair.family, keep(pair.natural_params), keep(pair.to_natural)),
            factors=blank._traits.factors,
            layout=inherited_layout(blank),
            edges=keep(blank._traits.edges),
            smooth_draws=not is_discrete and (not blank.sampler or blank._traits.smooth_draws),
            num_args=cut if blank._traits.num_args is None else blank._traits.num_args,
        ),
        **inherited_parameters(blank, num_args),
    )


def _output_shape(forward: Function, inverse: Function, shape: Shape, num_args: int) -> Shape:
    x, *args = (jax.ShapeDtypeStruct(s, float_dtype()) for s in (shape, *[()] * num_args))
    y = jax.eval_shape(lambda *values: jnp.asarray(forward(*values)), x, *args)
    back = jax.eval_shape(lambda *values: jnp.asarray(inverse(*values)), y, *args)
    if back.shape != shape:
        raise ValueError(
            f"`inverse` must undo `forward`, but they take shape {shape} to {y.shape} "
            f"and then to {back.shape}."
        )
    return y.shape


def _is_bounded(support: Any) -> bool:
    if type(support) is not Interval or not is_concrete(support.low, support.high):
        return False
    return bool(np.all(np.isfinite(support.high - support.low)))


def _image_tails(base: Family, eta: Array, y: Array, forward: Function, inverse: Function) -> Tails:
    """The tails of `forward(x)`, which is monotone unless it relabels a finite set."""
    support = unbatched.support_of(base) or real()
    if support.is_discrete and np.ndim(points := lay_out(support, ())):
        points = jnp.asarray(points, y.dtype)
        logits = jax.vmap(functools.partial(unbatched.log_prob, base, eta))(points)
        return finite_tails(logits, jax.vmap(forward)(points) <= y)
    x = inverse(y)
    if not support.is_discrete:
        inside = support.member(jax.lax.stop_gradient(y))
        rises = jax.jvp(forward, (inside,), (jnp.ones_like(inside),))[1]
        rises = jnp.where(rises == 0, forward(inside + 0.25) - forward(inside), rises) > 0
        return swapped_unless(rises, cumulative(base, eta).tails(x))
    # `x` is the nearest count, which may lie on either side of `y`.
    first = support.member(x)
    rises = jnp.where(first < ends_of(base)[1], 1, -1)
    rises = (forward(first + rises) - forward(first)) * rises > 0
    return swapped_unless(rises, cumulative(base, eta).tails(x - ((forward(x) > y) == rises)))


def _snap(support: Support | None, x: Array) -> Array:
    """Undo the rounding of a trip through `forward` and `inverse`, on a discrete support."""
    if isinstance(support, Finite):
        return support._nearest(x)
    return jnp.round(x) if support is not None and support.holds_integers else x


def _log_det_jacobian(inverse: Function, y: Array, base: Family) -> Array:
    support = unbatched.support_of(base)
    if y.size != math.prod(base.event_shape) or not (support is None or _is_box(support)):
        raise ValueError(
            f"Autodiff cannot give the change of volume from shape {base.event_shape} on "
            f"{support or 'the real numbers'} to shape {y.shape}. Pass `log_det_jacobian`."
        )
    jacobian = jax.jacfwd(inverse)(y).reshape(y.size, y.size)
    return jnp.log(jnp.abs(jacobian[0, 0])) if y.size == 1 else jnp.linalg.slogdet(jacobian)[1]


def _is_box(support: Support) -> bool:
    """Whether the support has volume in all its coordinates."""
    if isinstance(support, Image):
        return _is_box(support.base)
    if isinstance(support, Joint):
        return all(_is_box(part) for part, _ in support.parts)
    return isinstance(support, Interval)


def _image(base: Any, shape: Shape, forward: Function, inverse: Function) -> Support:
    """The image of a support; an interval or a finite set, where that can be told now."""
    with jax.ensure_compile_time_eval():
        if base.is_discrete and np.ndim(points := lay_out(base, shape)):
            images = Finite(jax.vmap(forward)(jnp.asarray(points, float)))
            # Other values depend on how they were rounded, which `Image` allows for.
            if images.holds_integers:
                return images
        if type(base) is Interval and not shape:
            ends = [forward(jnp.asarray(end, float)) for end in (base.low, base.high)]
            if is_concrete(ends) and np.ndim(ends[0]) == 0 and np.isrealobj(ends[0]):
                low, high = sorted(map(float, ends))
                if low < high:
                    return Interval(low, high)
    return Image(base, shape, forward, inverse)
