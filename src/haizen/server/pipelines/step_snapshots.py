"""Index the steps whose files lay outside a pipeline's folder. Each gets its own nested snapshot."""

from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from haizen.core.errors import SetupError
from haizen.runtime.pipelines.graph import Graph
from haizen.server.state.records import Snapshot

_FORMAT = 1
SUFFIX = ".steps"
_INDEX = "index.json"


class _Index(Struct):
    format: int
    steps: dict[str, Snapshot]
    # Each step's import paths. Those inside the pipeline's folder are relative.
    import_paths: dict[str, list[str]]


def folder_of_steps(file: Path) -> Path:
    return file.with_name(f"{file.name}{SUFFIX}")


def write_index(file: Path, steps: dict[str, Snapshot], graph: Graph, original_folder: Path) -> None:
    def moved(path: Path) -> str:
        return str(path.relative_to(original_folder) if path.is_relative_to(original_folder) else path)

    paths = {node.name: [moved(Path(each)) for each in node.import_paths] for node in graph.nodes}
    folder_of_steps(file).mkdir(exist_ok=True)
    (folder_of_steps(file) / _INDEX).write_bytes(msgspec.json.encode(_Index(_FORMAT, steps, paths)))


def with_step_snapshots(graph: Graph, file: Path) -> Graph:
    folder = folder_of_steps(file)
    if not (folder / _INDEX).is_file():
        return graph
    stored = msgspec.json.decode((folder / _INDEX).read_bytes())
    if stored["format"] > _FORMAT:
        raise SetupError("this copy of it was made by a newer haizen")
    index, nodes = msgspec.convert(stored, _Index), []
    for node in graph.nodes:
        if kept := index.steps.get(node.name):
            spec = kept.order(node.name, folder).spec
            workers = {"min_workers": node.step.min_workers, "max_workers": node.step.max_workers}
            node = replace(node, step=replace(node.step, **asdict(spec) | workers))
        paths = tuple(str(file.parent / each) for each in index.import_paths.get(node.name, ()))
        nodes.append(replace(node, import_paths=paths))
    return replace(graph, nodes=tuple(nodes))
