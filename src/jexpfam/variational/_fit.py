"""The member of a family with the highest ELBO, and how good it is."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._averaging import example_observation, of_observation
from jexpfam.core._density import in_domain
from jexpfam.core._family import Family, require_family
from jexpfam.core._hooks import Function
from jexpfam.core._sampled_means import Scored, scored_parts
from jexpfam.core._sampling import as_key, key_first
from jexpfam.core.inputs._batching import as_parameters, cast_args
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.solvers._domain import interior_point, require_interior_point
from jexpfam.numerics._arrays import Data, cast, float_dtype
from jexpfam.numerics._report import describe_result
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._status import HasStatus, Status, report
from jexpfam.numerics.tracing._closures import as_operand
from jexpfam.numerics.tracing._double import estimated
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager, jit_for_host
from jexpfam.numerics.tracing._static import pytree
from jexpfam.optim._transformation import require_non_negative
from jexpfam.variational._ascent import ascend
from jexpfam.variational._elbo import checked_density
from jexpfam.variational._objective import Objective

_ADVICE = {
    Status.MAX_STEPS: (
        "The gradient of the ELBO is not yet known to be small. If `history` has levelled off, "
        "raise `num_samples` or `tolerance`. If it still rises, raise `max_steps`."
    ),
    Status.NON_FINITE: (
        "`log_density` or its gradient is not finite at some draws, or its integral is not. It "
        "must be finite wherever the family has mass, so choose a family on the target's support, "
        "or change variables, as to the log of a scale."
    ),
}


@saved("variational.Approximation")
@pytree
class Approximation(HasStatus):
    """A member `q` that stands for a target density. Made outside `jit`, it holds float64.

    Attributes:
        family: The family.
        natural_params: `η` of `q`.
        elbo: `E_q[log_density − log q]`, from fresh draws. It is below the log of the target's
            integral by `KL(q ‖ target)`.
        elbo_std_error: Its standard error; 0 where it is a sum over the support.
        pareto_k: The shape of the tail of the weights `target / q`, and 0 if they are equal. Above
            0.7, `q` misses much of the target, and importance sampling cannot mend that.
        history: A rough ELBO at each step, `(max_steps,)`, with NaN from `num_steps` on.
        status: `CONVERGED`, `MAX_STEPS` or `NON_FINITE`.
        num_steps: How many gradients were estimated.
    """

    family: Family
    natural_params: Array
    elbo: Array
    elbo_std_error: Array
    pareto_k: Array
    history: Array
    status: Array
    num_steps: Array

    def __repr__(self) -> str:
        return describe_result(self, "elbo", "elbo_std_error", "pareto_k")


@key_first
def fit(
    key: Array,
    family: Family,
    log_density: Function,
    *,
    init: Data | None = None,
    num_samples: int | None = None,
    max_steps: int = 20_000,
    tolerance: float = 1e-5,
) -> Approximation:
    """The member `q` that minimises `KL(q ‖ target)`, for a target that is known up to a factor.

    It takes natural-gradient steps, in float64, and has no rate to tune. It is exact for a target
    in the family. The gradient is summed on a finite support, and else sampled as by `elbo`.
    `elbo` and `natural_params` are differentiable in what `log_density` closes over. The derivative
    of the latter is estimated from draws, and past 1,024 parameters it is NaN.

    Args:
        key: A PRNG key.
        family: The family of `q`, with a `support` or a `sampler`.
        log_density: From one observation to a scalar. It must be finite wherever `q` has mass.
        init: Natural parameters to start from. Of several modes, the fit finds one near them.
        num_samples: Draws for each step. The default is at least 64, and grows with the family.
        max_steps: The most steps to take.
        tolerance: It stops when a whole natural-gradient step, with its sampling error, would gain
            less than this for each parameter.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jexpfam as jef
        >>> gamma, key = jef.families.gamma(), jax.random.key(0)
        >>> posterior = jef.variational.fit(key, gamma, lambda x: 11 * jnp.log(x) - 4 * x)
        >>> posterior.natural_params.round(6).tolist()
        [12.0, -4.0]
    """
    require_family(family)
    require_non_negative(tolerance=tolerance)
    init = None if init is None else as_parameters("init", init)
    if family.batch_shape or (init is not None and np.shape(init) != family.param_shape):
        raise ValueError(
            f"`fit` finds one member, so `init` must have shape {family.param_shape}, and the "
            "family's `args` one value each. For several, use `jax.vmap`."
        )
    scored, max_steps = scored_parts(family), require_size("max_steps", max_steps)
    if num_samples is None:
        num_samples = _enough_draws(scored)
    settings = scored, require_size("num_samples", num_samples, 2), max_steps
    run = functools.partial(_start, log_density, *settings)
    result = estimated(run, as_key(key), family, init, tolerance, like=init)
    if is_concrete(result.status) and result.status == Status.NON_FINITE:
        if init is None:
            require_interior_point(family)
        elif not in_domain(family, init):
            raise ValueError(
                f"`init` is outside the domain of the {family.name} family. It takes natural "
                "parameters: convert textbook ones with `from_standard`."
            )
    report(result.status, "variational.fit", _ADVICE)
    return dataclasses.replace(result, family=family)


def _enough_draws(scored: Scored) -> int:
    """Steps are unstable unless the draws outnumber the statistics, or for paths the dimensions."""
    if any(scored.eta):
        return min(max(4 * len(scored.eta), 1024), 4096)
    return min(max(2 * math.isqrt(len(scored.eta)), 64), 512)


def _start(
    log_density: Function,
    scored: Scored,
    num_samples: int,
    max_steps: int,
    key: Array,
    family: Family,
    init: Any,
    tolerance: Any,
) -> Approximation:
    dtype = float_dtype(*jax.tree.leaves(init))
    family, init = cast_args(family, dtype), None if init is None else cast(init, dtype)
    x = example_observation(family, dtype)
    target = as_operand(of_observation(checked_density(log_density), family), x)
    objective = Objective(key, family, target, scored, num_samples)
    if is_eager(objective) and jax.default_backend() == "cpu":
        return _fit_on_host(max_steps, objective, init, tolerance)
    return _fit_traced(max_steps, objective, init, tolerance)


@jax.default_matmul_precision("highest")
def _fit(
    max_steps: int,
    objective: Objective,
    init: Array | None,
    tolerance: Array,
    is_differentiable: bool = True,
) -> Approximation:
    frozen, init, tolerance = jax.lax.stop_gradient((objective, init, tolerance))
    start = interior_point(frozen.family, float_dtype()) if init is None else init
    end, history = ascend(frozen.family, frozen.estimate, start, tolerance * start.size, max_steps)
    found = objective.assess(max_steps, end.answer, is_differentiable)
    status = jnp.where(jnp.isfinite(found.elbo), end.status, Status.NON_FINITE.value)
    return Approximation(None, *found, history, status, end.num_steps)  # type: ignore[arg-type]


_fit_traced = jax.jit(_fit, static_argnums=0)
_fit_on_host = jit_for_host(functools.partial(_fit, is_differentiable=False))
