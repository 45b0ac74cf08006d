"""A lane: one thread that decodes, predicts and encodes one batch at a time."""

import functools
import socket
import time
import traceback
from collections.abc import Sequence
from typing import Any

from haizen.codecs.base import Codec, Encode, codec_named
from haizen.core.errors import HaizenError, ModelError, one_line
from haizen.core.messages import Request, Result
from haizen.core.predictor import Call, Predictor
from haizen.worker import framing


class Lane:
    def __init__(self, connection: socket.socket, predictor: Predictor) -> None:
        self._connection = connection
        self._predictor = predictor
        self._cancelled: set[tuple[int, int]] = set()
        self._last_progress: float | None = None

    def run(self) -> None:
        for batch in framing.read_frames(self._connection.makefile("rb")):
            self._last_progress = time.monotonic()
            results = self._answer(*batch)
            self._last_progress = None
            self._connection.sendall(framing.frame([tuple(result) for result in results]))
            if self._cancelled:
                self._cancelled -= {key for key in self._cancelled.copy() if key[0] <= batch[0]}
            del batch, results

    def cancel(self, batch: int, position: int) -> None:
        self._cancelled.add((batch, position))

    def seconds_stalled(self) -> float:
        since = self._last_progress
        return 0.0 if since is None else time.monotonic() - since

    def _is_wanted(self, batch: int, position: int) -> bool:
        self._last_progress = time.monotonic()
        return not self._cancelled or (batch, position) not in self._cancelled

    def _answer(self, batch: int, alone: bool, requests: Sequence[tuple[Any, ...]]) -> list[Result]:
        results: dict[int, Result] = {}
        decoded: list[tuple[int, Codec, Call, Encode]] = []
        for position, request in enumerate(map(Request._make, requests)):
            codec = codec_named(request.codec)
            try:
                call, encode = codec.decode(request, self._predictor.description)
            except Exception as error:
                results[position] = codec.encode_error(_for_the_client(error))
            else:
                call.is_wanted = functools.partial(self._is_wanted, batch, position)
                decoded.append((position, codec, call, encode))

        outcomes = self._predict([call for _, _, call, _ in decoded], alone) if decoded else []
        for (position, codec, call, encode), outcome in zip(decoded, outcomes, strict=True):
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                results[position] = encode(call, outcome)
            except Exception as error:
                results[position] = codec.encode_error(_for_the_client(error))
        return [results[position] for position in range(len(requests))]

    def _predict(self, calls: list[Call], alone: bool) -> list[list[Any] | Exception]:
        """A failure belongs to its request, so a batch that fails is retried in halves."""
        try:
            outcomes = self._predictor.predict(calls, alone)
            if len(outcomes) != len(calls):
                raise ModelError(f"the model gave {len(outcomes)} results for {len(calls)} requests")
        except Exception as error:
            if len(calls) == 1:
                return [error]
            half = len(calls) // 2
            return self._predict(calls[:half], alone) + self._predict(calls[half:], alone)
        return outcomes


def _for_the_client(error: Exception) -> HaizenError:
    if isinstance(error, HaizenError):
        return error
    traceback.print_exception(error)
    return ModelError(f"the model failed: {type(error).__name__}: {one_line(error)}")
