"""Steps and seconds to one loss: natural gradient and mirror descent against SGD, Adam and L-BFGS.

    python benchmarks/convergence.py [softmax] [gamma] [variational] [simplex]

Gradients are exact, every method starts from the same distribution, and each gets its best rate
from one grid. The peers work in the unconstrained parameters that their users would choose. The
target is to close all but a millionth of the gap to the optimum, which scipy finds.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from harness import OURS, Timing, race
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_breast_cancer

import jexpfam as jef

jax.config.update("jax_enable_x64", True)

RATES = 10.0 ** np.arange(-3, 2.6, 0.5)
MAX_STEPS = 20_000
GAP_LEFT = 1e-6


class Method(NamedTuple):
    make: Callable[[Any], optax.GradientTransformation]
    loss: Callable[[Any], jax.Array]
    start: Any
    batch: Any = None
    rates: np.ndarray = RATES


class Tuned(NamedTuple):
    rate: float
    num_steps: int | None  # None if no rate reached the target


def peers(loss, start) -> dict[str, Method]:
    return {
        "SGD": Method(optax.sgd, loss, start),
        "Adam": Method(optax.adam, loss, start),
        "L-BFGS": Method(lambda _: optax.lbfgs(), loss, start, rates=np.ones(1)),
    }


def softmax() -> dict[str, Method]:
    """2,000 rows, 5 classes, and 20 features whose covariance has condition number 10⁴."""
    rng, family = np.random.default_rng(0), jef.families.categorical(5)
    latent, rotation = rng.normal(size=(2000, 20)), np.linalg.qr(rng.normal(size=(20, 20)))[0]
    y = np.argmax(latent @ rng.normal(size=(20, 5)) / 3 + rng.gumbel(size=(2000, 5)), axis=1)
    X = jnp.asarray(latent * np.logspace(0, -2, 20) @ rotation)

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(X @ weights, y).mean()

    def make(rate):
        return jef.optim.model_natural_gradient(family, lambda w, X: X @ w, rate, damping=0.0)

    start = jnp.zeros((20, 5))
    return {OURS: Method(make, loss, start, X), **peers(loss, start)}


def gamma() -> dict[str, Method]:
    """1,000 draws of shape 20 and rate 0.5, from shape and rate 1. Peers work on logarithms."""
    family, x = jef.families.gamma(), np.random.default_rng(0).gamma(20.0, 2.0, 1000)
    statistic = jef.sufficient_statistic(family, x).mean(axis=0)

    def loss(eta):
        return jef.log_partition(family, eta) - eta @ statistic

    start = jnp.array([1.0, -1.0])
    return {
        OURS: Method(lambda rate: jef.optim.natural_gradient(family, rate), loss, start),
        **peers(lambda logs: loss(start * jnp.exp(logs)), jnp.zeros(2)),
    }


def variational() -> dict[str, Method]:
    """A full-covariance Gaussian for logistic regression on ten features of the breast-cancer data.

    The prior is N(0, 25 I) and the start N(0, I). Peers work on the mean and a Cholesky factor.
    """
    features, y = load_breast_cancer(return_X_y=True)
    features = features[:, :10]
    X = np.c_[np.ones(len(y)), (features - features.mean(axis=0)) / features.std(axis=0)]
    signed, dim = jnp.asarray(X * (2 * y[:, None] - 1)), X.shape[1]
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    family = jef.families.multivariate_normal(dim)

    def negative_elbo(loc, root):
        spread = jnp.linalg.norm(signed @ root, axis=1)
        terms = jax.nn.softplus(-(signed @ loc)[:, None] - spread[:, None] * nodes)
        divergence = (loc @ loc + jnp.sum(root**2)) / 50 - jnp.sum(jnp.log(jnp.diagonal(root)))
        return jnp.sum(terms @ (weights / weights.sum())) + divergence

    def of_natural(eta):
        standard = jef.to_standard(family, eta)
        return negative_elbo(standard["loc"], jnp.linalg.cholesky(standard["covariance"]))

    def of_factor(params):
        loc, raw = params
        return negative_elbo(loc, jnp.tril(raw, -1) + jnp.diag(jnp.exp(jnp.diagonal(raw))))

    start = jef.from_standard(family, loc=np.zeros(dim), covariance=np.eye(dim))
    return {
        OURS: Method(lambda rate: jef.optim.natural_gradient(family, rate), of_natural, start),
        **peers(of_factor, (jnp.zeros(dim), jnp.zeros((dim, dim)))),
    }


def simplex() -> dict[str, Method]:
    """The weights of 100 known topics in a text over 500 words. Peers work on logits."""
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(500, 0.1), 100)
    counts = rng.multinomial(10_000, rng.dirichlet(np.full(100, 0.3)) @ topics)

    def loss(weights):
        return -(counts / counts.sum()) @ jnp.log(weights @ topics)

    return {
        OURS: Method(jef.optim.exponentiated_gradient, loss, jnp.full(100, 0.01)),
        **peers(lambda logits: loss(jax.nn.softmax(logits)), jnp.zeros(100)),
    }


PROBLEMS = {problem.__name__: problem for problem in (softmax, gamma, variational, simplex)}


def optimum_and_target(method: Method) -> tuple[float, float]:
    start, unflatten = ravel_pytree(method.start)
    objective = jax.jit(jax.value_and_grad(lambda flat: method.loss(unflatten(flat))))
    found = scipy.optimize.minimize(objective, start, jac=True, options={"gtol": 1e-11})
    return found.fun, found.fun + GAP_LEFT * (float(objective(start)[0]) - found.fun)


def descend(method: Method, target: float, rates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Run all rates side by side until one reaches the target. Returns the steps and the losses."""

    def begin(rate):
        loss, gradient = jax.value_and_grad(method.loss)(method.start)
        return loss, gradient, method.start, method.make(rate).init(method.start)

    def step(rate, loss, gradient, params, state):
        extra = {"value": loss, "grad": gradient, "value_fn": lambda p, batch: method.loss(p)}
        optimizer = optax.with_extra_args_support(method.make(rate))
        updates, state = optimizer.update(gradient, state, params, batch=method.batch, **extra)
        params = optax.apply_updates(params, updates)
        return *jax.value_and_grad(method.loss)(params), params, state

    if rates.ndim:
        begin, step = jax.vmap(begin), jax.vmap(step)
    count, (losses, *_) = jax.lax.while_loop(
        lambda carry: (carry[0] < MAX_STEPS) & ~jnp.any(carry[1][0] <= target),
        lambda carry: (carry[0] + 1, step(rates, *carry[1])),
        (0, begin(rates)),
    )
    return count, losses


