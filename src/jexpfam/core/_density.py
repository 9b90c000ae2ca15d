"""The three declared functions in batched form, and the density that they define."""

from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.numerics._arrays import Data, nan_unless


def sufficient_statistic(family: Family, x: Data) -> Array:
    """`s(x)`, from shape `batch + event_shape` to `batch + param_shape`."""
    return map_examples(unbatched.statistic, family, {}, {"x": x})


def log_partition(family: Family, eta: Data) -> Array:
    """`A(η)`, from shape `batch + param_shape` to `batch`. It is NaN outside the domain."""
    return map_examples(_log_partition, family, {"eta": eta})


def in_domain(family: Family, eta: Data) -> Array:
    """Whether `A(η)` is finite and the family's `domain` holds, with shape `batch`."""
    return map_examples(unbatched.in_domain, family, {"eta": eta})


def log_prob(family: Family, eta: Data, x: Data) -> Array:
    """`log p(x | η) = η·s(x) + M(x) − A(η)`.

    Args:
        family: The family.
        eta: Natural parameters, `batch + param_shape`.
        x: Observations, `batch + event_shape`. The batch axes broadcast.

    Returns:
        Shape `batch`. It is `−inf` off a known support, and NaN outside the domain.

    Examples:
        >>> import jexpfam as jef
        >>> jef.log_prob(jef.families.exponential(), -1.0, [2.0, -3.0]).tolist()
        [-2.0, -inf]
    """
    return map_examples(unbatched.log_prob, family, {"eta": eta}, {"x": x})


def score(family: Family, eta: Data, x: Data) -> Array:
    """`∇η log p(x | η) = s(x) − ∇A(η)`, of shape `batch + param_shape`; NaN off the support."""
    return map_examples(_score, family, {"eta": eta}, {"x": x})


def _log_partition(family: Family, eta: Array) -> Array:
    return nan_unless(unbatched.in_domain(family, eta), unbatched.partition(family, eta))


def _score(family: Family, eta: Array, x: Array) -> Array:
    defined = unbatched.in_domain(family, eta) & unbatched.on_support(family, x)
    return nan_unless(defined, unbatched.statistic(family, x) - unbatched.mean_map(family, eta))
