"""See what a handler does with a module's outputs. If it only ranks one, int8 must keep its top class."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from haizen.core.settings import MAX_CONCURRENCY, AgreeOn

_RANKS = {"softmax", "log_softmax", "argmax", "max", "topk", "sort", "argsort"}
_PASSES_ON = {
    "__get__", "__getitem__", "clone", "contiguous", "cpu", "detach", "double", "float", "reshape", "squeeze",
    "to", "unsqueeze", "view", "flatten",
}  # fmt: skip
_READS_NO_VALUE = {"__get__", "__len__", "dim", "size", "numel", "is_floating_point"}
# The outputs of this many calls are followed. A handler that calls its module on another thread has none that
# can be, so it is given up once every lane has had its chance.
_CALLS_FOLLOWED, _MOST_CALLS = 2, 2 + MAX_CONCURRENCY

_open: "weakref.WeakSet[Uses]" = weakref.WeakSet()
_thread = threading.local()


class Uses:
    """Records, by name, which of one graph's outputs the handler only ranks and which it reads."""

    def __init__(self) -> None:
        self.ranked: set[str] = set()
        self.read: set[str] = set()
        self.followers: set[UseTracker] = set()  # The batches that may still use a followed output.
        self._calls = self._followed = 0
        _open.add(self)

    def follow(self, outputs: Mapping[str, Any]) -> dict[str, AgreeOn] | None:
        """Tracks one answer's tensors. Call it with each answer until it returns the agreement to require."""
        self._calls += 1
        if self._followed >= _CALLS_FOLLOWED or self._calls > _MOST_CALLS:
            _open.discard(self)
            return None if self.followers else dict.fromkeys(sorted(self.ranked - self.read), "top-1")
        if follower := getattr(_thread, "follower", None):
            self.followers.add(follower)
            self._followed += 1
            follower.tensors.update({id(each): (each, self, name) for name, each in outputs.items()})
        return None


def is_wanted() -> bool:
    return bool(_open)


class UseTracker(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Observes the operations on tracked outputs, for one batch and on that batch's thread only."""

    def __enter__(self) -> Any:
        self.tensors: dict[int, tuple[Any, Uses, str]] = {}
        _thread.follower = self
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        _thread.follower = None
        for _, uses, _ in self.tensors.values():
            uses.followers.discard(self)
        super().__exit__(*error)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [part for each in args for part in (each if isinstance(each, list | tuple) else [each])]
        for tensor, uses, name in filter(None, map(self.tensors.get, map(id, given))):
            verb = getattr(function, "__name__", "")
            keeps_classes = isinstance(result, torch.Tensor) and result.shape[-1:] == tensor.shape[-1:]
            if verb in _PASSES_ON and keeps_classes:
                self.tensors[id(result)] = result, uses, name
            elif verb in _RANKS and _is_along_the_last_axis(verb, tensor, args, kwargs or {}):
                uses.ranked.add(name)
            elif verb not in _READS_NO_VALUE or isinstance(result, torch.Tensor):
                uses.read.add(name)
        return result


def _is_along_the_last_axis(verb: str, tensor: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    place = 2 if verb == "topk" else 1
    axis = kwargs.get("dim", kwargs.get("axis", args[place] if len(args) > place else None))
    if kwargs.get("largest") is False or not tensor.ndim:
        return False
    if axis is None:
        return verb in ("topk", "sort", "argsort") or (verb != "max" and tensor.numel() == tensor.shape[-1])
    return isinstance(axis, int) and axis in (-1, tensor.ndim - 1)
