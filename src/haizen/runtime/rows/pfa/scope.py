"""The scope in which an expression is compiled, and the closures that it is compiled to."""

import operator
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from haizen.core.errors import ModelError, SetupError
from haizen.runtime.rows.pfa.schemas import Schemas
from haizen.runtime.rows.pfa.types import Function, Type, accepts
from haizen.runtime.rows.pfa.values import converter, unchanged
from haizen.serialization.text import preview

MAX_STEPS = 2_000_000
_SYMBOL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# The symbols of one call, each in its slot. Slot 0 holds the Budget.
Frame = dict[int, Any]
Run = Callable[[Frame], Any]


class Budget:
    """Counts the turns of loops and the calls of a document's own functions, for one input."""

    def __init__(self, timeout_ms: int) -> None:
        self._steps, self._timeout_ms, self._start = 0, timeout_ms, time.monotonic()

    def spend(self) -> None:
        self._steps += 1
        if self._steps % 1000:
            return
        if self._steps >= MAX_STEPS:
            raise ModelError(f"the PFA document took {MAX_STEPS:,} loop turns and calls without an answer")
        if 0 <= self._timeout_ms <= (time.monotonic() - self._start) * 1000:
            raise ModelError(f"the PFA document exceeded its timeout of {self._timeout_ms} milliseconds")


class Expression(NamedTuple):
    type: Type
    run: Run

    def promoted(self, expected: Type, role: str) -> Run:
        if not accepts(expected, self.type):
            raise SetupError(f"{role} must be {expected}, but is {self.type}")
        run, convert = self.run, converter(self.type, expected)
        return run if convert is unchanged else lambda frame: convert(run(frame))


def constant(type_: Type, value: Any) -> Expression:
    return Expression(type_, lambda frame: value)


@dataclass
class UserFunction:
    names: tuple[str, ...]
    type: Function
    body: Run = field(
        init=False
    )  # Set later, since functions may call each other. Arguments start at slot 1.

    def call(self, budget: Budget, *arguments: Any) -> Any:
        budget.spend()
        return self.body(dict(enumerate((budget, *arguments))))


@dataclass(frozen=True)
class Program:
    """What all of a document's routines share."""

    schemas: Schemas
    compile: Callable[[Any, "Scope"], Expression]
    cells: dict[str, Expression] = field(default_factory=dict)
    pools: dict[str, Expression] = field(default_factory=dict)
    functions: dict[str, UserFunction] = field(default_factory=dict)


class Symbol(NamedTuple):
    slot: int
    type: Type


class Scope:
    def __init__(self, program: Program, outer: "Scope | None" = None, is_sealed: bool = False) -> None:
        self.program, self._outer, self._is_sealed = program, outer, is_sealed
        self._symbols: dict[str, Symbol] = {}
        self._slots: list[str] = outer._slots if outer else ["budget"]

    def inner(self, is_sealed: bool = False) -> "Scope":
        """In a sealed scope, the symbols from outside cannot be set."""
        return Scope(self.program, self, is_sealed)

    def declare(self, name: Any, type_: Type, may_shadow: bool = False) -> int:
        if not isinstance(name, str) or not _SYMBOL.fullmatch(name):
            raise SetupError(f"{preview(name)} is not a valid name for a symbol")
        if name in self._symbols or (not may_shadow and self._find(name)):
            raise SetupError(f"the symbol {name!r} is declared twice")
        self._symbols[name] = Symbol(len(self._slots), type_)
        self._slots.append(name)
        return self._symbols[name].slot

    def read(self, name: str) -> Expression:
        if symbol := self._find(name):
            return Expression(symbol.type, operator.itemgetter(symbol.slot))
        if name in ("actionsStarted", "actionsFinished"):
            raise SetupError(f"haizen does not support the symbol {name}: it keeps no state between inputs")
        raise SetupError(f'the symbol {name[:80]!r} is not declared; a string is written {{"string": ...}}')

    def writable(self, name: str) -> Symbol:
        if name in self._symbols:
            return self._symbols[name]
        if self._outer and not self._is_sealed:
            return self._outer.writable(name)
        self.read(name)
        raise SetupError(f"the symbol {name!r} cannot be set here")

    def _find(self, name: str) -> Symbol | None:
        return self._symbols.get(name) or (self._outer._find(name) if self._outer else None)

    def argument(self, node: Any) -> Expression:
        """A single expression, or a function."""
        return self.program.compile(node, self.inner(is_sealed=True))

    def value(self, node: Any) -> Expression:
        return _no_function(self.argument(node))

    def block(self, nodes: Any) -> Expression:
        """One expression or a list of them, whose last gives the value."""
        scope, nodes = self.inner(), nodes if isinstance(nodes, list) else [nodes]
        if not nodes:
            raise SetupError("a list of expressions is empty")
        *first, last = [_no_function(self.program.compile(node, scope)) for node in nodes]
        runs = [each.run for each in first]

        def in_turn(frame: Frame) -> Any:
            for run in runs:
                run(frame)
            return last.run(frame)

        return Expression(last.type, in_turn) if runs else last


def _no_function(expression: Expression) -> Expression:
    if isinstance(expression.type, Function):
        raise SetupError("a function stands where a value is needed")
    return expression


# Maps a special form's keys to its compiler. The keys are separated by spaces, and "?" marks an optional one.
Forms = Mapping[str, Callable[[dict[str, Any], Scope], Expression]]
