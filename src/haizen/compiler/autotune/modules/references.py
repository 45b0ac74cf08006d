"""The names that the executed lines of a function read or assign, from its bytecode."""

import dis
import functools
import importlib.util
from types import CodeType
from typing import Literal, NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_PADDING = ("EXTENDED_ARG", "PUSH_NULL", "NOP")


class Reference(NamedTuple):
    """A variable and the attributes that are read from it at once, as in `torch.nn.functional.relu`."""

    line: int
    scope: Literal["global", "local"]
    variable: str
    attributes: tuple[str, ...]


class Reading(NamedTuple):
    references: list[Reference]
    names: list[tuple[int, str]]  # Every name and string constant in the code, each with its line number.
    # For each local variable that an import binds: the variable, the module, the import's level, and the name
    # taken from the module.
    imports: list[tuple[str, str, int, str | None]]


@functools.lru_cache(4096)
def reading_of(code: CodeType) -> Reading:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    reading = Reading([], [], [])
    for place, step in enumerate(steps):
        line = (step.positions and step.positions.lineno) or code.co_firstlineno
        # Since Python 3.13, one instruction may name two variables.
        words = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        reading.names.extend((line, each) for each in words if isinstance(each, str))
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            reading.references.append(Reference(line, "global", step.argval, _attributes(steps, place + 1)))
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            # An assigned global is watched too, because a build would not assign it.
            reading.references.append(Reference(line, "global", step.argval, ()))
        elif "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            reading.references.extend(Reference(line, "local", each, ()) for each in words[:-1])
            reading.references.append(Reference(line, "local", words[-1], _attributes(steps, place + 1)))
        elif step.opname == "IMPORT_NAME":
            reading.imports.extend(_imports(steps, place))
    return reading


def _attributes(steps: list[dis.Instruction], place: int) -> tuple[str, ...]:
    """Returns the chain of attributes that is read from `place` on.

    `getattr(x, "name")` counts as `x.name`.
    """
    before, names = steps[place - 2], []
    is_asked_for = before.opname == "LOAD_GLOBAL" and before.argval in ("getattr", "hasattr")
    while True:
        if steps[place].opname in _ATTRIBUTES:
            names.append(steps[place].argval)
            place += 1
        elif is_asked_for and (after := _after_a_constant_name(steps, place)):
            names.append(steps[place].argval)
            place, is_asked_for = after, False
        else:
            return tuple(names)


def _after_a_constant_name(steps: list[dis.Instruction], place: int) -> int | None:
    """Returns the position after a call whose remaining arguments are one or two constants, or None."""
    following = [each.opname for each in steps[place : place + 4]]
    for constants in (["LOAD_CONST"], ["LOAD_CONST"] * 2):
        for call in (["PRECALL", "CALL"], ["CALL"]):
            if following[: len(constants + call)] == constants + call:
                return place + len(constants + call)
    return None


def _imports(steps: list[dis.Instruction], place: int) -> list[tuple[str, str, int, str | None]]:
    module, level, is_plain = steps[place].argval, steps[place - 2].argval, steps[place - 1].argval is None
    found, taken = [], None
    for step in steps[place + 1 :]:
        if step.opname == "IMPORT_FROM":
            taken = step.argval
        elif step.opname.startswith("STORE_"):
            variable = step.argval[0] if isinstance(step.argval, tuple) else step.argval
            if is_plain:  # `import a.b` binds `a`, and `import a.b as c` binds `a.b`.
                return [(variable, module if taken else module.partition(".")[0], 0, None)]
            found.append((variable, module, level, taken))
        elif not is_plain:
            break
    return found


def absolute_name(module: str, level: int, package: str | None) -> str:
    return importlib.util.resolve_name("." * level + module, package)
