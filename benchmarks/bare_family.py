"""A family of three bare functions, with x64 off, against plain JAX with no safeguards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import OURS, Timing, Workload, race_from_new_processes
from jax.scipy.special import gammaln

import jexpfam as jef

SINGLE = f"{OURS}, single_precision"


def statistic(x: jax.Array) -> jax.Array:
    return jnp.stack([jnp.log(x), x])


def partition(eta: jax.Array) -> jax.Array:
    return gammaln(eta[0]) - eta[0] * jnp.log(-eta[1])


def waves(x: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(x), jnp.sin(x), jnp.cos(2 * x), jnp.sin(2 * x)])


GAMMA = jef.Family(statistic, lambda x: -jnp.log(x), partition)


def gradients(losses: dict[str, Callable[..., Any]], *inputs: np.ndarray) -> dict[str, Any]:
    placed = jax.device_put([np.float32(values) for values in inputs])
    steps = {name: jax.jit(jax.value_and_grad(f, range(len(inputs)))) for name, f in losses.items()}
    return {name: functools.partial(step, *placed) for name, step in steps.items()}


def kl() -> Workload:
    def plain(p: jax.Array, q: jax.Array) -> jax.Array:
        value, slope = jax.jvp(partition, (p,), (q - p,))
        return partition(q) - value - slope

    single = GAMMA.replace(single_precision=True)
    losses = {
        OURS: lambda p, q: jef.kl_divergence(GAMMA, p, q).mean(),
        SINGLE: lambda p, q: jef.kl_divergence(single, p, q).mean(),
        "plain JAX": lambda p, q: jax.vmap(plain)(p, q).mean(),
    }
    pairs = np.random.default_rng(0).uniform(0.5, 9, (2, 4096, 2)) * [1, -1]
    return Workload("KL and its gradient, 4,096 pairs", gradients(losses, *pairs), 1e-4, 21)


def loss() -> Workload:
    rng, single = np.random.default_rng(0), GAMMA.replace(single_precision=True)
    eta, x = rng.uniform(0.5, 9, (2**17, 2)) * [1, -1], np.float32(rng.gamma(3, size=2**17))

    def plain(eta: jax.Array, x: jax.Array) -> jax.Array:
        return partition(eta) - jnp.sum(eta * statistic(x)) + jnp.log(x)

    losses = {
        OURS: lambda eta: jef.log_loss(GAMMA, eta, x),
        SINGLE: lambda eta: jef.log_loss(single, eta, x),
        "plain JAX": lambda eta: jax.vmap(plain)(eta, x).mean(),
    }
    return Workload("log_loss and its gradient, 2¹⁷ rows", gradients(losses, eta), 1e-4, 21)


def plain_newton(mu: jax.Array) -> jax.Array:
    def step(_: int, eta: jax.Array) -> jax.Array:
        newton = jnp.linalg.solve(jax.hessian(partition)(eta), jax.grad(partition)(eta) - mu)
        trials = eta - 0.5 ** jnp.arange(10)[:, None] * newton
        return trials[jnp.argmax((trials[:, 0] > 0) & (trials[:, 1] < 0))]

    return jax.lax.fori_loop(0, 30, step, jnp.array([1, -1 / mu[1]]))


def fit() -> Workload:
    plain = jax.jit(lambda x: plain_newton(jax.vmap(statistic)(x).mean(axis=0)))
    x = jax.device_put(np.float32(np.random.default_rng(0).gamma(3, 2, 300)))
    traced = jax.jit(lambda x: jef.fit(GAMMA, x).natural_params)
    contenders = {
        OURS: lambda: jef.fit(GAMMA, x).natural_params,
        f"{OURS} under jit": lambda: traced(x),
        "plain JAX": lambda: plain(x),
    }
    return Workload("fit, 300 rows", contenders, 1e-3, 21)


def mixture() -> Workload:
    """The peer makes one run from a good split. `hmm.fit` has no peer, and shows what it adds."""

    @jax.jit
    def plain(x: jax.Array) -> jax.Array:
        def step(_: int, shares: jax.Array) -> jax.Array:
            eta = jax.vmap(plain_newton)(shares.T @ rows / shares.sum(axis=0)[:, None])
            joint = rows @ eta.T - jax.vmap(partition)(eta) + jnp.log(shares.mean(axis=0))
            return jax.nn.softmax(joint)

        rows = jax.vmap(statistic)(x)
        return jax.lax.fori_loop(0, 100, step, jax.nn.one_hot(jnp.int32(x > 5), 2)).mean(axis=0)

    def with_states() -> None:
        jef.hmm.fit(key, GAMMA, x, 2)

    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = np.float32(np.r_[rng.gamma(6, 0.3, 100), rng.gamma(20, 0.6, 200)])
    contenders = {
        OURS: lambda: np.sort(jef.mixture.fit(key, GAMMA, x, 2).weights),
        f"{OURS}, hmm.fit": with_states,
        "plain JAX": lambda: plain(x),
    }
    return Workload("mixture.fit, 300 rows, 2 components", contenders, 2e-3, 11)


def integrated_head() -> Workload:
    rng = np.random.default_rng(0)
    family = jef.Family.from_support(waves, None, jef.supports.interval(-np.pi, np.pi))
    nodes = np.linspace(-np.pi, np.pi, 128, endpoint=False, dtype=np.float32)
    x = np.float32(rng.uniform(-3, 3, 1024))

    def plain(eta: jax.Array) -> jax.Array:
        normalizer = jax.nn.logsumexp(eta @ waves(nodes), axis=1) + np.log(2 * np.pi / len(nodes))
        return jnp.mean(normalizer - jnp.sum(eta * waves(x).T, axis=1))

    losses = {OURS: lambda eta: jef.log_loss(family, eta, x), "plain JAX": plain}
    contenders = gradients(losses, rng.normal(size=(1024, 4)))
    return Workload("log_loss and its gradient, integrated, 1,024 rows", contenders, 1e-4, 21)


WORKLOADS = {work.__name__: work for work in (kl, loss, fit, mixture, integrated_head)}


def run() -> list[Timing]:
    return race_from_new_processes("bare_family")


if __name__ == "__main__":
    run()
