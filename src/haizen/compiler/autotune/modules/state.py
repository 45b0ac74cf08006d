"""All that a module's answer may depend on besides its arguments, and a quick test that none has changed."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as torch_modules

from haizen.compiler.autotune.modules import aliases, scripts, writes
from haizen.compiler.autotune.modules.calls import LeftAlone
from haizen.compiler.autotune.modules.reach import Reach
from haizen.compiler.autotune.modules.snapshot import Places, Snapshot, a_few_of, values_of
from haizen.compiler.autotune.modules.tracing import Trace
from haizen.compiler.autotune.modules.walk import MAX_COMPARED_BYTES, Walk, digest_of
from haizen.core.settings import MB

_MAX_BYTES = 2000 * MB


def children_of(module: Any) -> list[Any]:
    traced = vars(module).get("_actual_script_module")
    return [child for _, child in module._modules.items()] + [traced] * (traced is not None)


def global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


class State:
    """Watches what the module holds, and also whatever its calls are later seen to read.

    Raises LeftAlone for a module that no graph could stand in for.
    """

    def __init__(self, module: Any, forward: Callable[..., Any]) -> None:
        writes.install()
        self._lock, self._snapshots = threading.Lock(), list[Snapshot]()
        self._walk = walk = Walk(module)
        walk.visit(module)
        if not scripts.is_scripted(forward):
            walk.visit(forward)
        self.tensors, self.classes, self.trainable = walk.tensors, list(walk.classes), list[Any]()
        self._own = [*walk.tensors], [*walk.arrays]
        self._structure = digest_of(walk.words)
        # The arguments are tensors, and some of a tensor's methods are written in Python.
        walk.visit(torch.Tensor)
        self._reach, self._watched_tensors = Reach(walk), 0
        self._default_type = torch.get_default_dtype()
        self._epoch, self._attributes = writes.script_epoch(), self._script_attributes()
        self._take_a_snapshot()

    @property
    def reads(self) -> dict[str, str]:
        """A digest of each global and closed-over variable that a call was seen to read."""
        return dict(self._reach.digests)

    def covers(self, trace: Trace) -> bool:
        """Returns whether all that the call read was already watched, and starts watching the rest.

        Raises LeftAlone if some of it cannot be watched.
        """
        with self._lock:
            try:
                self._reach.follow(trace)
            finally:
                was_watched = not self._walk.places and self._watched_tensors == len(self.tensors)
                if not was_watched:
                    self._take_a_snapshot()
            return was_watched

    def holds(self) -> bool:
        if self._epoch != (epoch := writes.script_epoch()):
            if not _are_alike(self._attributes, self._script_attributes()):
                return False
            self._epoch = epoch
        return torch.get_default_dtype() is self._default_type and all(map(Snapshot.holds, self._snapshots))

    def structure(self) -> str:
        return self._structure

    def weights(self) -> str:
        return digest_of([], *self._own)

    def _script_attributes(self) -> list[list[tuple[str, Any]]]:
        return list(map(scripts.attributes_of, self._walk.scripts))

    def _take_a_snapshot(self) -> None:
        places, self._walk.places = self._walk.places, Places()
        if sum(each.nbytes for each in self.tensors) > _MAX_BYTES:
            raise LeftAlone(f"its weights are over {_MAX_BYTES // MB:,} MB")
        if new := self.tensors[self._watched_tensors :]:
            self._watch(new, places)
        self._watched_tensors = len(self.tensors)
        self.trainable = [each for each in self.tensors if isinstance(each, torch.nn.Parameter)]
        self._snapshots = [*self._snapshots, Snapshot(places)]

    def _watch(self, tensors: list[Any], places: Places) -> None:
        storages = list(map(writes.storage_of, tensors))
        writes.watch(storages)
        # A tensor that shares a weight's memory may have a separate write counter, or none.
        sharing = {id(each): each for each in (*tensors, *aliases.other_tensors_on(storages))}
        places.tensors += sharing.values()
        uncounted = {writes.storage_of(each) for each in sharing.values() if each.is_inference()}
        for tensor, storage in zip(tensors, storages, strict=True):
            if storage in uncounted or storage.is_shared() or writes.is_any_lent({storage}):
                self._walk.compared_bytes += tensor.nbytes
                places.values.append(values_of(tensor))
            else:
                places.storages.append(storage)
                places.values.append(a_few_of(values_of(tensor)))
        if self._walk.compared_bytes > MAX_COMPARED_BYTES:
            raise LeftAlone(
                f"over {MAX_COMPARED_BYTES // MB} MB of its weights could change unseen, since they were "
                "made under inference_mode, or are shared with NumPy, a raw pointer or another process"
            )


def _are_alike(old: Any, new: Any) -> bool:
    """Compares TorchScript attributes: tensors by identity, and the rest by value, since those are copies."""
    if type(old) is not type(new) or isinstance(old, torch.Tensor):
        return old is new
    if isinstance(old, dict):
        return _are_alike([*old.items()], [*new.items()])
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_are_alike, old, new))
    return bool(old == new)
