"""From the chosen cells of a table's row to an instance for a model."""

from collections.abc import Callable
from typing import Any

from haizen.core.errors import BadInput, SetupError
from haizen.core.modality import modality_named
from haizen.core.predictor import Signature
from haizen.modalities.json_object.fields import make_an_object
from haizen.modalities.table.cells import read_cell, read_number, read_value
from haizen.modalities.table.row_values import places_by_name, places_by_position, row_of
from haizen.serialization.text import parse_json

Make = Callable[[list[str]], Any]


def names_taken_by(signature: Signature) -> list[str]:
    names = [each.name for each in signature.inputs] + [each.name for each in signature.parameters]
    names += signature.schema.fields
    return names + [each.name for each in signature.columns if each.name and each.is_used]


class Instances:
    """Makes instances from rows, and refuses at once columns that can never fit the model.

    `names` is empty for a table with no header.
    """

    def __init__(
        self, table: str, signature: Signature, names: list[str], count: int, are_chosen: bool
    ) -> None:
        self._name, self._signature, self._count, self._are_chosen = table, signature, count, are_chosen
        self.has_decimal_commas = False
        self.make = self._shaper(names)

    def _shaper(self, names: list[str]) -> Make:
        signature, count = self._signature, self._count
        fields = signature.schema.fields
        # A single column of another name holds each whole object, as JSON.
        if make_an_object(names, signature) and (count > 1 or fields.keys() & set(names)):
            return self._object_shaper(names)
        if modality_named(signature.takes).is_one_value:
            if count > 1:
                raise SetupError(f"the model takes one {signature.takes}, and {count} columns are chosen")
            return lambda cells: cells[0]
        if signature.takes == "rows":
            return self._row_shaper(names)
        if signature.takes == "tensors":
            return self._tensor_shaper(names)
        takes = {each.name: each.takes for each in signature.parameters}
        first = signature.parameters[0].takes if takes else "value"
        if names and (set(names) <= takes.keys() or first == "object"):
            return lambda cells: {
                name: cell if takes.get(name) == "text" else self._value(cell)
                for name, cell in zip(names, cells, strict=True)
            }
        if count == 1 and takes and first != "array":
            return lambda cells: cells[0] if first == "text" else self._value(cells[0])
        return lambda cells: list(map(self._number if first == "array" else self._value, cells))

    def _object_shaper(self, names: list[str]) -> Make:
        schema = self._signature.schema.instance
        fields = schema["properties"]
        required = ["text"] if self._signature.takes == "text" else schema.get("required", ())
        # Columns that the user chose may have other names than the fields, and then count by their order.
        if self._are_chosen and self._count == len(required) and fields.keys().isdisjoint(names):
            names = list(required)
        if not set(required) <= set(names) <= fields.keys() or not names:
            raise SetupError(
                f"{self._name} needs a column named after each of the model's fields: {', '.join(fields)}. "
                "--columns chooses others, in that order, and --parameter gives a field for all the rows"
            )
        return lambda cells: {
            name: self._field(name, cell, fields[name].get("type"))
            for name, cell in zip(names, cells, strict=True)
            if cell or name in schema.get("required", ())
        }

    def _tensor_shaper(self, names: list[str]) -> Make:
        specs, count = {spec.name: spec for spec in self._signature.inputs}, self._count

        def row(name: str, cells: list[str]) -> Any:
            spec = specs[name]
            values = cells if spec.dtype == "object" else list(map(self._number, cells))
            return values[0] if len(cells) == 1 and len(spec.shape or ()) < 2 else values

        if set(names) == specs.keys():
            return lambda cells: {name: row(name, [cell]) for name, cell in zip(names, cells, strict=True)}
        if len(specs) > 1:
            raise SetupError(
                f"{self._name} needs a column named after each of the inputs: {', '.join(specs)}"
            )
        (spec,) = specs.values()
        if spec.shape and len(spec.shape) <= 2 and (*spec.shape, 1)[1] not in (None, count):
            raise SetupError(
                f"{self._name} has {count} columns, and the model takes {spec}; choose them with --columns"
            )
        return lambda cells: row(spec.name, cells)

    def _row_shaper(self, names: list[str]) -> Make:
        columns = self._signature.columns
        if not columns:
            return lambda cells: self._value(cells[0]) if len(cells) == 1 else list(map(self._value, cells))
        wanted = set(names_taken_by(self._signature))
        # Columns that the user chose may have other names than the model's, and then count by their order.
        is_by_name = columns[0].name and (set(names) & wanted or (names and not self._are_chosen))
        try:
            places = (
                places_by_name(names, columns) if is_by_name else places_by_position(self._count, columns)
            )
        except BadInput as error:
            raise SetupError(f"{self._name}: {error}") from None
        return lambda cells: list(
            row_of(
                cells, places, columns, lambda cell, column: read_cell(cell, column, self.has_decimal_commas)
            )
        )

    def _field(self, name: str, cell: str, kind: str | None) -> Any:
        if kind in ("array", "object"):
            try:
                return parse_json(cell.encode())
            except BadInput as error:
                raise BadInput(f"the cell for {name!r} must hold a JSON {kind}, and is {error}") from None
        return cell if kind == "string" else self._value(cell)

    def _number(self, cell: str) -> int | float:
        return read_number(cell, self.has_decimal_commas)

    def _value(self, cell: str) -> Any:
        return read_value(cell, self.has_decimal_commas)
