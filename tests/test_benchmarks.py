"""The benchmarks notice a wrong answer. Nothing is timed here."""

import importlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_each_wrong_answer_is_named_and_the_checks_go_on(benchmark_module):
    def broken():
        raise RuntimeError("out of memory")

    def planted():
        yield "off", jnp.array([1.0, 2.001]), [1, 2], 1e-5
        yield "nan", jnp.array(np.nan), 1, 1e-5
        yield "shape", jnp.ones(2), 1, 1e-5
        yield "dtype", jnp.ones((), jnp.float16), 1, 1e-5
        yield "place", np.ones((), np.float32), 1, 1e-5
        yield "right", jnp.array([1.0, 2.0]), [1, 2], 1e-5

    assert [verdict.fault for verdict in benchmark_module("answers").run([broken, planted])] == [
        "raised RuntimeError",
        "over the tolerance of 1e-05",
        "over the tolerance of 1e-05",
        "shape (2,), not ()",
        "float16, not float32",
        "not on the device",
        "",
    ]


def test_a_race_fails_for_our_faults_and_not_for_a_peers(benchmark_module):
    def race(**others):
        contenders = {"jexpfam": lambda: 1.0, **others}
        return benchmark_module("harness").race("race", contenders, tolerance=1e-6, rounds=1)

    assert [t.error for t in race(wrong=lambda: 2.0, broken=lambda: 1 / 0)] == [0, 1]
    with pytest.raises(AssertionError, match=r"jexpfam_b raised Zero.*jexpfam_a is off by 1\.0e"):
        race(jexpfam_a=lambda: 2.0, jexpfam_b=lambda: 1 / 0)
