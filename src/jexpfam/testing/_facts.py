"""Everything that `check_family` compares, computed in one compiled call."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import is_integrable, laid_out
from jexpfam.core._family import Family, revised, standard_forms
from jexpfam.core._hooks import Bijection
from jexpfam.core._sampling import as_key, draw
from jexpfam.core.inputs._batching import broadcast_over, cast_args
from jexpfam.core.solvers._domain import interior_point
from jexpfam.core.supports._constrained import Circle
from jexpfam.core.supports._integration import Enumerated, Integrated
from jexpfam.numerics._arrays import Shape, cast, float_dtype, nan_unless
from jexpfam.numerics._linalg import matmul, two_derivatives, whiten
from jexpfam.numerics.quadrature._rule import Rule, WeightedPoints

NUM_DRAWS = 4000
# A tail counts as heavy if nodes of a mass under `_FAR_MASS` hold `_FAR_SHARE` of the variance.
_FAR_MASS, _FAR_SHARE = 1e-9, 1e-4

Facts = dict[str, Any]


@contextlib.contextmanager
def blame(fault: str) -> Iterator[None]:
    """Turn any failure of the user's code into an `AssertionError` that names the part."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{fault}: {error}") from error


@jax.jit
def gather_facts(family: Family, eta: Array) -> Facts:
    """The facts about each member of a batch."""
    eta = cast(eta, float_dtype(eta))
    operands = {"eta": (eta, family.param_shape)}
    return broadcast_over(_facts, cast_args(family, eta.dtype), operands)


def _facts(family: Family, eta: Array) -> Facts:
    facts: Facts = {"eta": eta}
    with blame("`log_partition` cannot be differentiated twice"):
        value, mu, fisher = two_derivatives(lambda eta: unbatched.partition(family, eta), eta)
    facts["declared"] = value, mu.reshape(-1), fisher.reshape(eta.size, eta.size)
    with blame("`domain` is not traceable"):
        facts["inside"] = jnp.asarray(unbatched.domain_holds(family, eta))
    if family.interior_point is not None:
        with blame("`interior_point` is not usable"):
            facts["hint_inside"] = unbatched.in_domain(family, interior_point(family, eta.dtype))
    with blame("`support` is not usable"):
        support, integrable = unbatched.support_of(family), is_integrable(family)
    event = family.event_shape
    shapes = {"from_mean": eta.shape, "entropy": (), "mean": event, "variance": event}
    facts["closed"] = {
        name: _closed_form(family, name, shape, mu if name == "from_mean" else eta)
        for name, shape in shapes.items()
        if getattr(family.closed_forms, name) is not None
    }
    facts["standard"] = [_round_trip(family, eta, form) for form in standard_forms(family)]
    if (free := family.unconstrained) is not None:
        with blame("`unconstrained` is not traceable, or gives a wrong shape"):
            facts["unconstrained"] = _unconstrained(family, eta, free)

    facts["formulas"] = _formulas_of_partition(family, eta)
    if family.frame is not None:
        with blame("`frame` is not traceable, or gives a wrong shape"):
            facts["frame"] = _frame(family, eta)

    facts["is_angle"] = jnp.asarray(isinstance(support, Circle))
    if integrable:
        density = laid_out(family, eta)
        facts["integrated"] = (
            _integrals(density.rule) if isinstance(density, Integrated) else _sums(family, density)
        )
    points = None
    if family.sampler is not None:
        with blame("`sampler` is not traceable, or gives a wrong shape"):
            # A rejection sampler may never stop outside the domain.
            valid = facts["inside"] & jnp.isfinite(value)
            safe = jnp.where(valid, eta, interior_point(family, eta.dtype))
            keys = jax.random.split(as_key(jax.random.key(0)), NUM_DRAWS)
            points = jax.vmap(lambda key: draw(key, family, safe))(keys)
    elif support is not None:
        points = support.member(jnp.zeros(family.event_shape, eta.dtype))[None]
    if points is not None:
        facts["points"] = jax.vmap(lambda x: _at_point(family, eta, x, facts.get("frame")))(points)
    return facts


def _closed_form(family: Family, name: str, shape: Shape, *values: Array) -> Array:
    with blame(f"`closed_forms.{name}` is not traceable, or gives a wrong shape"):
        return _shaped(getattr(family.closed_forms, name)(*values, *family.args), shape, values[0])


def _formulas_of_partition(family: Family, eta: Array) -> Facts:
    """What the formulas for the domain, KL and the Fisher solve give, beside what `A` does."""
    forms, facts = family.closed_forms, {}
    if forms.in_domain is not None:
        bare = revised(family, in_domain=None)
        points = jnp.stack([eta, -eta, jnp.zeros_like(eta), jnp.full_like(eta, jnp.nan)])
        with blame("`closed_forms.in_domain` is not traceable, or gives a wrong shape"):
            found = jax.vmap(lambda eta: unbatched.in_domain(family, eta).reshape(()))(points)
        expected = jax.vmap(lambda eta: unbatched.in_domain(bare, eta))(points)
        facts["in_domain"] = points, found, expected
    if forms.kl_divergence is not None:
        other = _another_member(family, eta)
        found = _closed_form(family, "kl_divergence", (), eta, other)
        facts["kl_divergence"] = found, other, unbatched.partition(family, other)
    if forms.solve_fisher is not None:
        image = unbatched.fisher_product(family, eta, _another_member(family, eta) - eta)
        dampings = jnp.array([0, 0.5], eta.dtype)
        solve = functools.partial(_closed_form, family, "solve_fisher", eta.shape, eta, image)
        found = jax.vmap(solve)(dampings)
        facts["solve_fisher"] = found.reshape(2, -1), dampings, image.reshape(-1)
    return facts


