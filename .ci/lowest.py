"""Print pip constraints that pin each declared dependency to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        if bound := re.fullmatch(r"([\w-]+)>=([\d.]+)", requirement):
            print(f"{bound[1]}=={bound[2]}")
