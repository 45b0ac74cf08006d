"""Follow an object to all that can be reached from it, and note each place where that could change."""

import collections
import contextvars
import copyreg
import functools
import gc
import hashlib
import logging
import operator
import os
import re
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch

from haizen.compiler.autotune.modules import allowed, scripts
from haizen.compiler.autotune.modules.calls import LeftAlone
from haizen.compiler.autotune.modules.snapshot import ABSENT, Places, values_of
from haizen.core.settings import MB

# These limits bound the cost of the check that runs before each call.
MAX_COMPARED_BYTES, _MAX_ITEMS = 4 * MB, 50_000
# These are the attributes that a site adds to its module.
OURS = ("forward", "__getstate__")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_RECORDS_OF_HOOKS = {name for name in vars(torch.nn.Module()) if "_hook" in name}
_PLAIN = (
    type(None), bool, int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented),
    np.generic, np.dtype, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo,
    torch.iinfo, re.Pattern,
)  # fmt: skip
# Native objects that never change, and hold nothing but what the collector can list.
_HOLDERS = (
    types.MethodType, property, staticmethod, classmethod, functools.partial, operator.attrgetter,
    operator.itemgetter, operator.methodcaller, types.MappingProxyType, types.UnionType, types.GenericAlias,
)  # fmt: skip
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType, collections._tuplegetter)  # type: ignore[attr-defined]
_MEMOIZED = type(functools.cache(int))
_SEQUENCES = (list, tuple, collections.deque)


