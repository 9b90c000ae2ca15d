"""What is fitted: the function that the solver minimises, and the derivatives of its optimum."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._sources import Source
from jexpfam.glm._solving._iterate import Hessians, Iterate, Terms, summed_terms
from jexpfam.glm._solving._penalty import Penalty
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.tracing._static import bind, pytree, static


@pytree
class Specification:
    """Everything about a fit but its rows.

    Attributes:
        init: A guess at `beta`, which must beat the default start unless `trusts_init`.
        cluster_terms: For each column of the rows' `groups`, a bound on its number of clusters and
            the sign of its term in the covariance.
        shares_basis: Whether many fits use one basis, which then cannot suit their Fisher weights.
        differentiable: Whether to attach implicit derivatives, which cost time to trace.
    """

    coefficients: CoefficientMap = static()
    penalty: Penalty = Penalty()
    init: Array | None = None
    max_steps: Array | int = 200
    cov_type: str | None = static(default=None)
    cluster_terms: tuple[tuple[int, int], ...] = static(default=())
    trusts_init: bool = static(default=False)
    shares_basis: bool = static(default=False)
    differentiable: bool = static(default=False)

    def replace(self, **fields: Any) -> "Specification":
        return Specification(**(vars(self) | fields))

    @property
    def mixes_columns(self) -> bool:
        """Whether the basis may combine columns, and not only rescale them."""
        return self.penalty.is_smooth and not self.coefficients.is_wide

    @property
    def reweights(self) -> bool:
        """Whether the solver may change its basis to suit the Fisher weights."""
        return self.mixes_columns and self.coefficients.shape[1] == 1 and not self.shares_basis


class Objective(NamedTuple):
    """The mean loss plus the penalty, over the entries of the flat vector that are `free`."""

    source: Source
    spec: Specification
    total_weight: Array
    free: Array

    def terms(self, point: Iterate, hessians: Hessians = None, light: bool = False) -> Terms:
        """The mean loss plus the smooth part of the penalty, with derivatives."""
        weight, xp = self.total_weight, self.source.backend.xp
        sums = self.source.total(bind(summed_terms, hessians=hessians), point, light=light)
        terms = Terms(*(None if value is None else value / weight for value in sums))  # type: ignore[arg-type]
        terms = self.spec.penalty.add_smooth(terms, point, self.source, weight, self.free)
        return terms._replace(gradient=xp.where(self.free, terms.gradient, 0))

    def value(self, point: Iterate) -> tuple[Array, Array]:
        """The whole objective, `inf` where it is not defined; and the magnitude of its terms."""
        terms, xp = self.terms(point), self.source.backend.xp
        value = terms.value + self.spec.penalty.nonsmooth(point)[0]
        return xp.where(xp.isfinite(value), value, xp.inf), terms.size


def attach_derivatives(objective: Objective, point: Iterate) -> Iterate:
    """Make an optimum a differentiable function of what `objective` holds.

    The equations are the gradient's, so their Jacobian is the observed Hessian. Parameters that
    are not free, or that the penalty holds at zero, stay put.
    """
    spec, root = objective.spec, point.vector
    if not spec.differentiable:
        return point
    moving = spec.penalty.active(point, objective.free)

    def equations(x: Array) -> Array:
        at = point.moved_to(jnp.where(moving, x, root))
        gradient = objective.terms(at, light=True).gradient
        return jnp.where(moving, gradient + spec.penalty.nonsmooth(point)[1], x - root)

    if spec.coefficients.is_wide:
        solve = functools.partial(cg, tol=epsilon(root) ** 0.6)
        return point.moved_to(implicit_root(equations, root, lambda *system: solve(*system)[0]))
    return point.moved_to(implicit_root(equations, root))
