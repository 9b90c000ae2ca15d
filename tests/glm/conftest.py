import pytest

from jexpfam.glm._data import _running


@pytest.fixture(params=["host", pytest.param("traced", marks=pytest.mark.slow)])
def route(request, monkeypatch):
    """Run a test on the host, and again traced, as concrete data on an accelerator are."""
    if request.param == "traced":
        monkeypatch.setattr(_running, "is_on_cpu", lambda array: False)
        monkeypatch.setattr(_running, "is_on_host", lambda *trees: False)
    return request.param
