"""Boltzmann machines over binary units, and fitting, sampling and normalising them by Gibbs."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jexpfam.core._density import log_partition
from jexpfam.core._sampling import as_key, key_first
from jexpfam.core._standard import from_standard
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.energy._annealing import AnnealingResult, annealed_importance_sampling
from jexpfam.energy._learning import fit, run_chains
from jexpfam.families._boltzmann import COUPLINGS, boltzmann
from jexpfam.numerics._arrays import Data, as_numbers, describe_fields, float_dtype
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._sizes import MAX_UNITS, STATE_BLOCK_ROWS
from jexpfam.numerics.quadrature._hypercube import log_sum_over_corners
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.special._elementary import softplus
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import pytree
from jexpfam.optim._train import TrainResult

_BINARY = ranges.Range("0 or 1 (threshold or sample other values)", lambda x: (x == 0) | (x == 1))
# Sweeps that find the units' rough frequencies, from which annealing then starts.
_PILOT_SWEEPS = 100


@saved("energy.BoltzmannMachine")
@pytree
class BoltzmannMachine:
    """`log p(x) = bias·x + Σ_{i<j} couplings_ij x_i x_j − A` for `x` in {0, 1}ⁿ. A pytree.

    The fields are the standard parameters of `families.boltzmann`.

    Attributes:
        bias: Shape `(n,)`.
        couplings: Shape `(n, n)`, symmetric or upper triangular. The diagonal is not used.
    """

    bias: Array
    couplings: Array

    __repr__ = describe_fields

    @classmethod
    def independent(cls, logits: Data) -> Self:
        """The machine whose units are independent, with these logits."""
        bias = _as_logits(logits)
        return cls(bias, jnp.zeros(bias.shape * 2, bias.dtype))

    @property
    def num_visible(self) -> int:
        """The length of one observation."""
        return np.shape(self.bias)[-1]

    def log_density(self, x: Data) -> Array:
        """`log p(x) + A`, from shape `batch + (n,)` to `batch`."""
        machine, x = _as_arrays(self, _checked_states(x))
        return jnp.sum(x * (machine.bias + matmul(x, jnp.triu(machine.couplings, 1))), axis=-1)

    def gibbs(self, key: Array, x: Data) -> Array:
        """Draw each unit in turn given all others, for states of shape `batch + (n,)`."""
        machine, x = _as_arrays(self, x)
        couplings = machine._symmetrized().couplings
        thresholds = jax.random.logistic(as_key(key), x.shape, x.dtype) - machine.bias

        def draw(unit: Array, x: Array) -> Array:
            on = matmul(x, couplings[unit]) > thresholds[..., unit]
            return x.at[..., unit].set(on.astype(x.dtype))

        return jax.lax.fori_loop(0, self.num_visible, draw, x)

    def exact_log_partition(self) -> Array:
        """`A`, by enumeration, for up to 24 units."""
        _require_enumerable(self.num_visible, "it")
        family = boltzmann(self.num_visible)
        return log_partition(family, from_standard(family, **vars(self)))

    def _checked(self) -> Self:
        bias, couplings = _as_fields(self, ["units"], ["units", "units"])
        return type(self)(bias, ranges.require("couplings", couplings, COUPLINGS))

    def _symmetrized(self) -> Self:
        upper = jnp.triu(self.couplings, 1)
        return type(self)(self.bias, upper + upper.mT)

    def _decoupled(self, logits: Array) -> tuple[Self, Array]:
        """The machine of this kind whose units are independent, and its `A`."""
        return self.independent(logits), jnp.sum(softplus(logits))


@saved("energy.RestrictedBoltzmannMachine")
@pytree
class RestrictedBoltzmannMachine:
    """`log p(x, h) = visible_bias·x + hidden_bias·h + xᵀ weights h − A`, all binary. A pytree.

    Attributes:
        visible_bias: Shape `(n,)`.
        hidden_bias: Shape `(m,)`.
        weights: Shape `(n, m)`.
    """

    visible_bias: Array
    hidden_bias: Array
    weights: Array

    __repr__ = describe_fields

    @classmethod
    def init(cls, key: Array, logits: Data, num_hidden: int, scale: float = 0.01) -> Self:
        """A start for fitting: `logits` as the visible bias, and normal weights of this scale."""
        bias, size = _as_logits(logits), ranges.require_size("num_hidden", num_hidden)
        weights = scale * jax.random.normal(as_key(key), (len(bias), size), bias.dtype)
        return cls(bias, jnp.zeros(size, bias.dtype), weights)

    @property
    def num_visible(self) -> int:
        """The length of one observation."""
        return np.shape(self.visible_bias)[-1]

    def log_density(self, x: Data) -> Array:
        """`log p(x) + A`, with the hidden units summed out, from `batch + (n,)` to `batch`."""
        machine, x = _as_arrays(self, _checked_states(x))
        hidden = jnp.sum(softplus(machine._hidden_logits(x)), axis=-1)
        return matmul(x, machine.visible_bias) + hidden

    def hidden_probs(self, x: Data) -> Array:
        """`P(h = 1 | x)`, the learned features, from `batch + (n,)` to `batch + (m,)`."""
        machine, x = _as_arrays(self, x)
        return jax.nn.sigmoid(machine._hidden_logits(x))

    def gibbs(self, key: Array, x: Data) -> Array:
        """Draw the hidden units and then the visible ones, for states of shape `batch + (n,)`."""
        (machine, x), size = _as_arrays(self, x), self.num_visible
        shape = *x.shape[:-1], size + len(self.hidden_bias)
        noise = jax.random.uniform(as_key(key), shape, x.dtype)
        hidden = (noise[..., size:] < self.hidden_probs(x)).astype(x.dtype)
        return (noise[..., :size] < machine._mirrored().hidden_probs(hidden)).astype(x.dtype)

    def exact_log_partition(self) -> Array:
        """`A`, by enumeration of the smaller layer, for up to 24 units in it."""
        machine = min(checked := self._checked(), checked._mirrored(), key=lambda m: m.num_visible)
        _require_enumerable(machine.num_visible, "its smaller layer")
        return _sum_over_visible(machine)

    def _hidden_logits(self, x: Array) -> Array:
        return self.hidden_bias + matmul(x, self.weights)

    def _mirrored(self) -> Self:
        return type(self)(self.hidden_bias, self.visible_bias, self.weights.mT)

    def _checked(self) -> Self:
        return type(self)(*_as_fields(self, ["visible"], ["hidden"], ["visible", "hidden"]))

    def _symmetrized(self) -> Self:
        return self

    def _decoupled(self, logits: Array) -> tuple[Self, Array]:
        base = type(self)(logits, jnp.zeros_like(self.hidden_bias), jnp.zeros_like(self.weights))
        return base, jnp.sum(softplus(logits)) + jnp.sum(softplus(base.hidden_bias))


Machine = BoltzmannMachine | RestrictedBoltzmannMachine


def _as_machine(machine: Any) -> Machine:
    """The machine with its fields checked, as float arrays of one dtype."""
    if not isinstance(machine, Machine):
        raise TypeError(
            "`machine` must be a BoltzmannMachine or a RestrictedBoltzmannMachine, not a "
            f"{type(machine).__name__}. A fitted machine is the `params` of its result."
        )
    return machine._checked()


@jax.jit
def _sum_over_visible(machine: RestrictedBoltzmannMachine) -> Array:
    dtype = machine.weights.dtype
    return log_sum_over_corners(machine.log_density, machine.num_visible, dtype, STATE_BLOCK_ROWS)


def _require_enumerable(size: int, what: str) -> None:
    if size > MAX_UNITS:
        raise ValueError(
            f"The exact log partition sums over 2^n states, for up to {MAX_UNITS} units, but "
            f"{what} has {size}. Use `energy.estimate_log_partition`."
        )


def _as_logits(logits: Data) -> Array:
    logits = ranges.require("logits", logits, ranges.FINITE)
    if logits.ndim != 1:
        raise ValueError(f"`logits` must have one entry for each unit, not shape {logits.shape}.")
    return logits


def _checked_states(x: Data) -> Data:
    """Refuse values such as ±1. Traced states are let through: `fit_boltzmann` checked them."""
    return ranges.require("x", x, _BINARY) if is_concrete(x) else x


def _as_arrays(machine: Any, x: Data) -> tuple[Any, Array]:
    """The machine and its states as float arrays of one dtype, with the values unchecked."""
    fields = [as_numbers(name, value) for name, value in vars(machine).items()]
    dtype = float_dtype(*fields)
    machine = type(machine)(*(jnp.asarray(field, dtype) for field in fields))
    x = jnp.asarray(as_numbers("x", x), dtype)
    if x.shape[-1:] != (machine.num_visible,):
        raise ValueError(
            f"`x` has shape {x.shape}, but its last axis must hold {machine.num_visible} units."
        )
    return machine, x


def _as_fields(machine: Machine, *axes: list[str]) -> list[Array]:
    """The finite fields, whose shapes must agree wherever `axes` has the same name."""
    fields = {name: ranges.require(name, v, ranges.FINITE) for name, v in vars(machine).items()}
    sizes: dict[str, int] = {}
    for (name, field), labels in zip(fields.items(), axes, strict=True):
        if field.ndim != len(labels) or any(
            sizes.setdefault(label, size) != size
            for label, size in zip(labels, field.shape, strict=True)
        ):
            wanted = ", ".join(str(sizes.get(label, label)) for label in labels)
            raise ValueError(f"`{name}` must have shape [{wanted}], not {list(field.shape)}.")
    dtype = float_dtype(*fields.values())
    return [field.astype(dtype) for field in fields.values()]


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
    machine, (start_key, chain_key) = _as_machine(machine), jax.random.split(as_key(key))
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
    machine = _as_machine(machine)
    pilot_key, base_key, chain_key = jax.random.split(as_key(key), 3)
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
    machine = _as_machine(machine)
    dtype = float_dtype(*jax.tree.leaves(machine))
    if options.get("chains") is not None:
        options["chains"] = _as_binary(options["chains"], "chains").astype(dtype)
    log_density = type(machine).log_density
    result = fit(key, log_density, gibbs_kernel, machine, x.astype(dtype), optimizer, **options)
    return dataclasses.replace(result, params=result.params._symmetrized())


def _as_binary(x: Data, name: str = "x") -> Array:
    x = as_numbers(name, x)
    if np.ndim(x) != 2 or not np.size(x):
        raise ValueError(f"`{name}` must have shape (N, units) with N ≥ 1, not {np.shape(x)}.")
    return ranges.require(name, x, _BINARY)


@jax.jit
def _smoothed_logits(x: Array) -> Array:
    ones = jnp.sum(x, axis=0)
    return jnp.log(ones + 1) - jnp.log(len(x) - ones + 1)


@jax.jit(static_argnums=2)
def _draw(key: Array, logits: Array, count: int) -> Array:
    draws = jax.random.bernoulli(key, jax.nn.sigmoid(logits), (count, len(logits)))
    return draws.astype(logits.dtype)
