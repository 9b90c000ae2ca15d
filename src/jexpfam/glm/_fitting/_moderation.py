"""`glm.moderated_theta`: the overdispersion of many responses, each helped by the others."""

from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._batch import member
from jexpfam.glm._data._inputs import explain_invalid
from jexpfam.glm._data._running import on_host
from jexpfam.glm._fitting._fit import read_specification
from jexpfam.glm._fitting._many import read_responses
from jexpfam.glm._fitting._many_routes import Chunks
from jexpfam.glm._responses._catalogue import negative_binomial
from jexpfam.glm._responses._theta import ModeratedTheta
from jexpfam.glm._solving._direct import Patience, Problem
from jexpfam.glm._solving._frame import predictor
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._backend import HOST, host_precision, nan_where_it_fails
from jexpfam.numerics._packing import triangle
from jexpfam.numerics._sizes import MAX_TREND_BINS, MIN_RESPONSES_PER_BIN, PRIOR_SAMPLE_RESPONSES
from jexpfam.numerics.tracing._jax_version import is_eager

# Values of `log(1/θ)`: where the likelihood is computed, and where it is interpolated.
_NODES, _GRID = np.linspace(-11, 4.2, 20), np.linspace(-11, 4.2, 153)
# Steps towards the rough means, and what keeps a singular information matrix definite.
_ROUGH_STEPS, _LIFT = 30, 1e-14
_PRIOR_WIDTHS = np.geomspace(0.08, 3, 30)
# Half the statistic at which tests are made to hold, and the values of `1 / df` that are tried.
_TAIL, _INVERSE_DF = 10.0, np.geomspace(1e-6, 2, 400)


def moderated_theta(
    X: Any, Y: Data, *, offset: Data | None = None, intercept: bool = True
) -> np.ndarray:
    """The `θ` of each of `G` negative binomial responses that have few rows, such as genes.

    Each response's Cox-Reid adjusted profile likelihood, `log L − ½ log det XᵀWX`, is combined with
    a normal prior for `log(1/θ)`. The prior's centre follows a trend in the mean count; that and
    its width maximise the marginal likelihood of all responses. The result matches the posterior
    mean of `1 / (1 + μ/θ)`, on a grid from 0.015 to 60,000 in steps of 10%. Call it outside `jit`.

    Args:
        X: The design of the largest model that will be tested, as in `fit_many`.
        Y: Counts, of shape `(G, N)`.
        offset: Shape `(N,)` or `(G, N)`, such as the logarithms of the library sizes.
        intercept: Whether to add an intercept.

    Returns:
        Shape `(G,)`, for `negative_binomial(theta[:, None])` in `fit_many`. It is a NumPy array
        that also holds each estimate's degrees of freedom as `df`, so that tests of those fits are
        F tests. Indexing and `clip` keep them, and a conversion such as `np.asarray` does not.

    Examples:
        >>> import numpy as np
        >>> from jexpfam import glm
        >>> counts = np.random.default_rng(0).negative_binomial(5, 0.05, (2000, 6))
        >>> theta = glm.moderated_theta([[0]] * 3 + [[1]] * 3, counts)
        >>> round(float(np.median(theta)))
        5
    """
    if not is_eager(X, Y, offset):
        raise TypeError("`moderated_theta` runs outside `jit`, `grad` and `vmap`.")
    # A θ for each response compiles the same kernel that the user's next `fit_many` will need.
    rough = negative_binomial(ModeratedTheta.of(*np.full((2, len(Y), 1), 10.0)))
    batch, schema = read_responses(rough, X, Y, intercept, None, None, offset)
    spec, num_rows = read_specification(rough, schema, cov_type=None), batch.design.shape[0]
    profiles, is_valid = np.empty((len(Y), len(_NODES))), np.empty(len(Y), bool)
    with host_precision():
        batch = on_host(batch.replace(design=batch.design._on_host()._rows(slice(None))))
        for rows, problem in Chunks(batch, spec).of(np.arange(len(Y))):
            profiles[rows], is_valid[rows] = _profiles(problem)
    if not is_valid.all():
        try:
            explain_invalid(member(batch, first := int(is_valid.argmin())))
        except ValueError as error:
            raise ValueError(f"In response {first} of `Y`: {error}") from None
    if (rank := problem.frame.free.sum()) >= num_rows:
        raise ValueError(
            f"`X` has {rank} coefficients for {num_rows} rows, which leaves nothing "
            "to estimate θ from. It needs replicates."
        )
    if not (seen := batch.y.any(axis=1)).any():
        raise ValueError("All counts are zero, so there is nothing to estimate θ from.")
    logs = np.where(seen[:, None], profiles, 0) @ _interpolation()
    logs -= logs.max(axis=1, keepdims=True)
    sizes = np.log(batch.y.mean(axis=1) + 1e-3)
    (knots, centres), width = _fit_prior(np.exp(np.maximum(logs[seen], -300)), sizes[seen])
    logs -= ((_GRID - np.interp(sizes, knots, centres)[:, None]) / width) ** 2 / 2
    posterior = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -300))
    return _as_scaled_chi2(posterior / posterior.sum(axis=1, keepdims=True), np.exp(sizes))


