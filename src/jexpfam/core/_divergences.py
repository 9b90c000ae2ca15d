"""The Bregman divergences of `A` and of its dual, which are both the KL divergence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._duality import diverges, is_excluded
from jexpfam.core._family import Family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._moment_matching import match_moments
from jexpfam.numerics._arrays import Data, as_numbers, float_dtype, nan_unless, unfused
from jexpfam.numerics._bregman import bregman
from jexpfam.numerics._linalg import total
from jexpfam.numerics._packing import join


def bregman_divergence(f: Callable[[Array], Array], a: Data, b: Data) -> Array:
    """`B_f(a, b) = f(a) − f(b) − (a − b)·∇f(b)`, for a convex `f`.

    `a` and `b` broadcast. `f` must reduce the trailing axes of one point and keep any batch axes,
    as `lambda v: jnp.sum(v**2, axis=-1)` does; the result has the shape of its output.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.bregman_divergence(lambda v: v @ v, [1.0, 2.0], [0.0, 0.0]))
        5.0
    """
    a, b = as_numbers("a", a), as_numbers("b", b)
    dtype = float_dtype(a, b)
    a, b = jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    value, slope = jax.jvp(f, (b,), (a - b,))
    return f(a) - value - slope


def kl_divergence(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`KL(p ‖ q) = B_A(η_q, η_p)`, from two of `batch + param_shape` to `batch`.

    It is never negative, and `inf` if `q` rules out an outcome of `p`. Pairs for which the terms
    of the Bregman formula cancel, such as close ones, get `∫ (1 − t) δᵀF(η_p + tδ) δ dt` instead.
    The common built-in families have formulas that need no such repair.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.kl_divergence(jef.families.bernoulli(), 0.0, 1e-9))
        1.250000e-19
    """
    return map_examples(unbatched_kl, family, {"eta_p": eta_p, "eta_q": eta_q})


def dual_divergence(family: Family, mu_p: Data, mu_q: Data) -> Array:
    """`B_A*(μ_p, μ_q) = KL(p ‖ q)` in mean parameters, valid on the boundary too.

    With `mu_p = s(y)` it is half the unit deviance of a GLM. Shapes are as in `kl_divergence`.
    """
    return map_examples(_dual_divergence, family, {"mu_p": mu_p, "mu_q": mu_q})


def unbatched_kl(family: Family, eta_p: Array, eta_q: Array) -> Array:
    """`kl_divergence` for one example."""
    if (formula := family.closed_forms.kl_divergence) is not None:
        value = jnp.asarray(formula(eta_p, eta_q, *family.args), eta_p.dtype)
        # Keeps XLA from fusing this into a later sum, which is slower.
        return unfused(nan_unless(both_valid(family, eta_p, eta_q), value))
    if (factors := family._traits.factors) is not None:
        return jnp.sum(join(factors.map(unbatched_kl, family.args, eta_p, eta_q)))

    def screen() -> tuple[Array, Array]:
        return both_valid(family, eta_p, eta_q), excludes(eta_q, eta_p)

    centre = unbatched.member_centre(family, eta_p)
    p, q = (unbatched.shift(family, unbatched.saturate(family, v), centre) for v in (eta_p, eta_q))
    return bregman(lambda eta: unbatched.partition(family, eta), q, p, screen)


def both_valid(family: Family, eta_p: Array, eta_q: Array) -> Array:
    """Whether two members are in the domain."""
    return unbatched.in_domain(family, eta_p) & unbatched.in_domain(family, eta_q)


def excludes(eta_q: Array, eta_p: Array) -> Array:
    """Whether an infinite entry of `η_q` rules out an outcome that `p` allows."""
    return total(jnp.isinf(eta_q) & (eta_q != eta_p)) > 0


def _dual_divergence(family: Family, mu_p: Array, mu_q: Array) -> Array:
    p, q = match_moments(family, mu_p), match_moments(family, mu_q)
    infinite = is_excluded(family, q, mu_q, mu_p) | diverges(family, p, mu_p)
    feasible = ~jnp.any(jnp.isnan(p.eta) | jnp.isnan(q.eta))
    limit = jnp.where(jnp.all(mu_p == mu_q), 0, jnp.inf).astype(mu_p.dtype)
    return jnp.where(infinite & feasible, limit, unbatched_kl(family, p.eta, q.eta))
