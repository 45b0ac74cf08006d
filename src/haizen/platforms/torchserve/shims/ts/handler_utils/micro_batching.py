import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

HANDLER_METHODS = ["preprocess", "inference", "postprocess"]


class MicroBatching:
    """Replaces a handler's `handle`, and runs parts of a batch through its three steps concurrently."""

    def __init__(
        self, parent_handler: Any, micro_batch_size: int = 1, parallelism: dict[str, int] | None = None
    ) -> None:
        self.handler, self.micro_batch_size = parent_handler, micro_batch_size
        self.parallelism = parallelism or {}  # How many parts each step may work on at once.
        self._this_thread = threading.local()

    def get_micro_batch_idx(self) -> int | None:
        return getattr(self._this_thread, "index", None)

    def shutdown(self) -> None:
        """Does nothing, since no thread outlives a batch."""

    def handle(self, data: list[Any]) -> list[Any]:
        widths = {step: max(1, self.parallelism.get(step, 1)) for step in HANDLER_METHODS}
        turns = {step: threading.Semaphore(width) for step, width in widths.items()}

        def run(index: int, part: Any) -> Any:
            self._this_thread.index = index
            for step in HANDLER_METHODS:
                with turns[step]:
                    part = getattr(self.handler, step)(part)
            return part

        size = self.micro_batch_size
        parts = [data[start : start + size] for start in range(0, len(data), size)]
        with ThreadPoolExecutor(sum(widths.values())) as threads:
            return [output for outputs in threads.map(run, range(len(parts)), parts) for output in outputs]

    def __call__(self, data: list[Any], context: Any) -> Any:
        started = time.perf_counter()
        self.handler.context = context
        if self.handler._is_describe() or self.handler._is_explain():
            return type(self.handler).handle(self.handler, data, context)
        outputs = self.handle(data)
        context.metrics.add_time("HandlerTime", round((time.perf_counter() - started) * 1000, 2))
        return outputs
