"""An engine that runs a TensorFlow model under other tensor names, or runs only its numeric middle."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors
from haizen.runtime.engines.base import Loader, Precision, Session

Pairs = tuple[tuple[str, str], ...]


class Wiring(Struct, frozen=True):
    """Maps an engine's tensor names to the model's.

    Each pair holds the engine's name, then the name in the signature or, if there is a `rest` graph, in that
    graph.
    """

    inputs: Pairs
    outputs: Pairs
    # The GraphDef that TensorFlow runs before and after the engine, and its assertions.
    rest: str = ""
    assertions: tuple[str, ...] = ()


class _Renamed:
    def __init__(self, inner: Session, wiring: Wiring) -> None:
        self._inner, self._wiring = inner, wiring
        if (theirs := getattr(inner, "inputs", None)) is not None:
            self.inputs = {dict(wiring.inputs).get(name, name) for name in theirs}

    def run(self, feeds: Tensors) -> Tensors:
        found = self._inner.run({theirs: feeds[ours] for theirs, ours in self._wiring.inputs})
        return {ours: found[theirs] for theirs, ours in self._wiring.outputs}


class _Between:
    def __init__(self, inner: Session, before: Callable[[Tensors], Tensors], after: Callable[..., Tensors]):
        self._inner, self._before, self._after = inner, before, after

    def run(self, feeds: Tensors) -> Tensors:
        return self._after(feeds, self._inner.run(self._before(feeds)))


class Wired:
    def __init__(
        self, inner: Loader, wiring: Wiring, signature: Signature, folder: Path, model: Path
    ) -> None:
        self._inner, self._wiring, self._signature = inner, wiring, signature
        self._folder, self._model = folder, model
        self.specializes = inner.specializes and not wiring.rest
        self._ends: tuple[Callable[[Tensors], Tensors], Callable[..., Tensors]] | None = None

    def load(
        self, graph: Path, precision: Precision, *, threads: int, streams: int, shapes: Shapes | None
    ) -> Session:
        renamed = shapes and {theirs: shapes[ours] for theirs, ours in self._wiring.inputs}
        inner = self._inner.load(graph, precision, threads=threads, streams=streams, shapes=renamed)
        if not self._wiring.rest:
            return _Renamed(inner, self._wiring)
        self._ends = self._ends or self._load_the_rest()
        return _Between(inner, *self._ends)

    def _load_the_rest(self) -> tuple[Callable[[Tensors], Tensors], Callable[..., Tensors]]:
        from haizen.runtime.engines.tensorflow import library, saved_model

        wiring, inputs, outputs = self._wiring, self._signature.inputs, self._signature.outputs
        model = saved_model(self._model)
        prefix = model.add(library().compat.v1.GraphDef.FromString((self._folder / wiring.rest).read_bytes()))
        given = {spec.node: spec.name for spec in inputs}
        direct = [(theirs, given[node]) for theirs, node in wiring.inputs if node in given]
        made = {theirs: prefix + node for theirs, node in wiring.inputs if node not in given}
        fed = [prefix + node for node in given]
        head = model.function(fed, list(made.values())) if made else lambda *arrays: ()
        tail = model.function(
            fed + [prefix + node for _, node in wiring.outputs],
            [prefix + spec.node for spec in outputs],
            [prefix + node for node in wiring.assertions],
        )

        def before(feeds: Tensors) -> Tensors:
            arrays = head(*(feeds[name] for name in given.values()))
            return {theirs: feeds[name] for theirs, name in direct} | dict(zip(made, arrays, strict=True))

        def after(feeds: Tensors, middle: Tensors) -> Tensors:
            arrays = tail(*(feeds[name] for name in given.values()), *(middle[n] for n, _ in wiring.outputs))
            return {spec.name: array for spec, array in zip(outputs, arrays, strict=True)}

        return before, after
