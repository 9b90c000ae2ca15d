"""One Poisson regression whose rows are spread over several processes or hosts.

Under Slurm or Open MPI, or on Cloud TPU, start it on every host with no arguments. Elsewhere give
the coordinator's address, the number of processes and this one's index:

    python examples/distributed.py 127.0.0.1:9911 2 0 &
    python examples/distributed.py 127.0.0.1:9911 2 1
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jexpfam import glm

ROWS_PER_PROCESS = 4096


def local_rows(process: int) -> tuple[np.ndarray, np.ndarray]:
    """Stands in for reading this process's share of the files."""
    rng = np.random.default_rng(process)
    X = rng.normal(size=(ROWS_PER_PROCESS, 3))
    return X, rng.poisson(np.exp(0.5 + X @ [0.3, -0.2, 0.0])).astype(float)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    if sys.argv[1:]:
        address, count, index = sys.argv[1:]
        jax.distributed.initialize(
            address, int(count), int(index), coordinator_bind_address=address
        )
    else:
        jax.distributed.initialize()

    by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    X, y = (
        jax.make_array_from_process_local_data(by_rows, part)
        for part in local_rows(jax.process_index())
    )
    fit = glm.fit(glm.poisson(), X, y)
    if jax.process_index() == 0:
        print(fit.summary())
        print("params:", *np.asarray(fit.params).tolist())


if __name__ == "__main__":
    main()
