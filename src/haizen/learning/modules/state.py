"""All that a module's answer may depend on besides its arguments, and a quick test that none has changed."""

import array
import contextvars
import functools
import hashlib
import inspect
import logging
import random
import threading
import types
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as torch_modules

from haizen.core.settings import MB
from haizen.learning.modules import writes
from haizen.learning.modules.calls import LeftAlone
from haizen.learning.modules.code import is_users, names_used_by

_MAX_BYTES = 2000 * MB
_MAX_DEPTH, _MAX_ITEMS = 4, 100_000
_WHOLE_ARRAY = 4096  # Of a larger one, only a few values are compared.
_WHOLE_UNVERSIONED = 65_536
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What a site puts on its module.
OURS = ("forward", "__getstate__")
_UNREAD = (types.ModuleType, types.BuiltinFunctionType, logging.Logger, logging.LoggerAdapter)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_UNWATCHABLE = (contextvars.ContextVar, threading.local, Iterator, bytearray, array.array, memoryview)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_version, _pointer = attrgetter("_version"), torch.Tensor.data_ptr


def children_of(module: Any) -> list[Any]:
    traced = vars(module).get("_actual_script_module")
    return [child for _, child in module._modules.items()] + [traced] * (traced is not None)


def global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


class State:
    """Raises LeftAlone for a module that no graph could stand in for."""

    def __init__(self, module: Any) -> None:
        self._root = module
        self.tensors: list[Any] = []
        self.classes: dict[type, None] = {}
        self._words: list[str] = []  # The same in every process that has this module.
        self._arrays: list[Any] = []
        self._live: list[Any] = []
        self._empty: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._slots: list[tuple[Any, str]] = []
        self._cells: list[types.CellType] = []
        self._scripts: list[Any] = []
        self._walked_classes: set[type] = set()
        self._seen: dict[int, Any] = {}
        self._walk(module, 0)
        if sum(each.nbytes for each in self.tensors) > _MAX_BYTES:
            raise LeftAlone(f"its weights are over {_MAX_BYTES // MB:,} MB")
        self._held = [each.copy() for each in self._live]
        self._versioned = [each for each in self.tensors if not each.is_inference()]
        self.trainable = [each for each in self.tensors if isinstance(each, torch.nn.Parameter)]
        self._probes = [*map(_probe_of, self.tensors), *map(_thinned, self._arrays)]
        self._guard = writes.expose_those_to(self.tensors)
        self._epoch, self._attributes = writes.script_epoch(), self._script_attributes()
        self._reading = self._read()

    def holds(self) -> bool:
        try:
            if self._epoch != (epoch := writes.script_epoch()):
                if self._scripts and self._attributes != self._script_attributes():
                    return False
                self._epoch = epoch
            return not any(self._empty) and self._live == self._held and self._read() == self._reading
        except (RuntimeError, ValueError):  # A tensor or an array was replaced, and == has no one answer.
            return False

    def _read(self) -> tuple[Any, ...]:
        return (
            list(map(_version, self._versioned)),
            list(map(_pointer, self.tensors)),
            [space.get(name) for space, name in self._globals],
            [getattr(owner, name, None) for owner, name in self._slots],
            [cell.cell_contents for cell in self._cells],
            b"".join(map(np.ndarray.tobytes, self._probes)),
        )

    def _script_attributes(self) -> list[list[tuple[str, Any]]]:
        return [torch._C._jit_debug_module_iterators(each._c)["named_attributes_r"] for each in self._scripts]

    def structure(self) -> str:
        return hashlib.sha256("\0".join(self._words).encode(errors="replace")).hexdigest()

    def weights(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.tensors:
            digest.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy())
        for each in self._arrays:
            digest.update(each.tobytes())
        return digest.hexdigest()

    def _walk(self, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            # An archive is unpacked to a new folder at each start.
            self._words.append("" if isinstance(value, str) and value.startswith("/") else repr(value))
            return
        self._words.append(_name_of(value))
        if id(value) in self._seen or isinstance(value, (*_UNREAD, PurePath)):
            return
        self._seen[id(value)] = value
        if isinstance(value, _GENERATORS):
            raise LeftAlone("it holds a generator of random numbers")
        if isinstance(value, _UNWATCHABLE):
            raise LeftAlone(f"it reads a {type(value).__name__}, whose changes cannot be seen")
        if isinstance(value, type):
            self._walk_a_class(value)
        elif isinstance(value, torch.Tensor):
            self._add_a_tensor(value)
        elif isinstance(value, np.ndarray):
            self._arrays += [value] * (not value.dtype.hasobject)
        elif isinstance(value, torch.nn.Module):
            self._walk_a_module(value)
        elif isinstance(value, types.FunctionType | types.MethodType):
            self._walk_a_function(getattr(value, "__func__", value), depth)
            self._walk(getattr(value, "__self__", None), depth)
        elif depth < _MAX_DEPTH:
            self._walk_a_class(type(value))
            for each in (*self._members_of(value), *self._slots_of(value)):
                self._walk(each, depth + 1)

    def _members_of(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict | list | set | deque) and len(value) <= _MAX_ITEMS:
            (self._live if value else self._empty).append(value)
        if isinstance(value, dict) and len(value) <= _MAX_ITEMS:
            yield from (each for pair in value.items() for each in pair)
        elif isinstance(value, list | tuple | deque) and len(value) <= _MAX_ITEMS:
            yield from value
        elif isinstance(value, set | frozenset):
            self._words += sorted(repr(each) for each in value if isinstance(each, _PLAIN))
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            yield from self._members_of(attributes)

    def _slots_of(self, value: Any) -> Iterator[Any]:
        is_partial = isinstance(value, functools.partial)
        kinds = [kind for kind in type(value).__mro__ if is_partial or "__slots__" in vars(kind)]
        for name, member in (pair for kind in kinds for pair in vars(kind).items()):
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                self._slots.append((value, name))
                yield getattr(value, name, None)

    def _add_a_tensor(self, tensor: Any) -> None:
        if not tensor.is_cpu:
            raise LeftAlone(f"it is on {tensor.device}, and builds are for the CPU")
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not is_plain or tensor.is_quantized or tensor.dtype in (torch.float16, torch.bfloat16):
            raise LeftAlone("its weights are not plain float32")
        self._words.append(f"{tensor.dtype} {list(tensor.shape)}")
        self.tensors.append(tensor)

    def _walk_a_module(self, module: Any) -> None:
        if type(module).__name__ == "OptimizedModule" or vars(module).get("_compiled_call_impl"):
            raise LeftAlone("it is already compiled, by torch.compile")
        hooks = [] if module is self._root else [getattr(module, name) for name in _HOOKS]
        if any(hooks):  # The outermost module's own run around its forward, whoever answers that.
            raise LeftAlone("hooks watch its layers, which a graph does not have")
        self._empty += hooks
        if isinstance(module, torch.jit.ScriptModule):
            self._walk_a_script(vars(module).get("_actual_script_module", module))
            return
        self._live.append(vars(module))
        self.classes |= dict.fromkeys(type(module).__mro__)
        self._walk_a_class(type(module))
        for name, value in vars(module).items():
            is_ours = name in OURS and hasattr(value, "is_haizens")
            if not is_ours and not (name.startswith("_") and "_hook" in name):
                self._words.append(name)
                self._walk(value, 0)

    def _walk_a_script(self, module: Any) -> None:
        self._scripts.append(module)
        for part in module.modules():
            for name in part._c._method_names():
                graph = part._c._get_method(name).graph
                if graph.findNode("prim::SetAttr"):
                    raise LeftAlone("it changes its own attributes")
                self._words.append(graph.str(False))
                for node in graph.findAllNodes("prim::Constant"):
                    if node.hasAttribute("value") and node.kindOf("value") == "t":
                        self._walk(node.t("value"), 0)
        for name, value in torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]:
            if not isinstance(value, torch._C.ScriptModule):
                self._words.append(name)
                self._walk(value, 0)

    def _walk_a_class(self, heir: type) -> None:
        for kind in heir.__mro__:
            if kind in self._walked_classes or not is_users(kind.__module__):
                continue
            self._walked_classes.add(kind)
            self._live.append(vars(kind))
            for name, value in vars(kind).items():
                if name in ("__call__", "__getattr__") or not name.startswith("__"):
                    self._walk(getattr(value, "fget", None) or getattr(value, "__func__", value), 0)

    def _walk_a_function(self, function: Any, depth: int) -> None:
        if (wrapped := getattr(function, "__wrapped__", None)) is not None:
            self._walk(wrapped, depth)
        if not isinstance(function, types.FunctionType) or not is_users(function.__globals__.get("__name__")):
            return
        names, spaces = names_used_by(function.__code__), [function.__globals__]
        used = map(function.__globals__.get, names)
        spaces += [
            vars(each) for each in used if isinstance(each, types.ModuleType) and is_users(each.__name__)
        ]
        for space, name in [(space, name) for space in spaces for name in names if name in space]:
            self._globals.append((space, name))
            self._walk(space[name], depth)
        self._walk((function.__defaults__, function.__kwdefaults__), depth)
        for cell in function.__closure__ or ():
            self._cells.append(cell)
            self._walk(cell.cell_contents, depth)


