"""Each test fails when an assumption of `_jax_version.py` stops being true."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jexpfam
from jexpfam.numerics.tracing._jax_version import eagerly, hoist, is_concrete, is_eager


def test_no_other_file_reaches_below_the_stable_api():
    unstable = re.compile(r"jax\.(core|extend|_src|__version|experimental)|jaxpr|compiler_options")
    files = Path(jexpfam.__file__).parent.rglob("*.py")
    assert [f.name for f in files if unstable.search(f.read_text("utf-8"))] == ["_jax_version.py"]


@pytest.mark.parametrize("transformation", [jax.jit, jax.grad, jax.vmap])
def test_tracers_and_traces_are_seen(transformation):
    seen = []

    def look(x):
        seen.extend([is_concrete(x), is_concrete(1.0), is_eager(1.0)])
        with eagerly():
            seen.append(is_eager(jnp.sin(1.0)))
        return x.sum()

    transformation(look)(jnp.ones(2))
    assert seen == [False, True, False, True] and is_eager(jnp.ones(2))


@pytest.mark.filterwarnings("error")
def test_a_hoisted_function_takes_its_constants_and_holds_no_tracer():
    kept = []

    def split(scale, count):
        pure, constants = hoist(lambda x: {"value": scale * x + count}, scale)
        kept.append(pure)
        return constants

    with jax.checking_leaks():
        constants = jax.jit(jax.vmap(split))(jnp.array([2.0]), jnp.array([3]))
    assert len(constants) == 2
    assert_allclose(kept[0]([value[0] for value in constants], jnp.array(5.0))["value"], 13)
