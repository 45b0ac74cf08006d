"""A camera's worker process. It reads continuously and keeps one frame, so callers get the newest."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from haizen.core.messages import Reply
from haizen.core.predictor import Call, Description, Signature
from haizen.deploy.edge.cameras import NOTHING_NEW, TAKEN_AT
from haizen.deploy.edge.capture import Frame, frames_of
from haizen.deploy.edge.group import Camera
from haizen.host.child import explain

_WAIT_SECONDS = 0.5
_STALL_SECONDS = 20


class CameraPredictor:
    """Answers with the newest frame. A request's body is the time of the last frame that the caller got."""

    def __init__(self, camera: dict[str, Any]) -> None:
        self.description = Description((Signature("frame", "request", "reply"),), retry="never")
        self._changed = threading.Condition()
        self._newest: tuple[int, Frame] | None = None
        self._heard_at: float | None = None  # This becomes None when a video ends.
        self._encoding = threading.Lock()
        frames = frames_of(msgspec.convert(camera, Camera))
        self._keep(next(frames))
        threading.Thread(target=self._read, args=(frames,), daemon=True).start()

    def _keep(self, frame: Frame | None) -> None:
        self._heard_at = time.monotonic()
        if frame:
            with self._changed:
                self._newest = time.monotonic_ns(), frame
                self._changed.notify_all()

    def _read(self, frames: Iterator[Frame | None]) -> None:
        try:
            for frame in frames:
                self._keep(frame)
        except Exception as error:
            _give_up(explain(error))
        self._heard_at = None
        print("the video has ended")

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        if self._heard_at and time.monotonic() - self._heard_at > _STALL_SECONDS:
            _give_up(f"the camera has sent nothing for {_STALL_SECONDS} s")
        after = int(calls[0].instances[0].body)
        with self._changed:
            self._changed.wait_for(lambda: self._newest and self._newest[0] > after, _WAIT_SECONDS)
            newest = self._newest
        if not newest or newest[0] <= after:
            return [[Reply(NOTHING_NEW, [], b"", b"")]]
        with self._encoding:
            return [[Reply(200, [(TAKEN_AT, b"%d" % newest[0])], newest[1](), b"image/jpeg")]]


def _give_up(cause: str) -> None:
    """Exits, so that no stale frame is served and the agent starts another process."""
    print(cause, flush=True)
    os._exit(1)
