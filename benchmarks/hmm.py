"""Ten EM steps of a hidden Markov model, with x64 off, against hmmlearn's fastest mode."""

import functools
import warnings

import jax
import numpy as np
from harness import OURS, Timing, Workload, installed, race_from_new_processes

import jexpfam as jef

NUM_STATES, DIM, NUM_STEPS = 8, 4, 10


def equal_steps(num_sequences: int, length: int) -> Workload:
    """Both take the same steps from the same start, so their means must agree."""
    rng, size = np.random.default_rng(0), num_sequences * length
    means, jumps = rng.normal(0, 2, (NUM_STATES, DIM)), rng.random(size) < 0.1
    states = rng.integers(NUM_STATES, size=size)[np.cumsum(jumps)]
    x = np.float32(means[states] + rng.normal(size=(size, DIM)))
    normal, even = jef.families.diagonal_normal(DIM), np.full((NUM_STATES,) * 2, 1 / NUM_STATES)

    def ours() -> jax.Array:
        eta = jef.from_standard(normal, loc=means + 0.3, scale=np.ones_like(means))
        options = {"init": jef.hmm.HMM(normal, even[0], even, eta), "max_steps": NUM_STEPS}
        batch, key = x.reshape(num_sequences, length, DIM), jax.random.key(0)
        with warnings.catch_warnings(action="ignore"):  # it is stopped early
            result = jef.hmm.fit(key, normal, batch, NUM_STATES, tolerance=0.0, **options)
        return jef.mean(normal, result.natural_params)

    contenders = {OURS: ours}
    if installed("hmmlearn"):
        from hmmlearn.hmm import GaussianHMM

        def peer() -> np.ndarray:
            options = {"n_iter": NUM_STEPS, "tol": -np.inf, "implementation": "scaling"}
            model = GaussianHMM(NUM_STATES, "diag", init_params="", covars_prior=0, **options)
            model.means_, model.covars_ = means + 0.3, np.ones_like(means)
            model.startprob_, model.transmat_ = even[0], even
            return model.fit(np.float64(x), [length] * num_sequences).means_

        contenders["hmmlearn"] = peer
    title = f"HMM, {NUM_STEPS} EM steps, {num_sequences:,} × {length:,} steps, {NUM_STATES} states"
    return Workload(title, contenders, 1e-5, 3)


WORKLOADS = {
    "long": functools.partial(equal_steps, 1, 200_000),
    "batch": functools.partial(equal_steps, 1000, 200),
}


def run() -> list[Timing]:
    return race_from_new_processes("hmm")


if __name__ == "__main__":
    run()
