"""Wald tests of linear hypotheses, from a fit's own covariance."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jexpfam.glm._inference._anova import require_testable, upper_tail
from jexpfam.glm._inference._hypotheses import read_hypothesis
from jexpfam.glm._inference._report import Tabular
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import list_names
from jexpfam.numerics._arrays import Data, epsilon
from jexpfam.numerics.solvers._status import warn
from jexpfam.numerics.tracing._static import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WaldTest(Tabular):
    """A joint test of `Q` equations. For a batch of fits the arrays have its leading axis.

    Attributes:
        estimate: `L params − c`, of shape `(Q,)`, which is 0 under the hypothesis.
        std_errors: Those of `estimate`.
        statistic: `χ²`, or for the F test that over `df`.
        p_value: The upper tail at `statistic`.
        df: `Q`.
        test: `"chi2"`, or `"F"` if the dispersion is estimated.
    """

    estimate: np.ndarray
    std_errors: np.ndarray
    statistic: np.ndarray
    p_value: np.ndarray
    df: int = static()
    test: str = static()

    def _table(self) -> tuple[str, list[str], dict[str, Any]]:
        joint = {"statistic": self.statistic, "df": self.df, "p_value": self.p_value}
        columns = {"estimate": self.estimate, "std_error": self.std_errors}
        columns |= {key: np.asarray(value)[..., None] for key, value in joint.items()}
        return f"Joint Wald test ({self.test})", [f"equation {q}" for q in range(self.df)], columns


def wald_test(fit: Fit, hypothesis: Any, *, value: Data = 0.0) -> WaldTest:
    """Test `L params = c` by `χ² = (L params − c)ᵀ (L V Lᵀ)⁻¹ (L params − c)`.

    `V` is the fit's covariance, robust or not. With an estimated dispersion this is an F test, so
    that for one coefficient it always agrees with `Fit.p_values`. An equation in an aliased or
    divergent coefficient gives NaN.

    Args:
        fit: One fit, or a batch.
        hypothesis: `L`, of shape `(Q, params.size)` or one such row. Or equations in `Fit.names`,
            such as `"a = b, 2*c = 1"` or a list of them; one with no `=` is set to 0. With several
            predictors the names are those of the summary, such as `"mean: x"`.
        value: Added to `c`: one number, or one for each equation.

    Examples:
        >>> from jexpfam import glm
        >>> model = glm.fit(glm.poisson(), [[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> round(float(glm.wald_test(model, "x0 = 1").p_value), 4)
        0.8644
    """
    params, covariance = flat_estimates(fit, "wald_test")
    rows, target = read_hypothesis(fit, hypothesis, value)
    lost = np.asarray(fit.aliased) | np.asarray(fit.divergent)
    is_void = lost.reshape(params.shape) @ (rows != 0).T
    unknown = np.isnan(np.diagonal(covariance, axis1=-2, axis2=-1)) @ (rows != 0).T
    estimate = np.where(is_void, np.nan, params @ rows.T - target)
    variance = np.where(unknown[..., None], np.nan, rows @ np.nan_to_num(covariance) @ rows.T)
    if not fit.status.ndim and is_void.any():
        names = list_names(fit, lost & rows.any(axis=0).reshape(lost.shape))
        warn(f"glm.wald_test: the test is NaN, since {names} are aliased or divergent.")
    chi2 = wald_statistic(fit, estimate, variance, len(rows))
    statistic, p_value, test = tail_for(fit, chi2, len(rows))
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(np.diagonal(variance, axis1=-2, axis2=-1))
    return WaldTest(estimate, errors, statistic, p_value, len(rows), test)


def flat_estimates(fit: Fit, caller: str) -> tuple[np.ndarray, np.ndarray]:
    """The flattened `params` and their covariance, with all the digits that are known."""
    require_testable(fit, caller)
    fit._require_covariance(caller)
    params, covariance = (fit._precise.unrounded(v) for v in (fit.params, fit.covariance))
    return np.asarray(params, float).reshape(*fit.status.shape, -1), np.asarray(covariance, float)


def wald_statistic(fit: Fit, estimate: np.ndarray, variance: np.ndarray, df: Any) -> np.ndarray:
    """`estimateᵀ variance⁻¹ estimate`; NaN, with a warning, where `variance` is singular."""
    is_known = np.isfinite(variance).all(axis=(-2, -1)) & np.isfinite(estimate).all(axis=-1)
    variance = np.where(is_known[..., None, None], variance, np.eye(estimate.shape[-1]))
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.diagonal(variance, axis1=-2, axis2=-1) ** -0.5
        unit = variance * scale[..., None] * scale[..., None, :]
        sizes, axes = np.linalg.eigh(np.where(np.isfinite(unit), unit, 0))
        chi2 = (((estimate * scale)[..., None] * axes).sum(axis=-2) ** 2 / sizes).sum(axis=-1)
    is_singular = sizes[..., 0] < 8 * epsilon(fit._precise.unrounded(fit.covariance))
    if (clusters := fit._internals.num_clusters) is not None:
        # The scores of G clusters sum to zero, so their rank is under G.
        is_singular |= df >= np.asarray(clusters).max(axis=-1)
    if (is_singular & is_known).any():
        warn(
            "A Wald test is NaN, since the covariance of what it tests is singular: there are too "
            "few clusters for so many coefficients, or they are too close to collinear."
        )
    return np.where(is_known & ~is_singular, chi2, np.nan)


def tail_for(fit: Fit, chi2: np.ndarray, df: Any) -> tuple[Any, Any, str]:
    """The statistic, the p-value and the name of the test that suits the fit's dispersion."""
    test, spare = "F" if fit.response.estimate_dispersion else "chi2", np.asarray(fit.df_residual)
    spare = spare.reshape(spare.shape + (1,) * (np.ndim(chi2) - spare.ndim))
    with np.errstate(invalid="ignore"):
        return *upper_tail(chi2, np.asarray(df), spare.astype(float), test), test
