"""Run by test_sharding.py in a process of its own, since it needs four simulated devices."""

import re

import jax
import numpy as np
import statsmodels.api as sm
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jexpfam as jef
from jexpfam import families, glm

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)

ROWS = 4 * 1013
rng = np.random.default_rng(0)
X, weights = rng.normal(size=(ROWS, 3)), rng.integers(0, 3, ROWS).astype(float)
y = rng.poisson(np.exp(X[:, 0] / 2)).astype(float)
Y = rng.poisson(2, (8, 50)).astype(float)
oracle = sm.GLM(y, sm.add_constant(X), sm.families.Poisson(), freq_weights=weights).fit(tol=1e-12)
many = [sm.GLM(row, sm.add_constant(X[:50]), sm.families.Poisson()).fit().params for row in Y]


def everything(X, y, weights):
    fit = glm.fit(glm.poisson(), X, y, frequencies=weights)
    loss, gradient = glm.log_loss_and_grad(glm.poisson(), oracle.params, X, y, weights=weights)
    estimate = jef.fit(families.poisson(), y, weights)
    summary = jef.summarize(families.poisson(), y, weights)
    return fit.params, fit.std_errors, loss, gradient, estimate.mean_params, summary.mean_statistic


mean = np.average(y, weights=weights)
expected = oracle.params, oracle.bse, -oracle.llf / weights.sum(), np.zeros(4), mean, mean
for kind in (AxisType.Auto, AxisType.Explicit):
    by_rows = NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), PartitionSpec("rows"))
    data = jax.device_put((X, y, weights), by_rows)
    compiled = jax.jit(everything).lower(*data).compile()
    text = compiled.as_text()
    assert "all-reduce" in text and not re.search(rf"\[(\d+,)*{ROWS}[,\]]", text), (
        "rows are gathered"
    )
    for got, want in zip(compiled(*data), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-7, atol=1e-10)

    fits = glm.fit_many(glm.poisson(), X[:50], jax.device_put(Y, by_rows), cov_type=None)
    np.testing.assert_allclose(fits.params, many, atol=1e-7)
    assert fits.params.addressable_shards[0].data.shape == (2, 4)

    counts = jef.sample(jax.random.key(0), families.poisson(), data[1], 2)
    np.testing.assert_array_equal(counts, jef.sample(jax.random.key(0), families.poisson(), y, 2))
    assert counts.addressable_shards[0].data.shape == (2, ROWS // 4)

with jax.set_mesh(by_rows.mesh):
    fits = glm.fit_many(glm.poisson(), X[:50], jax.numpy.asarray(Y[:7]), cov_type=None)
np.testing.assert_allclose(fits.params, many[:7], atol=1e-7)

# Outside `jit`, and with some of the rows' arrays left on the host.
np.testing.assert_allclose(jef.fit(families.poisson(), data[1], weights).mean_params, mean)

# A declared family, whose float32 loss runs in float64, with its rows on several devices.
own = jef.Family(lambda x: x, None, jax.numpy.exp)


def mean_loss(eta, counts):
    return jax.lax.pmean(jef.log_loss(own, eta, counts), "rows")


specs = {"in_specs": (PartitionSpec(), PartitionSpec("rows")), "out_specs": PartitionSpec()}
with jax.enable_x64(False), jax.set_mesh(by_rows.mesh):
    counts = jax.device_put(np.float32(y), by_rows)
    for loss in (jax.shard_map(mean_loss, **specs), lambda *both: jef.log_loss(own, *both)):
        np.testing.assert_allclose(jax.jit(jax.grad(loss))(0.0, counts), 1 - y.mean(), rtol=1e-5)
print("all equal")
