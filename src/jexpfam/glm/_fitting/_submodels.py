"""Fitting a model again with fewer of its columns."""

from typing import Any

import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._data._running import Runner
from jexpfam.glm._data._structured import Coded
from jexpfam.glm._fitting._routes import fit_batch
from jexpfam.glm._inference._statistics import Described
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._penalty import Penalty

_MAX_STEPS = 200


def fit_without(batch: Batch, coefficients: CoefficientMap, mask: Any) -> tuple[Runner, Described]:
    """The fit, with no penalty, that lacks the columns of the `params` that `mask` marks."""
    keep = np.ones(coefficients.shape[0], bool)
    keep[coefficients.flat_index[np.ravel(mask)] // coefficients.shape[1]] = False
    groups, design = coefficients.column_groups()[keep], _only(batch.design, keep[1:])
    widths = tuple(int(np.sum(groups == k)) for k in range(len(coefficients.widths)))
    # A model needs a column, so give it one of zeros.
    if not design.shape[1] and not coefficients.intercept:
        design, widths = Dense(np.zeros((len(batch.y), 1))), (1,)  # type: ignore[arg-type]
    smaller = CoefficientMap(coefficients.intercept, widths, coefficients.predictor_shape)
    return fit_batch(
        batch.replace(design=design), Specification(Penalty(), None, _MAX_STEPS, smaller)
    )


def _only(design: Design, keep: np.ndarray) -> Design:
    """Some of the columns. Factors stay codes, and a level that is left out joins the first."""
    if not isinstance(design, Coded):
        return Dense(design._expanded()._dense()[:, keep])
    dense, *parts = np.split(keep, np.cumsum([design._num_dense, *np.add(design.levels, -1)])[:-1])
    columns = Dense(design._dense()[:, dense])
    factors = [
        (np.append(0, part.cumsum() * part)[codes], 1 + int(part.sum()))
        for codes, part in zip(design.codes, parts, strict=True)
        if part.any()
    ]
    return Coded(columns, *zip(*factors, strict=True)) if factors else columns
