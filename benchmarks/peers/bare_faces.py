"""The face detector with no server: decode a JPEG, resize it, and run the engine. It reads no boxes.

Arguments: engine, a bundle's task.onnx, photo. For each line of seconds read, it prints a rate.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cykooz_resizer as simd
import numpy as np
import simplejpeg
from common import CORES

WIDTH, HEIGHT = 640, 480
engine, path, photo = sys.argv[1], sys.argv[2], Path(sys.argv[3]).read_bytes()


def onnxruntime():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return [lambda pixels: session.run(None, {name: pixels})] * CORES


def openvino():
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": CORES, "INFERENCE_NUM_THREADS": CORES}
    model = openvino.Core().compile_model(path, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
    return [model.create_infer_request().infer for _ in range(CORES)]


def rate(run, seconds: float) -> float:
    resizer, target = simd.Resizer(), simd.ImageData(WIDTH, HEIGHT, simd.PixelType.U8x3)
    bilinear = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear))
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        rgb = simplejpeg.decode_jpeg(photo)
        source = simd.ImageData(rgb.shape[1], rgb.shape[0], simd.PixelType.U8x3, rgb.tobytes())
        resizer.resize(source, target, bilinear)
        run(np.frombuffer(target.get_buffer(), np.uint8).reshape(1, HEIGHT, WIDTH, 3))
        count += 1
    return count / (time.perf_counter() - start)


streams = {"onnxruntime": onnxruntime, "openvino": openvino}[engine]()
with ThreadPoolExecutor(CORES) as pool:
    for line in sys.stdin:
        print(sum(pool.map(rate, streams, [float(line)] * CORES)), flush=True)
