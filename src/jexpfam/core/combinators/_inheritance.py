"""Making a family from another, and what it keeps if it shares `η` and extends `args`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jexpfam.core._family import Family, layout_of, made_by, origin_of, standard_forms, with_args
from jexpfam.core._hooks import Bijection, Function
from jexpfam.core.inputs._batching import broadcast_over
from jexpfam.numerics.tracing._static import origin


def blank_family(structure: Any) -> Family:
    """A family of that tree structure whose `args` are stand-ins with the right number of axes."""
    family = structure.unflatten([0.0] * structure.num_leaves)
    return with_args(family, [np.zeros((1,) * ndim) for ndim in family.arg_ndims])


def recorded_as(name: str) -> Callable[[Function], Function]:
    """Mark a function from a blank family to another, whose origin is then `name` and the keywords.

    It is called with a tree structure in place of the family. Equal inputs give the same functions,
    so that their summaries can be added.
    """

    def decorate(make: Function) -> Function:
        @functools.lru_cache(maxsize=1024)
        def cached(structure: Any, *facts: Any, **keywords: Any) -> Family:
            blank = blank_family(structure)
            call = origin(name, family=origin_of(blank), **keywords)
            return made_by(call, make(blank, *facts, **keywords))

        return cached

    return decorate


def for_any_args(look: Function, family: Family) -> Any:
    """What `look(family)` can tell of one example with no values for its `args`."""
    found = []
    jax.eval_shape(
        lambda family: broadcast_over(lambda one: found.append(look(one)), family, {}), family
    )
    return found[0]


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
