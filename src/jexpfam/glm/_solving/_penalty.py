"""Penalties: a smooth part, which joins the loss, and a nonsmooth part, which shapes the step."""

from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._sources import Source
from jexpfam.glm._responses._calculus import derivatives, information_slopes
from jexpfam.glm._solving._iterate import Iterate, Terms
from jexpfam.glm._solving._lasso import coordinate_gain, lasso_step
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._factor import Factor, factorize
from jexpfam.numerics.tracing._static import pytree


@pytree
class Penalty:
    """`Σ l1 |beta| + Σ l2 beta² / 2`, with factors of shape `(P, K)`. The default is no penalty."""

    l1: Array | None = None
    l2: Array | None = None

    # A penalty that is not convex, as Firth's, may give several optima, but none at infinity.
    is_convex: ClassVar[bool] = True
    note: ClassVar[str | None] = None

    @property
    def is_smooth(self) -> bool:
        """Whether a basis may combine columns, and a step be longer than Newton's."""
        return self.l1 is None

    def times(self, factor: Array) -> Self:
        return jax.tree.map(lambda values: factor * values, self)

    def restrained(self, shape: tuple[int, ...]) -> Array:
        """A mask of the penalised coefficients, which cannot go to infinity."""
        masks = [factors != 0 for factors in (self.l1, self.l2) if factors is not None]
        return masks[0] | masks[-1] if masks else np.zeros(shape, bool)  # type: ignore[return-value]

    def selects(self) -> Array:
        """Whether the fit chooses which coefficients are zero, which no covariance allows for."""
        return np.False_ if self.l1 is None else (self.l1 != 0).any()  # type: ignore[return-value]

    def sizes(self) -> dict[str, Array]:
        """The factors, by the names of their arguments."""
        return {name: factors for name, factors in vars(self).items() if factors is not None}

    # The smooth part.

    def add_smooth(self, terms: Terms, point: Iterate, *_: object) -> Terms:
        """Add to the terms of the mean loss."""
        if self.l2 is None:
            return terms
        value, pull = self.ridge(point)
        hessians = (None if h is None else self.add_curvature(h, point) for h in terms[-2:])
        return Terms(
            terms.value + value, terms.size + value, terms.gradient + pull, *terms[3:5], *hessians
        )

    def ridge(self, point: Iterate) -> tuple[Array | float, Array]:
        """The value of the ridge term, and its gradient."""
        value = 0.0 if self.l2 is None else (self.l2 * point.beta**2).sum() / 2
        return value, self.curvature_product(point, point.vector)

    def curvature_product(self, point: Iterate, vector: Array) -> Array:
        """The ridge's Hessian times a flat vector."""
        if self.l2 is None:
            return 0 * vector
        basis = point.basis
        return point.flat(basis.pull_back(self.l2 * basis.expand(point.coefficients(vector))))

    def curvature_diagonal(self, point: Iterate) -> Array | float:
        """The diagonal of the ridge's Hessian, in a basis that only rescales."""
        return 0.0 if self.l2 is None else point.flat(point.basis.mix(point.basis.mix(self.l2)))

    def add_curvature(self, hessian: Array, point: Iterate) -> Array:
        """Add the ridge's Hessian to that of the mean loss."""
        if self.l2 is None:
            return hessian
        backend, (rows, size) = backend_of(hessian), point.gamma.shape
        xp = backend.xp
        expansion = point.basis.expand(xp.eye(rows, dtype=hessian.dtype))
        blocks = backend.matmul(expansion.T[None] * self.l2.T[:, None], expansion[None])
        spread = blocks.swapaxes(0, 1)[..., None] * xp.eye(size, dtype=hessian.dtype)[None, :, None]
        return hessian + xp.pad(spread.reshape(rows * size, -1), (0, point.num_auxiliary))

    def add_to_gram(self, gram: Array, expansion: Array, free: np.ndarray) -> Array:
        """Add the ridge to a Gram matrix, so that penalised columns are not found aliased.

        `expansion` is the basis. A column counts with its least penalty over the predictors.
        """
        if self.l2 is None:
            return gram
        backend = backend_of(gram)
        least = backend.xp.where(free, self.l2, np.inf).min(axis=1)[: len(expansion)]
        least = backend.xp.where(least == np.inf, 0, least)
        return gram + backend.matmul(expansion.T * least[None], expansion)

    # The nonsmooth part. With one, the basis only rescales, so a zero stays a zero.

    def _kinks(self, point: Iterate, free: Array | None = None) -> Array:
        assert self.l1 is not None
        kinks = point.flat(point.basis.mix(self.l1))
        return kinks if free is None else backend_of(point.gamma).xp.where(free, kinks, 0)

    def nonsmooth(self, point: Iterate) -> tuple[Array | float, Array | float]:
        """The value of the lasso term, and its gradient, which is taken as 0 at a kink."""
        if self.l1 is None:
            return 0.0, 0.0
        slope = self._kinks(point) * backend_of(point.gamma).xp.sign(point.vector)
        return (slope * point.vector).sum(), slope

    def nonsmooth_change(self, point: Iterate, step: Array) -> Array | float:
        if self.l1 is None:
            return 0.0
        return (self._kinks(point) * (abs(point.vector + step) - abs(point.vector))).sum()

    def without_kinks(self, point: Iterate, free: Array) -> Array:
        """The free parameters in which the penalty is smooth everywhere."""
        return free if self.l1 is None else free & (self._kinks(point) == 0)

    def active(self, point: Iterate, free: Array) -> Array:
        """The free parameters that no kink holds at zero."""
        return free if self.l1 is None else free & ((point.vector != 0) | (self._kinks(point) == 0))

    def step(
        self, point: Iterate, gradient: Array, hessian: Array, factor: Factor, free: Array
    ) -> Array:
        """The step that minimises the quadratic model plus any lasso term."""
        if self.l1 is None:
            return -factor.solve(gradient)
        return lasso_step(hessian, gradient, point.vector, self._kinks(point, free), free)

    def least_gain(self, point: Iterate, terms: Terms, free: Array) -> Array | float:
        """What is certainly left to gain, by the optimality conditions and not by the step."""
        if self.l1 is None:
            return 0.0  # the gain of Newton's step is itself a norm of the gradient
        assert terms.expected is not None
        kinks = self._kinks(point, free)
        return coordinate_gain(terms.expected, terms.gradient, point.vector, kinks)


