"""Read a haizen, Konduit or TorchServe pipeline. This code runs in a short-lived child process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from haizen.artifacts.kinds import PIPELINE_FILE, YAML_SUFFIXES, split_python_source
from haizen.artifacts.locate import locate
from haizen.artifacts.relative import file_in
from haizen.artifacts.snapshots.guard import check_snapshot
from haizen.core.model_spec import CompileOrder
from haizen.platforms.konduit.config import is_konduits
from haizen.platforms.konduit.translation import read_konduit
from haizen.platforms.torchserve.workflow import read_workflow
from haizen.runtime.pipelines.graph import Graph, naming
from haizen.runtime.pipelines.planning import planned
from haizen.runtime.pipelines.reading import definition_in_python, read_definition
from haizen.runtime.python.prepare import note_unused_flags
from haizen.serialization.yaml_text import naming_lines, parse_yaml
from haizen.server.pipelines.step_snapshots import with_step_snapshots


def plan(order: CompileOrder) -> Graph:
    file = file_of(order)
    check_snapshot(file)
    note_unused_flags(order)
    graph = read_graph(file, order, Path(order.output, "unpacked"))
    with naming_faults_in(file):
        return planned(graph, order)


@contextlib.contextmanager
def naming_faults_in(file: Path) -> Iterator[None]:
    with naming(file.name), naming_lines(file.read_bytes() if file.suffix.lower() in YAML_SUFFIXES else b""):
        yield


def file_of(order: CompileOrder) -> Path:
    files = locate(file_in(order.source), order.spec.refresh)
    return files.path(PIPELINE_FILE if files.is_folder else files.names[0])


def read_graph(file: Path, order: CompileOrder, scratch: Path) -> Graph:
    with naming_faults_in(file):
        if file.suffix.lower() == ".war":
            graph = read_workflow(file, scratch, lambda url: url if "://" in url else str(file.parent / url))
        elif python := split_python_source(order.source):
            graph = read_definition(definition_in_python(file, python[1]), file)
        else:
            value = parse_yaml(file.read_bytes(), file.name)
            graph = read_konduit(value, file) if is_konduits(value) else read_definition(value, file)
        return with_step_snapshots(replace(graph, folder=str(file.parent)), file)
