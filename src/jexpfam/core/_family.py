"""The declaration of an exponential family."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._hooks import (
    DEFINING,
    Bijection,
    ClosedForms,
    Frame,
    Function,
    Parameterization,
    Traits,
    changes_between,
    still_valid,
)
from jexpfam.core.inputs._declaration import adapted, declared, declared_layout, traced_param_shape
from jexpfam.core.supports._entrywise import Finite, Support
from jexpfam.core.supports._integration import UnnormalizedDensity, require_layout, tail_edges
from jexpfam.core.supports._replacement import require_fitting_support
from jexpfam.numerics._arrays import Data, Shape, are_equal, as_numbers, float_dtype, leading_shape
from jexpfam.numerics._labels import keep_labels
from jexpfam.numerics._layout import Layout
from jexpfam.numerics.saving._format import builds, saved_as
from jexpfam.numerics.tracing._static import Origin, Structure, bind, origin


@saved_as(lambda family: origin("with args", family=origin_of(family), args=family.args))
@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Family:
    """An exponential family, `log p(x | η) = η·s(x) + M(x) − A(η)`.

    Every function is written for one example, must be traceable by JAX, and receives `args` after
    its own arguments. A family is a pytree whose leaves are `args`. Two families are equal if they
    were made by the same call.

    Attributes:
        sufficient_statistic: `s(x)`: a scalar, a vector, or any array or pytree with `K` entries.
        log_base_measure: `M(x)`, a scalar, or `None` for 0.
        log_partition: `A(η)`, a convex scalar; `η` has the structure of `s(x)`, here and in
            the other fields. Everywhere else it is flat: see `ravel`.
        args: Fixed quantities, such as a trial count. They are traced, so a new value compiles
            nothing, and their leading axes broadcast against the batch.
        arg_ndims: For each of `args`, how many trailing axes belong to one value. The default is 0.
        event_shape: The shape of one observation.
        support: Where observations lie, or a function from `args` to that. It gives `−inf` off the
            support, checks of data, entropy, moments and sampling.
        domain: `(eta)` to whether `η` is valid, where a finite `A` does not prove it. Solvers take
            longer steps when it is given.
        interior_point: Some valid `η`, or a function from `args` to one. Solvers start there;
            without it they try the points nearest zero.
        sampler: `(key, eta)` to one observation.
        standard: One `Parameterization`, or several alternatives.
        closed_forms: Formulas that replace derived quantities.
        name: Shown in messages and summaries.
        frame: For a family with a location, a `Frame`. It keeps digits very far from zero.
        unconstrained: A `Bijection` onto the domain, for `from_unconstrained`.
        event_dtype: `int` if the functions are to receive observations as integers, which can
            index a table. Give a `support` too, since JAX does not check an index's range.
        single_precision: Whether densities, losses and divergences of float32 parameters run in
            float32, which is faster, and right only for formulas that do not cancel. By default
            they run in float64 and are rounded once. Estimation always does.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> rayleigh = jef.Family(
        ...     sufficient_statistic=lambda x: x**2,
        ...     log_base_measure=lambda x: jnp.log(x),
        ...     log_partition=lambda eta: -jnp.log(-2 * eta),
        ... )
        >>> float(jef.to_mean(rayleigh, -0.5))
        2.0
    """

    sufficient_statistic: Function
    log_base_measure: Function
    log_partition: Function
    _: dataclasses.KW_ONLY
    args: tuple[Any, ...] = ()
    arg_ndims: tuple[int, ...] = ()
    event_shape: Shape = ()
    support: Support | Callable[..., Support] | None = None
    domain: Function | None = None
    interior_point: Any = None
    sampler: Function | None = None
    standard: Parameterization | Sequence[Parameterization] = ()
    closed_forms: ClosedForms = ClosedForms()  # noqa: RUF009 (it is frozen)
    name: str = "custom"
    frame: Frame | None = None
    unconstrained: Bijection | None = None
    event_dtype: type = float
    single_precision: bool = False
    _traits: Traits = Traits()  # noqa: RUF009
    # `dataclasses.replace` passes on the old one, which tells `__post_init__` what has changed.
    _structure: Structure = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.log_base_measure is None:
            vars(self).update(log_base_measure=_flat_measure)
        for field in ("sufficient_statistic", "log_base_measure", "log_partition"):
            if not callable(getattr(self, field)):
                raise TypeError(f"`{field}` must be a function, not {getattr(self, field)!r}.")
        if not isinstance(self.args, tuple | list):
            raise TypeError("`args` must be a tuple with one entry per argument, such as `(n,)`.")
        if not (
            self.support is None or isinstance(self.support, Support) or callable(self.support)
        ):
            raise TypeError(f"`support` must come from `jexpfam.supports`, not {self.support!r}.")
        for field, kind in (("frame", Frame), ("unconstrained", Bijection)):
            if not ((hook := getattr(self, field)) is None or isinstance(hook, kind)):
                raise TypeError(f"`{field}` must be a `jexpfam.{kind.__name__}`, not {hook!r}.")
        given_args = {f"args[{i}]": arg for i, arg in enumerate(self.args)}
        args = tuple(as_numbers(*named) for named in given_args.items())
        arg_ndims = _as_tuple(self.arg_ndims) or (0,) * len(args)
        if len(arg_ndims) != len(args) or any(
            not 0 <= ndim <= np.ndim(arg) for ndim, arg in zip(arg_ndims, args, strict=True)
        ):
            raise ValueError(
                f"`arg_ndims` must give the trailing axes of each of `args`, but it is {arg_ndims} "
                f"and their shapes are {[np.shape(arg) for arg in args]}."
            )
        vars(self).update(
            args=args,
            arg_ndims=arg_ndims,
            event_shape=_as_tuple(self.event_shape),
            event_dtype=_as_event_dtype(self.event_dtype),
            standard=_as_tuple(self.standard),
        )
        vars(self).update(adapted(vars(self), _example_shapes(self)))
        if self.interior_point is not None and not callable(self.interior_point):
            point = np.asarray(self.interior_point, float).tolist()
            vars(self).update(interior_point=tuple(point) if isinstance(point, list) else point)
        fields = {name: getattr(self, name) for name in _STATIC_FIELDS}
        if self._structure is None:
            given = {name: v for name, v in fields.items() if v != getattr(Family, name, ...)}
            vars(self).update(_structure=Structure(_call("Family", self, given), fields))
        else:
            before = self.tree_unflatten(self._structure, args)
            vars(self).update(vars(before.replace(**changes_between(_fields(before), fields))))
        keep_labels(self, **given_args)

    def replace(self, **fields: Any) -> Self:
        """A family with some fields changed, and without what was written for the old ones.

        A new `sufficient_statistic` or `log_base_measure` drops the `sampler`, the `frame` and the
        formulas of the observation. A new `log_partition` drops every optional field
        but `args`, `arg_ndims`, `event_shape`, `support` and `name`. To keep a field that still
        holds, pass it again. The `A` of `from_support` is integrated anew.

        Raises:
            ValueError: For a new `support` alone, if the old `A` does not fit it. See `truncate`.

        Examples:
            >>> import jax.numpy as jnp
            >>> import jexpfam as jef
            >>> poisson = jef.families.poisson()
            >>> doubled = poisson.replace(
            ...     log_base_measure=lambda x: poisson.log_base_measure(x) + x * jnp.log(2.0),
            ...     log_partition=lambda eta: 2 * jnp.exp(eta),
            ... )
            >>> round(float(jef.mean(doubled, 0.0)), 6)
            2.0
        """
        family = self._replaced(**fields)
        has_old_formulas = all(getattr(family, name) == getattr(self, name) for name in DEFINING)
        if has_old_formulas and family.support not in (None, self.support):
            shapes = family.param_shape, family.batch_shape, _example_shapes(family)
            require_fitting_support(_fields(family), family.args, self.support, *shapes)
        return family

    def _replaced(self, **fields: Any) -> Self:
        old = _fields(self)
        if fields.get("log_base_measure", ...) is None:
            fields["log_base_measure"] = _flat_measure
        changes = fields = {"args": self.args, **fields}
        if self.log_partition == _density_of(old) and "log_partition" not in fields:
            # `A` came from `from_support`, so it must be integrated from the new `s` and `M`.
            density = _density_of(_fields(type(self)(**(still_valid(old, fields) | fields))))
            if density != self.log_partition and density.support is not None:
                changes = _integrated(density) | fields
        family = type(self)(**(still_valid(old, changes) | changes))
        new = _fields(family)
        if new == old:
            return self.tree_unflatten(self._structure, family.args)
        given = {name: new[name] for name in fields if name != "args"}
        return made_by(_call("Family.replace", family, given | {"base": origin_of(self)}), family)

    @classmethod
    def from_support(
        cls,
        sufficient_statistic: Function,
        log_base_measure: Function | None,
        support: Support | Callable[..., Support],
        **fields: Any,
    ) -> Self:
        """A family whose `A(η) = log ∫ exp(η·s(x) + M(x)) dx` is summed or integrated.

        The rule adapts to each `η`, and in float64 its error is under 1e-8. Where the integral
        diverges, or the error is not known to be that small, `η` is outside the domain and results
        are NaN. A narrow spike of `s` or `M` that leaves no trace between nodes can be missed.

        Args:
            sufficient_statistic: `s(x)`, as for `Family`.
            log_base_measure: `M(x)`, or `None` for 0.
            support: An interval or the integers, for a scalar observation; a finite set; or a
                small grid of integer vectors. It may be a function of `args`.
            **fields: Any other keyword of `Family`. A finite set gives its own `event_shape`.

        Examples:
            >>> import jexpfam as jef
            >>> exponential = jef.Family.from_support(lambda x: x, None, jef.supports.positive())
            >>> round(float(jef.to_mean(exponential, -0.25)), 6)
            4.0
        """
        if support is None:
            raise TypeError("`support` must come from `jexpfam.supports`, not None.")
        if isinstance(support, Finite):
            fields.setdefault("event_shape", np.shape(support.points)[1:])
        measure = _flat_measure if log_base_measure is None else log_base_measure
        draft = cls(
            sufficient_statistic, measure, support=support, **{"log_partition": measure, **fields}
        )
        derived = _integrated(_density_of(_fields(draft)))
        given = {name: v for name, v in fields.items() if v is not None or name not in derived}
        if "_traits" in given and "_traits" in derived:
            given["_traits"] = dataclasses.replace(given["_traits"], edges=derived["_traits"].edges)
        family = cls(sufficient_statistic, measure, support=support, **(derived | given))
        names = {"sufficient_statistic", "log_base_measure", "support", *given} - {"args"}
        recorded = {name: getattr(family, name) for name in names}
        return made_by(_call("Family.from_support", family, recorded), family)

    @property
    def param_shape(self) -> Shape:
        """The shape of one natural or mean parameter: `()` or `(K,)`."""
        functions: Any = self.sufficient_statistic, self.log_base_measure, self.log_partition
        if origin_of(self).constructor.startswith("families."):
            functions = functions[:1]  # tracing the others only to check them slows a first call
        elif isinstance(self.log_partition, UnnormalizedDensity):
            functions = functions[:2]
        shapes = self.event_shape, _example_shapes(self)
        return traced_param_shape(functions, *shapes, self.single_precision)

    @property
    def batch_shape(self) -> Shape:
        """The leading axes over which `args` vary; `()` when all rows share them."""
        return np.broadcast_shapes(*arg_batch_shapes(self))

    def ravel(self, tree: Any) -> Array:
        """The flat parameter, `batch + param_shape`, of one with the structure of `s(x)`.

        Leaves are joined in JAX's order, which sorts the keys of a dict. Their leading batch axes
        broadcast. It serves natural, mean and unconstrained parameters alike.

        Examples:
            >>> import jax.numpy as jnp
            >>> import jexpfam as jef
            >>> pairs = jef.Family(
            ...     lambda x: {"count": x.sum(), "both": x.prod()},
            ...     None,
            ...     lambda eta: jnp.log1p(jnp.exp(eta["count"]) * (2 + jnp.exp(sum(eta.values())))),
            ...     event_shape=(2,),
            ... )
            >>> eta = pairs.ravel({"count": [0.0, 1.0], "both": 0.0})
            >>> pairs.unravel(jef.to_mean(pairs, eta))["both"].tolist()
            [0.25, 0.534447]
        """
        layout = layout_of(self)
        leaves = [as_numbers("tree", leaf) for leaf in layout.leaves(tree)]
        dtype = float_dtype(*leaves)
        return layout.ravel([jnp.asarray(leaf, dtype) for leaf in leaves])

    def unravel(self, eta: Data) -> Any:
        """Invert `ravel`: the structure of `s(x)`, with the batch axes in front of each leaf."""
        eta, layout = as_numbers("eta", eta), layout_of(self)
        leading_shape("eta", eta, layout.flat_shape)
        return layout.unravel(jnp.asarray(eta, float_dtype(eta)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and are_equal(self, other)

    def __hash__(self) -> int:
        return hash((self.name, self.event_shape))

    def __repr__(self) -> str:
        shown = (f"<{np.shape(a)} array>" if np.ndim(a) else str(a) for a in self.args)
        return f"Family({self.name}{''.join(', ' + arg for arg in shown)})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Structure]:
        return self.args, self._structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, args: Sequence[Any]) -> Self:
        # JAX passes placeholders as leaves, so the checks of `__post_init__` must not run.
        family = object.__new__(cls)
        vars(family).update(structure.fields, args=tuple(args), _structure=structure)
        return family


_STATIC_FIELDS = [
    f.name for f in dataclasses.fields(Family) if f.name not in ("args", "_structure")
]
_F = TypeVar("_F", bound=Family)


def origin_of(family: Family) -> Origin:
    """The call that made the family."""
    return family._structure.origin


def made_by(call: Origin, family: _F, **fields: Any) -> _F:
    """The family with `fields` set, recorded as made by `call`, which fixes all but its `args`."""
    return family.tree_unflatten(Structure(call, _fields(family) | fields), family.args)


@builds("with args")
def with_args(family: Family, args: Sequence[Any]) -> Family:
    """The same family with other values of its `args`, unchecked."""
    return family.tree_unflatten(family._structure, args)


def revised(family: Family, **changes: Any) -> Family:
    """Change fields, or single closed forms, in ways that leave all the others true."""
    forms = {name: changes.pop(name) for name in vars(family.closed_forms).keys() & changes.keys()}
    changes |= {"closed_forms": dataclasses.replace(family.closed_forms, **forms)}
    return Family(args=family.args, **(_fields(family) | changes))


def arg_batch_shapes(family: Family) -> list[Shape]:
    """For each of `args`, the leading axes that do not belong to one value."""
    pairs = zip(map(np.shape, family.args), family.arg_ndims, strict=True)
    return [shape[: len(shape) - ndim] for shape, ndim in pairs]


def layout_of(family: Family) -> Layout:
    """The structure that the family's flat parameters stand for."""
    layout = declared_layout(family.sufficient_statistic) or family._traits.layout
    if layout is None:
        return Layout.of(np.empty(family.param_shape))
    return layout(*map(np.empty, _example_shapes(family)))


