"""A script as a step. It runs whole for each request, and its named variables are its inputs and outputs."""

import ast
import builtins
import io
import re
import sys
import threading
import tokenize
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from haizen.artifacts.snapshots.guard import guard_snapshot
from haizen.core.errors import Cancelled, HaizenError, ModelError, SetupError
from haizen.core.predictor import Call, Description, Signature
from haizen.host.tracebacks import print_user_traceback, summary
from haizen.runtime.pipelines.functions import ObjectReader
from haizen.runtime.pipelines.graph import TypeName
from haizen.runtime.pipelines.types import TYPES_KEY, Ports, Type
from haizen.runtime.pipelines.values import Unfit, guarded

_MARK = "# haizen: per request"
_IS_A_MARK = re.compile(r"#\s*haizen\s*:\s*per[ -]request\s*", re.IGNORECASE)
HINTS: dict[TypeName, Any] = {
    "any": Any, "image": Image.Image, "text": str, "bytes": bytes, "array": np.ndarray, "number": float,
    "integer": int, "boolean": bool, "list": list, "object": dict,
}  # fmt: skip
_running = threading.local()


def _of_the_running_script(name: str) -> Any:
    """Looks up a name in the running script, because pickle looks for a script's classes in `__main__`."""
    if name.startswith("__") or name not in getattr(_running, "variables", ()):
        raise AttributeError(f"the script has no {name!r}")
    return _running.variables[name]


def compile_script(source: bytes, file: str) -> tuple[CodeType, CodeType]:
    """Compiles a script in two parts: the set-up above the per-request mark, and the rest."""
    name, source = Path(file).name, re.sub(rb"\r\n?", b"\n", source)
    try:
        statements = ast.parse(source, file).body
        tokens = list(tokenize.tokenize(io.BytesIO(source).readline))
        comments = [each for each in tokens if each.type == tokenize.COMMENT]
        marks = [each.start[0] for each in comments if _IS_A_MARK.fullmatch(each.string)]
        mark = marks[0] if marks else 0
        if len(marks) > 1 or any(each.lineno <= mark <= (each.end_lineno or 0) for each in statements):
            raise SetupError(f"{name}, line {marks[-1]}: `{_MARK}` may stand once, outside any statement")
        above = [each for each in statements if each.lineno < mark]
        futures = [each for each in above if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
        set_up, rest = (
            compile(ast.Module(list(part), []), file, "exec", dont_inherit=True)
            for part in (above, [*futures, *statements[len(above) :]])
        )
    except SyntaxError as error:
        raise SetupError(f"{name}, line {error.lineno or 1}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, tokenize.TokenError) as error:
        raise SetupError(f"{name} is not Python code: {error}") from None
    return set_up, rest


class ScriptPredictor:
    def __init__(
        self,
        file: str,
        inputs: Mapping[str, TypeName],
        outputs: Mapping[str, TypeName],
        code: str | None = None,
        constants: Mapping[str, Any] = {},
    ) -> None:
        """If `code` is given, it is the script's text, and `file` only names it in messages."""
        self._file, self._name = file, Path(file).name
        set_up, self._code = compile_script(Path(file).read_bytes() if code is None else code.encode(), file)
        self._inputs = {name: ObjectReader(name, HINTS[kind]) for name, kind in inputs.items()}
        self._outputs = {name: ObjectReader(name, HINTS[kind]) for name, kind in outputs.items()}
        if code is None:
            guard_snapshot(Path(file))
            sys.path.insert(0, str(Path(file).parent))
        sys.argv = [file]
        # One dict serves as the globals of every run, so functions defined in the set-up see each request's
        # variables.
        self._variables: dict[str, Any] = {"__name__": "__main__", "__file__": file, "__builtins__": builtins}
        self._variables |= constants
        vars(sys.modules["__main__"])["__getattr__"] = _of_the_running_script
        self._run(set_up)
        self._constants = {k: v for k, v in constants.items() if self._variables.get(k) is v}
        if early := sorted(self._variables.keys() & (outputs.keys() - inputs.keys())):
            raise SetupError(f"{self._name} sets its output {early[0]!r} above `{_MARK}`; set it below")
        self._after_the_set_up = dict(self._variables)
        ports = Ports(
            {name: Type(kind) for name, kind in inputs.items()},
            tuple(inputs),
            Type("object", fields={name: Type(kind) for name, kind in outputs.items()}),
        )
        parameters = tuple(each.parameter for each in self._inputs.values())
        self.description = Description(
            (Signature(self._name, "arguments", "value", parameters=parameters),),
            build="script",
            lanes=1,
            schemas={TYPES_KEY: msgspec.to_builtins(ports)},
        )

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        (call,) = calls
        return [[self._answer(call, given) for given in call.instances]]

    def _answer(self, call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
        if not call.is_wanted():
            raise Cancelled("the client left")
        try:
            self._variables.update(guarded(self._constants))
            self._variables.update({name: self._inputs[name].read(each) for name, each in given.items()})
            line = self._run(self._code)
            return {name: self._output(name, line) for name in self._outputs}
        finally:
            self._variables.clear()
            self._variables.update(self._after_the_set_up)

    def _run(self, code: CodeType) -> int:
        """Runs the code. Returns the line of a successful `sys.exit`, or 0 if the code ran to its end."""
        known, _running.variables = len(sys.path), self._variables
        try:
            exec(code, self._variables)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [frame.lineno or 0 for frame in frames if frame.filename == self._file][-1]
            if isinstance(error, SystemExit) and not error.code:
                return line
            if isinstance(error, HaizenError) and error.status < 500:
                raise
            print_user_traceback(error)
            raise ModelError(f"{self._name}, line {line}: {summary(error)}") from None
        finally:
            # A script that extends sys.path would otherwise grow it on every request.
            if len(sys.path) != known:
                sys.path[:] = dict.fromkeys(sys.path)
        return 0

    def _output(self, name: str, ended_at: int) -> Any:
        if name not in self._variables:
            line = ended_at or max(line or 1 for _, _, line in self._code.co_lines())
            raise ModelError(f"{self._name} ended at line {line} without setting its output {name!r}")
        try:
            return self._outputs[name].read(self._variables[name])
        except Unfit as error:
            raise ModelError(f"{self._name} set an output of another type; {error}") from None
