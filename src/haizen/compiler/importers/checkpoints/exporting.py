"""Export a network whose file does not record the shapes of its inputs."""

from collections.abc import Sequence
from typing import Any

import torch

from haizen.compiler.importers.base import Imported, guess_note, varying_axes
from haizen.compiler.importers.checkpoints.sizes import Size
from haizen.compiler.importers.torch_export import answers_of, export
from haizen.compiler.importers.torch_files import runnable_examples
from haizen.core.errors import SetupError
from haizen.core.tensors import Shapes

_NEEDS_SHAPES = (
    "the file does not record its inputs' shapes; give them in order, "
    """as in --input-shapes '{"x": [1, 3, 224, 224]}'"""
)
_SIDE, _OTHER_SIDES = 224, (192, 256)


def import_network(model: Any, source: str, shapes: Sequence[Shapes], size: Size | None) -> Imported:
    """`size` is the library's own for the network, which applies unless the user gives `shapes`."""
    also_free = (2, 3) if is_a_segmenter(model) else ()
    model = _Segmenter(model).eval() if is_a_segmenter(model) else model
    given = list(shapes) or [_guessed_shapes(model, source, size)]
    one = runnable_examples(model, given[0], source, None if shapes else _NEEDS_SHAPES)
    # The exporter fixes any axis whose example has size 1.
    two = [torch.cat([each] * 2) if each.shape[:1] == (1,) else each for each in one.values()]
    examples = two if _runs(model, *two) else list(one.values())
    free = tuple(
        dict.fromkeys((0, *also_free, *varying_axes(given, name)), torch.export.Dim.AUTO) for name in given[0]
    )
    original = answers_of(model)
    count = len(original({name: each.numpy() for name, each in one.items()}))
    outputs = ["output"] if count == 1 else [f"output_{position}" for position in range(count)]
    graph = export(
        source,
        _Positional(model).eval(),
        tuple(examples),
        input_names=list(one),
        output_names=outputs,
        dynamic_shapes=(free,),
    )
    if shapes:
        return Imported(graph, original=original)
    (shape,) = given[0].values()
    if size:
        note = f"Its library runs this network at {size[0]}x{size[1]}; --input-shapes sets another size."
        return Imported(graph, original=original, notes=(note,))
    # A network that runs at no other size has shown which is its own.
    if len(shape) == 2 or not any(_runs(model, torch.ones(*shape[:2], side, side)) for side in _OTHER_SIDES):
        return Imported(graph, original=original)
    return Imported(graph, original=original, notes=(guess_note(shape),), is_shape_guessed=True)


def is_a_segmenter(model: Any) -> bool:
    return type(model).__module__.startswith("torchvision.models.segmentation")


def _guessed_shapes(model: Any, source: str, size: Size | None) -> Shapes:
    first = next(
        (each for each in model.modules() if isinstance(each, torch.nn.Conv2d | torch.nn.Linear)), None
    )
    if isinstance(first, torch.nn.Conv2d):
        return {"input": (1, first.in_channels, *(size or (_SIDE, _SIDE)))}
    if first is None or first.weight is not next(model.parameters()):
        raise SetupError(f"{source}: {_NEEDS_SHAPES}")
    return {"input": (1, first.in_features)}


def _runs(model: Any, *inputs: Any) -> bool:
    try:
        with torch.no_grad():
            model(*inputs)
    except Exception:
        return False
    return True


class _Positional(torch.nn.Module):  # type: ignore[misc]
    """Hides the optional parameters of a `forward`, for which the exporter would want shapes too."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)


class _Segmenter(_Positional):
    """Leaves out the auxiliary output of torchvision's segmenters, which serves only in training."""

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)["out"]
