"""Tests run with x64 on and XLA's optimiser off, unless they are marked `default_mode`."""

import itertools
import os

import jax
import pytest

_TESTS_BETWEEN_CLEARINGS = 150
_finished = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--default-mode",
        action="store_true",
        help="leave JAX as users have it, and run the tests marked default_mode, slow ones too",
    )


def pytest_configure(config):
    if config.getoption("--default-mode"):
        return
    jax.config.update("jax_enable_x64", True)
    # Compiling takes most of the suite's time. Through the environment, this reaches subprocesses.
    if not os.environ.get("JEXPFAM_TEST_OPTIMIZED"):
        flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
        if jax.__version_info__ < (0, 11):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--default-mode"):
            return item.get_closest_marker("default_mode")
        return config.getoption("--extended") or not item.get_closest_marker("slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_logfinish():
    """Compiled programs hold memory mappings, and past Linux's 65,530 the compiler crashes."""
    if next(_finished) % _TESTS_BETWEEN_CLEARINGS == 0:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _precision(request):
    with jax.enable_x64(not request.node.get_closest_marker("default_mode")):
        yield
