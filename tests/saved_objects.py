"""What the tests of pickling share."""

import pickletools

import jax
import numpy as np
import pandas as pd

import jexpfam as jef
from jexpfam import glm, hmm, mixture

NEW_ROWS = pd.DataFrame({"x": [-0.5, 0.3], "z": [0.2, 1.0], "g": ["d", "b"]})


def globals_in(data):
    """The code that a pickle names, but for NumPy's own and the dtypes that JAX adds to it."""
    names, texts, memo, last = set(), [], {}, None
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "STACK_GLOBAL":
            names.add(".".join(texts[-2:]))
        elif opcode.name == "GLOBAL":
            names.add(argument.replace(" ", "."))
        if opcode.name == "MEMOIZE":
            memo[len(memo)] = last
        elif opcode.name != "FRAME":
            last = memo[argument] if opcode.name.endswith("BINGET") else argument
            texts.append(last)
    return {name for name in names if not name.startswith(("numpy.", "ml_dtypes."))}


def assert_same(first, second):
    """One structure, so that nothing compiles again, and leaves of one type and value."""
    assert type(first) is type(second) and repr(first) == repr(second)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert type(a) is type(b) and (
            not isinstance(a, jax.Array) or jax.typeof(a) == jax.typeof(b)
        )
        np.testing.assert_array_equal(a, b)


def answers(value):
    """What an object holds and gives, by name, as text and NumPy's arrays."""
    public = {name: v for name, v in getattr(value, "__dict__", {}).items() if name[0] != "_"}
    found = {name: v for name, v in public.items() if isinstance(v, jax.Array | np.ndarray)}
    if isinstance(value, jef.Family):
        found = {"shapes": value.param_shape + value.event_shape, **dict(enumerate(value.args))}
    elif isinstance(value, glm.Fit | glm.Path):
        X = NEW_ROWS if value._schema.encoding else NEW_ROWS[["x", "z"]].to_numpy()
        found["predict"] = value.predict(X)
        if getattr(value, "covariance", None) is not None:
            found["interval"] = value.predict_interval(X)
    elif isinstance(value, jef.Estimate):
        found["std_errors"] = value.std_errors
    elif isinstance(value, mixture.Mixture):
        found["log_prob"] = mixture.log_prob(value, 2.0)
    elif isinstance(value, hmm.HMM):
        found["log_prob"] = hmm.log_prob(value, [2, 30])
    is_named = isinstance(
        value, jef.Family | jef.supports.Support | glm.Likelihood | glm.Link | str
    )
    return {"kind": repr(value) if is_named else type(value).__name__} | {
        name: np.asarray(v) for name, v in found.items()
    }
