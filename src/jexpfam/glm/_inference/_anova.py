"""Tests between nested fits."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import Tabular
from jexpfam.numerics._report import Report, number
from jexpfam.numerics.solvers._status import Status, describe_status, warn
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import pytree, static

_HEADINGS = {
    "df_residual": "Resid. Df",
    "deviance": "Resid. Dev",
    "log_likelihood": "Log-lik.",
    "df": "Df",
    "statistic": "{test}",
    "p_values": "Pr(>{test})",
}


@pytree
class Anova(Tabular):
    """An analysis of deviance, with an entry for each fit. Each is tested against the one before.

    For batches of fits every array has a leading axis of responses, and the models on the last.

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
        title = "Analysis of deviance"
        if self.df.ndim > 1:
            return Report.of(title, [], [[f"Tests of shape {self.df.shape}; see `to_frame()`."]])
        keys = [key for key in _HEADINGS if not np.isnan(getattr(self, key)).all()]
        table = [["Fit", *(_HEADINGS[key].format(test=self.test) for key in keys)]]
        for i in range(len(self.df)):
            table.append([str(i), *(number(getattr(self, key)[i], blank="") for key in keys)])
        return Report.of(title, [], table)

    def to_frame(self) -> Any:
        """The table as a pandas data frame, indexed by any `response` and then the `model`."""
        import pandas

        frame = pandas.DataFrame({key: getattr(self, key).ravel() for key in _HEADINGS})
        if self.df.ndim > 1:
            ranges = range(self.df[..., 0].size), range(self.df.shape[-1])
            frame.index = pandas.MultiIndex.from_product(ranges, names=("response", "model"))
        return frame


def anova(*fits: Fit, test: str | None = None) -> Anova:
    """Test each fit against the one before it. They must be nested, and made on the same rows.

    A fixed dispersion gives the likelihood-ratio test, and an estimated one the F test, with the
    dispersion of the largest model. A `moderated_theta` gives an F test too. With an estimated `θ`,
    or where there is no deviance, the log-likelihoods are compared.

    The tests trust the model's variance, so a robust `cov_type` gets
    a warning. A fit with `divergent` coefficients is tested at the limit of its likelihood.

    Args:
        *fits: Two or more, usually from the smallest model to the largest. Results of `fit_many`
            give a test for each response, which is NaN for one whose fit failed.
        test: `"chi2"` asks for the likelihood-ratio test even if the dispersion is estimated.

    Raises:
        ValueError: If a fit is penalised or a single one did not converge, or if the fits visibly
            differ in their rows or response, or are not nested.

    Examples:
        >>> from jexpfam import glm
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> small, large = glm.fit(glm.poisson(), [[]] * 4, y), glm.fit(glm.poisson(), X, y)
        >>> round(float(glm.anova(small, large).p_values[1]), 4)
        0.0408
    """
    if len(fits) < 2:
        raise ValueError("`anova` compares two or more nested fits, as in `anova(small, large)`.")
    for index, fit in enumerate(fits):
        require_testable(fit, "anova", f"Fit {index}", likelihood_ratio=True)
    if len(shapes := {fit.status.shape for fit in fits}) > 1:
        raise ValueError(f"The fits hold different numbers of responses: {sorted(shapes)}.")
    is_estimated = not fits[0]._has_exact_variance
    if test not in (None, "chi2", "F") or (test == "F" and not is_estimated):
        raise ValueError(
            f'`test` must be "chi2", or "F" for an estimated dispersion; not {test!r}.'
        )
    test = test or ("F" if is_estimated else "chi2")
    usable = np.stack([has_maximum(fit) for fit in fits], axis=-1)
    df_residual, deviance, log_likelihood, dispersion, spare = (
        np.where(usable, np.stack([_figure(fit, name) for fit in fits], axis=-1), np.nan)
        for name in ("df_residual", "deviance", "log_likelihood", "dispersion", "_test_df")
    )
    by_likelihood = (usable & np.isnan(deviance)).any(axis=-1, keepdims=True)
    by_likelihood |= fits[0].auxiliary is not None
    misfit = np.where(by_likelihood, -2 * log_likelihood, deviance)
    # `df_residual` is a count less the rank, and in float32 a large count rounds the rank away.
    ranks = np.stack([np.asarray(fit._internals.free).sum(axis=-1) for fit in fits], axis=-1)
    largest = ranks.argmax(axis=-1)[..., None]
    dispersion, spare = (np.take_along_axis(v, largest, -1) for v in (dispersion, spare))
    added = np.diff(np.where(usable, ranks, np.nan), prepend=np.nan)
    gain = -np.diff(misfit, prepend=np.nan) * np.sign(added)
    rounding = _tolerance(*fits) * (np.fmax.reduce(abs(misfit), -1) + dispersion[..., 0])

    for i, j in itertools.combinations(range(len(fits)), 2):
        faults = [
            (f"cannot be compared: they have {what}.", where)
            for what, where in _differences(fits[i], fits[j])
        ]
        if j == i + 1:
            nested = "are not nested: {}. Compare them by `aic`.".format
            faults += [
                (nested("they are equally large"), added[..., j] == 0),
                (nested("the larger one fits worse"), gain[..., j] < -rounding),
            ]
        both = usable[..., i] & usable[..., j]
        for fault, where in faults:
            # A fault in most responses means that the wrong fits were passed, so it raises.
            if 2 * (count := np.sum(where & both)) > both.sum():
                raise ValueError(f"Fits {i} and {j} {fault}")
            if count:
                warn(f"glm.anova: {count} responses get NaN, since their fits {i} and {j} {fault}")
                gain[where & both, j] = np.nan
    warn_if_robust("glm.anova", "`glm.wald_test`", *fits)
    df = np.abs(added)
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has dispersion 0
        chi2 = np.maximum(gain, 0) / (dispersion if is_estimated else 1)
        statistic, p_values = upper_tail(chi2, df, spare, test)
    return Anova(df_residual, deviance, log_likelihood, df, statistic, p_values, test)


