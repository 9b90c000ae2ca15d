"""The declaration of an exponential family."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jexpfam.core._integration import Kernel, require_layout
from jexpfam.core._ranges import Range
from jexpfam.core._supports import Finite, Support
from jexpfam.numerics._arrays import as_numbers, float_dtype
from jexpfam.numerics._static import bind

Function = Callable[..., Any]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Parameterization:
    """Textbook parameters of a family, for `to_standard` and `from_standard`.

    Attributes:
        to_standard: `(eta, *args)` to a dict of parameters, for one example.
        from_standard: `(*args, **parameters)` to `eta`, for one example.
        ranges: For a parameter's name, `(description, test)`. `from_standard` refuses a value
            that fails the test, saying that it "must be" the description.
    """

    to_standard: Function
    from_standard: Function
    ranges: Mapping[str, Range | tuple[str, Function]] = dataclasses.field(
        default_factory=dict, hash=False
    )


@dataclasses.dataclass(frozen=True)
class ClosedForms:
    """Optional formulas that replace a derived quantity, for speed or for accuracy.

    Each is written for one example, takes the family's `args` last, and must agree with what the
    three functions give.

    Attributes:
        from_mean: `(mu)` to `eta`; NaN for an infeasible mean.
        guess_from_mean: `(mu)` to a rough `eta`, from which Newton's method starts.
        log_prob: `(eta, x)`, for `x` on the support.
        entropy: `(eta)`.
        mean: `(eta)` to the mean of the observation.
        variance: `(eta)` to the variance of each entry of the observation.
    """

    from_mean: Function | None = None
    guess_from_mean: Function | None = None
    log_prob: Function | None = None
    entropy: Function | None = None
    mean: Function | None = None
    variance: Function | None = None


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Family:
    """An exponential family, `log p(x | η) = η·s(x) + M(x) − A(η)`.

    Every function is written for one example, must be traceable by JAX, and receives `args` after
    its own arguments. Observations arrive as floats. A family is a pytree whose leaves are `args`.

    Attributes:
        sufficient_statistic: `s(x)`, a scalar or a vector of length `K`.
        log_base_measure: `M(x)`, a scalar, or `None` for 0.
        log_partition: `A(η)`, a convex scalar; `η` has the shape of `s(x)`.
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
    closed_forms: ClosedForms = ClosedForms()
    name: str = "custom"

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
        args = tuple(as_numbers(f"args[{i}]", arg) for i, arg in enumerate(self.args))
        arg_ndims = _as_tuple(self.arg_ndims) or (0,) * len(args)
        if len(arg_ndims) != len(args) or any(
            not 0 <= ndim <= np.ndim(arg) for ndim, arg in zip(arg_ndims, args, strict=True)
        ):
            raise ValueError(
                f"`arg_ndims` must give the trailing axes of each of `args`, but it is {arg_ndims} "
                f"and their shapes are {[np.shape(arg) for arg in args]}."
            )
        point = self.interior_point
        if point is not None and not callable(point):
            point = np.asarray(point, float).tolist()
            point = tuple(point) if isinstance(point, list) else point
        vars(self).update(
            args=args,
            arg_ndims=arg_ndims,
            event_shape=_as_tuple(self.event_shape),
            interior_point=point,
            standard=_as_tuple(self.standard),
        )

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
        event_shape = _as_tuple(fields.get("event_shape", ()))
        partition = Kernel(sufficient_statistic, measure, support, event_shape)
        is_listed = isinstance(support, Support) and np.ndim(require_layout(support, event_shape))
        if is_listed:
            fields.setdefault("interior_point", 0.0)  # a finite sum converges everywhere
        # An integral has no poles for a solver to step over: it is finite on one convex set.
        fields["domain"] = fields.get("domain") or _wherever_finite
        family = cls(sufficient_statistic, measure, partition, support=support, **fields)
        forms = family.closed_forms
        if is_listed or forms.from_mean or forms.guess_from_mean or family.param_shape <= (1,):
            return family
        # Imported late, since it works on families and so imports this module.
        from jexpfam.core._barrier import follow_barrier

        guess = bind(follow_barrier, structure=jax.tree.structure(family))
        forms = dataclasses.replace(forms, guess_from_mean=guess)
        return dataclasses.replace(family, closed_forms=forms)

    @property
    def param_shape(self) -> Shape:
        """The shape of one natural or mean parameter: `()` or `(K,)`."""
        functions = self.sufficient_statistic, self.log_base_measure, self.log_partition
        shapes = zip(map(np.shape, self.args), self.arg_ndims, strict=True)
        arg_shapes = tuple(shape[len(shape) - ndim :] for shape, ndim in shapes)
        return _param_shape(functions, self.event_shape, arg_shapes)

    @property
    def batch_shape(self) -> Shape:
        """The leading axes over which `args` vary; `()` when all rows share them."""
        shapes = zip(map(np.shape, self.args), self.arg_ndims, strict=True)
        return np.broadcast_shapes(*(shape[: len(shape) - ndim] for shape, ndim in shapes))

    def __repr__(self) -> str:
        shown = (f"<{np.shape(a)} array>" if np.ndim(a) else str(a) for a in self.args)
        return f"Family({self.name}{''.join(', ' + arg for arg in shown)})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return self.args, tuple(getattr(self, name) for name in _STATIC_FIELDS)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], args: Sequence[Any]) -> Self:
        # JAX passes placeholders as leaves, so the checks of `__post_init__` must not run.
        family = object.__new__(cls)
        vars(family).update(zip(_STATIC_FIELDS, static, strict=True), args=tuple(args))
        return family


_STATIC_FIELDS = tuple(field.name for field in dataclasses.fields(Family) if field.name != "args")


def with_args(family: Family, args: Sequence[Any]) -> Family:
    """The same family with other values of its `args`, unchecked."""
    return jax.tree.unflatten(jax.tree.structure(family), args)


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


def _flat_measure(x: Any, *args: Any) -> float:
    return 0.0


def _wherever_finite(eta: Any, *args: Any) -> bool:
    return True


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


@functools.lru_cache(maxsize=512)
def _param_shape(
    functions: tuple[Function, Function, Function],
    event_shape: Shape,
    arg_shapes: tuple[Shape, ...],
) -> Shape:
    """Trace the three functions once, and refuse outputs of the wrong shape."""

    def output_shape(name: str, function: Function, shape: Shape) -> Shape:
        inputs = [jax.ShapeDtypeStruct(s, float_dtype()) for s in (shape, *arg_shapes)]
        try:
            return jax.eval_shape(lambda *values: jnp.asarray(function(*values)), *inputs).shape
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"`{name}` failed on float inputs of shapes {[i.shape for i in inputs]}: "
                f"{str(error).splitlines()[0]}\nIt must use jax.numpy with no Python `if` on "
                "values, and take the family's `args` after its first argument. Set `event_shape` "
                "if one observation is not a scalar, and `arg_ndims` if one of `args` is not."
            ) from error

    statistic, base_measure, partition = functions
    shape = output_shape("sufficient_statistic", statistic, event_shape)
    if len(shape) > 1:
        raise ValueError(
            f"`sufficient_statistic` must return a scalar or a vector, not shape {shape}. "
            "Flatten it, and keep one triangle of a symmetric matrix."
        )
    for name, function, argument in (
        ("log_base_measure", base_measure, event_shape),
        ("log_partition", partition, shape),
    ):
        if (found := output_shape(name, function, argument)) != ():
            raise ValueError(
                f"`{name}` must return a scalar for one input of shape {argument}, "
                f"but it returns shape {found}. Sum over the entries."
            )
    return shape
