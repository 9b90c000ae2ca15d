"""Running the same code on meshes with Auto and with Explicit axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jexpfam.numerics.tracing._jax_version import is_concrete


def is_sharded(value: Any) -> bool:
    """Whether an array, traced or not, lives on several devices."""
    if isinstance(value, jax.Array) and not is_concrete(value):
        return jax.typeof(value).sharding.mesh.size > 1
    return isinstance(value, jax.Array) and value.sharding.num_devices > 1


def is_on_cpu(array: jax.Array) -> bool:
    """Whether a concrete array is on one CPU device."""
    return [device.platform for device in array.devices()] == ["cpu"]


def with_auto_axes(function: Callable[..., Any], results: Any = None) -> Callable[..., Any]:
    """Let the compiler partition a traced `function`, whose results are replicated by default.

    `results` is a `PartitionSpec` for all of them, or a pytree of these.

    On Explicit axes every sum over rows would have to name the sharding of its result.
    """

    @functools.wraps(function)
    def wrapped(*args: Any) -> Any:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
        if mesh is None:
            return function(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            specs = PartitionSpec() if results is None else results
            sharding = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
            return jax.sharding.auto_axes(function, out_sharding=sharding)(*args)

    return wrapped
