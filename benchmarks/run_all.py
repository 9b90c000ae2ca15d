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
    "glm_loss",
    "glm_fit",
    "glm_many",
    "glm_path",
    "mixture",
    "distributions",
    "glm_loss:sweep",
    "glm_scaling",
    "convergence",
    "rbm",
)
CHARTED = NAMES[:5]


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


def speedups(timings: list[dict]) -> dict[str, float]:
    """For each workload, the time of the fastest peer that gave an answer, over ours."""
    found = {}
    for workload in dict.fromkeys(timing["workload"] for timing in timings):
        rows = {t["contender"]: t for t in timings if t["workload"] == workload}
        peers = [t for name, t in rows.items() if OURS not in name and t["error"] is not None]
        if peers:
            best = min(peers, key=lambda timing: timing["seconds"])
            found[f"{workload}\nbeside {best['contender']}"] = (
                best["seconds"] / rows[OURS]["seconds"]
            )
    return found


def draw_chart(folder: Path) -> None:
    from matplotlib.figure import Figure

    paths = [path for name in CHARTED if (path := folder / f"{name}.json").exists()]
    results = [json.loads(path.read_text()) for path in paths]
    ratios = speedups([timing for result in results for timing in result["timings"]])
    if not ratios:
        return
    figure = Figure(figsize=(9, 1 + 0.48 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=f"fastest peer's time ÷ ours, warm, on {results[0]['device']}")
    axes.set_xlim(min(0.9, 0.6 * min(ratios.values())), 1.8 * max(ratios.values()))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    axes.tick_params(axis="y", labelsize=8)
    axes.invert_yaxis()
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
