"""The result of `glm.fit_path`."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._running import compute
from jexpfam.glm._inference._estimates import HasCoefficients
from jexpfam.glm._inference._new_rows import RowArguments, Schema
from jexpfam.glm._inference._predict import explain_non_finite, predict_rows
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.numerics._arrays import Data
from jexpfam.numerics.solvers._status import Status, describe_status
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path(HasCoefficients):
    """Fits to all rows along a sequence of penalties, which is the leading axis of every array.

    Attributes:
        response: The response.
        penalties: The values of `λ`, from the largest to the smallest.
        params: As `Fit.params`.
        auxiliary: As `Fit.auxiliary`.
        cv_deviance: The mean deviance of the held-out rows; `−2 log p` where there is none or
            `θ` is estimated. `None` without cross-validation.
        cv_std_error: Its standard error, from the spread of the folds.
        status: A `Status` for each fit.
        num_steps: The Newton steps of each fit.
        l1_ratio: The lasso's share of the penalty.
    """

    response: Likelihood
    penalties: Array
    params: Array
    auxiliary: Array | None
    cv_deviance: Array | None
    cv_std_error: Array | None
    status: Array
    num_steps: Array
    l1_ratio: float = static()
    _schema: Schema = static()

    @property
    def num_nonzero(self) -> Array:
        """How many of `coef` are not zero."""
        return compute(_count_nonzero, self.coef, like=self.params)

    @property
    def best_index(self) -> int:
        """The converged fit with the least `cv_deviance`."""
        return int(np.argmin(self._scores()))

    @property
    def one_se_index(self) -> int:
        """The most penalised fit whose `cv_deviance` is within a standard error of the least."""
        scores, best = self._scores(), self.best_index
        return int(np.argmax(scores <= scores[best] + np.asarray(self.cv_std_error)[best]))

    @property
    def best_penalty(self) -> Array:
        """The penalty at `best_index`."""
        return compute(_member, self.penalties, self.best_index, like=self.params)

    @property
    def one_se_penalty(self) -> Array:
        """The penalty at `one_se_index`."""
        return compute(_member, self.penalties, self.one_se_index, like=self.params)

    def predict(
        self,
        X: Any,
        index: int | None = None,
        *,
        offset: Data | None = None,
        kind: str = "response",
        response: Likelihood | None = None,
    ) -> Array:
        """`Fit.predict` for the fit at `index`, which is `best_index` by default."""
        index = range(len(self.params))[self.best_index if index is None else index]
        params, auxiliary = compute(_member, (self.params, self.auxiliary), index, like=self.params)
        likelihood = self.response if response is None else as_likelihood(response)
        if response is None and auxiliary is not None:
            likelihood = likelihood._with_last_arg(auxiliary)
        rows = self._schema.read(self.response, RowArguments(X, offset=offset))
        result = predict_rows(
            likelihood, self._schema.coefficients, params, rows.X, rows.offset, kind
        )
        explain_non_finite(result, rows.X, rows.offset)
        return rows.blank_dropped(result)

    def _scores(self) -> np.ndarray:
        if self.cv_deviance is None:
            raise ValueError("This path was fitted with `folds=None`, so no penalty is the best.")
        usable = np.isfinite(self.cv_deviance) & (np.asarray(self.status) == Status.CONVERGED)
        if not usable.any():
            raise ValueError("No penalty has both a converged fit and a finite `cv_deviance`.")
        return np.where(usable, self.cv_deviance, np.inf)

    def __repr__(self) -> str:
        parts = [str(self.response), f"l1_ratio={self.l1_ratio:g}"]
        if isinstance(self.penalties, Array) and is_concrete(self.penalties):
            grid = np.asarray(self.penalties)
            parts.append(f"{len(grid)} penalties from {grid[0]:.3g} to {grid[-1]:.3g}")
            with contextlib.suppress(ValueError):  # not every path has a best one
                parts.append(f"best_penalty={float(self.best_penalty):.3g}")
        return f"Path({', '.join(parts)}, status={describe_status(self.status)})"


def _member(arrays: Any, index: int) -> Any:
    return jax.tree.map(lambda values: values[index], arrays)


def _count_nonzero(coef: Array) -> Array:
    return (coef.reshape(len(coef), -1) != 0).sum(axis=1)
