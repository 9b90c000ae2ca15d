"""The way from a family's support to the expectations that its log partition does not give."""

from jax import Array

from jexpfam.core._family import Family
from jexpfam.core._unbatched import saturate, support_of
from jexpfam.core.supports._integration import Enumerated, Integrated, UnnormalizedDensity, lay_out
from jexpfam.numerics._sizes import MAX_ENUMERATED


def is_integrable(family: Family) -> bool:
    """Whether the family, for one example, names a support that can be summed or integrated."""
    return lay_out(support_of(family), family.event_shape) is not None


def density_of(family: Family, eta: Array, need: str, field: str) -> Enumerated | Integrated:
    """The member `eta` laid out on its support, or an error that gives the `need` and the cure.

    `field` is the part of the declaration that would meet the need without a support.
    """
    if family.support is None:
        raise ValueError(
            f"{need}, which does not follow from the log partition. Add a support to the "
            f"{family.name} family, such as `support=jexpfam.supports.positive()`, or give {field}."
        )
    if not is_integrable(family):
        raise ValueError(
            f"{need}, and the support of the {family.name} family cannot be summed or integrated: "
            "that takes a scalar on an interval or the integers, a finite set, or a grid of at "
            f"most {MAX_ENUMERATED} integer vectors. Give {field}."
        )
    functions = family.sufficient_statistic, family.log_base_measure
    density = UnnormalizedDensity(*functions, family.support, family.event_shape)
    return density.member(saturate(family, eta), family.args)