@pytree
class Jeffreys(Penalty):
    """Also `−½ log det I`, which is Firth's correction for a canonical link."""

    is_convex = False
    note = "The estimates have Firth's correction."

    def add_smooth(  # type: ignore[override]
        self, terms: Terms, point: Iterate, source: Source, weight: Array, free: Array
    ) -> Terms:
        """With `S = x I⁻¹ xᵀ`, the slope of `log det I` in a row's `z` is that of `tr(W S)`."""
        terms, backend = super().add_smooth(terms, point), source.backend
        view, z = point.on(source.whole())
        batch, xp = view.batch, backend.xp
        summed = view.hessian(batch.weigh(batch.map_rows(derivatives, z).expected))
        factor = factorize(summed / weight, free, 0.0)
        root = factor.inverse_root() * free[None] / xp.sqrt(weight)
        spread = view.spread(root)
        slopes, bends = map(batch.weigh, batch.map_rows(information_slopes, z, spread))

        def along(spread: Array) -> Array:
            return view.gradient((slopes * spread[:, :, None]).sum(axis=(0, 1)))

        value = -factor.log_determinant().sum() / (2 * weight)
        terms = terms._replace(
            value=terms.value + value,
            size=terms.size + abs(value) + len(free) / weight,
            gradient=terms.gradient - along(spread) / (2 * weight),
        )
        if terms.expected is None:
            return terms

        def through_inverse(direction: Array) -> Array:
            moved = view.change(direction[:, None])[None, None, :, 0]
            change = view.hessian((slopes * moved).sum(2))
            inverse = backend.matmul(root, root.T)
            return along(view.spread(backend.matmul(inverse, change), inverse))

        # One column at a time, since each takes as much memory as X.
        second = backend.map(through_inverse, xp.eye(len(free), dtype=z.dtype))
        base = terms.expected if terms.observed is None else terms.observed
        return terms._replace(observed=base + (second - view.hessian(bends)) / (2 * weight))
