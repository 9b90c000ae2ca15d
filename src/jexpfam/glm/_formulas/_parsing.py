"""From the text of a formula to its expressions.

Any column name that is no plain identifier is replaced by an alias before formulaic or Python sees
it. So a column named `1`, `class` or `log(x)` cannot be taken for anything else.
"""

import ast
import itertools
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Term

from jexpfam.numerics.solvers._status import warn

_ALIAS = re.compile(r"\b_column_([0-9a-f]*)_\b")
_QUOTED = re.compile(r"""`([^`]*)`|'[^']*'|"[^"]*\"""")
_R_HABITS = {
    r"\([^()]*\|": "There are no mixed models: use `C(g)`, or `clusters=` for the standard errors.",
    r"\bas\.factor\(": "For `as.factor(g)` write `C(g)`.",
}


def alias(name: str) -> str:
    """The expression for a column."""
    is_plain = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    return name if is_plain and not keyword.iskeyword(name) else f"_column_{name.encode().hex()}_"


def shown(expression: str) -> str:
    """An expression as users write it. A column on its own has no backticks."""
    pattern = "{}" if _ALIAS.fullmatch(expression) else "`{}`"
    return _ALIAS.sub(lambda found: pattern.format(bytes.fromhex(found[1]).decode()), expression)


def as_expression(text: str, columns: Collection[str] = ()) -> str:
    """Python code from a column's name, or from code with names in backticks."""
    if text in columns:
        return alias(text)
    return _QUOTED.sub(lambda m: m[0] if m[1] is None else f" {alias(m[1])} ", text).strip()


def syntax_tree(expression: str) -> ast.expr:
    try:
        return ast.parse(expression, mode="eval").body
    except SyntaxError:
        raise ValueError(
            f"`{shown(expression)}` is neither a column of the data frame nor a Python expression."
        ) from None


def names_in(expressions: Iterable[str]) -> set[str]:
    """Every name that the expressions use, of a column or not."""
    trees = map(syntax_tree, expressions)
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def tables_in(expressions: Iterable[str]) -> set[str]:
    """The names in which values are looked up, as in `g.map(table)` or `table.loc[g]`."""
    found: list[ast.expr] = []
    for node in (node for e in expressions for node in ast.walk(syntax_tree(e))):
        match node:
            case ast.Call(ast.Attribute(_, "map" | "replace" | "isin"), arguments):
                found += arguments
            case ast.Attribute(table, "loc" | "reindex" | "get" | "index"):
                found.append(table)
            case ast.Subscript(table, key) if not isinstance(key, ast.Constant):
                found.append(table)
    return names_in(map(ast.unparse, found))


def ranked_in(expression: str) -> set[str]:
    """The names whose order of levels matters, as in `g >= "mid"` or `g.cat.codes`."""
    found: list[ast.expr] = []
    for node in ast.walk(syntax_tree(expression)):
        match node:
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
                found += left, right
            case ast.Attribute(ast.Attribute(column, "cat"), "codes"):
                found.append(column)
    return {shown(node.id) for node in found if isinstance(node, ast.Name)}


def taken_as_typed(expression: str) -> list[str]:
    """The names whose text decides the value as it stands: alone, or in a comparison."""
    nodes = [tree := syntax_tree(expression)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            nodes += [node.left, *node.comparators]
    return [shown(node.id) for node in nodes if isinstance(node, ast.Name)]


def require_clear_logic(expression: str) -> str:
    """Refuse `a > 0 & b`, which is `a > (0 & b)` in Python. It needs the text as it was typed."""
    for node in ast.walk(syntax_tree(expression)):
        for side in [node.left, *node.comparators] if isinstance(node, ast.Compare) else []:
            if isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr):
                inside = re.escape(ast.get_source_segment(expression, side) or "")
                comparison = ast.get_source_segment(expression, node) or ""
                if not re.search(rf"\(\s*{inside}\s*\)", comparison):
                    raise ValueError(
                        f"`{shown(expression)}` is evaluated as Python, where `&` and `|` come "
                        "before a comparison. Put each comparison in brackets, as in `(x > 0) & b`."
                    )
    return expression


