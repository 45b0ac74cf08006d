"""The bodies of POST /OUTPUT/INPUT. The request's query holds that path."""

import functools
import re
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import Request, Result, header
from haizen.core.predictor import Call, Description, Signature
from haizen.core.settings import MAX_INSTANCES
from haizen.core.tensors import Array
from haizen.modalities.conversions import convert
from haizen.modalities.tensor.nd4j import read_nd4j
from haizen.modalities.tensor.numpy_files import read_numpy
from haizen.platforms.konduit import common
from haizen.platforms.konduit.worker import arrow
from haizen.platforms.konduit.worker.replies import Wanted, encode
from haizen.runtime.codec import Encode, codec_named
from haizen.serialization.bodies import check_instances, is_multipart
from haizen.serialization.bounds import check_count
from haizen.serialization.instances import each_instance
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.multipart import parse_multipart
from haizen.serialization.text import preview

_NUMBERED = re.compile(r"(.*)\[([0-9]{1,9})\]")
Row = dict[str, Any]


class KonduitCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        signature, (asked, form) = description.signatures[0], request.query.decode().split("/")
        if signature.takes == "request":
            return codec_named("native").decode(request._replace(query=b""), description)
        rows = _json_rows(request.body) if form == "json" else _rows_in_files(request, form, signature)
        check_count(len(rows), MAX_INSTANCES, "rows")
        config = description.schemas.get(common.CONFIG_KEY, {})
        if asked in common.OUTPUT_FORMATS:
            kind = config.get("servingConfig", {}).get("predictionType", "raw").lower()
        else:
            kind, asked = asked, "json" if form == "json" else common.usual_format(description)
        last = config["steps"][-1] if config else {}
        name = last["outputNames"][0] if last.get("@type") == "PythonStep" else None
        instances = _instances(rows, signature, form == "arrow")
        _refuse_arrays_for_objects(instances, description)
        return Call(signature, instances, {}), functools.partial(encode, Wanted(asked, kind, name))

    def encode_error(self, error: HaizenError) -> Result:
        return common.error_reply(error)


def _json_rows(body: bytes) -> list[Row]:
    value = parse_body(body)
    check_instances(rows := value if isinstance(value, list) else [value])
    for row in rows:
        if not isinstance(row, dict):
            raise BadInput(f"expected an object keyed by column, or a list of those; got {preview(row)}")
    return rows


def _rows_in_files(request: Request, form: str, signature: Signature) -> list[Row]:
    """Reads one file for each input. NAME[0], NAME[1] and so on make several rows."""
    content_type = header(request.headers, b"content-type")
    files = [(common.DEFAULT, request.body)]
    if is_multipart(request.body, content_type.lower()):
        files = [(part.name, part.data) for part in parse_multipart(request.body, content_type)]
    if not files or not request.body:
        raise BadInput("the body holds no file; send one for each input, as multipart form data")
    if form == "arrow":
        tables = [arrow.read_rows(data) for _, data in files]
        check_instances(rows := tables[0])
        if len(tables) > 1:
            raise BadInput(f"send one Arrow table, with a column for each input; got {len(tables)}")
        return rows
    numbered: dict[int, Row] = {}
    for given, data in files:
        name, number = found.groups() if (found := _NUMBERED.fullmatch(given)) else (given, "0")
        if name in (row := numbered.setdefault(int(number), {})):
            raise BadInput(f"{preview(given)} is given twice")
        try:
            row[name] = _image(data, signature) if form == "image" else _READERS[form](data)
        except BadInput as error:
            raise BadInput(f"{preview(given)}: {error}") from None
    return [numbered[number] for number in sorted(numbered)]


_READERS = {"numpy": read_numpy, "nd4j": read_nd4j}


def _image(data: bytes, signature: Signature) -> bytes | Array:
    """Gives a model that takes an array DataVec's layout: [1, 3, height, width], BGR, from 0 to 255."""
    from haizen.modalities.image.decode import ImageFile

    if signature.takes != "tensors" and all(each.takes != "array" for each in signature.parameters):
        return data
    return np.asarray(ImageFile(data).upright()).transpose(2, 0, 1)[None, ::-1].astype(np.float32, order="C")


def _instances(rows: list[Row], signature: Signature, is_a_table: bool) -> list[Any]:
    names = [each.name for each in signature.parameters] or [spec.name for spec in signature.inputs]
    takes_a_matrix = signature.takes == "tensors" or [each.takes for each in signature.parameters] == [
        "array"
    ]
    # Only a table can become a matrix, since its columns have an order and an object's keys do not.
    if is_a_table and takes_a_matrix and len(names) == 1 and names[0] not in rows[0]:
        rows = [{names[0]: [list(row.values()) for row in rows]}]
    return each_instance(rows, lambda row: _instance(row, names, signature))


def _refuse_arrays_for_objects(instances: list[Any], description: Description) -> None:
    """Refuses an array for a structured parameter. An untyped one is "object" too, but may take arrays."""
    schemas = description.schemas.get("parameters", {})
    for each in description.signatures[0].parameters:
        has_fields = each.takes == "object" and schemas.get(each.name, {}).keys() & {"$ref", "type", "anyOf"}
        if has_fields and any(isinstance(given.get(each.name), np.ndarray) for given in instances):
            raise BadInput(f"{each.name!r} takes an object, and got an array; send it as JSON")


def _instance(row: Row, names: list[str], signature: Signature) -> Any:
    value: Any = row
    if len(row) == 1 and not row.keys() <= set(names):
        ((name, only),) = row.items()
        # Konduit names a step's only input apart from its variable, usually "default".
        if name == common.DEFAULT or isinstance(only, bytes | np.ndarray):
            value = {names[0]: only} if names and signature.takes in ("arguments", "tensors") else only
    if signature.takes == "arguments" and value.keys() <= set(names):
        return value
    if signature.takes == "image" and isinstance(value, np.ndarray):
        raise BadInput("this model takes an image file; send it to /raw/image")
    return convert(value, "blob" if isinstance(value, bytes) else "value", signature)
