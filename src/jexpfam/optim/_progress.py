"""A tqdm bar that a compiled loop drives."""

import itertools

import jax
from jax import Array

from jexpfam.numerics.tracing._lanes import largest_in_any_lane

_REFRESHES = 100
_bars: dict = {}
# Numbers that name the bars. Unlike a bar itself, a number can be an argument of a compiled loop.
tickets = itertools.count()


def advance(ticket: Array, count: Array, total: int, loss: Array) -> None:
    """Show `count` of `total` steps done, but call the host only at every hundredth part."""
    jax.lax.cond(
        (count - 1) % -(-total // _REFRESHES) == 0,
        lambda: jax.debug.callback(_show, ticket, count, total, _least(loss)),
        lambda: None,
    )


def finish(ticket: Array, count: Array, total: int, loss: Array) -> None:
    """Show the last count and close the bar."""
    jax.debug.callback(_close, ticket, largest_in_any_lane(count), total, _least(loss))


def _least(loss: Array) -> Array:
    return -largest_in_any_lane(-jax.lax.stop_gradient(loss))


def _show(ticket: Array, count: Array, total: Array, loss: Array) -> None:
    from tqdm.auto import tqdm  # In a notebook this import is slow, and may warn.

    if int(ticket) not in _bars:
        _bars[int(ticket)] = tqdm(total=int(total), unit="step")
    bar = _bars[int(ticket)]
    bar.set_postfix(loss=float(loss), refresh=False)
    bar.update(max(int(count) - bar.n, 0))


def _close(ticket: Array, count: Array, total: Array, loss: Array) -> None:
    _show(ticket, count, total, loss)
    _bars.pop(int(ticket)).close()
