"""A sequential or a graph network as one list of steps, in the order in which DL4J stores their weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haizen.compiler.importers.dl4j.formats import CONFIGURATION
from haizen.compiler.importers.dl4j.parts import Part
from haizen.core.errors import SetupError


@dataclass(frozen=True)
class Step:
    name: str
    reads: list[str]
    parts: list[Part]  # A vertex, or a layer after any preprocessor.


@dataclass(frozen=True)
class Network:
    inputs: list[str]
    steps: list[Step]
    outputs: dict[str, str]  # Maps each output's name to the step that gives it.


@contextlib.contextmanager
def at_step(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{error} (at {name[:80]})") from None


def read_network(configuration: Any) -> Network:
    if isinstance(configuration, dict) and configuration.get("confs"):
        return _sequential(configuration["confs"], configuration.get("inputPreProcessors") or {})
    if isinstance(configuration, dict) and configuration.get("vertices"):
        return _graph(configuration)
    raise SetupError(f"{CONFIGURATION} describes no network: it has neither confs nor vertices")


def _layer_parts(conf: dict[str, Any], preprocessor: Any) -> list[Part]:
    layer = Part(conf["layer"], "layer")
    return [Part(preprocessor, "preprocessor"), layer] if preprocessor else [layer]


def _sequential(confs: list[Any], preprocessors: dict[str, Any]) -> Network:
    steps: list[Step] = []
    for position, conf in enumerate(confs):
        with at_step(name := f"layer {position}"):
            parts = _layer_parts(conf, preprocessors.get(str(position)))
        steps.append(Step(name, [steps[-1].name if steps else "input"], parts))
    return Network(["input"], steps, {"output": steps[-1].name})


def _graph(configuration: dict[str, Any]) -> Network:
    inputs, vertices = configuration["networkInputs"], configuration["vertices"]
    reads = {name: configuration["vertexInputs"][name] for name in vertices}
    known = {*inputs, *vertices}
    for name in (*(name for each in reads.values() for name in each), *configuration["networkOutputs"]):
        if name not in known:
            raise SetupError(f"{CONFIGURATION} names the vertex {name!r}, which it does not define")
    order = configuration.get("topologicalOrderStr") or _as_dl4j_sorts(inputs, reads)
    steps, done = [], set(inputs)
    for name in (name for name in order if name not in inputs):
        if name in done or not done.issuperset(reads[name]):
            raise SetupError(f"the stored order of the vertices is wrong at {name!r}")
        done.add(name)
        with at_step(name):
            vertex = Part(vertices[name], "vertex")
            is_a_layer = vertex.kind == "LayerVertex"
            parts = (
                _layer_parts(vertex.get("layerConf"), vertex.get("preProcessor")) if is_a_layer else [vertex]
            )
        steps.append(Step(name, reads[name], parts))
    if left := [name for name in vertices if name not in done]:
        raise SetupError(f"the vertex {left[0]!r} is in a cycle, or no input leads to it")
    return Network(inputs, steps, {name: name for name in configuration["networkOutputs"]})


def _as_dl4j_sorts(inputs: list[str], reads: dict[str, list[str]]) -> list[str]:
    """Orders the vertices as DL4J does, for files that store no order.

    This is Kahn's algorithm, with ties broken in the order in which Java's HashSet lists the indexes.
    """
    index = {name: position for position, name in enumerate([*inputs, *reads])}
    waiting = {name: set(sources) for name, sources in reads.items()}
    readers: dict[str, list[str]] = {name: [] for name in index}
    for name, sources in waiting.items():
        for source in sources:
            readers[source].append(name)
    order = list(inputs)
    for source in order:  # The list grows during the loop.
        buckets = 16
        while len(readers[source]) > 0.75 * buckets:
            buckets *= 2
        for name in sorted(readers[source], key=lambda name: index[name] % buckets):
            waiting[name].remove(source)
            order += [name] * (not waiting[name])
    return order
