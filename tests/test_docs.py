"""Every Python block of the README and the docs runs, and so does the quickstart.

The comment lines directly under a `print` are its output, and are checked: see `agrees`.
"""

import ast
import collections
import inspect
import io
import itertools
import re
import runpy
import sys
import types
from decimal import Decimal, InvalidOperation
from pathlib import Path

import jax
import pytest
from marks import slow_if

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]
TOKEN = re.compile(r"\.\.\.|[-+]?\d+(?:\.(?!\.\.)\d*)?(?:e[-+]?\d+)?|\S")


def agrees(shown, printed):
    """Spaces do not count, `...` stands for anything, and a number holds to the digits shown."""

    def is_same(a, b):
        try:
            return abs(Decimal(a) - Decimal(b)) < Decimal(1).scaleb(Decimal(a).as_tuple().exponent)
        except InvalidOperation:
            return a == b

    tokens, ends = TOKEN.findall(printed), {0}
    for token in TOKEN.findall(shown):
        if token == "..." and ends:
            ends = set(range(min(ends), len(tokens) + 1))
        else:
            ends = {i + 1 for i in ends if i < len(tokens) and is_same(token, tokens[i])}
    return len(tokens) in ends


def run(block, name, namespace):
    """Run a block, and return a line for each `print` that is not as its comments say."""
    printed, lines, faults = collections.defaultdict(io.StringIO), block.splitlines(), []

    def record(*values, **options):
        print(*values, **options, file=printed[inspect.currentframe().f_back.f_lineno])

    namespace["print"] = record
    exec(compile(block, name, "exec"), namespace)
    for node in ast.walk(ast.parse(block)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "print":
            call, after = lines[node.end_lineno - 1], map(str.strip, lines[node.end_lineno :])
            shown = [line[1:] for line in itertools.takewhile(lambda s: s.startswith("#"), after)]
            output = printed[node.lineno].getvalue()
            if shown and not agrees("\n".join(shown), output):
                faults.append(f"{call}\nprints\n{output}")
            if re.search(r"  # .*\d", call):
                faults.append(f"{call}\nhas a figure that is not checked. Put it on the next line.")
    return faults


@pytest.fixture
def _precision():
    """x64 is off, as a reader has it, until a page itself turns it on."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize(
    "page",
    slow_if(lambda page: page.stem not in ("README", "glm", "concepts"), PAGES),
    ids=lambda page: page.name,
)
def test_code_blocks_run_and_print_what_they_say(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    # A page is a module, so that its functions can be pickled.
    module = types.ModuleType(f"{page.stem}_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    blocks = BLOCK.findall(page.read_text("utf-8"))
    faults = [fault for block in blocks for fault in run(block, page.name, vars(module))]
    assert not faults, "\n".join(faults)


def test_a_wrong_output_is_found():
    def faults(shown):
        return run(f"print('mean', [5.38, -0.5])\n# {shown}\n", "example", {})

    assert not faults("mean [5.4, -0.50]") and not faults("... -0.5]")
    assert all(map(faults, ["mean [20, -0.5]", "mean [5.38, 0.5]", "mean", "... 5.40 ..."]))
    assert run("print(5.38)  # near 20", "example", {})


def test_the_quickstart_prints_the_rand_regression(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    output = capsys.readouterr().out
    # The mean of the visits, and statsmodels' coefficient of the coinsurance rate.
    assert "2.8604 visits" in output and re.search(r"lncoins +-0.0525", output)