def _name_of(value: Any) -> str:
    """A setting may choose among functions or classes, as for an activation."""
    value = value.__func__ if isinstance(value, types.MethodType) else value
    if isinstance(value, types.FunctionType):
        code = value.__code__
        return f"{value.__module__}.{value.__qualname__}:{code.co_firstlineno} {code.co_code.hex()}"
    is_named = isinstance(value, type | types.ModuleType | np.ufunc) or inspect.isroutine(value)
    named = value if is_named else type(value)
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__name__', '')}"


def _probe_of(tensor: Any) -> Any:
    """A write through NumPy leaves no other mark, nor does any to a tensor made under inference_mode."""
    if tensor.is_inference() and tensor.numel() > _WHOLE_UNVERSIONED:
        raise LeftAlone("it holds a large tensor made under inference_mode, whose changes cannot be seen")
    return _thinned(tensor.detach().numpy(), whole=_WHOLE_UNVERSIONED if tensor.is_inference() else 8)


def _thinned(values: Any, whole: int = _WHOLE_ARRAY) -> Any:
    if values.size <= whole:
        return values
    flat = values.reshape(-1) if values.flags.c_contiguous else values[(0,) * (values.ndim - 1)]
    return flat[len(flat) // 4 :: max(1, len(flat) // 2)]
