"""The predictor that serves a TorchServe handler."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from haizen.artifacts.kinds import is_bundle
from haizen.artifacts.snapshots.guard import guard_snapshot
from haizen.core.errors import Cancelled, HaizenError
from haizen.core.predictor import Call, Description, Signature
from haizen.host import cpu
from haizen.host.tracebacks import print_user_traceback, summary
from haizen.platforms.shims import install_shims
from haizen.platforms.torchserve.archive import read_yaml
from haizen.platforms.torchserve.messages import VERSION, HandlerSpec
from haizen.platforms.torchserve.worker.batch import Item, run_batch
from haizen.platforms.torchserve.worker.context import Context
from haizen.platforms.torchserve.worker.failures import HandlerFailed, PredictionException, failure_of
from haizen.platforms.torchserve.worker.handlers import load_handler
from haizen.platforms.torchserve.worker.lanes import LaneHandler, LaneHandlers, is_thread_safe
from haizen.platforms.torchserve.worker.metrics import MetricsCache
from haizen.runtime.python.event_loop import EventLoop
from haizen.runtime.python.importing import blaming


class HandlerPredictor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._spec = spec = msgspec.convert(settings, HandlerSpec)
        self._loop = EventLoop()
        folder, model = Path(spec.folder), spec.manifest["model"]
        # HAIZEN_HOME may be relative to the working directory, which changes below.
        if home := os.environ.get("HAIZEN_HOME"):
            os.environ["HAIZEN_HOME"] = str(Path(home).expanduser().absolute())
        guard_snapshot(folder)
        os.chdir(folder)
        sys.path.insert(0, spec.folder)
        install_shims(has_a_bundle=is_bundle(folder / (model.get("serializedFile") or "")))
        logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
        config = model.get("configFile")
        self._config = read_yaml(folder / config, f"{spec.origin}: {config}") if config else {}
        context = self._new_context()
        with blaming(spec.origin):
            handle = load_handler(spec.handler, folder, context, self._loop.settle)
        context.metrics.flush()
        self._loaded = LaneHandler(handle, context)
        # Each worker keeps to its share of the cores even when the others are idle, since competing threads
        # spin on each other for seconds.
        threads = cores = max(1, cpu.cores() // spec.workers)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads := min(torch.get_num_threads(), cores))
        lanes = min(spec.lanes, cores)
        has_lanes = lanes > 1 and is_thread_safe(spec, handle)
        self._lanes = LaneHandlers(handle, self._new_context, threads) if has_lanes else None
        self.description = Description(
            (Signature("handle", "request", "reply"),),
            max_batch=spec.batch_size,
            build="torchserve handler",
            batch_delay=spec.batch_delay if spec.batch_size > 1 else 0.0,
            lanes=lanes if has_lanes else 1,
            retry="always" if spec.may_retry else "never",
            can_explain=True,
        )

    def _new_context(self) -> Context:
        spec = self._spec
        return Context(
            spec.name,
            spec.folder,
            spec.manifest,
            spec.batch_size,
            spec.gpu,
            VERSION,
            spec.limits_pixels,
            MetricsCache(spec.name, spec.metrics),
            self._config,
        )

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        handler = self._lanes.for_this_lane(alone) if self._lanes else self._loaded
        read = [self._read(call) for call in calls]
        items = [item for each in read if isinstance(each, list) for item in each]
        # These run alone, as handlers check only a batch's first request for "explain" and "describe".
        batches = [[item] for item in items if not item.is_a_prediction]
        plain, size = [item for item in items if item.is_a_prediction], self._spec.batch_size
        for batch in [plain[start : start + size] for start in range(0, len(plain), size)] + batches:
            self._answer(batch, handler)
        handler.context.metrics.flush()
        return [_outcome_of(each) if isinstance(each, list) else each for each in read]

    def _read(self, call: Call) -> list[Item] | Exception:
        try:
            return [Item(call, position, self._spec) for position in range(len(call.instances))]
        except HaizenError as error:
            print(f"a request cannot be read: {error}")
            return error

    def _answer(self, batch: list[Item], handler: LaneHandler) -> None:
        """Runs a batch, and retries a failed one in halves so that only the bad request fails."""
        batch = [item for item in batch if item.call.is_wanted()]
        context = handler.context
        context.metrics.flush()
        try:
            return run_batch(batch, lambda rows: self._loop.settle(handler.handle(rows, context)), context)
        except Cancelled:
            return None
        except (Exception, SystemExit) as error:
            fresh = [item for item in batch if not item.has_sent and item.outcome is None]
            retried = fresh if len(batch) > 1 and self._spec.may_retry else []
            _log(error, is_retried=bool(retried))
            if retried:
                context.metrics.discard()
            for item in batch:
                if item not in retried and item.outcome is None:
                    item.outcome = failure_of(error)
        for item in retried:
            item.read()
        self._answer(retried[: len(retried) // 2], handler)
        return self._answer(retried[len(retried) // 2 :], handler)


def _outcome_of(items: list[Item]) -> list[Any] | Exception:
    outcomes = [item.outcome or Cancelled("the client left") for item in items]
    return next((each for each in outcomes if isinstance(each, Exception)), outcomes)


def _log(error: BaseException, is_retried: bool) -> None:
    if is_retried:
        print(f"a batch failed, and is tried again in halves: {summary(error)}")
    elif isinstance(error, HaizenError | PredictionException):
        print(f"a request failed: {error if isinstance(error, HandlerFailed) else summary(error)}")
    else:
        print_user_traceback(error)
