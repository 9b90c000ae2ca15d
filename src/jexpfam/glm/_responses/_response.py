"""A response: one row's likelihood, derived from a family, a link and a rule for the dispersion."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._duality import diverges
from jexpfam.core._family import Family, origin_of, with_args
from jexpfam.core._hooks import Function
from jexpfam.core.inputs._rows import check_observations, count_rows
from jexpfam.core.solvers._domain import interior_point, require_interior_point, safe_step_size
from jexpfam.core.solvers._moment_matching import match_moments
from jexpfam.core.solvers._partition import Partition
from jexpfam.glm._responses import _links
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._links import Link, LinkLike, as_link, link_origin
from jexpfam.glm._responses._row import MOST_CANCELLED, Start
from jexpfam.numerics._arrays import Data, Shape, epsilon, nan_unless, result_type
from jexpfam.numerics._labels import keep_labels
from jexpfam.numerics._linalg import inner, total, two_derivatives
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.special._logits import cap_logits
from jexpfam.numerics.tracing._static import Origin, Structure, origin

# The two-point Gauss rule for the weight 1 − t on [0, 1], as (node, weight).
_GAUSS_RULE = [((4 + sign * math.sqrt(6)) / 10, (9 - sign * math.sqrt(6)) / 36) for sign in (-1, 1)]


@dataclasses.dataclass(frozen=True)
class Formulas:
    """What a ready-made response need not derive. Functions take the family's `args` last.

    Variances, deviances and Fisher weights have no place here: they are derived from the family.
    """

    # z to η and back. The default goes through the link and the inverse mean map.
    natural: Function | None = None
    linear: Function | None = None
    # z to the prediction, which must not depend on `args`. The default is E[s(y)].
    mean: Function | None = None
    # (η, y) to another pair with the same density and less cancellation.
    recentre: Function | None = None
    # False if the base measure is 0. `log p` is then minus the loss, and `A` is evaluated once.
    has_base_measure: bool = True


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Response(Likelihood):
    """A family with a link and a rule for the dispersion, like a family object in R.

    Args:
        family: Any family. There is one linear predictor for each of its parameters.
        link: Relates the mean parameters `E[s(y)]` to the linear predictors: a `Link`, its name or
            a function of the mean. `None` is the canonical link, `η = z`.
        estimate_dispersion: Whether the variance is `φ` times the family's, with `φ` estimated from
            the Pearson residuals. That is a quasi-likelihood, so it has no log-likelihood.
        name: Shown in summaries; the family's by default.

    Examples:
        >>> from jexpfam import families, glm
        >>> glm.Response(families.exponential(), "log")
        Response(exponential, link=log)
    """

    family: Family
    link: Link | None
    estimate_dispersion: bool
    name: str

    _has_information = True
    _formulas = Formulas()
    # Added to the message for a `y` that is off the support.
    _advice = ""
    # The catalogue's constructor for this response with other `trials`.
    _from_trials = None
    # The catalogue's constructor for its quasi response, from the link and the `args`.
    _quasi = None

    def __init__(
        self,
        family: Family,
        link: LinkLike | None = None,
        *,
        estimate_dispersion: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(family, Family):
            raise TypeError(
                f"The response must be a Response or a Family, not {type(family).__name__}. It is "
                "the first argument, made by a call such as `glm.poisson()`."
            )
        link, name = None if link is None else as_link(link), name or family.name
        options = {"estimate_dispersion": bool(estimate_dispersion), "name": name}
        call = origin("glm.Response", family=origin_of(family), link=link_origin(link), **options)
        made = self._of(call, family, link=link, _is_canonical=link is None, **options)
        vars(self).update(vars(made), family=family)
        keep_labels(self, family=family)

    @classmethod
    def _of(cls, call: Origin, family: Family, **fields: Any) -> Self:
        """The family's `args` become the response's, and the rest of it is static."""
        fields = {
            "_has_density": not fields.get("estimate_dispersion"),
            "_has_poles": fields.get("_is_canonical", False) and family.domain is None,
            "_single_precision": family.single_precision,
            "_arg_ndims": family.arg_ndims,
            "_bare_family": with_args(family, ()),
        } | fields
        return cls.tree_unflatten((Structure(call, fields), family.event_shape), family.args)

    @classmethod
    def tree_unflatten(cls, static: Any, args: Sequence[Any]) -> Self:
        response = super().tree_unflatten(static, args)
        family = vars(response)["_bare_family"]
        vars(response)["family"] = with_args(family, args[: len(family.arg_ndims)])
        return response

    def __repr__(self) -> str:
        return f"Response({self.name}, link={'canonical' if self.link is None else self.link.name})"

    @property
    def _title(self) -> str:
        return f"{self.name}, {'canonical' if self.link is None else self.link.name} link"

    @functools.cached_property
    def predictor_shape(self) -> Shape:  # type: ignore[override]
        """The shape of one row's linear predictor: `()` or `(K,)`."""
        return self.family.param_shape

    @functools.cached_property
    def _has_deviance(self) -> bool | None:  # type: ignore[override]
        """A discrete family always has a saturated model, since its likelihood is at most 1."""
        return unbatched.is_discrete(self._map_row_args(lambda arg: arg[0]).family) or None

    def _for_observations(self, name: str, shape: Shape) -> Self:
        count_rows(self.family, name, jax.ShapeDtypeStruct(shape, np.float32))
        return self

    @property
    def _trials(self) -> Any:
        return self._args[0] if self._from_trials and self._args else 1

    def _for_fractions(self) -> Likelihood | None:
        return None if self._quasi is None else self._quasi(self.link, *self._args)

    def _with_trials(self, trials: Data) -> Self:
        if self._from_trials is not None:
            return self._from_trials(self.link, trials)
        if origin_of(self.family).constructor != "families.binomial":
            return super()._with_trials(trials)
        return self._with_args([np.asarray(trials, float)])

    def _explain_invalid(self, y: Any, used: np.ndarray) -> None:
        try:
            check_observations(self.family, "y", y, used)
        except ValueError as error:
            advice = self._advice if "support" in str(error) else ""
            raise ValueError(f"{error} {advice}".strip()) from None

    def _explain_no_start(self) -> None:
        require_interior_point(self.family)

    def _needs_row_args(self, kind: str) -> bool:
        if kind == "response":
            return self._formulas.mean is None and self.link is None
        # The log odds of a binomial do not depend on its trials.
        return kind == "natural_params" and self._formulas.recentre is None

    # One row, from `η(z)` and the family's three functions.

    def _natural(self, z: Array) -> Array:
        """`η(z)`."""
        formulas, link, family = self._formulas, self.link, self.family
        is_bounded = formulas.recentre is not None or unbatched.is_discrete(family)
        is_ours = link is None or (formulas.natural and _links.is_named(link))
        if family.param_shape or not is_bounded or is_ours:
            return self._through_link(z)
        # For a large `z`, a user's link rounds the mean to its limit and `η` becomes infinite. The
        # solver would take that for an invalid point, so `η` is capped where the rounding begins.
        still, fixed = jax.lax.stop_gradient((self, z))
        rounded, precision = still._through_link(fixed), jnp.finfo(z.dtype)
        eta = self._through_link(jnp.where(jnp.isinf(rounded), fixed, z))
        limit = jnp.where(rounded > 0, -jnp.log(precision.epsneg), jnp.log(precision.tiny))
        return jnp.where(jnp.isinf(rounded), limit, eta)

    def _through_link(self, z: Array) -> Array:
        z = z.reshape(self.predictor_shape)
        if self._formulas.natural is not None:
            return self._formulas.natural(z, *self.family.args)
        return z if self.link is None else _from_mean(self.family, _links.to_mean(self.link, z))

    def _linear(self, eta: Array) -> Array:
        """The `z` for which `_natural` gives `η`."""
        if self._formulas.linear is not None:
            z = self._formulas.linear(eta, *self.family.args)
        elif self.link is None:
            z = eta
        else:
            z = _links.to_linear(self.link, unbatched.mean_map(self.family, eta))
        return z.reshape(-1)

    def _pair(self, z: Array, y: Array) -> tuple[Array, Array]:
        """`(η, y)`, or a better conditioned pair with the same density."""
        eta, recentre = self._natural(z), self._formulas.recentre
        return (eta, y) if recentre is None else recentre(eta, y, *self.family.args)

    def _natural_params(self, z: Array) -> Array:
        eta = self._natural(z)
        return nan_unless(unbatched.in_domain(self.family, eta), eta)

    def _mean(self, z: Array) -> Array:
        if self._formulas.mean is not None:
            return self._formulas.mean(z.reshape(self.predictor_shape))
        if self.link is not None:
            return _links.to_mean(self.link, z.reshape(self.predictor_shape))
        family, eta = self.family, self._natural(z)
        return nan_unless(unbatched.in_domain(family, eta), unbatched.mean_map(family, eta))

    def _moments(self, z: Array, y: Array) -> tuple[Array, Array] | None:
        family, forms = self.family, self.family.closed_forms
        is_number = len(z) > 1 and self._formulas.mean and jnp.ndim(self._mean(z)) == 0
        if not is_number or forms.variance is None:
            return None
        return y - self._mean(z), forms.variance(self._natural(z), *family.args)

    def _loss(self, z: Array, y: Array) -> tuple[Array, Array]:
        """`A(η) − η·s(y)`, which is not finite outside the domain."""
        family, (eta, y) = self.family, self._pair(z, y)
        partition, terms = unbatched.partition(family, eta), eta * unbatched.statistic(family, y)
        value = nan_unless(unbatched.domain_holds(family, eta), partition - total(terms))
        return value, jnp.abs(partition) + total(jnp.abs(terms))

    def _log_prob(self, z: Array, y: Array) -> Array:
        if not self._formulas.has_base_measure:
            return -self._loss(z, y)[0]
        family, (eta, y) = self.family, self._pair(z, y)
        value = unbatched.unchecked_log_prob(family, eta, y)
        return nan_unless(unbatched.domain_holds(family, eta), value)

    def _information(self, z: Array, y: Array, residual: Array) -> Array:
        """`JᵀF(η)J` for the Jacobian `J` of `η(z)`. `y` is only passed on to `_pair`."""
        eta, push_forward = jax.linearize(lambda z: self._pair(z, y)[0], z)
        jacobian = jax.vmap(push_forward)(jnp.eye(len(z), dtype=z.dtype))
        products = jax.vmap(lambda v: unbatched.fisher_product(self.family, eta, v))(jacobian)
        return jax.vmap(lambda a: jax.vmap(lambda b: total(a * b))(products))(jacobian)

    def _deviance(self, z: Array, y: Array) -> Array:
        """`2 B_A*(s(y), μ)`, where a saturated model exists.

        Where the direct formula cancels, `η` is close to the saturated one, and a two-point rule
        for `∫ (1 − t) δᵀFδ dt` is accurate. That is far cheaper than the adaptive `kl_divergence`.
        """
        family, (eta, y) = self.family, self._pair(z, y)
        statistic = unbatched.statistic(family, y)
        # `best` maximises the likelihood, so its own derivative adds nothing.
        best = _from_mean(*jax.lax.stop_gradient((family, statistic)))
        is_limit = total(jnp.isinf(best) | jnp.isinf(eta)) > 0
        best, eta = cap_logits(best), cap_logits(eta)
        # A's derivative in `args` may be NaN at an infinite η, where the term is constant.
        steady = jax.tree.map(
            lambda arg: jnp.where(is_limit, jax.lax.stop_gradient(arg), arg), family
        )
        at_best = unbatched.partition(steady, best)
        terms = (
            unbatched.partition(family, eta),
            -inner(eta, statistic),
            -at_best,
            inner(best, statistic),
        )
        direct = (terms[0] + terms[1]) + (terms[2] + terms[3])

        family, eta, gap = jax.lax.stop_gradient((family, eta, jnp.where(is_limit, 0, eta - best)))
        integral = sum(
            weight * total(gap * unbatched.fisher_product(family, eta - (1 - node) * gap, gap))
            for node, weight in _GAUSS_RULE
        )
        rounding = 8 * epsilon(z) * sum(map(jnp.abs, terms))
        value = jnp.where(~is_limit & (jnp.abs(integral - direct) <= rounding), integral, direct)
        return 2 * (
            jax.lax.stop_gradient(jnp.maximum(value, 0)) + (direct - jax.lax.stop_gradient(direct))
        )

    def _is_valid(self, y: Array) -> Array:
        if unbatched.is_discrete(self.family):
            return unbatched.on_support(self.family, y)  # which avoids computing the base measure
        return unbatched.is_observable(self.family, y)

    def _is_informative(self, y: Array) -> Array:
        reference = interior_point(self.family, jnp.finfo(y.dtype).dtype)
        return jnp.trace(unbatched.fisher(self.family, reference)) != 0

    def _is_on_limit(self, z: Array, size: Array, y: Array) -> Array:
        family, eps = self.family, float(result_type(z).eps)
        nudge = 64 * eps * size
        if family.closed_forms.from_mean is not None:
            # If `y` is on the edge, the loss stays finite as the mean reaches it, and the solver
            # stops a little short. So look further than rounding alone would call for.
            on_edge = jnp.any(jnp.isinf(_from_mean(family, unbatched.statistic(family, y))))
            nudge = jnp.where(on_edge, eps**0.6 * size, nudge)
        return jnp.any(jnp.isnan(jax.vmap(self._natural)(jnp.stack([z - nudge, z + nudge]))))

    def _has_saturated_model(self, y: Array) -> Array:
        """Whether the likelihood of `y` alone is bounded, which it is not if a variance is free."""
        family, statistic = jax.lax.stop_gradient((self.family, self._statistic(y)))
        match = match_moments(family, statistic)
        return ~diverges(family, match, statistic) & ~jnp.any(jnp.isnan(match.eta))

    def _step_limit(self, z: Array, change: Array, y: Array) -> Array:
        eta, direction = jax.jvp(self._natural, (z,), (change,))
        return safe_step_size(Partition(self.family), eta, direction)

    def _statistic(self, y: Array) -> Array:
        return unbatched.statistic(self.family, y)

    def _start(self, mean: Array) -> Start:
        family = self.family
        reference = interior_point(family, mean.dtype)
        if family.closed_forms.from_mean is None and self._formulas.natural is not None:
            # Any `z` is valid for these ready-made responses, and `match_moments` is slow to
            # compile.
            return Start(self._linear(reference), None, None)
        if family.closed_forms.from_mean is None:
            match = match_moments(family, mean)
            pooled = match.eta
            fitted = jnp.where(match.status == Status.CONVERGED, pooled, jnp.nan)
        else:
            pooled = fitted = _from_mean(family, mean)
        # A family that is not minimal ignores some of its natural parameters.
        may_be_redundant = self.link is None and self._num_predictors > 1
        fisher = unbatched.fisher(family, reference) if may_be_redundant else None
        valid = self._valid_near(*jax.lax.stop_gradient((fitted, reference)))
        z, terms = self._linear(pooled), (unbatched.partition(family, pooled), total(pooled * mean))
        loss = terms[0] - terms[1]
        is_precise = jnp.abs(terms[0]) < MOST_CANCELLED * (jnp.abs(loss) + 1)
        loss = nan_unless(is_precise & jnp.all(jnp.isfinite(z)), loss)
        return Start(valid, z, fisher, loss)

    def _mean_slopes(self, z: Array) -> Array | None:
        if self.predictor_shape or self._formulas.mean is None or not _links.is_named(self.link):
            return None
        _, slope, curvature = two_derivatives(self._mean, z)
        return self._trials * jnp.concatenate([slope, curvature[0]])

    def _valid_near(self, fitted: Array, reference: Array) -> Array:
        """A valid `z`: that of `fitted` if it has one, and else that of `reference` or ±0.5."""
        if self._is_canonical:
            usable = jnp.all(jnp.isfinite(fitted)) & unbatched.in_domain(self.family, fitted)
            return self._linear(jnp.where(usable, fitted, reference))
        tried = jax.vmap(self._linear)(jnp.stack([fitted, reference]))
        halves = jnp.ones_like(tried[:1]) * jnp.array([[0.5], [-0.5]], tried.dtype)
        tried = jnp.concatenate([tried, halves])

        def is_usable(z: Array) -> Array:
            return jnp.all(jnp.isfinite(z)) & jnp.all(jnp.isfinite(self._natural_params(z)))

        return tried[jnp.argmax(jax.vmap(is_usable)(tried))]


def _from_mean(family: Family, mu: Array) -> Array:
    """`η(μ)` with no check of the mean, which would slow the tracing of every first fit."""
    if family.closed_forms.from_mean is None:
        return match_moments(family, mu).eta
    return jnp.asarray(family.closed_forms.from_mean(mu, *family.args), mu.dtype)


def ready_made(
    name: str,
    family: Family,
    link: Link,
    formulas: Formulas,
    *,
    static: Mapping[str, Any] | None = None,
    variant: Mapping[str, Any] | None = None,
    kind: type[Response] = Response,
    **fields: Any,
) -> Response:
    """A response of the catalogue, which records the call `glm.<name>` that made it.

    `static` holds the arguments of that call, by default the link. Traced ones are not recorded, so
    where one selects a form, as `trials` does, `variant` has a value that selects the same.
    """
    static = {"link": link_origin(link)} if static is None else static
    call = origin(f"glm.{name}", **static, **(variant or {}))
    return kind._of(call, family, link=link, name=name, _formulas=formulas, **fields)


def as_likelihood(response: Likelihood | Family) -> Likelihood:
    """A bare family stands for itself with the canonical link."""
    return response if isinstance(response, Likelihood) else Response(response)
