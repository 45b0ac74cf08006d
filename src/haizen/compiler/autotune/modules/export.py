"""Exports a module as an ONNX graph. This runs in a forked copy of the worker."""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from haizen.compiler.autotune.modules import writes
from haizen.compiler.autotune.modules.calls import Arguments, LeftAlone, tensors_in
from haizen.compiler.autotune.modules.fitness import (
    DEPENDS_ON_DATA,
    Branches,
    check_it_is_repeatable,
    check_no_error_is_lost,
    check_the_operators,
)
from haizen.core.errors import MissingExtra, SetupError

_SIGNS_OF_THAT = ("data-dependent", "data dependent", "GuardOnDataDependent", ".numpy() is not supported")


def export(module: Any, forward: Callable[..., Any], calls: Sequence[Arguments], file: Path) -> None:
    """Exports the module to `file`, or raises LeftAlone. The axes on which the calls differ stay dynamic."""
    import onnx

    from haizen.compiler.importers import torch_export, torch_files

    writes.uninstall()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # The exporter fixes any axis whose example has size 1.
    example = max(calls, key=lambda call: sum(size > 1 for shape in call.shapes for size in shape)).copy()
    flat, names = _Flat(module, forward, example), list(example.feeds())
    check_it_is_repeatable(flat, example.tensors)
    check_no_error_is_lost(flat, example.tensors)
    try:
        if isinstance(module, torch.jit.ScriptModule):
            with Branches(example.tensors):
                flat(*example.tensors)
            traced = torch.jit.trace(flat, tuple(example.tensors), check_trace=False)
            shapes = [dict(zip(names, call.shapes, strict=True)) for call in calls]
            examples = dict(zip(names, example.tensors, strict=True))
            graph = torch_files.import_script_module(traced, "it", shapes, examples).graph
        elif not importlib.util.find_spec("onnxscript"):
            raise LeftAlone(str(MissingExtra("compiling it", "torch")))
        else:
            free = tuple(map(_free_axes, example.tensors, zip(*[call.shapes for call in calls], strict=True)))
            graph = torch_export.export(
                "it", flat, tuple(example.tensors), input_names=names, dynamic_shapes=(free,)
            )
    except (SetupError, RuntimeError) as error:
        is_of_data = any(
            sign in f"{error} {error.__cause__!r}" for sign in (*_SIGNS_OF_THAT, DEPENDS_ON_DATA)
        )
        raise LeftAlone(DEPENDS_ON_DATA if is_of_data else str(error).strip().splitlines()[0]) from error
    check_the_operators(graph)
    onnx.save(graph, file, save_as_external_data=True, location="weights.bin")


def _free_axes(tensor: Any, shapes: Sequence[tuple[int, ...]]) -> dict[int, Any]:
    """Returns the axes to export as dynamic. A token axis always is, whatever lengths were seen so far."""
    are_tokens = not tensor.is_floating_point() and tensor.ndim == 2
    varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return dict.fromkeys([*varying, *[1] * are_tokens], torch.export.Dim.AUTO)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, forward: Callable[..., Any], example: Arguments) -> None:
        super().__init__()
        self.training, self.inner = module.training, module
        self._forward, self._with = forward, example.with_tensors

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        call = self._with(tensors)
        return tuple(tensors_in(self._forward(*call.args, **call.kwargs)))
