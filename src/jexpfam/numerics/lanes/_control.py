"""Loops and branches on the host, whose tests may differ between lanes."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jexpfam.numerics._sizes import LANES_PER_STRAGGLER
from jexpfam.numerics.lanes._array import Lanes


@dataclasses.dataclass
class _Masks:
    active: np.ndarray  # the lanes that take the current branch
    abandoned: np.ndarray


_MASKS: ContextVar[_Masks] = ContextVar("lanes")


@contextlib.contextmanager
def running(count: int) -> Iterator[np.ndarray]:
    """Run `count` lanes. This yields a mask of the few that loops will have given up on.

    Their results are void. Running them again together costs less than making all wait for them.
    """
    masks = _Masks(np.ones(count, bool), np.zeros(count, bool))
    token = _MASKS.set(masks)
    try:
        yield masks.abandoned
    finally:
        _MASKS.reset(token)


def _within(chosen: np.ndarray, function: Callable[..., Any], *operands: Any) -> Any:
    masks = _MASKS.get()
    outer, masks.active = masks.active, chosen
    result, masks.active = function(*operands), outer
    return result


def _split(test: Lanes) -> tuple[np.ndarray, np.ndarray]:
    """The lanes that still matter, by their answer."""
    masks = _MASKS.get()
    live = masks.active & ~masks.abandoned
    return live & test.values, live & ~test.values


def _select(chosen: np.ndarray, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else np.where(Lanes(chosen), a, b), yes, no)


def cond(test: Any, yes: Callable[..., Any], no: Callable[..., Any], *operands: Any) -> Any:
    """As `jax.lax.cond` under `vmap`, but a branch that no lane takes is skipped."""
    if type(test) is Lanes:
        chosen, others = _split(test)
        if (test := chosen.any()) and others.any():
            return _select(chosen, _within(chosen, yes, *operands), _within(others, no, *operands))
    return (yes if test else no)(*operands)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """As `jax.lax.while_loop` under `vmap`."""
    while True:
        test = condition(state)
        if type(test) is Lanes:
            (chosen, others), abandoned = _split(test), _MASKS.get().abandoned
            if LANES_PER_STRAGGLER * np.count_nonzero(chosen | abandoned) <= len(chosen):
                abandoned |= chosen
                return state
            if (test := chosen.any()) and others.any():
                state = _select(chosen, _within(chosen, body, state), state)
                continue
        if not test:
            return state
        state = body(state)
