"""Whole training steps in float32, beside the same steps in optax with distrax or numpyro.

    python benchmarks/training.py

A step is one jitted call: the network, the loss, its gradient and Adam's update. It runs on the
device that JAX finds. Answers are compared on the loss, so both VAEs get the same noise.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import OURS, Timing, installed, on_accelerator, race

import jexpfam as jef
from jexpfam import families

Loss = Callable[..., jax.Array]
Workload = tuple[Any, tuple[Any, ...], Loss, Loss]
ADAM = optax.adam(1e-3)


class Peer(NamedTuple):
    """A library's distributions, from `(loc, scale)` and from logits, each with its KL."""

    normal: Callable[..., Any]
    normal_kl: Callable[..., jax.Array]
    categorical: Callable[..., Any]
    categorical_kl: Callable[..., jax.Array]


def kl_of_logits(p: Any, q: Any) -> jax.Array:
    """numpyro has no KL between categoricals."""
    logs = jax.nn.log_softmax(p.logits), jax.nn.log_softmax(q.logits)
    return optax.losses.kl_divergence_with_log_targets(logs[1], logs[0])


def installed_peers() -> dict[str, Peer]:
    peers = {}
    if installed("distrax"):
        import distrax

        def kl(p: Any, q: Any) -> jax.Array:
            return p.kl_divergence(q)

        peers["optax and distrax"] = Peer(distrax.Normal, kl, distrax.Categorical, kl)
    if installed("numpyro"):
        from numpyro import distributions

        peers["optax and numpyro"] = Peer(
            functools.partial(distributions.Normal, validate_args=False),
            distributions.kl_divergence,
            functools.partial(distributions.CategoricalLogits, validate_args=False),
            kl_of_logits,
        )
    return peers


def layers(rng: np.random.Generator, *widths: int) -> list[tuple[jax.Array, jax.Array]]:
    return [
        (jnp.asarray(rng.normal(size=(m, n)) / m**0.5, jnp.float32), jnp.zeros(n))
        for m, n in itertools.pairwise(widths)
    ]


def network(params: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    for weights, bias in params[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ params[-1][0] + params[-1][1]


def vae(rng: np.random.Generator, rows: int) -> Workload:
    def encode(params: Any, x: jax.Array, noise: jax.Array) -> tuple[jax.Array, ...]:
        loc, raw = jnp.split(network(params[0], x), 2, axis=-1)
        scale = jax.nn.softplus(raw)
        return loc, scale, network(params[1], loc + scale * noise)

    def ours(params: Any, x: jax.Array, noise: jax.Array) -> jax.Array:
        loc, scale, logits = encode(params, x, noise)
        latent = jef.from_standard(families.normal(), loc=loc, scale=scale)
        kl = jef.kl_divergence(families.normal(), latent, jnp.array([0, -0.5]))
        return jef.log_loss(families.bernoulli(), logits, x).sum() + kl.sum(-1).mean()

    def theirs(peer: Peer, params: Any, x: jax.Array, noise: jax.Array) -> jax.Array:
        loc, scale, logits = encode(params, x, noise)
        kl = peer.normal_kl(peer.normal(loc, scale), peer.normal(0.0, 1.0))
        return (optax.sigmoid_binary_cross_entropy(logits, x).sum(-1) + kl.sum(-1)).mean()

    params = layers(rng, 784, 256, 64), layers(rng, 32, 256, 784)
    data = np.float32(rng.uniform(size=(rows, 784)) < 0.2), np.float32(rng.normal(size=(rows, 32)))
    return params, data, ours, theirs


def softmax_head(rng: np.random.Generator, rows: int) -> Workload:
    def ours(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return jef.log_loss(families.categorical(10_000), network(params, x), y)

    def theirs(_: Peer, params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network(params, x), y).mean()

    data = np.float32(rng.normal(size=(rows, 64))), np.int32(rng.integers(10_000, size=rows))
    return layers(rng, 64, 10_000), data, ours, theirs


def policy(rng: np.random.Generator, rows: int) -> Workload:
    def ours(params: Any, x: jax.Array, old: jax.Array, action: jax.Array, gain: jax.Array) -> Any:
        family, logits = families.categorical(32_000), network(params, x)
        penalty = jef.kl_divergence(family, logits, old)
        return (0.1 * penalty - gain * jef.log_prob(family, logits, action)).mean()

    def theirs(peer: Peer, params: Any, x: jax.Array, old: Any, action: Any, gain: Any) -> Any:
        new = peer.categorical(network(params, x))
        penalty = peer.categorical_kl(new, peer.categorical(old))
        return (0.1 * penalty - gain * new.log_prob(action)).mean()

    params, x = layers(rng, 64, 32_000), np.float32(rng.normal(size=(rows, 64)))
    old = network(params, x) + np.float32(0.01 * rng.normal(size=(rows, 32_000)))
    actions, gains = np.int32(rng.integers(32_000, size=rows)), np.float32(rng.uniform(size=rows))
    return params, (x, old, actions, gains), ours, theirs


WORKLOADS = {
    "VAE step, {} images of 784 pixels, 32 latents": (vae, 256),
    "Softmax head step, {} × 64 to 10,000 classes": (softmax_head, 384),
    "Policy step with a KL penalty, {} × 64 to 32,000 actions": (policy, 64),
}


def stepper(loss: Loss, params: Any, data: tuple[Any, ...]) -> Callable[[], jax.Array]:
    @jax.jit
    def step(params: Any, state: Any, *data: jax.Array) -> tuple[Any, ...]:
        value, gradient = jax.value_and_grad(loss)(params, *data)
        updates, state = ADAM.update(gradient, state, params)
        return value, optax.apply_updates(params, updates), state

    inputs = jax.block_until_ready((params, ADAM.init(params), *jax.device_put(data)))
    return lambda: jax.block_until_ready(step(*inputs))[0]


def run() -> list[Timing]:
    jax.config.update("jax_enable_x64", False)
    timings, peers = [], installed_peers()
    for title, (make, rows) in WORKLOADS.items():
        rows *= 32 if on_accelerator() else 1
        params, data, ours, theirs = make(np.random.default_rng(0), rows)
        losses = {OURS: ours} | {who: functools.partial(theirs, p) for who, p in peers.items()}
        contenders = {who: stepper(loss, params, data) for who, loss in losses.items()}
        timings += race(title.format(rows), contenders, tolerance=1e-4, rounds=31, fresh=True)
    return timings


if __name__ == "__main__":
    run()