def columns_in(expression: str, columns: Collection[str]) -> list[str]:
    """The columns that an expression reads. A name that is called is a function."""
    nodes, names = list(ast.walk(syntax_tree(expression))), []
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    for node in nodes:
        match node:
            case ast.Name(name) if node not in called:
                names.append(shown(name))
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                names.append(name)
    return [name for name in dict.fromkeys(names) if name in columns]


def parse(formula: str, columns: list[str]) -> tuple[list[str], list[list[Term]]]:
    """The expressions on the left, and the terms of each part on the right.

    `columns` are those that `.` stands for, unless the left reads them.
    """
    if not isinstance(formula, str):
        raise TypeError(
            f'`formula` must be a string such as "y ~ x", not {type(formula).__name__}.'
        )
    try:
        text = as_expression(formula)
        for token in reversed([t for t in tokenize(text) if t.kind.value == "name"]):
            text = text[: token.source_start] + alias(token.token) + text[token.source_end + 1 :]
        before = itertools.takewhile(lambda token: "~" not in token.token, tokenize(text))
        code = [token.token.strip() for token in before if token.kind.value in ("name", "python")]
        used = {name for expression in code for name in columns_in(expression, columns)}
        free = [alias(name) for name in columns if name not in used]
        parsed = Formula.from_spec(text, context={"__formulaic_variables_available__": free})
    except (FormulaicError, SyntaxError) as error:
        cause = shown(re.sub(r"\x1b\[[\d;]*m", "", str(error)))  # formulaic colours it
        hints = (hint for pattern, hint in _R_HABITS.items() if re.search(pattern, formula))
        raise ValueError(" ".join([f"The formula cannot be parsed: {cause}", *hints])) from error
    for token in (token for token in tokenize(text) if token.kind.value == "python"):
        require_clear_logic(token.token.strip())
    left = getattr(parsed, "lhs", None)
    if not isinstance(left, SimpleFormula) or not left or any(len(t.factors) > 1 for t in left):
        raise ValueError(
            f'The formula needs the response on its left, as in "y ~ x": {formula!r}. Wrap '
            "arithmetic in `I(...)`; for successes out of trials use `trials=`."
        )
    right = parsed.rhs if isinstance(parsed.rhs, tuple) else (parsed.rhs,)
    outcomes = [term.factors[0].expr for term in left]
    predictors = {_unwrapped(f.expr) for part in right for term in part for f in term.factors}
    if both := [shown(e) for e in map(_unwrapped, outcomes) if e in predictors]:
        raise ValueError(
            f"`{both[0]}` is the response, so remove it from the right of the formula."
        )
    return outcomes, [list(part) for part in right]


def _unwrapped(expression: str) -> str:
    """What stands inside any `C(...)` or `I(...)`."""
    match syntax_tree(expression):
        case ast.Call(ast.Name("C" | "I"), [inner, *_]):
            return _unwrapped(ast.unparse(inner))
    return expression


def cluster_ways(text: str, columns: Collection[str]) -> list[str]:
    """A factor for each way of clustering. As in a formula, `a + b` is two of them."""

    def summands(node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return summands(node.left) + summands(node.right)
        return [node]

    expression = require_clear_logic(as_expression(text, columns).lstrip("~ "))
    ways = summands(whole := syntax_tree(expression))
    if not all(isinstance(way, ast.Name | ast.Call) for way in ways):
        ways = [whole]
        if isinstance(whole, ast.BinOp) and len(columns_in(expression, columns)) > 1:
            warn(
                f"`clusters={text!r}` is read as arithmetic, which gives one column of labels. "
                'Wrap it in `I(...)` if that is meant; two-way clustering is "a + b".'
            )
    return [code if code.startswith("C(") else f"C({code})" for code in map(ast.unparse, ways)]
