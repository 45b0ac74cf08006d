"""The native code that a compiled module may use.

Python code is traced as it runs, but native code cannot be. So only the functions listed here may be called:
each computes its result from its arguments, and changes nothing else.
"""

import types
from typing import Any

import numpy as np
import torch

_IMPLEMENTED_IN_C = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
    types.ClassMethodDescriptorType,
)
# Every function, class and method of these modules is allowed.
_WHOLE_MODULES = {
    "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections",
    "_collections", "_abc", "_bisect", "_heapq", "re", "types", "typing", "_typing", "_contextvars",
    "_weakref", "weakref", "torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special",
    "torch._ops.aten", "torch._ops.torchvision", "torch.return_types", "numpy.dtypes",
}  # fmt: skip
_FUNCTIONS = {
    "builtins": {
        "abs", "all", "any", "callable", "chr", "delattr", "dir", "divmod", "format", "getattr", "hasattr",
        "hash", "id", "isinstance", "issubclass", "iter", "len", "max", "min", "next", "ord", "pow", "repr",
        "round", "setattr", "sorted", "sum", "vars",
    },
    # Python shows a warning once, and the first calls run on PyTorch.
    "_warnings": {"warn"},
    "sys": {"getrecursionlimit"},
    "numpy": {"arange", "array", "asanyarray", "asarray", "empty", "promote_types", "zeros"},
    # The modes that these read are either part of a call's key, or only choose among equivalent kernels.
    "torch._C": {
        "_are_functorch_transforms_active", "_cuda_getDeviceCount", "_cuda_isCurrentStreamCapturing",
        "_disabled_torch_dispatch_impl", "_disabled_torch_function_impl", "_get_cudnn_enabled",
        "_get_deterministic_algorithms", "_get_dispatch_mode", "_get_dispatch_stack_at",
        "_get_mkldnn_enabled", "_get_tracing_state",
        "_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic", "_infer_size",
        "_is_any_autocast_enabled", "_is_autocast_available", "_is_torch_function_mode_enabled",
        "_is_tracing", "_len_torch_dispatch_stack", "_log_api_usage_once", "_set_grad_enabled",
    },
    "torch": {
        "autocast_decrement_nesting", "autocast_increment_nesting", "clear_autocast_cache",
        "get_autocast_dtype", "get_default_dtype", "is_autocast_cache_enabled", "is_autocast_enabled",
        "is_grad_enabled", "is_inference_mode_enabled", "set_autocast_cache_enabled", "set_autocast_dtype",
        "set_autocast_enabled",
    },
}  # fmt: skip
_CLASSES = (
    np.ndarray, np.generic, np.dtype, np.ufunc, torch.Size, torch.dtype, torch.device, torch.finfo,
    torch.iinfo, torch._C.TensorBase, torch._C._FunctionBase, torch._C._InferenceMode,
    torch._C._VariableFunctionsClass, torch._C._TensorMeta,
)  # fmt: skip
# These members of the allowed classes do I/O, so they are refused.
_WITH_A_FILE = {"dump", "tofile", "from_file", "save", "_print"}
_NUMPYS_FUNCTION = type(np.concatenate)


def is_native(value: Any) -> bool:
    return isinstance(value, (*_IMPLEMENTED_IN_C, np.ufunc, _NUMPYS_FUNCTION))


def native_base(kind: type) -> type:
    """Returns the nearest base class that is implemented in C, which is `object` for a pure Python class."""
    return next(each for each in kind.__mro__ if not is_written_in_python(each))


def is_written_in_python(kind: type) -> bool:
    is_made_at_run_time, is_immutable = kind.__flags__ & 1 << 9, kind.__flags__ & 1 << 8
    makers = map(vars(kind).get, ("__new__", "__init__"))
    return bool(is_made_at_run_time) and not is_immutable and not any(map(_is_its_own_c, [kind] * 2, makers))


def _is_its_own_c(kind: type, maker: Any) -> bool:
    owner = getattr(maker, "__objclass__", None) or getattr(maker, "__self__", None)
    return owner is kind or type(maker).__name__ == "instancemethod"  # pybind11 uses that type.


def allows_class(kind: type) -> bool:
    base = native_base(kind)
    is_a_tensor_type = type(kind) is type(torch.FloatTensor)
    return base.__module__ in ("builtins", *_WHOLE_MODULES) or issubclass(base, _CLASSES) or is_a_tensor_type


def allows(function: Any) -> bool:
    """Whether a compiled module may call this function. `is_native` must be true of it."""
    # NumPy's Python code is traced, and its C code only does arithmetic.
    if isinstance(function, np.ufunc | _NUMPYS_FUNCTION):
        return True
    if function.__name__ in _WITH_A_FILE:
        return False
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if owner is None or isinstance(owner, types.ModuleType) or _is_pybinds_record(owner):
        module = getattr(function, "__module__", None)
        if module in _WHOLE_MODULES or function.__name__ in _FUNCTIONS.get(module or "", ()):
            return True
        return getattr(torch._C._VariableFunctions, function.__name__, None) is function
    return allows_class(owner if isinstance(owner, type) else type(owner))


def _is_pybinds_record(owner: Any) -> bool:
    """pybind11 binds a plain function to a record of its own, and not to its module."""
    return type(owner).__name__ == "PyCapsule" or type(owner).__name__.startswith("pybind11_")


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None)
    name: str = function.__name__ if module else function.__qualname__
    return name if module in (None, "builtins") else f"{module.lstrip('_')}.{name}"
