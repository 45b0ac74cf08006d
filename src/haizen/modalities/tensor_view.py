"""Any signature, called with named tensors. `core.tensor_view` says what it then takes and gives."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from haizen.core.bare_graph import about_raw_input
from haizen.core.errors import BadInput, ModelError
from haizen.core.messages import Headers, Reply, Request
from haizen.core.predictor import Call, Chunk, Description, Signature
from haizen.core.task_schema import COUNT_OUTPUT, TaskSchema
from haizen.core.tensor_view import OUTPUT, tensor_inputs, tensor_outputs
from haizen.core.tensors import ITEM_BYTES, Array, Tensors, TensorSpec
from haizen.modalities.conversions import check_instance_count, convert, convert_each
from haizen.modalities.table.row_tensors import rows_in
from haizen.modalities.tensor.arrays import by_name, strings_array
from haizen.modalities.tensor.raw_tensors import as_bytes, dtype_of
from haizen.modalities.values import Picture, as_array, as_file, to_json
from haizen.serialization.bounds import check_as_lists
from haizen.serialization.text import decode_base64, decode_text, preview

# These headers describe the message that carried the tensors, and not the bodies inside it.
_OF_THE_CARRIER = (b"content-type", b"content-length", b"content-encoding", b"transfer-encoding")


def signature_taking(description: Description, default: Signature, names: Collection[str]) -> Signature:
    """Picks the signature that takes these names, since a task also has its companions and its bare graph."""
    if default.takes == "tensors" or _takes(default, given := set(names)):
        return default
    return next((each for each in description.signatures if _takes(each, given)), default)


def _takes(signature: Signature, names: set[str]) -> bool:
    """Whether these are the names of the signature's input tensors, or of the fields of its instances."""
    if names == {spec.name for spec in tensor_inputs(signature)}:
        return True
    return len(names) > 1 and names <= signature.schema.fields.keys()


def are_text_fields(names: Collection[str], signature: Signature) -> bool:
    """Whether these are several string fields of an instance, which may then come as a column each."""
    fields = signature.schema.fields
    return len(names) > 1 and all(fields.get(name, {}).get("type") == "string" for name in names)


def call_with(
    signature: Signature, tensors: Tensors, parameters: Mapping[str, Any], headers: Headers
) -> Call:
    """Builds a call from named tensors. They have declared their dtypes, so a wrong one is not converted."""
    if signature.takes == "arguments":
        return Call(signature, _arguments(signature, tensors, parameters), {})
    if signature.takes == "rows":
        # The rows may be `NumberRows`, which act as a list.
        return Call(signature, cast(list[Any], rows_in(tensors, signature.columns)), parameters)
    if are_text_fields(tensors, signature):
        return Call(signature, convert_each(_objects(tensors, signature), "value", signature), parameters)
    specs = tensor_inputs(signature)
    by_name(tensors, specs)
    for spec in specs:
        if spec.name in tensors and (arrived := dtype_of(tensors[spec.name])) != spec.dtype:
            refusal = BadInput(f"input {spec} got {'string' if arrived == 'object' else arrived} values")
            raise about_raw_input(refusal, arrived == "object")
    if signature.takes == "tensors":
        return Call(signature, [convert(tensors, "arrays", signature)], parameters)
    instances = convert_each(_column(specs[0].name, tensors[specs[0].name], signature), "blob", signature)
    if signature.takes == "request":
        instances = [_with_a_type(each, headers_for_bodies(headers), parameters) for each in instances]
    return Call(signature, instances, parameters)


def headers_for_bodies(headers: Headers) -> Headers:
    return [pair for pair in headers if pair[0] not in _OF_THE_CARRIER]


def _column(name: str, array: Array, signature: Signature) -> list[Any]:
    if array.size != (len(array) if array.ndim else 1) or not array.size:
        raise BadInput(
            f"input {name!r} has shape {list(array.shape)}; expected [?], one value for each instance"
        )
    check_instance_count(array.size, signature)
    return array.ravel().tolist()


def _objects(tensors: Tensors, signature: Signature) -> list[dict[str, str]]:
    columns = {}
    for name, array in tensors.items():
        if not array.dtype.hasobject:
            raise BadInput(f"input {name!r} takes strings; got {dtype_of(array)} values")
        columns[name] = [decode_text(as_bytes(each)) for each in _column(name, array, signature)]
    if len({len(column) for column in columns.values()}) > 1:
        raise BadInput("each of the inputs needs one value for each instance, but their lengths differ")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _with_a_type(request: Request, headers: Headers, parameters: Mapping[str, Any]) -> Request:
    guessed = "application/json" if request.body.lstrip()[:1] in (b"{", b"[") else "application/octet-stream"
    kind = str(parameters.get("content_type", guessed)).encode(errors="replace")
    return request._replace(headers=[*headers, (b"content-type", kind)])


