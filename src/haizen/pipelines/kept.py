"""In a pipeline's copy, the steps whose files lay outside its folder. Each has a copy of its own."""

from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from haizen.core.errors import SetupError
from haizen.core.specs import Spec
from haizen.pipelines.graph import Graph
from haizen.serving.records import Kept

_FORMAT = 1
_INDEX = "index.json"


class _Index(Struct):
    format: int
    steps: dict[str, Kept]


def folder_of_steps(file: Path) -> Path:
    return file.with_name(f"{file.name}.steps")


def write_index(file: Path, steps: dict[str, Kept]) -> None:
    (folder_of_steps(file) / _INDEX).write_bytes(msgspec.json.encode(_Index(_FORMAT, steps)))


def with_kept_steps(graph: Graph, file: Path) -> Graph:
    folder = folder_of_steps(file)
    if not (folder / _INDEX).is_file():
        return graph
    stored = msgspec.json.decode((folder / _INDEX).read_bytes())
    if stored["format"] > _FORMAT:
        raise SetupError("this copy of it was made by a newer haizen")
    steps, nodes = msgspec.convert(stored, _Index).steps, []
    for node in graph.nodes:
        if kept := steps.get(node.name):
            spec = Spec.of(kept.order(node.name, folder))
            workers = {"min_workers": node.step.min_workers, "max_workers": node.step.max_workers}
            node = replace(node, step=replace(node.step, **asdict(spec) | workers))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
