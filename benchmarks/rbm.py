"""A restricted Boltzmann machine on the digits, against scikit-learn's `BernoulliRBM`.

    python benchmarks/rbm.py [HIDDEN_UNITS ...]

Pixels are thresholded at half ink. All run 50 epochs of persistent chains with one Gibbs sweep to
an update, each at the learning rate that did best on a validation split. One routine scores all
the fitted machines: exactly for up to 24 hidden units, and beyond that by annealing.
"""

import sys

import jax
import numpy as np
import optax
from harness import OURS, Timing, race
from sklearn.datasets import load_digits
from sklearn.neural_network import BernoulliRBM

from jexpfam import energy

jax.config.update("jax_enable_x64", True)

NUM_EPOCHS = 50
PIXELS = np.random.default_rng(0).permutation(load_digits().data >= 8).astype(np.float32)
TRAIN, VALIDATION, TEST = np.split(PIXELS, [1200, 1400])


def ours(num_hidden, optimizer, batch_size):
    options = {"batch_size": batch_size, "num_epochs": NUM_EPOCHS}
    return lambda: energy.fit_rbm(jax.random.key(0), TRAIN, num_hidden, optimizer, **options).params


def with_adam(num_hidden, rate):
    schedule = optax.cosine_decay_schedule(rate, NUM_EPOCHS * len(TRAIN) // 20)
    return ours(num_hidden, optax.adam(schedule), 20)


def with_sgd(num_hidden, rate):
    """scikit-learn's algorithm: a constant rate, and its default of 10 rows to a batch."""
    return ours(num_hidden, optax.sgd(rate), 10)


def with_scikit_learn(num_hidden, rate):
    def fit():
        rbm = BernoulliRBM(num_hidden, learning_rate=rate, n_iter=NUM_EPOCHS, random_state=0)
        rbm.fit(TRAIN)
        fields = rbm.intercept_visible_, rbm.intercept_hidden_, rbm.components_.T
        return energy.RestrictedBoltzmannMachine(*fields)

    return fit


METHODS = {
    OURS: (with_adam, (0.003, 0.01, 0.03, 0.1)),
    "jexpfam, plain SGD": (with_sgd, (0.01, 0.03, 0.1, 0.3)),
    "scikit-learn": (with_scikit_learn, (0.01, 0.03, 0.1, 0.3)),
}


def log_partition(machine) -> tuple[float, float]:
    """The value and its standard error."""
    if len(machine.hidden_bias) <= 24:
        return machine.exact_log_partition(), 0.0
    result = energy.estimate_log_partition(jax.random.key(1), machine, num_steps=3000)
    return result.log_partition, result.std_error


def tune(num_hidden: int) -> dict[str, float]:
    """Print each method's held-out likelihood at its best rate, and return those rates."""
    best = {}
    print(
        f"\n{num_hidden} hidden units\n  {'':20}{'best rate':>10}   test log-likelihood per image"
    )
    for label, (method, rates) in METHODS.items():
        scores = []
        for rate in rates:
            machine = method(num_hidden, rate)()
            value, error = log_partition(machine)
            means = (float(machine.log_density(x).mean() - value) for x in (VALIDATION, TEST))
            scores.append((*means, error, rate))
        _, score, error, best[label] = max(scores)
        print(f"  {label:20}{best[label]:10}   {score:.2f} ± {error:.2f}")
    return best


def time_fits(num_hidden: int, best: dict[str, float]) -> list[Timing]:
    def timed(fit):
        # Stochastic fits differ, so there is no answer to compare: `tune` scores them.
        def contender():
            jax.block_until_ready(fit())

        return contender

    contenders = {label: timed(METHODS[label][0](num_hidden, rate)) for label, rate in best.items()}
    return race(f"RBM on digits, {num_hidden} hidden", contenders, tolerance=0.0, rounds=3)


def run(sizes=(20, 100)) -> list[Timing]:
    return [timing for size in sizes for timing in time_fits(size, tune(size))]


if __name__ == "__main__":
    run([int(size) for size in sys.argv[1:]] or (20, 100))
