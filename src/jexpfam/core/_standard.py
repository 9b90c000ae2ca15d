"""Between natural parameters and the textbook ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, require_family, standard_forms
from jexpfam.core._hooks import Parameterization
from jexpfam.core.inputs._arguments import explain_arguments
from jexpfam.core.inputs._batching import broadcast_over, cast_args, evaluate, map_examples
from jexpfam.core.inputs._ranges import NOT_NAN, Range, require_unrounded
from jexpfam.numerics._arrays import (
    FOR_SINGLE,
    Data,
    as_numbers,
    cast,
    float_dtype,
    nan_unless,
    to_single,
)
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind


def to_standard(family: Family, eta: Data) -> dict[str, Array]:
    """The textbook parameters of `eta`, each with the batch axes in front.

    A family with alternatives, such as `logits` or `probs`, gives all but those that are
    `input_only`.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.to_standard(jef.families.exponential(), -2.0)["rate"])
        2.0
    """
    return map_examples(unbatched_standard, family, {"eta": eta})


@explain_arguments("Give each parameter by name; `to_standard` shows the names.")
def from_standard(family: Family, **params: Data) -> Array:
    """Natural parameters, of shape `batch + param_shape`, from textbook ones that broadcast.

    A value out of its range raises outside `jit`, and gives NaN inside. Alternatives that are given
    together, as `to_standard` returns them, must agree.

    Examples:
        >>> import jexpfam as jef
        >>> jef.from_standard(jef.families.normal(), loc=1.0, scale=0.5).tolist()
        [4.0, -2.0]
    """
    require_family(family)
    params = {name: as_numbers(name, value) for name, value in params.items()}
    eta, valid = evaluate(_from_standard, family, params, like=params)
    if not is_concrete(valid) or not np.all(valid):
        for name, value in params.items():
            if is_concrete(value):
                require_unrounded(name, value, _range_of(family, name))
    if is_concrete(valid) and not np.all(valid):
        raise ValueError(
            f"No member of the {family.name} family has these values of {_quote(params)}: they "
            "are outside its domain, overflow this precision, or contradict each other."
        )
    return eta


def parameterizations(family: Family) -> tuple[Parameterization, ...]:
    """The family's alternative sets of standard parameters, of which there must be one."""
    if not family.standard:
        raise ValueError(
            f"The {family.name} family declares no standard parameters. "
            "Add `standard=jexpfam.Parameterization(to_standard, from_standard)`."
        )
    return standard_forms(family)


def _range_of(family: Family, name: str) -> Range:
    ranges = [form.ranges[name] for form in parameterizations(family) if name in form.ranges]
    return Range(*ranges[-1]) if ranges else NOT_NAN


def _quote(names: Any) -> str:
    return " and ".join(f"`{name}`" for name in names) or "nothing"


def _convert(family: Family, eta: Array, form: Parameterization) -> dict[str, Array]:
    return {name: cast(v, eta.dtype) for name, v in form.to_standard(eta, *family.args).items()}


def unbatched_standard(family: Family, eta: Array, everything: bool = False) -> dict[str, Array]:
    """`to_standard` for one example, in the declared order; with `everything`, `input_only` too."""
    forms = [form for form in parameterizations(family) if everything or not form.input_only]
    params = {name: v for form in forms for name, v in _convert(family, eta, form).items()}
    inside = unbatched.in_domain(family, eta)
    return {name: nan_unless(inside, value) for name, value in params.items()}


def _from_standard(family: Family, params: dict[str, Any]) -> tuple[Array, Array]:
    dtype = float_dtype(*params.values())
    family = cast_args(family, dtype)
    batch_ndim = len(family.batch_shape)
    example = jax.ShapeDtypeStruct(family.param_shape, dtype)
    forms = parameterizations(family)
    outputs = [jax.eval_shape(bind(_convert_batch, form=form), family, example) for form in forms]
    shapes = {name: v.shape[batch_ndim:] for output in outputs for name, v in output.items()}
    complete = [i for i, output in enumerate(outputs) if set(output) <= set(params)]
    if not complete or not set(params) <= set(shapes):
        raise TypeError(
            f"The {family.name} family takes {', or '.join(map(_quote, outputs))}, "
            f"but it was given {_quote(params)}."
        )
    form, needed = forms[complete[0]], set(outputs[complete[0]])

    def one_example(family: Family, *values: Array) -> tuple[Array, Array]:
        def convert(given: dict[str, Array]) -> Array:
            chosen = {name: given[name] for name in needed}
            return jnp.asarray(form.from_standard(*family.args, **chosen), dtype)

        given = dict(zip(params, values, strict=True))
        eta = convert(given)
        # It must still be a member once it is rounded.
        valid = unbatched.in_domain(family, to_single(eta) if FOR_SINGLE.value else eta)
        for name, value in given.items():
            valid &= jnp.all(_range_of(family, name).test(value))
        for name in set(given) - needed:
            implied = unbatched_standard(family, eta, everything=True)[name]
            valid &= jnp.allclose(implied, given[name], rtol=1e-4, atol=1e-6)
        if any(len(shapes[name]) > 1 for name in needed):
            return nan_unless(valid, eta), valid
        # Masking the inputs and converting again is cheap without matrices. It leaves the stacking
        # of η as the last step, which XLA cancels against the caller's slicing of it.
        return convert(nan_unless(valid, given)), valid

    operands = {name: (cast(value, dtype), shapes[name]) for name, value in params.items()}
    return broadcast_over(one_example, family, operands)


def _convert_batch(family: Family, eta: Array, form: Parameterization) -> dict[str, Array]:
    return broadcast_over(bind(_convert, form=form), family, {"eta": (eta, eta.shape)})
