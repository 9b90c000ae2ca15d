"""What the data of a fit say nothing about: divergent parameters, and new rows that rely on them.

On the boundary, the information about some parameters falls by a constant factor with each step,
while that about the others has settled. The divergent ones are those whose variance still grew.

The likelihood is flat along some directions of the coefficients: exactly for aliased ones, and in
the limit for divergent ones. A prediction that moves along such a direction is no estimate. One
random combination of the directions, called a probe, finds all those rows.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._data._running import Runner, sum_rows
from jexpfam.glm._data._sources import Largest
from jexpfam.glm._inference._estimates import Estimates
from jexpfam.glm._inference._predict import predict_rows
from jexpfam.glm._inference._summary import list_names
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._basis import View, column_squares, weighted_gram
from jexpfam.glm._solving._iterate import Iterate, information
from jexpfam.glm._solving._solver import Optimum
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._factor import factorize, least_lift
from jexpfam.numerics.solvers._status import warn
from jexpfam.numerics.tracing._jax_version import is_concrete

GROWTH = 1.03
# A probe is built to move a predictor by about 1. Less than these counts as no movement: the first
# for aliased coefficients, and the second for divergent ones.
_ROUNDING, _LEAK = 1e-5, 1e-3
_FAULTS = {
    "aliased": (
        "no training row is like them, as for an empty cell. They depend on the aliased "
        "coefficients of {} being set to 0"
    ),
    "divergent": "they depend on the coefficients of {}, which have no finite estimate",
}


def divergent_parameters(likelihood: Likelihood, optimum: Optimum, runs_off: Array) -> Array:
    """A mask of the flattened `beta` and the auxiliary parameters; all false unless `runs_off`."""
    point, free, hessians = optimum.point, optimum.free, optimum.hessians
    backend = backend_of(point.gamma)
    xp, none = backend.xp, backend.xp.zeros_like(free)
    if hessians is None:
        return none

    def variances(packed: Array) -> Array:
        """From a Hessian whose extra last row holds the lift of its diagonal."""
        root = factorize(packed[:-1], free, packed[-1, 0]).inverse_root() * free[None]
        rows = point.rows_for_beta(root), point.rows_for_auxiliary(likelihood, root)
        return (xp.concatenate(rows) ** 2).sum(axis=1)

    def still_growing() -> Array:
        # A little is added to each diagonal. Where the information has rounded to zero, that alone
        # sets the variance, so the later Hessian gets less of it and still shows growth.
        lifts = np.outer([16, 4], np.full(len(free), least_lift(hessians[0])))
        packed = xp.concatenate(
            [xp.stack(hessians), lifts[:, None].astype(hessians[0].dtype)], axis=1
        )
        before, after = backend.map(variances, packed)
        return free & ~(after <= GROWTH * before) & runs_off

    return backend.cond_any(runs_off, still_growing, lambda: none)


def count_exact_rows(batch: Batch, point: Iterate, dispersion: Array, count: Array) -> Array:
    """The observations in which an outcome has become certain or impossible."""
    xp, size = batch.backend.xp, point.gamma.shape[1]
    expected = xp.moveaxis(point.derivatives(batch)[1].expected[:size, :size], -1, 0)
    least = abs(xp.linalg.eigvalsh(xp.nan_to_num(expected))).min(axis=1)
    return xp.where(least < least_information(point, dispersion, count), batch.repeats(), 0).sum()


def least_information(point: Iterate, dispersion: Any, count: Any) -> Any:
    """A row with less information than this has none in the limit, where the solver stops short."""
    eps, xp = float(np.finfo(point.gamma.dtype).eps), backend_of(count).xp
    return xp.maximum(eps**0.5, 4 * eps**0.75 * xp.sqrt(count)) * dispersion


def with_probes(fit: Any, run: Runner) -> Any:
    """The fit with its probes. A batch gets that of its first member's aliased columns."""
    if not np.count_nonzero(fit.aliased) and not np.count_nonzero(fit.divergent):
        return fit
    probes = _find_probes(fit[0] if fit.status.ndim else fit, run)
    if fit.status.ndim:
        probes.pop("divergent", None)
    schema = dataclasses.replace(fit._schema, probes=probes)
    return dataclasses.replace(fit, _schema=schema) if probes else fit


def with_rough_probe(fit: Any) -> Any:
    """For a fit that lacks a probe of its divergent coefficients, one that moves each of them."""
    divergent = np.asarray(fit.divergent)
    if "divergent" in fit._schema.probes or not divergent.any():
        return fit
    probe = divergent * _generic(divergent.size).reshape(divergent.shape) / _LEAK
    schema = dataclasses.replace(fit._schema, probes=fit._schema.probes | {"divergent": probe})
    return dataclasses.replace(fit, _schema=schema)


