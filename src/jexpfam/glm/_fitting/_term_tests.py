"""Type II tests of whole terms, by refitting without them or from the covariance."""

import functools
from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._fitting._routes import fit_without
from jexpfam.glm._inference._anova import require_testable, warn_if_robust
from jexpfam.glm._inference._identification import stands_in_for_aliased
from jexpfam.glm._inference._new_rows import RowArguments
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import Tabular
from jexpfam.glm._inference._training import training_runner
from jexpfam.glm._inference._wald import flat_estimates, tail_for, wald_statistic
from jexpfam.numerics._arrays import Data
from jexpfam.numerics.solvers._status import Status, warn
from jexpfam.numerics.tracing._static import pytree, static


@pytree
class TermTests(Tabular):
    """A test for each term. For a batch of fits the arrays have its leading axis.

    Attributes:
        df: How many coefficients a term has that are not aliased.
        statistic: `χ²`, or for the F test that over `df`.
        p_values: The upper tail at `statistic`.
        names: The keys of `Fit.terms`.
        test: `"chi2"`, or `"F"` if the dispersion is estimated.
    """

    df: np.ndarray
    statistic: np.ndarray
    p_values: np.ndarray
    names: tuple[str, ...] = static()
    test: str = static()

    def _table(self) -> tuple[str, Any, dict[str, Any]]:
        columns = {"df": self.df, "statistic": self.statistic, "p_value": self.p_values}
        return f"Type II tests of terms ({self.test})", self.names, columns


def term_tests(
    fit: Fit,
    X: Any = None,
    y: Data | None = None,
    *,
    test: str = "lr",
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
) -> TermTests:
    """Test each term given all others but the interactions that contain it, as `car::Anova` does.

    Args:
        fit: A fit whose `terms` are tested. With `test="wald"` it may be a batch.
        X: As for `diagnostics`, like `y`, `weights`, `frequencies` and `offset`.
        test: `"lr"` refits without each term and compares as `anova` does, with the dispersion of
            the whole model. `"wald"` needs no data and uses the fit's covariance, robust or not;
            it is NaN for a term that has or lies in one with `divergent` coefficients, or that
            is collinear with another term.

    Examples:
        >>> from jexpfam import glm
        >>> frame = {"visits": [1, 3, 5, 7], "plan": ["free", "free", "paid", "paid"]}
        >>> tests = glm.term_tests(glm.fit_formula(glm.poisson(), "visits ~ plan", frame), frame)
        >>> tests.names, tests.p_values.round(4).tolist()
        (('plan',), [0.0408])
    """
    if test not in ("lr", "wald"):
        raise ValueError(f'`test` must be "lr" or "wald", not {test!r}.')
    require_testable(fit, "term_tests", likelihood_ratio=test == "lr")
    if not (terms := fit._terms):
        raise ValueError("This model has no terms but the intercept. Test that with `wald_test`.")
    masks = np.array([term.mask for term in terms])
    pairs = []
    for mask, term in zip(masks, terms, strict=True):
        is_higher = [t.factors > term.factors and t.predictor == term.predictor for t in terms]
        pairs.append((mask, masks[is_higher].any(axis=0)))
    if test == "wald":
        chi2, df = _by_wald(fit, pairs)
    elif fit.status.ndim:
        raise ValueError('For a batch of fits use `test="wald"`, or `glm.anova` of two batches.')
    else:
        batch = training_runner(fit, RowArguments(X, y, weights, frequencies, offset)).batch
        warn_if_robust("glm.term_tests", '`test="wald"`', fit)
        chi2, df = _by_likelihood(fit, batch, pairs)
    names = tuple(term.name for term in terms)
    if not fit.status.ndim and (void := [names[i] for i in np.flatnonzero(np.isnan(chi2))]):
        cause = {
            "lr": "a fit without them did not converge",
            "wald": "they diverge, or are collinear with other terms. Use `test='lr'`",
        }
        warn(f"glm.term_tests: the tests of {', '.join(void)} are NaN, since {cause[test]}.")
    statistic, p_values, name = tail_for(fit, np.maximum(chi2, 0), df)
    return TermTests(df, statistic, p_values, names, name)


def _by_wald(fit: Fit, pairs: list[tuple[np.ndarray, np.ndarray]]) -> tuple[Any, Any]:
    """What a term adds to the statistic of the terms that contain it."""
    params, covariance = flat_estimates(fit, "term_tests")
    used = ~np.asarray(fit.aliased).reshape(params.shape)

    def joint(mask: np.ndarray) -> Any:
        if not mask.any():
            return 0
        own = used[..., mask]
        block = covariance[..., mask, :][..., mask]
        block = np.where(own[..., None] & own[..., None, :], block, np.eye(mask.sum()))
        chi2 = wald_statistic(fit, params[..., mask], block, own.sum(axis=-1))
        return np.where(stands_in_for_aliased(fit, mask), np.nan, chi2)

    chi2 = [joint(own | higher) - joint(higher) for own, higher in pairs]
    return np.stack(chi2, -1), np.stack([used[..., own].sum(axis=-1) for own, _ in pairs], -1)


def _by_likelihood(
    fit: Fit, batch: Batch, pairs: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[Any, Any]:
    coefficients, by_deviance = fit._schema.coefficients, fit.auxiliary is None
    by_deviance &= not np.isnan(float(fit.deviance))

    @functools.cache
    def without(mask: tuple[bool, ...]) -> tuple[float, int]:
        """The misfit and the rank."""
        fields, internals, _ = jax.device_get(fit_without(batch, coefficients, mask)[1])
        misfit = fields["deviance"] if by_deviance else -2 * fields["log_likelihood"]
        has_maximum = fields["status"] == Status.CONVERGED or fields["divergent"].any()
        return misfit if has_maximum else np.nan, internals.free[: internals.point.gamma.size].sum()

    small, large = (
        np.array([without(tuple(mask)) for mask in masks])
        for masks in ([own | higher for own, higher in pairs], [higher for _, higher in pairs])
    )
    return (small - large)[:, 0] / float(fit.dispersion), (large - small)[:, 1].astype(int)
