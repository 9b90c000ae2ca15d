"""GLMs as scikit-learn estimators, for pipelines and searches."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "jexpfam.sklearn needs scikit-learn, which comes with the extra `sklearn`: "
        'pip install "jexpfam[sklearn]"',
        name="sklearn",
    )

from jexpfam.sklearn._estimators import GLMClassifier, GLMRegressor

__all__ = ["GLMClassifier", "GLMRegressor"]
