"""How time and peak memory grow with the rows. Each measurement has a process of its own."""

import json
import resource
import subprocess
import sys
import time

import jax
import numpy as np
from harness import OURS, Timing

from jexpfam import glm

BATCH = 250_000


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def in_memory(rows: int, columns: int):
    """The data are made in place, so the peak before the fit is the memory that they hold."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    y = rng.poisson(np.exp(X[:, 0] / 3)).astype(float)

    def fit():
        return glm.fit(glm.poisson(), X, y, cov_type=None)

    return [fit] * 4


def streamed(rows: int, columns: int):
    """Windows of one pool of rows stand in for a file, so that reading costs nothing."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2 * BATCH, columns))
    y = rng.poisson(np.exp(X[:, 0] / 3)).astype(float)
    starts = rng.integers(0, BATCH, rows // BATCH)
    parts = [(X[start : start + BATCH], y[start : start + BATCH]) for start in starts]
    # A short stream compiles all that the long one needs.
    return [
        lambda: glm.fit_stream(glm.poisson(), lambda: iter(parts[:4])),
        lambda: glm.fit_stream(glm.poisson(), lambda: iter(parts)),
    ]


def measure(kind: str, rows: int, columns: int) -> None:
    jax.config.update("jax_enable_x64", True)
    calls = {"fit": in_memory, "fit_stream": streamed}[kind](rows, columns)
    before, times = peak_megabytes(), []
    for fit in calls:
        start = time.perf_counter()
        assert abs(fit().params[1] - 1 / 3) < 0.01
        times.append(time.perf_counter() - start)
    print(json.dumps([times[0], float(np.median(times[1:])), peak_megabytes() - before]))


def run() -> list[Timing]:
    timings = []
    cases = [("fit", 10**6, 50), ("fit", 10**7, 50), ("fit", 10**6, 48)]
    for case in [*cases, ("fit_stream", 10**7, 5), ("fit_stream", 10**8, 5)]:
        first, warm, extra = json.loads(
            subprocess.check_output([sys.executable, __file__, *map(str, case)])
        )
        kind, rows, columns = case
        workload = f"Poisson {kind}, {rows:.0e} × {columns}"
        print(
            f"{workload}: {warm:.2f} s (first call {first:.2f} s); peak memory {extra:.0f} MB "
            f"above the data, compiling included; X is {rows * columns * 8 / 1e6:.0f} MB"
        )
        timings.append(Timing(workload, OURS, warm, first, None))
    return timings


if __name__ == "__main__":
    measure(sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[1:] else run()
