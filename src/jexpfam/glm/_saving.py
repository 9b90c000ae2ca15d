"""How responses and results are pickled. The names and fields here belong to the stored format."""

import functools
from typing import Any

import jax

from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._names import Names
from jexpfam.glm._fitting._path import Path
from jexpfam.glm._fitting._term_tests import TermTests
from jexpfam.glm._inference._anova import Anova
from jexpfam.glm._inference._diagnostics import Diagnostics
from jexpfam.glm._inference._effects import MarginalEffects
from jexpfam.glm._inference._estimates import Internals
from jexpfam.glm._inference._new_rows import Schema
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._wald import WaldTest
from jexpfam.glm._responses import _catalogue as catalogue
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._links import Link, as_link, is_named
from jexpfam.glm._responses._ordinal import _Ordinal, ordinal
from jexpfam.glm._responses._response import Response
from jexpfam.glm._responses._theta import EstimatedTheta, UncertainTheta
from jexpfam.glm._responses._zero_inflated import _ZeroInflated, zero_inflated
from jexpfam.glm._solving._basis import Basis
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._penalty import Jeffreys, Penalty
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics.saving._format import builds, fields_of, from_fields, saved, saved_as
from jexpfam.numerics.tracing._static import Origin, origin

_RECORDS = {
    "glm.Anova": Anova,
    "glm.Diagnostics": Diagnostics,
    "glm.Link": Link,
    "glm.MarginalEffects": MarginalEffects,
    "glm.Path": Path,
    "glm.TermTests": TermTests,
    "glm.WaldTest": WaldTest,
    "basis": Basis,
    "coefficient map": CoefficientMap,
    "fit in its basis": Internals,
    "iterate": Iterate,
    "Jeffreys penalty": Jeffreys,
    "penalty": Penalty,
}
_CONSTRUCTORS: dict[str, Any] = {
    "glm.Likelihood": Likelihood,
    "glm.Response": Response,
    "glm.Response.family": lambda response: response.family,
    "glm.beta": catalogue.beta,
    "glm.binomial": catalogue.binomial,
    "glm.dirichlet": catalogue.dirichlet,
    "glm.gamma": catalogue.gamma,
    "glm.gaussian": catalogue.gaussian,
    "glm.gaussian_location_scale": catalogue.gaussian_location_scale,
    "glm.inverse_gaussian": catalogue.inverse_gaussian,
    "glm.negative_binomial": catalogue.negative_binomial,
    "glm.negative_binomial with uncertain theta": catalogue.uncertain_negative_binomial,
    "glm.ordinal": ordinal,
    "glm.poisson": catalogue.poisson,
    "glm.quasi_binomial": catalogue.quasi_binomial,
    "glm.quasi_poisson": catalogue.quasi_poisson,
    "glm.softmax": catalogue.softmax,
    "glm.tweedie": functools.partial(catalogue.tweedie, power=1.5),
    "glm.zero_inflated": zero_inflated,
    "named link": lambda name: as_link(name),
}
for _name, _record in _RECORDS.items():
    saved(_name)(_record)
for _name, _constructor in _CONSTRUCTORS.items():
    builds(_name)(_constructor)


def _link(link: Link) -> Origin:
    if is_named(link):
        return origin("named link", name=link.name)
    return origin("glm.Link", **fields_of(link))


def _likelihood(likelihood: Likelihood) -> Origin:
    call, args, shape = likelihood._structure.origin, likelihood._args, likelihood._event_shape
    return origin("response with args", response=call, args=args, event_shape=shape)


def _response(response: Response) -> Origin:
    call = response._structure.origin
    if call.constructor == "glm.Response":
        return origin(call.constructor, **dict(call.arguments, family=response.family))
    return origin("response with args", response=call, args=response._args)


@builds("response with args")
def _with_args(response: Likelihood, args: Any, event_shape: Shape | None = None) -> Likelihood:
    response = response._with_args(args)
    return response if event_shape is None else response._for_observations("y", (1, *event_shape))


def _schema(schema: Schema) -> Origin:
    encoding: Any = schema.encoding
    plain = encoding and origin("formula", data=encoding._to_plain())
    names = Names(schema.coefficients, schema.columns)
    joined = names.rows[schema.coefficients.intercept :] if names.are_given else None
    return origin("schema", **(fields_of(schema) | {"encoding": plain, "names": joined}))


@builds("schema")
def _restored_schema(names: Any, **fields: Any) -> Schema:
    """0.2.0 stored no `columns`, and outside a formula no names for a tuple of designs."""
    encoding, count = fields["encoding"], len(fields["coefficients"].widths)
    fields.setdefault("columns", encoding.names if encoding else (names,) * count)
    return from_fields(Schema, **fields)


@builds("formula")
def _encoding(data: dict[str, Any]) -> Any:
    # Imported late, since it needs the extra `formula`.
    from jexpfam.glm._formulas._encoding import Encoding

    return Encoding._from_plain(data)


def _fit(fit: Fit) -> Origin:
    fields = fields_of(fit)
    # 0.2.0 would misread thresholds in a centred basis, so they get a name that it refuses.
    name = "unrounded" if fit.response._has_intercept else "centred on thresholds"
    internals = origin(name, value=fields.pop("_internals"), dtype=None, twins=())
    return origin("glm.Fit", **fields, _precise=internals)


@builds("unrounded")
@builds("centred on thresholds")
def _internals(value: Internals, dtype: str | None, twins: Any) -> tuple[Internals, Any]:
    return value, twins


@builds("glm.Fit")
def _restored_fit(_precise: Any, **fields: Any) -> Fit:
    """0.2.0 rounded the fields of a fit on the host, and paired some with their float64 twins."""
    internals, twins = _precise
    if twins:
        exact = {id(rounded): values for rounded, values in twins}
        fields = jax.device_get({name: exact.get(id(v), v) for name, v in fields.items()})
    return from_fields(Fit, **fields, _internals=internals)


saved_as(_link)(Link)
saved_as(_likelihood)(Likelihood)
saved_as(_likelihood)(_Ordinal)
saved_as(_response)(Response)
saved_as(_response)(EstimatedTheta)
saved_as(_response)(UncertainTheta)
saved_as(lambda inflated: origin("glm.zero_inflated", response=inflated.counts))(_ZeroInflated)
saved_as(_schema)(Schema)
saved_as(_fit)(Fit)
