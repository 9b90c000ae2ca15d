"""What `jit` treats as static: fields of a pytree, and functions and calls compared by value."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Callable[..., Any]
    keywords: tuple[tuple[str, Hashable], ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs, **dict(self.keywords))


def bind(function: Callable[..., Any], /, **keywords: Hashable) -> Callable[..., Any]:
    """Like `functools.partial`, but equal to any other binding of the same function and values."""
    return _Bound(function, tuple(sorted(keywords.items())))


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that is part of a pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(
    eq_default=False, frozen_default=True, field_specifiers=(static, dataclasses.field)
)
def pytree(cls: type[_T]) -> type[_T]:
    """Make a frozen dataclass that JAX can trace. It keeps any `repr` that it inherits."""
    record = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)
    return jax.tree_util.register_dataclass(record(cls))


class Origin(NamedTuple):
    """The public call that makes an object, less its traced arguments.

    For a built-in it is plain data, and so the same in every process.
    """

    constructor: str
    arguments: tuple[tuple[str, Any], ...]


def origin(constructor: str, /, **arguments: Any) -> Origin:
    """Record a call."""
    return Origin(constructor, tuple(sorted(arguments.items(), key=lambda item: item[0])))


@dataclasses.dataclass(frozen=True)
class Structure:
    """The static `fields` of a pytree. Its functions may be new closures, so its origin decides."""

    origin: Origin
    fields: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.origin.constructor)  # a user's arguments need not be hashable

    def __deepcopy__(self, memo: Any) -> "Structure":
        return self  # a copy of a jitted function is not equal to it
