"""From the lines that a call ran to the globals, closures and imports that they read."""

import builtins
import functools
import os
import sys
import types
from collections import defaultdict
from typing import Any

import torch

from haizen.compiler.autotune.modules.calls import LeftAlone
from haizen.compiler.autotune.modules.code import is_users
from haizen.compiler.autotune.modules.references import Reference, absolute_name, reading_of
from haizen.compiler.autotune.modules.snapshot import ABSENT
from haizen.compiler.autotune.modules.tracing import Trace
from haizen.compiler.autotune.modules.walk import Walk, digest_of

_BY_A_COMPUTED_NAME = {"getattr", "vars", "__dict__", "__getattribute__"}


class Reach:
    """Adds what traced calls have read to a Walk, and remembers what it has already followed."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self.digests: dict[str, str] = {}
        self._lines: dict[tuple[int, int], set[int]] = defaultdict(set)
        self._code: dict[tuple[int, int], tuple[types.CodeType, dict[str, Any]]] = {}
        self._entries: set[tuple[int, str | bytes]] = set()
        self._opened: set[int] = set()
        self._names: set[str] = set()
        # The names and strings in users' functions that look attributes up by a computed name.
        self._stems: set[str] = set()
        # Variables that hold a Python module or a name from one, by their file and their name.
        self._imported: dict[tuple[str, str], list[tuple[Any, tuple[str, ...]]]] = defaultdict(list)
        self._refusal = ""

    def follow(self, trace: Trace) -> None:
        """Starts watching everything that a traced call read.

        Raises LeftAlone if the call may have read something whose changes cannot be seen.
        """
        variables = vars(os.environ)["_data"]
        for name in trace.variables:
            if self._is_new(variables, name):
                self._walk.places.entries.append((variables, name))
                self.digests[f"${name!r}"] = digest_of([repr(variables.get(name))])
        if any(not lines <= self._lines[key] for key, lines in trace.lines.items()):
            self._code |= trace.code
            for key, lines in trace.lines.items():
                self._lines[key] |= lines
            try:
                self._follow_all()
            except LeftAlone as reason:
                self._refusal = str(reason)
        if self._refusal:
            raise LeftAlone(self._refusal)

    def _follow_all(self) -> None:
        before = None
        while before != (before := (len(self._entries), len(self._opened), len(self._imported))):
            for key, (code, space) in self._code.items():
                self._follow_a_function(code, space, self._lines[key])
        for name, fault in self._walk.unwatchable.items():
            # Python calls a special method with no mention of its name.
            if name in self._names or name.startswith("__") or self._may_be_computed(name):
                raise _unseen(fault, name)
        inner = {id(each) for code, _ in self._code.values() for each in code.co_consts}
        for code, _ in self._code.values():
            if id(code) not in self._walk.functions and id(code) not in inner:
                raise LeftAlone(f"it reaches {code.co_qualname} in a way that cannot be followed")

    def _may_be_computed(self, name: str) -> bool:
        """Whether users' code might reach this attribute by a computed name.

        Libraries have many private attributes, so a private name counts only if the code holds a prefix of
        it, as in `f"_table_{n}"`.
        """
        return name.startswith(tuple(filter(None, self._stems))) if name[:1] == "_" else bool(self._stems)

    def _follow_a_function(self, code: types.CodeType, space: dict[str, Any], lines: set[int]) -> None:
        reading = reading_of(code)
        names = {name for line, name in reading.names if line in lines}
        self._names |= names
        if names & _BY_A_COMPUTED_NAME and is_users(space.get("__name__")):
            self._stems |= names
        for function in list(self._walk.functions.get(id(code), ())):
            if id(function) not in self._opened:
                self._opened.add(id(function))
                self._open(function)
        for variable, name, level, taken in reading.imports:
            if module := sys.modules.get(absolute_name(name, level, space.get("__package__"))):
                self._note_an_import(code, variable, module, (taken,) if taken else ())
        for reference in reading.references:
            if reference.line in lines:
                self._follow_a_reference(reference, code, space)

    def _note_an_import(
        self, code: types.CodeType, variable: str, module: Any, path: tuple[str, ...]
    ) -> None:
        if (module, path) not in (known := self._imported[code.co_filename, variable]):
            known.append((module, path))

    def _open(self, function: types.FunctionType) -> None:
        walk, code = self._walk, function.__code__
        label = f"{function.__module__}.{function.__qualname__}:{code.co_firstlineno}"
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            walk.places.getters.append(functools.partial(getattr, function, name))
        if fault := self._read(f"{label} defaults", (function.__defaults__, function.__kwdefaults__)):
            raise _unseen(fault, function.__qualname__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            walk.places.getters.append(functools.partial(_in_a_cell, cell))
            if issubclass(type(value := _in_a_cell(cell)), types.ModuleType):
                self._note_an_import(code, name, value, ())
            elif fault := self._read(f"{label} {name}", value):
                walk.unwatchable[name] = fault

    def _follow_a_reference(self, reference: Reference, code: types.CodeType, space: dict[str, Any]) -> None:
        if reference.scope == "global":
            self._follow_a_path(space, (reference.variable, *reference.attributes))
            if reference.variable not in space:
                self._follow_a_path(vars(builtins), (reference.variable, *reference.attributes))
            return
        for module, path in self._imported.get((code.co_filename, reference.variable), ()):
            if not (path := path + reference.attributes):
                raise _unseen(f"the Python module {module.__name__} as a value", reference.variable)
            self._follow_a_module(module, path)

    def _follow_a_module(self, module: Any, path: tuple[str, ...]) -> None:
        if (
            module is torch._VF
        ):  # Its attributes are PyTorch's operators, which are judged as they are called.
            self._walk.visit(type(module))
        elif isinstance(switch := vars(type(module)).get(path[0]), torch.backends.ContextProp):
            self._walk.visit(type(switch))
            if self._is_new(vars(module), path[0]):
                self._walk.places.getters.append(switch.getter)
        elif isinstance(module, torch.backends.PropModule) and path[0] not in vars(module):
            self._walk.visit(type(module))
            self._follow_a_path(vars(module.m), path)  # A PropModule is a proxy for the module `m`.
        elif path[0] not in vars(module) and type(module) is not types.ModuleType:
            raise _unseen(f"a {type(module).__name__}", f"{module.__name__}.{path[0]}")
        else:
            self._follow_a_path(vars(module), path)

    def _follow_a_path(self, space: dict[str, Any], path: tuple[str, ...]) -> None:
        """Watches a dotted path.

        In a module only the named entry is watched, and any other object in full.
        """
        name, value = path[0], space.get(path[0], ABSENT)
        if is_new := self._is_new(space, name):
            self._walk.places.entries.append((space, name))
        if issubclass(type(value), types.ModuleType):
            if not path[1:]:
                raise _unseen(f"the Python module {value.__name__} as a value", name)
            self._follow_a_module(value, path[1:])
        elif is_new and (fault := self._read(label := f"{space.get('__name__')}.{name}", value)):
            raise _unseen(fault, label)

    def _is_new(self, space: dict[Any, Any], name: str | bytes) -> bool:
        is_new = (id(space), name) not in self._entries
        self._entries.add((id(space), name))
        return is_new

    def _read(self, label: str, value: Any) -> str | None:
        walk = self._walk
        words, tensors, arrays = len(walk.words), len(walk.tensors), len(walk.arrays)
        fault = walk.visit(value)
        # Several closures of one function share a label.
        described = [self.digests.get(label, ""), *walk.words[words:]]
        self.digests[label] = digest_of(described, walk.tensors[tensors:], walk.arrays[arrays:])
        return fault


def _unseen(fault: str, name: str) -> LeftAlone:
    return LeftAlone(f"it reads {fault} ({name}), whose changes cannot be seen")


def _in_a_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT
