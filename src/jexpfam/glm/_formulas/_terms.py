"""From evaluated expressions to the columns of a design, with factors kept as codes."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.parser.types import Factor, Term
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from jexpfam.glm._formulas._parsing import shown
from jexpfam.glm._formulas._values import Labels, Value, plain
from jexpfam.numerics._sizes import MAX_FORMULA_ENTRIES


class Coding(NamedTuple):
    """The names of a factor's columns, and a `table` with an entry for each level.

    For indicators the entry is the number of the one column in which that level is 1, or −1. For
    other contrasts it is the level's row of the contrast matrix.
    """

    names: list[str]
    table: np.ndarray


class Levels(NamedTuple):
    """A factor's training levels. `codings[True]` omits the reference level; `[False]` keeps it."""

    labels: list[Any]
    reference: int
    codings: dict[bool, Coding]

    @classmethod
    def of(cls, expression: str, value: Labels, reductions: set[bool]) -> "Levels":
        """The levels that were named, or else those that occur, in order."""
        data, contrasts = value.data, value.contrasts
        seen = np.bincount(data.codes, minlength=len(data.categories)) > 0
        labels = list(data.categories[seen] if value.levels is None else value.levels)
        if contrasts is None or isinstance(contrasts, type):
            contrasts = (contrasts or TreatmentContrasts)()
        if not isinstance(contrasts, Contrasts):
            contrasts = CustomContrasts(contrasts)
        are_indicators = isinstance(contrasts, TreatmentContrasts)

        def coding(reduced: bool) -> Coding:
            fields = contrasts.get_coding_column_names(labels, reduced_rank=reduced)
            pattern = contrasts.get_factor_format(labels, reduced_rank=reduced)
            names = [pattern.format(name=shown(expression), field=field) for field in fields]
            if not are_indicators:
                return Coding(names, np.array(contrasts.get_coding_matrix(labels, reduced), float))
            places = {field: place for place, field in enumerate(fields)}
            return Coding(names, np.array([places.get(label, -1) for label in labels], np.int32))

        reference = int(coding(True).table.argmin()) if are_indicators else 0
        return cls(list(map(plain, labels)), reference, {r: coding(r) for r in reductions})

    def codes(self, expression: str, value: Value) -> np.ndarray:
        """Each row's place among the levels."""
        data = value.data if isinstance(value, Labels) else pd.Categorical(*value.values())
        known = {label: code for code, label in enumerate(self.labels)}
        places = [known.get(plain(label), -1) for label in data.categories]
        codes = np.array(places, np.int32)[data.codes]
        if (codes < 0).any():
            unseen = list(map(plain, data[codes < 0].unique()))[:8]
            raise ValueError(
                f"`{shown(expression)}` holds levels that the model does not know: {unseen}, the "
                f"first in row {np.argmin(codes)}. Its levels start {self.labels[:8]}."
            )
        return codes


class TermBlock(NamedTuple):
    """Columns of one term: all products of a column from each of the `factors`, times `scale`.

    A factor is an expression, and whether its reference level is left out. `term` holds the
    expressions of the whole term, which may need several blocks for full rank.
    """

    factors: tuple[tuple[str, bool], ...]
    scale: float
    term: tuple[str, ...]

    def width(self, values: Mapping[str, Any], levels: Mapping[str, Levels]) -> int:
        """The number of columns."""
        return math.prod(
            len(levels[name].codings[reduced].names if name in levels else values[name])
            for name, reduced in self.factors
        )


def find_blocks(terms: Sequence[Term], values: Mapping[str, Value]) -> list[TermBlock]:
    """Let formulaic choose a full-rank coding of the terms, on two stand-in rows."""

    def stand_in(value: Value) -> Any:
        spans = isinstance(value, Labels) and value.spans_intercept
        return pd.Categorical(["a", "b"]) if spans else [0.0, 1.0]

    def looked_up(factor: Factor) -> Factor:
        return Factor(factor.expr, eval_method="lookup") if factor.expr in values else factor

    frame = pd.DataFrame({name: stand_in(value) for name, value in values.items()}, index=[0, 1])
    formula = SimpleFormula([Term(map(looked_up, t.factors)) for t in terms], _ordering="none")
    return [
        TermBlock(
            tuple((part.factor.expr, bool(part.reduced)) for part in scoped.factors),
            float(scoped.scale),
            tuple(factor.expr for factor in term.term.factors if factor.expr in values),
        )
        for term in formula.get_model_matrix(frame).model_spec.structure
        for scoped in term.scoped_terms
    ]