def _find_probes(fit: Estimates, run: Runner) -> dict[str, np.ndarray]:
    """A probe for each kind of fault, shaped like `params`. It moves a row at fault by over 1."""
    coefficients = fit._schema.coefficients
    masks: Any = map(np.asarray, (fit.aliased, fit.divergent))
    aliased, divergent = (coefficients.from_params(mask).copy() for mask in masks)
    if coefficients.is_wide:
        return {}
    point = jax.device_get(fit._internals.point)
    probes: dict[str, Any] = {}
    weight, *sums = jax.device_get(sum_rows(run, _moments, point))
    squares, gram, hessian = (values / weight for values in sums)
    basis, sizes = point.basis, np.sqrt(np.where(squares > 0, squares, 1))
    # Leaves out redundant predictors, which affect no prediction.
    aliased = aliased & basis.aliased[:, None]
    if aliased.any():
        probe = aliased * _generic(len(aliased))[:, None] / sizes
        # Subtract the fit by the other columns, so that the probe moves no training row.
        products = np.asarray(sum_rows(run, _products, point, probe)) / weight
        usable = coefficients.free & ~basis.aliased[:, None]
        probe = probe - basis.expand(_least_squares(gram, products, usable))
        residual = float(sum_rows(run, _largest_movement, probe).value)
        probe = np.where(abs(probe) * sizes > 1e-4 * _ROUNDING, probe, 0)
        probes["aliased"] = probe / max(_ROUNDING, 16 * residual)
    if divergent.any():
        least = least_information(point, float(fit.dispersion), float(fit.num_observations))
        flat = _flattest(point, np.asarray(fit._internals.free), gram, hessian, least)
        probe = basis.expand(point.coefficients(flat))
        if not fit.response._has_intercept:
            divergent[0], probe[0] = True, probe[0] - flat[probe.size :].mean()
        probes["divergent"] = divergent * probe / _LEAK
    # Thresholds move as an intercept would, so their probe has a row for one.
    has_first_row = coefficients.intercept or not fit.response._has_intercept
    layout = dataclasses.replace(coefficients, intercept=has_first_row)
    return {kind: np.asarray(layout.to_params(probe)) for kind, probe in probes.items()}


def probe_of(fit: Estimates, kind: str) -> tuple[CoefficientMap, Any]:
    """A probe, and the layout of its coefficients."""
    coefficients, probe = fit._schema.coefficients, fit._schema.probes[kind]
    return dataclasses.replace(coefficients, intercept=len(probe) > max(coefficients.widths)), probe


def _generic(size: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(1, 2, size)


def _moments(batch: Batch, point: Iterate) -> tuple[Array, ...]:
    """Sums of the weights and the squared columns, and in the basis of `x xᵀ` and the Hessian."""
    in_basis = weighted_gram(batch, point.basis), information(batch, point)
    return batch.weights_or_ones().sum(), column_squares(batch), *in_basis


def _products(batch: Batch, point: Iterate, beta: Array) -> Array:
    """`Σ w x (x·beta)`, with the first `x` in the basis."""
    return View(batch, point.basis).pull_back(batch.weigh(View(batch).product(beta)))


def _least_squares(gram: np.ndarray, products: np.ndarray, usable: np.ndarray) -> Any:
    """Solve the normal equations of each predictor in the columns that are `usable` for it."""
    gamma = np.zeros(products.shape)
    for k, own in enumerate(usable.T):
        scale = np.diagonal(gram)[own] ** -0.5
        unit = gram[own][:, own] * scale * scale[:, None]
        gamma[own, k] = scale * np.linalg.lstsq(unit, scale * products[own, k])[0]
    return gamma


def _largest_movement(batch: Batch, beta: Array) -> Largest:
    return Largest(abs(View(batch).product(beta) * (batch.weights_or_ones() != 0)[None]).max())


def _flattest(point: Iterate, free: Any, gram: Any, hessian: Any, least: float) -> Any:
    """A combination of the directions in which a row has less information than `least`."""
    metric, size = np.eye(len(free)), point.gamma.size
    metric[:size, :size] = np.kron(gram, np.eye(point.gamma.shape[1]))
    scale = np.diagonal(metric)[free] ** -0.5
    lengths, axes = np.linalg.eigh(metric[free][:, free] * scale * scale[:, None])
    units = scale[:, None] * axes / np.sqrt(np.maximum(lengths, 1e-15))
    values, vectors = np.linalg.eigh(units.T @ np.nan_to_num(hessian[free][:, free]) @ units)
    chosen, flat = abs(values) <= np.maximum(least, abs(values).min()), np.zeros(len(free))
    flat[free] = units @ vectors[:, chosen] @ _generic(chosen.sum())
    return flat


def movements(fit: Estimates, design: Design, kind: str) -> Any:
    """How far a probe moves each row's predictors, of shape `(N, K)`."""
    z = predict_rows(fit.response, *probe_of(fit, kind), design, None, "linear")
    return np.asarray(z).reshape(len(z), -1) if is_concrete(z) else np.zeros((len(z), 1))


def identified_rows(fit: Estimates, design: Design, kept: Any) -> np.ndarray | None:
    """`kept`, less the rows that are no estimates, of which this warns."""
    for kind in fit._schema.probes:
        at_fault = (abs(movements(fit, design, kind)) > 1).any(axis=1) & (kept is None or kept)
        if at_fault.any():
            warn(
                f"The data do not identify the predictions for {at_fault.sum()} of these rows, the "
                f"first of which is row {at_fault.argmax()}: "
                f"{_FAULTS[kind].format(list_names(fit, getattr(fit, kind)))}."
            )
            kept = ~at_fault & (kept is None or kept)
    return kept


def stands_in_for_aliased(fit: Estimates, mask: np.ndarray) -> np.ndarray:
    """Whether an aliased column outside a mask of the flattened `params` may depend on it.

    Setting the masked coefficients to 0 then drops that column too, which tests something else.
    """
    aliased = np.asarray(fit.aliased).reshape(*fit.status.shape, -1)
    involved = np.ones(len(mask), bool)  # for all that a fit without probes knows
    if "aliased" in fit._schema.probes:
        involved = fit._schema.probes["aliased"].ravel()[-len(mask) :] != 0
    # A column is aliased for those that come before it.
    precedes = np.logical_or.accumulate((aliased & ~mask)[..., ::-1], axis=-1)[..., ::-1]
    return (mask & involved & ~aliased & precedes).any(axis=-1)
