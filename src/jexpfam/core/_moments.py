"""The mean and variance of the observation itself."""

from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import density_of
from jexpfam.core._family import Family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.numerics._arrays import Data, cast, nan_unless
from jexpfam.numerics.tracing._static import bind


def mean(family: Family, eta: Data) -> Array:
    """`E[x]`, from shape `batch + param_shape` to `batch + event_shape`.

    For the mean of the statistic, `E[s(x)]`, see `to_mean`. A family without a closed form must
    name its support; the result is then NaN if the integral diverges.
    """
    return map_examples(bind(_moment, name="mean"), family, {"eta": eta})


def variance(family: Family, eta: Data) -> Array:
    """`E[|x − E[x]|²]` of each entry, from shape `batch + param_shape` to `batch + event_shape`.

    For the covariance of the statistic, see `fisher_information`. A family without a closed form
    must name its support; the result is then NaN if the integral diverges.
    """
    return map_examples(bind(_moment, name="variance"), family, {"eta": eta})


def _moment(family: Family, eta: Array, name: str) -> Array:
    formula = getattr(family.closed_forms, name)
    if formula is None:
        field = f"`closed_forms=jexpfam.ClosedForms({name}=...)`"
        density = density_of(family, eta, f"The {name} of x needs a sum or an integral", field)
        value = density.moments(1)[0] if name == "mean" else density.moments(2)[1]
    else:
        value = cast(formula(eta, *family.args), eta.dtype)
    return nan_unless(unbatched.in_domain(family, eta), value)
