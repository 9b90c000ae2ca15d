"""Ordered classes, by cumulative links."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.inputs._ranges import require_size
from jexpfam.glm._responses._catalogue import binomial
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._links import LinkLike, as_link, link_origin, to_linear
from jexpfam.glm._responses._row import Auxiliary
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._linalg import total
from jexpfam.numerics.special._elementary import log1m_exp, softplus
from jexpfam.numerics.tracing._static import origin


def ordinal(num_classes: int, link: LinkLike = "logit") -> Likelihood:
    """Ordered classes, with `link(P(y ≤ k)) = ζₖ − z`. The signs are those of R's `polr`.

    `y` is a class index counted from 0, or an ordered column. The thresholds `ζ` take the place of
    the intercept, and are `Fit.auxiliary`. A prediction holds `num_classes` probabilities. Errors
    come from the observed information.

    Examples:
        >>> from jexpfam import glm
        >>> fit = glm.fit(glm.ordinal(3), [[0], [0], [0], [1], [1], [1]], [0, 1, 2, 0, 1, 2])
        >>> fit.auxiliary.round(4).tolist()
        [-0.6931, 0.6931]
    """
    size, link = require_size("num_classes", num_classes, least=2), as_link(link)
    # Log odds keep their digits in both tails, so every class's probability does.
    log_odds = binomial(link)._natural

    def log_prob(z: Array, y: Array, thresholds: Array) -> Array:
        ends = (jnp.clip(end, 0, size - 2) == np.arange(size - 1) for end in (y - 1, y))
        odds = [log_odds(total(jnp.where(end, thresholds, 0)) - z) for end in ends]
        has_lower, has_upper = y > 0, y < size - 1
        between = log1m_exp(jnp.where(has_lower & has_upper, odds[0] - odds[1], -1))
        value = jnp.where(has_lower & has_upper, between, 0)
        value -= jnp.where(has_lower, softplus(odds[0]), 0)
        value -= jnp.where(has_upper, softplus(-odds[1]), 0)
        return nan_unless(jnp.all(thresholds[1:] > thresholds[:-1]), value)

    def probabilities(z: Array, thresholds: Array) -> Array:
        classes = jnp.arange(size, dtype=z.dtype)
        return jnp.exp(jax.vmap(log_prob, (None, 0, None))(z, classes, thresholds))

    with jax.ensure_compile_time_eval():
        lowest = float(to_linear(link, jnp.asarray(1 / (size + 1))))
        highest = float(to_linear(link, jnp.asarray(size / (size + 1))))
    first = tuple(np.linspace(lowest, highest, size + 1)[1:-1].tolist())
    thresholds = _Thresholds(tuple(f"{k}|{k + 1}" for k in range(size - 1)), (first,))
    call = origin("glm.ordinal", num_classes=size, link=link_origin(link))
    return _Ordinal(
        log_prob,
        mean=probabilities,
        auxiliary=first,
        deviance=lambda *row: -2 * log_prob(*row),
        is_valid=lambda y: (y >= 0) & (y < size) & (y % 1 == 0),
        name="ordinal",
    )._made_by(call, link=link, _auxiliary=thresholds)


class _Ordinal(Likelihood):
    _is_ordered = True
    _event_shape = ()

    def _statistic(self, y: Array) -> Array:
        return (y == jnp.arange(len(self._auxiliary) + 1)).astype(y.dtype)


class _Thresholds(Auxiliary):
    are_thresholds = True

    def can_fit(self, statistic: Array) -> Array:
        return (statistic > 0).all()

    def explain_no_fit(self) -> NoReturn:
        raise ValueError(
            f"One of the {len(self) + 1} classes has no rows, so a threshold has no estimate. "
            "Number the classes that occur from 0, and lower `num_classes`."
        )
