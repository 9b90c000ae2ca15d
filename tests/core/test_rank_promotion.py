"""The main calls trace with implicit rank promotion switched off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marks import slow_if
from registry import CASES

import jexpfam as jef
from jexpfam import bayes, mixture, optim

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", slow_if(lambda name: name not in ("normal", "categorical"), CASES))
def test_main_calls(name):
    case = CASES[name]
    shared = jax.tree.map(lambda arg: arg[0] if case.family.batch_shape else arg, case.family)

    def calls(family, eta, x):
        optimizer = optim.natural_gradient(family, 0.1, max_kl=1.0)
        fit = jef.fit(family, x, jnp.ones(len(x)))
        results = [
            jax.grad(jef.log_loss, 1)(family, eta, x, jnp.ones(len(x))),
            jax.grad(lambda eta: jef.kl_divergence(family, eta, eta[0]).sum())(eta),
            jef.from_standard(family, **jef.to_standard(family, eta)),
            jef.entropy(family, eta),
            jef.variance(family, eta),
            jef.sample(KEY, family, eta, 2),
            optimizer.update(eta, optimizer.init(eta), eta),
            bayes.update(bayes.Prior(shared, fit.mean_params, jnp.ones(())), x),
            mixture.responsibilities(mixture.fit(KEY, family, x, 2), x),
        ]
        return fit.natural_params, results

    eta, x = case.eta, np.asarray(case.x)
    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(calls, case.family, eta, x)[0].shape == case.family.param_shape
