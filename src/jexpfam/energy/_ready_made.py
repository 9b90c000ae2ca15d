"""Fitting, sampling and normalising a Boltzmann machine of either kind, by Gibbs chains."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jexpfam.core._sampling import as_key, key_first
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.energy._annealing import AnnealingResult, annealed_importance_sampling
from jexpfam.energy._learning import fit, run_chains
from jexpfam.energy._machines import (
    BINARY,
    BoltzmannMachine,
    Machine,
    RestrictedBoltzmannMachine,
    as_machine,
)
from jexpfam.numerics._arrays import Data, as_numbers, float_dtype
from jexpfam.optim._train import TrainResult

# Sweeps that find the units' rough frequencies, from which annealing then starts.
_PILOT_SWEEPS = 100


@key_first
def fit_boltzmann(
    key: Array,
    x: Data,
    optimizer: optax.GradientTransformation,
    *,
    batch_size: int,
    num_epochs: int,
    init: BoltzmannMachine | None = None,
    **options: Any,
) -> TrainResult:
    """Fit a `BoltzmannMachine` of any size by Gibbs chains. It is the result's `params`.

    Args:
        key: A PRNG key.
        x: Zeros and ones of shape `(N, n)`.
        optimizer: Any optax optimizer.
        batch_size: Rows in a batch.
        num_epochs: Passes over the data.
        init: The machine to start from, which then sets the dtype in place of `x`. The default has
            independent units with the frequencies of the data.
        **options: Those of `fit`: `num_steps` counts Gibbs sweeps, and `persistent=False` is
            contrastive divergence.
    """
    x = _as_binary(x)
    machine = BoltzmannMachine.independent(_smoothed_logits(x)) if init is None else init
    return _fit(key, machine, x, optimizer, batch_size=batch_size, num_epochs=num_epochs, **options)


@key_first
def fit_rbm(
    key: Array,
    x: Data,
    num_hidden: int,
    optimizer: optax.GradientTransformation,
    *,
    batch_size: int,
    num_epochs: int,
    init: RestrictedBoltzmannMachine | None = None,
    **options: Any,
) -> TrainResult:
    """Fit a `RestrictedBoltzmannMachine` with `num_hidden` hidden units, as `fit_boltzmann` does.

    The default start has the frequencies of the data and small random weights.
    """
    x, (init_key, fit_key) = _as_binary(x), jax.random.split(as_key(key))
    if init is None:
        init = RestrictedBoltzmannMachine.init(init_key, _smoothed_logits(x), num_hidden)
    elif not isinstance(init, RestrictedBoltzmannMachine) or np.shape(init.hidden_bias) != (
        num_hidden,
    ):
        raise ValueError(f"`init` must be a restricted machine with {num_hidden} hidden units.")
    return _fit(
        fit_key, init, x, optimizer, batch_size=batch_size, num_epochs=num_epochs, **options
    )


def gibbs_kernel(key: Array, machine: Machine, x: Data) -> Array:
    """`machine.gibbs(key, x)`, in the order of arguments that `fit` and `run_chains` call."""
    return machine.gibbs(key, x)


@key_first
def sample(key: Array, machine: Machine, num_samples: int, num_steps: int = 1000) -> Array:
    """The ends of independent Gibbs chains from uniform states, of shape `(num_samples, n)`.

    They follow the machine only as far as `num_steps` sweeps mix.
    """
    machine, (start_key, chain_key) = as_machine(machine), jax.random.split(as_key(key))
    logits = jnp.zeros(machine.num_visible, float_dtype(*jax.tree.leaves(machine)))
    start = _draw(start_key, logits, ranges.require_size("num_samples", num_samples))
    return run_chains(chain_key, gibbs_kernel, machine, start, num_steps)


@key_first
def estimate_log_partition(
    key: Array, machine: Machine, *, num_chains: int = 100, num_steps: int = 1000
) -> AnnealingResult:
    """Estimate a machine's `A` by `annealed_importance_sampling`.

    The chains start from independent units, with the frequencies of a short pilot run.

    Examples:
        >>> import jax
        >>> from jexpfam import energy
        >>> machine = energy.BoltzmannMachine([0.0, -1.0], [[0.0, 2.0], [2.0, 0.0]])
        >>> result = energy.estimate_log_partition(jax.random.key(0), machine)
        >>> print(f"{result.log_partition:.1f} {machine.exact_log_partition():.1f}")
        1.6 1.6
    """
    machine, (pilot_key, base_key, chain_key) = (
        as_machine(machine),
        jax.random.split(as_key(key), 3),
    )
    num_chains = ranges.require_size("num_chains", num_chains, least=2)
    logits = _smoothed_logits(sample(pilot_key, machine, num_chains, _PILOT_SWEEPS))
    base, base_log_partition = machine._decoupled(logits)
    return annealed_importance_sampling(
        chain_key,
        type(machine).log_density,
        gibbs_kernel,
        machine,
        base_params=base,
        base_samples=_draw(base_key, logits, num_chains),
        base_log_partition=base_log_partition,
        num_steps=num_steps,
    )


def _fit(
    key: Array, machine: Machine, x: Array, optimizer: optax.GradientTransformation, **options: Any
) -> TrainResult:
    machine = as_machine(machine)
    dtype = float_dtype(*jax.tree.leaves(machine))
    if options.get("chains") is not None:
        options["chains"] = _as_binary(options["chains"], "chains").astype(dtype)
    log_density = type(machine).log_density
    result = fit(key, log_density, gibbs_kernel, machine, x.astype(dtype), optimizer, **options)
    return dataclasses.replace(result, params=result.params._tidied())


def _as_binary(x: Data, name: str = "x") -> Array:
    x = as_numbers(name, x)
    if np.ndim(x) != 2 or not np.size(x):
        raise ValueError(f"`{name}` must have shape (N, units) with N ≥ 1, not {np.shape(x)}.")
    return ranges.require(name, x, BINARY)


@jax.jit
def _smoothed_logits(x: Array) -> Array:
    ones = jnp.sum(x, axis=0)
    return jnp.log(ones + 1) - jnp.log(len(x) - ones + 1)


@jax.jit(static_argnums=2)
def _draw(key: Array, logits: Array, count: int) -> Array:
    draws = jax.random.bernoulli(key, jax.nn.sigmoid(logits), (count, len(logits)))
    return draws.astype(logits.dtype)
