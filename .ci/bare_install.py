"""What must work with no extras installed."""

import importlib
import importlib.metadata
import importlib.resources

import numpy as np

import jexpfam
from jexpfam import glm

assert jexpfam.__version__ == importlib.metadata.version("jexpfam")
assert importlib.resources.files("jexpfam").joinpath("py.typed").is_file()
fit = glm.fit(glm.poisson(), [[0], [0], [1], [1]], [1, 3, 5, 7])
np.testing.assert_allclose(fit.params, np.log([2, 3]), rtol=1e-5)
print(fit.summary())

for extra, use in {
    "formula": lambda: glm.fit_formula(glm.poisson(), "y ~ x", {"x": [0], "y": [1]}),
    "sklearn": lambda: importlib.import_module("jexpfam.sklearn"),
    "plot": lambda: importlib.import_module("jexpfam.plot").coefficients(fit),
}.items():
    try:
        use()
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"the extra `{extra}` is installed, or is not needed")
