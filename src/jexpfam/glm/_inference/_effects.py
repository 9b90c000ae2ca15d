"""Average effects of variables on the mean, with errors by the delta method."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.inputs._rows import as_weights, check_weights
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._design import check_design, read_numbers
from jexpfam.glm._data._inputs import read_design
from jexpfam.glm._data._running import OnHost
from jexpfam.glm._data._sources import HostRows, Source
from jexpfam.glm._inference._anova import has_maximum
from jexpfam.glm._inference._identification import movements, probe_of, with_rough_probe
from jexpfam.glm._inference._new_rows import Change, RowArguments
from jexpfam.glm._inference._predict import runner_for_new_rows, with_blank_outcomes
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import Tabular
from jexpfam.glm._inference._tails import two_sided_tail
from jexpfam.glm._inference._training import require_one_fit
from jexpfam.glm._responses._calculus import extend, mean_at
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics.solvers._status import warn
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import pytree, static


@pytree
class MarginalEffects(Tabular):
    """An entry for each of `names`, followed by the axes of one prediction, such as classes.

    Attributes:
        estimate: The mean slope of the prediction, or for a level its mean change.
        std_errors: By the delta method; NaN for a fit with a penalty or with no covariance.
        p_values: Two-sided, as those of the fit.
        names: A variable, or a factor's level as in `"g[T.b]"`.
    """

    estimate: np.ndarray
    std_errors: np.ndarray
    p_values: np.ndarray
    names: tuple[str, ...] = static()
    _outcomes: tuple[str, ...] = static()

    def _table(self) -> tuple[str, Any, dict[str, Any]]:
        labels = [f"{outcome}: {name}" for name in self.names for outcome in self._outcomes]
        columns = {
            "estimate": self.estimate,
            "std_error": self.std_errors,
            "p_value": self.p_values,
        }
        columns = {key: values.ravel() for key, values in columns.items()}
        return "Average marginal effects", labels or self.names, columns


def marginal_effects(
    fit: Fit, X: Any, *, frequencies: Data | None = None, offset: Data | None = None
) -> MarginalEffects:
    """How the prediction `μ` changes with each variable, on average over the rows of `X`.

    For a number that is the mean of `∂μ/∂x`, through every transform, spline and interaction of a
    formula. For a factor it is the mean of `μ(level) − μ(reference)`, with all rows set to each.
    A step such as `I(x > 0)` counts as a factor of its own. Without a formula each column is a
    number. An effect that the data do not identify is NaN.

    Args:
        fit: One fit.
        X: Any rows, as for `Fit.predict`; usually those of the fit.
        frequencies: What each row counts for in the mean. A formula reads its named column.
            The rows of a fit that had an array of them need it again.
        offset: As for `Fit.predict`.

    Examples:
        >>> from jexpfam import glm
        >>> frame = {"visits": [1, 3, 5, 7], "plan": ["free", "free", "paid", "paid"]}
        >>> model = glm.fit_formula(glm.poisson(), "visits ~ plan", frame)
        >>> effects = glm.marginal_effects(model, frame)
        >>> effects.names, effects.estimate.round(6).tolist()
        (('plan[T.paid]',), [4.0])
    """
    require_one_fit(fit, "marginal_effects")
    if not is_concrete(fit.status) or not has_maximum(fit):
        raise ValueError("`marginal_effects` takes a fit that has converged, outside `jit`.")
    fit = with_rough_probe(fit)
    given, encoding = RowArguments(X, frequencies=frequencies, offset=offset), fit._schema.encoding
    if encoding is None:
        base = fit._schema.read(fit.response, given)
        found = _of_columns(fit, rows := _batch(fit, base, base))
    else:
        require_aligned(**vars(given))
        base, changes = encoding.changes(fit.response, given)
        found = _of_changes(fit, base, rows := _batch(fit, base, base), changes)
    if frequencies is None and fit._schema.num_repeated == len(rows.y):
        raise ValueError(
            "This model was fitted to as many rows with an array of `frequencies`, so pass it here "
            "too. Ones count each row once."
        )
    if not (results := list(found)):
        raise ValueError("This model has no variables, so there are no effects.")
    names, estimates, gradients, faults = zip(*results, strict=True)
    covariance = fit._internals.covariance
    gradient, estimate = np.stack(gradients), np.stack(estimates)
    if covariance is None or fit.is_penalized:
        covariance = np.full((gradient.shape[-1],) * 2, np.nan)  # type: ignore[assignment]
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.sum(gradient @ np.asarray(covariance, float) * gradient, axis=-1))
        for kind, what in (("aliased", "effects"), ("divergent", "standard errors")):
            if (void := np.array([kind in kinds for kinds in faults])).any():
                errors[void] = np.nan
                estimate[void & (kind == "aliased")] = np.nan
                warn(
                    f"glm.marginal_effects: the {what} of {', '.join(np.array(names)[void])} are "
                    f"NaN. They depend on {kind} coefficients, which the data do not identify."
                )
        df: Any = np.asarray(fit._test_df, float)
        p_values = np.asarray(two_sided_tail(estimate / errors, df + 0 * estimate))
    outcomes = range(estimate[0].size if estimate.ndim > 1 else 0)
    classes = (encoding and encoding.classes) or ()
    labels = tuple(map(str, classes if len(classes) == len(outcomes) else outcomes))
    return MarginalEffects(estimate, errors, p_values, names, labels)


# The name, the effect, its gradient in the flat vector, and the kinds of probe that move it.
_Effect = tuple[str, np.ndarray, np.ndarray, list[str]]


def _batch(fit: Fit, rows: RowArguments, base: RowArguments) -> Batch:
    """`rows` on the host, with frequencies that sum to 1."""
    coefficients = fit._schema.coefficients
    design = read_design(fit.response, rows.X, coefficients.intercept)[0]
    likelihood, design, offset = jax.device_get((fit.response, design, rows.offset))
    run = runner_for_new_rows(likelihood, design, offset, "response", None)
    shares = np.ones(design.shape[0])
    if base.frequencies is not None:
        given = read_numbers("frequencies", base.frequencies)
        check_weights(as_weights(given, len(shares), "frequencies"), "frequencies")
        shares = shares * np.asarray(given)
    for mask in (base.kept, base.weights):
        shares = shares if mask is None else shares * (mask != 0)
    check_design(design, shares != 0)
    return run.batch.replace(frequencies=shares / shares.sum())


def _of_columns(fit: Fit, batch: Batch) -> Iterator[_Effect]:
    if len(fit._schema.coefficients.widths) > 1:
        raise ValueError(
            "With a design for each predictor, nothing says which columns are the same variable. "
            'Fit a formula such as "y ~ x | x + z".'
        )
    for column, name in enumerate(fit.names[fit._schema.coefficients.intercept :]):
        yield name, *_slope(fit, batch, np.array([column]), np.ones((len(batch.y), 1)), 0)


def _of_changes(
    fit: Fit, base: RowArguments, unchanged: Batch, changes: Iterator[Change]
) -> Iterator[_Effect]:
    for name, low, high, width in changes:
        before, after = (_batch(fit, rows, base) for rows in (low, high))
        if width is None:
            means = [_average(fit, batch, None) for batch in (before, after)]
            faults, used = [], before.weights_or_ones() != 0
            for kind in fit._schema.probes:
                first, second = (movements(fit, batch.design, kind) for batch in (before, after))
                faults += [kind] * bool((abs(second - first)[used] > 1).any())
            yield name, means[1][0] - means[0][0], means[1][1] - means[0][1], faults
            continue
        slopes = (after.design._dense() - before.design._dense()) / width[:, None]
        shift = 0 if before.offset is None else (after.offset - before.offset) / width[:, None]  # type: ignore[operator]
        columns = np.flatnonzero(slopes.any(axis=0))
        yield name, *_slope(fit, unchanged, columns, slopes[:, columns], shift)


def _slope(
    fit: Fit, batch: Batch, columns: np.ndarray, slopes: Any, shift: Any
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The mean slope in a variable that moves `columns` by `slopes` and the offset by `shift`."""
    faults, used = [], batch.weights_or_ones() != 0
    for kind in fit._schema.probes:
        part = CoefficientMap.from_params(*probe_of(fit, kind))[1 + columns]
        faults += [kind] * bool((abs(slopes @ part) > 1e-4 * abs(slopes) @ abs(part))[used].any())
    return *_average(fit, batch, (1 + columns, slopes, shift)), faults


