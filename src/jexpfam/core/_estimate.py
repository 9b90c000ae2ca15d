"""The result of fitting a family, and its table of parameters."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, first_member, layout_of
from jexpfam.core._standard import unbatched_standard
from jexpfam.core.inputs._batching import broadcast_over, cast_args, map_examples
from jexpfam.core.solvers._fisher import (
    frame_of,
    interior_rank,
    inverse_fisher,
    inverse_fisher_diagonal,
    solve_fisher,
)
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._packing import join
from jexpfam.numerics._report import Report, describe_result, number
from jexpfam.numerics._sizes import COLUMNS_AT_ONCE, MAX_COVARIANCE_SIZE, MAX_DENSE_FISHER
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._status import HasStatus, Status, describe_status
from jexpfam.numerics.tracing._double import compiled, estimated, in_wide_mode
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind

_MAX_LINES = 1000  # of a table


@saved("curvature")
class _Curvature(NamedTuple):
    """A covariance that has not been formed: `F(η̂)⁻¹` of `model`, over the total `weight`."""

    model: Family
    weight: Array


class _FormedWhenRead:
    """The `covariance` field, which may hold a `_Curvature` in place of the matrix."""

    def __set__(self, estimate: "Estimate", value: Any) -> None:
        vars(estimate)["covariance"] = value

    def __get__(self, estimate: "Estimate | None", _: type) -> Array:
        if estimate is None:
            raise AttributeError("covariance")  # tells `dataclass` that there is no default
        held = vars(estimate)["covariance"]
        if not isinstance(held, _Curvature):
            return held
        if (size := estimate.natural_params.shape[-1]) > MAX_COVARIANCE_SIZE:
            raise ValueError(
                f"A covariance is formed for up to {MAX_COVARIANCE_SIZE} parameters, but the "
                f"{estimate.family.name} family has {size}. Use `std_errors`."
            )
        return _formed(inverse_fisher, held, estimate)


class HasCriteria:
    """Gives a fit with `num_params`, `log_likelihood` and `count` its information criteria."""

    num_params: Any
    log_likelihood: Array
    count: Array

    @property
    def aic(self) -> Array:
        """`2 num_params − 2 log_likelihood`; lower is better."""
        return self._penalized(2)

    @property
    def bic(self) -> Array:
        """`num_params · log count − 2 log_likelihood`; lower is better."""
        return self._penalized(backend_of(self.count).xp.log(self.count))

    def _penalized(self, cost: Any) -> Array:
        size, fit = self.num_params, self.log_likelihood
        xp = backend_of(fit).xp if is_concrete(size) else jnp
        return xp.asarray(size).astype(xp.asarray(fit).dtype) * cost - 2 * fit


@saved("Estimate")
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate(HasStatus, HasCriteria):
    """A fitted member of a family. Made outside `jit`, it holds NumPy arrays, in float64.

    Attributes:
        family: The family.
        natural_params: `η̂`, of shape `param_shape`.
        mean_params: `∇A(η̂)`, the data's mean statistic.
        covariance: The asymptotic covariance of `η̂`, `F⁻¹ / Σw`, of shape `param_shape` twice.
            It is the pseudo-inverse for a family that is not minimal, and NaN on the boundary.
            Past 256 parameters it is formed each time that it is read.
        log_likelihood: `Σ w log p(x | η̂)`.
        status: A `Status`, as an integer array.
        num_steps: Newton steps taken; 0 for a closed form.
        count: `Σ w`.
    """

    family: Family
    natural_params: Array
    mean_params: Array
    covariance: Array = _FormedWhenRead()  # type: ignore[assignment]
    log_likelihood: Array  # type: ignore[misc]
    status: Array  # type: ignore[misc]
    num_steps: Array  # type: ignore[misc]
    count: Array  # type: ignore[misc]

    @property
    def std_errors(self) -> Array:
        """The roots of the diagonal of `covariance`, in the shape of `natural_params`."""
        if isinstance(held := vars(self)["covariance"], _Curvature):
            return _formed(inverse_fisher_diagonal, held, self) ** 0.5
        if held.ndim == self.natural_params.ndim:
            return held**0.5
        return held.diagonal(axis1=-2, axis2=-1) ** 0.5

    @property
    def num_params(self) -> Array:
        """The number of free parameters. Those that leave the distribution alone do not count."""
        return jnp.max(map_examples(interior_rank, self.family))

    def summary(self, level: float = 0.95) -> str:
        """A table of the standard parameters, with standard errors and Wald intervals.

        The variance of a parameter `θ(η)` is `∇θᵀ covariance ∇θ`. A family without standard
        parameters shows its natural ones. The result is text, which a notebook shows as a table.

        Examples:
            >>> import jexpfam as jef
            >>> print(jef.fit(jef.families.exponential(), [1.0, 2.0, 2.0, 3.0]).summary())
            Maximum likelihood: exponential
            ...
            rate       0.5        0.25  0.010009  0.989991
            ...
        """
        if not is_concrete(self):
            raise ValueError("A summary is text, so it is made outside `jit`, `vmap` and `grad`.")
        if self.status.ndim:
            raise ValueError(
                "This holds several estimates. Take one with `jax.tree.map(lambda v: v[i], "
                "estimate)`, and call its `summary`."
            )
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, not {level}.")
        # Rows with `args` of their own each have their own `F`, which `covariance` has pooled.
        covariance = self.covariance if self.family.batch_shape else None
        count = self.count if self.converged else np.nan * self.count
        table, notes = _parameter_table(self.family, self.natural_params, count, covariance, level)
        if not self.converged:
            notes = [
                f"WARNING: the fit ended with {describe_status(self.status)}, so it has no errors."
            ]
        facts = [
            ("Observations", number(self.count)),
            ("Log-likelihood", number(self.log_likelihood)),
            ("AIC", number(self.aic)),
            ("BIC", number(self.bic)),
        ]
        return Report.of(f"Maximum likelihood: {self.family.name}", facts, table, notes)

    def __repr__(self) -> str:
        return describe_result(self, "natural_params", "mean_params", "log_likelihood")

    def tree_flatten(self) -> tuple[list[Any], None]:
        return list(vars(self).values()), None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in vars(self).items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        return cls(*children)


def covariance_of(model: Family, eta: Array, count: Array, status: Array) -> Any:
    """What an `Estimate` takes as its `covariance`: the matrix if it is small."""
    held = _Curvature(model, count)
    if model.param_shape > (MAX_DENSE_FISHER,):
        return held
    matrices = _over_members(held, eta, status, inverse_fisher)
    return matrices.reshape(eta.shape + model.param_shape)


def _formed(inverse: Callable[..., Array], held: _Curvature, estimate: Estimate) -> Array:
    function, eta = compiled(bind(_over_members, inverse=inverse)), estimate.natural_params
    return estimated(function, held, eta, estimate.status, like=eta)


def _over_members(
    held: _Curvature, eta: Array, status: Array, inverse: Callable[..., Array]
) -> Array:
    def of_member(family: Family, eta: Array, count: Array, status: Array) -> Array:
        return jnp.where(status == Status.CONVERGED.value, inverse(family, eta) / count, jnp.nan)

    operands = {
        "eta": (eta, held.model.param_shape),
        "count": (held.weight, ()),
        "status": (status, ()),
    }
    return broadcast_over(of_member, cast_args(held.model, eta.dtype), operands)


def _parameter_table(
    family: Family, eta: Array, count: Array, covariance: Array | None, level: float
) -> tuple[list[list[str]], list[str]]:
    """Rows of text under a header, and notes. Without a `covariance` it is `F⁻¹ / count`."""
    with in_wide_mode():
        names = _names(jax.eval_shape(_shown, first_member(family), eta))
    values, errors, is_identified, is_shared = map(
        np.asarray, estimated(_figures, family, eta, count, covariance, like=eta)
    )
    z, errors = NormalDist().inv_cdf((1 + level) / 2), np.where(is_identified, errors, np.nan)
    table = [["", "Estimate", "Std. Error", f"{50 * (1 - level):.4g}%", f"{50 * (1 + level):.4g}%"]]
    for name, value, error in zip(names, values.tolist(), errors.tolist(), strict=False):
        ends = number(value - z * error), number(value + z * error)
        table.append([name, number(value), number(error, 5), *ends])
    notes = {
        f"{len(names) - _MAX_LINES} more parameters are not shown.": len(names) > _MAX_LINES,
        "A parameter without an error is not identified: other values give the same fit.": (
            not is_identified.all()
        ),
        "The standard parameters depend on `args`. These are the first row's.": not is_shared,
    }
    return table, [note for note, applies in notes.items() if applies]


def _shown(family: Family, eta: Array) -> dict[str, Any]:
    """The standard parameters as real arrays, or else the natural ones."""
    if not family.standard:
        parts, _ = jax.tree.flatten_with_path(layout_of(family).unravel(eta))
        return OrderedDict((f"η{jax.tree_util.keystr(path)}", part) for path, part in parts)
    shown: dict[str, Any] = OrderedDict()  # JAX would sort a plain dict
    for name, value in unbatched_standard(cast_args(family, eta.dtype), eta).items():
        is_complex = jnp.iscomplexobj(value)
        shown |= (
            {f"{name}.real": value.real, f"{name}.imag": value.imag}
            if is_complex
            else {name: value}
        )
    return shown


def _names(params: dict[str, Any]) -> list[str]:
    return [
        f"{name}{list(index) or ''}" for name, v in params.items() for index in np.ndindex(v.shape)
    ]


@jax.jit
def _figures(
    family: Family, eta: Array, count: Array, covariance: Array | None
) -> tuple[Array, Array, Array, Array]:
    def flat(family: Family, eta: Array) -> Array:
        return join(list(_shown(family, eta).values()))[:_MAX_LINES]

    first = cast_args(first_member(family), eta.dtype)
    with jax.default_matmul_precision("highest"):
        values, pull = jax.vjp(lambda eta: flat(first, eta), eta)
        is_minimal = interior_rank(first) == eta.size if eta.size <= MAX_DENSE_FISHER else False
        # Far from zero the terms of `JᵀF⁻¹J` cancel, so the member is first moved to zero.
        local, _, to_local = frame_of(first, eta)

        def of_entry(index: Array) -> tuple[Array, Array]:
            (slope,) = pull((jnp.arange(len(values)) == index).astype(eta.dtype))
            moved = to_local(slope.reshape(-1)).reshape(eta.shape)
            solution = solve_fisher(first, local, moved, jnp.zeros((), eta.dtype))[0]
            miss = jnp.abs(unbatched.fisher_product(first, local, solution) - moved)
            is_identified = is_minimal | ~(
                jnp.sum(miss) > epsilon(eta) ** 0.25 * jnp.sum(jnp.abs(moved))
            )
            if covariance is None:
                return jnp.sum(moved * solution) / count, is_identified
            slope = slope.reshape(-1)
            return slope @ covariance.reshape(eta.size, eta.size) @ slope, is_identified

        variances, is_identified = jax.lax.map(
            of_entry, jnp.arange(len(values)), batch_size=COLUMNS_AT_ONCE
        )
        rows = broadcast_over(lambda row: flat(row, eta), cast_args(family, eta.dtype), {})
    is_shared = ~jnp.any(
        jnp.abs(rows - jnp.broadcast_to(values, rows.shape)) > 1e-5 * jnp.abs(rows)
    )
    return values, jnp.sqrt(variances), is_identified, is_shared
