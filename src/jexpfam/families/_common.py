"""Pieces that several declarations share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jexpfam.core._family import Family, made_by, standard_forms
from jexpfam.core._hooks import Bijection, ConjugatePair, Function, Parameterization, Traits
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._arguments import explain_arguments
from jexpfam.numerics._arrays import epsilon, nan_unless, result_type
from jexpfam.numerics._labels import keep_labels
from jexpfam.numerics.saving._format import builds
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import LOG_ROOT_TWO_PI, logit, sigmoid
from jexpfam.numerics.tracing._static import origin

STANDARD_NORMAL_ENTROPY = LOG_ROOT_TWO_PI + 0.5

_P = ParamSpec("_P")

LOGITS = Parameterization(lambda eta, *_: {"logits": eta}, lambda *_, logits: logits)
LOGITS_OR_PROBABILITY = (
    LOGITS,
    Parameterization(
        lambda eta, *_: {"probs": sigmoid(eta)},
        lambda *_, probs: logit(probs),
        {"probs": ranges.PROBABILITY},
    ),
)


def anywhere(*_: Any) -> bool:
    """The `domain` of a family whose `A` is finite only at a valid `η`."""
    return True


# The fields that go with the commonest domains.
ANY_ETA: dict[str, Any] = {
    "domain": anywhere,
    "interior_point": 0.0,
    "unconstrained": Bijection(lambda h, *_: h, lambda eta, *_: eta),
}
NEGATIVE_ETA: dict[str, Any] = {
    "domain": lambda eta, *_: eta < 0,
    "interior_point": -1.0,
    "unconstrained": Bijection(lambda h, *_: -positive(-h), lambda eta, *_: -from_positive(-eta)),
}
ABOVE_ZERO = Bijection(lambda h, *_: positive(h), lambda eta, *_: from_positive(eta))
# The shape at an unconstrained value of 0. At 2 or less, heavy-tailed families have no variance.
ORDINARY_SHAPE = 3.0


def factory(
    function: Callable[_P, Family], least_size: int = 1, single_precision: bool = True
) -> Callable[_P, Family]:
    """Mark a constructor of the catalogue. Its families get its name, and its `int` arguments.

    Those are sizes, and are checked here. Its formulas must be written for `single_precision`. A
    constructor that takes nothing else is cached, so that its families share their functions, and
    with them what JAX has traced.
    """
    name, signature = function.__name__, inspect.signature(function)
    parameters = signature.parameters
    sizes = [key for key, parameter in parameters.items() if parameter.annotation is int]
    make: Any = functools.cache(function) if len(sizes) == len(parameters) else function

    @explain_arguments(
        "A family takes only its fixed quantities. For the natural parameters of one member, call "
        "`jexpfam.from_standard(family, ...)` with its textbook parameters."
    )
    @functools.wraps(function)
    def construct(*args: _P.args, **kwargs: _P.kwargs) -> Family:
        given = signature.bind(*args, **kwargs).arguments
        static: dict[str, Any] = {n: ranges.require_size(n, given[n], least_size) for n in sizes}
        family = make(**(given | static))
        if any(family.arg_ndims):  # a matrix argument sets the shape of the observation
            static["event_shape"] = family.event_shape
        call = origin(f"families.{name}", **static)
        is_smooth = family._traits.smooth_draws is not False
        traits = dataclasses.replace(family._traits, smooth_draws=is_smooth)
        family = made_by(call, family, name=name, single_precision=single_precision, _traits=traits)
        return keep_labels(family, **given)

    # Loading a stored family calls this, and then puts the stored `args` in place of the stand-ins.
    @builds(f"families.{name}")
    def blank(event_shape: tuple[int, ...] = (), **static: int) -> Family:
        stand_in = np.eye(event_shape[0]) if event_shape else 1
        return construct(**(dict.fromkeys(parameters, stand_in) | static))  # type: ignore[call-arg, arg-type]

    return construct


def factory_from_dim_2(function: Callable[_P, Family]) -> Callable[_P, Family]:
    """`factory` for a family on the simplex or the sphere, which need at least two entries."""
    return factory(function, least_size=2)


def factory_in_double(function: Callable[_P, Family]) -> Callable[_P, Family]:
    """`factory` for a family whose `η·s(x)` and `A` are long sums, which cancel in float32."""
    return factory(function, single_precision=False)


def conjugate_to(family: Callable[[], Family], params: Function, to_natural: Function) -> Traits:
    """Declare that the conjugate prior of a textbook parameter `θ` lies in `family()`.

    `params(mean_params, count, *args)` gives its standard parameters, and `to_natural(θ)` is `η`.
    The prior is flat in `η` before its exponential tilt, so `params` carry the Jacobian from `η`
    to `θ`. That is the source of their added constants, as in `n + 1`.
    """

    def natural_params(*prior: Array) -> Array:
        return standard_forms(family())[0].from_standard(**params(*prior))

    return Traits(conjugate=ConjugatePair(family, natural_params, to_natural))


def pole_at_zero(x: Array, exponent: Array) -> Array:
    """What `exponent · log x` adds at `x = 0`, for a formula that took `log 0` as 0."""
    limit = jnp.where(exponent > 0, -jnp.inf, jnp.inf)
    return jnp.where((x == 0) & (exponent != 0), limit, jnp.zeros_like(x))


def ratio_or_inf(numerator: Array, denominator: Array) -> Array:
    """A moment that is infinite unless `denominator` is positive."""
    exists = denominator > 0
    return jnp.where(exists, numerator / jnp.where(exists, denominator, 1), jnp.inf)


def resolvable(spread: Array, size: Array) -> Array:
    """A variance that was found by subtracting from `size`; NaN if negative beyond rounding.

    A variance of zero becomes the least that rounding can tell from it, which keeps `η` finite.
    """
    rounding, given = epsilon(size) * size, result_type(size)
    least = jnp.maximum(rounding, float(given.tiny) ** 0.5)
    is_feasible = spread >= -8 * float(given.eps) * size
    return nan_unless(is_feasible, jnp.where(spread > rounding, spread, least))


def natural_decay(shape: Array | float, mu: Array) -> Array:
    """`−shape / μ`, which inverts the mean map of `A = −shape · log(−η)`.

    `A` is infinite at `η = −inf`, so a mean of zero gets a finite `η` whose variance underflows.
    """
    steepest = float(result_type(mu).tiny) ** -0.75
    return jnp.where(mu == 0, -steepest, -shape / jnp.where(mu == 0, 1, mu))


def invert(matrix: Array) -> Array:
    """The inverse of a positive definite matrix; NaN for any other."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = cho_solve((jnp.linalg.cholesky(matrix), True), identity)
    return (inverse + inverse.T) / 2


def log_det(matrix: Array) -> Array:
    """The log determinant of a positive definite matrix; NaN for any other."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))))
