"""The routes from rows to a `Fit`. Each quick one either certifies its answer or hands over."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jexpfam.glm._data._batch import Batch, InMemory
from jexpfam.glm._data._inputs import for_fitting
from jexpfam.glm._data._model import Model, in_internal_shapes
from jexpfam.glm._data._padding import on_host, pad
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._statistics import describe
from jexpfam.glm._solving._basis import Basis
from jexpfam.glm._solving._host_basis import orthogonalize_on_host
from jexpfam.glm._solving._shortcut import sample_stride, try_shortcut
from jexpfam.glm._solving._solver import Optimum, solve
from jexpfam.glm._solving._start import take_census
from jexpfam.numerics._selective import compute_in_blocks
from jexpfam.numerics._sharding import with_auto_axes
from jexpfam.numerics._status import Status, is_concrete

# Up to this many entries of X, optimising the machine code takes longer than thousands of fits.
_TINY = 1 << 13
_QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False  # later releases have no such option


def solve_and_describe(
    batch: Batch, model: Model, basis: Basis | None = None, solver: Callable[..., Optimum] = solve
) -> tuple[Fit, Array]:
    """The whole fit, traced, and whether its basis left the Hessian ill conditioned."""
    batch, model = _prepared(batch, model)
    source = InMemory(batch)
    census = take_census(source)
    still_batch, still_model, still_census = jax.lax.stop_gradient((batch, model, census))
    optimum = jax.lax.stop_gradient(solver(InMemory(still_batch), still_model, still_census, basis))
    return describe(source, model, census, optimum), optimum.is_rough


def fit_safely(batch: Batch, model: Model) -> Fit:
    """The whole fit on the safe path, traced."""
    solver = _solve_in_blocks if model.differentiable else solve
    return solve_and_describe(batch, model, solver=solver)[0]


def _solve_in_blocks(source: InMemory, *others: Any) -> Optimum:
    """Under `vmap`, a few fits at a time keep their rows in the cache from step to step."""
    entries = len(source.example.y) * (1 + source.example.design._num_dense)
    # Larger blocks than for one pass, since each step has many small kernels to amortise.
    return compute_in_blocks(lambda: solve(source, *others), entries // 2)


def fit_concrete(batch: Batch, model: Model) -> Fit:
    """Fit data that Python can read, with as little compiling and copying as can be."""
    host_batch = on_host(batch)
    if host_batch is None:
        return fit_by_size(batch, model)
    if (prepared := orthogonalize_on_host(host_batch, model)) is not None:
        padded = pad(prepared[0])
        is_tiny = math.prod(padded.design.shape) <= _TINY and jax.default_backend() == "cpu"
        run = _solve_unoptimized if is_tiny else _solve
        result, is_rough = run(padded, model, prepared[1])
        if not is_concrete(is_rough) or not (model.reweights and is_rough):
            return result
    return fit_by_size(pad(host_batch), model)


def fit_by_size(batch: Batch, model: Model) -> Fit:
    """Try the fast path if there are many rows, and else take the safe one."""
    stride = sample_stride(batch, model)
    if stride is None:
        return _fit_safely(batch, model)
    batch = jax.device_put(batch) if is_concrete(batch) else batch
    optimum = _try_shortcut(batch, model, stride)
    routes = lambda: _describe(batch, model, optimum), lambda: _fit_safely(batch, model)
    if is_concrete(optimum.status):
        return routes[int(optimum.status) != Status.CONVERGED]()  # the other is never compiled
    return jax.lax.cond(optimum.status == Status.CONVERGED, *routes)


def _prepared(batch: Batch, model: Model) -> tuple[Batch, Model]:
    return for_fitting(batch), in_internal_shapes(model, batch.design.dtype)


_solve = jax.jit(solve_and_describe)
_solve_unoptimized = jax.jit(solve_and_describe, compiler_options=_QUICK_COMPILE)
_fit_safely = jax.jit(with_auto_axes(fit_safely))


@jax.jit(static_argnums=2)
def _try_shortcut(batch: Batch, model: Model, stride: int) -> Optimum:
    batch, model = jax.lax.stop_gradient(_prepared(batch, model))
    return jax.lax.stop_gradient(try_shortcut(batch, model, take_census(InMemory(batch)), stride))


@jax.jit
def _describe(batch: Batch, model: Model, optimum: Optimum) -> Fit:
    batch, model = _prepared(batch, model)
    source = InMemory(batch)
    return describe(source, model, take_census(source), optimum)
