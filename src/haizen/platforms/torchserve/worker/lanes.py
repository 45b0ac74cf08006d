"""Lets one worker run a built-in handler on several lanes, which share its model's weights."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haizen.platforms.torchserve.messages import HandlerSpec
from haizen.platforms.torchserve.worker.context import Context
from haizen.platforms.torchserve.worker.handlers import Handle, is_built_in


def is_thread_safe(spec: HandlerSpec, handle: Any) -> bool:
    """Whether calls of a loaded handler are proved not to affect each other.

    TorchServe never calls a handler twice at once, so that is not assumed of any Python in an archive.
    """
    if not is_built_in(spec.handler, Path(spec.folder)) or spec.manifest["model"].get("modelFile"):
        return False
    from haizen.compiler.autotune.modules.scripts import is_stateless

    return handle.__self__.device.type == "cpu" and is_stateless(handle.__self__.model)


@dataclass(frozen=True)
class LaneHandler:
    handle: Handle
    context: Context


class LaneHandlers:
    """Gives each lane its own handler and context, since those hold the batch that is running."""

    def __init__(self, handle: Any, new_context: Callable[[], Context], threads: int) -> None:
        self._handler, self._new_context = handle.__self__, new_context
        self._threads, self._this_lane = threads, threading.local()

    def for_this_lane(self, alone: bool) -> LaneHandler:
        """Also gives PyTorch all the worker's cores for a lone request, and otherwise one for each lane."""
        import torch

        # The count belongs to the calling thread. Setting it empties that thread's cache of kernels.
        if torch.get_num_threads() != (wanted := self._threads if alone else 1):
            torch.set_num_threads(wanted)
        if not hasattr(self._this_lane, "handler"):
            self._this_lane.handler = LaneHandler(copy.copy(self._handler).handle, self._new_context())
        return self._this_lane.handler  # type: ignore[no-any-return]
