"""Rewrite the table of families.md from the docstrings: `python docs/make_family_table.py`."""

import inspect
import re
from pathlib import Path

from jexpfam import families

PAGE = Path(__file__).with_name("families.md")
MARK = "<!-- The table below is written by make_family_table.py. -->\n"
COLUMNS = ("Observation", "s", "Standard")


def row(name: str) -> str:
    factory = getattr(families, name)
    text = inspect.getdoc(factory)
    fields = dict(re.findall(r"^- (\w+): (.+)$", text, re.MULTILINE))
    cells = [fields[column] for column in COLUMNS]
    call = f"`{name}({', '.join(inspect.signature(factory).parameters)})`"
    return f"| {call} | {' | '.join(cells)} |\n"


def page() -> str:
    header = f"| Family | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|\n"
    before, rest = PAGE.read_text(encoding="utf-8").split(MARK)
    after = rest[rest.index("\n## ") :]
    return before + MARK + "\n" + header + "".join(map(row, families.__all__)) + after


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