@dataclasses.dataclass
class EncodedDesign:
    """A design on the host: dense columns, and factors whose level 0 has no column.

    `names` are in the formula's order, `terms` holds the `TermBlock.term` of each, and `order`
    their places in the design.
    """

    dense: np.ndarray
    factors: list[tuple[np.ndarray, int]]
    names: tuple[str, ...]
    terms: list[tuple[str, ...]]
    order: np.ndarray


def build_columns(
    blocks: Sequence[TermBlock],
    values: Mapping[str, Value],
    levels: Mapping[str, Levels],
    num_rows: int,
    keep_codes: bool,
) -> EncodedDesign:
    """The columns of all blocks but the intercept's. In a block the first factor runs fastest."""
    used = dict.fromkeys(name for block in blocks for name, _ in block.factors)
    codes = {name: levels[name].codes(name, values[name]) for name in used if name in levels}
    numbers = {name: _numbers(name, values[name]) for name in used if name not in levels}
    dense: list[np.ndarray] = []
    factors, names, terms, is_coded = [], [], [], []
    for block in (block for block in blocks if block.factors):
        parts = [
            levels[name].codings[reduced].names if name in levels else list(numbers[name])
            for name, reduced in block.factors
        ]
        width = math.prod(map(len, parts))
        are_indicators = block.scale == 1 and all(
            name in levels and levels[name].codings[reduced].table.ndim == 1
            for name, reduced in block.factors
        )
        if keep_codes and are_indicators and width:
            cells = _cells(block, codes, levels)
            if any(reduced for _, reduced in block.factors):
                factor, count = cells + 1, width
            else:
                dense.append(cells == 0)
                factor, count = cells, width - 1
            factors += [(factor, count + 1)] * (count > 0)
        else:
            count = 0
            if num_rows * (len(dense) + width) > MAX_FORMULA_ENTRIES:
                raise ValueError(
                    f"`{':'.join(map(shown, block.term))}` expands to {width} dense columns of "
                    f"{num_rows} rows, past the limit of {MAX_FORMULA_ENTRIES} entries. Pass a "
                    "scipy.sparse matrix to `glm.fit`."
                )
            dense += _products(block, numbers, codes, levels) if width else []
        names += [":".join(reversed(product)) for product in itertools.product(*reversed(parts))]
        terms += [block.term] * width
        is_coded += [False] * (width - count) + [True] * count

    given = [column for value in numbers.values() for column in value.values()]
    floats = [column.dtype for column in given if column.dtype.kind == "f"]
    dtype = np.result_type(np.float32, *floats) if floats else np.float64
    matrix = np.stack(dense, dtype=dtype).T if dense else np.zeros((num_rows, 0), dtype)
    order = np.argsort(np.argsort(is_coded, kind="stable"))
    return EncodedDesign(matrix, factors, tuple(names), terms, order)


def _numbers(expression: str, value: Value) -> dict[str, np.ndarray]:
    if isinstance(value, Labels):
        raise ValueError(
            f"`{shown(expression)}` held numbers in the fit, but here text or categories."
        )
    for name, column in value.items():
        if np.isinf(column).any():
            raise ValueError(
                f"`{name}` is infinite in {np.isinf(column).sum()} rows, the first of which is "
                f"number {np.isinf(column).argmax()} of the complete ones. Remove or change them."
            )
    return value


def _cells(
    block: TermBlock, codes: Mapping[str, np.ndarray], levels: Mapping[str, Levels]
) -> np.ndarray:
    """The one column of a block of indicators in which each row is 1; −1 if there is none."""
    cells: Any = None
    for name, reduced in reversed(block.factors):
        fields, table = levels[name].codings[reduced]
        own = table[codes[name]]
        if cells is not None:
            own = np.where((cells < 0) | (own < 0), -1, cells * len(fields) + own)
        cells = own
    return cells


def _products(
    block: TermBlock,
    numbers: Mapping[str, dict[str, np.ndarray]],
    codes: Mapping[str, np.ndarray],
    levels: Mapping[str, Levels],
) -> list[np.ndarray]:
    def columns_of(name: str, reduced: bool) -> list[Any]:
        if name in numbers:
            return list(numbers[name].values())
        fields, table = levels[name].codings[reduced]
        if table.ndim == 1:
            return [(table == place)[codes[name]] for place in range(len(fields))]
        return [column[codes[name]] for column in table.T]

    parts = [columns_of(name, reduced) for name, reduced in reversed(block.factors)]
    scale: Any = block.scale  # a float, so that booleans and integers multiply as floats
    return [math.prod(product, start=scale) for product in itertools.product(*parts)]
