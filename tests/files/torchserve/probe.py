"""A handler that does what each request's X-Do header says, and otherwise tells what it was given."""

import os
import time
from pathlib import Path

from ts.handler_utils.utils import send_intermediate_predict_response
from ts.metrics.dimension import Dimension
from ts.metrics.metric_type_enum import MetricTypes
from ts.utils.util import PredictionException

RETURNS = {
    "bytes": b"\x00\xff",
    "text": "é\n",
    "none": None,
    "set": {1},
    "nested": {"é": [1.5, [], float("nan")]},
}


def handle(data, context):
    if data is None:
        if Path(os.environ.get("PROBE_FAILS_WHILE", "/nowhere")).exists():
            raise RuntimeError("the weights are missing")
        return None
    if context.get_request_header(0, "describe") == "True":
        return [{"about": context.model_name}]
    orders = [order_of(row, context, index) for index, row in enumerate(data)]
    if "tuple" in orders:
        return ("a",)
    if "too many" in orders:
        return ["a"] * (len(data) + 1)
    return [answer(order, data, context, index) for index, order in enumerate(orders)]


def order_of(row, context, index):
    in_the_row = row.get("do") if isinstance(row, dict) else None
    return context.get_request_header(index, "X-Do") or (in_the_row or b"").decode()


def shown(value):
    if isinstance(value, dict):
        return {key: shown(item) for key, item in value.items()}
    return f"{type(value).__name__}:{value.hex()}" if isinstance(value, bytes | bytearray) else value


def answer(order, data, context, index):
    verb, _, argument = order.partition(" ")
    if verb == "return":
        return RETURNS[argument]
    if verb == "raise":
        raise {
            "value": ValueError("as ordered"),
            "memory": MemoryError(),
            "cuda": RuntimeError("CUDA error"),
        }[argument]
    if verb == "refuse":
        raise PredictionException("not today", int(argument))
    if verb == "crash":
        os._exit(3)
    if verb == "large":
        return "x" * int(argument)
    if verb == "await":
        Path(f"{argument}.started").touch()
        while not Path(argument).exists():
            time.sleep(0.01)
        return "waited"
    if verb == "touch":
        Path(argument).touch()
    if verb == "status":
        context.set_response_status(int(argument), "As Ordered", index)
        context.set_response_content_type(index, "text/csv")
        context.set_response_header(index, "X-Mine", "yes")
        return "a,b"
    if verb == "forge":
        context.set_response_header(index, "X-Mine", "yes\r\nX-Forged: yes")
    if verb == "stream":
        for count in range(int(argument)):
            send_intermediate_predict_response([f"{count},"], context.request_ids, "piece", 200, context)
        return "end"
    if verb == "headers":
        headers = context.get_all_request_header(index)
        return {name: headers.get(name) for name in ("X-Case", "explain", "url_path", *data[index])}
    if verb == "context":
        properties = context.system_properties | {
            "model_dir": Path(context.system_properties["model_dir"]).samefile(".")
        }
        return [context.model_name, context.manifest["model"], context.model_yaml_config, properties]
    if verb == "metrics":
        context.metrics.add_counter("Seen", 2, index, [Dimension("Colour", 'a "red"')])
        context.metrics.add_time("Spent", 5)
        context.metrics.add_size("Held", 7, unit="kB")
        context.metrics.add_percent("Full", 50)
        spread = context.metrics.add_metric_to_cache("Spread", "ms", ["Stage"], MetricTypes.HISTOGRAM)
        spread.add_or_update(0.3, ["first"])
        return "counted"
    if verb == "batch":
        print("a line from the handler")
        return {
            "size": len(data),
            "own": shown(data[index]),
            "pid": os.getpid(),
            "variable": os.environ.get(argument),
        }
    return shown(data[index])
