"""Each test fails when an assumption of `_jax_version.py` stops being true."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jexpfam
from jexpfam.numerics.tracing._jax_version import (
    call_within,
    eagerly,
    evaluate_now,
    hoist,
    is_concrete,
    is_eager,
    jit_for_host,
    steps_of,
)


def test_no_other_file_reaches_below_the_stable_api():
    unstable = re.compile(
        r"jax\.(core|extend|interpreters|_src|__version|experimental)|jaxpr|compiler_options"
    )
    files = Path(jexpfam.__file__).parent.rglob("*.py")
    assert [f.name for f in files if unstable.search(f.read_text("utf-8"))] == ["_jax_version.py"]


def test_xla_takes_the_options_for_the_host():
    assert_allclose(jit_for_host(lambda f, x: f(x))(jnp.exp, np.ones(9)), np.e, 1e-6)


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


def _as_called():
    return jax.enable_x64(False)


def _gap(a, b):
    """Zero in float32 for a `b` below 1e-8, and about `b` in float64."""
    wide = a.astype(float)
    return (jnp.log(wide + b) - jnp.log(wide)).astype(np.float32), a > 0


def gap(a, b):
    return call_within(lambda: jax.enable_x64(True), _as_called, _gap, a, b)[0]


@pytest.mark.default_mode
def test_a_call_stays_in_its_scope_under_transformations():
    a, b = np.float32([1, 2]), np.float32(1e-9)
    assert_allclose(jax.jit(gap)(a, b), b / a, rtol=1e-6)
    for slope in (jax.vmap(jax.grad(gap), (0, None)), jax.grad(lambda a, b: gap(a, b).sum())):
        assert_allclose(jax.jit(slope)(a, b), -b / a**2, rtol=1e-5)
    assert_allclose(jax.hessian(jax.checkpoint(gap))(a[1], b), 2 * b / 8, rtol=1e-5)
    assert "f64" not in str(jax.make_jaxpr(jax.grad(lambda a: gap(a, b).sum()))(a))


@pytest.mark.default_mode
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_tpu_gets_the_other_scope(platform):
    slopes = jax.jit(jax.vmap(jax.grad(gap)))
    text = jax.export.export(slopes, platforms=[platform])(*jnp.ones((2, 3))).mlir_module()
    assert ("f64" in text) == (platform == "cuda")


@pytest.mark.default_mode
def test_an_unused_result_does_not_spoil_a_gradient():
    def first(x):
        return call_within(_as_called, _as_called, lambda x: (2 * x, jnp.sqrt(-x)), x)[0]

    assert jax.grad(first)(1.0) == 2


def test_a_value_is_computed_inside_jit_unless_it_needs_a_tracer():
    def look(x):
        assert evaluate_now(lambda: jnp.exp(0.0)) == 1 and evaluate_now(lambda: 2 * x) is None

    jax.jit(look)(1.0)


def test_steps_of_tells_apart_what_is_printed_alike():
    def scaled(table, factor):
        inner = jax.jit(lambda x: x @ table)
        return hoist(lambda x: factor * inner(x), np.ones(99))[0]

    table = np.ones(99)
    first, other_table, other_factor = (
        scaled(table, 1.0),
        scaled(2 * table, 1.0),
        scaled(table, 1 + 1e-15),
    )
    assert steps_of(other_table) != steps_of(first) != steps_of(other_factor)
    assert steps_of(hoist(lambda x: x @ table, table)[0]) == steps_of(
        hoist(lambda y: y @ (2 * table), table)[0]
    )
