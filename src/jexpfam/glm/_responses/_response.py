"""A response: a family, a link and a rule for the dispersion."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, origin_of, with_args
from jexpfam.core.inputs._rows import check_observations, count_rows
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.glm._responses._family_row import FamilyRow, Formulas
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._links import Link, LinkLike, as_link, link_origin
from jexpfam.numerics._arrays import Data, Shape
from jexpfam.numerics.tracing._static import Structure, origin


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Response(FamilyRow):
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

    # Added to the message for a `y` that is off the support.
    _advice = ""
    # The catalogue's constructor for this response with other `trials`.
    _from_trials = None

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
        fields = {
            "link": link,
            "_formulas": Formulas(),
            "_is_canonical": link is None,
            "_has_density": not estimate_dispersion,
            **options,
        }
        structure = Structure(origin("glm.Response", link=link_origin(link), **options), fields)
        vars(self).update(fields, family=family, _structure=structure)

    def tree_flatten(self) -> tuple[tuple[Family], Structure]:
        return (self.family,), self._structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, children: Sequence[Family]) -> Self:
        response = object.__new__(cls)
        vars(response).update(structure.fields, family=children[0], _structure=structure)
        return response

    def __repr__(self) -> str:
        return f"Response({self.name}, link={'canonical' if self.link is None else self.link.name})"

    @property
    def _title(self) -> str:
        return f"{self.name}, {'canonical' if self.link is None else self.link.name} link"

    @property
    def predictor_shape(self) -> Shape:  # type: ignore[override]
        """The shape of one row's linear predictor: `()` or `(K,)`."""
        return self._structure.fields.get("predictor_shape", self.family.param_shape)

    @property
    def _has_deviance(self) -> bool | None:  # type: ignore[override]
        """A discrete family always has a saturated model, since its likelihood is at most 1."""
        if "_has_deviance" in self._structure.fields:
            return self._structure.fields["_has_deviance"]
        return unbatched.is_discrete(self._map_row_args(lambda arg: arg[0]).family) or None

    @property
    def _has_poles(self) -> bool:  # type: ignore[override]
        return self._is_canonical and self.family.domain is None

    @property
    def _args(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.family.args

    @property
    def _arg_ndims(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.family.arg_ndims)

    @property
    def _event_shape(self) -> Shape:  # type: ignore[override]
        return self.family.event_shape

    def _with_args(self, args: Sequence[Any]) -> Self:
        return self.tree_unflatten(self._structure, [with_args(self.family, args)])

    def _for_observations(self, name: str, shape: Shape) -> Self:
        count_rows(self.family, name, jax.ShapeDtypeStruct(shape, np.float32))
        return self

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
    fields = {"link": link, "name": name, "_formulas": formulas, **fields}
    fields.setdefault("_has_density", not fields.setdefault("estimate_dispersion", False))
    return kind.tree_unflatten(Structure(call, fields), [family])


def as_likelihood(response: Likelihood | Family) -> Likelihood:
    """A bare family stands for itself with the canonical link."""
    return response if isinstance(response, Likelihood) else Response(response)
