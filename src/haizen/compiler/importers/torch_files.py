"""TorchScript and torch.export files."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from haizen.compiler.importers.base import Imported, guess_note, varying_axes
from haizen.compiler.importers.script_dicts import without_dicts
from haizen.compiler.importers.torch_export import answers_of, export, export_error
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes, Tensors

_NEEDS_SHAPES = (
    "TorchScript does not record its inputs' shapes; give them in order, "
    """as in --input-shapes '{"x": [1, 3, 224, 224]}'"""
)


def import_exported(path: Path, source: str, shapes: Sequence[Shapes]) -> Imported:
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise _unreadable(source, error) from error
    module = program.module()

    def call(*tensors: Any) -> Any:
        arguments, keywords = torch.utils._pytree.tree_unflatten(tensors, program.call_spec.in_spec)
        return module(*arguments, **keywords)

    return Imported(export(source, program), original=answers_of(call))


def import_torchscript(path: Path, source: str, shapes: Sequence[Shapes]) -> Imported:
    try:
        module = torch.jit.load(str(path), map_location="cpu").eval()
    except Exception as error:
        raise _unreadable(source, error) from error
    given = list(shapes) or [_guess_shapes(module, source)]
    examples = runnable_examples(module, given[0], source, None if shapes else _NEEDS_SHAPES)
    guess = guess_note(next(iter(given[0].values())))
    imported = import_script_module(module, source, given, examples, may_drop_dicts=True)
    return imported if shapes else replace(imported, notes=(guess,), is_shape_guessed=True)


def import_script_module(
    module: Any, source: str, given: Sequence[Shapes], examples: dict[str, Any], may_drop_dicts: bool = False
) -> Imported:
    original = answers_of(module)
    count = len(original({name: example.numpy() for name, example in examples.items()}))
    names = ["output"] if count == 1 else [f"output_{position}" for position in range(count)]
    # The batch axis stays free, and so does any axis on which the user's shapes differ.
    free = {
        name: sorted({0, *varying_axes(given, name)}) if shape else [] for name, shape in given[0].items()
    }
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder) / "graph.onnx"
        try:
            torch.onnx.export(
                without_dicts(module, list(examples.values())) if may_drop_dicts else module,
                tuple(examples.values()),
                str(exported),
                dynamo=False,  # The newer exporter does not read TorchScript.
                input_names=list(examples),
                output_names=names,
                dynamic_axes=free,
                opset_version=17,
            )
        except Exception as error:
            raise export_error(source, error) from error
        graph = onnx.load(exported)
    for output in graph.graph.output:
        for axis in output.type.tensor_type.shape.dim:
            # The exporter writes the example's output sizes, which may be wrong for other inputs.
            axis.Clear()

    def by_name(feeds: Tensors) -> Sequence[Any]:
        # The exporter drops inputs that the model ignores, but the module still expects them.
        return original({name: feeds.get(name, example.numpy()) for name, example in examples.items()})

    return Imported(graph, original=by_name)


def _unreadable(source: str, error: Exception) -> SetupError:
    return SetupError(f"{source} is corrupt, or from another version of PyTorch: {one_line(error)}")


def _guess_shapes(module: Any, source: str) -> Shapes:
    """Guesses the input's shape from the first layer's weights, for a model with one input."""
    arguments = [argument.name for argument in module.forward.schema.arguments[1:]]
    first = next(iter(module.parameters()), None)
    if len(arguments) != 1 or first is None or first.ndim not in (2, 4):
        raise SetupError(f"{source}: {_NEEDS_SHAPES}")
    return {arguments[0]: (1, first.shape[1], 224, 224) if first.ndim == 4 else (1, first.shape[1])}


def runnable_examples(module: Any, shapes: Shapes, source: str, if_guessed: str | None) -> dict[str, Any]:
    """Returns example inputs that the module runs on. For guessed shapes, `if_guessed` is the advice.

    The file does not record input types, so this tries the weights' dtype and then int64, for token ids.
    """
    weights = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    failures = []
    for dtype in (weights,) if if_guessed else (weights, torch.int64):
        examples = {name: torch.ones(shape, dtype=dtype) for name, shape in shapes.items()}
        try:
            with torch.no_grad():
                module(*examples.values())
        except Exception as error:
            failures.append((str(error).strip() or repr(error)).splitlines()[-1])
        else:
            return examples
    problem = f"it does not run on the given --input-shapes: {failures[0]}"
    if if_guessed:
        problem = f"{if_guessed}. It fails on {list(next(iter(shapes.values())))}: {failures[0][:160]}"
    raise SetupError(f"{source}: {problem}")
