"""One model to compile: take its bundle from the cache, or import it and run the strategy for its format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.cache import cached_bundle, key_of_a_build
from haizen.compiler.driver import Strategy, compile_with
from haizen.compiler.flags import refuse_picture_flags
from haizen.compiler.importers.base import Recipe, RowsSource, Source, TensorFlowSource
from haizen.core.errors import HaizenError, MissingExtra, SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.targets import Target
from haizen.core.tensors import Shapes
from haizen.host.imports import without_spinning
from haizen.host.quiet import silenced
from haizen.runtime.bundles.manifest import Manifest, read_manifest
from haizen.runtime.rows.formats import PFA
from haizen.tasks.base import TASKS


@dataclass(frozen=True)
class Compilation:
    name: str
    source: str  # As the user wrote it, for messages.
    recipe: Recipe
    spec: ModelSpec
    shapes: Sequence[Shapes]
    samples: Sequence[Path]
    target: Target | None = None

    def result(self) -> tuple[Path, Manifest, bool]:
        """Returns the bundle's folder, its manifest, and whether it is new."""
        key = key_of_a_build(self.recipe, self.spec, self.shapes, self.samples)
        folder, is_new = cached_bundle("builds", key, self._compile)
        manifest = read_manifest(folder)
        return folder, replace(manifest, model=replace(manifest.model, name=self.name)), is_new

    def strategy(self, folder: Path) -> Strategy:
        """Imports the model into `folder` and fits its task, but makes no build."""
        imported = self._imported()
        with self._naming_the_source(imported):
            return self._strategy(imported, folder)

    def _compile(self, folder: Path) -> None:
        imported = self._imported()
        with self._naming_the_source(imported):
            compile_with(self._strategy(imported, folder))

    def _imported(self) -> Source:
        spec = self.spec
        examples = TASKS[spec.task].compiler().example_shapes(spec) if spec.task else []
        with silenced(), without_spinning():
            imported = self.recipe.convert(self.shapes or examples)
        if isinstance(imported, TensorFlowSource):
            refuse_picture_flags(spec, self.source)
            if spec.task not in (None, "tensors"):
                raise SetupError(
                    f"{self.source}: {spec.task} needs ONNX or PyTorch; tf2onnx converts a TensorFlow model"
                )
        return imported

    @contextmanager
    def _naming_the_source(self, imported: Source) -> Iterator[None]:
        try:
            yield
        except HaizenError as error:
            is_named = isinstance(imported, RowsSource) and (
                isinstance(error, MissingExtra) or imported.format is PFA
            )
            raise SetupError(str(error) if is_named else f"{self.source}: {error}") from error

    def _strategy(self, imported: Source, folder: Path) -> Strategy:
        """Returns the strategy for a format.

        Each is imported lazily, since it loads its own heavy libraries.
        """
        if isinstance(imported, RowsSource):
            from haizen.compiler.rows.strategy import RowsStrategy

            return RowsStrategy(self.name, imported, self.samples, folder)
        if isinstance(imported, TensorFlowSource):
            from haizen.compiler.tensorflow.strategy import TensorFlowStrategy

            return TensorFlowStrategy(self.name, imported, self.shapes, self.spec, folder)
        from haizen.compiler.onnx.strategy import OnnxStrategy

        return OnnxStrategy(self.name, imported, self.shapes, self.spec, folder, self.target)