def _another_member(family: Family, eta: Array) -> Array:
    """A member that differs from `η` in every entry, and is about half a deviation away."""
    fisher = unbatched.fisher(family, eta)
    step = matmul(
        whiten(fisher).basis, jnp.linspace(1, 2, eta.size, dtype=eta.dtype) / eta.size**0.5
    )
    sizes = 0.25 ** jnp.arange(1, 9, dtype=eta.dtype)
    others = jax.vmap(lambda size: eta + size * step.reshape(eta.shape))(sizes)
    return others[jnp.argmax(jax.vmap(lambda other: unbatched.in_domain(family, other))(others))]


def _frame(family: Family, eta: Array) -> Facts:
    """The member after a shift to near its centre. The centre itself may be 0, and test nothing."""
    own: Any = unbatched.member_centre(family, eta)
    if family.frame and family.frame.statistic is None:
        chex.assert_shape(own, family.event_shape)
    wider = unbatched.member_centre(family, _another_member(family, eta))
    centre = 2 * own - wider

    def moved(eta: Array) -> Array:
        return _shaped(unbatched.shift(family, eta, centre), eta.shape, eta)

    return {
        "centre": centre,
        "jacobian": jax.jacfwd(moved)(eta).reshape(eta.size, eta.size),
        "mean": unbatched.mean_map(family, moved(eta)).reshape(-1),
        "fisher": jax.hessian(lambda eta: unbatched.partition(family, moved(eta)))(eta),
        "back": unbatched.unshift(family, moved(eta), centre),
        "left": unbatched.member_centre(family, unbatched.shift(family, eta, own)),
        "size": jnp.abs(own) + jnp.abs(own - wider),
    }


def _round_trip(family: Family, eta: Array, form: Any) -> Facts:
    with blame("`standard` is not traceable, or gives a wrong shape"):
        params = form.to_standard(eta, *family.args)
        tests = {name: test for name, (_, test) in form.ranges.items()}
        return {
            "eta": _shaped(form.from_standard(*family.args, **params), eta.shape, eta),
            "in_range": {name: jnp.all(test(params[name])) for name, test in tests.items()},
        }


def _unconstrained(family: Family, eta: Array, free: Bijection) -> Facts:
    def forward(h: Array) -> Array:
        return _shaped(free.forward(h, *family.args), eta.shape, eta)

    probes = jnp.outer(jnp.array([0, 2, -2], eta.dtype), jnp.ones(eta.size, eta.dtype))
    probes = probes.reshape(-1, *eta.shape)
    return {
        "eta": forward(_shaped(free.inverse(eta, *family.args), eta.shape, eta)),
        "probes": probes,
        "inside": jax.vmap(lambda h: unbatched.in_domain(family, forward(h)))(probes),
    }


def _shaped(value: Any, shape: tuple[int, ...], like: Array) -> Array:
    value = cast(value, like.dtype)
    chex.assert_shape(value, shape)
    return value


def _sums(family: Family, density: Enumerated) -> Facts:
    """What the sum over a finite support says."""
    probs = density.probs
    s = jax.vmap(lambda x: unbatched.statistic(family, x).reshape(-1))(density.points)
    s = jnp.where(probs[:, None] > 0, s, 0)
    mu = probs @ s
    return {
        "decays": True,
        "partition": (density.log_partition(), mu, (probs * (s - mu).T) @ (s - mu)),
        "entropy": density.entropy(),
        "mean": density.moment(1),
        "variance": density.moment(2),
    }


def _integrals(rule: Rule) -> Facts:
    """What the integral says, from one pass over its panels, since each pass must be compiled."""

    def products(points: WeightedPoints) -> Array:
        gap = points.x - rule.mode
        is_far = points.mass < _FAR_MASS
        extras = [jnp.ones_like(gap), points.log_density, gap, jnp.where(is_far, gap, 0)]
        rows = jnp.where(points.mass > 0, jnp.vstack([*extras, points.terms[:-1]]), 0)
        return (rows * points.mass) @ rows.T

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


def _at_point(family: Family, eta: Array, x: Array, frame: Facts | None) -> Facts:
    with blame("`support` does not fit the observations"):
        facts = {"x": x, "on_support": unbatched.on_support(family, x)}
    facts["s"] = unbatched.statistic(family, x).reshape(-1)
    facts["M"] = unbatched.base_measure(family, x)
    if frame is not None:
        with blame("`frame.statistic` is not traceable, or gives a wrong shape"):
            moved = unbatched.statistic_around(family, x, frame["centre"])
            facts["moved"] = _shaped(moved, eta.shape, eta).reshape(-1)
    if family.closed_forms.inner_product is not None:
        with blame("`closed_forms.inner_product` is not traceable, or gives a wrong shape"):
            facts["implied"] = jax.grad(unbatched.inner_product, 1)(family, eta, x).reshape(-1)
    if family.closed_forms.log_prob is not None:
        facts["log_prob"] = _closed_form(family, "log_prob", (), eta, x)
    return facts
