"""Take the dicts out of a TorchScript module, since ONNX has none.

torchvision's segmentation models pass their features in one dict, and return their scores in another.
"""

from collections.abc import Sequence
from typing import Any

import torch

_MAKERS = ("aten::dict", "prim::DictConstruct")
_ACCESSES = ("aten::_set_item", "aten::__getitem__")


class _Flattened(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        leaves = torch.utils._pytree.tree_leaves(self.module(*inputs))
        return tuple(leaf for leaf in leaves if leaf is not None)


def without_dicts(module: Any, examples: Sequence[Any]) -> Any:
    """Returns a module that gives the same tensors in order. A dict with keys that vary stays in it."""
    if "Dict(" not in str(module.inlined_graph):
        return module
    # A trace keeps the control flow of the script module that it calls.
    frozen = torch.jit.freeze(torch.jit.trace(_Flattened(module).eval(), tuple(examples), check_trace=False))
    graph = frozen.graph
    order = {node: place for place, node in enumerate(graph.nodes())}
    for node in [node for node in order if node.kind() in _MAKERS]:
        _resolve(node, order)
    return frozen


def _resolve(maker: Any, order: dict[Any, int]) -> None:
    """Replaces each read of a dict by the value last stored, if all accesses are outside any branch."""
    given, uses = list(maker.inputs()), maker.output().uses()
    is_plain = all(
        use.user in order and use.user.kind() in _ACCESSES and use.offset == 0 and _key(use.user.inputsAt(1))
        for use in uses
    )
    if not is_plain or len(given) % 2 or not all(map(_key, given[::2])):
        return
    stored = dict(zip(map(_key, given[::2]), given[1::2], strict=True))
    for access in sorted((use.user for use in uses), key=order.__getitem__):
        key = _key(access.inputsAt(1))
        if access.kind() == "aten::_set_item":
            stored[key] = access.inputsAt(2)
        else:
            access.output().replaceAllUsesWith(stored[key])
        access.destroy()
    maker.destroy()


def _key(value: Any) -> Any:
    """Returns a constant's value, and None for a value that is computed."""
    return value.toIValue()
