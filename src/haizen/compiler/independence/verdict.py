"""Decides from a graph's structure whether it keeps rows apart, for any of a bundle's formats."""

from collections.abc import Sequence
from pathlib import Path

from haizen.compiler.independence.rules import Graph, MayMixRows, check_rows_stay_apart
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import Build, Model


def why_rows_may_mix(folder: Path, model: Model, build: Build, checks: Sequence[Check]) -> str | None:
    """Returns why the build's graph may mix rows, or None if it keeps them apart."""
    path = folder / build.graph
    try:
        if build.engine == "litert":
            raise MayMixRows("TFLite's operators are not known to keep rows apart")
        graph = _signature_graph(path, model) if build.engine == "tensorflow" else _onnx_graph(path)
        check_rows_stay_apart(graph, (check.feeds for check in checks if check.expected))
    except MayMixRows as reason:
        return str(reason)
    return None


def _onnx_graph(path: Path) -> Graph:
    from haizen.compiler.independence.onnx_graph import OnnxGraph

    return OnnxGraph(path)


def _signature_graph(path: Path, model: Model) -> Graph:
    from haizen.compiler.independence.tensorflow_graph import SignatureGraph
    from haizen.runtime.engines.tensorflow import saved_model

    return SignatureGraph(saved_model(path.parent), model.graph)
