"""See the writes to a weight that PyTorch does not count.

Such writes go through `.data`, to TorchScript's attributes, or through memory that is shared with other code
such as NumPy. A write to shared memory leaves no trace, so the storage is recorded as lent when it is shared.
"""

import functools
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.jit import _script

_LENDERS = ("numpy", "__dlpack__", "set_")
# PyTorch calls these itself to save or copy a tensor, and writes nothing through them.
_LENDERS_OF_POINTERS = ("data_ptr", "const_data_ptr", "untyped_storage", "storage")

_lent: "weakref.WeakSet[Any]" = weakref.WeakSet()  # The storages that have been shared outside PyTorch.
_epoch = 0


def watch(storages: Iterable[Any]) -> None:
    """Marks storages as watched.

    `.data` on their tensors then acts as `.detach()`, which differs only in sharing the tensor's write
    counter.
    """
    for each in storages:
        each.is_watched = True


def _is_watched(tensor: Any) -> bool:
    """Whether the tensor's storage is watched.

    The mark is an attribute, because a traced call that reads `.data` could not be followed into a WeakSet.
    """
    return hasattr(storage_of(tensor), "is_watched")


def lend(storage: Any) -> None:
    _lent.add(storage)


def is_any_lent(storages: set[Any]) -> bool:
    return bool(_lent) and not storages.isdisjoint(_lent)


def storage_of(tensor: Any) -> Any:
    """Returns the tensor's storage, or None if it has none, as for a sparse tensor."""
    with torch._C.DisableTorchFunction():
        try:
            return torch._C.TensorBase.untyped_storage(tensor)
        except (RuntimeError, NotImplementedError):
            return None


def script_epoch() -> int:
    """Returns a counter that grows whenever Python sets an attribute of any TorchScript module."""
    return _epoch


def _lend_those_among(values: Iterable[Any]) -> None:
    for each in values:
        if isinstance(each, torch.Tensor) and _is_watched(each):
            lend(storage_of(each))


_replaced: dict[str, Any] = {}


def install() -> None:
    if _replaced:
        return
    plain = torch.Tensor.data

    def set_data(tensor: Any, other: Any) -> None:
        plain.__set__(tensor, other)
        if other is not tensor:  # A module's `to` sets a weight to itself, if it is already in place.
            _lend_those_among([other])  # The two now share memory, but not a write counter.

    hooks: dict[str, Any] = {
        name: _lending(
            getattr(torch.Tensor, name), ("haizen.compiler.autotune.", *["torch."] * is_of_a_pointer)
        )
        for is_of_a_pointer, names in enumerate((_LENDERS, _LENDERS_OF_POINTERS))
        for name in names
        if hasattr(torch.Tensor, name)
    }
    hooks["data"] = property(
        lambda tensor: tensor.detach() if _is_watched(tensor) else plain.__get__(tensor), set_data
    )
    for name, hook in hooks.items():
        _replaced[name] = vars(torch.Tensor).get(name)
        setattr(torch.Tensor, name, hook)
    _count_the_writes_to_scripts()
    _see_the_loans_to_dlpack()


@functools.cache
def _see_the_loans_to_dlpack() -> None:
    """Hooks `to_dlpack` in every loaded module, since the handler may have imported it under any name."""
    plain = torch._C._to_dlpack
    hook = _lending(plain, ())
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            space = object.__getattribute__(module, "__dict__")  # vars() would trigger a lazy module.
            space.update({name: hook for name, value in list(space.items()) if value is plain})


@functools.cache
def _count_the_writes_to_scripts() -> None:
    for kind, name in (
        (_script.RecursiveScriptModule, "__setattr__"),
        (_script.OrderedDictWrapper, "__setitem__"),
        (_script.OrderedModuleDict, "__setitem__"),
    ):
        setattr(kind, name, _counting(getattr(kind, name)))


def _lending(method: Any, trusted: tuple[str, ...]) -> Any:
    @functools.wraps(method)
    def lending(*arguments: Any, **options: Any) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(trusted):
            _lend_those_among((*arguments, *options.values()))
        return method(*arguments, **options)

    return lending


def _counting(write: Any) -> Any:
    @functools.wraps(write)
    def counted(*arguments: Any) -> None:
        global _epoch
        write(*arguments)
        _epoch += 1

    return counted


def uninstall() -> None:
    """Removes the hooks from torch.Tensor, because the exporter must see PyTorch unmodified."""
    for name, original in _replaced.items():
        setattr(torch.Tensor, name, original) if original else delattr(torch.Tensor, name)
    _replaced.clear()
