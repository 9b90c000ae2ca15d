"""Run the benchmarks on the device that JAX finds; print tables, and write JSON and a chart.

    python benchmarks/run_all.py [--check] [--out FOLDER] [NAME ...]

Each benchmark has a process of its own, so that none inherits compiled code or memory.
"""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from harness import OURS

HERE = Path(__file__).parent
NAMES = (
    "training",
    "glm_loss",
    "glm_fit",
    "glm_many",
    "glm_path",
    "glm_screen",
    "glm_search",
    "mixture",
    "heads",
    "distributions",
    "glm_loss:sweep",
    "glm_scaling",
    "convergence",
    "rbm",
)
CHARTED = NAMES[1:8]


def run_one(name: str, folder: Path) -> None:
    module, _, function = name.partition(":")
    timings = getattr(importlib.import_module(module), function or "run")()
    import jax

    device = jax.devices()[0]
    results = {
        "device": device.device_kind if device.platform != "cpu" else f"{os.cpu_count()} CPU cores",
        "versions": {"python": platform.python_version(), "jax": jax.__version__},
        "timings": [dataclasses.asdict(timing) for timing in timings],
    }
    (folder / f"{name.replace(':', '_')}.json").write_text(json.dumps(results, indent=1))


def speedups(timings: list[dict], key: str) -> dict[str, float]:
    """For each workload, the time of the fastest peer that gave an answer, over ours."""
    found = {}
    for workload in dict.fromkeys(timing["workload"] for timing in timings):
        rows = {t["contender"]: t for t in timings if t["workload"] == workload}
        peers = [t[key] for name, t in rows.items() if OURS not in name and t["error"] is not None]
        if peers:
            found[workload] = min(peers) / rows[OURS][key]
    return found


def draw_chart(folder: Path) -> None:
    from matplotlib.figure import Figure

    paths = [path for name in CHARTED if (path := folder / f"{name}.json").exists()]
    results = [json.loads(path.read_text()) for path in paths]
    timings = [timing for result in results for timing in result["timings"]]
    panels = {"first call": speedups(timings, "first"), "warm": speedups(timings, "seconds")}
    if not panels["warm"]:
        return
    figure = Figure(figsize=(11, 1.2 + 0.36 * len(panels["warm"])), layout="constrained")
    figure.supxlabel(f"fastest peer's time ÷ ours, on {results[0]['device']}", fontsize=10)
    every = [ratio for ratios in panels.values() for ratio in ratios.values()]
    both = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (title, ratios) in zip(both, panels.items(), strict=True):
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios.values()]
        bars = axes.barh(list(ratios), [r - 1 for r in ratios.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2g}×" for ratio in ratios.values()], padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=title, xlim=(min(0.9, 0.08 * min(every)), 5 * max(every)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="y", labelsize=8)
    both[0].invert_yaxis()
    figure.savefig(folder / "speedups.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, default=HERE / "results")
    parser.add_argument("--check", action="store_true", help="first run the tests on this device")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.here:
        return run_one(arguments.names[0], arguments.out)
    if arguments.check:
        optimized = os.environ | {"JEXPFAM_TEST_OPTIMIZED": "1"}
        subprocess.run(
            [sys.executable, "-m", "pytest", "--extended"],
            cwd=HERE.parent,
            env=optimized,
            check=True,
        )
    for name in arguments.names or NAMES:
        subprocess.run(
            [sys.executable, __file__, "--here", "--out", arguments.out, name], check=True
        )
    draw_chart(arguments.out)


if __name__ == "__main__":
    main()