class Walk:
    """Collects the mutable places that are reachable from a module.

    An attribute that cannot be watched is only noted here. It stops compilation only if the module's code is
    seen to name it.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self.places = Places()
        # These describe what was found, and are the same in every process that holds the same module.
        self.words: list[str] = []
        self.tensors: list[Any] = []
        self.arrays: list[Any] = []
        self.classes: dict[type, None] = {}
        self.scripts: list[Any] = []
        self.functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # By the id of their code.
        # For each attribute name, what it holds that cannot be watched.
        self.unwatchable: dict[str, str] = {}
        self.compared_bytes = 0
        self._seen: dict[int, Any] = {}
        self._faults: dict[int, str | None] = {}

    def visit(self, value: Any) -> str | None:
        """Walks a value, and returns a description of anything in it that cannot be watched.

        If that is behind an attribute, it is recorded in `unwatchable` instead.
        """
        kind = type(value)
        if value is ABSENT or (issubclass(kind, _PLAIN) and not allowed.is_written_in_python(kind)):
            # Paths are left out, because an archive is unpacked to a new folder at each start.
            is_a_path = kind is str and value.startswith("/")
            self.words.append("" if is_a_path or value is ABSENT else repr(value))
            return None
        self.words.append(_name_of(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._faults[id(value)] = self._enter(value, kind)
        return self._faults.get(id(value))

    def visit_attribute(self, name: str, value: Any) -> None:
        self.words.append(name)
        if fault := self.visit(value):
            self.unwatchable[name] = fault

    def _visit_all(self, values: Iterable[Any]) -> str | None:
        return next(filter(None, [*map(self.visit, values)]), None)

    def _enter(self, value: Any, kind: type) -> str | None:
        if kind is types.FunctionType:
            self.functions[id(value.__code__)].append(value)
            self._enter_attributes(value)
            return None
        if issubclass(kind, type):
            return self._enter_a_class(value)
        if allowed.is_native(value):
            return self._enter_a_native_function(value)
        if issubclass(kind, types.ModuleType):
            return f"the Python module {value.__name__} as a value"
        if issubclass(kind, (*_DESCRIPTORS, PurePath, TypeVar)) or kind is object:
            return None
        if hasattr(kind, "is_haizens"):
            return self.visit(value.__wrapped__)
        if kind is _MEMOIZED:
            return self._enter_a_cache(value)
        if kind is weakref.ref:
            self.places.getters.append(value)
            return self.visit(value())
        if kind is contextvars.ContextVar:
            self.places.getters.append(functools.partial(value.get, ABSENT))
            return self.visit(value.get(ABSENT))
        return self._enter_an_instance(value, kind)

    def _enter_an_instance(self, value: Any, kind: type) -> str | None:
        self.visit(kind)
        if issubclass(kind, logging.Logger):
            self._enter_a_logger(value)
        elif kind is type(os.environ):  # Only the variables that a trace sees being read are watched.
            self._visit_all([each for each in vars(value).values() if callable(each)])
        elif issubclass(kind, torch.nn.Module):
            self._enter_a_module(value)
        elif fault := self._enter_contents(value, kind):
            return fault
        else:
            self._enter_attributes(value)
        return None

    def _enter_contents(self, value: Any, kind: type) -> str | None:
        """Visits the contents that the value's native base class holds, such as a list's items."""
        if issubclass(kind, torch.Tensor):
            return self._add_a_tensor(value)
        if issubclass(kind, np.ndarray):
            return self._add_an_array(value)
        if issubclass(kind, _HOLDERS):
            return self._visit_all(gc.get_referents(value))
        if issubclass(kind, _PLAIN):  # Such as a member of an IntEnum.
            self.words.append(allowed.native_base(kind).__repr__(value))  # type: ignore[call-arg]
            return None
        if issubclass(kind, (dict, set, frozenset, *_SEQUENCES)):
            return self._enter_a_container(value, kind)
        return None if allowed.native_base(kind) in (object, types.SimpleNamespace) else f"a {kind.__name__}"

    def _enter_a_container(self, value: Any, kind: type) -> str | None:
        if len(value) > _MAX_ITEMS:
            return f"a {kind.__name__} of over {_MAX_ITEMS:,} items"
        if not issubclass(kind, tuple | frozenset):
            self.places.containers.append(value)
        if issubclass(kind, dict):
            return self._visit_all([each for pair in dict.items(value) for each in pair])
        return self._visit_all(value if issubclass(kind, _SEQUENCES) else sorted(value, key=_order_of))

    def _enter_attributes(self, value: Any) -> None:
        for kind in filter(allowed.is_written_in_python, type(value).__mro__):
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                    self.places.getters.append(functools.partial(_in_a_slot, member, value))
                    self.visit_attribute(name, _in_a_slot(member, value))
        if type(value).__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self.places.containers.append(attributes)
            for name, each in list(attributes.items()):
                self.visit_attribute(name, each)

    def _enter_a_class(self, kind: type) -> str | None:
        if not allowed.is_written_in_python(kind):
            return None if allowed.allows_class(kind) else f"the class {kind.__name__}"
        # The first copy or pickle of an instance would otherwise add this, and look like a change.
        copyreg._slotnames(kind)  # type: ignore[attr-defined]
        self.places.containers.append(vars(kind))
        for name, value in list(vars(kind).items()):
            # Python keeps its own records in a class, and fills some of them in on first use.
            is_code = callable(value) or isinstance(value, _HOLDERS)
            if name != "_abc_impl" and (is_code or not name.startswith("__")):
                self.visit_attribute(name, value)
        return self._visit_all([type(kind), *kind.__bases__])

    def _enter_a_native_function(self, function: Any) -> str | None:
        if not allowed.allows(function):
            return allowed.name_of(function)
        owner = getattr(function, "__self__", None)
        is_a_method = "." in getattr(function, "__qualname__", "") and allowed.allows_class(type(owner))
        return self.visit(owner if is_a_method else getattr(function, "_implementation", None))

    def _enter_a_cache(self, function: Any) -> str | None:
        """Watches only a memoized function's existing entries, since a new one changes no old result."""
        held = gc.get_referents(function)
        for entries in (each for each in held if type(each) is dict and each is not vars(function)):
            self.places.entries += [(entries, key) for key in entries]
            # A bounded cache's dict holds links, and the results are among the cache's own referents.
            results = [each for each in entries.values() if type(each).__name__ != "_lru_list_elem"]
            held = [each for each in held if each is not entries and not _is_a_key(each, entries)] + results
        return self._visit_all([each for each in held if each is not None])

    def _enter_a_logger(self, logger: logging.Logger) -> None:
        """Watches what decides whether a log level is enabled.

        A call that really logs is refused anyway, because it reads the clock.
        """
        levels = vars(logger)["_cache"]
        self.places.entries += [(vars(logger), "disabled"), *((levels, each) for each in levels)]
        self.places.entries.append((vars(logger), "level"))
        self.visit(logger.parent)

    def _add_a_tensor(self, tensor: Any) -> str | None:
        if not tensor.is_cpu:
            raise LeftAlone(f"it is on {tensor.device}, and builds are for the CPU")
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not is_plain or tensor.is_quantized or tensor.dtype in (torch.float16, torch.bfloat16):
            raise LeftAlone("its weights are not plain float32")
        self.words.append(f"{tensor.dtype} {list(tensor.shape)}")
        self.tensors.append(tensor)
        return None

    def _add_an_array(self, array: Any) -> str | None:
        if array.dtype.hasobject:
            return "an array of objects"
        if self.compared_bytes + array.nbytes > MAX_COMPARED_BYTES:
            return f"over {MAX_COMPARED_BYTES // MB} MB of NumPy arrays"
        self.compared_bytes += array.nbytes
        self.words.append(f"{array.dtype} {list(array.shape)}")
        self.arrays.append(array)
        self.places.values.append(array)
        return None

    def _enter_a_module(self, module: Any) -> None:
        if type(module).__name__ == "OptimizedModule" or vars(module).get("_compiled_call_impl"):
            raise LeftAlone("it is already compiled, by torch.compile")
        hooks = [] if module is self._root else [getattr(module, name) for name in _HOOKS]
        # The outermost module's own hooks are allowed, since they run around `forward` whoever answers it.
        if any(hooks):
            raise LeftAlone("hooks watch its layers, which a graph does not have")
        self.places.containers += hooks
        if isinstance(module, torch.jit.ScriptModule):
            self._enter_a_script(vars(module).get("_actual_script_module", module))
            return
        self.places.containers.append(vars(module))
        self.places.getters.append(functools.partial(type, module))
        self.classes |= dict.fromkeys(type(module).__mro__)
        for name, value in list(vars(module).items()):
            is_ours = name in OURS and hasattr(value, "is_haizens")
            if not is_ours and name not in _RECORDS_OF_HOOKS:
                self.visit_attribute(name, value)

    def _enter_a_script(self, module: Any) -> None:
        self.scripts.append(module)
        scripts.check_it_keeps_its_attributes(module)
        if module._c._has_method("forward"):
            graph = module._c._get_method("forward").inlined_graph
            scripts.check_it_only_computes(graph)
            self.words.append(graph.str(False))
            self._visit_all(scripts.constants_in(graph))
        for name, value in scripts.attributes_of(module):
            self.words.append(name)
            if fault := self.visit(value):
                raise LeftAlone(f"it holds {fault}, whose changes cannot be seen")


def digest_of(words: Iterable[str], tensors: Iterable[Any] = (), arrays: Iterable[Any] = ()) -> str:
    digest = hashlib.sha256("\0".join(words).encode(errors="replace"))
    for values in (*map(values_of, tensors), *arrays):
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _in_a_slot(member: Any, owner: Any) -> Any:
    try:
        return member.__get__(owner)
    except AttributeError:
        return ABSENT


def _is_a_key(value: Any, entries: dict[Any, Any]) -> bool:
    return any(value is key for key in entries)


def _order_of(member: Any) -> str:
    """Returns a stable sort key, since a set's own order differs from one process to the next."""
    return repr(member) if isinstance(member, _PLAIN) else _name_of(member)


def _name_of(value: Any) -> str:
    """Names a function or class, or any other value's type, for the digest.

    A setting may choose among functions or classes, as for an activation, so the choice must affect the cache
    key.
    """
    kind = type(value)
    if kind is types.FunctionType:
        code = value.__code__
        return f"{value.__module__}.{value.__qualname__}:{code.co_firstlineno} {code.co_code.hex()}"
    is_named = issubclass(kind, type | types.ModuleType) or allowed.is_native(value)
    named = value if is_named else kind
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__name__', '')}"
