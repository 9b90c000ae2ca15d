"""Tests and doctests run with x64 on; float32 is tested by passing float32 arrays."""

import os
import re
from pathlib import Path

import jax

jax.config.update("jax_enable_x64", True)

# Compiling takes most of the suite's time. Set through the environment, this reaches subprocesses
# too; JEXPFAM_TEST_OPTIMIZED=1 leaves the compiler as users have it.
if not os.environ.get("JEXPFAM_TEST_OPTIMIZED"):
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run tests/extended.txt")


def pytest_collection_modifyitems(config, items):
    lines = (Path(__file__).parent / "tests" / "extended.txt").read_text().splitlines()
    extended = re.compile("|".join(line for line in lines if not line.startswith("#")))
    if not config.getoption("--extended"):
        config.hook.pytest_deselected(items=[i for i in items if extended.search(i.nodeid)])
        items[:] = [item for item in items if not extended.search(item.nodeid)]
