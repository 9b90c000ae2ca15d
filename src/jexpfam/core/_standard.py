"""Between natural parameters and the textbook ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._arguments import explain_arguments
from jexpfam.core._batching import broadcast_over, cast_args, map_examples
from jexpfam.core._family import Family, Parameterization, require_family, standard_forms
from jexpfam.core._ranges import NOT_NAN, Range, require
from jexpfam.numerics._arrays import Data, as_numbers, cast, float_dtype, nan_unless
from jexpfam.numerics._static import bind
from jexpfam.numerics._status import is_concrete


def to_standard(family: Family, eta: Data) -> dict[str, Array]:
    """The textbook parameters of `eta`, each with the batch axes in front.

    A family with alternatives, such as `logits` or `probs`, gives them all.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.to_standard(jef.families.exponential(), -2.0)["rate"])
        2.0
    """
    return map_examples(_to_standard, family, {"eta": eta})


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
    # Shapes are checked first, because the test of a range may rely on them.
    _from_standard.eval_shape(family, params)
    ranges = {name: r for form in parameterizations(family) for name, r in form.ranges.items()}
    checked = {
        name: require(name, value, Range(*ranges.get(name, NOT_NAN)))
        for name, value in params.items()
    }
    eta, valid = _from_standard(family, checked)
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


def _quote(names: Any) -> str:
    return " and ".join(f"`{name}`" for name in names) or "nothing"


def _convert(family: Family, eta: Array, form: Parameterization) -> dict[str, Array]:
    return {name: cast(v, eta.dtype) for name, v in form.to_standard(eta, *family.args).items()}


def _to_standard(family: Family, eta: Array) -> dict[str, Array]:
    forms = [_convert(family, eta, form) for form in parameterizations(family)]
    params = {name: value for form in forms for name, value in form.items()}
    return nan_unless(_single.in_domain(family, eta), params)


@jax.jit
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
        given = dict(zip(params, values, strict=True))
        eta = form.from_standard(*family.args, **{name: given[name] for name in needed})
        eta = jnp.asarray(eta, dtype)
        valid = _single.in_domain(family, eta)
        for name in set(given) - needed:
            implied = _to_standard(family, eta)[name]
            valid &= jnp.allclose(implied, given[name], rtol=1e-4, atol=1e-6)
        return nan_unless(valid, eta), valid

    operands = {name: (cast(value, dtype), shapes[name]) for name, value in params.items()}
    return broadcast_over(one_example, family, operands)


def _convert_batch(family: Family, eta: Array, form: Parameterization) -> dict[str, Array]:
    return broadcast_over(bind(_convert, form=form), family, {"eta": (eta, eta.shape)})
