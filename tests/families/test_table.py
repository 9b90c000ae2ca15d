"""The manual's table of families follows their docstrings."""

import runpy
from pathlib import Path


def test_the_table_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_family_table.py"))
    current = script["PAGE"].read_text(encoding="utf-8")
    assert current == script["page"](), "Run `python docs/make_family_table.py`."
