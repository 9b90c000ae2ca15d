"""The public names and signatures are a promise, written down in public_api.txt.

After a deliberate change, rewrite that file with `python tests/test_public_api.py`.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import jexpfam

PINNED = Path(__file__).with_name("public_api.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = [jexpfam] + [
    importlib.import_module(f"jexpfam.{module.name}")
    for module in pkgutil.iter_modules(jexpfam.__path__)
    if not module.name.startswith("_") and module.name not in ("core", "numerics")
]
PYTREE_PROTOCOL = ("tree_flatten", "tree_flatten_with_keys", "tree_unflatten")
OPERATORS = ("__add__", "__radd__", "__call__", "__getitem__", "__iter__", "__len__")


def exported():
    for module in MODULES:
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def members(cls):
    """The public fields, methods and operators that a class has from jexpfam, by name."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("jexpfam"):
            found |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    return {
        name: member.__func__ if isinstance(member, classmethod | staticmethod) else member
        for name, member in sorted(found.items())
        if name in OPERATORS or not (name.startswith("_") or name in PYTREE_PROTOCOL)
    }


def signature(function):
    """Names, kinds and defaults. Annotations are left out, since each Python prints its own."""
    parameters = inspect.signature(function).parameters.values()
    public = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith("_")]
    return str(inspect.Signature(public))


def describe(name, value):
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value):
        has_arguments = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
        yield f"class {name}{signature(value) if has_arguments else ''}"
        for key, member in members(value).items():
            yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"
    else:
        yield name + (signature(value) if callable(value) else "")


def current():
    return "".join(f"{line}\n" for item in exported() for line in describe(*item))


def test_names_and_signatures_are_as_pinned():
    pinned, found = set(PINNED.read_text("utf-8").splitlines()), set(current().splitlines())
    changes = [f"- {line}" for line in pinned - found] + [f"+ {line}" for line in found - pinned]
    report = "\n".join(sorted(changes, key=lambda line: line[2:]))
    assert not changes, f"{report}\nIf that is meant, run `python tests/test_public_api.py`."


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_lists_what_it_shows_and_is_in_the_reference(module):
    shown = {name for name in vars(module) if not name.startswith("_")}
    unlisted = shown - set(module.__all__)
    assert all(inspect.ismodule(getattr(module, name)) for name in unlisted), unlisted
    assert f"::: {module.__name__}\n" in REFERENCE.read_text("utf-8")


def test_everything_public_has_a_docstring():
    items = dict(exported())
    for name, cls in [item for item in items.items() if inspect.isclass(item[1])]:
        for key, member in members(cls).items():
            is_property = isinstance(member, property | functools.cached_property)
            is_field = key in getattr(cls, "__dataclass_fields__", ())
            if (is_property or inspect.isfunction(member)) and not (is_field or key in OPERATORS):
                items[f"{name}.{key}"] = member
    # A dataclass or a named tuple that has no docstring is given its signature as one.
    bare = [
        name
        for name, value in items.items()
        if not value.__doc__ or value.__doc__.startswith(name.rpartition(".")[2] + "(")
    ]
    assert not bare


if __name__ == "__main__":
    PINNED.write_text(current(), "utf-8")
