"""Advice for a call whose arguments do not match the function's."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def explain_arguments(advice: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Add the right form of the call, and `advice`, to Python's error for a wrong one."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            try:
                return function(*args, **kwargs)
            except TypeError:
                names = ", ".join(str(p).partition(":")[0] for p in signature.parameters.values())
                try:
                    signature.bind(*args, **kwargs)  # only now, since binding is slow
                except TypeError as error:
                    raise TypeError(f"`{function.__name__}({names})`: {error}. {advice}") from None
                raise

        return checked

    return decorate
