"""The distribution of greatest entropy that has given moments."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jexpfam.core._estimate import Estimate
from jexpfam.core._estimation import fit_summary
from jexpfam.core._family import Family
from jexpfam.core._summary import Summary, with_fields
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.core.supports._entrywise import Support
from jexpfam.numerics._arrays import (
    Data,
    as_numbers,
    float_dtype,
    leading_shape,
)
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._status import Status, report
from jexpfam.numerics.tracing._double import estimated
from jexpfam.numerics.tracing._jax_version import is_concrete

_ADVICE = {
    Status.BOUNDARY: (
        "`target` lies on the edge of what distributions on the support can have, so the answer "
        "is a limit, with infinite or very large multipliers."
    ),
    Status.INFEASIBLE: (
        "No distribution on the support has these moments, so check that `target` is within reach. "
        "On an unbounded support it may also be that none has the greatest entropy, as for a "
        "kurtosis above 3 on the line; then bound the support."
    ),
    Status.INVALID_DATA: "`target` must be finite.",
    Status.MAX_STEPS: "There may be no maximiser. Otherwise, centre and scale the statistic.",
    Status.NON_FINITE: "The statistic has no finite mean at the starting point.",
}


def maximum_entropy(
    statistic: Callable[..., Any],
    target: Data,
    support: Support,
    log_base_measure: Callable[..., Any] | None = None,
    **fields: Any,
) -> Estimate:
    """The distribution of greatest entropy with `E[statistic(x)] = target`.

    It is `p(x) ∝ exp(η·statistic(x) + M(x))`, with `η` the Lagrange multipliers.

    Args:
        statistic: From one `x` to a scalar or a vector of length `K`.
        target: The moments, `batch + ()` or `batch + (K,)`.
        support: Any support that `Family.from_support` takes.
        log_base_measure: `M(x)`, relative to which entropy is measured. The default is 0.
        **fields: Other keywords of `Family`, such as `interior_point` or `event_shape`.

    Returns:
        An `Estimate`, whose `family` and `natural_params` go to `log_prob`, `sample` and the rest.
        Its `log_likelihood` is minus the entropy relative to `M`, and its `covariance` is `F⁻¹`,
        the derivative of `η` in `target`.

    Raises:
        ValueError: Outside `jit`, if the moments are impossible or have no maximiser. Inside, the
            status is `INFEASIBLE`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> die = jef.maximum_entropy(lambda x: x, 4.5, jef.supports.integers(1, 6))
        >>> probs = jnp.exp(jef.log_prob(die.family, die.natural_params, jnp.arange(1, 7)))
        >>> [round(float(p), 4) for p in probs]
        [0.0544, 0.0788, 0.1142, 0.1654, 0.2398, 0.3475]
    """
    family = Family.from_support(
        statistic, log_base_measure, support, **{"name": "maximum_entropy", **fields}
    )
    numbers = as_numbers("target", target)
    leading_shape("target", numbers, family.param_shape)
    estimate = estimated(_fit_target, family, numbers, like=numbers)
    if is_concrete(estimate.status) and np.any(estimate.status == Status.NON_FINITE.value):
        _require_normalizable(family)
    report(estimate.status, "maximum_entropy", _ADVICE)
    return with_fields(estimate, family=family)


def _fit_target(family: Family, target: Data) -> Estimate:
    xp = backend_of(target).xp
    mu = xp.asarray(target, float_dtype(target))
    finite = xp.all(xp.isfinite(mu), axis=tuple(range(-len(family.param_shape), 0)))
    one = xp.ones(finite.shape, mu.dtype)
    summary = Summary(family, one, mu, xp.where(finite, 0 * one, np.nan))
    return fit_summary(family, summary, allow_edge=False)


def _require_normalizable(family: Family) -> None:
    try:
        require_interior_point(family)
    except ValueError:
        raise ValueError(
            "No multipliers were found for which exp(η·statistic(x) + M(x)) has a finite integral, "
            "so the entropy may be unbounded, as it is for a mean alone on the line. Add a moment, "
            "bound the support, or pass a valid η as `interior_point`."
        ) from None
