"""What a family keeps of another whose `η` it shares, and whose `args` it extends."""

import dataclasses
from typing import Any

from jexpfam.core._family import Family, layout_of, standard_forms, with_args
from jexpfam.core._hooks import Bijection, Function


def inherited(function: Any, num_added: int) -> Any:
    """A function of the base family, which is not shown the `args` that were added to it."""
    if not callable(function):
        return function
    return lambda *values, **params: function(*values[: len(values) - num_added], **params)


def inherited_layout(base: Family) -> Function:
    """`Traits.layout` for a family with the parameters of `base`."""
    return lambda *args: layout_of(with_args(base, args[: len(base.args)]))


def inherited_parameters(base: Family, num_added: int) -> dict[str, Any]:
    """The fields that name a member, for a family with that many more scalar `args`."""
    free = base.unconstrained
    return {
        "args": (*base.args, *[1.0] * num_added),
        "arg_ndims": (*base.arg_ndims, *[0] * num_added),
        "interior_point": inherited(base.interior_point, num_added),
        "standard": [
            dataclasses.replace(
                form,
                to_standard=inherited(form.to_standard, num_added),
                from_standard=inherited(form.from_standard, num_added),
            )
            for form in standard_forms(base)
        ],
        "unconstrained": free
        and Bijection(inherited(free.forward, num_added), inherited(free.inverse, num_added)),
    }
