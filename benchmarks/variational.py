"""Variational logistic regression with 31 weights, with x64 off, against numpyro's SVI."""

import jax
import numpy as np
import optax
from harness import OURS, Timing, Workload, installed, race_from_new_processes
from sklearn.datasets import load_breast_cancer

import jexpfam as jef


def logistic() -> Workload:
    X, y = load_breast_cancer(return_X_y=True)
    X, y = np.float32(np.c_[np.ones(len(X)), (X - X.mean(0)) / X.std(0)]), np.float32(y)
    normal, key = jef.families.multivariate_normal(31), jax.random.key(0)

    def log_density(w: jax.Array) -> jax.Array:
        return (y * (X @ w) - jax.nn.softplus(X @ w)).sum() - w @ w / 18

    contenders = {
        OURS: lambda: jef.mean(normal, jef.variational.fit(key, normal, log_density).natural_params)
    }
    if installed("numpyro"):
        import numpyro
        from numpyro import distributions, infer

        def model() -> None:
            w = numpyro.sample("w", distributions.Normal(0, 3).expand([31]).to_event(1))
            numpyro.sample("y", distributions.Bernoulli(logits=X @ w), obs=y)

        def by_svi() -> jax.Array:
            """These steps bring it within 0.05 of the best ELBO."""
            guide = infer.autoguide.AutoMultivariateNormal(model)
            adam = optax.adam(optax.cosine_decay_schedule(0.03, 10_000))
            svi = infer.SVI(model, guide, adam, infer.Trace_ELBO(8))
            return guide.get_posterior(svi.run(key, 10_000, progress_bar=False).params).loc

        contenders["numpyro"] = by_svi
    return Workload("Variational logistic regression, 31 weights", contenders, 0.05, 3)


WORKLOADS = {"logistic": logistic}


def run() -> list[Timing]:
    return race_from_new_processes("variational")


if __name__ == "__main__":
    run()