def tune(name: str) -> dict[str, Tuned]:
    """Print and return each method's best rate, and the steps that it then takes."""
    methods, best = PROBLEMS[name](), {}
    optimum, target = optimum_and_target(methods["Adam"])
    print(f"\n{name}\n  {'':10}{'best rate':>11}{'steps':>9}{'÷ ours':>9}")
    for label, method in methods.items():
        count, losses = jax.jit(lambda rates, m=method: descend(m, target, rates))(method.rates)
        lane = np.nanargmin(np.where(losses >= 2 * optimum - target, losses, np.nan))
        reached = losses[lane] <= target
        best[label] = Tuned(float(method.rates[lane]), int(count) if reached else None)
        steps = f"{'' if reached else '>'}{count}"
        ratio = count / (best[OURS].num_steps or np.nan)
        print(f"  {label:10}{method.rates[lane]:11.3g}{steps:>9}{ratio:9.1f}")
    return best


def time_to_target(name: str, best: dict[str, Tuned]) -> list[Timing]:
    """Race the methods that reach the target, each at its best rate."""
    methods = PROBLEMS[name]()
    optimum, target = optimum_and_target(methods["Adam"])

    def contender(method, rate):
        compiled = jax.jit(lambda rate: descend(method, target, rate)[1])
        return lambda: compiled(rate)

    contenders = {
        label: contender(methods[label], tuned.rate)
        for label, tuned in best.items()
        if tuned.num_steps is not None or label == OURS
    }
    tolerance = abs(target / optimum - 1)
    return race(f"convergence, {name}", contenders, tolerance=tolerance, reference=optimum)


def run(names=tuple(PROBLEMS)) -> list[Timing]:
    return [timing for name in names for timing in time_to_target(name, tune(name))]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PROBLEMS):
        sys.exit(
            f"Unknown problem {', '.join(sorted(unknown))}. Choose from {', '.join(PROBLEMS)}."
        )
    run(sys.argv[1:] or tuple(PROBLEMS))
