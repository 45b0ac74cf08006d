"""Acknowledge a message from the broker only once everything that it caused is in the spool."""

import zlib
from collections.abc import Callable

from haizen.deploy.edge.connection import Delivery

# A Release ends one hold on a receipt. Its argument says whether the reply was stored; if it was not, the
# message is left unacknowledged.
Release = Callable[[bool], None]


class Receipt:
    """Counts the unfinished work that one message caused, and calls `settle` when the last hold ends."""

    def __init__(self, settle: Callable[[bool], None] = lambda is_kept: None) -> None:
        self._settle, self._holds, self._is_kept = settle, 0, True

    def hold(self) -> Release:
        self._holds += 1
        return self._release

    def _release(self, is_kept: bool) -> None:
        self._holds, self._is_kept = self._holds - 1, self._is_kept and is_kept
        if not self._holds:
            self._settle(self._is_kept)


class _Unacknowledged:
    def __init__(self, delivery: Delivery) -> None:
        self.contents, self.acknowledge = _contents_of(delivery), delivery.acknowledge
        self.is_answered = False


class Receipts:
    """The open receipts. They outlive a connection, so that a resent message is not run twice."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Unacknowledged] = {}

    def open(self, delivery: Delivery) -> Receipt | None:
        """Returns a new receipt, or None if the delivery repeats a message that was already taken."""
        if not (id_ := delivery.id):
            return Receipt()
        earlier = self._by_id.get(id_)
        if delivery.is_resent and earlier and earlier.contents == _contents_of(delivery):
            earlier.acknowledge = delivery.acknowledge
            if earlier.is_answered:
                self._settle(id_, earlier, is_kept=True)
            return None
        entry = self._by_id[id_] = _Unacknowledged(delivery)
        return Receipt(lambda is_kept: self._settle(id_, entry, is_kept))

    def _settle(self, id_: int, entry: _Unacknowledged, is_kept: bool) -> None:
        entry.is_answered = True
        if self._by_id.get(id_) is entry and (not is_kept or entry.acknowledge()):
            del self._by_id[id_]


def _contents_of(delivery: Delivery) -> tuple[str, int]:
    return delivery.topic, zlib.crc32(delivery.payload)
