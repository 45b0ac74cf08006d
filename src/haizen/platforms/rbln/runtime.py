"""`rebel.RBLNCompiledModel` and `rebel.Runtime`, for files that are haizen bundles."""

import functools
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haizen.artifacts.kinds import is_bundle, refusal_of_a_vendors_file
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.host.files import new_file

if TYPE_CHECKING:
    from haizen.runtime.python.load import Model


class RBLNCompiledModel:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        if not self._path.is_file():
            raise FileNotFoundError(f"{path}: no such file")
        if not is_bundle(self._path):
            raise refusal_of_a_vendors_file(self._path)
        from haizen.runtime.bundles.archive import manifest_in

        stored = manifest_in(self._path, self._path.name).model
        self.graph, self.buckets = stored.graph, stored.graph_buckets

    def save(self, path: str | os.PathLike[str]) -> None:
        with new_file(Path(path)) as partial:
            shutil.copyfile(self._path, partial)

    def create_runtime(
        self, *, device: Any = 0, tensor_type: str = "np", input_info_index: int | None = None, **options: Any
    ) -> "Runtime":
        return Runtime(
            self, device=device, tensor_type=tensor_type, input_info_index=input_info_index, **options
        )

    @functools.cached_property
    def model(self) -> "Model":
        """The loaded model, which all runtimes of this compiled model share."""
        from haizen.runtime.python.load import Model, load_predictor

        return Model(load_predictor(CompileOrder(self._path.stem, ModelSpec(source=str(self._path)))))


class Runtime:
    """Runs a compiled model. `device` and the other options choose among NPUs, so they are ignored."""

    def __init__(
        self,
        path_or_compiled_model: "str | os.PathLike[str] | RBLNCompiledModel",
        device: Any = 0,
        tensor_type: str = "np",
        input_info_index: int | None = None,
        **options: Any,
    ) -> None:
        if tensor_type not in ("np", "pt"):
            raise SetupError(f'tensor_type must be "np" or "pt"; got {tensor_type!r}')
        given = path_or_compiled_model
        self._compiled = given if isinstance(given, RBLNCompiledModel) else RBLNCompiledModel(given)
        self._tensor_type, self._buckets = tensor_type, self._compiled.buckets
        if input_info_index is not None:
            if not 0 <= input_info_index < len(self._buckets):
                raise SetupError(
                    f"input_info_index is {input_info_index}, but the model was compiled with "
                    f"{len(self._buckets)} bucket(s); compile one for each batch size up to batchSize"
                )
            self._buckets = (self._buckets[input_info_index],)
        self._model = self._compiled.model
        self._warm_up()

    def _warm_up(self) -> None:
        """Runs each bucket once, so that no request has to wait for its session to load."""
        import numpy as np

        for shapes in self._buckets:
            self.run(*(np.ones(shapes[spec.name], spec.dtype) for spec in self._compiled.graph.inputs))

    def run(self, *inputs: Any, **named: Any) -> Any:
        """Returns a single output as it is, and several as a list."""
        names = [spec.name for spec in self._compiled.graph.inputs]
        feeds = dict(zip(names, inputs, strict=False)) | named
        if len(inputs) + len(named) != len(names) or feeds.keys() != set(names):
            raise TypeError(f"the model takes {', '.join(names)}; got {len(inputs) + len(named)} input(s)")
        shapes = {name: tuple(getattr(value, "shape", ())) for name, value in feeds.items()}
        if self._buckets and shapes not in self._buckets:
            raise ValueError(f"this runtime takes {' or '.join(map(str, self._buckets))}; got {shapes}")
        outputs = [each.copy() for each in self._model(feeds, signature=self._compiled.graph.name).values()]
        if self._tensor_type == "pt":
            import torch

            outputs = [torch.from_numpy(each) for each in outputs]
        return outputs[0] if len(outputs) == 1 else outputs

    __call__ = forward = run
