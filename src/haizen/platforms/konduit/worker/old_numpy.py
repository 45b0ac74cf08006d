"""Restores what scripts of 2019 use and NumPy has since removed, in Konduit's workers only."""

import ctypes
import functools
import gc
import sys
from typing import Any

import numpy as np

_REMOVED: dict[str, Any] = {
    "float": float, "int": int, "object": object, "str": str, "complex": complex, "unicode": str,
    "float_": np.float64, "complex_": np.complex128, "string_": np.bytes_, "unicode_": np.str_,
    "bool8": np.bool_, "Inf": np.inf, "Infinity": np.inf, "infty": np.inf, "PINF": np.inf, "NINF": -np.inf,
    "NaN": np.nan, "NAN": np.nan, "product": np.prod, "cumproduct": np.cumprod, "alltrue": np.all,
    "sometrue": np.any, "round_": np.round, "row_stack": np.vstack, "trapz": np.trapezoid, "mat": np.asmatrix,
    "int0": np.intp, "asscalar": lambda array: array.item(),
    "asfarray": lambda a, dtype=float: np.asarray(a, dtype if np.dtype(dtype).kind in "fc" else float),
    "in1d": lambda values, *others, **options: np.isin(np.ravel(values), *others, **options),
}  # fmt: skip
_warned: list[str] = []


def _warn(what: str) -> None:
    if not _warned:
        _warned.append(what)
        caller = sys._getframe(2)
        print(
            f"warning: {caller.f_code.co_filename}, line {caller.f_lineno}, uses {what}, which NumPy has "
            "removed; it works here, as do its like, but only in Konduit's steps",
            file=sys.stderr,
        )


@functools.cache
def restore_what_numpy_removed() -> None:
    find, parse = vars(np)["__getattr__"], np.fromstring

    def attribute(name: str) -> Any:
        if name not in _REMOVED:
            return find(name)
        _warn(f"np.{name}")
        return _REMOVED[name]

    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        if sep:
            return parse(string, dtype, count, sep=sep)
        _warn("np.fromstring on bytes")
        return np.frombuffer(string.encode() if isinstance(string, str) else string, dtype, count).copy()

    def tostring(array: Any, order: str = "C") -> Any:
        _warn("ndarray.tostring")
        return array.tobytes(order)

    vars(np).update(__getattr__=attribute, fromstring=fromstring)
    # This is the only way to add an attribute to a class that is written in C.
    if not hasattr(np.ndarray, "tostring"):
        gc.get_referents(vars(np.ndarray))[0]["tostring"] = tostring
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))
