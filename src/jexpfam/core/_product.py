"""The family of independent observations from several families."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._domain import interior_point
from jexpfam.core._entropy import entropy
from jexpfam.core._family import (
    ClosedForms,
    Family,
    Parameterization,
    Shape,
    require_family,
    standard_forms,
    with_args,
)
from jexpfam.core._moments import mean, variance
from jexpfam.core._sampling import draw
from jexpfam.core._shaped_supports import Joint, join, split
from jexpfam.core._supports import real
from jexpfam.numerics._arrays import float_dtype, nan_unless


def product(*families: Family) -> Family:
    """The joint family of one independent observation from each of `families`.

    `s`, `η` and `args` are those of the factors, concatenated in order, and `M` and `A` are sums.
    An observation is one vector, of the factors' observations flattened and concatenated. The
    standard parameters are the factors', each with its position as a suffix.

    Examples:
        >>> import jexpfam as jef
        >>> pair = jef.product(jef.families.poisson(), jef.families.normal())
        >>> eta = jef.from_standard(pair, rate_0=1.0, loc_1=3.0, scale_1=1.0)
        >>> eta.tolist(), jef.mean(pair, eta).tolist()
        ([0.0, 3.0, -0.5], [1.0, 3.0])
    """
    if not families:
        raise ValueError("`product` needs at least one family.")
    runs: list[_Run] = []
    for family in families:
        require_family(family)
        run = _Run(jax.tree.structure(family), family.param_shape, 1)
        if runs and not family.args and runs[-1][:2] == run[:2]:
            run = run._replace(repeats=runs.pop().repeats + 1)
        runs.append(run)
    return with_args(_product(tuple(runs)), [arg for family in families for arg in family.args])


def blank_family(structure: Any) -> Family:
    """A family of that tree structure whose `args` are stand-ins with the right number of axes."""
    family = structure.unflatten([0.0] * structure.num_leaves)
    return with_args(family, [np.zeros((1,) * ndim) for ndim in family.arg_ndims])


class _Run(NamedTuple):
    """Equal factors side by side. They share one `vmap`, so a thousand compile as fast as one."""

    structure: Any
    param_shape: Shape
    repeats: int


class _Factors:
    """Cuts parameters, observations and `args` into each run's share, and maps over them."""

    def __init__(self, runs: tuple[_Run, ...]) -> None:
        self.runs = runs
        self.blanks = [blank_family(run.structure) for run in runs]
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

    def map(self, function: Callable[..., Array], args: Sequence[Array], *pieces: Any) -> Array:
        """Concatenate `function(factor, *pieces)` over the factors."""
        groups = zip(self.runs, self.families(args), *pieces, strict=True)
        return join(
            [
                jax.vmap(functools.partial(function, family), axis_size=run.repeats)(*values)
                for run, family, *values in groups
            ]
        )

    def over_params(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda eta, *args: self.map(function, args, split(eta, self.param_shapes))

    def over_observations(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda x, *args: self.map(function, args, split(x, self.event_shapes))


# Equal factors must give the same functions, or every call of `product` would compile anew.
@functools.lru_cache(maxsize=1024)
def _product(runs: tuple[_Run, ...]) -> Family:
    factors = _Factors(runs)
    blanks = factors.blanks

    def summed(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *values: jnp.sum(function(*values))

    def log_prob(eta: Array, x: Array, *args: Array) -> Array:
        pieces = split(eta, factors.param_shapes), split(x, factors.event_shapes)
        return jnp.sum(factors.map(_single.unchecked_log_prob, args, *pieces))

    def sampler(key: Array, eta: Array, *args: Array) -> Array:
        ends = np.cumsum([run.repeats for run in runs])
        keys = jnp.split(jax.random.split(key, ends[-1]), ends[:-1])
        return factors.map(_draw, args, keys, split(eta, factors.param_shapes))

    def support(*args: Array) -> Joint:
        parts = (_single.support_of(family) or real() for family in factors.families(args))
        return Joint(tuple(zip(parts, factors.event_shapes, strict=True)))

    def start(*args: Array) -> Array:
        return factors.map(lambda family: interior_point(family, float_dtype(*args)), args)

    is_exact = all(blank.closed_forms.from_mean is not None for blank in blanks)
    num_forms = [len(standard_forms(blank)) for blank in blanks]
    names = [
        blank.name + (f" × {run.repeats}" if run.repeats > 1 else "")
        for blank, run in zip(blanks, runs, strict=True)
    ]
    return Family(
        sufficient_statistic=factors.over_observations(_single.statistic),
        log_base_measure=summed(factors.over_observations(_single.base_measure)),
        log_partition=_single.SummedPartition(
            summed(factors.over_params(_guarded_partition)), factors.over_params(_single.saturate)
        ),
        args=tuple(arg for blank in blanks for arg in blank.args),
        arg_ndims=tuple(ndim for blank in blanks for ndim in blank.arg_ndims),
        event_shape=(int(sum(np.prod(shape) for shape in factors.event_shapes)),),
        support=support if any(blank.support is not None for blank in blanks) else None,
        domain=(lambda *_: True) if all(blank.domain is not None for blank in blanks) else None,
        interior_point=start,
        sampler=sampler,
        standard=[_standard(factors, i) for i in range(max(num_forms) if all(num_forms) else 0)],
        closed_forms=ClosedForms(
            from_mean=factors.over_params(_invert_mean) if is_exact else None,
            guess_from_mean=None if is_exact else factors.over_params(_guess),
            log_prob=log_prob,
            entropy=summed(factors.over_params(entropy)),
            mean=factors.over_params(mean),
            variance=factors.over_params(variance),
        ),
        name=f"product({', '.join(names)})",
    )


def _guarded_partition(family: Family, eta: Array) -> Array:
    value = _single.partition(family, eta)
    if family.domain is None:
        return value
    return nan_unless(jnp.all(family.domain(eta, *family.args)), value)


def _draw(family: Family, key: Array, eta: Array) -> Array:
    return draw(key, family, eta)


def _invert_mean(family: Family, mu: Array) -> Array:
    # Each factor is checked alone, or the limit of one would excuse another's infeasible mean.
    eta = jnp.asarray(family.closed_forms.from_mean(mu, *family.args), mu.dtype)  # type: ignore[misc]
    return nan_unless(_single.in_domain(family, eta) | jnp.any(jnp.isinf(eta)), eta)


def _guess(family: Family, mu: Array) -> Array:
    """The best inverse of the mean map that the factor has without solving."""
    inverse = family.closed_forms.from_mean or family.closed_forms.guess_from_mean
    if inverse is None:
        return interior_point(family, mu.dtype)
    return _single.saturate(family, jnp.asarray(inverse(mu, *family.args), mu.dtype))


def _standard(factors: _Factors, choice: int) -> Parameterization:
    """Each factor's alternative number `choice`, or its last, with its position as a suffix."""
    blanks = factors.each([arg for blank in factors.blanks for arg in blank.args])
    forms = [standard_forms(blank)[min(choice, len(standard_forms(blank)) - 1)] for blank in blanks]
    shapes = [run.param_shape for run in factors.runs for _ in range(run.repeats)]

    def to_standard(eta: Array, *args: Array) -> dict[str, Array]:
        parts = enumerate(zip(forms, factors.each(args), split(eta, shapes), strict=True))
        return {
            f"{name}_{index}": value
            for index, (form, family, piece) in parts
            for name, value in form.to_standard(piece, *family.args).items()
        }

    def from_standard(*args: Array, **params: Array) -> Array:
        shares: list[dict[str, Array]] = [{} for _ in forms]
        for key, value in params.items():
            name, _, index = key.rpartition("_")
            shares[int(index)][name] = value
        return join(
            [
                jnp.asarray(form.from_standard(*family.args, **share))
                for form, family, share in zip(forms, factors.each(args), shares, strict=True)
            ]
        )

    ranges = {f"{name}_{i}": r for i, form in enumerate(forms) for name, r in form.ranges.items()}
    return Parameterization(to_standard, from_standard, ranges)
