"""A basis for a small design on the host, which spares compiling the search for one."""

import dataclasses

import numpy as np

from jexpfam.glm._data._batch import Batch, per_row_args
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._model import Model
from jexpfam.glm._solving._basis import Basis

_MAX_ENTRIES = 1 << 19


def orthogonalize_on_host(batch: Batch, model: Model) -> tuple[Batch, Basis] | None:
    """The batch with orthonormal columns and their basis, if the design plainly has full rank."""
    design, layout = batch.design, model.layout
    if not isinstance(design, Dense) or not isinstance(design.rows, np.ndarray):
        return None
    if not model.mixes_columns or len(layout.widths) > 1:
        return None
    if not 0 < design.rows.size <= _MAX_ENTRIES or design.shape[0] <= design.shape[1]:
        return None

    args = zip(batch.response.family.args, per_row_args(batch.response), strict=True)
    if not all(np.all(arg) for arg, per_row in args if per_row):
        return None  # rows of zero trials, which do not count towards the rank

    X, shares = design.rows.astype(np.float64, copy=False), np.ones(design.shape[0])
    for weights in (batch.weights, batch.frequencies):
        if weights is not None:
            shares *= weights
            X = np.where(shares[:, None] == 0, 0, X)
    with np.errstate(all="ignore"):
        shares /= shares.sum()
        centre = (shares @ X * layout.intercept).astype(design.dtype)
        centred = X - centre
        # Not scipy.linalg, whose import would add a third to the time of a first fit.
        root = np.linalg.qr(np.sqrt(shares)[:, None] * centred, mode="r")
        least = np.finfo(design.dtype).eps ** 0.5 * (shares @ np.abs(X))
    if not (np.abs(root.diagonal()) > least).all():
        return None

    transform = np.zeros((layout.num_rows, layout.num_rows), design.dtype)
    transform[0, 0] = layout.intercept
    transform[1:, 1:] = np.linalg.inv(root)
    aliased = np.arange(layout.num_rows) < 1 - layout.intercept
    columns = (centred @ transform[1:, 1:]).astype(design.dtype, copy=False)
    basis = Basis(centre, transform, aliased, "applied")  # type: ignore[arg-type]
    return dataclasses.replace(batch, design=Dense(columns)), basis
