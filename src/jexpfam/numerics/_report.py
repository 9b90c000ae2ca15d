"""Tables that read well as text and in a notebook."""

import html
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

from jexpfam.numerics.saving._format import builds, saved_as
from jexpfam.numerics.solvers._status import describe_status
from jexpfam.numerics.tracing._static import origin

Table = Sequence[Sequence[str]]


@saved_as(lambda report: origin("report", text=report[:], html=report._html))
class Report(str):
    """Text that shows without quotes at a prompt, and as a table in a notebook."""

    _html: str

    @classmethod
    def of(
        cls, title: str, facts: Sequence[tuple[str, str]], table: Table, notes: Sequence[str] = ()
    ) -> "Report":
        """A title, labelled facts, a table whose first row is its header, and notes."""
        return _report(_as_text(title, facts, table, notes), _as_html(title, facts, table, notes))

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


@builds("report")
def _report(text: str, html: str) -> Report:
    report = Report(text)
    report._html = html
    return report


def number(value: SupportsFloat, digits: int = 6, blank: str = "NaN") -> str:
    """A number to `digits` significant digits, and a count in full."""
    value = float(value)
    if math.isnan(value):
        return blank
    return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.{digits}g}"


def describe_result(result: Any, *names: str) -> str:
    """A solver's result in one line: its family if it has one, the named fields and its status."""
    family = [str(result.family)] if hasattr(result, "family") else []
    fields = [*family, *(f"{name}={getattr(result, name)!s}" for name in names)]
    return f"{type(result).__name__}({', '.join(fields)}, status={describe_status(result.status)})"


def _as_text(
    title: str, facts: Sequence[tuple[str, str]], table: Table, notes: Sequence[str]
) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in table
    ]
    label_width = max((len(label) for label, _ in facts), default=0) + 2
    head = [f"{label + ':':{label_width}}{value}" for label, value in facts]
    rule = "-" * max(len(lines[0]), len(title))
    return "\n".join([title, *head, rule, lines[0], rule, *lines[1:], rule, *notes])


def _as_html(
    title: str, facts: Sequence[tuple[str, str]], table: Table, notes: Sequence[str]
) -> str:
    def line(row: Sequence[str], tag: str = "td") -> str:
        cells = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row[1:])
        return f'<tr><th style="text-align: left">{html.escape(row[0])}</th>{cells}</tr>'

    return (
        f"<div><p><strong>{html.escape(title)}</strong></p>"
        f"<table>{''.join(map(line, facts))}</table>"
        f"<table><thead>{line(table[0], 'th')}</thead>"
        f"<tbody>{''.join(map(line, table[1:]))}</tbody></table>"
        f"{''.join(f'<p>{html.escape(note)}</p>' for note in notes)}</div>"
    )