def per_row_args(family: Family) -> list[bool]:
    """Which of `args` have an axis of rows."""
    return [bool(shape) for shape in arg_batch_shapes(family)]


def map_row_args(function: Function, family: Family) -> Family:
    """The family with `function` applied to its `per_row_args`."""
    pairs = zip(family.args, per_row_args(family), strict=True)
    return with_args(family, [function(arg) if per_row else arg for arg, per_row in pairs])


def first_member(family: Family) -> Family:
    """The family with the first value of each of its `args`."""
    pairs = zip(family.args, arg_batch_shapes(family), strict=True)
    return with_args(family, [arg[(0,) * len(batch)] if batch else arg for arg, batch in pairs])


def standard_forms(family: Family) -> tuple[Parameterization, ...]:
    """`family.standard`, which is a tuple once the family is made."""
    return _as_tuple(family.standard)


def require_family(family: Any) -> None:
    """Refuse anything but a `Family`, with a hint for the usual slip."""
    if not isinstance(family, Family):
        if callable(family) and hasattr(family, "__name__"):
            raise TypeError(
                f"`family` must be a Family, not a function. Did you mean to call it, as "
                f"`{family.__name__}(...)`?"
            )
        raise TypeError(
            f"`family` must be a Family, not {type(family).__name__}. It is the first argument, "
            "after the key if there is one; make one with `jexpfam.families` or `jexpfam.Family`."
        )


