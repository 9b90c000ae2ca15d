"""The check of a declaration, and its report."""

import dataclasses

import jax
import numpy as np

from jexpfam.core._family import Family, require_family
from jexpfam.numerics._arrays import Data, as_numbers, cast, float_dtype, leading_shape
from jexpfam.numerics.saving._format import saved
from jexpfam.testing._facts import blame, gather_facts
from jexpfam.testing._judge import Judge


@saved("testing.CheckReport")
@dataclasses.dataclass(frozen=True)
class CheckReport:
    """What `check_family` confirmed, and what it could not check and why."""

    passed: tuple[str, ...]
    skipped: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"Passed: {', '.join(self.passed)}."]
        return "\n".join(lines + [f"Not checked: {reason}." for reason in self.skipped])


def check_family(family: Family, eta: Data) -> CheckReport:
    """Check a declaration at some natural parameters, and say what is wrong with it.

    The functions must be traceable and give the right shapes, and `A` must be finite and convex.
    Where the support can be summed or integrated, `A` and two of its derivatives must match that
    integral. Seeded draws of the sampler must have the moments that `A` gives. Closed forms must
    agree with all of these, a frame must move the member and its statistic alike, and standard
    and unconstrained parameters must lead back to the same distribution.

    Args:
        family: The family.
        eta: Finite natural parameters of typical members, `batch + param_shape`. In float64 the
            tolerance is about 1e-6, and in float32 about 1e-2.

    Returns:
        The checks that passed, and those that the declaration does not allow.

    Raises:
        AssertionError: For the first fault found, with the likely cause.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> family = jef.Family(lambda x: x, lambda x: 0.0, lambda eta: jnp.log(-eta))
        >>> jef.testing.check_family(family, -2.0)
        Traceback (most recent call last):
        AssertionError: ... `log_partition` is not convex: ...
    """
    require_family(family)
    eta = as_numbers("eta", eta)
    with blame("The three functions are not traceable, or give a wrong shape"):
        shape = family.param_shape
    with blame("`eta` does not have the shape of the sufficient statistic"):
        leading_shape("eta", eta, shape)
    eta = cast(eta, float_dtype(eta))
    if not eta.size or not np.isfinite(eta).all():
        raise ValueError(f"`eta` must hold finite parameters to check at, but it is {eta}.")
    facts = jax.tree.map(np.asarray, gather_facts(family, eta))
    passed: list[str] = []
    skipped: list[str] = []
    for index in np.ndindex(facts["inside"].shape):
        member = jax.tree.map(lambda value, index=index: value[index], facts)
        with np.errstate(all="ignore"):
            Judge(family, member, passed, skipped).run()
    return CheckReport(tuple(dict.fromkeys(passed)), tuple(dict.fromkeys(skipped)))
