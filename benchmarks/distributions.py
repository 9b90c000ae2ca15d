"""Derived formulas against the hand-written ones of numpyro, distrax and efax.

    python benchmarks/distributions.py [--float32] [--size N] [QUANTITY or FAMILY ...]

Each contender is jitted and gets the same random distributions, in its own parameters.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import OURS, Timing, installed, race

import jexpfam as jef

QUANTITIES = ("log_prob", "kl_divergence", "entropy", "from_mean", "sample")
FAMILIES = {
    "gamma": jef.families.gamma,
    "beta": jef.families.beta,
    "normal": jef.families.normal,
    "dirichlet": lambda: jef.families.dirichlet(4),
    "categorical": lambda: jef.families.categorical(8),
}


def random_parameters(name: str, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
    """Standard parameters; positive ones are log-uniform from 0.5 to 10."""

    def positive(*shape: int) -> np.ndarray:
        return np.exp(rng.uniform(np.log(0.5), np.log(10), (size, *shape)))

    return {
        "gamma": lambda: {"concentration": positive(), "rate": positive()},
        "beta": lambda: {"concentration1": positive(), "concentration0": positive()},
        "normal": lambda: {"loc": 2 * rng.normal(size=size), "scale": positive()},
        "dirichlet": lambda: {"concentration": positive(4)},
        "categorical": lambda: {"logits": 2 * rng.normal(size=(size, 8))},
    }[name]()


def random_observations(name: str, rng: np.random.Generator, size: int) -> np.ndarray:
    return {
        "gamma": lambda: rng.gamma(2, size=size),
        "beta": lambda: rng.beta(2, 2, size),
        "normal": lambda: 3 * rng.normal(size=size),
        "dirichlet": lambda: rng.dirichlet(np.full(4, 2), size),
        "categorical": lambda: rng.integers(8, size=size),
    }[name]()


def numpyro_calls(name: str) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
    import numpyro.distributions as dist

    def make(params: dict[str, Any]) -> Any:
        return getattr(dist, name.title())(**params, validate_args=False)

    def kl_divergence(p: dict[str, Any], q: dict[str, Any]) -> Any:
        if name == "categorical":  # its KL takes probabilities only
            p, q = ({"probs": jax.nn.softmax(params["logits"])} for params in (p, q))
        return dist.kl_divergence(make(p), make(q))

    return dict, {
        "log_prob": lambda p, x: make(p).log_prob(x),
        "kl_divergence": kl_divergence,
        "entropy": lambda p: make(p).entropy(),
        "sample": lambda key, p: make(p).sample(key),
    }


def distrax_calls(name: str) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
    import distrax

    def make(params: dict[str, Any]) -> Any:
        if name == "beta":
            return distrax.Beta(params["concentration1"], params["concentration0"])
        return getattr(distrax, name.title())(**params)

    return dict, {
        "log_prob": lambda p, x: make(p).log_prob(x),
        "kl_divergence": lambda p, q: make(p).kl_divergence(make(q)),
        "entropy": lambda p: make(p).entropy(),
        "sample": lambda key, p: make(p).sample(seed=key),
    }


def efax_calls(name: str) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
    import efax

    def convert(p: dict[str, Any]) -> Any:
        if name == "gamma":
            return efax.GammaNP(-p["rate"], p["concentration"] - 1)
        if name == "beta":
            return efax.BetaNP(jnp.stack([p["concentration1"], p["concentration0"]], -1) - 1)
        if name == "normal":
            return efax.NormalNP(p["loc"] / p["scale"] ** 2, -0.5 / p["scale"] ** 2)
        if name == "dirichlet":
            return efax.DirichletNP(p["concentration"] - 1)
        return efax.CategoricalNP(p["logits"][:, :-1] - p["logits"][:, -1:])

    def observation(x: Any) -> Any:
        if name == "categorical":
            return jax.nn.one_hot(x, 8)[:, :-1]
        return x[:, :-1] if name == "dirichlet" else x

    return convert, {
        "log_prob": lambda p, x: p.log_pdf(observation(x)),
        "kl_divergence": lambda p, q: p.kl_divergence(q),
        "entropy": lambda p: p.entropy(),
        "from_mean": lambda mu: mu.to_nat(),
        "sample": lambda key, p: p.sample(key),
    }


def our_calls(name: str) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
    family = FAMILIES[name]()
    calls = {quantity: functools.partial(getattr(jef, quantity), family) for quantity in QUANTITIES}
    calls["sample"] = lambda key, eta: jef.sample(key, family, eta)
    return lambda params: jef.from_standard(family, **params), calls


def _timed_only(function: Callable[..., Any], *args: Any) -> None:
    jax.block_until_ready(function(*args))


def run(chosen: Sequence[str] = (), size: int = 10**6, dtype: str = "float64") -> list[Timing]:
    jax.config.update("jax_enable_x64", dtype == "float64")
    peers = {"numpyro": numpyro_calls, "distrax": distrax_calls, "efax": efax_calls}
    libraries = {OURS: our_calls} | {
        name: calls for name, calls in peers.items() if installed(name)
    }
    timings, key = [], jax.random.key(0)
    for name in [name for name in FAMILIES if name in chosen] or FAMILIES:
        rng, family = np.random.default_rng(0), FAMILIES[name]()
        p, q = (jax.tree.map(jnp.asarray, random_parameters(name, rng, size)) for _ in range(2))
        eta = jef.from_standard(family, **p)
        x = jnp.asarray(random_observations(name, rng, size))
        for quantity in [quantity for quantity in QUANTITIES if quantity in chosen] or QUANTITIES:
            contenders = {}
            for library, make_calls in libraries.items():
                convert, calls = make_calls(name)
                if quantity not in calls:
                    continue
                own = convert(p)
                if quantity == "from_mean":
                    args = (jef.to_mean(family, own) if library == OURS else own.to_exp(),)
                else:
                    args = {
                        "log_prob": (own, x),
                        "kl_divergence": (own, convert(q)),
                        "entropy": (own,),
                        "sample": (key, own),
                    }[quantity]
                function = jax.jit(calls[quantity])
                # Draws differ between libraries, and so do natural parameters.
                comparable = quantity != "sample" and (quantity != "from_mean" or library == OURS)
                call = function if comparable else functools.partial(_timed_only, function)
                contenders[library] = functools.partial(call, *args)
            reference = None
            if quantity == "from_mean":
                reference = jax.nn.log_softmax(eta) if name == "categorical" else eta
            timings += race(
                f"{name} {quantity}, {size:,} distributions, {dtype}",
                contenders,
                tolerance=1e-9 if dtype == "float64" else 1e-3,
                rounds=1 if quantity in ("from_mean", "sample") else 5,
                reference=reference,
            )
    return timings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chosen", nargs="*", choices=[*QUANTITIES, *FAMILIES], metavar="NAME")
    parser.add_argument("--size", type=int, default=10**6)
    parser.add_argument("--float32", action="store_true")
    options = parser.parse_args()
    run(options.chosen, options.size, "float32" if options.float32 else "float64")
