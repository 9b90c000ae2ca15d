"""A fit on the host keeps float64 in all that is read from it, with x64 off."""

import functools
import pickle

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from jexpfam import glm

pytestmark = pytest.mark.default_mode

YEARS = np.arange(2000, 2021.0)
CUBIC = YEARS[:, None] ** [1, 2, 3]
COUNTS = np.array([3, 4, 6, 5, 9, 11, 10, 14, 13, 15, 14, 12, 13, 10, 11, 9, 10, 12, 13, 17, 22])
POISSON = glm.poisson()


def oracle(degree):
    """The same model, in columns that do not cancel."""
    centred = (YEARS[:, None] - 2010) ** np.arange(degree + 1)
    return sm.GLM(COUNTS, centred, sm.families.Poisson()).fit(tol=1e-13)


def by_hand(params):
    return np.exp(params[0] + CUBIC @ params[1:])


ROUTES = {
    "device_get": lambda fit: jax.device_get(fit).predict(CUBIC),
    "pickle": lambda fit: pickle.loads(pickle.dumps(fit)).predict(CUBIC),
    "params": lambda fit: by_hand(fit.params),
    "coef": lambda fit: np.exp(fit.intercept + CUBIC @ fit.coef),
    "to_frame": lambda fit: by_hand(fit.to_frame().estimate.to_numpy()),
    "glm.predict": lambda fit: glm.predict(POISSON, fit.params, CUBIC),
    "a constant under jit": lambda fit: jax.jit(lambda: fit.predict(CUBIC))(),
    "diagnostics": lambda fit: glm.diagnostics(fit, CUBIC, COUNTS).fitted,
    "many": lambda _: glm.fit_many(POISSON, CUBIC, [COUNTS] * 2).predict(CUBIC)[1],
    "a member": lambda _: glm.fit_many(POISSON, CUBIC, [COUNTS] * 2)[1].predict(CUBIC),
    "stream": lambda _: glm.fit_stream(POISSON, lambda: [(CUBIC, COUNTS)]).predict(CUBIC),
    "path": lambda _: glm.fit_path(
        POISSON, CUBIC, COUNTS, l1_ratio=0, penalties=[0], folds=None
    ).predict(CUBIC, 0),
}


@pytest.mark.parametrize("way", ROUTES)
def test_a_cubic_in_the_year_predicts_by_every_route(way):
    fit = glm.fit(POISSON, CUBIC, COUNTS)
    assert_allclose(ROUTES[way](fit), oracle(3).fittedvalues, 1e-6)


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_traced_prediction_is_as_right_as_its_rows(is_batch):
    X, expected = CUBIC[:, :2], oracle(2)  # float32 holds these columns exactly
    fit = glm.fit_many(POISSON, X, [COUNTS]) if is_batch else glm.fit(POISSON, X, COUNTS)
    means, limits = jax.jit(lambda X: (fit.predict(X), fit.predict_interval(X)))(np.float32(X))
    assert means.dtype == np.float32
    assert_allclose(means.ravel(), expected.fittedvalues, 2e-7)
    assert_allclose(limits.reshape(-1, 2), expected.get_prediction().conf_int(), 2e-7)


def test_the_loss_at_a_fit_is_its_likelihood():
    params = glm.fit(POISSON, CUBIC, COUNTS).params
    for X in (CUBIC, glm.design(CUBIC)):
        loss = functools.partial(glm.log_loss, POISSON, params, X, COUNTS)
        assert_allclose([loss(), jax.jit(loss)()], -oracle(3).llf / 21, 1e-6)
    with pytest.raises(ValueError, match="read-only"):
        params -= 1


def test_joint_tests_and_far_tails():
    joint = glm.wald_test(glm.fit(POISSON, CUBIC[:, :2], COUNTS), np.eye(3)[1:])
    assert_allclose(
        joint.statistic, oracle(2).wald_test(np.eye(3)[1:], scalar=True).statistic, 1e-6
    )
    fit = glm.fit(POISSON, CUBIC[:, :1], COUNTS, frequencies=np.full(21, 20))
    assert_allclose(fit.p_values[1], 2 * stats.norm.sf(20**0.5 * oracle(1).tvalues[1]), 1e-4)
    assert 0 < fit.p_values[1] < 1e-60


def test_results_can_enter_a_float32_program_and_still_be_used():
    fit = glm.fit(glm.ordinal(3), YEARS[:, None], COUNTS % 3)
    before = fit.predict(YEARS[:, None])
    jax.jit(lambda x: x * fit.params + fit.auxiliary)(1.0), jax.jit(lambda f: f)(fit)
    np.testing.assert_array_equal(fit.predict(YEARS[:, None]), before)
