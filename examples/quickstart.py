"""Declare a count family in three functions, and fit it to the RAND health insurance experiment.

The data are the doctor visits of 20,190 person-years, as shipped with statsmodels.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from statsmodels.datasets import randhie

import jexpfam as jef
from jexpfam import glm

jax.config.update("jax_enable_x64", True)

poisson = jef.Family(
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x: -gammaln(x + 1),
    log_partition=jnp.exp,
    name="my_poisson",
)

eta = jnp.log(3.0)
print("Derived from the three functions, at η = log 3:")
print(f"  mean                {jef.to_mean(poisson, eta):.4f}")
print(f"  Fisher information  {jef.fisher_information(poisson, eta):.4f}")
print(f"  log p(2)            {jef.log_prob(poisson, eta, 2):.4f}")
print(f"  KL from rate 1      {jef.kl_divergence(poisson, eta, 0.0):.4f}")
print(f"  η for a mean of 3   {jef.from_mean(poisson, 3.0):.4f}")

data = randhie.load_pandas()
visits, covariates = data.endog, data.exog

estimate = jef.fit(poisson, visits)
print(f"\nOne rate for everyone: {estimate.mean_params:.4f} visits a year")
print(f"  η = {estimate.natural_params:.4f} ± {jnp.sqrt(estimate.covariance):.4f}")

print("\nPoisson regression on the insurance plan and on health:\n")
print(glm.fit(poisson, covariates, visits).summary())
