import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jexpfam import ConvergenceWarning, Status
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.solvers._status import report


def test_newton_is_safeguarded_and_lanes_end_apart():
    """Full Newton steps on `x − log x` leave the domain from any start above 2."""

    def evaluate(x):
        return _newton.Point(x - jnp.log(x), 1e-15 * x, 1 - 1 / x)

    def propose(x, point, memory):
        step = -point.gradient * x**2
        done = jnp.abs(point.gradient) < 1e-12
        return _newton.Step(step, step * point.gradient, jnp.full_like(x, jnp.inf), done, memory)

    solve = jax.jit(jax.vmap(lambda x, cap: _newton.minimize(evaluate, propose, x, None, cap)))
    solution = solve(np.array([1, 1e-8, 1e4, 1e-8, -1]), np.array([99, 99, 99, 2, 99]))
    assert solution.step.done.tolist() == [True, True, True, False, False]
    assert_allclose(solution.x[:3], 1, rtol=1e-11)
    assert (solution.num_steps[0], solution.num_steps[3]) == (0, 2)
    assert np.isnan(solution.value[4])


def test_implicit_derivatives_of_a_cube_root():
    def cube_root(a):
        return implicit_root(lambda x: x**3 - a, jnp.asarray(2.0))

    assert_allclose(jax.jit(jax.value_and_grad(jax.grad(cube_root)))(8.0), [1 / 12, -1 / 144])


@pytest.mark.parametrize("status", [Status.MAX_STEPS, Status.NON_FINITE, Status.BOUNDARY])
def test_soft_failures_warn_at_the_callers_line(status):
    with pytest.warns(ConvergenceWarning, match=f"{status.name}. Advice") as caught:
        report(np.int32(status), "solve", {status: "Advice"})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("status", [Status.INFEASIBLE, Status.INVALID_DATA])
def test_hard_failures_raise_unless_batched(status):
    with pytest.raises(ValueError, match=status.name):
        report(np.int32(status), "solve", {})
    with pytest.warns(ConvergenceWarning, match="2 of 3 members.*first is number 1") as caught:
        report(np.array([0, status, status]), "solve", {})
    assert len(caught) == 1
