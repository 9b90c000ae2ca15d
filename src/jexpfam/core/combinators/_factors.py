"""The factors of a product, and their joint family, whose `M` and `A` are sums."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import entropy, mean, variance
from jexpfam.core._family import Family, with_args
from jexpfam.core._hooks import ClosedForms, Frame, Traits
from jexpfam.core._sampling import draw
from jexpfam.core.combinators._inheritance import blank_family
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import Shape, float_dtype, nan_unless
from jexpfam.numerics._packing import join, split


class EqualFactors(NamedTuple):
    """Equal factors side by side. They share one `vmap`, so a thousand compile as fast as one."""

    structure: Any
    param_shape: Shape
    repeats: int


class FactorRuns:
    """Cuts parameters, observations and `args` into each run's share, and maps over them."""

    def __init__(self, runs: tuple[EqualFactors, ...]) -> None:
        self.runs = runs
        self.blanks = [blank_family(run.structure) for run in runs]
        self.arg_ndims = tuple(ndim for blank in self.blanks for ndim in blank.arg_ndims)
        self.param_shapes = [(run.repeats, *run.param_shape) for run in runs]
        self.event_shapes = [
            (run.repeats, *blank.event_shape) for run, blank in zip(runs, self.blanks, strict=True)
        ]

    def families(self, args: Sequence[Array]) -> list[Family]:
        rest = iter(args)
        return [with_args(f, list(itertools.islice(rest, len(f.args)))) for f in self.blanks]

    def each(self, args: Sequence[Array]) -> list[Family]:
        pairs = zip(self.runs, self.families(args), strict=True)
        return [family for run, family in pairs for _ in range(run.repeats)]

    def map(self, function: Callable[..., Any], args: Sequence[Array], *params: Array) -> list[Any]:
        """`function(factor, *its_params)`, stacked over each run."""
        return self.map_pieces(function, args, *(split(p, self.param_shapes) for p in params))

    def map_pieces(
        self, function: Callable[..., Any], args: Sequence[Array], *pieces: Any
    ) -> list[Any]:
        """`map`, for operands that are already lists with an entry for each run."""
        groups = zip(self.runs, self.families(args), *pieces, strict=True)
        return [
            jax.vmap(functools.partial(function, family), axis_size=run.repeats)(*values)
            for run, family, *values in groups
        ]

    def joined(self, function: Callable[..., Array], *shapes: list[Shape]) -> Callable[..., Array]:
        """The vector of every `function(factor, *its_values)`, from whole values and then `args`.

        Each of `shapes` is `param_shapes` or `event_shapes`, and says how one value is cut.
        """
        return lambda *values: join(
            self.map_pieces(function, values[len(shapes) :], *map(split, values, shapes))
        )


class Copies(FactorRuns):
    """One factor at each place of an array, over which the last batch axes of `args` run."""

    def __init__(self, run: EqualFactors, shape: Shape, arg_ndims: tuple[int, ...]) -> None:
        super().__init__((run,))
        self.shape, self.arg_ndims = shape, arg_ndims

    def map_pieces(
        self, function: Callable[..., Any], args: Sequence[Array], *pieces: Any
    ) -> list[Any]:
        (blank,), (run,) = self.blanks, self.runs
        spread, axes = [], []
        for arg, ndim, own in zip(args, self.arg_ndims, blank.arg_ndims, strict=False):
            value = np.shape(arg)[ndim - own :]
            varies = ndim > own
            spread.append(
                jnp.broadcast_to(arg, self.shape + value).reshape(-1, *value) if varies else arg
            )
            axes.append(0 if varies else None)

        def of_one(args: list[Array], values: list[Array]) -> Any:
            return function(with_args(blank, args), *values)

        values = [piece for (piece,) in pieces]
        return [jax.vmap(of_one, (axes, 0), axis_size=run.repeats)(spread, values)]


