"""Marks for some of the cases of a parametrised test."""

import pytest


def slow_if(is_slow, cases):
    """The cases, of which those that pass the test run only with `--extended`."""
    return [pytest.param(case, marks=[pytest.mark.slow] * bool(is_slow(case))) for case in cases]
