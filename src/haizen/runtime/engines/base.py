"""What an engine is. Importing an engine's module must be cheap: its library loads on first use."""

import functools
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Literal, Protocol

from haizen.core.registry import Registry
from haizen.core.tensors import Shapes, Tensors
from haizen.host.quiet import disable_telemetry

# "reference" is float32 with every graph optimisation off: what the other builds are checked against.
Precision = Literal["reference", "float32", "bfloat16", "int8"]


class Unsuited(Exception):
    """Raised when an engine cannot be exact for a graph, or a session for an input.

    The caller must have another build answer.
    """


class Session(Protocol):
    """A loaded graph.

    A session may have an `inputs` attribute with the names that it reads, which the compiler then compares
    with the model's.
    """

    def run(self, feeds: Tensors) -> Tensors:
        """Called from several threads at once. The arrays returned belong to the caller."""
        ...


class Loader(Protocol):
    # Whether a session for fixed shapes is faster than one for any shape.
    specializes: bool

    def load(
        self, graph: Path, precision: Precision, *, threads: int, streams: int, shapes: Shapes | None
    ) -> Session:
        """A session for `streams` runs at once, each on `threads` cores."""
        ...


class Variant(Loader, Protocol):
    """An engine's alternative way to run some graphs in float32. It may be faster, but takes more memory."""

    def suits(self, graph: Path, shapes: Shapes) -> bool:
        """Whether the variant is worth evaluating for this graph.

        This is called in the compiler's main process, so it must not load the engine's library.
        """
        ...


class Engine(Loader, Protocol):
    """An inference engine. Every engine reads ONNX.

    One that sets `reads_tensorflow` also reads SavedModels, GraphDefs and TFLite files. An engine may also
    have `variants`, a mapping from names to Variants. One that sets `runs_optimised_graphs` gets a
    transformer's rewritten graph, which is in opset 23 and has shapes that depend on its attention mask.
    """

    def version(self) -> str | None:
        """Returns None if the engine cannot run here. It is called at every start, so it must be quick."""
        ...

    def precisions(self) -> Sequence[Precision]:
        """The precisions that the engine can run on this machine's hardware."""
        ...

    def quantize(self, graph: Path, calibration: Sequence[Tensors], folder: Path, spared: int) -> Path:
        """Write an int8 version of an ONNX graph into `folder`, and return what `load` should get.

        The first `spared` convolutions stay in float32.
        """
        ...


ENGINES = Registry[Callable[[], Engine]]("engines")


@functools.cache
def installed_engines() -> dict[str, Engine]:
    disable_telemetry()
    engines = {name: ENGINES[name]() for name in sorted(ENGINES.names())}
    return {name: engine for name, engine in engines.items() if engine.version()}


def variants_of(engine: str) -> Mapping[str, Variant]:
    return getattr(installed_engines().get(engine), "variants", {})


def distribution_version(*names: str) -> str | None:
    for name in names:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
