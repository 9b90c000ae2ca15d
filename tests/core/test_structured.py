"""Statistics that are matrices or pytrees, and observations that index a table."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain_families as plain
import pytest
from jax.nn import logsumexp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jexpfam as jef
from jexpfam import families, optim, supports

RNG = np.random.default_rng(0)
LENGTH, TAGS = 4, 3


def counts(tags):
    hot = jnp.eye(TAGS)[tags]
    return {"unary": hot, "pair": hot[:-1].T @ hot[1:]}


def forward(eta):
    def step(alpha, unary):
        return logsumexp(alpha[:, None] + eta["pair"], axis=0) + unary, None

    return logsumexp(jax.lax.scan(step, eta["unary"][0], eta["unary"][1:])[0])


CHAIN = jef.Family(counts, None, forward, event_shape=(LENGTH,), event_dtype=int)
PATHS = np.array(list(itertools.product(range(TAGS), repeat=LENGTH)))
TREES = {"unary": RNG.normal(size=(2, LENGTH, TAGS)), "pair": RNG.normal(size=(2, TAGS, TAGS))}


def enumerated(unary, pair):
    scores = unary[np.arange(LENGTH), PATHS].sum(1) + pair[PATHS[:, :-1], PATHS[:, 1:]].sum(1)
    return special.softmax(scores)


P, Q = map(enumerated, TREES["unary"], TREES["pair"])


@pytest.mark.default_mode
def test_a_chain_agrees_with_enumeration():
    @jax.jit
    def derive(trees):
        p, q = CHAIN.ravel(trees)
        marginals = CHAIN.unravel(jef.to_mean(CHAIN, p))["unary"]
        figures = jef.entropy(CHAIN, p), jef.kl_divergence(CHAIN, p, q)
        return jef.log_prob(CHAIN, p, PATHS), marginals, figures

    log_probs, marginals, figures = derive(TREES)
    assert_allclose(log_probs, np.log(P), atol=1e-5)
    assert_allclose(marginals, np.einsum("n,ntk->tk", P, np.eye(TAGS)[PATHS]), atol=1e-6)
    assert_allclose(figures, [stats.entropy(P), stats.entropy(P, Q)], rtol=1e-5)


def test_a_forbidden_transition_has_no_entropy():
    pair = np.where(np.eye(TAGS), -np.inf, 0)
    eta = CHAIN.ravel({"unary": np.zeros((LENGTH, TAGS)), "pair": pair})
    assert_allclose(jef.entropy(CHAIN, eta), np.log(3 * 2**3))


@pytest.mark.slow
@pytest.mark.default_mode
def test_a_fit_and_natural_gradient_recover_a_chain():
    estimate = jef.fit(CHAIN, PATHS, np.float32(P))
    assert_allclose(np.exp(jef.log_prob(CHAIN, estimate.natural_params, PATHS)), P, atol=1e-5)

    optimizer, (target, eta) = optim.natural_gradient(CHAIN, 1.0), CHAIN.ravel(TREES)
    gradient = jax.grad(jef.kl_divergence, 1)(CHAIN, eta, target)
    step, _ = jax.jit(optimizer.update)(gradient, optimizer.init(eta), eta)
    assert_allclose(np.exp(jef.log_prob(CHAIN, eta + step, PATHS)), P, atol=1e-4)


@pytest.mark.slow
@pytest.mark.default_mode
def test_a_conditional_chain_is_trained():
    rng = np.random.default_rng(1)
    features = np.float32(rng.normal(size=(3000, LENGTH, 2)))
    truth = {"weights": rng.normal(size=(2, TAGS)), "pair": TREES["pair"][0]}
    tags = [rng.choice(PATHS, p=enumerated(f @ truth["weights"], truth["pair"])) for f in features]

    def natural(params, features):
        return CHAIN.ravel({"unary": features @ params["weights"], "pair": params["pair"]})

    def loss(params, batch, key):
        return jef.log_loss(CHAIN, natural(params, batch[0]), batch[1])

    start, data = jax.tree.map(np.zeros_like, truth), (features, np.array(tags))
    options = {"batch_size": 500, "num_epochs": 40}
    result = optim.train(jax.random.key(0), loss, start, data, optax.adam(0.05), **options)
    gaps = jef.kl_divergence(CHAIN, natural(truth, features), natural(result.params, features))
    assert gaps.mean() < 0.01


def test_ravel_broadcasts_and_names_a_wrong_structure():
    eta = CHAIN.ravel({"unary": TREES["unary"], "pair": np.eye(TAGS, dtype=int).tolist()})
    assert eta.shape == (2, *CHAIN.param_shape) == (2, 21)
    assert_array_equal(CHAIN.unravel(eta)["unary"], TREES["unary"])
    assert_array_equal(CHAIN.unravel(eta)["pair"], [np.eye(TAGS)] * 2)
    with pytest.raises(ValueError, match="structure of the sufficient statistic"):
        CHAIN.ravel({"unary": TREES["unary"]})
    with pytest.raises(ValueError, match="last axes"):
        CHAIN.ravel({"unary": TREES["unary"].mT, "pair": TREES["pair"]})
    with pytest.raises(TypeError, match=r"`family\.ravel`"):
        jef.to_mean(CHAIN, TREES)
    assert_array_equal(plain.NORMAL.unravel([1, 2]), [1, 2])


def test_integer_observations_are_whole():
    x = [[0, 1, 2, 1], [0, 1.5, 2, 1]]
    assert_allclose(jef.log_prob(CHAIN, np.zeros(21), x), [-4 * np.log(3), -np.inf])
    with pytest.raises(ValueError, match=r"row 1: that is off the support"):
        jef.summarize(CHAIN, x)
    with pytest.raises(ValueError, match="`event_dtype=int` if it is an index"):
        jef.to_mean(jef.Family(counts, None, forward, event_shape=(LENGTH,)), np.zeros(21))


def test_a_summed_partition_takes_the_same_statistic():
    summed = jef.Family.from_support(
        counts, None, supports.integers(0, TAGS - 1), event_shape=(LENGTH,), event_dtype=jnp.int32
    )
    eta = summed.ravel(TREES)[0]
    assert_allclose(jef.log_prob(summed, eta, PATHS), np.log(P))
    tilted = summed.replace(log_base_measure=lambda tags: jnp.log(jnp.arange(1, 4))[tags[0]])
    expected = P * (PATHS[:, 0] + 1)
    assert_allclose(np.exp(jef.log_prob(tilted, eta, PATHS)), expected / expected.sum())


def moments(eta):
    return -eta["x"] / eta["square"] / 2, -0.5 / eta["square"]


NAMED_NORMAL = jef.Family(
    lambda x: {"x": x, "square": x**2},
    lambda x: -np.log(2 * np.pi) / 2,
    lambda eta: (moments(eta)[0] * eta["x"] + jnp.log(moments(eta)[1])) / 2,
    domain=lambda eta: eta["square"] < 0,
    interior_point={"x": 0, "square": -1},
    sampler=lambda key, eta: moments(eta)[0] + moments(eta)[1] ** 0.5 * jax.random.normal(key),
    standard=jef.Parameterization(
        lambda eta: dict(zip(("loc", "variance"), moments(eta), strict=True)),
        lambda loc, variance: {"x": loc / variance, "square": -0.5 / variance},
    ),
    closed_forms=jef.ClosedForms(mean=lambda eta: moments(eta)[0]),
    frame=jef.Frame(
        lambda mu: mu["x"], lambda eta, c: eta | {"x": eta["x"] + 2 * c * eta["square"]}
    ),
    unconstrained=jef.Bijection(
        lambda h: h | {"square": -jnp.exp(h["square"])},
        lambda eta: eta | {"square": jnp.log(-eta["square"])},
    ),
)


def test_every_field_sees_the_structure():
    eta = jef.from_standard(NAMED_NORMAL, loc=1, variance=4)
    assert NAMED_NORMAL.unravel(eta) == {"x": 0.25, "square": -0.125}
    passed = jef.testing.check_family(NAMED_NORMAL, eta).passed
    assert {"sampler", "mean", "frame", "standard parameters", "unconstrained"} <= set(passed)


@pytest.mark.default_mode
def test_entropy_needs_no_support_if_the_measure_is_constant():
    eta = jef.from_standard(NAMED_NORMAL, loc=1, variance=[4, 1e-8])
    assert_allclose(jef.entropy(NAMED_NORMAL, eta), stats.norm(1, [2, 1e-4]).entropy(), rtol=1e-5)
    with pytest.raises(ValueError, match="Add a support"):
        jef.entropy(plain.POISSON, 0.0)


def test_changed_and_combined_families_keep_the_structure():
    assert CHAIN.replace(name="custom") == CHAIN == dataclasses.replace(CHAIN)
    assert jef.Family(counts, None, forward, event_shape=LENGTH, event_dtype=int) == CHAIN
    eta = CHAIN.ravel(TREES)
    raised = CHAIN.replace(log_partition=lambda eta: CHAIN.log_partition(eta) + eta["pair"][0, 0])
    gap = jef.log_partition(raised, eta) - jef.log_partition(CHAIN, eta)
    assert_allclose(gap, TREES["pair"][:, 0, 0])

    both = jef.independent(CHAIN, 2)
    assert_allclose(jef.log_prob(both, both.ravel(TREES), PATHS[[5, 7]]), np.log(P[5] * Q[7]))
    assert_array_equal(both.unravel(eta.ravel())["pair"], TREES["pair"])
    image = jef.independent(families.normal(), (2, 3))
    assert image.unravel(np.zeros((5, 12))).shape == (5, 2, 3, 2)
    positive = jef.truncate(NAMED_NORMAL.replace(support=supports.real()), 0)
    for family in (jef.transform(NAMED_NORMAL, jnp.exp, jnp.log), positive):
        assert family.unravel([-1, 2]) == {"square": -1, "x": 2}


def test_a_matrix_whose_shape_follows_from_args():
    family = jef.Family(
        lambda x, rows: jnp.outer(rows, jnp.eye(2)[x]),
        None,
        lambda eta, rows: logsumexp(rows @ eta),
        args=(RNG.normal(size=(5, 3)),),
        arg_ndims=(1,),
        event_dtype=int,
    )
    weights = RNG.normal(size=(3, 2))
    expected = special.log_softmax(family.args[0] @ weights, axis=1)[:, 1]
    assert_allclose(jef.log_prob(family, family.ravel(weights), 1), expected)
