"""The linear chain, built in and as users declare it, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import families, hmm

pytestmark = pytest.mark.default_mode

KEY, CHAIN = jax.random.key(0), families.chain(4, 3)
PATHS = np.array(list(np.ndindex(3, 3, 3, 3)))


def counts(tags):
    hot = jax.nn.one_hot(tags.astype(int), 3)
    return {"unary": hot, "pair": hot[:-1].T @ hot[1:]}


def forward(eta):
    def step(alpha, unary):
        return jax.nn.logsumexp(alpha[:, None] + eta["pair"], axis=0) + unary, None

    return jax.nn.logsumexp(jax.lax.scan(step, eta["unary"][0], eta["unary"][1:])[0])


BARE = jef.Family(counts, None, forward, event_shape=(4,))
OWN = BARE.replace(support=jef.supports.integers(0, 2))
FLAT = jef.Family(
    lambda tags: jnp.append(counts(tags)["pair"], counts(tags)["unary"]),
    None,
    lambda eta: forward({"pair": eta[:9].reshape(3, 3), "unary": eta[9:].reshape(4, 3)}),
    event_shape=(4,),
)
CHAINS = {"built in": CHAIN, "own": OWN, "bare": BARE, "bare and flat": FLAT}


def potentials(seed, forbidden=()):
    """The first state is 0, which 2 cannot follow. So nothing leads to 2 at the second step."""
    rng = np.random.default_rng(seed)
    unary, pair = np.float32(rng.normal(size=(4, 3))), np.float32(rng.normal(size=(3, 3)))
    unary[0, 1:] = pair[0, 2] = -np.inf
    for place in forbidden:
        unary[place] = -np.inf
    scores = unary[np.arange(4), PATHS].sum(1) + pair[PATHS[:, :-1], PATHS[:, 1:]].sum(1)
    return CHAIN.ravel({"unary": unary, "pair": pair}), special.softmax(np.float64(scores))


@pytest.mark.parametrize("name", CHAINS)
def test_forbidden_transitions(name):
    chain, (p, chances), (q, others) = CHAINS[name], potentials(0), potentials(1)
    s = np.asarray(jef.sufficient_statistic(CHAIN, PATHS))
    assert_allclose(np.exp(jef.log_prob(chain, p, PATHS)), chances, rtol=1e-5)
    assert_allclose(jef.to_mean(chain, p), chances @ s, atol=1e-6)
    slope = jax.grad(lambda eta: jef.log_prob(chain, eta, PATHS[15]))(p)
    assert_allclose(slope, s[15] - chances @ s, atol=1e-6)
    value, slope = jax.value_and_grad(lambda q: jef.kl_divergence(chain, p, q))(q)
    assert_allclose(value, stats.entropy(chances, others), rtol=1e-5)
    assert_allclose(slope, (others - chances) @ s, atol=1e-6)
    if chain is not FLAT:
        assert hmm.best_path(chain, p).tolist() == PATHS[chances.argmax()].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_what_follows_from_a_chain_with_forbidden_transitions(name):
    chain, (p, chances) = CHAINS[name], potentials(0)
    s = np.asarray(jef.sufficient_statistic(CHAIN, PATHS))
    covariance = np.cov(s.T, aweights=chances, bias=True)
    assert_allclose(jef.fisher_information(chain, p), covariance, atol=1e-6)
    assert_allclose(jef.entropy(chain, p), stats.entropy(chances), rtol=1e-5)
    # To forbid what `p` cannot reach costs nothing.
    for place in (1, 2), (2, 2):
        q, others = potentials(1, [place])
        assert_allclose(jef.kl_divergence(chain, p, q), stats.entropy(chances, others), rtol=1e-5)
    nothing = p.at[-3:].set(-np.inf)
    assert not jef.in_domain(chain, nothing) and (hmm.best_path(CHAIN, nothing) == -1).all()


def test_draws_are_exact():
    eta, chances = potentials(0)
    codes = np.asarray(jef.sample(KEY, CHAIN, eta, 20000)) @ 3 ** np.arange(4)[::-1]
    seen, possible = np.bincount(codes, minlength=81), chances > 0
    assert not seen[~possible].any()
    assert stats.chisquare(seen[possible], 20000 * chances[possible]).pvalue > 0.01


@pytest.mark.slow
def test_a_long_confident_chain_keeps_its_digits():
    chain, length = families.chain(3000, 2), 3000
    eta = chain.ravel({"unary": np.float32([[30.0, 15.0]] * length), "pair": np.zeros((2, 2), "f")})
    expected = -length * np.log1p(np.exp(-15))
    assert_allclose(jef.log_prob(chain, eta, np.zeros(length, int)), expected, rtol=1e-5)
    sticky = chain.ravel({"unary": np.zeros((length, 2)), "pair": np.log([[9, 1], [1, 9]])})
    assert_allclose(np.mean(np.diff(jef.sample(KEY, chain, sticky, 10)) != 0), 0.1, atol=0.01)


@pytest.mark.slow
def test_a_forbidden_state_counts_however_few_paths_reach_it():
    chain, unary = families.chain(1200, 3), np.tile([2.0, 0, 0], (1200, 1))
    pair = np.where([[1, 0, 0], [0, 1, 1], [0, 1, 1]], 0, -np.inf)
    p = chain.ravel({"unary": unary, "pair": pair})
    unary[5, 0] = -np.inf
    assert jef.kl_divergence(chain, p, chain.ravel({"unary": unary, "pair": pair})) == np.inf


def test_minus_infinity_stays_outside_the_domain_of_a_density():
    for statistic in (lambda x: x), (lambda x: {"waits": x}):
        waits = jef.Family(
            statistic, None, lambda eta: -jnp.log(-jax.tree.leaves(eta)[0]).sum(), event_shape=(2,)
        )
        assert jef.in_domain(waits, [[-np.inf, -1], [-2, -1]]).tolist() == [False, True]


def test_only_a_chain_has_a_best_path():
    with pytest.raises(TypeError, match="needs a chain"):
        hmm.best_path(families.categorical(3), np.zeros(3))
