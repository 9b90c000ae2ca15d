"""Means over draws, with unbiased derivatives: through the draws, or else by the score."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._density import log_prob
from jexpfam.core._family import Family, first_member, with_args
from jexpfam.core._hooks import Function
from jexpfam.core._sampling import draw, sample
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import float_dtype
from jexpfam.numerics._sizes import SAMPLER_TRIAL_DRAWS
from jexpfam.numerics.solvers._implicit import only_derivative
from jexpfam.numerics.tracing._jax_version import eagerly, is_concrete


class Scored(NamedTuple):
    """For each entry of `η` and each of `args`, whether its derivative must come from the score."""

    eta: tuple[bool, ...]
    args: tuple[bool, ...]


class Draws(NamedTuple):
    """Observations along a first axis, as floats.

    Attributes:
        ratios: Ones, with the derivatives of each draw's density over that density.
        weights: Importance weights, if the draws are not those of the member itself.
    """

    x: Array
    ratios: Array | None
    weights: Array | None = None

    def mean(self, values: Array) -> Array:
        """The mean of a value for each draw. The mean of the others is each draw's baseline."""
        if self.ratios is None:
            return jnp.mean(values, axis=0)
        weights = jnp.ones_like(self.ratios) if self.weights is None else self.weights
        ratios, weights = (
            jnp.expand_dims(v, range(v.ndim, values.ndim)) for v in (self.ratios, weights)
        )
        sums, counts = (v.sum(axis=0)[None] - v for v in (weights * values, weights))
        baseline = jnp.nan_to_num(jax.lax.stop_gradient(sums / counts), posinf=0, neginf=0)
        return jnp.mean(ratios * weights * (values - baseline) + baseline, axis=0)


def take_draws(
    key: Array,
    family: Family,
    eta: Any,
    count: int,
    scored: Scored,
    proposals: Function | None = None,
) -> Draws:
    """`count` draws of each member, or for one member, of each of `proposals(eta)`."""
    moving, members = _stopped(family, eta, scored)
    if proposals is None:
        x = sample(key, moving, members, count)
    else:
        x = jax.lax.collapse(sample(key, moving, proposals(members), count), 0, 2)
    ratios = None
    if any(scored.eta) and not is_concrete(family, eta):
        others = Scored(*(tuple(not flag for flag in flags) for flags in scored))
        density = log_prob(*_stopped(family, eta, others), jax.lax.stop_gradient(x))
        ratios = jnp.exp(only_derivative(density))
    if jnp.issubdtype(x.dtype, jnp.integer):
        x = jnp.where(x == jnp.iinfo(x.dtype).min, jnp.nan, x.astype(float_dtype(eta)))
    return Draws(x, ratios)


def _stopped(family: Family, eta: Any, which: Scored) -> tuple[Family, Any]:
    def stop(value: Any, flag: bool) -> Any:
        return jax.lax.stop_gradient(value) if flag and not is_concrete(value) else value

    if len(set(which.eta)) > 1 and not is_concrete(eta):
        eta = jnp.where(np.broadcast_to(which.eta, eta.shape), jax.lax.stop_gradient(eta), eta)
    return with_args(family, list(map(stop, family.args, which.args))), stop(eta, all(which.eta))


def scored_parts(family: Family) -> Scored:
    """Decide factor by factor. An argument that `A` does not read only moves the draws."""
    factors, num_read = family._traits.factors, family._traits.num_args
    if factors is None:
        is_scored = not _has_smooth_draws(first_member(family))
        eta = (is_scored,) * math.prod(family.param_shape)
        args = (is_scored,) * len(family.args[:num_read])
    else:
        parts = [scored_parts(factor) for factor in factors.families(family.args)]
        eta = sum(
            (part.eta * run.repeats for part, run in zip(parts, factors.runs, strict=True)), ()
        )
        args = sum((part.args for part in parts), ())
    return Scored(eta, args + (False,) * (len(family.args) - len(args)))


def _has_smooth_draws(family: Family) -> bool:
    if unbatched.is_discrete(family):
        return False
    if family.sampler is None:
        return True
    if family._traits.smooth_draws is not None:
        return family._traits.smooth_draws
    # Whether draws jump seldom depends on `args`, so any numbers may stand in for traced ones.
    args = [
        arg if is_concrete(arg) else np.full(arg.shape, i + 1.0)
        for i, arg in enumerate(family.args)
    ]
    return _passes_trial(with_args(family, args))


@functools.lru_cache(maxsize=256)
def _passes_trial(family: Family) -> bool:
    """A user's sampler may round, branch or reject, and its derivative then misses the jumps."""
    with eagerly():
        try:
            return bool(map_examples(_reproduces_fisher, family, always_double=True))
        except (ValueError, NotImplementedError):  # it has no derivative in reverse mode
            return False


def _reproduces_fisher(family: Family) -> Array:
    """Whether `E[∂s(x)/∂η] = F` holds, along one line and within the error of the draws."""
    eta = interior_point(family, float_dtype(*family.args))
    line = jnp.asarray(np.random.default_rng(0).uniform(0.5, 2, eta.shape), eta.dtype)

    def position(eta: Array, key: Array) -> Array:
        return unbatched.inner_product(family, line, draw(key, family, eta))

    keys = variates.split(jax.random.key(0), (SAMPLER_TRIAL_DRAWS,))
    slopes = jax.vmap(jax.grad(position), (None, 0))(eta, keys)
    wanted = unbatched.fisher_product(family, eta, line)
    error = 5 * jnp.std(slopes, axis=0) / len(keys) ** 0.5 + 1e-5 * jnp.max(jnp.abs(wanted))
    return jnp.all(jnp.abs(jnp.mean(slopes, axis=0) - wanted) <= error)
