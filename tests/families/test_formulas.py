"""The formulas for KL and for the Fisher solve, against what `A` alone gives and against mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from registry import CASES

import jexpfam as jef
from jexpfam import families
from jexpfam.core.solvers._fisher import solve_fisher

mpmath.mp.dps = 80


def having(formula, quick):
    names = [n for n, case in CASES.items() if getattr(case.family.closed_forms, formula)]
    return pytest.mark.parametrize("name", slow_if(lambda name: name not in quick, names))


def with_derivatives(function):
    return lambda p, q: (
        function(p, q),
        jax.grad(function, (0, 1))(p, q),
        jax.hessian(function, 1)(p, q),
    )


@having("kl_divergence", ("normal", "gamma", "categorical", "bernoulli"))
def test_kl_is_the_bregman_divergence_of_the_log_partition(name):
    family, eta = CASES[name].family, CASES[name].eta
    family = jax.tree.map(lambda arg: arg[0] if family.batch_shape else arg, family)

    def by_definition(p, q):
        return jef.bregman_divergence(lambda eta: family.log_partition(eta, *family.args), q, p)

    def both(p, q):
        functions = by_definition, lambda p, q: jef.kl_divergence(family, p, q)
        return [jax.tree.leaves(with_derivatives(function)(p, q)) for function in functions]

    p, q = (
        eta[np.array([1, 2, 1, 1])],
        jnp.stack([eta[2], eta[1], 0.99 * eta[1] + 0.01 * eta[2], eta[1]]),
    )
    for expected, found in zip(*jax.jit(jax.vmap(both))(p, q), strict=True):
        assert_allclose(found, expected, rtol=1e-7, atol=1e-11 * np.abs(expected).max())


def log_beta(*eta):
    return sum(map(mpmath.loggamma, eta)) - mpmath.loggamma(sum(eta))


EXTREME = {
    "gamma": (
        families.gamma(),
        lambda a, b: mpmath.loggamma(a) - a * mpmath.log(-b),
        [[1e-4, -1], [0.7, -1e-9], [3, -2], [1e6, -1e3]],
    ),
    "beta": (families.beta(), log_beta, [[0.01, 0.02], [2, 3], [2, 1e5], [1e6, 3e6]]),
    "categorical": (
        families.categorical(3),
        lambda *eta: mpmath.log(sum(map(mpmath.exp, eta))),
        [[1, 2, 3], [30, 2, -1], [-200, 5, 4], [100, 101, 99]],
    ),
    "bernoulli": (
        families.bernoulli(),
        lambda eta: mpmath.log1p(mpmath.exp(eta)),
        [0.1, -30, 25, 200],
    ),
    "poisson": (families.poisson(), mpmath.exp, [-30, 0.1, 3, 25]),
    "exponential": (families.exponential(), lambda eta: -mpmath.log(-eta), [-1e-12, -1, -7, -1e12]),
}


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.default_mode)]
)
@pytest.mark.parametrize("name", EXTREME)
def test_close_and_far_pairs_keep_their_digits(name, dtype):
    family, partition, members = EXTREME[name]
    members = np.array(members, float).reshape(4, -1)
    tilt = np.array([1, -0.6, 0.3])[: members.shape[1]]
    moved = [members * (1 + size * tilt) for size in (1e-5, 1e-3, 0.03, 0.6)]
    p = np.tile(members, (7, 1)).astype(dtype)
    q = np.concatenate([*moved, *(np.roll(members, k, 0) for k in (1, 2, 3))]).astype(dtype)

    def exact(p, q):
        p, gap = (list(map(mpmath.mpf, v.tolist())) for v in (p, q))
        gap = [b - a for a, b in zip(p, gap, strict=True)]

        def along(t):
            return partition(*(a + t * d for a, d in zip(p, gap, strict=True)))

        return float(along(1) - along(0) - mpmath.diff(along, 0, h=mpmath.mpf(10) ** -45))

    with mpmath.workdps(200):
        expected = list(map(exact, p, q))
    found = jef.kl_divergence(family, *(v.reshape(-1, *family.param_shape) for v in (p, q)))
    assert_allclose(found, expected, rtol=2e-4 if dtype == np.float32 else 1e-11, atol=1e-36)


@having("solve_fisher", ("normal", "categorical", "dirichlet", "multivariate_normal"))
def test_the_solve_inverts_the_fisher_information(name):
    family, eta = CASES[name].family, CASES[name].eta[1]
    family = jax.tree.map(lambda arg: arg[0] if family.batch_shape else arg, family)

    @jax.jit
    @jax.vmap
    def image_and_target(damping):
        fisher = jef.fisher_information(family, eta)
        target = fisher @ jnp.cos(jnp.arange(eta.size, dtype=float)) + damping
        solution = solve_fisher(family, eta, target, damping)[0]
        return fisher @ solution + damping * solution, target

    assert_allclose(*image_and_target(jnp.array([0, 1e-3, 10])), rtol=1e-9)
