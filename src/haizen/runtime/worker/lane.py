"""A lane: one thread that decodes, predicts and encodes one batch at a time."""

import functools
import socket
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, BinaryIO

from haizen.core import stages
from haizen.core.errors import HaizenError, ModelError, one_line
from haizen.core.messages import Request
from haizen.core.predictor import Call, Predictor
from haizen.runtime import framing, spreading
from haizen.runtime.codec import Codec, Encode, codec_named, decode_call, encode_answers
from haizen.runtime.framing import Note
from haizen.runtime.worker.batch_trace import BATCH_TRACE, BatchTrace
from haizen.runtime.worker.express import Express
from haizen.runtime.worker.stage_timer import Marks, StageTimer

TIMING = "server-timing"  # On every protocol, this notice is sent as a header with no prefix.
_Outcome = tuple[Any, ...]  # The fields of a Result without its `rest`.
_Decoded = tuple[int, Codec, Call, Encode]  # The int is the request's position in the batch.


class Lane:
    def __init__(
        self,
        connection: socket.socket,
        predictor: Predictor,
        is_user_code: bool = False,
        express: Express | None = None,
        is_express: bool = False,
        lanes: int = 1,
    ) -> None:
        """`lanes` is how many lanes one of this lane's batches may spread over."""
        self._express, self._is_express = express, is_express
        self.crew = spreading.Crew(lanes, functools.partial(self._tell, framing.WANTS_HELP))
        self._helping: spreading.Crew | None = None
        self.stage_timer = StageTimer(is_user_code)
        self._connection = connection
        self._predictor = predictor
        self._cancelled: set[tuple[int, int]] = set()
        self._last_progress: float | None = None
        self._sending = threading.Lock()
        self._streaming: set[int] = set()  # The ids of this batch's calls that have sent a piece.

    def run(self, crews: Sequence[spreading.Crew]) -> None:
        """`crews` are those of the worker's lanes, by number."""
        stream, crew = self._connection.makefile("rb"), self.crew
        spreading.lead(crew)
        for message in framing.read_frames(stream):
            if type(message) is list:
                self._help(message[0], crews[message[1]], message[2])
                continue
            batch, alone, heads, *notes = message
            requests = [Request(_read(stream, size), *rest) for size, *rest in heads]
            crew.batch, self._last_progress = batch, time.monotonic()
            if self._is_express and self._express:
                self._express.is_idle.clear()
            reply = self._reply_to(batch, alone, requests, *notes)
            with self._sending:
                crew.batch = self._last_progress = None
                self._streaming.clear()
                framing.send(self._connection, reply)
            if crew.has_asked:
                crew.wake()
            crew.is_long = crew.has_asked = False
            if self._is_express and self._express:
                self._express.is_idle.set()
            if self._cancelled:
                self._cancelled -= {key for key in self._cancelled.copy() if key[0] <= batch}
            del requests, reply

    def cancel(self, batch: int, position: int) -> None:
        self._cancelled.add((batch, position))
        if crew := self._helping:
            crew.wake()

    def _help(self, loan: int, crew: spreading.Crew, batch: int) -> None:
        stages.collect()  # The other lane accounts for the batch's time, so these spans are dropped.
        self._helping = crew
        crew.help(batch, lambda: (loan, 0) in self._cancelled)
        self._helping = None
        self._cancelled.discard((loan, 0))
        self._tell(framing.HAS_HELPED)

    def _tell(self, news: str) -> None:
        with self._sending:
            self._connection.sendall(framing.frame(news))

    def stall(self) -> tuple[int, float] | None:
        """The number of the batch that is running, and the seconds since it last made progress."""
        batch, since = self.crew.batch, self._last_progress
        return None if since is None or batch is None else (batch, time.monotonic() - since)

    def _is_wanted(self, batch: int, position: int) -> bool:
        if self.crew.is_long and self._express:
            self._express.give_way()
        self._last_progress = time.monotonic()
        return not self._cancelled or (batch, position) not in self._cancelled

    def _send(self, batch: int, position: int, call: Call, encode: Encode, piece: Any) -> None:
        message = framing.frame((position, encode(call, [piece])[:3]))
        with self._sending:
            # A thread left over from an earlier call must not write into this one.
            if batch == self.crew.batch:
                self._streaming.add(id(call))
                self._last_progress = None  # Waiting for a slow client must not count as a hang.
                self._connection.sendall(message)
                self._last_progress = time.monotonic()

    def _reply_to(
        self, batch: int, alone: bool, requests: Sequence[Request], notes: Sequence[Note | None] = ()
    ) -> Sequence[bytes]:
        if not notes:
            return framing.frame_parts(self._answer(batch, alone, requests, None)[0])
        BATCH_TRACE.set(batch_trace := BatchTrace(notes))
        outcomes, marks = self._answer(batch, alone, requests, batch_trace)
        BATCH_TRACE.set(None)
        findings = batch_trace.findings(marks, stages.collected(), self.stage_timer.unclaimed)
        return framing.frame(findings) if findings else b"", *framing.frame_parts(outcomes)

    def _hands_back(self, long: int, total: int) -> bool:
        """Whether to return a batch's long requests to the front unanswered.

        If the lane keeps them, it tells the front that the batch is long.
        """
        if self._is_express or long < total:
            return not self.crew.is_long
        if not self.crew.is_long:
            self.crew.is_long = True
            self._tell(framing.LONG)
        return False

    def _decode(
        self, batch: int, requests: Sequence[Request], batch_trace: BatchTrace | None
    ) -> tuple[list[_Decoded], dict[int, _Outcome | None]]:
        """Returns the calls to run, and the outcomes of the other requests by position.

        An outcome of None hands its request back to the front.
        """
        results: dict[int, _Outcome | None] = {}
        decoded: list[_Decoded] = []
        if express := self._express:
            large = [n for n, request in enumerate(requests) if len(request.body) > express.long_bytes]
            if large and self._hands_back(len(large), len(requests)):
                results = dict.fromkeys(large)
        kept = len(requests) - len(results)
        for position, request in enumerate(requests):
            if position in results:
                continue
            codec = codec_named(request.codec)
            is_wanted = functools.partial(self._is_wanted, batch, position)
            try:
                call, encode = decode_call(codec, request, self._predictor.description, is_wanted)
            except Exception as error:
                results[position] = _failure(codec, error)
            else:
                if call.may_stream:
                    call.send = functools.partial(self._send, batch, position, call, encode)
                if batch_trace:
                    batch_trace.on_decoded(position, call)
                decoded.append((position, codec, call, encode))
        if express:
            long = [n for n, _, call, _ in decoded if express.is_long(call, len(requests[n].body))]
            if long and self._hands_back(len(long), kept):
                results |= dict.fromkeys(long)
                decoded = [each for each in decoded if each[0] not in results]
        return decoded, results

    def _answer(
        self, batch: int, alone: bool, requests: Sequence[Request], batch_trace: BatchTrace | None
    ) -> tuple[list[_Outcome | None], Marks]:
        arrived, claims = time.perf_counter(), stages.collect()
        decoded, results = self._decode(batch, requests, batch_trace)
        decoded_at = time.perf_counter()
        outcomes = self._predict([call for _, _, call, _ in decoded], alone)
        predicted_at = time.perf_counter()
        for (position, codec, call, encode), outcome in zip(decoded, outcomes, strict=True):
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                timing = call.notices.pop(TIMING, None)
                result = encode_answers(encode, call, outcome)
                if timing:
                    result = result._replace(headers=[*result.headers, (TIMING.encode(), timing.encode())])
                results[position] = result[:4]
                if (other := requests[position].compare_with) is not None and id(call) not in self._streaming:
                    from haizen.runtime.worker.output_summary import summary_of

                    results[position] = (*result[:4], summary_of(outcome, other))
            except Exception as error:
                results[position] = _failure(codec, error)
            # This breaks a reference cycle, which would keep the body alive until a garbage collection.
            call.send = _discard
        marks = arrived, decoded_at, predicted_at, time.perf_counter()
        if not requests[0].compare_with:  # No client waits for a shadow request, so its time is not counted.
            self.stage_timer.add(marks, claims, len(requests))
        return [results[position] for position in range(len(requests))], marks

    def _predict(self, calls: list[Call], alone: bool) -> list[list[Any] | Exception]:
        """Predicts a batch. A batch that fails is retried in halves, so only the faulty requests fail."""
        if not calls:
            return []
        try:
            outcomes = self._predictor.predict(calls, alone)
            if len(outcomes) != len(calls):
                raise ModelError(f"the model gave {len(outcomes)} results for {len(calls)} requests")
            return outcomes
        except Exception as error:
            # The retries run outside this block, or each of their tracebacks would chain this error.
            failure = error
        if len(calls) == 1:
            return [failure]
        # What was sent cannot be taken back, so those calls are not run again.
        fresh = [call for call in calls if id(call) not in self._streaming]
        half = len(fresh) // 2
        retried = self._predict(fresh[:half], alone) + self._predict(fresh[half:], alone)
        by_id = dict(zip(map(id, fresh), retried, strict=True))
        return [by_id.get(id(call), failure) for call in calls]


def _read(stream: BinaryIO, size: int) -> bytes:
    if len(body := stream.read(size)) < size:
        raise ConnectionError("the front has gone")
    return body


def _discard(piece: Any) -> None:
    pass


def _failure(codec: Codec, error: Exception) -> _Outcome:
    if not isinstance(error, HaizenError):
        traceback.print_exception(error)
        error = ModelError(f"the model failed: {type(error).__name__}: {one_line(error)}")
    return (*codec.encode_error(error)[:3], True)
