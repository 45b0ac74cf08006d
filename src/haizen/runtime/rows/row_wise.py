"""Whether an estimator's structure shows that no row's answer depends on the rows beside it.

Probes alone cannot show it: `x / 255 if x.max() > 1 else x` passes any that happen not to straddle 1.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from haizen.runtime.rows.original import Original

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
# These estimators fit or sample something for the whole table each time that they are called.
_MIX_ROWS = ("NMF", "MiniBatchNMF", "IterativeImputer", "DummyClassifier", "BernoulliRBM")
# In these attributes an estimator may keep a function that receives the whole table.
_FUNCTIONS = ("func", "inverse_func", "kernel", "weights")


def part_that_may_mix_rows(original: Original) -> str:
    """Returns the name of a part that may mix rows, or "" if all are library parts that work row by row."""
    for part in (
        _parts(original.model) if hasattr(original, "model") and not original.scores_rows_apart else ()
    ):
        kind = type(part)
        if kind.__module__.partition(".")[0] not in _LIBRARIES or kind.__name__ in _MIX_ROWS:
            return kind.__name__
        for function in (vars(part).get(name) for name in _FUNCTIONS):
            is_elementwise = isinstance(function, np.ufunc) and function.signature is None
            is_the_librarys = type(function).__module__.partition(".")[0] in _LIBRARIES
            if callable(function) and not is_elementwise and not is_the_librarys:
                return f"{kind.__name__}'s function"
    return ""


def _parts(model: Any) -> Iterator[Any]:
    """The model and every estimator within it."""
    waiting, seen = [model], set()
    while waiting:
        if isinstance(value := waiting.pop(), str | int | float | type) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, np.ndarray):
            waiting += value.ravel().tolist() if value.dtype.hasobject else ()
        elif value is model or (hasattr(value, "fit") and hasattr(value, "__dict__")):
            yield value
            waiting += getattr(value, "__dict__", {}).values()
