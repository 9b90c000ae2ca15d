"""Annealed importance sampling for the log partition."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._sampling import as_key
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.inputs._rows import as_rows
from jexpfam.energy._learning import Kernel, LogDensity, step_chains
from jexpfam.numerics._arrays import float_dtype
from jexpfam.numerics._report import describe_result
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._status import HasStatus, Status, first_status, report
from jexpfam.numerics.tracing._static import pytree

# `std_error` is unreliable if the effective sample size is below this share or count of chains.
_MIN_EFFECTIVE_SHARE = 0.1
_MIN_EFFECTIVE_COUNT = 5

_ADVICE = {
    Status.MAX_STEPS: (
        "A few chains carry nearly all the weight, so the estimate is probably too low, by more "
        "than its `std_error`. Raise `num_steps`, or use more chains."
    ),
    Status.NON_FINITE: "The log density is not finite along the way. Check the parameters.",
}


@saved("energy.AnnealingResult")
@pytree
class AnnealingResult(HasStatus):
    """An estimate of `A = log Σ exp f_θ(x)`.

    Attributes:
        log_partition: The estimate. Its exponential is unbiased, so it tends to be too low.
        std_error: Its standard error, which cannot know of a mode that no chain found.
        effective_sample_size: `(Σ w)² / Σ w²`.
        log_weights: `log w` for each chain; the estimate is `log mean w`.
        samples: The last state of each chain. With those weights they represent the model.
        status: `MAX_STEPS` if the effective sample size is under 5, or a tenth of the chains.
        num_steps: The number of steps from one distribution to the next.
    """

    log_partition: Array
    std_error: Array
    effective_sample_size: Array
    log_weights: Array
    samples: Any
    status: Array
    num_steps: Array

    def __repr__(self) -> str:
        return describe_result(self, "log_partition", "std_error", "effective_sample_size")


def annealed_importance_sampling(
    key: Array,
    log_density: LogDensity,
    kernel: Kernel,
    params: Any,
    *,
    base_params: Any,
    base_samples: Any,
    base_log_partition: float | Array,
    num_steps: int = 1000,
) -> AnnealingResult:
    """Estimate `A(θ)` by moving chains along the straight line from a tractable `θ₀` to `θ`.

    Each chain's log weight is `A(θ₀) + Σ_t f_{θ_t}(x_{t−1}) − f_{θ_{t−1}}(x_{t−1})`. For another
    path, such as a temperature, make its coordinate the parameter.

    Args:
        key: A PRNG key.
        log_density: `f_θ`, from `(params, x)` to a scalar, for one example.
        kernel: From `(key, params, x)` to the next `x`. It must leave `exp f_θ` invariant.
        params: `θ`, any pytree.
        base_params: `θ₀`, of the same structure.
        base_samples: Exact, independent draws at `θ₀` along the first axis, one for each chain.
        base_log_partition: `A(θ₀)`.
        num_steps: The number of equal steps along the line.
    """
    result = _anneal(
        log_density,
        kernel,
        require_size("num_steps", num_steps),
        as_key(key),
        (base_params, params),
        as_rows("base_samples", base_samples),
        base_log_partition,
    )
    report(result.status, "annealed_importance_sampling", _ADVICE)
    return result


@jax.jit(static_argnums=(0, 1, 2))
def _anneal(
    log_density: LogDensity,
    kernel: Kernel,
    num_steps: int,
    key: Array,
    ends: tuple[Any, Any],
    chains: Any,
    base_log_partition: Array,
) -> AnnealingResult:
    dtype, count = float_dtype(*jax.tree.leaves(ends[1])), len(jax.tree.leaves(chains)[0])
    values = jax.vmap(log_density, (None, 0))

    def at(step: Array) -> Any:
        t = step.astype(dtype) / num_steps
        return jax.tree.map(lambda a, b: ((1 - t) * a + t * b).astype(dtype), *ends)

    def anneal(carry: tuple[Any, Array], step: Array) -> tuple[tuple[Any, Array], None]:
        chains, gain = carry
        params = at(step + 1)
        gain += (values(params, chains) - values(at(step), chains)).astype(dtype)
        return (step_chains(jax.random.fold_in(key, step), kernel, params, chains), gain), None

    steps = jnp.arange(num_steps, dtype=jnp.int32)
    (chains, gain), _ = jax.lax.scan(anneal, (chains, jnp.zeros(count, dtype)), steps)
    log_weights = gain + jnp.asarray(base_log_partition, dtype)
    estimate = jax.nn.logsumexp(log_weights) - math.log(count)
    shares = jax.nn.softmax(gain)
    effective = 1 / jnp.sum(shares**2)
    status = first_status(
        (~jnp.isfinite(estimate), Status.NON_FINITE),
        (effective < max(_MIN_EFFECTIVE_SHARE * count, _MIN_EFFECTIVE_COUNT), Status.MAX_STEPS),
    )
    std_error = jnp.std(shares, ddof=1) * math.sqrt(count)
    return AnnealingResult(
        estimate, std_error, effective, log_weights, chains, status, jnp.int32(num_steps)
    )
