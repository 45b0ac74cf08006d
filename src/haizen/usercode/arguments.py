"""A call's arguments, each read as its parameter's type asks."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from haizen.codecs.text import preview
from haizen.core.errors import BadInput, Cancelled, HaizenError
from haizen.core.predictor import Call, Parameter
from haizen.usercode.hints import Schema


class ArgumentReader(Protocol):
    parameter: Parameter
    schema: Schema

    def read(self, raw: Any) -> Any: ...


class Arguments:
    def __init__(self, readers: Mapping[str, ArgumentReader], required: Sequence[str], label: str) -> None:
        self._readers, self._required = readers, required
        self._takes = f"{label} takes: {', '.join(readers)}"

    def read(self, call: Call) -> list[dict[str, Any]]:
        instances = []
        for position, given in enumerate(call.instances):
            if not call.is_wanted():
                raise Cancelled("the client left")
            try:
                if unknown := given.keys() - self._readers.keys():
                    raise BadInput(f"there is no parameter {preview(min(unknown))}; {self._takes}")
                if missing := [name for name in self._required if name not in given]:
                    raise BadInput(f"{missing[0]!r} is missing; {self._takes}")
                instances.append({name: self._readers[name].read(raw) for name, raw in given.items()})
            except HaizenError as error:
                raise error.at_instance(position, len(call.instances)) from None
        return instances
