"""A family's optional fields, and which of them a change of its functions makes stale."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from jexpfam.core.inputs._ranges import Range
from jexpfam.numerics.saving._format import saved

Function = Callable[..., Any]


@saved("Parameterization")
@dataclasses.dataclass(frozen=True)
class Parameterization:
    """Textbook parameters of a family, for `to_standard` and `from_standard`.

    Attributes:
        to_standard: `(eta, *args)` to a dict of parameters, for one example.
        from_standard: `(*args, **parameters)` to `eta`, for one example.
        ranges: For a parameter's name, `(description, test)`. `from_standard` refuses a value
            that fails the test, saying that it "must be" the description.
        input_only: Whether `from_standard` takes these parameters but `to_standard` omits them.
    """

    to_standard: Function
    from_standard: Function
    ranges: Mapping[str, Range | tuple[str, Function]] = dataclasses.field(
        default_factory=dict, hash=False
    )
    input_only: bool = False


@saved("Bijection")
@dataclasses.dataclass(frozen=True)
class Bijection:
    """A smooth map of all real arrays of the parameters' shape onto the domain.

    It serves `from_unconstrained` and `to_unconstrained`. Each function is for one example, and
    takes the family's `args` last.

    Attributes:
        forward: `(h)` to `eta`. Zero should give an ordinary member.
        inverse: `(eta)` to `h`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> below_zero = jef.Bijection(lambda h: -jnp.exp(-h), lambda eta: -jnp.log(-eta))
    """

    forward: Function
    inverse: Function


@saved("ClosedForms")
@dataclasses.dataclass(frozen=True)
class ClosedForms:
    """Optional formulas that replace a derived quantity, for speed or for accuracy.

    Each is written for one example, takes the family's `args` last, and must agree with what the
    three functions give.

    Attributes:
        from_mean: `(mu)` to `eta`; NaN for an infeasible mean.
        guess_from_mean: `(mu)` to a rough `eta`, from which Newton's method starts.
        log_prob: `(eta, x)`, for `x` on the support.
        entropy: `(eta)`.
        mean: `(eta)` to the mean of the observation.
        variance: `(eta)` to the variance of each entry of the observation.
        in_domain: `(eta)` to whether `A` is finite and `domain` holds, without computing `A`.
        kl_divergence: `(eta_p, eta_q)` to `KL(p ‖ q)`, for any two points of the domain.
        solve_fisher: `(eta, v, damping)` to a `d` with `(F(η) + damping · I) d = v`. A singular
            system may take `v` to be in its range.
        inner_product: `(eta, x)` to `η·s(x)` for any vector `η`, without forming `s(x)`. Its
            gradient sums the statistic over rows.
        log_tails: `(eta, x)` to `log P(X ≤ x)` and `log P(X > x)`, for a scalar `x` of the support
            that is not its upper end.
    """

    from_mean: Function | None = None
    guess_from_mean: Function | None = None
    log_prob: Function | None = None
    entropy: Function | None = None
    mean: Function | None = None
    variance: Function | None = None
    in_domain: Function | None = None
    kl_divergence: Function | None = None
    solve_fisher: Function | None = None
    inner_product: Function | None = None
    log_tails: Function | None = None


@saved("Frame")
@dataclasses.dataclass(frozen=True)
class Frame:
    """How to move a family's observations, so that a member's location becomes zero.

    Far from zero for its spread, a member makes the terms of `η·s(x) − A(η)` and of its derivatives
    cancel. Moving `x` changes no divergence, so KL, natural gradient, fits and mixtures work around
    the member instead. Each function is for one example, and takes the family's `args` last.

    Attributes:
        centre: `(mu)` to a location `c` near the observations of the member with that mean
            statistic, in the shape of an observation.
        shift: `(eta, c)` to the natural parameters of `x − c`. That is affine in `η`.
        statistic: `(x, c)` to the statistic of the moved observation, where that is not
            `s(x − c)`, as for a location on a log scale.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> of_a_normal = jef.Frame(
        ...     centre=lambda mu: mu[0],
        ...     shift=lambda eta, c: jnp.stack([eta[0] + 2 * c * eta[1], eta[1]]),
        ... )
    """

    centre: Function
    shift: Function
    statistic: Function | None = None


class ConjugatePair(NamedTuple):
    """How the conjugate prior on `η` reads as a distribution of a textbook parameter `θ`.

    Attributes:
        family: `()` to the family of `θ`, which is made only when it is needed.
        natural_params: `(mean_params, count, *args)` to the natural parameters of `θ`.
        to_natural: `(theta, *args)` to `η`.
    """

    family: Callable[[], Any]
    natural_params: Function
    to_natural: Function


class Factors(Protocol):
    """The independent parts of a product. `blanks` has a family for each run of equal ones."""

    blanks: list[Any]
    runs: tuple[Any, ...]

    def families(self, args: Sequence[Array]) -> list[Any]:
        """`blanks`, with their own `args`."""

    def map(self, function: Function, args: Sequence[Array], *params: Array) -> list[Any]:
        """`function(factor, *its_params)`, stacked over each run of equal factors."""


@dataclasses.dataclass(frozen=True)
class Traits:
    """What the library's own constructors know of the family that they declare.

    Attributes:
        conjugate: Its classical conjugate pair.
        factors: The parts of which its `A` is the sum.
        edges: `(eta, *args)` to `(a, b)`, where `A` is finite only if `a @ η + b ≥ 0`.
        num_args: How many of `args` its `A` reads, from the first, if not all of them.
        layout: `(*args)` to the structure that its flat `η` stands for.
        smooth_draws: Whether its sampler's continuous draws move with `η` and never jump.
    """

    conjugate: ConjugatePair | None = None
    factors: Factors | None = None
    edges: Function | None = None
    num_args: int | None = None
    layout: Function | None = None
    smooth_draws: bool | None = None


DEFINING = ("sufficient_statistic", "log_base_measure", "log_partition")
# These depend on `A` alone. Other formulas, the sampler and the frame also depend on `s` and `M`.
_FIELDS_OF_PARTITION = {
    "domain": None,
    "interior_point": None,
    "standard": (),
    "unconstrained": None,
    "_traits": Traits(),
}
FORMS_OF_PARTITION = ("from_mean", "guess_from_mean", "in_domain", "kl_divergence", "solve_fisher")


def still_valid(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A family's fields, less those written for a function that `changes` replace."""
    replaced = {name for name in DEFINING if changes.get(name, fields[name]) != fields[name]}
    valid, forms = dict(fields), fields["closed_forms"]
    if replaced:
        forms = ClosedForms(**{name: getattr(forms, name) for name in FORMS_OF_PARTITION})
        valid |= {"sampler": None, "frame": None, "single_precision": False}
    if "log_partition" in replaced:
        forms = ClosedForms()
        valid |= _FIELDS_OF_PARTITION
    if any(
        changes.get(name, fields[name]) != fields[name] for name in ("domain", "interior_point")
    ):
        # The formula and a product's factors would still use the old domain.
        forms = dataclasses.replace(forms, in_domain=None)
        valid["_traits"] = dataclasses.replace(valid["_traits"], factors=None)
    if changes.get("domain", fields["domain"]) != fields["domain"]:
        valid["unconstrained"] = None
    if any(changes.get(name, valid[name]) != valid[name] for name in ("sampler", "support")):
        valid["_traits"] = dataclasses.replace(valid["_traits"], smooth_draws=None)
    return valid | {"closed_forms": forms}


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """What was passed to `dataclasses.replace`, which hands over the other fields too."""
    changes = {name: v for name, v in new.items() if v is not old[name] and v != old[name]}
    if "closed_forms" in changes:
        carried, valid = vars(old["closed_forms"]), vars(still_valid(old, changes)["closed_forms"])
        forms = vars(changes["closed_forms"]).items()
        changes["closed_forms"] = ClosedForms(
            **{name: valid[name] if form is carried[name] else form for name, form in forms}
        )
    return changes
