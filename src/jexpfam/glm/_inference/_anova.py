"""Tests between nested fits."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from jexpfam.glm._inference._report import Report, number
from jexpfam.glm._inference._result import Fit
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._static import static
from jexpfam.numerics._status import describe_status, is_concrete

_HEADINGS = {
    "df_residual": "Resid. Df",
    "deviance": "Resid. Dev",
    "log_likelihood": "Log-lik.",
    "df": "Df",
    "statistic": "{test}",
    "p_values": "Pr(>{test})",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Anova:
    """An analysis of deviance, with an entry for each fit. Each is tested against the one before.

    Attributes:
        df_residual: Of each fit.
        deviance: Of each fit.
        log_likelihood: Of each fit.
        df: How many coefficients the two fits differ by. The first entry is NaN, as below.
        statistic: The likelihood ratio `χ²` over the dispersion, or for the F test that over `df`.
        p_values: The upper tail at `statistic`.
        test: `"chi2"` or `"F"`.
    """

    df_residual: np.ndarray
    deviance: np.ndarray
    log_likelihood: np.ndarray
    df: np.ndarray
    statistic: np.ndarray
    p_values: np.ndarray
    test: str = static()

    def summary(self) -> Report:
        """The table, as a string that a notebook renders."""
        keys = [key for key in _HEADINGS if not np.isnan(getattr(self, key)).all()]
        table = [["Fit", *(_HEADINGS[key].format(test=self.test) for key in keys)]]
        for i in range(len(self.df)):
            table.append([str(i), *(number(getattr(self, key)[i], blank="") for key in keys)])
        return Report.of("Analysis of deviance", [], table)

    def to_frame(self) -> Any:
        """The table as a pandas data frame."""
        import pandas

        return pandas.DataFrame({key: getattr(self, key) for key in _HEADINGS})

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def anova(*fits: Fit, test: str | None = None) -> Anova:
    """Test each fit against the one before it. They must be nested, and made on the same rows.

    A fixed dispersion gives the likelihood-ratio test, and an estimated one the F test, with the
    dispersion of the largest model. With an estimated `θ`, or where there is no deviance, the
    log-likelihoods are compared. The tests trust the model's variance, whatever `cov_type` was.

    Args:
        *fits: Two or more, usually from the smallest model to the largest.
        test: `"chi2"` asks for the likelihood-ratio test even if the dispersion is estimated.

    Raises:
        ValueError: If a fit is penalised or did not converge, or if the fits visibly differ in
            their rows or response, or are not nested.

    Examples:
        >>> from jexpfam import glm
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> small, large = glm.fit(glm.poisson(), [[]] * 4, y), glm.fit(glm.poisson(), X, y)
        >>> round(float(glm.anova(small, large).p_values[1]), 4)
        0.0408
    """
    from scipy import special  # which JAX requires; its own incomplete beta fails at large df

    if len(fits) < 2:
        raise ValueError("`anova` compares two or more nested fits, as in `anova(small, large)`.")
    for index, fit in enumerate(fits):
        _require_testable(index, fit)
    for (i, first), (j, second) in itertools.combinations(enumerate(fits), 2):
        if difference := _difference(first, second):
            raise ValueError(f"Fits {i} and {j} cannot be compared: they have {difference}.")
    is_estimated = fits[0].response.estimate_dispersion
    if test not in (None, "chi2", "F") or (test == "F" and not is_estimated):
        raise ValueError(
            f'`test` must be "chi2", or "F" for an estimated dispersion; not {test!r}.'
        )
    test = test or ("F" if is_estimated else "chi2")

    df_residual, deviance, log_likelihood, dispersion = (
        np.array([float(getattr(fit, name)) for fit in fits])
        for name in ("df_residual", "deviance", "log_likelihood", "dispersion")
    )
    by_likelihood = fits[0].auxiliary is not None or np.isnan(deviance).any()
    misfit = -2 * log_likelihood if by_likelihood else deviance
    # Not from `df_residual`, which in float32 loses the rank beside a large count.
    added = np.diff([float(np.sum(fit._internals.free)) for fit in fits], prepend=np.nan)
    gain = -np.diff(misfit, prepend=np.nan) * np.sign(added)
    rounding = _tolerance(*fits) * np.max(np.abs(misfit))
    for i in np.flatnonzero((added == 0) | (gain < -rounding)).tolist():
        reason = "they are equally large" if added[i] == 0 else "the larger one fits worse"
        raise ValueError(f"Fits {i - 1} and {i} are not nested: {reason}. Compare them by `aic`.")

    largest, df = np.argmin(df_residual), np.abs(added)
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has dispersion 0
        statistic = np.maximum(gain, 0) / dispersion[largest] / (df if test == "F" else 1)
    if test == "F":
        p_values = special.fdtrc(df, df_residual[largest], statistic)
    else:
        p_values = special.chdtrc(df, statistic)
    return Anova(df_residual, deviance, log_likelihood, df, statistic, p_values, test)


def _require_testable(index: int, fit: Fit) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"`anova` takes fits as separate arguments, not a {type(fit).__name__}.")
    if not is_concrete(fit.status) or fit.status.ndim:
        raise ValueError("`anova` takes single fits, outside `jit`. Pick one of many as `fit[i]`.")
    if not fit.converged:
        raise ValueError(
            f"Fit {index} has status {describe_status(fit.status)}: it did not converge, so no "
            "test holds."
        )
    if fit.is_penalized or fit._internals.firth:
        raise ValueError(
            f"Fit {index} is penalised, so no classical test holds. Use cross-validation instead."
        )


def _tolerance(*fits: Fit) -> float:
    return max(epsilon(fit.params) for fit in fits) ** 0.6


def _difference(a: Fit, b: Fit) -> str | None:
    """What shows that two fits were not made on the same rows with the same response."""
    kinds = [
        (r.name, r.link, r.estimate_dispersion, r.predictor_shape, r._recipe.estimates_arg)
        for r in (a.response, b.response)
    ]
    if kinds[0] != kinds[1]:
        return f"different responses, {a.response} and {b.response}"

    def differ(first: Any, second: Any, scale: Any = 0) -> bool:
        tolerance = 16 * _tolerance(a, b)
        return not np.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)

    counts = float(a.num_observations), float(b.num_observations)
    if abs(counts[0] - counts[1]) > min(0.5, _tolerance(a, b) * counts[0]):
        return f"different rows, {number(counts[0])} and {number(counts[1])} observations"
    if a.auxiliary is not None:
        return None
    for args in zip(a.response.family.args, b.response.family.args, strict=False):
        if (min(map(np.ndim, args)) and np.shape(args[0]) != np.shape(args[1])) or differ(*args):
            return "responses with different fixed quantities, such as `trials` or `theta`"
    # These depend on `y` and the weights, and not on the columns.
    if not a.response.estimate_dispersion and not np.isnan(a.deviance + a.log_likelihood):
        saturated = [float(fit.log_likelihood) + float(fit.deviance) / 2 for fit in (a, b)]
        if differ(saturated[0], saturated[1], abs(float(a.log_likelihood))):
            return "different saturated likelihoods, so `y` or the weights differ"
    nulls = {(fit._internals.layout.intercept, fit._internals.has_offset) for fit in (a, b)}
    if len(nulls) == 1 and differ(a.null_deviance, b.null_deviance):
        return "different null deviances, so `y`, the weights or the offset differ"
    return None
