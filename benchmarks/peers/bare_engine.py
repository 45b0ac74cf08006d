"""The ceiling: the int8 model alone, with no HTTP and no JPEG. Arguments: model, clients, seconds."""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import CORES, compile_openvino

path, streams, seconds = sys.argv[1], min(int(sys.argv[2]), CORES), float(sys.argv[3])
model = compile_openvino(path, CORES, streams)
pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)


def run(seconds: float) -> list[float]:
    request, times = model.create_infer_request(), []
    while sum(times) < seconds:
        start = time.perf_counter()
        request.infer(pixels, share_inputs=True)
        times.append(time.perf_counter() - start)
    return times


with ThreadPoolExecutor(streams) as pool:
    list(pool.map(run, [0.5] * streams))
    runs = list(pool.map(run, [seconds] * streams))
rate = sum(len(times) / sum(times) for times in runs)
print(json.dumps({"per_second": rate, "p50_ms": 1000 * statistics.median(runs[0]), "errors": 0}))
