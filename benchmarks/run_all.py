"""Run the benchmarks on the device that JAX finds; print tables, and write JSON and a chart.

    python benchmarks/run_all.py [--quick] [--check] [--out FOLDER] [--limit SECONDS] [NAME ...]

Each benchmark has a process of its own, so that none inherits compiled code or memory, and
one that fails does not stop the rest. They measure the checkout that holds this file.

`--quick` runs these in float32, and skips a peer that is not installed:

    answers            a bare family, the catalogue, the GLM loss, fits and natural gradient,
                       against NumPy and scipy in float64
    glm_loss:logistic  the loss and its gradient, as a share of the measured memory bandwidth
    training           three training steps, beside optax with distrax or numpyro
    glm_device:large   a logistic fit of 10⁶ × 50 on the device, beside plain Newton steps
    glm_device:many    10,000 Poisson fits likewise

On an accelerator the loss reads 4 GiB, training batches are 32 times as large, and the large fit
has twice the rows. A wrong answer, an error or a stop gives a non-zero exit status.
"""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

from harness import OURS, installed

HERE = Path(__file__).resolve().parent
QUICK = ("answers", "glm_loss:logistic", "training", "glm_device:large", "glm_device:many")
FULL = (
    "answers",
    "training",
    "glm_loss",
    "glm_fit",
    "glm_many",
    "glm_path",
    "glm_screen",
    "glm_search",
    "mixture",
    "hmm",
    "variational",
    "heads",
    "bare_family",
    "distributions",
    "glm_loss:sweep",
    "glm_scaling",
    "convergence",
    "rbm",
    "glm_device:large",
    "glm_device:many",
)
NAMES = tuple(dict.fromkeys(FULL + QUICK))
CHARTED = FULL[2:11]
PACKAGES = ("jax", "jaxlib", "optax", "numpy", "numpyro", "scikit-learn", "torch")
# After so many seconds `--quick` stops a benchmark, so that a hang leaves time for the others.
QUICK_LIMIT = 240


def describe_machine() -> dict:
    import jax

    device, versions = jax.devices()[0], {"python": platform.python_version()}
    for package in PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    name = device.device_kind if device.platform != "cpu" else f"{os.cpu_count()} CPU cores"
    return {"device": name, "versions": versions}


def run_here(name: str, folder: Path) -> bool:
    """Run one benchmark in this process, save its results, and say whether all were right."""
    machine, (module, _, function) = describe_machine(), name.partition(":")
    versions = ", ".join(map(" ".join, machine["versions"].items()))
    print(f"\n=== {name}, on {machine['device']} ({versions})")
    rows = list(
        map(dataclasses.asdict, getattr(importlib.import_module(module), function or "run")())
    )
    results = machine | {"verdicts" if name == "answers" else "timings": rows}
    result_file(name, folder).write_text(json.dumps(results, indent=1))
    return not any(row.get("fault") for row in rows)


def run_apart(name: str, folder: Path, limit: float | None) -> str:
    """Run one benchmark in a new process, and say how it ended."""
    paths = [str(HERE.parent / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # or a first call might not compile
        # JAX would take most of a GPU's memory at once, and leave none to PyTorch or to a child.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    result_file(name, folder).unlink(missing_ok=True)
    command = [sys.executable, __file__, "--here", "--out", folder, name]
    try:
        failed = subprocess.run(command, env=environment, timeout=limit).returncode
    except subprocess.TimeoutExpired:
        return "STOPPED at the limit"
    return "FAILED" if failed else "done"


def result_file(name: str, folder: Path) -> Path:
    return folder / f"{name.replace(':', '_')}.json"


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


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help=f"run only {', '.join(QUICK)}")
    parser.add_argument("--limit", type=float, help="the most seconds for one benchmark")
    parser.add_argument("--out", type=Path, default=HERE / "results")
    parser.add_argument("--check", action="store_true", help="first run the tests on this device")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.here:
        return run_here(arguments.names[0], arguments.out)
    if arguments.check:
        optimized = os.environ | {"JEXPFAM_TEST_OPTIMIZED": "1"}
        subprocess.run(
            [sys.executable, "-m", "pytest", "--extended"],
            cwd=HERE.parent,
            env=optimized,
            check=True,
        )
    limit, endings = arguments.limit or (QUICK_LIMIT if arguments.quick else None), {}
    for name in arguments.names or (QUICK if arguments.quick else FULL):
        start = time.perf_counter()
        endings[name] = run_apart(name, arguments.out, limit), time.perf_counter() - start
    print(f"\n=== results are in {arguments.out}")
    for name, (ending, seconds) in endings.items():
        print(f"  {name:20}{seconds:6.0f} s  {ending}")
    if not arguments.quick and installed("matplotlib"):
        draw_chart(arguments.out)
    return all(ending == "done" for ending, _ in endings.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
