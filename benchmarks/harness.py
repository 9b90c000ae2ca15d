"""What all benchmarks share: contenders timed in turns, with their answers compared."""

import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

OURS = "jexpfam"
_LONGEST_PAUSE = 0.25


@dataclasses.dataclass
class Timing:
    """One contender on one workload. `first` includes compilation; `seconds` is a warm median."""

    workload: str
    contender: str
    seconds: float
    first: float
    error: float | None


def installed(package: str) -> bool:
    """Whether a peer can be imported. A missing one is reported and skipped."""
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"skipping {package}: not installed")
    return found


def race(
    workload: str,
    contenders: Mapping[str, Callable[[], Any]],
    *,
    tolerance: float,
    rounds: int = 5,
    reference: Any = None,
) -> list[Timing]:
    """Time the contenders in turns, and print a table with their ratios to ours.

    Each answer is compared with `reference`, or else with ours, relative to its largest entry. A
    peer that is off by more than `tolerance` is marked; ours raises. A contender that returns
    `None` is a yardstick, with no answer to compare.
    """
    first, answers = {}, {}
    for name, run in contenders.items():
        first[name], answers[name] = _time(run)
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
    print(f"\n{workload}\n  {'':34}{'warm ms':>11}{'first ms':>11}{'÷ ours':>9}{'error':>10}")
    for t in timings:
        error = "" if t.error is None else f"{t.error:10.0e}"
        flag = "" if t.error is None or t.error <= tolerance else "  DISAGREES"
        ratio = t.seconds / ours.seconds
        milliseconds = f"{1e3 * t.seconds:11.2f}{1e3 * t.first:11.0f}"
        print(f"  {t.contender:34}{milliseconds}{ratio:9.2f}{error}{flag}")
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
