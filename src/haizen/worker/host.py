"""A worker's life: load the predictor, start the lanes, then report to the front until it closes."""

import os
import pkgutil
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec

from haizen.codecs.base import codec_named
from haizen.core.predictor import Predictor
from haizen.host.child import explain
from haizen.host.memory import settle_after_loading
from haizen.host.quiet import debugging, disable_telemetry
from haizen.worker import framing
from haizen.worker.lane import Lane


def run_worker(control: socket.socket, lane_sockets: Sequence[socket.socket]) -> NoReturn:
    disable_telemetry()
    os.dup2(2, 1)  # The front's standard output may be carrying answers.
    for each in (control, *lane_sockets):
        each.set_inheritable(False)
    messages = framing.read_frames(control.makefile("rb"))
    loader, arguments = next(messages)
    try:
        predictor: Predictor = pkgutil.resolve_name(loader)(**arguments)
        codec_named("native")
    except Exception as error:
        if debugging():
            traceback.print_exc()
        control.sendall(framing.frame((framing.FAILED, explain(error))))
        os._exit(1)
    settle_after_loading()

    lanes = [Lane(each, predictor) for each in lane_sockets]
    for lane in lanes:
        _start_vital_thread(lane.run)
    control.sendall(framing.frame((framing.READY, msgspec.json.encode(predictor.description))))
    _start_vital_thread(lambda: _send_heartbeats(control, lanes))
    for number, batch, position in messages:
        lanes[number].cancel(batch, position)
    os._exit(0)


def _start_vital_thread(work: Callable[[], None]) -> None:
    """A worker without one of its threads would hang requests, so it exits and the front replaces it."""

    def run() -> None:
        try:
            work()
        except ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def _send_heartbeats(control: socket.socket, lanes: Sequence[Lane]) -> None:
    while True:
        time.sleep(framing.HEARTBEAT_SECONDS)
        control.sendall(framing.frame((framing.HEARTBEAT, max(lane.seconds_stalled() for lane in lanes))))
