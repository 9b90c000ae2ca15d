"""What all benchmarks share: contenders timed in turns, with their answers compared."""

import dataclasses
import importlib.util
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

OURS = "jexpfam"
_LONGEST_PAUSE = 0.25
# Seconds from which one new process is enough.
_LONG_CALL = 8


@dataclasses.dataclass
class Timing:
    """One contender on one workload. `first` includes compilation; `seconds` is a warm median."""

    workload: str
    contender: str
    seconds: float
    first: float
    error: float | None


@dataclasses.dataclass
class Workload:
    """The arguments of `race`, for contenders whose first calls each get a new process."""

    title: str
    contenders: Mapping[str, Callable[[], Any]]
    tolerance: float
    rounds: int = 5
    reference: Callable[[], Any] = lambda: None


def race_from_new_processes(module: str, names: Any = None) -> list[Timing]:
    """Race some of a module's `WORKLOADS`. A first call is the median of three new processes."""
    timings, workloads = [], importlib.import_module(module).WORKLOADS
    for name in names or workloads:
        work, first = workloads[name](), {}
        for _ in range(3):
            for contender in work.contenders:
                if max(times := first.setdefault(contender, []), default=0) < _LONG_CALL:
                    command = [sys.executable, Path(__file__), module, name, contender]
                    times.append(float(subprocess.check_output(command).split()[-1]))
        options = {"tolerance": work.tolerance, "rounds": work.rounds}
        medians = {contender: statistics.median(times) for contender, times in first.items()}
        timings += race(
            work.title, work.contenders, **options, reference=work.reference(), firsts=medians
        )
    return timings


def installed(package: str) -> bool:
    """Whether a peer can be imported. A missing one is reported and skipped."""
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"skipping {package}: not installed")
    return found


def on_accelerator() -> bool:
    """Whether JAX found a GPU or a TPU, which needs larger workloads to outweigh its latency."""
    return jax.default_backend() != "cpu"


def in_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """A peer whose float32 products keep all their digits, as ours do. A GPU's default is TF32."""

    def traced(*args: Any) -> Any:
        # A CPU's default is exact already, and asking for more takes XLA off its fast kernels.
        with jax.default_matmul_precision("highest" if on_accelerator() else "default"):
            return function(*args)

    return traced


def _start_afresh() -> None:
    """Forget all traces but start the compiler, so that a first call owes nothing to its turn."""
    jax.clear_caches()
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()


def race(
    workload: str,
    contenders: Mapping[str, Callable[[], Any]],
    *,
    tolerance: float,
    rounds: int = 5,
    reference: Any = None,
    fresh: bool = False,
    firsts: Mapping[str, float] | None = None,
) -> list[Timing]:
    """Time the contenders in turns, and print a table with their ratios to ours.

    Each answer is compared with `reference`, or else with ours, relative to its largest entry. One
    that is off by more than `tolerance` is marked, and a contender that raises is left out. If
    either is one of ours, this raises after the table. A contender that returns `None` is a
    yardstick, with no answer to compare. With `fresh`, each first call starts with JAX's caches
    empty. `firsts` are first calls that were timed elsewhere.
    """
    print(f"\n{workload}")
    first, answers, faults = {}, {}, {}
    for name, run in contenders.items():
        if fresh:
            _start_afresh()
        try:
            first[name], answers[name] = _time(run)
        except Exception as error:
            if name == OURS:
                raise
            traceback.print_exc(limit=-4)
            print(f"  {name} FAILED, and is left out")
            faults[name] = f"raised {type(error).__name__}"
    contenders = {name: contenders[name] for name in answers}
    for run in contenders.values() if fresh else ():
        _time(run)  # a later contender's start may have dropped its compiled code
    first |= firsts or {}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(_time(run)[0])

    expected = answers[OURS] if reference is None else reference
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    timings = [
        Timing(workload, name, medians[name], first[name], relative_error(answer, expected))
        for name, answer in answers.items()
    ]
    ours = next(timing for timing in timings if timing.contender == OURS)
    print(f"  {'':34}{'first ms':>11}{'÷ ours':>8}{'warm ms':>11}{'÷ ours':>8}     error")
    for t in timings:
        error = "" if t.error is None else f"{t.error:10.0e}"
        flag = "" if t.error is None or t.error <= tolerance else "  DISAGREES"
        if flag:
            faults[t.contender] = f"is off by {t.error:.1e}"
        cold = f"{1e3 * t.first:11.0f}{t.first / ours.first:8.2f}"
        warm = f"{1e3 * t.seconds:11.3f}{t.seconds / ours.seconds:8.2f}"
        print(f"  {t.contender:34}{cold}{warm}{error}{flag}")
    if own := [f"{name} {fault}" for name, fault in faults.items() if name.startswith(OURS)]:
        raise AssertionError(f"{workload}: {'; '.join(own)}")
    return timings


def _time(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = jax.block_until_ready(run())
    seconds = time.perf_counter() - start
    # BLAS threads spin for a while after their work, which would be charged to the next in turn.
    time.sleep(min(3 * seconds, _LONGEST_PAUSE))
    return seconds, answer


def relative_error(answer: Any, expected: Any) -> float | None:
    """The largest difference between two pytrees, over the largest entry that is expected."""
    if answer is None:
        return None

    def flat(leaf: Any) -> np.ndarray:
        # NumPy cannot read a PyTorch tensor that is on a GPU.
        return np.asarray(leaf.cpu() if hasattr(leaf, "cpu") else leaf, float).ravel()

    got, want = (np.concatenate([*map(flat, jax.tree.leaves(t))]) for t in (answer, expected))
    return float(np.max(np.abs(got - want)) / np.max(np.abs(want)))


if __name__ == "__main__":
    module, name, contender = sys.argv[1:]
    print(_time(importlib.import_module(module).WORKLOADS[name]().contenders[contender])[0])