def _arguments(signature: Signature, tensors: Tensors, parameters: Mapping[str, Any]) -> list[dict[str, Any]]:
    takes = {each.name: each.takes for each in signature.parameters}
    if unknown := tensors.keys() - takes.keys():
        raise BadInput(
            f"there is no input {preview(min(unknown))}; {signature.name} takes: {', '.join(takes)}"
        )
    shared = {name: value for name, value in parameters.items() if name in takes}
    if twice := shared.keys() & tensors.keys():
        raise BadInput(f"{min(twice)!r} is given twice, as an input and as a parameter")
    columns = {}
    for name, array in tensors.items():
        if takes[name] == "array":
            shared[name] = array
        elif array.dtype.hasobject:
            columns[name] = _column(name, array, signature)
        else:
            check_instance_count(len(array) if array.ndim else 1, signature)
            check_as_lists(name, array.shape)
            columns[name] = np.atleast_1d(array).tolist()
    counts = {len(column) for column in columns.values()} - {1}
    if len(counts) > 1 or 0 in counts:
        sizes = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise BadInput(f"each input needs one value for each instance, or one for all; {sizes}")
    rows = [
        shared | {name: column[position % len(column)] for name, column in columns.items()}
        for position in range(max(counts, default=1))
    ]
    return convert_each(rows, "arrays", signature)


def outputs_of(call: Call, answers: list[Any]) -> Tensors:
    gives = call.signature.gives
    if gives == "tensors":
        return answers[0]  # type: ignore[no-any-return]
    specs = tensor_outputs(call.signature)
    if call.signature.schema.outputs and not isinstance(answers[0], Picture):
        return _outputs_of_a_task(call.signature.schema, answers)
    if call.signature.outputs:
        return {specs[0].name: np.array(answers, specs[0].dtype)}
    if gives == "reply":
        return {specs[0].name: strings_array([body_of(reply) for reply in answers])}
    return _outputs_of_a_function([each.value if isinstance(each, Chunk) else each for each in answers])


def _outputs_of_a_task(schema: TaskSchema, answers: list[Any]) -> Tensors:
    specs = schema.outputs
    # An answer that is one object unless the request asks for several then gains an axis.
    if "anyOf" in schema.answer and isinstance(answers[0], list):
        return {s.name: _filled_up(s, answers, max(map(len, answers))) for s in specs}
    if schema.answer.get("type") == "object" or "anyOf" in schema.answer:
        return {s.name: np.array([each[s.name] for each in answers], s.dtype) for s in specs}
    if schema.answer.get("items", {}).get("type") != "object":
        return {specs[0].name: np.array(answers, specs[0].dtype)}
    if COUNT_OUTPUT not in specs:
        return {
            s.name: np.array([[item[s.name] for item in each] for each in answers], s.dtype) for s in specs
        }
    counts = np.array([len(each) for each in answers], np.int64)
    return {s.name: counts if s == COUNT_OUTPUT else _filled_up(s, answers, counts.max()) for s in specs}


def _filled_up(spec: TensorSpec, answers: list[Any], length: int) -> Array:
    filler = "" if spec.dtype == "object" else -1 if spec.dtype.startswith("int") else 0
    sizes = [size or 0 for size in (spec.shape or ())[2:]]
    array = np.full((len(answers), length, *sizes), filler, spec.dtype)
    for row, items in zip(array, answers, strict=True):
        if items:
            row[: len(items)] = [_as_an_element(item[spec.name]) for item in items]
    return array


def _as_an_element(field: Any) -> Any:
    """A tensor holds a file as its bytes, where JSON needs {"b64": ...}."""
    return decode_base64(field["b64"]) if isinstance(field, dict) else field


def body_of(reply: Reply) -> bytes:
    """Returns a handler's reply body. An error status raises, so that it cannot pass for a prediction."""
    if reply.status < 300:
        return reply.body
    error = ModelError(f"the handler answered {reply.status}: {reply.body[:500].decode(errors='replace')}")
    error.status = reply.status if reply.status >= 400 else 500
    raise error


def _outputs_of_a_function(answers: list[Any]) -> Tensors:
    named = [each if isinstance(each, dict) and each else {OUTPUT: each} for each in answers]
    arrays = [{name: as_array(value) for name, value in each.items()} for each in named]
    forms = [{name: a is not None and (a.shape, a.dtype.name) for name, a in each.items()} for each in arrays]
    if all(isinstance(name, str) and form and form[1] in ITEM_BYTES for name, form in forms[0].items()):
        if len(answers) == 1:
            return arrays[0]  # type: ignore[return-value]
        if all(form == forms[0] for form in forms):
            return {name: np.stack([each[name] for each in arrays]) for name in arrays[0]}  # type: ignore[misc]
    return {OUTPUT: strings_array([_as_element(answer) for answer in answers])}


def _as_element(answer: Any) -> bytes:
    if file := as_file(answer):
        return file.data
    return as_bytes(answer) if isinstance(answer, str) else to_json(answer)


def check_wanted(names: Sequence[str], offered: Collection[str]) -> None:
    for position, name in enumerate(names):
        if name not in offered:
            raise BadInput(f"there is no output {preview(name)}; the outputs are: {', '.join(offered)}")
        if name in names[:position]:
            raise BadInput(f"the output {name!r} is asked for twice")
