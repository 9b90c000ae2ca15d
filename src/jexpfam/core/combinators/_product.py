"""The family of independent observations from several families."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import (
    Family,
    made_by,
    origin_of,
    require_family,
    standard_forms,
    with_args,
)
from jexpfam.core._hooks import ConjugatePair, Parameterization, Traits
from jexpfam.core.combinators._factors import EqualFactors, FactorRuns, joint_family
from jexpfam.core.supports._constrained import Joint
from jexpfam.core.supports._entrywise import real
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics._layout import Layout
from jexpfam.numerics._packing import join, split
from jexpfam.numerics.saving._format import builds
from jexpfam.numerics.tracing._static import origin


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
    runs: list[EqualFactors] = []
    for family in families:
        require_family(family)
        run = EqualFactors(jax.tree.structure(family), family.param_shape, 1)
        if runs and not family.args and runs[-1][:2] == run[:2]:
            run = run._replace(repeats=runs.pop().repeats + 1)
        runs.append(run)
    return with_args(_product(tuple(runs)), [arg for family in families for arg in family.args])


# Equal factors give the same functions, so that their summaries can be added.
@functools.lru_cache(maxsize=1024)
def _product(runs: tuple[EqualFactors, ...]) -> Family:
    factors = FactorRuns(runs)
    pairs = list(zip(factors.blanks, runs, strict=True))

    def support(*args: Array) -> Joint:
        parts = (unbatched.known_support(family) or real() for family in factors.families(args))
        return Joint(tuple(zip(parts, factors.event_shapes, strict=True)))

    names = [blank.name + (f" × {run.repeats}" if run.repeats > 1 else "") for blank, run in pairs]
    flat = Layout.of(np.empty(sum(map(math.prod, factors.param_shapes))))
    family = joint_family(
        factors,
        event_shape=(sum(map(math.prod, factors.event_shapes)),),
        traits=Traits(conjugate=conjugate_of(factors), layout=lambda *_: flat),
        support=support if any(b.support or b.event_dtype is int for b in factors.blanks) else None,
        standard=[_standard(factors, forms) for forms in _choices(factors.blanks)],
        name=f"product({', '.join(names)})",
    )
    parts = tuple((origin_of(blank), *run[1:]) for blank, run in pairs)
    return made_by(origin("product", runs=parts), family)


@builds("product")
def _rebuild(runs: Sequence[tuple[Family, Shape, int]]) -> Family:
    return _product(tuple(EqualFactors(jax.tree.structure(f), shape, n) for f, shape, n in runs))


def conjugate_of(factors: FactorRuns) -> ConjugatePair | None:
    """The product of the factors' conjugate families, if each has one."""
    pairs: list[Any] = [blank._traits.conjugate for blank in factors.blanks]
    if not all(pairs):
        return None

    def family() -> Family:
        runs = zip(pairs, factors.runs, strict=True)
        return product(*[part for pair, run in runs for part in [pair.family()] * run.repeats])

    def natural_params(mu: Array, count: Array, *args: Array) -> Array:
        def of_factor(factor: Any, mu: Array) -> Array:
            return factor._traits.conjugate.natural_params(mu, count, *factor.args)

        return join(factors.map(of_factor, args, mu))

    def to_natural(theta: Array, *args: Array) -> Array:
        def of_factor(factor: Any, theta: Array) -> Array:
            return factor._traits.conjugate.to_natural(theta, *factor.args)

        runs = zip(pairs, factors.runs, strict=True)
        shapes = [(run.repeats, *pair.family().event_shape) for pair, run in runs]
        return join(factors.map_pieces(of_factor, args, split(theta, shapes)))

    return ConjugatePair(family, natural_params, to_natural)


def _choices(blanks: list[Family]) -> list[tuple[Parameterization, ...]]:
    """The n-th alternative of each factor, or its last; and those with `input_only` ones put in."""
    shown = [[form for form in standard_forms(b) if not form.input_only] for b in blanks]
    others = [[form for form in standard_forms(b) if form.input_only] for b in blanks]
    if not all(shown):
        return []

    def nth(forms: list[Parameterization], n: int) -> Parameterization:
        return forms[min(n, len(forms) - 1)]

    choices = [tuple(nth(forms, n) for forms in shown) for n in range(max(map(len, shown)))]
    return choices + [
        tuple(nth(forms or [form], n) for forms, form in zip(others, choice, strict=True))
        for n in range(max(map(len, others)))
        for choice in choices
    ]


def _standard(factors: FactorRuns, choice: tuple[Parameterization, ...]) -> Parameterization:
    """The chosen parameters of each run, with each factor's position as a suffix."""
    forms = [f for f, run in zip(choice, factors.runs, strict=True) for _ in range(run.repeats)]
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
    return Parameterization(to_standard, from_standard, ranges, any(f.input_only for f in choice))
