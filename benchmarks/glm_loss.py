"""Loss and gradient beside plain JAX, scikit-learn, PyTorch and one plain read of X.

With `--sweep` it covers responses, precisions and widths. X has 256 MiB on a CPU. On an accelerator
it has 4 GiB, so that one read takes far longer than a launch.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from glm_problems import with_ones
from harness import OURS, Timing, in_full_precision, installed, on_accelerator, race
from scipy.special import expit

from jexpfam import glm

RESPONSES = {"logistic": glm.binomial, "Poisson": glm.poisson, "softmax": lambda: glm.softmax(10)}


@in_full_precision
def plain_loss(kind, params, X, y):
    z = X @ params[1:] + params[0]
    if kind == "logistic":
        return optax.sigmoid_binary_cross_entropy(z, y).mean()
    if kind == "Poisson":
        return jnp.mean(jnp.exp(z) - y * z)
    # The form with integer labels is slower, and takes up to 17 s to compile.
    labels = jax.nn.one_hot(y, 10, dtype=z.dtype)
    return optax.softmax_cross_entropy(jnp.pad(z, ((0, 0), (1, 0))), labels).mean()


def logistic_in_float64(params, X, y):
    """The reference answer, summed over blocks so that X is never held in float64."""
    value, gradient = 0.0, 0.0
    for start in range(0, len(X), 2**14):
        full, labels = with_ones(X[start : start + 2**14]), y[start : start + 2**14]
        z = full @ params
        value += np.sum(np.logaddexp(0, z) - labels * z)
        gradient += (expit(z) - labels) @ full
    return value / len(X), gradient / len(X)


def scikit_learn(params, X, y):
    from sklearn._loss.loss import HalfBinomialLoss
    from sklearn.linear_model._linear_loss import LinearModelLoss

    loss = LinearModelLoss(HalfBinomialLoss(), fit_intercept=True)

    def run():
        value, gradient = loss.loss_gradient(np.roll(params, -1), X, y, n_threads=2)
        return value, np.roll(gradient, 1)

    return run


def pytorch(params, X, y):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    params, X, y = (torch.tensor(value, device=device) for value in (params, X, y))

    def run():
        leaf = params.detach().requires_grad_()
        value = torch.nn.functional.binary_cross_entropy_with_logits(X @ leaf[1:] + leaf[0], y)
        value.backward()
        if device == "cuda":
            torch.cuda.synchronize()
        return value.detach(), leaf.grad

    return {f"PyTorch, on {device}": run}


def compare(
    kind: str, dtype: type, columns: int, peers: bool, rounds: int, vectors: int = 0
) -> list[Timing]:
    """With `vectors`, that many parameter vectors are mapped over."""
    rng, response = np.random.default_rng(0), RESPONSES[kind]()
    rows = (2**32 if on_accelerator() else 2**28) // np.dtype(dtype).itemsize // columns
    X = rng.standard_normal((rows, columns), dtype)
    shape = (vectors,) * bool(vectors) + (1 + columns, *response.predictor_shape)
    params = rng.standard_normal(shape, dtype) / columns**0.5
    y = (
        rng.integers(0, 10, rows, np.int32)
        if kind == "softmax"
        else rng.integers(0, 2, rows).astype(dtype)
    )
    on_params, on_X, on_y = jax.block_until_ready(jax.device_put((params, X, y)))
    prepared, read = jax.block_until_ready(glm.design(on_X)), jax.jit(jnp.sum)

    def ours(params, X, y):
        # The plain Poisson loss leaves out log y!, as training does.
        return glm.log_loss_and_grad(response, params, X, y, base_measure=kind != "Poisson")

    def timed(function, X):
        function = jax.jit(jax.vmap(function, (0, None, None)) if vectors else function)
        return lambda: function(on_params, X, on_y)

    def read_once():
        read(on_X).block_until_ready()

    contenders = {
        OURS: timed(ours, prepared),
        "jexpfam, plain X": timed(ours, on_X),
        "plain JAX with optax": timed(
            jax.value_and_grad(functools.partial(plain_loss, kind)), on_X
        ),
        "one read of X": read_once,
    }
    if peers and installed("torch"):
        contenders |= pytorch(params, X, y)
    if peers and not on_accelerator() and installed("sklearn"):
        contenders["scikit-learn"] = scikit_learn(params, X, y)
    workload = f"{kind} loss and gradient, {rows} × {columns}, {np.dtype(dtype)}"
    workload += f", {vectors} parameter vectors" * bool(vectors)
    tolerance = 1e-4 if dtype == np.float32 else 1e-10
    reference = logistic_in_float64(params, X, y) if kind == "logistic" and not vectors else None
    timings = race(workload, contenders, tolerance=tolerance, rounds=rounds, reference=reference)
    speeds = {timing.contender: X.nbytes / timing.seconds / 1e9 for timing in timings}
    own, most = speeds[OURS], speeds["one read of X"]
    print(f"  memory bandwidth: {most:.1f} GB/s; ours covers X at {own:.1f}, or {own / most:.0%}")
    return timings


def logistic() -> list[Timing]:
    return compare("logistic", np.float32, 64, peers=True, rounds=21)


def run() -> list[Timing]:
    jax.config.update("jax_enable_x64", True)
    return [
        *logistic(),
        *compare("logistic", np.float32, 64, peers=False, rounds=7, vectors=16),
        *compare("softmax", np.float32, 64, peers=False, rounds=7),
    ]


def sweep() -> list[Timing]:
    jax.config.update("jax_enable_x64", True)
    cases = itertools.product(RESPONSES, (np.float32, np.float64), (16, 64, 256, 1024))
    return [timing for case in cases for timing in compare(*case, peers=False, rounds=7)]


if __name__ == "__main__":
    sweep() if "--sweep" in sys.argv else run()
