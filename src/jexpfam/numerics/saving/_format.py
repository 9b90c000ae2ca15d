"""The stored format: an object is a call `(name, arguments)`, and arguments are plain data.

Every later release must open it. So a name given to `saved` or `builds` never changes, and neither
do the names of its fields and arguments. A class gets no default for the sake of old files: if a
released file lacks a field, `restore` must fill it in, so that nothing else knows of the gap. A
change that an older release would misread raises `VERSION`.
"""

import copy
import dataclasses
import functools
import inspect
import os
import pickle
import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jexpfam.numerics.tracing._jax_version import eagerly
from jexpfam.numerics.tracing._static import Origin, origin

VERSION = 1

_T = TypeVar("_T", bound=type)
_F = TypeVar("_F", bound=Callable[..., Any])
_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda items: tuple(items),
    "function": lambda module, name: pkgutil.resolve_name(f"{module}:{name}"),
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
    "key": lambda data, impl: jax.random.wrap_key_data(data, impl=impl),
    "pytree": lambda outline, children: jax.tree.unflatten(jax.tree.structure(outline), children),
    "object": lambda refusal, value: value,
}
_CALLS: dict[type, Callable[[Any], Any]] = {}


def restore(version: int, data: Any) -> Any:
    """Make an object again from the plain data that `pickle` stored for it.

    A pickled family or result names this function and no other of ours. You need not call it:
    use `pickle` or `joblib`, and load only files that you trust.

    Examples:
        >>> import pickle
        >>> import jexpfam as jef
        >>> pickle.loads(pickle.dumps(jef.families.binomial(5)))
        Family(binomial, 5)
    """
    if version > VERSION:
        raise ValueError(
            f"This was saved in format {version}, but this release of jexpfam reads formats up to "
            f"{VERSION}. Upgrade jexpfam."
        )
    made: dict[int, Any] = {}
    rounded = []

    def array(values: np.ndarray, is_weak: bool) -> Array:
        with np.errstate(over="ignore"):
            narrow = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
        if narrow.dtype != values.dtype and not np.array_equal(narrow, values, equal_nan=True):
            rounded.append(values.dtype.name)
        return _weakly_typed(narrow) if is_weak else jax.device_put(narrow)

    def build(node: Any) -> Any:
        if type(node) is not tuple:
            return _map_container(lambda item, _: build(item), node, "")
        if id(node) not in made:
            name, arguments = node
            if (builder := array if name == "array" else _BUILDERS.get(name)) is None:
                raise ValueError(
                    f"This holds a `{name}`, which was saved by a later release. Upgrade jexpfam."
                )
            made[id(node)] = builder(**build(arguments))
        return made[id(node)]

    with eagerly():
        result = build(data)
    if rounded:
        warnings.warn(
            f"This {type(result).__name__} was saved in {rounded[0]}, and has been rounded to 32 "
            'bits because x64 is off. To keep its digits, call `jax.config.update("jax_enable_x64",'
            " True)` before loading. For worker processes, set JAX_ENABLE_X64=1.",
            stacklevel=2,
        )
    return result


restore.__module__ = "jexpfam"  # pickles then name the public path, and this file may move


def builds(name: str) -> Callable[[_F], _F]:
    """Mark the function that makes an object from the arguments of `origin(name, ...)`."""

    def register(builder: _F) -> _F:
        _BUILDERS[name] = builder
        return builder

    return register


def saved(name: str) -> Callable[[_T], _T]:
    """Store a dataclass or a named tuple as its fields."""

    def register(cls: _T) -> _T:
        builds(name)(functools.partial(from_fields, cls))
        return saved_as(lambda record: origin(name, **fields_of(record)))(cls)

    return register


def from_fields(cls: type, /, **fields: Any) -> Any:
    """A record from its stored fields. Those of a later release are ignored."""
    known = inspect.signature(cls).parameters
    return cls(**{key: value for key, value in fields.items() if key in known})


def saved_as(call: Callable[[Any], Any]) -> Callable[[_T], _T]:
    """Store an instance as `call(instance)`: an `Origin`, or anything else to stand in for it."""

    def register(cls: Any) -> Any:
        _CALLS[cls] = call
        cls.__reduce_ex__, cls.__copy__ = _reduce, _copy
        if "__deepcopy__" not in vars(cls):
            cls.__deepcopy__ = _copy
        return cls

    return register


def fields_of(record: Any) -> dict[str, Any]:
    """The fields of a dataclass as they are held, or those of a named tuple."""
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: vars(record)[field.name] for field in dataclasses.fields(record)}


