"""No module imports itself by way of others, inside a function or for an annotation either."""

import ast
import graphlib
from pathlib import Path

import jexpfam

SOURCE = Path(jexpfam.__file__).parents[1]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_imports_form_no_cycle():
    paths = [p for p in SOURCE.glob("jexpfam/*/**/_*.py") if p.stem != "__init__"]
    modules = {".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in paths}
    graph = {name: set(imported(p)) for name, p in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("jexpfam.core._family") < order.index("jexpfam.core._density")