def _call(constructor: str, family: Family, given: Mapping[str, Any]) -> Origin:
    """A user's call. The shapes of `args` decide the structure of `s`, and so belong to it."""
    if declared(given.get("log_base_measure")) is _flat_measure:
        given = {**given, "log_base_measure": None}
    return origin(constructor, arg_shapes=_example_shapes(family), **given)


def _replay(constructor: Function, arg_shapes: Sequence[Shape], **fields: Any) -> Family:
    return constructor(args=[np.ones(shape) for shape in arg_shapes], **fields)


builds("Family")(functools.partial(_replay, Family))
builds("Family.from_support")(functools.partial(_replay, Family.from_support))
builds("Family.replace")(lambda base, **fields: _replay(base._replaced, **fields))


def _example_shapes(family: Family) -> tuple[Shape, ...]:
    pairs = zip(family.args, arg_batch_shapes(family), strict=True)
    return tuple(np.shape(arg)[len(batch) :] for arg, batch in pairs)


def _as_event_dtype(dtype: Any) -> type:
    for kind, general in ((int, jnp.integer), (float, jnp.floating)):
        if isinstance(dtype, type | np.dtype) and jnp.issubdtype(dtype, general):
            return kind
    raise TypeError(f"`event_dtype` must be `float` or `int`, not {dtype!r}.")


def _fields(family: Family) -> dict[str, Any]:
    return dict(family._structure.fields)


def _density_of(fields: Mapping[str, Any]) -> UnnormalizedDensity:
    functions = fields["sufficient_statistic"], fields["log_base_measure"]
    return UnnormalizedDensity(*functions, fields["support"], _as_tuple(fields["event_shape"]))


def _integrated(density: UnnormalizedDensity) -> dict[str, Any]:
    """The fields of a family whose `A` is the log of the integral of `density`."""
    # An integral has no poles for a solver to step over: it is finite on one convex set.
    fields = {"log_partition": density, "domain": _wherever_finite}
    support = density.support
    if isinstance(support, Support) and np.ndim(require_layout(support, density.event_shape)):
        return fields | {"interior_point": 0.0}  # a finite sum converges everywhere
    return fields | {"_traits": Traits(edges=bind(tail_edges, density=density))}


def _flat_measure(x: Any, *args: Any) -> float:
    return 0.0


def _wherever_finite(eta: Any, *args: Any) -> bool:
    return True


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)
