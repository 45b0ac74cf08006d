"""A call's arguments, each read as its parameter's type asks."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

from haizen.core.errors import BadInput, Cancelled, HaizenError
from haizen.core.predictor import Call, Parameter
from haizen.runtime.python.hints import Schema
from haizen.serialization.text import preview


class ArgumentReader(Protocol):
    parameter: Parameter
    schema: Schema
    holds_images: bool  # True if `read` decodes images, which can grow to a thousand times their size.

    def read(self, raw: Any) -> Any: ...


class Arguments:
    def __init__(self, readers: Mapping[str, ArgumentReader], required: Sequence[str], label: str) -> None:
        self._readers, self._required = readers, required
        self._takes = f"{label} takes: {', '.join(readers)}"
        self._with_images = {name for name, reader in readers.items() if reader.holds_images}

    def read(self, call: Call) -> list[dict[str, Any]]:
        return list(self.one_by_one(call))

    def one_by_one(self, call: Call) -> Iterator[dict[str, Any]]:
        """Images are decoded as each instance is taken. All else is checked now, before any instance runs."""
        later = self._with_images if len(call.instances) > 1 else ()
        instances = [self._read(call, position, later) for position in range(len(call.instances))]
        if not later:
            return iter(instances)
        return (each | self._read(call, position, each.keys()) for position, each in enumerate(instances))

    def _read(self, call: Call, position: int, skipped: Container[str]) -> dict[str, Any]:
        if not call.is_wanted():
            raise Cancelled("the client left")
        given = call.instances[position]
        try:
            if unknown := given.keys() - self._readers.keys():
                raise BadInput(f"there is no parameter {preview(min(unknown))}; {self._takes}")
            if missing := [name for name in self._required if name not in given]:
                raise BadInput(f"{missing[0]!r} is missing; {self._takes}")
            return {name: self._readers[name].read(raw) for name, raw in given.items() if name not in skipped}
        except HaizenError as error:
            raise error.at_instance(position, len(call.instances)) from None
