"""A worker's life: load the predictor, start the lanes, then report to the front until it closes."""

import io
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import msgspec

from haizen.core import rerun_count
from haizen.core.drift import latest_drift
from haizen.core.model_spec import Autotune
from haizen.core.predictor import PREDICTORS, Description, Predictor
from haizen.core.registry import Registry
from haizen.host.child import explain
from haizen.host.memory import settle_after_loading
from haizen.host.quiet import debugging, disable_telemetry
from haizen.runtime import framing
from haizen.runtime.codec import codec_named
from haizen.runtime.spreading import Crew
from haizen.runtime.worker import control
from haizen.runtime.worker.express import Express
from haizen.runtime.worker.lane import Lane
from haizen.runtime.worker.marked_output import mark_the_output
from haizen.runtime.worker.stage_timer import totals_of

# A wrapper gets the predictor, its settings, and a function to call when its description changes.
Wrapper = Callable[[Predictor, Autotune, Callable[[Description], None]], Predictor]
WRAPPERS = Registry[Wrapper]("predictor_wrappers")


def run_worker(control_socket: socket.socket, lane_sockets: Sequence[socket.socket]) -> NoReturn:
    disable_telemetry()
    for stream in (sys.stdout, sys.stderr):
        # Output is written in whole lines, so that threads do not interleave.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
            )
    for each in (control_socket, *lane_sockets):
        each.set_inheritable(False)
    control.connect(control_socket)
    messages = framing.read_frames(control_socket.makefile("rb"))
    _run_then_exit(partial(_load_and_serve, messages, lane_sockets))


def _load_and_serve(messages: Iterator[Any], lane_sockets: Sequence[socket.socket]) -> None:
    if (launch := next(messages, None)) is None:  # The front was killed.
        return
    name, arguments, autotune, is_user_code, mark = launch
    if mark:
        mark_the_output(mark)
    try:
        predictor = PREDICTORS[name](**arguments)
        if hasattr(predictor, "on_change"):
            predictor.on_change = _tell_of_a_change
        warm_up = getattr(predictor, "warm_up", lambda: None)
        predictor = WRAPPERS["autotune"](predictor, Autotune(**autotune), _tell_of_a_change)
        codec_named("native")
    except Exception as error:
        if debugging():
            traceback.print_exc()
        control.send(framing.FAILED, explain(error))
        os._exit(1)
    settle_after_loading(has_large_buffers="torch" in sys.modules)

    express = None if is_user_code else Express(predictor.description)
    most_lanes = len(lane_sockets) - bool(express)  # The express lane's socket is the last.
    ordinary = range(most_lanes)[: predictor.description.lanes]
    width = 1 if is_user_code else len(ordinary)
    by_number = {n: Lane(lane_sockets[n], predictor, is_user_code, express, lanes=width) for n in ordinary}
    if express:
        by_number[most_lanes] = Lane(
            lane_sockets[most_lanes], predictor, is_user_code, express, is_express=True
        )
    lanes = list(by_number.values())
    crews = [lane.crew for lane in lanes]
    control.send(framing.READY, msgspec.json.encode(predictor.description))
    for work in (
        partial(_send_heartbeats, lanes),
        partial(_pass_on_cancellations, messages, by_number),
        *(partial(_warm_up_and_run, warm_up, lane, crews) for lane in lanes[1 : len(ordinary)]),
        *(partial(lane.run, crews) for lane in lanes[len(ordinary) :]),
    ):
        threading.Thread(target=_run_then_exit, args=(work,), daemon=True).start()
    # Users' code expects its calls on the thread that loaded it: PyTorch's grad mode, for one, is per thread.
    lanes[0].run(crews)


def _warm_up_and_run(warm_up: Callable[[], None], lane: Lane, crews: Sequence[Crew]) -> None:
    """Warms up on the lane's thread, since an engine gives its graph copies to the first threads to ask."""
    warm_up()
    lane.run(crews)


def _tell_of_a_change(description: Description) -> None:
    control.send(framing.CHANGED, msgspec.json.encode(description))


def _run_then_exit(work: Callable[[], None]) -> NoReturn:
    """A worker without one of its threads would hang requests, so it exits and the front replaces it."""
    try:
        work()
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _pass_on_cancellations(messages: Iterator[Any], lanes: Mapping[int, Lane]) -> None:
    for number, batch, position in messages:
        lanes[number].cancel(batch, position)


def _send_heartbeats(lanes: Sequence[Lane]) -> None:
    while True:
        time.sleep(framing.HEARTBEAT_SECONDS)
        stalled = dict(filter(None, map(Lane.stall, lanes)))
        totals = totals_of(lane.stage_timer for lane in lanes) | rerun_count.totals()
        control.send(framing.HEARTBEAT, (stalled, totals, latest_drift()))