def _as_scaled_chi2(posterior: np.ndarray, counts: np.ndarray) -> ModeratedTheta:
    """Take each response's precision `τ = 1 / (1 + μ/θ)` for a scaled `χ²`, as an F test does.

    The scale matches its mean. False discoveries come from its low end, so the degrees of freedom
    match `E[exp(−s τ / E[τ])]`, which is about the chance of a statistic beyond `2s`.
    """
    precisions = 1 / (1 + counts[:, None] * np.exp(_GRID))
    mean = (posterior * precisions).sum(axis=1)
    tails = np.log((posterior * np.exp(-_TAIL * precisions / mean[:, None])).sum(axis=1))
    df = 1 / np.interp(tails, -np.log1p(2 * _TAIL * _INVERSE_DF) / (2 * _INVERSE_DF), _INVERSE_DF)
    return ModeratedTheta.of(mean / ((posterior * precisions) @ np.exp(_GRID)), df)


def _profiles(problem: Problem) -> tuple[Any, Any]:
    """Each response's adjusted log-likelihood at each node, and whether it is valid."""
    from scipy.special import gammaln  # slow to import

    batch, free = jax.device_get(problem.batch), problem.frame.free
    columns, y = batch.design._dense()[:, free], batch.y.reshape(-1, batch.design.shape[0])
    # The means need only be near their best, so a response on the boundary needs no safe path.
    z = predictor(batch, problem.descend(problem.start(), free, _ROUGH_STEPS, Patience()).vectors)
    # In a group of all zeros the mean tends to 0. Without a floor the determinant would be noise.
    mean, (first, second, index) = np.exp(np.maximum(z, -18)).reshape(y.shape), triangle(free.sum())
    products = columns[:, first] * columns[:, second]

    def at(theta: float) -> Any:
        share = theta / (theta + mean)
        fitted = (
            gammaln(y + theta) - gammaln(theta) + (y + theta) * np.log(share) - y * np.log(theta)
        )
        information, gradient = (mean * share) @ products, ((y - mean) * share) @ columns
        root = HOST.cholesky(information[:, index] * (1 + _LIFT * np.eye(len(index))))
        score = nan_where_it_fails(np.linalg.solve, root, gradient[..., None])
        # A Newton step from the rough means gives what fitting them again at this θ would gain.
        gain = (score**2).sum(axis=(1, 2)) / 2
        return fitted.sum(axis=1) + gain - np.log(root.diagonal(0, 1, 2)).sum(axis=1)

    is_valid = problem.totals.is_valid & np.isfinite(mean).all(axis=1)
    return np.stack([at(theta) for theta in np.exp(-_NODES)], axis=1), is_valid


def _interpolation() -> np.ndarray:
    """From values at the nodes to those on the grid, by the polynomial through the nearest six."""
    matrix = np.zeros((len(_NODES), len(_GRID)))
    for column, point in zip(matrix.T, _GRID, strict=True):
        nearest = np.argsort(abs(_NODES - point))[:6]
        powers = np.vander(_NODES[nearest] - point, increasing=True)
        column[nearest] = np.linalg.inv(powers)[0]
    return matrix


def _fit_prior(likelihoods: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, float]:
    """The knots of the trend with its value at each, and the width of the prior around it."""
    count = min(max(len(sizes) // MIN_RESPONSES_PER_BIN, 1), MAX_TREND_BINS)
    bins = np.array_split(np.argsort(sizes), count)

    def evidence(width: float, stride: int) -> np.ndarray:
        """For each bin, and each point of the grid as the centre."""
        priors = np.exp(np.maximum(-(((_GRID[:, None] - _GRID) / width) ** 2) / 2, -300))
        priors /= priors.sum(axis=0)
        return np.stack([np.log(likelihoods[b[::stride]] @ priors).sum(axis=0) for b in bins])

    stride = -(-len(sizes) // PRIOR_SAMPLE_RESPONSES)
    width = max(_PRIOR_WIDTHS, key=lambda width: evidence(width, stride).max(axis=1).sum())
    # Averaging over the centres, and not taking the best, steadies a bin of very low counts.
    logs = evidence(width, 1)
    weights = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -300))
    centres = np.log(weights @ np.exp(_GRID) / weights.sum(axis=1))
    return np.stack([[np.median(sizes[b]) for b in bins], centres]), width
