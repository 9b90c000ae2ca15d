"""How a design matrix is stored, and its products. None holds a column for the intercept.

Per-row results keep the rows on their last axis, where vector units want them.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._packing import triangle
from jexpfam.numerics._static import static


class Design:
    """A design matrix laid out for speed. Make one with `glm.design`; it stands for `X`."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, with factors counted as their indicator columns."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        """The precision of everything that is computed from the design."""
        return next(leaf.dtype for leaf in jax.tree.leaves(self) if leaf.dtype.kind == "f")

    def __repr__(self) -> str:
        return f"Design({self.shape[0]} rows, {self.shape[1]} columns, {self.dtype})"

    @property
    def _num_dense(self) -> int:
        """The leading columns, which a change of basis may mix."""
        return self.shape[1]

    def _matvec(self, coef: Array) -> Array:
        """`(X coef)ᵀ`, from `(D, K)` to `(K, N)`."""
        raise NotImplementedError

    def _rmatvec(self, values: Array) -> Array:
        """`Xᵀ valuesᵀ`, from `(K, N)` to `(D, K)`."""
        raise NotImplementedError

    def _dense(self) -> Array:
        """The dense columns as one `(N, D)` array."""
        raise NotImplementedError

    def _with_dense(self, columns: Array) -> "Design":
        """The design with other values in its dense columns."""
        return Dense(columns)

    def _gram(self, weights: Array) -> Array:
        """`[1 X]ᵀ diag(weights) [1 X]`."""
        columns = with_ones(self._dense())
        return matmul((columns * weights[:, None]).T, columns)

    def _squared(self) -> "Design":
        """The design with every entry squared."""
        return self._with_dense(self._dense() ** 2)

    def _without_junk(self, used: Array) -> "Design":
        """Zero what could turn a sum into NaN in rows that are not `used`."""
        return self._with_dense(without_junk(self._dense(), used[:, None]))

    def _block_rows(self, wanted: int | None) -> int:
        """The rows in one block of a pass. `None` marks a pass that needs no scratch space."""
        return self.shape[0]

    def _block(self, index: Array, start: Array, size: int) -> "Design":
        """Block number `index`, which holds `size` rows from `start` on."""
        raise NotImplementedError

    @property
    def _can_sample(self) -> bool:
        """Whether `_sample` is cheap."""
        return False

    def _sample(self, stride: int) -> "tuple[Design, np.ndarray]":
        """About one row in `stride`, and their numbers."""
        raise NotImplementedError


def with_ones(columns: Array) -> Array:
    """Put the intercept's column in front."""
    return jnp.pad(columns, ((0, 0), (1, 0)), constant_values=1)


def _stored(values: Array) -> Array:
    """Keep XLA from folding a transpose or a per-row formula into a product, which slows it."""
    return jax.lax.optimization_barrier(values)


def without_junk(values: Array, used: Array) -> Array:
    """Zero unused values that are NaN or huge. Others stay, for derivatives in their weights."""
    harmless = jnp.abs(values) < float(jnp.finfo(values.dtype).max) ** 0.25
    return jnp.where(used | harmless, values, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dense(Design):
    """Rows as users hold them.

    Attributes:
        rows: Shape `(N, D)`.
        sharded: Whether the rows are spread over devices, where slicing would gather them.
        shared: Whether many fits use these rows under `vmap`.
    """

    rows: Array
    sharded: bool = static(False)
    shared: bool = static(False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.rows.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    def _matvec(self, coef: Array) -> Array:
        if coef.shape[1] == 1:
            return matmul(self.rows, coef[:, 0])[None]
        return _stored(matmul(self.rows, coef)).T

    def _rmatvec(self, values: Array) -> Array:
        if len(values) == 1:
            return matmul(_stored(values[0]), self.rows)[:, None]
        return _stored(matmul(_stored(values), self.rows)).T

    def _dense(self) -> Array:
        return self.rows

    def _with_dense(self, columns: Array) -> Self:
        return dataclasses.replace(self, rows=columns)

    def _gram(self, weights: Array) -> Array:
        if not self.shared:
            return super()._gram(weights)
        # Under `vmap` this is one matrix product for the Hessians of all fits.
        columns = with_ones(self.rows)
        first, second, index = triangle(columns.shape[1])
        return matmul(weights, columns[:, first] * columns[:, second])[index]

    def _block_rows(self, wanted: int | None) -> int:
        if wanted is None or self.sharded or self.shared:
            return self.shape[0]
        return min(wanted, self.shape[0])

    def _block(self, index: Array, start: Array, size: int) -> Design:
        return Dense(jax.lax.dynamic_slice_in_dim(self.rows, start, size))

    @property
    def _can_sample(self) -> bool:
        return not self.sharded and not self.shared

    def _sample(self, stride: int) -> tuple[Design, np.ndarray]:
        return Dense(self.rows[::stride]), np.arange(0, len(self.rows), stride, dtype=np.int32)
