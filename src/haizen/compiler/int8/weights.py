"""Read and write a graph's external weights one tensor at a time, so that no model is held whole."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper, numpy_helper

from haizen.core.tensors import Array
from haizen.runtime.bundles.manifest import GRAPH_FILE, WEIGHTS_FILE

_ALIGNMENT = 64
_LARGEST_INLINE = 1024  # In bytes. Shape inference reads only the constants that are in the graph's own file.


def read(tensor: onnx.TensorProto, folder: Path) -> Array:
    return numpy_helper.to_array(_copy(tensor), str(folder))


def stored(values: Array, name: str, file: Path) -> onnx.TensorProto:
    """Returns an initializer, whose values are appended to `file` if they are many."""
    tensor = numpy_helper.from_array(values, name)
    if values.nbytes > _LARGEST_INLINE:
        _move_out(tensor, file)
    return _copy(tensor)


def save(model: onnx.ModelProto, source: Path, folder: Path) -> Path:
    """Writes a graph into `folder`, with a copy of the weights that it has in `source`."""
    for graph in _graphs(model.graph):
        for tensor in filter(external_data_helper.uses_external_data, graph.initializer):
            external_data_helper.load_external_data_for_tensor(copy := _copy(tensor), str(source))
            _move_out(copy, folder / WEIGHTS_FILE)
            tensor.CopyFrom(copy)
    (folder / GRAPH_FILE).write_bytes(model.SerializeToString())
    return folder / GRAPH_FILE


def names_read(graph: onnx.GraphProto) -> Iterator[str]:
    """Yields a tensor's name for each time that it is read, also from inside a branch or a loop."""
    for each in _graphs(graph):
        yield from (output.name for output in each.output)
        yield from (name for node in each.node for name in node.input)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _copy(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """Protobuf frees memory only with a whole message, so values are loaded into a copy that is dropped."""
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    return copy


def _move_out(tensor: onnx.TensorProto, file: Path) -> None:
    with file.open("ab") as weights:
        weights.write(bytes(-weights.tell() % _ALIGNMENT))
        offset, length = weights.tell(), weights.write(tensor.raw_data)
    external_data_helper.set_external_data(tensor, file.name, offset, length)
    tensor.ClearField("raw_data")
