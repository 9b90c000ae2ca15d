"""Everything that `check_family` compares, computed in one compiled call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import broadcast_over, cast_args
from jexpfam.core._domain import interior_point
from jexpfam.core._family import Family, standard_forms
from jexpfam.core._integration import Enumerated, Integrated
from jexpfam.core._numerical import density_of, is_integrable
from jexpfam.core._sampling import draw
from jexpfam.core._shaped_supports import Circle
from jexpfam.numerics._arrays import cast, nan_unless
from jexpfam.numerics._quadrature import Block, Rule

NUM_DRAWS = 4000
# A tail is heavy if nodes with under this mass hold over this share of the variance.
_FAR_MASS, _FAR_SHARE = 1e-9, 1e-4

Facts = dict[str, Any]


@contextlib.contextmanager
def blame(fault: str) -> Iterator[None]:
    """Turn any failure of the user's code into an `AssertionError` that names the part."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{fault}: {error}") from error


# The program runs once, so time spent on optimising it would not be repaid.
@jax.jit(compiler_options={"xla_backend_optimization_level": 0})
def gather_facts(family: Family, eta: Array) -> Facts:
    """The facts about each member of a batch."""
    operands = {"eta": (eta, family.param_shape)}
    return broadcast_over(_facts, cast_args(family, eta.dtype), operands)


def _facts(family: Family, eta: Array) -> Facts:
    facts: Facts = {"eta": eta}
    with blame("`log_partition` cannot be differentiated twice"):
        facts["declared"] = _derivatives(lambda eta: _single.partition(family, eta), eta)
    with blame("`domain` is not traceable"):
        inside = True if family.domain is None else jnp.all(family.domain(eta, *family.args))
        facts["inside"] = jnp.asarray(inside)
    if family.interior_point is not None:
        with blame("`interior_point` is not usable"):
            facts["hint_inside"] = _single.in_domain(family, interior_point(family, eta.dtype))
    with blame("`support` is not usable"):
        support, integrable = _single.support_of(family), is_integrable(family)
    facts["closed"] = _closed_forms(family, eta, facts["declared"][1])
    facts["standard"] = [_round_trip(family, eta, form) for form in standard_forms(family)]

    facts["is_angle"] = jnp.asarray(isinstance(support, Circle))
    if integrable:
        density = density_of(family, eta, "", "")
        facts["integrated"] = (
            _integrals(density.rule) if isinstance(density, Integrated) else _sums(family, density)
        )
    points = None
    if family.sampler is not None:
        with blame("`sampler` is not traceable, or gives a wrong shape"):
            # A rejection sampler may never stop outside the domain.
            valid = facts["inside"] & jnp.isfinite(facts["declared"][0])
            safe = jnp.where(valid, eta, interior_point(family, eta.dtype))
            keys = jax.random.split(jax.random.key(0), NUM_DRAWS)
            points = jax.vmap(lambda key: draw(key, family, safe))(keys)
    elif support is not None:
        points = support.member(jnp.zeros(family.event_shape, eta.dtype))[None]
    if points is not None:
        facts["points"] = jax.vmap(lambda x: _at_point(family, eta, x))(points)
    return facts


def _derivatives(function: Any, eta: Array) -> tuple[Array, Array, Array]:
    """The value, the gradient as a vector and the Hessian as a matrix."""

    def gradient(eta: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(function)(eta)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(eta)
    return value, slope.reshape(-1), hessian.reshape(eta.size, eta.size)


def _closed_forms(family: Family, eta: Array, mu: Array) -> Facts:
    event = family.event_shape
    shapes = {"from_mean": eta.shape, "entropy": (), "mean": event, "variance": event}
    values = {}
    for name, shape in shapes.items():
        if (formula := getattr(family.closed_forms, name)) is not None:
            with blame(f"`closed_forms.{name}` is not traceable, or gives a wrong shape"):
                argument = mu.reshape(eta.shape) if name == "from_mean" else eta
                values[name] = _shaped(formula(argument, *family.args), shape, eta)
    return values


def _round_trip(family: Family, eta: Array, form: Any) -> Facts:
    with blame("`standard` is not traceable, or gives a wrong shape"):
        params = form.to_standard(eta, *family.args)
        tests = {name: test for name, (_, test) in form.ranges.items()}
        return {
            "eta": _shaped(form.from_standard(*family.args, **params), eta.shape, eta),
            "in_range": {name: jnp.all(test(params[name])) for name, test in tests.items()},
        }


def _shaped(value: Any, shape: tuple[int, ...], like: Array) -> Array:
    value = cast(value, like.dtype)
    if value.shape != shape:
        raise ValueError(f"it gives shape {value.shape} in place of {shape}.")
    return value


def _sums(family: Family, density: Enumerated) -> Facts:
    """What the sum over a finite support says."""
    probs = jnp.exp(density.log_probs())
    s = jax.vmap(lambda x: _single.statistic(family, x).reshape(-1))(density.points)
    s = jnp.where(probs[:, None] > 0, s, 0)
    mu = probs @ s
    mean, variance = density.moments(2)
    return {
        "decays": True,
        "partition": (density.log_partition(), mu, (probs * (s - mu).T) @ (s - mu)),
        "entropy": density.entropy(),
        "mean": mean,
        "variance": variance,
    }


def _integrals(rule: Rule) -> Facts:
    """What the integral says, from one pass over its panels, since each pass must be compiled."""

    def products(block: Block) -> Array:
        gap = block.x - rule.mode
        is_far = block.mass < _FAR_MASS
        extras = [jnp.ones_like(gap), block.log_density, gap, jnp.where(is_far, gap, 0)]
        rows = jnp.where(block.mass > 0, jnp.vstack([*extras, block.terms[:-1]]), 0)
        return (rows * block.mass) @ rows.T

    sums = nan_unless(rule.resolved, rule.total(products))
    means = sums[0] / sums[0, 0]
    covariance = sums / sums[0, 0] - jnp.outer(means, means)
    # The panels were fitted to the density, so they may stop short of a heavy tail's moments.
    is_light = covariance[3, 3] < _FAR_SHARE * covariance[2, 2]
    log_mass = jnp.log(sums[0, 0])
    return {
        "decays": rule.decays,
        "partition": (rule.log_scale + log_mass, rule.centre[:-1] + means[4:], covariance[4:, 4:]),
        "entropy": log_mass - means[1],
        "mean": nan_unless(is_light, rule.mode + means[2]),
        "variance": nan_unless(is_light, covariance[2, 2]),
    }


def _at_point(family: Family, eta: Array, x: Array) -> Facts:
    with blame("`support` does not fit the observations"):
        facts = {"x": x, "on_support": _single.on_support(family, x)}
    facts["s"] = _single.statistic(family, x).reshape(-1)
    facts["M"] = _single.base_measure(family, x)
    if family.closed_forms.log_prob is not None:
        with blame("`closed_forms.log_prob` is not traceable, or gives a wrong shape"):
            facts["log_prob"] = _shaped(_single.unchecked_log_prob(family, eta, x), (), eta)
    return facts
