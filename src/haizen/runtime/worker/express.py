"""The express lane, on which short requests pass while a compiled model's other lanes run long ones.

Only a worker can tell a long request, since the front reads no body. It hands one back unanswered if it came
to the express lane, or in a batch with a short one. Users' code has no such lane, as it need not be
thread-safe.
"""

import threading
import time

from haizen.core.modality import modality_named
from haizen.core.predictor import Call, Description

_MOST_SHORT_INSTANCES = 4  # A request is also short if it fits in one batch.
_LONGEST_PAUSE_SECONDS = 0.1


class Express:
    """The state that a worker's lanes share so that long requests yield to short ones."""

    def __init__(self, description: Description) -> None:
        self.long_bytes = description.long_bytes or modality_named(description.signatures[0].takes).long_bytes
        self._most_instances = max(description.max_batch, _MOST_SHORT_INSTANCES)
        self._batch_bytes = description.batch_bytes
        self.is_idle = threading.Event()
        self.is_idle.set()
        self._giving_way = threading.Lock()
        self._next_pause = 0.0

    def is_long(self, call: Call, size: int) -> bool:
        """`size` is that of the request's body."""
        count, most = len(call.instances), self._most_instances
        # A model of text has a large batch for the sake of short texts, and a few long ones fill it too.
        if self._batch_bytes and size > self._batch_bytes:
            most = _MOST_SHORT_INSTANCES
        if call.signature.schema.instance:
            # Each item of a list, such as a document to rerank, is one row for the model to run.
            fields = (field for each in call.instances if isinstance(each, dict) for field in each.values())
            rows = sum(len(field) for field in fields if isinstance(field, list))
            # Each row repeats the instance's text, so the body says little of their size.
            if rows > (_MOST_SHORT_INSTANCES if self._batch_bytes else most):
                return True
        return count > most

    def give_way(self) -> None:
        """Pauses a long request between two pieces, for at most half of its time.

        The pause frees a core, the GIL, and any lock around the model. None of those is shared fairly with a
        waiting thread.
        """
        if self.is_idle.is_set() or (start := time.monotonic()) < self._next_pause:
            return
        # Only one long request pauses at a time, since the express lane needs only one core.
        if self._giving_way.acquire(blocking=False):
            self.is_idle.wait(_LONGEST_PAUSE_SECONDS)
            self._next_pause = 2 * time.monotonic() - start
            self._giving_way.release()
