"""Fitting a mixture, whose labels are independent."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core._sampling import key_first
from jexpfam.core._summary import as_sample, explain_invalid_sample
from jexpfam.core.inputs._ranges import require_size
from jexpfam.mixture._expect import Assignment
from jexpfam.mixture._model import Mixture, checked
from jexpfam.mixture._restarts import Outcome, fit_by_em, free_emissions
from jexpfam.mixture._rows import Rows
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._report import describe_result
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._blocks import Block
from jexpfam.numerics.tracing._static import pytree


@saved("mixture.Fit")
@pytree
class Fit(Outcome, Mixture):
    """A fitted `Mixture`: the best of the restarts.

    Attributes:
        log_likelihood: `Σ w log p(x)`.
        count: `Σ w`.
        collapsed: For each component, whether the guard holds it still because it emptied or was
            narrowing onto a few points. The status is then `BOUNDARY`.
        history: The log-likelihood, plus the log prior if there is one, at the start and after
            each step. It never falls. Its shape is `(max_steps + 1,)`, with NaN after `num_steps`.
        status: A `Status`, as an integer array.
        num_steps: EM steps taken.
    """

    @property
    def num_params(self) -> Array:
        """The number of free parameters. Those that leave a distribution alone do not count."""
        size = self.weights.shape[-1]
        return free_emissions(self.family, size) + size - 1

    def __repr__(self) -> str:
        return describe_result(self, "weights", "natural_params", "log_likelihood")


@key_first
def fit(
    key: Array,
    family: Family,
    x: Data,
    num_components: int,
    weights: Data | None = None,
    *,
    num_restarts: int = 6,
    max_steps: int = 1000,
    tolerance: float | None = None,
    prior_count: float = 0.0,
    init: Mixture | None = None,
) -> Fit:
    """Fit `Σ_k π_k p(x | η_k)` by EM, whose M step matches each component's weighted moments.

    Restarts run together, and the likeliest one in which nothing collapsed is returned. The result
    is differentiable in `x`, `weights` and `args`, as accurately as `tolerance` allows.

    Args:
        key: A JAX PRNG key, for the k-means++ seeding.
        family: The family of the components. Its `args` may differ per row.
        x: Observations of shape `(N,) + event_shape`. They set the precision, as in `jexpfam.fit`.
        num_components: `C`. Like `num_restarts` and `max_steps`, it is static under `jit`.
        weights: Shape `(N,)`; they count as repeated rows.
        num_restarts: How many seeds to try.
        max_steps: The most EM steps in each restart.
        tolerance: Stop once a step gains no more than this in log-likelihood per row. The default
            is 1e-8 in float64 and 1e-6 in float32.
        prior_count: Give each component this many rows' worth of all the data, as a conjugate
            prior. Any positive value keeps components from collapsing.
        init: A mixture to start from, in place of the restarts.

    Raises:
        ValueError: Outside `jit`, for invalid data. Inside, see `status`.

    Examples:
        >>> import jax
        >>> import jexpfam as jef
        >>> counts = [0, 1, 2, 1, 40, 50]
        >>> result = jef.mixture.fit(jax.random.key(0), jef.families.poisson(), counts, 2)
        >>> sorted(jef.to_mean(result.family, result.natural_params).tolist())
        [1.000, 45.000]
    """
    x, weights = as_sample(family, x, weights)
    if require_size("num_components", num_components) > len(x):
        raise ValueError(f"`num_components` is {num_components}, but `x` has only {len(x)} rows.")
    start = None
    if init is not None:
        init = checked(init, "init")
        if init.weights.ndim != 1:
            raise ValueError(f"`init` must be one mixture, not a batch of {init.weights.shape}.")
        start = init.weights, init.natural_params
    sizes = {"num_components": num_components, "num_restarts": num_restarts, "max_steps": max_steps}
    data = family, x, weights
    explain = functools.partial(explain_invalid_sample, *data)
    shares, eta, outcome = fit_by_em(
        "mixture.fit", key, data, _Independent(), start, sizes, tolerance, prior_count, explain
    )
    return Fit(family, shares, eta, **outcome)


@pytree
class _Independent:
    """The `Labels` of a mixture. A row's label depends on that row alone."""

    overlap: ClassVar[float] = 0.0

    def as_rows(self, family: Family, x: Array, weights: Any) -> tuple[Family, Array, Any]:
        return family, x, weights

    def first_counts(self, shares: Array, restart: Array, draws: Array) -> Array:
        return shares

    def assign(
        self, log_weights: Array, weights: Array, log_probs: Callable[[], Array]
    ) -> Assignment:
        def of_block(_: Block, rows: Rows, log_probs: Array) -> tuple[Array, Array, Array]:
            joint, weights = log_probs + log_weights[:, None], rows.weights[None]
            largest = jax.lax.stop_gradient(jnp.max(joint, axis=0, keepdims=True))
            odds = jnp.exp(joint - largest)
            evidence = jnp.sum(odds, axis=0, keepdims=True)
            members = odds * (weights / evidence)
            return members, jnp.sum(weights * (largest + jnp.log(evidence))), members.sum(axis=1)

        return of_block
