"""Solving with the Fisher information of one example, by whatever structure the family has."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers._domain import interior_point
from jexpfam.core.solvers._partition import Partition
from jexpfam.numerics._arrays import epsilon, float_dtype
from jexpfam.numerics._linalg import pseudo_inverse, whiten
from jexpfam.numerics._packing import join
from jexpfam.numerics._sizes import COLUMNS_AT_ONCE, MAX_DENSE_COEFFICIENTS, MAX_DENSE_FISHER
from jexpfam.numerics.solvers._linear import Account, rounding_error, solve_dense, solve_iteratively

_MAX_PRODUCTS = 1000
# Statistics whose means are all this many deviations from zero count as far from it.
_REMOTE = 5


def solve_fisher(
    family: Family, eta: Array, vector: Array, damping: Array
) -> tuple[Array, Account]:
    """`(F(η) + λI)⁻ v`: by a formula, factor by factor, by factoring `F`, or by iterating."""
    formula, factors = family.closed_forms.solve_fisher, family._traits.factors
    if formula is not None:
        solution = jnp.asarray(formula(eta, vector, damping, *family.args), eta.dtype)
        error = rounding_error(vector, solution)
        return solution, Account(jnp.zeros_like(error), error, error, jnp.zeros_like(error))
    if factors is not None:
        parts = factors.map(
            functools.partial(solve_fisher, damping=damping), family.args, eta, vector
        )
        solutions, accounts = zip(*parts, strict=True)
        return join(list(solutions)), jax.tree.map(lambda *v: jnp.max(join(list(v))), *accounts)

    local, to_eta, to_local = frame_of(family, eta)
    target = to_local(vector.reshape(-1))

    def product(step: Array) -> Array:
        image = unbatched.fisher_product(family, local, step.reshape(eta.shape)).reshape(-1)
        return image + damping * to_local(to_eta(step))

    if eta.size > MAX_DENSE_FISHER:
        solution, account = solve_iteratively(product, target, _MAX_PRODUCTS)
    else:
        solution, account = solve_dense(jax.jacfwd(product)(target), target)
        if eta.size > 1:
            redundant = eta.size - interior_rank(family)
            lost = jnp.maximum(account.num_dropped - redundant, 0).astype(eta.dtype)
            account = account._replace(num_dropped=lost)
    solution = to_eta(solution).reshape(eta.shape)
    error = jnp.maximum(account.step_error, rounding_error(vector, solution))
    return solution, account._replace(step_error=jnp.where(account.num_dropped > 0, 1, error))


def inverse_fisher(family: Family, eta: Array) -> Array:
    """The pseudo-inverse of `F(η)` as a matrix. Where `F` is too large to factor, some inverse."""
    if (factors := family._traits.factors) is not None:
        runs = factors.map(inverse_fisher, family.args, eta)
        return block_diag(*map(_along_the_diagonal, runs))
    if eta.size > MAX_DENSE_COEFFICIENTS:
        return _map_columns(lambda column, _: column, family, eta)
    local, to_eta, _ = frame_of(family, eta)
    inverse = pseudo_inverse(unbatched.fisher(family, local))
    return jax.vmap(to_eta)(jax.vmap(to_eta)(inverse).T)


def inverse_fisher_diagonal(family: Family, eta: Array) -> Array:
    """The diagonal of `inverse_fisher`, without holding a large matrix."""
    if (factors := family._traits.factors) is not None:
        return join(factors.map(inverse_fisher_diagonal, family.args, eta))
    if eta.size > MAX_DENSE_COEFFICIENTS:
        return _map_columns(lambda column, index: column[index], family, eta)
    return jnp.diagonal(inverse_fisher(family, eta))


def interior_rank(family: Family) -> Array:
    """The rank of `F` inside the domain: how many directions of `η` change the distribution."""
    if (factors := family._traits.factors) is not None:
        return jnp.sum(join(factors.map(interior_rank, family.args)))
    family = jax.lax.stop_gradient(family)
    partition, eta = Partition(family), interior_point(family, float_dtype(*family.args))
    return rank_at(partition, eta, partition.fisher(eta))


def rank_at(partition: Partition, eta: Array, fisher: Array) -> Array:
    """`interior_rank`, from a point `η` of the domain and `F` there.

    On a window far from zero, the powers of a scalar are collinear to rounding at every `η`. That
    is no sign of a redundant statistic, so the family is then taken to be minimal, unless its
    statistics have a fixed sum, as successes and failures do.
    """
    xp = partition.backend.xp
    rank = xp.sum(whiten(fisher).kept)
    if partition.family.event_shape or eta.size == 1:
        return rank
    variances, mean = xp.diagonal(fisher), partition.value_and_mean(eta)[1]
    is_remote = xp.all(mean**2 > _REMOTE**2 * variances)
    has_fixed_sum = xp.abs(xp.sum(fisher)) <= epsilon(eta) ** 0.5 * xp.sum(variances)
    return xp.where(is_remote & ~has_fixed_sum, eta.size, rank)


def frame_of(
    family: Family, eta: Array
) -> tuple[Array, Callable[[Array], Array], Callable[[Array], Array]]:
    """The member moved to zero, the map of a flat step there back to `η`, and its transpose."""
    centre = unbatched.member_centre(family, eta)
    local = unbatched.shift(family, eta, centre)

    def unshift(flat: Array) -> Array:
        return unbatched.unshift(family, flat.reshape(eta.shape), centre).reshape(-1)

    flat = local.reshape(-1)
    return local, jax.linearize(unshift, flat)[1], lambda v: jax.vjp(unshift, flat)[1](v)[0]


def _map_columns(function: Callable[[Array, Array], Array], family: Family, eta: Array) -> Array:
    def of_index(index: Array) -> Array:
        unit = (jnp.arange(eta.size) == index).astype(eta.dtype)
        return function(solve_fisher(family, eta, unit, jnp.zeros((), eta.dtype))[0], index)

    return jax.lax.map(of_index, jnp.arange(eta.size), batch_size=COLUMNS_AT_ONCE)


def _along_the_diagonal(blocks: Array) -> Array:
    count, size = blocks.shape[:2]
    same = jnp.eye(count, dtype=bool)[:, None, :, None]
    return jnp.where(same, blocks[:, :, None, :], 0).reshape(count * size, count * size)
