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

from jexpfam.glm._formulas._frames import Labels, Value
from jexpfam.numerics._arrays import float_dtype

# Entries of the dense columns, which is 16 GB in float64.
_MAX_ENTRIES = 1 << 31


@dataclasses.dataclass(frozen=True)
class Levels:
    """A factor's levels and contrasts, as the training rows fixed them."""

    labels: list[Any]
    contrasts: Contrasts

    @classmethod
    def of(cls, value: Labels) -> "Levels":
        """The levels that were named, or else those that occur, in order."""
        data, contrasts = value.data, value.contrasts
        seen = np.bincount(data.codes, minlength=len(data.categories)) > 0
        if contrasts is None or isinstance(contrasts, type):
            contrasts = (contrasts or TreatmentContrasts)()
        if not isinstance(contrasts, Contrasts):
            contrasts = CustomContrasts(contrasts)
        return cls(list(data.categories[seen] if value.levels is None else value.levels), contrasts)

    def codes(self, expression: str, value: Value) -> np.ndarray:
        """Each row's place among the levels."""
        data = value.data if isinstance(value, Labels) else pd.Categorical(*value.values())
        known = {label: code for code, label in enumerate(self.labels)}
        codes = np.array([known.get(label, -1) for label in data.categories], np.int32)[data.codes]
        if (codes < 0).any():
            unseen = list(data[codes < 0].unique())[:8]
            raise ValueError(
                f"`{expression}` holds levels that the model does not know: {unseen}, the first in "
                f"row {np.argmin(codes)}. Its levels start {self.labels[:8]}."
            )
        return codes

    def fields(self, reduced: bool) -> list[Any]:
        return list(self.contrasts.get_coding_column_names(self.labels, reduced_rank=reduced))

    def names(self, expression: str, reduced: bool) -> list[str]:
        pattern = self.contrasts.get_factor_format(self.labels, reduced_rank=reduced)
        return [pattern.format(name=expression, field=field) for field in self.fields(reduced)]


class Block(NamedTuple):
    """All products of the columns of `(expression, whether its reference level is left out)`."""

    factors: tuple[tuple[str, bool], ...]
    scale: float


def find_blocks(terms: Sequence[Term], values: Mapping[str, Value]) -> list[Block]:
    """Let formulaic choose a full-rank coding of the terms, on two stand-in rows."""

    def stand_in(value: Value) -> Any:
        spans = isinstance(value, Labels) and value.spans_intercept
        return pd.Categorical(["a", "b"]) if spans else [0.0, 1.0]

    def looked_up(factor: Factor) -> Factor:
        return Factor(factor.expr, eval_method="lookup") if factor.expr in values else factor

    frame = pd.DataFrame({name: stand_in(value) for name, value in values.items()}, index=[0, 1])
    formula = SimpleFormula([Term(map(looked_up, t.factors)) for t in terms], _ordering="none")
    return [
        Block(tuple((part.factor.expr, part.reduced) for part in scoped.factors), scoped.scale)
        for term in formula.get_model_matrix(frame).model_spec.structure
        for scoped in term.scoped_terms
    ]


@dataclasses.dataclass
class Columns:
    """A design on the host: dense columns, and factors whose level 0 has no column.

    `names` are in the formula's order, and `order` holds their places in the design.
    """

    dense: np.ndarray
    factors: list[tuple[np.ndarray, int]]
    names: tuple[str, ...]
    order: np.ndarray

    def blank(self, unwanted: np.ndarray) -> None:
        """Zero the columns that a mask in the design's order marks."""
        start = self.dense.shape[1]
        self.dense[:, unwanted[:start]] = 0
        for codes, count in self.factors:
            codes[np.append(False, unwanted[start : start + count - 1])[codes]] = 0
            start += count - 1


def build_columns(
    blocks: Sequence[Block],
    values: Mapping[str, Value],
    levels: Mapping[str, Levels],
    num_rows: int,
    keep_codes: bool,
) -> Columns:
    """The columns of all blocks but the intercept's. In a block the first factor runs fastest."""
    used = dict.fromkeys(name for block in blocks for name, _ in block.factors)
    codes = {name: levels[name].codes(name, values[name]) for name in used if name in levels}
    numbers = {name: _numbers(name, values[name]) for name in used if name not in levels}
    dense: list[np.ndarray] = []
    factors, names, is_coded = [], [], []
    for block in (block for block in blocks if block.factors):
        parts = [
            levels[name].names(name, reduced) if name in levels else list(numbers[name])
            for name, reduced in block.factors
        ]
        width = math.prod(map(len, parts))
        are_indicators = block.scale == 1 and all(
            name in levels and isinstance(levels[name].contrasts, TreatmentContrasts)
            for name, _ in block.factors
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
            if num_rows * (len(dense) + width) > _MAX_ENTRIES:
                raise ValueError(
                    f"`{':'.join(name for name, _ in block.factors)}` expands to {width} dense "
                    f"columns of {num_rows} rows, past the limit of {_MAX_ENTRIES} entries. Pass a "
                    "scipy.sparse matrix to `glm.fit`."
                )
            dense += _products(block, numbers, codes, levels) if width else []
        names += [":".join(reversed(product)) for product in itertools.product(*reversed(parts))]
        is_coded += [False] * (width - count) + [True] * count

    given = [column for value in numbers.values() for column in value.values()]
    floats = [column.dtype for column in given if column.dtype.kind == "f"]
    dtype = np.result_type(np.float32, *floats) if floats else float_dtype()
    matrix = np.stack(dense, axis=1, dtype=dtype) if dense else np.zeros((num_rows, 0), dtype)
    return Columns(matrix, factors, tuple(names), np.argsort(np.argsort(is_coded, kind="stable")))


def _numbers(expression: str, value: Value) -> dict[str, np.ndarray]:
    if isinstance(value, Labels):
        raise ValueError(f"`{expression}` held numbers in the fit, but here text or categories.")
    for name, column in value.items():
        if np.isinf(column).any():
            raise ValueError(
                f"`{name}` is infinite in {np.isinf(column).sum()} rows, the first of which is "
                f"number {np.isinf(column).argmax()} of the complete ones. Remove or change them."
            )
    return value


def _cells(
    block: Block, codes: Mapping[str, np.ndarray], levels: Mapping[str, Levels]
) -> np.ndarray:
    """The one column of a block of indicators in which each row is 1; −1 if there is none."""
    cells: Any = None
    for name, reduced in reversed(block.factors):
        fields = {field: place for place, field in enumerate(levels[name].fields(reduced))}
        own = np.array([fields.get(label, -1) for label in levels[name].labels], np.int32)
        own = own[codes[name]]
        if cells is not None:
            own = np.where((cells < 0) | (own < 0), -1, cells * len(fields) + own)
        cells = own
    return cells


def _products(
    block: Block,
    numbers: Mapping[str, dict[str, np.ndarray]],
    codes: Mapping[str, np.ndarray],
    levels: Mapping[str, Levels],
) -> list[np.ndarray]:
    def columns_of(name: str, reduced: bool) -> list[Any]:
        if name in numbers:
            return list(numbers[name].values())
        coding = levels[name].contrasts.get_coding_matrix(levels[name].labels, reduced_rank=reduced)
        return [column[codes[name]] for column in np.asarray(coding).T]

    parts = [columns_of(name, reduced) for name, reduced in reversed(block.factors)]
    scale: Any = float(block.scale)  # a float, so that booleans and integers multiply as floats
    return [math.prod(product, start=scale) for product in itertools.product(*parts)]