def upper_tail(chi2: Any, df: Any, df_residual: Any, test: str) -> tuple[Any, Any]:
    """The statistic of a `"chi2"` or an `"F"` test, and its p-value; NaN where `df` is 0."""
    from scipy import special  # JAX's incomplete beta function fails at large df

    chi2 = np.where(df > 0, chi2, np.nan)
    if test == "F":
        return chi2 / df, special.fdtrc(df, df_residual, chi2 / df)
    return chi2[()], special.chdtrc(df, chi2)


def has_maximum(fit: Fit) -> np.ndarray:
    """Whether the likelihood is at its supremum, if only as some coefficients diverge."""
    status = np.asarray(fit.status)
    diverges = np.asarray(fit.divergent).reshape(*status.shape, -1).any(axis=-1)
    return (status == Status.CONVERGED) | ((status == Status.BOUNDARY) & diverges)


def require_testable(
    fit: Fit, caller: str, label: str = "The fit", likelihood_ratio: bool = False
) -> None:
    """Refuse what no classical test holds for. The members of a batch may have failed."""
    if not isinstance(fit, Fit):
        raise TypeError(f"`{caller}` takes the result of a fit, not a {type(fit).__name__}.")
    if not is_concrete(fit.status):
        raise ValueError(f"`{caller}` runs outside `jit` and `vmap`. Return the fit first.")
    if not fit.status.ndim and not has_maximum(fit):
        raise ValueError(
            f"{label} has status {describe_status(fit.status)}: it did not converge, so no "
            "test holds."
        )
    is_corrected = likelihood_ratio and not fit._internals.penalty.is_convex
    if np.asarray(fit.is_penalized).any() or is_corrected:
        remedy = "a Wald test or `profile_intervals`" if is_corrected else "cross-validation"
        raise ValueError(f"{label} is penalised, so `{caller}` does not hold. Use {remedy}.")


def warn_if_robust(caller: str, remedy: str, *fits: Fit) -> None:
    """Warn that a test by likelihood ignores a robust covariance."""
    for kind in [f.cov_type for f in fits if f.cov_type not in (None, "model", "observed")][:1]:
        warn(
            f"{caller} trusts the model's variance, and ignores `cov_type={kind!r}`. For a robust "
            f"result use {remedy}."
        )


def _figure(fit: Fit, name: str) -> np.ndarray:
    return np.asarray(getattr(fit, name), float)


def _tolerance(*fits: Fit) -> float:
    return max(fit._rounding for fit in fits) ** 0.6


def _differences(a: Fit, b: Fit) -> Iterator[tuple[str, Any]]:
    """Signs that two fits differ in their rows or response, each with the members that show it."""
    kinds = [
        (r.name, r.link, r.estimate_dispersion, r.predictor_shape, r._auxiliary.names)
        for r in (a.response, b.response)
    ]
    yield f"different responses, {a.response} and {b.response}", kinds[0] != kinds[1]

    def differ(first: Any, second: Any, scale: Any = 0) -> Any:
        tolerance = 16 * _tolerance(a, b)
        return ~np.isclose(first, second, tolerance, tolerance * np.nan_to_num(scale), True)

    counts = [_figure(fit, "num_observations") for fit in (a, b)]
    gaps = abs(counts[0] - counts[1])
    shown = " and ".join(number(count.flat[gaps.argmax()]) for count in counts)
    limit = np.minimum(0.5, _tolerance(a, b) * counts[0])
    yield f"different rows, {shown} observations", gaps > limit
    if a.auxiliary is not None:
        return
    for args in zip(a.response._args, b.response._args, strict=False):
        first, second = (np.asarray(arg).reshape(*a.status.shape, -1) for arg in args)
        clash = first.shape != second.shape and 1 not in (first.shape[-1], second.shape[-1])
        what = "responses with different fixed quantities, such as `trials` or `theta`"
        yield what, clash or differ(first, second).any(axis=-1)
    # These depend on `y` and the weights, and not on the columns. Where every row is fitted
    # exactly they are zero but for rounding, so a fixed dispersion gives them a scale.
    unit = not a.response.estimate_dispersion
    first, second = (
        _figure(fit, "log_likelihood") + _figure(fit, "deviance") / 2 for fit in (a, b)
    )
    unequal = differ(first, second, abs(_figure(a, "log_likelihood")) + 1) & ~np.isnan(first)
    yield "different saturated likelihoods, so `y` or the weights differ", unit & unequal
    nulls = {(fit._schema.coefficients.intercept, fit._schema.has_offset) for fit in (a, b)}
    unequal = differ(_figure(a, "null_deviance"), _figure(b, "null_deviance"), unit)
    what = "different null deviances, so `y`, the weights or the offset differ"
    yield what, (len(nulls) == 1) & unequal
