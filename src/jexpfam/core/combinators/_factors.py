"""The factors of a product, and functions mapped over them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family, with_args
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics._packing import join, split


def blank_family(structure: Any) -> Family:
    """A family of that tree structure whose `args` are stand-ins with the right number of axes."""
    family = structure.unflatten([0.0] * structure.num_leaves)
    return with_args(family, [np.zeros((1,) * ndim) for ndim in family.arg_ndims])


class Run(NamedTuple):
    """Equal factors side by side. They share one `vmap`, so a thousand compile as fast as one."""

    structure: Any
    param_shape: Shape
    repeats: int


class FactorRuns:
    """Cuts parameters, observations and `args` into each run's share, and maps over them."""

    def __init__(self, runs: tuple[Run, ...]) -> None:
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

    def over_params(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda eta, *args: join(self.map(function, args, eta))

    def over_observations(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda x, *args: join(self.map_pieces(function, args, split(x, self.event_shapes)))


class Copies(FactorRuns):
    """One factor at each place of an array, over which the last batch axes of `args` run."""

    def __init__(self, run: Run, shape: Shape, arg_ndims: tuple[int, ...]) -> None:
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
