"""Pictures of densities, series, the simplex and GLM fits. Each returns matplotlib axes."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "jexpfam.plot needs matplotlib, which comes with the extra `plot`: "
        'pip install "jexpfam[plot]"',
        name="matplotlib",
    )

from jexpfam.plot._densities import density, mixture_density, qq
from jexpfam.plot._regression import coefficients, diagnostics, penalty_path
from jexpfam.plot._series import states
from jexpfam.plot._simplex import simplex_contours, simplex_density, simplex_path

__all__ = [
    "coefficients",
    "density",
    "diagnostics",
    "mixture_density",
    "penalty_path",
    "qq",
    "simplex_contours",
    "simplex_density",
    "simplex_path",
    "states",
]
