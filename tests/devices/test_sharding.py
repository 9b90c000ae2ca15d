"""Rows spread over devices and over processes."""

import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


@pytest.mark.slow
def test_four_devices_give_equal_answers_without_gathering_rows():
    script = Path(__file__).with_name("sharded_checks.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "all equal" in done.stdout, done.stderr[-3000:]


@pytest.mark.slow
def test_two_processes_fit_one_model():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, EXAMPLE, address, "2", index], stdout=subprocess.PIPE, text=True
        )
        for index in "01"
    ]
    try:
        output, _ = (worker.communicate(timeout=240)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    X, y = map(
        np.concatenate, zip(*map(runpy.run_path(str(EXAMPLE))["local_rows"], (0, 1)), strict=True)
    )
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-12).params
    np.testing.assert_allclose(
        np.array(output.split("params:")[1].split(), float), expected, rtol=1e-8
    )
