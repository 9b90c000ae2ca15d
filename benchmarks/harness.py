"""What all benchmarks share: contenders timed in turns, with their answers compared."""

import dataclasses
import importlib.util
import statistics
import subprocess
import sys
import time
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

    Each answer is compared with `reference`, or else with ours, relative to its largest entry. A
    peer that is off by more than `tolerance` is marked; ours raises. A contender that returns
    `None` is a yardstick, with no answer to compare. With `fresh`, each first call starts with
    JAX's caches empty. `firsts` are first calls that were timed elsewhere.
    """
    first, answers = {}, {}
    for name, run in contenders.items():
        if fresh:
            _start_afresh()
        first[name], answers[name] = _time(run)
    for run in contenders.values() if fresh else ():
        _time(run)  # a later contender's start may have dropped its compiled code
    first |= firsts or {}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(_time(run)[0])

    expected = answers[OURS] if reference is None else reference
    timings = [
        Timing(
            workload, name, statistics.median(times[name]), first[name], _error(answer, expected)
        )
        for name, answer in answers.items()
    ]
    ours = next(timing for timing in timings if timing.contender == OURS)
    print(f"\n{workload}")
    print(f"  {'':34}{'first ms':>11}{'÷ ours':>8}{'warm ms':>11}{'÷ ours':>8}     error")
    for t in timings:
        error = "" if t.error is None else f"{t.error:10.0e}"
        flag = "" if t.error is None or t.error <= tolerance else "  DISAGREES"
        cold = f"{1e3 * t.first:11.0f}{t.first / ours.first:8.2f}"
        warm = f"{1e3 * t.seconds:11.2f}{t.seconds / ours.seconds:8.2f}"
        print(f"  {t.contender:34}{cold}{warm}{error}{flag}")
    if ours.error is not None and not ours.error <= tolerance:
        raise AssertionError(f"{workload}: our answer is off by {ours.error:.1e}")
    return timings


def _time(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = jax.block_until_ready(run())
    seconds = time.perf_counter() - start
    # BLAS threads spin for a while after their work, which would be charged to the next in turn.
    time.sleep(min(3 * seconds, _LONGEST_PAUSE))
    return seconds, answer


def _error(answer: Any, expected: Any) -> float | None:
    if answer is None:
        return None
    got, want = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)
        for tree in (answer, expected)
    )
    return float(np.max(np.abs(got - want)) / np.max(np.abs(want)))


if __name__ == "__main__":
    module, name, contender = sys.argv[1:]
    print(_time(importlib.import_module(module).WORKLOADS[name]().contenders[contender])[0])
