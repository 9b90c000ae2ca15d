"""Signs that a column of text does not hold the levels that its author meant."""

import ast
import collections
import re
from collections.abc import Iterable

from jexpfam.glm._formulas._parsing import shown, syntax_tree
from jexpfam.numerics.solvers._status import warn

_NUMBER = re.compile(r"[-+−]?[$€£]?[-+−]?[.,]?\d[\d.,_ ]*(e[-+]?\d+)? ?[%$€£]?")
_MISSING = {"", "?", "na", "n/a", "nan", "<na>", "null"}


def taken_as_typed(expression: str) -> list[str]:
    """The names whose text decides the value as it stands: alone, or in a comparison."""
    nodes = [tree := syntax_tree(expression)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            nodes += [node.left, *node.comparators]
    return [shown(node.id) for node in nodes if isinstance(node, ast.Name)]


def warn_of_typing(name: str, levels: Iterable[str]) -> None:
    """Warn of numbers as text, of blanks, and of levels that differ only in case or spaces."""
    spellings = collections.defaultdict(list)
    for level in levels:
        spellings[" ".join(level.split()).casefold()].append(level)
    blanks = [level for key in sorted(_MISSING & spellings.keys()) for level in spellings.pop(key)]
    words = [own[0] for key, own in spellings.items() if not _NUMBER.fullmatch(key)]
    faults = []
    if 2 * len(words) < len(spellings):
        numbers = [own[0] for key, own in spellings.items() if _NUMBER.fullmatch(key)]
        others = f", beside {words[:4]}" * bool(words)
        faults.append(f"holds numbers as text, such as {numbers[:4]}{others}: convert them")
    if alike := [own for own in spellings.values() if len(own) > 1]:
        faults.append(f"has levels that differ only in case or spaces, {alike[:4]}: unify them")
    if blanks:
        faults.append(f"has the levels {blanks}, which look like missing values: make them None")
    if faults:
        warn(
            f"Column `{name}` is read as a factor. It {'. It '.join(faults)}. If its levels are "
            f"meant as they are, write `C({name})` or make the column categorical."
        )
