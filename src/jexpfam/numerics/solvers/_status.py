"""How a solver ended, and how that reaches the user outside `jit`."""

import enum
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics.tracing._jax_version import is_concrete


class Status(enum.IntEnum):
    """How a solver ended. Results hold it as an integer array, one entry per `vmap` lane.

    Attributes:
        CONVERGED: The optimum was found.
        MAX_STEPS: The solver stopped before it could certify the optimum.
        NON_FINITE: The objective or its gradient was not finite.
        BOUNDARY: There is no interior optimum: separation, an empty category, all-zero counts.
        INFEASIBLE: No member of the family has the requested mean.
        INVALID_DATA: The data hold NaN, a value off the support or a negative weight.
    """

    __module__ = "jexpfam"  # the path that a pickle keeps

    CONVERGED = 0
    MAX_STEPS = 1
    NON_FINITE = 2
    BOUNDARY = 3
    INFEASIBLE = 4
    INVALID_DATA = 5


class ConvergenceWarning(UserWarning):
    """A solver outside `jit` ended with `MAX_STEPS`, `NON_FINITE` or `BOUNDARY`."""


class HasStatus:
    """Gives a result with a `status` field its `converged` flag."""

    status: Array

    @property
    def converged(self) -> Array:
        """Whether `status` is `Status.CONVERGED`, per lane."""
        return self.status == Status.CONVERGED.value


def first_status(
    *cases: tuple[Any, Status], default: Status = Status.CONVERGED, xp: Any = jnp
) -> Array:
    """Return the status of the first `(condition, status)` pair that holds."""
    status = xp.asarray(default.value, np.int32)
    for condition, value in reversed(cases):
        status = xp.where(condition, np.int32(value.value), status)
    return status


def describe_status(status: Any) -> str:
    """Name a status, or count the statuses of a batch, for a `repr`."""
    if not isinstance(status, Array | np.ndarray | np.generic) or not is_concrete(status):
        return str(status)
    values, counts = np.unique(np.asarray(status), return_counts=True)
    if status.ndim == 0:
        return Status(values[0]).name
    return ", ".join(f"{n} {Status(v).name}" for v, n in zip(values, counts, strict=True))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the library the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("jexpfam", "jax"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def report(status: Array, caller: str, advice: Mapping[Status, str]) -> None:
    """Warn or raise for a concrete status; do nothing for a traced one.

    A batch warns once and never raises, so that one bad member does not lose the rest.
    """
    if not is_concrete(status):
        return
    values = np.asarray(status)
    if not values.any():
        return
    if values.ndim:
        failed = np.flatnonzero(values)
        warn(
            f"{caller}: {failed.size} of {values.size} members did not converge "
            f"({describe_status(values)}); the first is number {failed[0]}. See `status`.",
            ConvergenceWarning,
        )
        return
    outcome = Status(int(values))
    message = f"{caller} ended with status {outcome.name}. {advice.get(outcome, '')}".strip()
    if outcome in (Status.INFEASIBLE, Status.INVALID_DATA):
        raise ValueError(message)
    warn(message, ConvergenceWarning)