def _average(fit: Fit, batch: Batch, along: Any) -> tuple[np.ndarray, np.ndarray]:
    return OnHost(HostRows(batch))(_with_gradient, fit._internals.point, along)


def _with_gradient(source: Source, point: Iterate, along: Any) -> tuple[Any, Any]:
    """The mean prediction, or its mean slope `along` a variable; and the gradient of that."""
    view, z = point.on(source.whole())
    batch, size = with_blank_outcomes(view.batch, z), len(z) + point.num_auxiliary
    change = np.zeros_like(z) if along is None else (along[1] @ point.beta[along[0]] + along[2]).T
    level, slope = batch.map_rows(_of_row, z, change)
    values, jacobian = map(batch.weigh, level if along is None else slope)
    gradient = np.zeros((*values.shape[:-1], len(point.vector)))
    for index in np.ndindex(values.shape[:-1]):
        gradient[index] = view.gradient(jacobian[index][:size])
        if along is not None:
            direct: Any = np.zeros_like(point.gamma)
            direct[along[0]] = (batch.weigh(level[1][index][: len(z)]) @ along[1]).T
            gradient[index] += point.flat(point.basis.pull_back(direct))
    return values.sum(axis=-1), gradient


def _of_row(likelihood: Likelihood, z: Array, change: Array, _: Any) -> Any:
    """The prediction and its Jacobian, and the derivatives of both along `change`."""

    mean, values = functools.partial(mean_at, likelihood), extend(likelihood, z)
    change = jnp.pad(change, (0, len(values) - len(z)))
    return jax.jvp(lambda v: (mean(v), jax.jacfwd(mean)(v)), (values,), (change,))
