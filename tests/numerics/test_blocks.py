import chex
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from jexpfam.numerics.tracing._blocks import map_blocks, sum_blocks


class TestBlocks(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_every_row_counts_once(self):
        def run(x):
            def total(block):
                rows = block.take(x)
                return jnp.sum(block.count_once(jnp.ones_like(rows), x.dtype) * rows)

            return sum_blocks(total, len(x), 4), map_blocks(lambda b: -b.take(x), len(x), 4)

        for count in (3, 8, 11):
            x = jnp.asarray(2.0 ** np.arange(count))
            total, rows = self.variant(run)(x)
            assert total == 2**count - 1
            assert_array_equal(rows, -x)
