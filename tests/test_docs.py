"""Every Python block of the README and the docs runs, and so does the quickstart."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)


def test_the_quickstart_prints_the_rand_regression(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    output = capsys.readouterr().out
    # The mean of the visits, and statsmodels' coefficient of the coinsurance rate.
    assert "2.8604 visits" in output and re.search(r"lncoins +-0.0525", output)
