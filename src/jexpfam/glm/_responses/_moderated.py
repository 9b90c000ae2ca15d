"""A `θ` that is held fixed in a fit, but was estimated with an error that tests must allow for."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jexpfam.core._family import with_args
from jexpfam.glm._responses._response import Response
from jexpfam.numerics.saving._format import VERSION, builds, restore


class ModeratedTheta(np.ndarray):
    """Estimates of `θ`, each of which keeps its degrees of freedom when the array is indexed."""

    _df_by_value: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, values: np.ndarray, df: np.ndarray) -> Self:
        theta, order = values.view(cls), np.argsort(values, axis=None)
        theta._df_by_value = values.flat[order], df.flat[order]
        return theta

    @property
    def df(self) -> np.ndarray:
        """Those of a `χ²` that is as uncertain as the variance `μ + μ²/θ`."""
        return np.interp(np.asarray(self), *self._df_by_value)

    def __array_finalize__(self, source: Any) -> None:
        vars(self).update(getattr(source, "__dict__", {}))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """An operation such as `clip` keeps them, by the nearest values. A summary is plain."""
        result = super().__array_wrap__(array, context, False)
        return result if array.ndim and array.dtype == self.dtype else np.asarray(array)[()]

    def __getitem__(self, index: Any) -> Any:
        """One entry is an array too, since a scalar could not keep them."""
        entries = np.asarray(np.asarray(self)[index]).view(type(self))
        entries.__array_finalize__(self)
        return entries

    def __reduce__(self) -> Any:
        return restore, (
            VERSION,
            ("glm.moderated_theta", {"values": np.array(self), "df": self.df}),
        )

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))


builds("glm.moderated_theta")(ModeratedTheta.of)


class UncertainTheta(Response):
    """A negative binomial whose `args` are `θ` and its degrees of freedom."""

    _dispersion_df: Any = None

    def tree_flatten(self) -> Any:
        return (self.family, self._dispersion_df), self._structure

    @classmethod
    def tree_unflatten(cls, structure: Any, children: Sequence[Any]) -> Self:
        response = super().tree_unflatten(structure, children)
        vars(response)["_dispersion_df"] = children[-1]
        return response

    @property
    def _args(self) -> tuple[Any, ...]:  # type: ignore[override]
        return *self.family.args, self._dispersion_df

    @property
    def _arg_ndims(self) -> tuple[int, ...]:  # type: ignore[override]
        return 0, 0

    def _with_args(self, args: Sequence[Any]) -> Self:
        return self.tree_unflatten(self._structure, [with_args(self.family, args[:1]), args[1]])
