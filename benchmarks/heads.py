"""The pieces of a training step in float32: losses, KL, draws and natural gradient.

python benchmarks/heads.py [losses] [first_calls] [natural_gradient]
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from distributions import FAMILIES, distrax_calls, numpyro_calls, our_calls, random_parameters
from harness import OURS, Timing, installed, race

import jexpfam as jef
from jexpfam import families, optim

RNG = np.random.default_rng(0)


def normals(*shape: int) -> jax.Array:
    return jnp.asarray(RNG.normal(size=shape), jnp.float32)


def with_gradient(loss: Callable[..., Any], *args: jax.Array, count: int = 1) -> Callable[[], Any]:
    return functools.partial(jax.jit(jax.value_and_grad(loss, range(count))), *args)


def losses() -> list[Timing]:
    """Value and gradient, beside the hand-written loss."""
    import distrax

    def normal_kl(loc: jax.Array, scale: jax.Array) -> jax.Array:
        eta = jef.from_standard(families.normal(), loc=loc, scale=scale)
        return jef.kl_divergence(families.normal(), eta, jnp.array([0, -0.5])).sum()

    workloads: dict[str, tuple[Any, ...]] = {
        "log_loss, 384 × 10,000 logits": (
            lambda z, y: jef.log_loss(families.categorical(10_000), z, y),
            lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z, y).mean(),
            (normals(384, 10_000), jnp.asarray(RNG.integers(10_000, size=384))),
            1,
        ),
        "log_loss, 1,024 × 784 Bernoulli logits": (
            lambda z, y: jef.log_loss(families.bernoulli(), z, y).mean(),
            lambda z, y: optax.sigmoid_binary_cross_entropy(z, y).mean(),
            (normals(1024, 784), 1.0 * (normals(1024, 784) > 0)),
            1,
        ),
        "KL, 1,024 × 128 normals near the prior": (
            normal_kl,
            lambda m, s: distrax.Normal(m, s).kl_divergence(distrax.Normal(0.0, 1.0)).sum(),
            (0.01 * normals(1024, 128), jnp.exp(0.01 * normals(1024, 128))),
            2,
        ),
    }
    for name, gap in (("close", 0.01), ("far", 2.0)):
        workloads[f"KL, 64 {name} pairs of 32,000 logits"] = (
            lambda p, q: jef.kl_divergence(families.categorical(32_000), p, q).sum(),
            lambda p, q: distrax.Categorical(p).kl_divergence(distrax.Categorical(q)).sum(),
            (logits := normals(64, 32_000), logits + gap * normals(64, 32_000)),
            2,
        )
    timings = []
    for name, (ours, theirs, args, count) in workloads.items():
        pair = {OURS: ours, "optax or distrax": theirs}
        contenders = {who: with_gradient(loss, *args, count=count) for who, loss in pair.items()}
        timings += race(name, contenders, tolerance=1e-2, rounds=31, fresh=True)
    return timings


def _unchecked(call: Callable[[], Any]) -> None:
    jax.block_until_ready(call())


def first_calls() -> list[Timing]:
    """KL and draws of 1,000 members, where the first call is what counts."""
    libraries, timings = {OURS: our_calls, "numpyro": numpyro_calls, "distrax": distrax_calls}, []
    for name in FAMILIES:
        p, q = (jax.tree.map(jnp.asarray, random_parameters(name, RNG, 1000)) for _ in range(2))
        for quantity in ("kl_divergence", "sample"):
            contenders: dict[str, Any] = {}
            for library, make in libraries.items():
                convert, calls = make(name)
                args = (jax.random.key(0) if quantity == "sample" else convert(q), convert(p))
                call = functools.partial(jax.jit(calls[quantity]), *args)
                contenders[library] = functools.partial(_unchecked, call)
            timings += race(f"{name} {quantity}", contenders, tolerance=0, fresh=True)
    return timings


def natural_gradient() -> list[Timing]:
    """The optimizer's update, beside the gradient of the KL that it is applied to."""
    roots = np.float32(RNG.normal(size=(2, 200, 400)) / 20)
    members = [
        (
            families.diagonal_normal(5000),
            {"loc": normals(2, 5000), "scale": jnp.exp(normals(2, 5000))},
        ),
        (families.categorical(50_000), {"logits": normals(2, 50_000)}),
        (families.dirichlet(10_000), {"concentration": jnp.exp(normals(2, 10_000))}),
        (
            families.multivariate_normal(200),
            {"loc": normals(2, 200), "covariance": roots @ roots.mT},
        ),
    ]
    timings = []
    for family, params in members:
        eta, target = jef.from_standard(family, **params)
        optimizer = optim.natural_gradient(family, 0.1)
        gradient = jax.jit(jax.grad(functools.partial(jef.kl_divergence, family)))
        update = jax.jit(optimizer.update)
        inputs = jax.grad(jef.kl_divergence, 1)(family, eta, target), optimizer.init(eta), eta
        calls = {
            OURS: functools.partial(update, *inputs),
            "the gradient of KL": functools.partial(gradient, eta, target),
        }
        contenders = {who: functools.partial(_unchecked, call) for who, call in calls.items()}
        name = f"natural gradient, {family.name}, {eta.size:,} parameters"
        timings += race(name, contenders, tolerance=0, rounds=101, fresh=True)
    return timings


PARTS = {part.__name__: part for part in (losses, first_calls, natural_gradient)}


def run(chosen: list[str] | None = None) -> list[Timing]:
    jax.config.update("jax_enable_x64", False)
    if not (installed("distrax") and installed("numpyro")):
        return []
    return [timing for name in chosen or PARTS for timing in PARTS[name]()]


if __name__ == "__main__":
    run(sys.argv[1:])
