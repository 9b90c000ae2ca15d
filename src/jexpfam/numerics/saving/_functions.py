"""How a pickle refers to a function that the user gave."""

import inspect
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any


def public_name(function: Callable[..., Any]) -> dict[str, str] | None:
    """Where to import a function that `pickle` would fail on, or would find by a private path.

    Those are JAX's own, and whatever `jit` or `custom_jvp` has wrapped.
    """
    home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if home.startswith("jax."):
        places = [place for place in sys.modules if place.startswith("jax.") and "._" not in place]
    else:
        # `pickle` handles a plain function itself, and a worker process may have another
        # `__main__`.
        places = [] if inspect.isfunction(function) or home == "__main__" else [home]
    for place in sorted(places, key=lambda place: (place != home, len(place), place)):
        if getattr(sys.modules.get(place), "__dict__", {}).get(name) is function:
            return {"module": place, "name": name}
    return None


class _Refusal(type):
    def __repr__(cls) -> str:
        return cls.__doc__ or ""


def refusal(function: Callable[..., Any], role: str) -> type | None:
    """If `pickle` cannot store a function, a class to store beside it that explains why.

    `pickle` fails on that class first, and quotes its `repr`, which is the advice. Raising here
    would also stop `cloudpickle`, which joblib uses and which can store both.
    """
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        name = getattr(function, "__name__", type(function).__name__)
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = (
            f" ({os.path.basename(code.co_filename)}, line {code.co_firstlineno})" if code else ""
        )
        message = (
            f"`{role}`, the function {name}{place}. Define it with a plain `def` at the top level "
            "of a module, or save with `cloudpickle`. Pickle stores a function by its name"
        )
        return _Refusal(name, (), {"__doc__": message, "__module__": "__main__"})
    return None
