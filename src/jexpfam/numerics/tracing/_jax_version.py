"""All that leans on one version of JAX or XLA. `test_jax_version.py` pins each assumption."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import dtypes
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir, partial_eval

Pure = Callable[..., Any]
Scope = Callable[[], AbstractContextManager[Any]]


def jit_for_host(function: Pure) -> Pure:
    """`jax.jit` with a static first argument, for a program that Python calls on a CPU.

    Wide vectors speed up `exp` and `log` by a third, and LLVM's higher levels only compile longer.
    """
    options = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
    return jax.jit(function, static_argnums=0, compiler_options=options)


def is_concrete(*trees: Any) -> bool:
    """Whether every leaf has a value that Python can read now."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(*trees: Any) -> bool:
    """Whether the leaves are concrete and no transformation, which may stage constants, is on."""
    return is_concrete(trees) and get_opaque_trace_state() == _top_level()


def eagerly() -> AbstractContextManager[Any]:
    """A context in which concrete values are computed at once, inside someone's `jit` too."""
    return jax.core.eval_context()


@functools.cache
def _top_level() -> object:
    with eagerly():
        return get_opaque_trace_state()


@functools.cache
def convert_arrays_afresh(is_on: Callable[[], bool]) -> None:
    """While `is_on()`, have JAX neither recall nor remember how it converted a NumPy array.

    It remembers that by the array's identity alone, and not by whether x64 was on. A table that one
    trace had read as float32 would then break a trace in float64, and the other way round. No
    public call reaches that cache, but a new view of the array passes it by.
    """
    convert = dtypes.canonicalize_value

    def of_view(value: Any) -> Any:
        return convert(value.view() if type(value) is np.ndarray and is_on() else value)

    dtypes.canonicalize_value = of_view


def hoist(function: Callable[..., Any], *examples: Any) -> tuple[functools.partial, list[Any]]:
    """Split a closure into `pure(constants, *args)` and the arrays that it closes over.

    Custom rules need this. `jax.closure_convert` leaves behind what is batched but not perturbed.
    """
    jaxpr, constants, tree = _trace(function, *examples)
    return functools.partial(_run, jaxpr, tree), constants


def _run(jaxpr: Any, tree: Any, constants: list[Any], *args: Any) -> Any:
    return jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args)))


def steps_of(pure: functools.partial) -> tuple[Any, ...]:
    """A value that two results of `hoist` share only if they compute the same, while both exist."""

    def unprinted(jaxpr: Any) -> Iterator[Any]:
        """The arrays that an inner `jit` has closed over."""
        yield from getattr(jaxpr, "consts", ())
        for equation in jaxpr.eqns:
            yield from (v.val for v in equation.invars if hasattr(v, "val") and v.aval.shape)
            for inner in jax.tree.leaves(equation.params):
                yield from unprinted(inner) if hasattr(inner, "eqns") else ()

    jaxpr, tree = pure.args
    return str(jaxpr), tree, *map(id, unprinted(jaxpr))


def evaluate_now(function: Callable[[], Any]) -> Any:
    """`function()` in NumPy, inside someone's `jit` too; `None` if it closes over a tracer."""
    pure, constants = hoist(function)
    if not is_concrete(constants):
        return None
    with eagerly():
        return jax.device_get(jax.jit(pure)(constants))


def _trace(function: Callable[..., Any], *examples: Any) -> tuple[Any, list[Any], Any]:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    # The jaxpr outlives the trace in caches, so it must not hold the traced constants. Older
    # releases keep them in a wrapper around the jaxpr, and newer ones in the jaxpr itself.
    jaxpr = closed.with_consts([]) if hasattr(closed, "with_consts") else closed.jaxpr
    return jaxpr, list(closed.consts), jax.tree.structure(shapes)


