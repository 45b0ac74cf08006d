"""Put a model in a bundle's folder as a SavedModel or a TFLite file, and read its signatures."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from haizen.compiler.importers.base import TensorFlowSource
from haizen.core.errors import HaizenError, SetupError, one_line
from haizen.core.predictor import DEFAULT_SIGNATURE, Signature
from haizen.core.tensors import ITEM_BYTES, Tensors, TensorSpec
from haizen.runtime.bundles.manifest import SOURCE_FOLDER, Build
from haizen.runtime.engines.litert import interpreter_for
from haizen.runtime.engines.tensorflow import library, saved_model

_NO_ANSWERS = ("NoOp", "Const", "Assert", "Placeholder", "PlaceholderWithDefault")


@dataclass
class Stored:
    reference: Build
    signatures: list[Signature]  # The default comes first.
    notes: list[str] = field(default_factory=list)
    # For a Keras model: its own answers, which the export is checked against.
    original: Callable[[Tensors], Any] | None = None


class _Unservable(Exception):
    pass


def store(source: TensorFlowSource, folder: Path) -> Stored:
    try:
        (folder / SOURCE_FOLDER).mkdir()
        stored = _STORE[source.format](source, folder / SOURCE_FOLDER)
    except HaizenError:
        raise
    except Exception as error:
        cause = one_line(error).replace(str(folder / SOURCE_FOLDER), ".")
        raise SetupError(
            f"the {source.format} is incomplete, corrupt or cannot be loaded: {cause}"
        ) from error
    if not stored.signatures:
        why = " ".join(stored.notes) or "Save it with signatures={'serving_default': ...}"
        raise SetupError(f"the {source.format} has no signature to serve. {why}")
    stored.signatures.sort(key=lambda signature: (signature.name != DEFAULT_SIGNATURE, signature.name))
    return stored


def _saved_model(source: TensorFlowSource, folder: Path) -> Stored:
    for name in source.names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.root / name, folder / name)
    return _read_saved_model(folder, source.names[0], has_loose_shapes=True)


def _frozen_graph(source: TensorFlowSource, folder: Path) -> Stored:
    """Stores a frozen graph as a SavedModel. Its placeholders are inputs, and unread tensors are outputs."""
    tf = library()
    from tensorflow.core.protobuf import saved_model_pb2

    graph_def = tf.compat.v1.GraphDef.FromString((source.root / source.names[0]).read_bytes())
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    operations = graph.get_operations()
    if any(each.type in ("VariableV2", "VarHandleOp") for each in operations):
        raise SetupError("the graph is not frozen: it has variables and no values for them")
    read = {t.op for each in operations for t in each.inputs} | {
        c for o in operations for c in o.control_inputs
    }
    ends = [each for each in operations if each not in read and each.type not in _NO_ANSWERS]
    inputs = [each.outputs[0] for each in operations if each.type == "Placeholder"]
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add(graph_def=graph_def)
    meta_graph.meta_info_def.tags.append("serve")
    definition = meta_graph.signature_def[DEFAULT_SIGNATURE]
    for side, tensors in (
        (definition.inputs, [tensor for tensor in inputs if tensor.op in read]),
        (definition.outputs, [tensor for each in ends for tensor in each.outputs]),
    ):
        for tensor in tensors:
            info = side[tensor.name.removesuffix(":0")]
            info.name, info.dtype = tensor.name, tensor.dtype.as_datatype_enum
            info.tensor_shape.CopyFrom(tensor.shape.as_proto())
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    return _read_saved_model(folder, "saved_model.pb", has_loose_shapes=False)


def _keras_model(source: TensorFlowSource, folder: Path) -> Stored:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    tf = library()
    import keras

    path = source.root / source.names[0]
    with path.open("rb") as file:  # Keras chooses its reader by the file's suffix.
        link = folder / ("source.keras" if file.read(2) == b"PK" else "source.h5")
    shutil.copyfile(path, link)
    try:
        model = keras.models.load_model(link, compile=False, safe_mode=True)
    except Exception as error:
        cause = one_line(error).replace(str(link), path.name)
        raise SetupError(
            f"Keras cannot load it: {cause}. A model with custom layers or Lambda code, or a file of weights "
            "alone, must be exported where it loads: model.export(folder)"
        ) from error
    link.unlink()
    names = [each.name for each in model.inputs]
    specs = [tf.TensorSpec(each.shape, each.dtype, each.name) for each in model.inputs]
    structure = getattr(model, "input", None) if len(names) > 1 else model.inputs[0]

    def answer(*inputs: Any) -> dict[str, Any]:
        given = model(keras.tree.pack_sequence_as(structure, inputs), training=False)
        if isinstance(given, dict):
            return given
        flat = keras.tree.flatten(given)
        labels = getattr(model, "output_names", None) or [model.layers[-1].name]
        is_named = len(set(labels)) == len(flat)
        return dict(zip(labels if is_named else (f"output_{n}" for n in range(len(flat))), flat, strict=True))

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(DEFAULT_SIGNATURE, answer, specs)
    archive.write_out(str(folder), verbose=False)
    stored = _read_saved_model(folder, "saved_model.pb", has_loose_shapes=False)
    keys = [spec.name for spec in stored.signatures[0].inputs] if stored.signatures else []
    if set(keys) == set(names):
        stored.original = lambda feeds: answer(*(tf.constant(feeds[name]) for name in names))
    return stored


def _read_saved_model(folder: Path, graph: str, has_loose_shapes: bool) -> Stored:
    model = saved_model(folder)
    for asset in model.meta_graph.asset_file_def:
        if not (folder / "assets" / asset.filename).exists():
            raise SetupError(f"the SavedModel is incomplete: it has no assets/{asset.filename}")
    stored = Stored(Build("tensorflow", "reference", f"{SOURCE_FOLDER}/{graph}"), [])
    for name, definition in model.meta_graph.signature_def.items():
        if name.startswith("__saved_model_"):
            continue
        try:
            inputs, outputs = (
                tuple(_spec(key, side[key], model.graph, key in optional) for key in sorted(side))
                for side, optional in ((definition.inputs, definition.defaults), (definition.outputs, ()))
            )
        except _Unservable as reason:
            stored.notes.append(f"The signature {name!r} is left out: {reason}.")
        else:
            stored.signatures.append(
                Signature(
                    name, "tensors", "tensors", inputs, outputs, (), definition.method_name, has_loose_shapes
                )
            )
    return stored


def _spec(key: str, info: Any, graph: Any, is_optional: bool) -> TensorSpec:
    if not info.name:
        raise _Unservable(f"{key!r} is a sparse or ragged tensor")
    tensor = graph.get_tensor_by_name(info.name if ":" in info.name else f"{info.name}:0")
    dtype = tensor.dtype.base_dtype.name  # An old signature may declare the wrong dtype.
    shape = None if info.tensor_shape.unknown_rank else [each.size for each in info.tensor_shape.dim]
    is_declared = info.HasField("tensor_shape")
    return _checked_spec(key, dtype, shape if is_declared else None, tensor.name, is_optional)


def _checked_spec(
    key: str, dtype: str, shape: list[int] | None, node: str, is_optional: bool = False
) -> TensorSpec:
    if dtype != "string" and dtype not in ITEM_BYTES:
        raise _Unservable(f"{key!r} is {dtype}, which no request or reply can hold")
    sizes = None if shape is None else tuple(int(size) if size >= 0 else None for size in shape)
    is_string = dtype == "string"
    return TensorSpec(key, "object" if is_string else dtype, sizes, is_string, is_optional, node)


def _tflite_model(source: TensorFlowSource, folder: Path) -> Stored:
    shutil.copyfile(source.root / source.names[0], path := folder / "model.tflite")
    interpreter = interpreter_for(path)
    sides: dict[str, tuple[Any, ...]] = {}
    for name in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(name)
        sides[name] = runner.get_input_details(), runner.get_output_details()
    if not sides:
        interpreter.allocate_tensors()
        details = interpreter.get_input_details(), interpreter.get_output_details()
        sides[DEFAULT_SIGNATURE] = tuple({each["name"]: each for each in side} for side in details)
    stored = Stored(Build("litert", "reference", f"{SOURCE_FOLDER}/{path.name}"), [])
    for name, (inputs, outputs) in sides.items():
        try:
            specs = [tuple(_tflite_spec(*each) for each in side.items()) for side in (inputs, outputs)]
        except _Unservable as reason:
            stored.notes.append(f"The signature {name!r} is left out: {reason}.")
        else:
            stored.signatures.append(Signature(name, "tensors", "tensors", specs[0], specs[1]))
        for key, each in (inputs | outputs).items():
            scale, zero = each["quantization"]
            if scale:
                stored.notes.append(f"{key!r} is quantised: a number n stands for (n - {zero}) * {scale:g}.")
    return stored


def _tflite_spec(key: str, details: dict[str, Any]) -> TensorSpec:
    dtype = np.dtype(details["dtype"])
    name = "string" if dtype.kind in "SO" else dtype.name
    return _checked_spec(key, name, list(details["shape_signature"]), details["name"])


_STORE = {
    "SavedModel": _saved_model,
    "frozen graph": _frozen_graph,
    "Keras model": _keras_model,
    "TFLite model": _tflite_model,
}
