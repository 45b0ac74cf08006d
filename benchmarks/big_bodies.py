"""What the largest requests cost a worker, as ratios in one run: `python benchmarks/big_bodies.py [PART...]`.

csv      CPU time for 100,000 rows of 150 numbers, over that of pandas' read_csv and the model's library
tensors  peak memory for a 90 MB JSON tensor and its answer, over the body's size, on each route
photos   peak memory for 20 photos to a Python function, over that for 2

It reads Linux's /proc, and needs the xgboost extra.
"""

import base64
import contextlib
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import xgboost
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/helpers"))
from models import save_graph
from support import serve

MB = 1_000_000


@contextlib.contextmanager
def workers_of(source):
    with serve(f"m={source}") as server:
        yield server, server.children()


def ask(server, body, path="/predict", kind="application/json"):
    reply = server.post(body, path, headers={"content-type": kind})
    assert reply.status_code == 200, reply.text[:300]


def cpu_seconds(workers):
    return sum(sum(each.cpu_times()[:2]) for each in workers)


def growth(workers, *request):
    """How far the workers' peak memory rises above what they held, in bytes."""
    for each in workers:
        Path(f"/proc/{each.pid}/clear_refs").write_text("5")
    before = sum(each.memory_info().rss for each in workers)
    ask(*request)
    statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in workers]
    return sum(int(each.partition("VmHWM:")[2].split()[0]) * 1024 for each in statuses) - before


def csv(folder):
    rows = np.random.default_rng(0).random((100_000, 150)).round(3)
    data = xgboost.DMatrix(rows[:2000], rows[:2000, :5].sum(axis=1) > 2.5)
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, data, 20)
    booster.save_model(folder / "model.json")
    body = pd.DataFrame(rows[:1000]).to_csv(index=False, header=False).encode() * 100
    with workers_of(folder / "model.json") as (server, workers):
        started = time.process_time()
        booster.inplace_predict(pd.read_csv(io.BytesIO(body), header=None).to_numpy())
        theirs, started = (
            time.process_time() - started,
            cpu_seconds([*workers, psutil.Process(server.process.pid)]),
        )
        grown = growth(workers, server, body, "/predict", "text/csv")
        ours = cpu_seconds([*workers, psutil.Process(server.process.pid)]) - started
    print(f"csv: {ours / theirs:.1f}x the time ({ours:.1f} s, {theirs:.1f} s), +{grown // MB} MB")


def tensors(folder):
    graph = save_graph(folder / "negative.onnx", "(float[N, 1000] x) => (float[N, 1000] y) { y = Neg(x) }")
    rows = b"[%s]" % b",".join([b"[%s]" % b",".join([b"1"] * 1000)] * 45_000)
    head = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[45000,1000],"data":%s}]}'
    routes = {
        "/predict": b'{"inputs":%s}',
        "/v1/models/m:predict": b'{"instances":%s}',
        "/v2/models/m/infer": head,
        "/v1/projects/p/locations/l/endpoints/m:predict": b'{"instances":%s}',
        "/invocations": b"%s",
    }
    for path, form in routes.items():
        with workers_of(graph) as (server, workers):  # A new one each time, which holds no freed memory.
            grown = growth(workers, server, form % rows, path)
        print(f"tensors: {grown / len(rows):.1f}x the body (+{grown // MB} MB) on {path}")


def photos(folder):
    (file := folder / "mirror.py").write_text(
        "from PIL import Image, ImageOps\n"
        "def predict(photo: Image.Image):\n    return ImageOps.mirror(photo)\n"
    )
    Image.new("RGB", (1920, 1080), "teal").save(stream := io.BytesIO(), "PNG")
    photo, grown = {"b64": base64.b64encode(stream.getvalue()).decode()}, []
    for count in (2, 20):
        with workers_of(file) as (server, workers):
            grown.append(growth(workers, server, json.dumps({"instances": [photo] * count})))
    print(f"photos: {grown[1] / grown[0]:.1f}x for 20 as for 2 (+{grown[1] // MB} MB, +{grown[0] // MB} MB)")


if __name__ == "__main__":
    parts = {"csv": csv, "tensors": tensors, "photos": photos}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"HAIZEN_HOME": f"{scratch}/home", "HAIZEN_QUICK_TIMING": "1"}
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
