"""Parameters that all rows share, such as `θ` or thresholds, and that are fitted too."""

import dataclasses
from typing import Any, ClassVar

from jax import Array

from jexpfam.core.inputs import _ranges as ranges


@dataclasses.dataclass(frozen=True)
class Auxiliary:
    """Describes the last of a likelihood's `args`, which the solver moves as a vector.

    Attributes:
        names: One for each parameter. With none, the object is false.
        candidates: Vectors to start from. With several, the first is a limiting model, such as the
            Poisson for `θ`. That is fitted first, and is kept unless another value beats it.
        is_held: Whether the deviance and the covariance take them as known, as R does with `θ`.
    """

    names: tuple[str, ...] = ()
    candidates: tuple[tuple[float, ...], ...] = ()
    is_held: bool = False

    allowed: ClassVar[ranges.Range] = ranges.FINITE
    # Said in a summary of a value that is infinite.
    limit_note: ClassVar[str] = ""
    # Whether they take the intercept's place, and enter only as `auxiliary − z`.
    are_thresholds: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.names)

    def to_vector(self, value: Array) -> Array:
        """From what users see, such as `θ`, to what the solver moves, such as `log θ`."""
        return value

    def from_vector(self, vector: Array) -> Array:
        """Undo `to_vector`."""
        return vector

    def slopes(self, value: Array) -> Array | float:
        """The derivative of `from_vector`, where it gives `value`."""
        return 1.0

    def can_fit(self, statistic: Array) -> Any:
        """Whether valid rows with this summed statistic identify them."""
        return True

    def explain_no_fit(self) -> None:
        """Raise with the reason, for rows that are valid but fail `can_fit`."""
