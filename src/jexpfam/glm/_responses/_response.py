"""A response: a family, a link and a rule for the dispersion."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax

from jexpfam.core._family import Family, Function, Shape, with_args
from jexpfam.glm._responses._links import Link, LinkLike, as_link


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a ready-made response knows beyond its family and link. Functions take `args` last.

    Variances, deviances and Fisher weights have no place here: they are derived from the family.
    """

    # z to η and back. The default goes through the link and the inverse mean map.
    natural: Function | None = None
    linear: Function | None = None
    # z to the prediction, which must not depend on `args`. The default is E[s(y)].
    mean: Function | None = None
    predictor_shape: Shape | None = None
    predictor_names: tuple[str, ...] | None = None
    # Whether η is linear in z, so that observed and expected information agree.
    is_canonical: bool = False
    # (η, y) to another pair with the same density and less cancellation.
    recentre: Function | None = None
    # (y, φ) to log p(y) at a mean of y, for a response with an estimated dispersion.
    saturated_log_density: Function | None = None
    has_density: bool = True
    # False where M = 0 and the loss is already accurate, which spares evaluating A twice.
    has_base_measure: bool = True

    # Whether a saturated model exists; None leaves it to be found from the data.
    has_deviance: bool | None = None
    # Whether the family's one positive argument is fitted too.
    estimates_arg: bool = False
    # Added to the message for a `y` that is off the support.
    advice: str = ""


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Response:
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
    _recipe: Recipe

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
        vars(self).update(
            family=family,
            link=None if link is None else as_link(link),
            estimate_dispersion=bool(estimate_dispersion),
            name=name or family.name,
            _recipe=Recipe(is_canonical=link is None, has_density=not estimate_dispersion),
        )

    @property
    def predictor_shape(self) -> Shape:
        """The shape of one row's linear predictor: `()` or `(K,)`."""
        shape = self._recipe.predictor_shape
        return self.family.param_shape if shape is None else shape

    def __repr__(self) -> str:
        return f"Response({self.name}, link={link_name(self)})"

    def tree_flatten(self) -> tuple[tuple[Family], tuple[Any, ...]]:
        return (self.family,), (self.link, self.estimate_dispersion, self.name, self._recipe)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[Family]) -> Self:
        response = object.__new__(cls)
        vars(response).update(zip(_FIELDS, (*children, *static), strict=True))
        return response


_FIELDS = tuple(field.name for field in dataclasses.fields(Response))


def ready_made(
    name: str, family: Family, link: Link, recipe: Recipe, estimate_dispersion: bool = False
) -> Response:
    """A response with a recipe."""
    return Response.tree_unflatten((link, estimate_dispersion, name, recipe), [family])


def as_response(response: Response | Family) -> Response:
    """A bare family stands for itself with the canonical link."""
    return response if isinstance(response, Response) else Response(response)


def with_response_args(response: Response, args: Sequence[Any]) -> Response:
    """The same response with other values of its family's `args`."""
    if not args:
        return response
    return Response.tree_unflatten(response.tree_flatten()[1], [with_args(response.family, args)])


def num_predictors(response: Response) -> int:
    """`K`, which is 1 for a scalar predictor."""
    return math.prod(response.predictor_shape)


def link_name(response: Response) -> str:
    """The link's name, for display."""
    return "canonical" if response.link is None else response.link.name
