"""Gaussian mixtures against scikit-learn: speed at equal steps, and likelihood on real data."""

import warnings

import jax
import numpy as np
from harness import OURS, Timing, installed, race

import jexpfam as jef

NUM_ROWS, DIM, NUM_COMPONENTS, NUM_STEPS = 10**6, 8, 8, 5


def equal_steps() -> list[Timing]:
    """Both take the same steps from the same start, so their means must agree."""
    rng = np.random.default_rng(0)
    centres = 1.5 * rng.normal(size=(NUM_COMPONENTS, DIM))
    x = centres[rng.integers(NUM_COMPONENTS, size=NUM_ROWS)] + rng.normal(size=(NUM_ROWS, DIM))
    family, weights = (
        jef.families.multivariate_normal(DIM),
        np.ones(NUM_COMPONENTS) / NUM_COMPONENTS,
    )
    means, identities = x[:NUM_COMPONENTS], np.tile(np.eye(DIM), (NUM_COMPONENTS, 1, 1))
    eta = jef.from_standard(family, loc=means, covariance=identities)
    options = {"init": jef.mixture.Mixture(family, weights, eta), "max_steps": NUM_STEPS}

    def ours() -> jax.Array:
        result = jef.mixture.fit(jax.random.key(0), family, x, NUM_COMPONENTS, **options)
        assert result.num_steps == NUM_STEPS
        return jef.to_standard(family, result.natural_params)["loc"]

    def scikit_learn() -> np.ndarray:
        from sklearn.mixture import GaussianMixture

        start = {"weights_init": weights, "means_init": means, "precisions_init": identities}
        model = GaussianMixture(
            NUM_COMPONENTS,
            max_iter=NUM_STEPS,
            tol=0,
            reg_covar=0,
            init_params="random_from_data",
            **start,
        )
        return model.fit(x).means_

    contenders = {OURS: ours} | ({"scikit-learn": scikit_learn} if installed("sklearn") else {})
    workload = f"{NUM_STEPS} EM steps, {NUM_ROWS:,} × {DIM}, {NUM_COMPONENTS} components, float64"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # both warn that they were stopped early
        return race(workload, contenders, tolerance=1e-8, rounds=1)


def print_likelihoods() -> None:
    from sklearn import datasets
    from sklearn.mixture import GaussianMixture

    print(f"\nLog-likelihood, 6 restarts each\n  {'':24}{OURS:>14}{'scikit-learn':>14}")
    for name, count in (("iris", 3), ("wine", 3), ("breast_cancer", 2)):
        x = getattr(datasets, f"load_{name}")().data
        family = jef.families.multivariate_normal(x.shape[1])
        ours = jef.mixture.fit(jax.random.key(0), family, x, count).log_likelihood
        model = GaussianMixture(count, n_init=6, tol=1e-8, max_iter=1000, random_state=0).fit(x)
        print(f"  {f'{name}, {count} components':28}{ours:10.2f}{model.score(x) * len(x):14.2f}")


def run() -> list[Timing]:
    jax.config.update("jax_enable_x64", True)
    return equal_steps()


if __name__ == "__main__":
    run()
    if installed("sklearn"):
        print_likelihoods()
