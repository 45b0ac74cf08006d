"""Prove that a graph can stand in for a module, and export it. This runs in a copy of the worker."""

import importlib.util
import random
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from haizen.compiler.compare import difference
from haizen.core.errors import MissingExtra, SetupError
from haizen.learning.modules import writes
from haizen.learning.modules.calls import Arguments, LeftAlone, taken_apart, tensors_in

_DEPENDS_ON_DATA = "its control flow depends on its data"
_SIGNS_OF_THAT = ("data-dependent", "data dependent", "GuardOnDataDependent", ".numpy() is not supported")


def export(module: Any, forward: Callable[..., Any], calls: Sequence[Arguments], file: Path) -> None:
    """The axes on which the calls differ stay free. Raises LeftAlone."""
    import onnx

    from haizen.compiler.importers import torch_export, torch_files

    writes.uninstall()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # The exporter fixes any axis whose example has size 1.
    example = max(calls, key=lambda call: sum(size > 1 for shape in call.shapes for size in shape)).copy()
    flat, names = _Flat(module, forward, example), list(example.feeds())
    _check_it_is_repeatable(flat, example.tensors)
    try:
        if isinstance(module, torch.jit.ScriptModule):
            with _Branches(example.tensors):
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
            sign in f"{error} {error.__cause__!r}" for sign in (*_SIGNS_OF_THAT, _DEPENDS_ON_DATA)
        )
        raise LeftAlone(_DEPENDS_ON_DATA if is_of_data else str(error).strip().splitlines()[0]) from error
    if any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in graph.graph.node):
        raise LeftAlone("it draws random numbers")
    onnx.save(graph, file, save_as_external_data=True, location="weights.bin")


def _free_axes(tensor: Any, shapes: Sequence[tuple[int, ...]]) -> dict[int, Any]:
    """Tokens come in every length, whatever the first calls had."""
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


def _check_it_is_repeatable(flat: _Flat, tensors: Sequence[Any]) -> None:
    def generators() -> tuple[Any, ...]:
        of_numpy = np.random.get_state()
        return torch.get_rng_state().tolist(), random.getstate(), of_numpy[1].tolist(), of_numpy[2:]  # type: ignore[index]

    before = generators()
    first, second = ({str(n): each for n, each in enumerate(taken_apart(flat(*tensors))[1])} for _ in "12")
    if generators() != before:
        raise LeftAlone("it draws random numbers" + "; is it in training mode?" * flat.training)
    if difference(second, first):
        raise LeftAlone("it answers the same input differently from one call to the next")


class _Branches(TorchDispatchMode):  # type: ignore[misc]
    """TorchScript's exporter keeps some branches and drops those that raise, so find them all before."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._derived = {id(each): each for each in inputs}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(id(each) in self._derived for each in pytree.tree_leaves((args, kwargs))):
            # A size that depends on values may decide a branch too. Indexing has that tag for masks.
            is_by_number = function is torch.ops.aten.index.Tensor and not any(map(_is_a_mask, args[1]))
            has_a_free_size = torch.Tag.dynamic_output_shape in function.tags and not is_by_number
            if has_a_free_size or isinstance(result, bool | int | float):
                raise RuntimeError(_DEPENDS_ON_DATA)
            self._derived |= {id(each): each for each in pytree.tree_leaves(result) if torch.is_tensor(each)}
        return result


def _is_a_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
