"""One small data set for the tests of GLM inference, so that they share compiled fits."""

import functools
import warnings

import numpy as np
import statsmodels.api as sm

from jexpfam import glm

_rng = np.random.default_rng(5)
X = _rng.normal(size=(60, 3))
WEIGHTS, OFFSET = _rng.uniform(0.5, 2, 60), _rng.normal(0, 0.3, 60)
COUNTS = _rng.poisson(np.exp(1 + X @ [0.5, -0.3, 0] + OFFSET) * _rng.gamma(8, 1 / 8, 60)) * 1.0
PER_ROW = {"weights": WEIGHTS, "offset": OFFSET}


def quasi_fit(X=X, y=COUNTS, **options):
    """Quasi-Poisson, with weights and an offset."""
    return glm.fit(glm.quasi_poisson(), X, y, **(PER_ROW | options))


@functools.cache
def quasi_oracle(num_columns=3):
    """The same in statsmodels."""
    design, family = sm.add_constant(X[:, :num_columns]), sm.families.Poisson()
    model = sm.GLM(COUNTS, design, family, offset=OFFSET, var_weights=WEIGHTS)
    return model.fit(scale="X2", use_t=True, tol=1e-13)


def on_first_columns(fit, num_columns):
    """`fit(X)` with the later columns zeroed, which needs no new compilation."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*aliased")
        return fit(X * (np.arange(3) < num_columns))