def joint_family(factors: FactorRuns, event_shape: Shape, traits: Traits, **fields: Any) -> Family:
    """The family of arrays whose entries, in order, make one observation of each factor."""
    blanks, params, events = factors.blanks, factors.param_shapes, factors.event_shapes

    def summed(function: Callable[..., Array], *shapes: list[Shape]) -> Callable[..., Array]:
        return lambda *values: jnp.sum(factors.joined(function, *shapes)(*values))

    def as_observation(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *values: function(*values).reshape(event_shape)

    def sampler(key: Array, eta: Array, *args: Array) -> Array:
        ends = np.cumsum([run.repeats for run in factors.runs])
        keys = jnp.split(variates.split(key, (int(ends[-1]),)), ends[:-1])
        etas = split(eta, params)
        return join(factors.map_pieces(lambda f, key, eta: draw(key, f, eta), args, keys, etas))

    def start(*args: Array) -> Array:
        return join(factors.map(lambda family: interior_point(family, float_dtype(*args)), args))

    has_product = any(blank.closed_forms.inner_product for blank in blanks)
    is_exact = all(blank.closed_forms.from_mean is not None for blank in blanks)
    return Family(
        sufficient_statistic=factors.joined(unbatched.statistic, events),
        log_base_measure=summed(unbatched.base_measure, events),
        log_partition=summed(unbatched.guarded_partition, params),
        args=tuple(np.zeros((1,) * ndim) for ndim in factors.arg_ndims),
        arg_ndims=factors.arg_ndims,
        event_shape=event_shape,
        domain=(lambda *_: True) if all(blank.domain is not None for blank in blanks) else None,
        interior_point=start,
        sampler=as_observation(sampler),
        closed_forms=ClosedForms(
            from_mean=factors.joined(_invert_mean, params) if is_exact else None,
            log_prob=summed(unbatched.unchecked_log_prob, params, events),
            entropy=summed(entropy, params),
            mean=as_observation(factors.joined(mean, params)),
            variance=as_observation(factors.joined(variance, params)),
            in_domain=lambda *values: jnp.all(factors.joined(unbatched.in_domain, params)(*values)),
            inner_product=summed(unbatched.inner_product, params, events) if has_product else None,
        ),
        frame=_frame(factors),
        single_precision=all(blank.single_precision for blank in blanks),
        _traits=dataclasses.replace(traits, factors=factors),
        **fields,
    )


def _frame(factors: FactorRuns) -> Frame | None:
    """Each factor that has a frame moves by its own part of the centre."""
    if not any(blank.frame for blank in factors.blanks):
        return None

    def split_centre(centre: Array, args: Sequence[Array]) -> list[Array]:
        # The shapes of the factors' centres may follow from those of their `args`.
        mu = jax.ShapeDtypeStruct((sum(map(math.prod, factors.param_shapes)),), centre.dtype)
        parts = jax.eval_shape(lambda mu: factors.map(_centre, args, mu), mu)
        return split(centre, [part.shape for part in parts])

    def shift(eta: Array, centre: Array, *args: Array) -> Array:
        pieces = split(eta, factors.param_shapes), split_centre(centre, args)
        return join(factors.map_pieces(unbatched.shift, args, *pieces))

    def statistic(x: Array, centre: Array, *args: Array) -> Array:
        pieces = split(x, factors.event_shapes), split_centre(centre, args)
        return join(factors.map_pieces(unbatched.statistic_around, args, *pieces))

    return Frame(factors.joined(_centre, factors.param_shapes), shift, statistic)


def _centre(family: Family, mu: Array) -> Array:
    centre = unbatched.data_centre(family, mu)
    return jnp.zeros(0, mu.dtype) if centre is None else centre


def _invert_mean(family: Family, mu: Array) -> Array:
    # Checked here, since one factor's infinite η would make the whole pass for a boundary point.
    eta = jnp.asarray(family.closed_forms.from_mean(mu, *family.args), mu.dtype)  # type: ignore[misc]
    return nan_unless(unbatched.in_domain(family, eta) | jnp.any(jnp.isinf(eta)), eta)
