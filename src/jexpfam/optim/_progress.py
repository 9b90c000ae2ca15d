"""A tqdm bar that a compiled loop drives."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

_REFRESHES = 100
_tickets = itertools.count()
_bars: dict = {}


def new_ticket() -> int:
    """Name a bar by a number, which a compiled loop can take without compiling anew."""
    return next(_tickets)


def advance(ticket: Array, count: Array, total: int, loss: Array) -> None:
    """Show `count` of `total` steps done, but call the host only at every hundredth part."""
    jax.lax.cond(
        (count - 1) % -(-total // _REFRESHES) == 0,
        lambda: jax.debug.callback(_show, ticket, count, total, -max_over_lanes(-loss)),
        lambda: None,
    )


def finish(ticket: Array, count: Array, total: int, loss: Array) -> None:
    """Show the last count and close the bar."""
    jax.debug.callback(_close, ticket, max_over_lanes(count), total, -max_over_lanes(-loss))


def max_over_lanes(value: Array) -> Array:
    """The largest `value` among the lanes of every enclosing `vmap`, the same in each of them."""
    return _max_over_lanes(jax.lax.stop_gradient(value))


@jax.custom_batching.custom_vmap
def _max_over_lanes(value: Array) -> Array:
    return value


@_max_over_lanes.def_vmap
def _reduce_lanes(_: int, is_batched: list[bool], value: Array) -> tuple[Array, bool]:
    return _max_over_lanes(jnp.nanmax(value, axis=0) if is_batched[0] else value), False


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
