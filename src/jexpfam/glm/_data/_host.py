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
    """Compute in float64 on the CPU, with NumPy as silent about overflow and NaN as JAX is."""
    with jax.enable_x64(True), jax.default_device(_cpu()), np.errstate(all="ignore"):
        yield


@functools.cache
def _cpu() -> Any:
    """The CPU device; `None` if `jax_platforms` leaves it out."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return jax.local_devices(backend="cpu")[0] if not platforms or "cpu" in platforms else None


def map_on_cores(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, in threads. NumPy and XLA release the interpreter's lock."""
    function = host_precision()(function)  # each thread must enter these settings itself
    if len(items) == 1 or _cores.locked():  # another call is using every core
        return list(map(function, items))
    # BLAS's own threads would compete with the pool, so they are switched off. That setting belongs
    # to the whole process, so a lock lets only one call change it at a time.
    with _cores, _libraries().limit(limits=1, user_api="blas"):
        pool = ThreadPoolExecutor(NUM_THREADS)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the other items
