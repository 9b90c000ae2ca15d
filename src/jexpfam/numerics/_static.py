"""Partial application that compares by value, so that `jit` reuses what it compiled."""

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
