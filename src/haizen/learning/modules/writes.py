"""PyTorch counts the writes to a tensor, except those through `.data` or to TorchScript's attributes."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.jit import _script

_watched: Counter[int] = Counter()
_epoch = 0


class _Exposed:
    """For as long as this lives."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._ids = Counter(map(id, tensors))
        _watched.update(self._ids)

    def __del__(self) -> None:
        for key in self._ids:
            _watched[key] -= self._ids[key]
            if not _watched[key]:
                del _watched[key]


def expose_those_to(tensors: Iterable[Any]) -> object:
    """Their `.data` becomes `.detach()`, which is the same but for sharing their count of writes."""
    _install()
    return _Exposed(tensors)


def script_epoch() -> int:
    """It changes whenever Python sets an attribute of any TorchScript module."""
    return _epoch


@functools.cache
def _install() -> None:
    plain = torch.Tensor.data
    torch.Tensor.data = property(
        lambda tensor: tensor.detach() if id(tensor) in _watched else plain.__get__(tensor), plain.__set__
    )
    for kind, name in (
        (_script.RecursiveScriptModule, "__setattr__"),
        (_script.OrderedDictWrapper, "__setitem__"),
        (_script.OrderedModuleDict, "__setitem__"),
    ):
        setattr(kind, name, _counting(getattr(kind, name)))


def _counting(write: Any) -> Any:
    @functools.wraps(write)
    def counted(*arguments: Any) -> None:
        global _epoch
        write(*arguments)
        _epoch += 1

    return counted


def uninstall() -> None:
    """The exporter must see PyTorch as it is."""
    if "data" in vars(torch.Tensor):
        del torch.Tensor.data
