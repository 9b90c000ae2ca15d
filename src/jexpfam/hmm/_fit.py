"""Fitting a hidden Markov model, by the EM of mixtures with labels that form a Markov chain."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family, arg_batch_shapes, with_args
from jexpfam.core._sampling import key_first
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.inputs._rows import as_weights, check_observations, check_weights, refuse_rows
from jexpfam.hmm._model import HMM, checked
from jexpfam.hmm._sequences import are_present, are_valid, as_sequences, family_of_rows, to_rows
from jexpfam.mixture._expect import Assignment
from jexpfam.mixture._restarts import Outcome, fit_by_em, free_emissions
from jexpfam.mixture._rows import Rows
from jexpfam.numerics._arrays import Data, float_dtype, nan_unless
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._chain import expected_counts
from jexpfam.numerics._report import describe_result
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._blocks import Block
from jexpfam.numerics.tracing._lanes import map_in_turn
from jexpfam.numerics.tracing._static import pytree


@saved("hmm.Fit")
@pytree
class Fit(Outcome, HMM):
    """A fitted `HMM`: the best of the restarts. Its further fields are those of `mixture.Fit`.

    Its `count` is the number of all steps, and `collapsed` has an entry for each state.
    """

    @property
    def num_params(self) -> Array:
        """The number of free parameters. Chances that `init` fixed at zero do not count."""
        size, chances = self.initial.shape[-1], (self.initial > 0).sum(-1)
        chances += (self.transitions > 0).sum((-2, -1))
        return free_emissions(self.family, size) + chances - size - 1

    def __repr__(self) -> str:
        return describe_result(self, "initial", "transitions", "natural_params", "log_likelihood")


@key_first
def fit(
    key: Array,
    family: Family,
    x: Data,
    num_states: int,
    weights: Data | None = None,
    *,
    lengths: Data | None = None,
    num_restarts: int = 6,
    max_steps: int = 1000,
    tolerance: float | None = None,
    prior_count: float = 0.0,
    init: HMM | None = None,
) -> Fit:
    """Fit an `HMM` by EM. The E step is the mean of a chain, and the M step matches moments.

    The likeliest restart in which nothing collapsed is returned. It is differentiable in `x`,
    `weights` and `args`, as accurately as `tolerance` allows.

    Args:
        key: A JAX PRNG key, for the seeding.
        family: The family that the states emit from. Its `args` may differ by step.
        x: One sequence, a padded batch or a list, as for `log_prob`.
        num_states: `C`. Like `num_restarts` and `max_steps`, it is static under `jit`.
        weights: One for each sequence; they count as repeated sequences.
        lengths: One for each sequence of a padded batch.
        num_restarts: How many seeds to try.
        max_steps: The most EM steps in each restart.
        tolerance: The gain in log-likelihood per observation at which to stop, as in `mixture.fit`.
        prior_count: Give each state's emissions this many observations' worth of all the data.
            Any positive value keeps states from collapsing.
        init: A model to start from, in place of the restarts. Its chances of zero stay zero.

    Raises:
        ValueError: Outside `jit`, for invalid data. Inside, see `status`.

    Examples:
        >>> import jax
        >>> import jexpfam as jef
        >>> counts = [0, 1, 2, 1, 40, 50, 45]
        >>> result = jef.hmm.fit(jax.random.key(0), jef.families.poisson(), counts, 2)
        >>> sorted(result.transitions.diagonal().tolist())
        [0.750, 1.000]
    """
    x, lengths = as_sequences(family, x, lengths, weights=weights)
    if np.ndim(lengths) > 1 or (weights is not None and not np.ndim(lengths)):
        raise ValueError(
            "`fit` takes one sequence, or one batch axis of sequences with their `weights`, "
            f"but `x` has shape {np.shape(x)} and one observation has {family.event_shape}."
        )
    weights, steps = as_weights(weights, np.size(lengths)), np.shape(x)[: np.ndim(lengths) + 1]
    if require_size("num_states", num_states) > np.prod(steps):
        raise ValueError(f"`num_states` is {num_states}, but `x` has only {np.prod(steps)} steps.")
    start = None
    if init is not None:
        init = checked(init, "init")
        xp = backend_of(init.initial, init.transitions).xp
        start = xp.vstack([init.initial, init.transitions]), init.natural_params
    sizes = {"num_states": num_states, "num_restarts": num_restarts, "max_steps": max_steps}
    data, labels = (family, x, weights), _Markov(lengths)
    explain = functools.partial(_explain_invalid, *data, lengths)
    chances, eta, outcome = fit_by_em(
        "hmm.fit", key, data, labels, start, sizes, tolerance, prior_count, explain
    )
    return Fit(family, chances[0], chances[1:], eta, **outcome)


@pytree
class _Markov:
    """The `Labels` of an HMM. Its `log_weights` are the initial row over the transitions."""

    lengths: Array
    # States may emit the same values, as a fair and a loaded die do, which no partition shows.
    overlap: ClassVar[float] = 1.0

    def as_rows(self, family: Family, x: Array, weights: Any) -> tuple[Family, Array, Any]:
        steps = x.shape[: self.lengths.ndim + 1]
        present = are_present(self.lengths, steps)
        weights = present * (1 if weights is None else weights[:, None])
        is_valid = jnp.all(are_valid(self.lengths, steps[-1]))
        weights = nan_unless(is_valid, weights.reshape(-1).astype(float_dtype(x)))
        return family_of_rows(family, present), to_rows(x, x.ndim - len(steps), present), weights

    def first_counts(self, shares: Array, restart: Array, draws: Array) -> Array:
        xp, size = backend_of(shares).xp, len(shares)
        # Every other restart favours staying. The rest favour a few moves, and so find cycles.
        noise = xp.resize(draws, (size, size))
        staying = noise + size / 2 * xp.eye(size, dtype=shares.dtype)
        return xp.vstack([xp.ones_like(shares), xp.where(restart % 2, noise**3 + 0.01, staying)])

    def assign(
        self, log_weights: Array, weights: Array, log_probs: Callable[[], Array]
    ) -> Assignment:
        lengths, size = self.lengths.reshape(-1).astype(int), log_weights.shape[1]
        unary = log_probs().reshape(len(lengths), -1, size)

        def of_sequence(sequence: tuple[Array, Array]) -> Any:
            return expected_counts(log_weights[0], sequence[0], log_weights[1:], sequence[1])

        log_totals, smoothed, pairs = map_in_turn(of_sequence, (unary, lengths))
        repeats = weights.reshape(len(lengths), -1)[:, 0]
        counts = jnp.tensordot(repeats, jnp.concatenate([smoothed[:, :1], pairs], axis=1), 1)

        def of_block(block: Block, rows: Rows, _: Array) -> tuple[Array, Array, Array]:
            members = block.take(smoothed.reshape(-1, size)).T * rows.weights[None]
            once = block.number == 0
            return members, once * (repeats @ log_totals), once * counts

        return of_block


def _explain_invalid(family: Family, x: Any, weights: Any, lengths: Any) -> None:
    """Raise with the first bad step."""
    check_weights(weights)
    steps, batches = x.shape[: np.ndim(lengths) + 1], arg_batch_shapes(family)
    args = [
        np.broadcast_to(arg, steps + np.shape(arg)[len(batch) :])
        for arg, batch in zip(family.args, batches, strict=True)
    ]
    for index in np.ndindex(steps[:-1]):
        name, sequence = f"x{list(index) or ''}", np.asarray(x[index])
        used = (np.arange(steps[-1]) < np.asarray(lengths)[index]) & (
            weights is None or weights[index] != 0
        )
        missing = ~np.isfinite(sequence).reshape(steps[-1], -1).all(axis=1)
        advice = "a sequence may have no gaps. Split it there, or for padding pass `lengths`."
        refuse_rows(name, sequence, missing & used, advice)
        check_observations(with_args(family, [arg[index] for arg in args]), name, sequence, used)
    raise ValueError(
        "Every sequence is empty, or the sums over `x` overflow and it needs rescaling."
    )
