"""The result of `glm.fit_path`."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._inference._new_rows import Rows, Schema
from jexpfam.glm._inference._predict import predict
from jexpfam.glm._responses._response import Response, with_response_args
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._static import static
from jexpfam.numerics._status import HasStatus, describe_status, is_concrete


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path(HasStatus):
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

    response: Response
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
    def intercept(self) -> Array:
        """As `Fit.intercept`."""
        return self.params[:, 0] if self._schema.layout.intercept else 0 * self.params[:, 0]

    @property
    def coef(self) -> Array:
        """As `Fit.coef`."""
        return self.params[:, int(self._schema.layout.intercept) :]

    @property
    def num_nonzero(self) -> Array:
        """How many of `coef` are not zero."""
        return jnp.count_nonzero(self.coef.reshape(len(self.params), -1), axis=1)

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
        return self.penalties[self.best_index]

    @property
    def one_se_penalty(self) -> Array:
        """The penalty at `one_se_index`."""
        return self.penalties[self.one_se_index]

    def predict(
        self,
        X: Any,
        index: int | None = None,
        *,
        offset: Data | None = None,
        kind: str = "response",
        response: Response | None = None,
    ) -> Array:
        """`Fit.predict` for the fit at `index`, which is `best_index` by default."""
        index = range(len(self.params))[self.best_index if index is None else index]
        if response is None:
            response = self.response
            if self.auxiliary is not None:
                response = with_response_args(response, [self.auxiliary[index]])
        rows = self._schema.read(self.response, Rows(X, offset=offset))
        options = {"intercept": self._schema.layout.intercept, "offset": rows.offset, "kind": kind}
        return predict(response, self.params[index], rows.X, **options)  # type: ignore[arg-type]

    def _scores(self) -> np.ndarray:
        if self.cv_deviance is None:
            raise ValueError("This path was fitted with `folds=None`, so no penalty is the best.")
        usable = np.isfinite(self.cv_deviance) & np.asarray(self.converged)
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
