"""Write the missing files of this folder.

    JAX_ENABLE_X64=1 PYTHONPATH=tests python tests/saving/format_1/write.py

Each holds objects as a release pickled them, and the answers that they gave. Later releases must
open them as they are, so never write one again. For a new kind of object, add a new group.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from registry import CASES
from saved_objects import answers

import jexpfam as jef
from jexpfam import bayes, energy, families, glm, hmm, mixture, optim, supports

KEY = jax.random.key(0)


def built_in_families():
    normal, poisson = families.normal(), families.poisson()
    sets = [case.family.support for case in CASES.values()]
    return [case.family for case in CASES.values()] + [
        jef.product(poisson, poisson, families.binomial(7), normal),
        jef.independent(families.binomial(np.array([3, 4])), (5, 2)),
        jef.transform(normal, jnp.exp, jnp.log),
        jef.truncate(normal, -1.0, 2.0),
        jef.truncate(poisson, 1),
        jef.truncate(jef.Family.from_support(jnp.square, None, supports.finite([1, 2, 5])), 2),
        poisson.replace(name="visits"),
        jef.Family(
            jnp.abs,
            None,
            jax.nn.softplus,
            support=supports.integers(0, 1),
            closed_forms=jef.ClosedForms(mean=jax.nn.sigmoid),
            unconstrained=jef.Bijection(jnp.negative, jnp.negative),
        ),
        *{type(s): s for s in sets if isinstance(s, supports.Support)}.values(),
    ]


def results():
    x, normal = np.array([0.5, 1.0, 1.5, 7.0, 8.0, 9.5]), families.normal()
    summary = jef.summarize(normal, x)
    posterior = bayes.update(bayes.prior(families.poisson(), 2.0, 1), [3, 7])
    mixed = mixture.fit(KEY, normal, x, 2, max_steps=20)
    counts = np.arange(600).reshape(2, 300) % 7 + 1
    bits = np.array([[0, 1], [1, 1], [1, 0], [0, 0]])
    trained = energy.fit_rbm(KEY, bits, 2, optax.sgd(0.1), batch_size=4, num_epochs=2)
    return [
        summary,
        jef.fit(normal, summary),
        jef.fit(normal, summary).summary(),
        jef.fit(families.multinomial(counts.sum(axis=1), 300), counts),
        posterior,
        bayes.conjugate(posterior),
        mixed,
        mixture.Mixture(normal, mixed.weights, mixed.natural_params),
        energy.BoltzmannMachine(jnp.ones(2), jnp.eye(2, k=1)),
        energy.estimate_log_partition(KEY, trained.params, num_chains=20, num_steps=100),
        optim.TrainResult(**vars(trained) | {"opt_state": ()}),  # which would name optax's classes
        optim.InverseFisherState(jnp.ones((), int), jnp.zeros(()), 0.0, 0),
        optim.MirrorDescentState(jnp.zeros(2), (), jnp.full(2, 0.5)),
        jef.testing.CheckReport(("shapes",), ()),
    ]


def responses():
    return [
        *(glm.gaussian(), glm.poisson("sqrt"), glm.gamma("log"), glm.inverse_gaussian()),
        *(glm.binomial(), glm.binomial("probit", trials=[3, 4]), glm.quasi_binomial(trials=5)),
        *(glm.quasi_poisson(), glm.tweedie(1.3), glm.tweedie(0)),
        *(glm.negative_binomial(), glm.negative_binomial(2.5)),
        *(glm.softmax(3), glm.beta(), glm.dirichlet(3), glm.gaussian_location_scale()),
        *(glm.ordinal(4, "probit"), glm.zero_inflated(glm.negative_binomial())),
        *(glm.tweedie(1.3).family, glm.softmax(3).family, glm.poisson().link),
        glm.Response(families.exponential(), glm.Link(jnp.log1p, jnp.expm1, "log1p")),
        glm.Likelihood(jax.scipy.stats.logistic.logpdf, mean=jnp.negative, name="logistic"),
    ]


def regressions():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 2)), rng.negative_binomial(2, 0.4, 40)
    frame = pd.DataFrame({"y": y, "x": X[:, 0], "z": X[:, 1], "g": list("abcd") * 10})
    small, fit = (glm.fit(glm.poisson(), X[:, :width], y) for width in (1, 2))
    formula = "y ~ bs(x, df=4) + poly(z, 2) + C(g, contr.sum) + scale(x):z + offset(np.exp(z) / 9)"
    with jax.enable_x64(False):
        single = glm.fit(glm.gaussian(), np.float32(X), np.float32(y), cov_type="HC1")
    return [
        fit,
        single,
        glm.fit_formula(glm.negative_binomial(), formula, frame),
        glm.fit_formula(glm.zero_inflated(glm.poisson()), "y ~ x + g | z", frame),
        glm.fit(glm.ordinal(3), X, np.minimum(y // 2, 2)),
        glm.fit(glm.binomial(), X, y > 2, firth=True),
        glm.fit(glm.poisson(), X, y, l1=0.01, l2=0.1),
        glm.fit_many(glm.poisson(), X, np.stack([y, y[::-1]])),
        glm.fit_path(glm.poisson(), X, y, penalties=[0.1, 0.01], folds=2),
        glm.anova(small, fit),
        glm.diagnostics(fit, X, y),
        glm.wald_test(fit, "x0 - x1 = 0"),
        glm.term_tests(fit, test="wald"),
        glm.marginal_effects(fit, X),
        fit.summary(),
    ]


def approximations():
    key, normal = jax.random.key(0), families.normal()
    return [
        jef.variational.fit(key, normal, lambda x: -(x**4), max_steps=80, tolerance=0.1),
        energy.score_matching(lambda x: {"x": x, "square": x**2}, [1, 2, 3, 6], supports.real()),
    ]


def chains():
    poisson = families.poisson()
    fit = hmm.fit(KEY, poisson, [0, 1, 2, 1, 40, 50, 45, 3], 2, max_steps=20)
    return [
        families.chain(4, 3),
        fit,
        hmm.HMM(poisson, fit.initial, fit.transitions, fit.natural_params),
        mixture.Mixture.from_logits(poisson, [-900.0, 0.0], [0.0, 9.0]),
    ]


GROUPS = [built_in_families, results, responses, regressions, approximations, chains]

if __name__ == "__main__":
    assert jax.config.jax_enable_x64, __doc__
    for group in GROUPS:
        if not (path := Path(__file__).with_name(f"{group.__name__}.pkl")).exists():
            path.write_bytes(pickle.dumps([(value, answers(value)) for value in group()], 4))
