"""A TensorFlow model as one ONNX graph, for a device that has no TensorFlow."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from haizen.compiler.importers.base import Imported, TensorFlowSource
from haizen.compiler.tensorflow.importing import store
from haizen.core.channels import TO_CHANNELS_LAST, fits_only_channels_last
from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors
from haizen.runtime.engines.base import Loader
from haizen.runtime.engines.litert import LiteRt
from haizen.runtime.engines.tensorflow import TensorFlow


def import_tensorflow(source: TensorFlowSource, shapes: Sequence[Shapes]) -> Imported:
    with tempfile.TemporaryDirectory() as scratch:
        stored = store(source, folder := Path(scratch))
        signature, path = stored.signatures[0], folder / stored.reference.graph
        engine: Loader = TensorFlow(signature)
        # LiteRT opens its file at the first run, after the temporary copy is gone, so it reads the source.
        if source.format == "TFLite model":
            engine, path = LiteRt(signature), source.root / source.names[0]
        session = engine.load(path, "reference", threads=1, streams=1, shapes=None)
        model = _converted(source, path, signature, folder / "graph.onnx")
    _name_as_the_signature_does(model.graph, signature)
    turned = _take_planes_where_asked(model.graph, signature, shapes)

    def original(feeds: Tensors) -> Sequence[Any]:
        theirs = {k: v.transpose(TO_CHANNELS_LAST) if k in turned else v for k, v in feeds.items()}
        answers = session.run(theirs)
        return [answers[output.name] for output in model.graph.output]

    notes = [f"{name!r} takes [N, C, H, W], as its shape was given." for name in turned]
    if others := [each.name for each in stored.signatures[1:]]:
        notes.append(f"Only the signature {signature.name!r} is in the bundle, and not: {', '.join(others)}.")
    return Imported(model, original=original, notes=(*stored.notes, *notes), framework="TensorFlow")


def _converted(source: TensorFlowSource, path: Path, signature: Signature, output: Path) -> onnx.ModelProto:
    flags: list[str | Path] = ["--saved-model", path.parent, "--signature_def", signature.name]
    if source.format == "TFLite model":
        flags = ["--tflite", path]
    elif source.format == "frozen graph":
        inputs, outputs = (",".join(s.node for s in side) for side in (signature.inputs, signature.outputs))
        flags = ["--graphdef", source.root / source.names[0], "--inputs", inputs, "--outputs", outputs]
    command = [sys.executable, "-P", "-m", "tf2onnx.convert", *flags, "--opset", "17", "--output", output]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    unsupported = [line for line in finished.stderr.splitlines() if "Unsupported ops" in line]
    if finished.returncode or unsupported:
        cause = (unsupported or finished.stderr.strip().splitlines() or ["it crashed"])[-1]
        raise SetupError(
            f"a target needs ONNX, and tf2onnx cannot convert it: {cause.split(' - ')[-1][:300]}"
        )
    return onnx.load(output)


def _name_as_the_signature_does(graph: onnx.GraphProto, signature: Signature) -> None:
    specs = (*signature.inputs, *signature.outputs)
    ends = {value.name for value in (*graph.input, *graph.output)}
    names = {spec.node: spec.name for spec in specs if spec.name not in ends}
    inner = {name for node in graph.node for name in node.output} - ends
    names |= {name: f"{name}/inner" for name in inner & set(names.values())}
    _rename(graph, names)
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
        if value.name not in {spec.name for spec in specs}:
            raise SetupError(
                f"a target needs ONNX, and tf2onnx made a graph with an unknown end: {value.name}"
            )


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _take_planes_where_asked(
    graph: onnx.GraphProto, signature: Signature, shapes: Sequence[Shapes]
) -> list[str]:
    """Makes channels-last inputs take NCHW where the given shape is NCHW, and returns their names.

    Neo is told a Keras model's shape as NCHW, and the model that it makes takes that layout.
    """
    turned = []
    for value in graph.input:
        spec = next(spec for spec in signature.inputs if spec.name == value.name)
        given = shapes[0].get(spec.name, ()) if shapes else ()
        if fits_only_channels_last(spec, given):
            _rename(graph, {spec.name: (inner := f"{spec.name}/channels_last")})
            graph.node.insert(0, helper.make_node("Transpose", [spec.name], [inner], perm=TO_CHANNELS_LAST))
            kind = value.type.tensor_type.elem_type
            value.CopyFrom(helper.make_tensor_value_info(spec.name, kind, ["batch", *given[1:]]))
            turned.append(spec.name)
    return turned
