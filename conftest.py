"""Tests run with x64 on and XLA's optimiser off, unless they are marked `default_mode`."""

import gc
import itertools
import os
from pathlib import Path

import jax
import pytest

# XLA maps memory for each kernel that it compiles, and the process dies at Linux's limit of 65,530.
_MEMORY_MAPS = Path("/proc/self/maps")
_MOST_MAPS, _TESTS_BETWEEN_COUNTS = 40_000, 20
_finished = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--default-mode",
        action="store_true",
        help="leave JAX as users have it, and run the tests marked default_mode, slow ones too",
    )


def pytest_configure(config):
    # Tracing and compiling take most of the time. These settings shorten both.
    gc.set_threshold(100_000, 20, 20)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if hasattr(config, "cache") and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
    if config.getoption("--default-mode"):
        return
    jax.config.update("jax_enable_x64", True)
    if not os.environ.get("JEXPFAM_TEST_OPTIMIZED"):
        flags = [
            "--xla_backend_optimization_level=0",
            "--xla_llvm_disable_expensive_passes=true",
            "--xla_cpu_parallel_codegen_split_count=1",
            "--xla_disable_hlo_passes=while-loop-invariant-code-motion",
        ]
        if jax.__version_info__ < (0, 11):
            flags.append("--xla_cpu_use_fusion_emitters=false")
            # With two threads, this release deadlocks when two batched LAPACK calls run at once.
            os.environ.setdefault("PJRT_NPROC", "1")
        # Through the environment, they reach subprocesses.
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--default-mode"):
            return item.get_closest_marker("default_mode")
        return config.getoption("--extended") or not item.get_closest_marker("slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_logfinish():
    is_due = next(_finished) % _TESTS_BETWEEN_COUNTS == 0 and _MEMORY_MAPS.exists()
    if is_due and _MEMORY_MAPS.read_bytes().count(b"\n") > _MOST_MAPS:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _precision(request):
    with jax.enable_x64(not request.node.get_closest_marker("default_mode")):
        yield