def call_within(scope: Scope, tpu_scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which is traced, differentiated, batched and lowered inside `scope()`.

    A `with` block is not enough for a setting such as x64, since JAX does the last three later.
    On a TPU `tpu_scope` takes its place, and must lead to the same shapes and dtypes.
    """
    leaves, structure = jax.tree.flatten(args)

    def of_leaves(*leaves: Any) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    with scope():
        jaxpr, constants, tree = _trace(of_leaves, *leaves)
    # What `function` closes over becomes an operand, to be batched and differentiated too.
    live = [index for index, constant in enumerate(constants) if not is_concrete(constant)]
    fixed, operands = _filled(constants, live, [None] * len(live)), _pick(constants, live)

    def replay(*operands: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, _filled(fixed, live, operands), *operands[len(live) :])

    # A function that closes over tracers cannot be traced again once they have expired.
    on_tpu = (scope, replay) if live else (tpu_scope, lambda *v: jax.tree.leaves(of_leaves(*v)))
    return jax.tree.unflatten(tree, _bind(_Program(scope, replay, *on_tpu), [*operands, *leaves]))


class _Program(NamedTuple):
    """A function from arrays to a list of arrays, with the scope in which it must be traced."""

    scope: Scope
    function: Pure
    tpu_scope: Scope
    tpu_function: Pure

    def transformed(self, transform: Callable[..., list[Any]]) -> "_Program":
        """The program that computes `transform(function, *operands)`."""
        return self._replace(
            function=functools.partial(transform, self.function),
            tpu_function=functools.partial(transform, self.tpu_function),
        )

    def __repr__(self) -> str:
        return self.scope.__name__


_scoped = Primitive("call_within")
_scoped.multiple_results = True


def _bind(program: _Program, operands: Sequence[Any]) -> list[Any]:
    with program.scope():
        jaxpr, constants, _ = _trace(program.function, *operands)
    types = tuple(variable.aval for variable in jaxpr.outvars)
    replay = functools.partial(jax.core.eval_jaxpr, jaxpr, constants)
    program = program._replace(function=replay)
    return _scoped.bind(*operands, program=program, types=types, acts=frozenset(jaxpr.effects))


def _pick(values: Sequence[Any], places: Iterable[int]) -> list[Any]:
    return [values[place] for place in places]


def _filled(values: Sequence[Any], places: Iterable[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=False))
    return [changes.get(place, value) for place, value in enumerate(values)]


def _evaluate(*operands: Any, program: _Program, **_: Any) -> list[Any]:
    with program.scope():
        return program.function(*operands)


def _lower(context: Any, *operands: Any, program: _Program, is_tpu: bool = False, **_: Any) -> Any:
    scope, function = program[2:] if is_tpu else program[:2]

    def without_dead_code(*operands: Any) -> list[Any]:
        jaxpr, constants, _ = _trace(function, *operands)
        jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        return jax.core.eval_jaxpr(jaxpr, constants, *operands)

    with scope():
        return mlir.lower_fun(without_dead_code, multiple_results=True)(context, *operands)


def _batch(axis: Any, operands: Any, axes: Any, program: _Program, **_: Any) -> tuple[Any, Any]:
    if all(place is None for place in axes):
        results = _bind(program, operands)
        return results, [None] * len(results)

    def mapped(function: Pure, *operands: Any) -> list[Any]:
        return jax.vmap(function, tuple(axes), spmd_axis_name=axis.spmd_name)(*operands)

    results = _bind(program.transformed(mapped), operands)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    """The derivative starts from the operands again, as nothing else may leave the scope."""
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    types = [kind.to_tangent_aval() for kind in params["types"]]
    smooth = [index for index, kind in enumerate(types) if kind.dtype != jax.dtypes.float0]
    count = len(primals)

    def slopes(function: Pure, *operands: Any) -> list[Any]:
        def of_moving(*values: Any) -> list[Any]:
            return _pick(function(*_filled(operands[:count], moving, values)), smooth)

        return jax.jvp(of_moving, _pick(operands, moving), list(operands[count:]))[1]

    def with_gradient(function: Pure, *operands: Any) -> list[Any]:
        def of_moving(values: list[Any]) -> tuple[Any, list[Any]]:
            results = function(*_filled(operands, moving, values))
            return results[smooth[0]], results

        gradient, results = jax.grad(of_moving, has_aux=True)(_pick(operands, moving))
        return [*results, *gradient]

    program, steps = params["program"], _pick(tangents, moving)
    kinds = [*_pick(types, smooth), *map(jax.typeof, steps)]
    # Under `shard_map` a gradient is already summed over devices, and so is no loss's own slope.
    if (
        not jax.sharding.get_abstract_mesh().manual_axes
        and len(smooth) == 1
        and not kinds[0].shape
        and {kind.dtype.name for kind in kinds} == {"float32"}
    ):
        # A loss and its gradient come from one program, so what they share is computed once.
        both = _bind(program.transformed(with_gradient), primals)
        results, gradient = both[: len(types)], both[len(types) :]
        changes = [sum((a * b).sum() for a, b in zip(gradient, steps, strict=True))]
    else:
        results = _scoped.bind(*primals, **params)
        changes = _bind(program.transformed(slopes), [*primals, *steps])
    return results, _filled(list(map(ad.Zero, types)), smooth, changes)


def _transpose(cotangents: Any, *operands: Any, program: _Program, **_: Any) -> list[Any]:
    linear = {index: v.aval for index, v in enumerate(operands) if ad.is_undefined_primal(v)}
    known = [index for index in range(len(operands)) if index not in linear]
    # An unused result is left out, since zero times its derivative may be NaN.
    used = [index for index, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    blanks = [None] * len(operands)

    def pulled(function: Pure, *values: Any) -> list[Any]:
        def of_linear(*tangents: Any) -> list[Any]:
            return _pick(function(*_filled(_filled(blanks, known, values), linear, tangents)), used)

        pull = jax.linear_transpose(of_linear, *map(ad.zeros_like_aval, linear.values()))
        return list(pull(list(values[len(known) :])))

    values = [*_pick(operands, known), *_pick(cotangents, used)]
    return _filled(blanks, linear, _bind(program.transformed(pulled), values))


_scoped.def_impl(_evaluate)
_scoped.def_effectful_abstract_eval(lambda *_, types, acts, **__: (types, acts))
mlir.register_lowering(_scoped, _lower)
mlir.register_lowering(_scoped, functools.partial(_lower, is_tpu=True), platform="tpu")
batching.fancy_primitive_batchers[_scoped] = _batch
ad.primitive_jvps[_scoped], ad.primitive_transposes[_scoped] = _jvp, _transpose
