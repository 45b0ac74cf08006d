"""How well a client keeps up with sending its requests and with reading its replies."""

import asyncio
import contextlib
import fcntl
import sys
import termios

from haizen.core.settings import SLOW_CLIENT_BYTES


class Progress:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._now = descriptor, asyncio.get_running_loop().time
        # The bytes that were waiting for the client at the last check, or 0 if there were none.
        self._unsent = 0
        self.restart()

    def restart(self) -> None:
        # These are when the client last made progress, and the time up to which it has kept the minimum rate.
        self._last = self._kept_up_until = self._now()

    def note(self, size: int) -> None:
        self._last = now = self._now()
        self._kept_up_until = min(now, self._kept_up_until + size / SLOW_CLIENT_BYTES)

    def note_unread(self, size: int) -> None:
        """Records that `size` bytes wait for the client in this process, beside those in the kernel."""
        before, self._unsent = self._unsent, size and size + _unacknowledged_bytes(self._descriptor)
        if size and not before:
            self.restart()
        elif size and self._unsent != before:
            self.note(abs(before - self._unsent))

    def seconds_stalled(self) -> float:
        return self._now() - self._last

    def seconds_behind(self) -> float:
        return self._now() - self._kept_up_until


def _unacknowledged_bytes(descriptor: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0
