"""What `jit` treats as static: fields of a pytree, and functions that compare by value."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Callable[..., Any]
    keywords: tuple[tuple[str, Hashable], ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs, **dict(self.keywords))


def bind(function: Callable[..., Any], **keywords: Hashable) -> Callable[..., Any]:
    """Like `functools.partial`, but equal to any other binding of the same function and values."""
    return _Bound(function, tuple(sorted(keywords.items())))


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that is part of a pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})