def _weakly_typed(values: np.ndarray) -> Array:
    """A weakly typed array. JAX makes one only from a Python number, or with `full_like` of one."""
    if not values.ndim:
        return jax.device_put(values.item())
    like_a_number = functools.partial(jax.lax.full_like, values.dtype.type(0).item())
    return jax.vmap(like_a_number)(values.ravel()).reshape(values.shape)


def _reduce(instance: Any, protocol: int) -> Any:
    if type(instance) not in _CALLS:  # a user's subclass, whose constructor is unknown
        return object.__reduce_ex__(instance, protocol)
    return restore, (VERSION, _to_plain(instance))


def _copy(instance: Any, memo: dict[int, Any] | None = None) -> Any:
    """Python's default copy. One through the stored form would fail on tracers and closures."""
    recipe: Any = object.__reduce_ex__(instance, 2)[:3]
    make, args, state = recipe if memo is None else copy.deepcopy(recipe, memo)
    twin = make(*args)
    if state:
        vars(twin).update(state)
    return twin


def _to_plain(root: Any) -> Any:
    # An object that occurs twice gets one node, so it is still shared after loading. `seen` also
    # holds the object, so that Python cannot reuse its `id` meanwhile.
    seen: dict[int, tuple[Any, Any]] = {}

    def plain(value: Any, role: str) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, _node(value, role, plain)
        return seen[id(value)][1]

    return plain(root, "")


def _node(value: Any, role: str, plain: Callable[[Any, str], Any]) -> Any:
    """`role` is the name of the argument that holds `value`, for an error."""
    if type(value) in _CALLS:
        return plain(_CALLS[type(value)](value), role)
    if type(value) is Origin:
        return value.constructor, plain(dict(value.arguments), role)
    if type(value) is tuple:
        return "tuple", {"items": plain(list(value), role)}
    if type(value) is functools.partial:
        parts = {"function": value.func, "args": value.args, "keywords": value.keywords}
        return "partial", {key: plain(part, role) for key, part in parts.items()}
    if isinstance(value, Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = np.asarray(jax.random.key_data(value))
            return "key", {"data": data, "impl": str(jax.random.key_impl(value))}
        return "array", {"values": np.asarray(value), "is_weak": jax.typeof(value).weak_type}
    if value is None or type(value) in (list, dict):
        return _map_container(plain, value, role)
    if not jax.tree_util.all_leaves([value]):  # an optimizer's state, or a user's model
        children, tree = jax.tree.flatten(value, is_leaf=lambda child: child is not value)
        outline = jax.tree.unflatten(tree, range(len(children)))
        return "pytree", {"outline": outline, "children": plain(children, role)}
    if callable(value) and (name := public_name(value)):
        return "function", name
    if callable(value) and (error := refusal(value, role)):
        return "object", {"refusal": error, "value": value}
    return value


def _map_container(function: Callable[[Any, str], Any], value: Any, role: str) -> Any:
    if type(value) is list:
        return [function(item, role) for item in value]
    if type(value) is dict:
        return {key: function(item, key) for key, item in value.items()}
    return value


def public_name(function: Callable[..., Any]) -> dict[str, str] | None:
    """Where to import a function that `pickle` would fail on, or would find by a private path.

    Those are JAX's own, and whatever `jit` or `custom_jvp` has wrapped.
    """
    home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if home.startswith("jax."):
        places = [place for place in sys.modules if place.startswith("jax.") and "._" not in place]
    else:
        # `pickle` handles a plain function itself, and a worker process may have another
        # `__main__`.
        places = [] if inspect.isfunction(function) or home == "__main__" else [home]
    for place in sorted(places, key=lambda place: (place != home, len(place), place)):
        if getattr(sys.modules.get(place), "__dict__", {}).get(name) is function:
            return {"module": place, "name": name}
    return None


class _Refusal(type):
    def __repr__(cls) -> str:
        return cls.__doc__ or ""


def refusal(function: Callable[..., Any], role: str) -> type | None:
    """If `pickle` cannot store a function, a class to store beside it that explains why.

    `pickle` fails on that class first, and quotes its `repr`, which is the advice. Raising here
    would also stop `cloudpickle`, which joblib uses and which can store both.
    """
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        name = getattr(function, "__name__", type(function).__name__)
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = (
            f" ({os.path.basename(code.co_filename)}, line {code.co_firstlineno})" if code else ""
        )
        message = (
            f"`{role}`, the function {name}{place}. Define it with a plain `def` at the top level "
            "of a module, or save with `cloudpickle`. Pickle stores a function by its name"
        )
        return _Refusal(name, (), {"__doc__": message, "__module__": "__main__"})
    return None
