"""The settings under which work on the host runs, on one core or on all."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from jexpfam.numerics._sizes import MAX_HOST_THREADS

NUM_THREADS = min(os.cpu_count() or 1, MAX_HOST_THREADS)
_cores = threading.Lock()
_libraries = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def host_precision() -> Iterator[None]:
    """Float64 on the CPU, where as in JAX an overflow or a NaN is a value and not a warning."""
    with jax.enable_x64(True), jax.default_device(_cpu()), np.errstate(all="ignore"):
        yield


@functools.cache
def _cpu() -> Any:
    """`None` if JAX was told to leave the CPU out."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return jax.local_devices(backend="cpu")[0] if not platforms or "cpu" in platforms else None


def map_on_cores(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, in threads. NumPy and XLA release the interpreter's lock."""
    function = host_precision()(function)  # which is local to a thread
    if len(items) == 1 or _cores.locked():  # another call is using every core
        return list(map(function, items))
    # BLAS's own threads would compete with these. Its limit is the whole process's, hence the lock.
    with _cores, _libraries().limit(limits=1, user_api="blas"):
        pool = ThreadPoolExecutor(NUM_THREADS)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the other items
