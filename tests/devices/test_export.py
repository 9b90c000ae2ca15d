"""The main entry points lower for accelerators in full precision, and for a TPU in float32."""

import re

import jax
import numpy as np
import pytest
from marks import slow_if

import jexpfam as jef
from jexpfam import families, glm, hmm, mixture, optim


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def distributions(eta, x):
    family = families.multivariate_normal(2)
    return (
        jef.log_prob(family, eta, x),
        jef.kl_divergence(family, eta, 2 * eta),
        jef.fit(family, x),
        jef.fit(families.gamma(), x[:, 0]),
    )


def steps(eta, x):
    family, key = families.multivariate_normal(2), jax.random.key(0)
    optimizer = optim.natural_gradient(family, 0.1, 0.01, max_kl=0.1)
    return optimizer.update(eta, optimizer.init(eta), eta), mixture.fit(key, family, x, 2)


def chains(x):
    family, key = families.multivariate_normal(2), jax.random.key(0)
    fit = hmm.fit(key, family, x, 2)
    return fit, hmm.most_likely_states(fit, x), hmm.filtered(fit, x), hmm.sample(key, fit, 5)


def approximations(x):
    normal, key = families.multivariate_normal(2), jax.random.key(0)
    return (
        jef.variational.fit(key, normal, lambda w: -jax.nn.softplus(w).sum(), init=x.ravel()[:5]),
        jef.energy.score_matching(lambda x: x**2, x, jef.supports.real()),
        jef.expectation(lambda x: x**2, families.categorical(2), x),
    )


PROGRAMS = {
    "approximations": (approximations, floats(9, 2)),
    "chains": (chains, floats(9, 2)),
    "steps": (steps, floats(5), floats(9, 2)),
    "distributions": (distributions, floats(5), floats(9, 2)),
    "fit": (lambda X, y: glm.fit(glm.binomial(), X, y), floats(10**6, 8), floats(10**6)),
    "fit_many": (lambda X, Y: glm.fit_many(glm.poisson(), X, Y), floats(50, 3), floats(7, 50)),
    "loss": (
        lambda *args: glm.log_loss_and_grad(glm.softmax(3), *args),
        floats(9, 2),
        floats(10**6, 8),
        floats(10**6),
    ),
}


def lowered(name, platforms):
    function, *inputs = PROGRAMS[name]
    flat = jax.jit(lambda *args: jax.tree.leaves(function(*args)))
    return jax.export.export(flat, platforms=platforms)(*inputs).mlir_module()


@pytest.mark.parametrize(
    "name", slow_if(lambda name: name in ("steps", "approximations", "chains"), PROGRAMS)
)
def test_lowers_for_cuda_and_tpu(name):
    on_tpu, on_gpu = lowered(name, ["tpu"]), lowered(name, ["cuda"])
    text = on_tpu + on_gpu
    assert "callback" not in text
    # x64 is on, so Python's own numbers appear as float64 until they meet an array.
    on_doubles = set(re.findall(r"stablehlo\.(\w+).*xf64>", on_tpu))
    assert on_doubles <= {"broadcast_in_dim", "convert"}
    is_estimation = name in ("steps", "distributions", "approximations", "chains")
    assert bool(re.search(r"stablehlo.multiply.*xf64>", on_gpu)) == is_estimation
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all("HIGHEST, HIGHEST" in product for product in products)


def test_blocks_sized_for_a_cpu_cache_do_not_reach_a_gpu():
    assert "stablehlo.while" in lowered("loss", ["cpu"])
    assert "stablehlo.while" not in lowered("loss", ["cuda"])
