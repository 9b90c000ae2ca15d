"""What the library does to the process around it: imports, compilations and devices."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jexpfam as jef
from jexpfam import families


def run_python(code, **environment):
    env = os.environ | environment
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_import_touches_no_device_and_no_setting():
    code = """
import jax
before = dict(jax.config.values)
import jexpfam
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    run_python(code, JAX_PLATFORMS="no_such_platform")


def test_other_values_compile_nothing(caplog):
    def use(count):
        family, x = families.binomial(count), np.array([1.0, 2.0])
        estimate = jef.fit(family, jef.summarize(family, x) + jef.summarize(family, x))
        return jef.log_prob(family, estimate.natural_params, x), jef.cumulant(family, 0.0, 3)

    with jax.log_compiles():
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text
        use(5)
        caplog.clear()
        use(7)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_sharded_batches_give_the_same_answers():
    code = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding
import jexpfam as jef
jax.config.update("jax_enable_x64", True)
family = jef.Family(lambda x: x, lambda x: 0.0, jax.numpy.exp, interior_point=0.0)
gap = np.geomspace(1e-9, 1e-5, 4096)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("rows",), (kind,))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(gap, NamedSharding(mesh, jax.P("rows")))
        np.testing.assert_allclose(jef.kl_divergence(family, 0.0, sharded), gap**2 / 2, rtol=1e-5)
        np.testing.assert_allclose(jef.fit(family, sharded).natural_params, np.log(gap.mean()))
kl = lambda gap: jef.kl_divergence(family, 0.0, gap)
local = jax.shard_map(kl, mesh=mesh, out_specs=jax.P("rows"))
np.testing.assert_allclose(jax.jit(local)(sharded), gap**2 / 2, rtol=1e-5)
"""
    run_python(code, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
