"""Link functions, from the mean to the linear predictor."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri

from jexpfam.numerics._arrays import epsilon, nan_unless
from jexpfam.numerics._linalg import total
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.special._elementary import logit, sigmoid

Map = Callable[[Array], Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Link:
    """A monotone map between the mean `μ` and the linear predictor `z`.

    Give either direction or both. A missing one is found by Newton's method for each row, which is
    slower. Return NaN where a function is not defined, and fits stay out of there. Wherever a link
    is taken, a plain function stands for `Link(function)`, and a name for one of `identity`, `log`,
    `logit`, `probit`, `cloglog`, `cauchit`, `sqrt`, `inverse` and `inverse_squared`.

    Attributes:
        function: From `μ` to `z`, such as `jnp.log`.
        inverse: From `z` to `μ`, such as `jnp.exp`.
        name: Shown in summaries.
    """

    function: Map | None = None
    inverse: Map | None = None
    name: str = "custom"

    def __post_init__(self) -> None:
        given = [f for f in (self.function, self.inverse) if f is not None]
        if not given or not all(map(callable, given)):
            raise TypeError(
                "A Link takes a `function` from the mean to the linear predictor, its `inverse`, "
                'or both. For a named link pass the name itself, as in `link="log"`.'
            )

    def __repr__(self) -> str:
        return f"Link({self.name})"

    def __deepcopy__(self, memo: object) -> "Link":
        return self  # a copy of a jitted function is not equal to it


LinkLike = Link | str | Map

_NAMED = {
    link.name: link
    for link in (
        Link(lambda mu: mu, lambda z: z, "identity"),
        Link(jnp.log, jnp.exp, "log"),
        Link(logit, sigmoid, "logit"),
        Link(ndtri, ndtr, "probit"),
        Link(lambda mu: jnp.log(-jnp.log1p(-mu)), lambda z: -jnp.expm1(-jnp.exp(z)), "cloglog"),
        Link(
            lambda mu: jnp.tan(jnp.pi * (mu - 0.5)),
            lambda z: jnp.arctan2(1, -z) / jnp.pi,
            "cauchit",
        ),
        Link(jnp.sqrt, lambda z: nan_unless(z > 0, z**2), "sqrt"),
        Link(lambda mu: 1 / mu, lambda z: 1 / z, "inverse"),
        Link(lambda mu: 1 / mu**2, lambda z: 1 / jnp.sqrt(z), "inverse_squared"),
    )
}


def as_link(link: LinkLike) -> Link:
    """Read a link given as a `Link`, a name or a function of the mean."""
    if isinstance(link, str):
        if link not in _NAMED:
            raise ValueError(f"`link` is {link!r}, but the named links are {', '.join(_NAMED)}.")
        return _NAMED[link]
    return link if isinstance(link, Link) else Link(link)


def is_named(link: Link | None) -> bool:
    """Whether this is one of the named links, and not a user's."""
    return link is not None and _NAMED.get(link.name) == link


def link_origin(link: Link | None) -> str | Link | None:
    """The `link` argument to record: a built-in's name, which is the same in every process."""
    return link.name if link and is_named(link) else link


def to_linear(link: Link, mu: Array) -> Array:
    """The linear predictor of one mean."""
    return _apply(link.function, link.inverse, mu)


def to_mean(link: Link, z: Array) -> Array:
    """The mean of one linear predictor."""
    return _apply(link.inverse, link.function, z)


def _apply(forward: Map | None, backward: Map | None, value: Array) -> Array:
    if forward is not None:
        return jnp.asarray(forward(value), value.dtype)
    assert backward is not None
    return _invert(lambda x: jnp.asarray(backward(x), value.dtype), value)


def _invert(function: Map, value: Array) -> Array:
    """Solve `function(x) = value`; NaN where there is no solution."""
    target, eps = jax.lax.stop_gradient(value), epsilon(value)

    def solve(product: Map, vector: Array) -> Array:
        jacobian = jax.jacfwd(product)(vector)
        return jnp.linalg.solve(jacobian, vector) if vector.ndim else vector / jacobian

    def evaluate(x: Array) -> _newton.Point:
        misfit, gradient = jax.value_and_grad(lambda x: total((function(x) - target) ** 2) / 2)(x)
        return _newton.Point(misfit, eps * misfit, gradient)

    def propose(x: Array, point: _newton.Point, _: None) -> _newton.Step:
        output, product = jax.linearize(function, x)
        step = solve(product, target - output)
        rounding = 4 * eps * (jnp.abs(target) + jnp.abs(product(x)))
        done = jnp.all(jnp.abs(target - output) <= rounding)
        return _newton.Step(step, -2 * point.value, jnp.full_like(point.value, jnp.inf), done, None)

    starts = jnp.stack([jnp.full_like(target, start) for start in (0.5, 2.0, -0.5, -2.0)])
    usable = jax.vmap(lambda x: jnp.all(jnp.isfinite(function(x))))(starts)
    root = _newton.minimize(evaluate, propose, starts[jnp.argmax(usable)], None, 200).x
    solved = jnp.all(jnp.abs(function(root) - target) <= eps**0.5 * (1 + jnp.abs(target)))
    return nan_unless(solved, implicit_root(lambda x: function(x) - value, root, solve))
