"""What scripts/formats runs: write bundles, a state and a spool as a user would, and what they must give."""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import numpy as np
from detectors import COLOURS, spotted
from edge_support import Agent, write_group
from managed import managed, model
from models import doubler, inverter, save_graph, tiny_text_classifier
from PIL import Image
from support import ROOT, free_port, succeed, wait_until

from haizen import __version__
from haizen.host.quiet import disable_telemetry

MESSAGES = [["results", '{"n": 1}'], ["results/é", "\0\xff"], ["results", ""], ["results", '{"n": 2}']]
PUBLISHER = f"""
    import greengrasssdk

    for topic, payload in {MESSAGES!r}:
        greengrasssdk.client("iot-data").publish(topic=topic, payload=payload.encode("latin-1"))
    open("published", "w").close()

    def handler(event, context): ...
"""


def two_cell_detector(path):
    """Each half of the picture is a box. A larger one would have larger check inputs in its bundle."""
    return save_graph(
        path,
        """(float[1, 3, 8, 16] image) => (float[1, 2, 4] conf, float[1, 2, 4] loc) {
            pooled = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(image)
            rows = Reshape(pooled, shape)
            levels = Transpose<perm = [0, 2, 1]>(rows)
            conf = Concat<axis = 2>(background, levels)
            loc = Identity(halves)
        }""",
        shape=np.array([1, 3, 2]),
        background=np.ones((1, 2, 1), np.float32),
        halves=np.float32([[[0, 0, 0.5, 1], [0.5, 0, 1, 1]]]),
    )


def shortened_embedding(folder):
    """A word's vector is its number, 1 and 9, of which the first two are kept."""
    tiny_text_classifier(folder)
    text = """(int64[N, L] input_ids) => (float[N, L, 3] last_hidden_state) {
        last_hidden_state = Gather(table, input_ids)
    }"""
    save_graph(folder / "model.onnx", text, table=np.float32([[n, 1, 9] for n in range(12)]))
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    for name, settings in {
        "config.json": {"max_position_embeddings": 40},
        "config_sentence_transformers.json": {"truncate_dim": 2},
        "modules.json": [
            {"path": at, "type": f"sentence_transformers.models.{kind}"} for at, kind in modules
        ],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(settings))
    return folder


def write_bundles(folder):
    """One of each format. The answers are worked out by hand."""
    import joblib
    import tensorflow as tf
    from sklearn.tree import DecisionTreeRegressor

    folder.mkdir()
    joblib.dump(DecisionTreeRegressor().fit([[0, 0], [1, 0]], [10, 20]), "tree.joblib")
    triple = tf.function(lambda x: {"y": 3 * x}).get_concrete_function(tf.TensorSpec([None, 2], name="x"))
    Path("triple.tflite").write_bytes(
        tf.lite.TFLiteConverter.from_concrete_functions([triple], tf.Module()).convert()
    )
    Image.new("RGB", (4, 4), (255, 0, 100)).save(folder / "pink.png")
    spotted((16, 8), ("green", (8, 0, 16, 8))).save(folder / "spot.png")
    spots = {"layout": "ssd", "resize": "stretch", "mean": 0, "std": 255, "labels": COLOURS}
    glad = float(1 / (1 + np.exp(-2)))
    cases = {
        "tensors": (
            [doubler(Path("double.onnx"))],
            {"json": {"instances": [[1, 2]]}, "answer": {"predictions": [[2, 4]]}},
        ),
        "text": (
            [tiny_text_classifier(Path("mood"))],
            {
                "json": "Good good",
                "answer": [{"label": "glad", "score": glad}, {"label": "sad", "score": 1 - glad}],
            },
        ),
        "embedding": ([shortened_embedding(Path("vectors"))], {"json": "good film", "answer": [3, 1]}),
        "tensorflow": (
            ["triple.tflite"],
            {"json": {"instances": [[1, 2]]}, "answer": {"predictions": [[3, 6]]}},
        ),
        "picture": (
            [inverter(Path("invert.onnx"), "4, 4"), "--task", "image-to-image"],
            {"file": "pink.png", "colour": [0, 255, 155]},
        ),
        "detector": (
            [two_cell_detector(Path("spots.onnx")), "--detection", json.dumps(spots)],
            {"file": "spot.png", "answer": [{"label": "green", "box": [8, 0, 16, 8]}]},
        ),
        "rows": (
            ["tree.joblib"],
            {"json": {"instances": [[0, 0], [1, 0]]}, "answer": {"predictions": [10, 20]}},
        ),
    }
    for name, (arguments, _) in cases.items():
        succeed("compile", *arguments, "-o", folder / f"{name}.haizen")
    return {name: expected for name, (_, expected) in cases.items()}


def write_state(folder):
    """Over HTTP, since the client would make each path absolute."""
    with managed(home := Path("home").absolute(), env={"HAIZEN_API_KEY": "own"}) as server:

        def post(path, **body):
            reply = server.post(path=f"/api/v1/{path}", json=body, headers={"Authorization": "Bearer own"})
            assert reply.status_code == 200, reply.text
            return reply.json()

        def version(body, **settings):
            post("endpoints/m/versions", source=str(model(Path(settings["alias"]), body)), **settings)

        version("-x", alias="first")
        version("x + 1", alias="stable")
        factor = 'import os\n\n\ndef predict(x: float):\n    return x * int(os.environ["FACTOR"])\n'
        version(factor, alias="next", env={"FACTOR": "10"}, weight=25, sticky="X-User", rollback_on_errors=5)
        post("endpoints/compiled/versions", source="double.onnx")
        Path("in.jsonl").write_text('1\n"bad"\n')
        for name in ("in", "late"):  # The second fails, since its input is not there yet.
            server.api.wait_for_job(
                post("jobs", endpoint="m", input=f"{name}.jsonl", output=f"{name}-out.jsonl")["id"]
            )
        made = [
            server.api.create_key("admin", manage=True),
            server.api.create_key("web", endpoints=["m"], rate=1000, expires_in=4e9),
            server.api.create_key("old"),
        ]
        server.api.revoke_key("old")
        fields = "version", "alias", "source", "created", "weight", "state"
        expected = {
            "endpoints": [
                {name: each[name] for name in ("name", "sticky", "shadow", "canary")}
                | {"versions": [{name: one[name] for name in fields} for one in each["versions"]]}
                for each in server.api.endpoints()
            ],
            "keys": server.api.keys(),
            "secrets": {each["name"]: [each["aws_access_key_id"], each["key"]] for each in made},
            "jobs": server.api.jobs(),
        }
        server.process.terminate()
        assert server.process.wait(60) == 0
    shutil.copytree(home / "state/models", folder / "models", ignore=shutil.ignore_patterns("__pycache__"))
    # A job's paths are stored whole, and this folder will not exist where the state is opened.
    with contextlib.closing(sqlite3.connect(home / "state/state.db")) as database:
        with database:
            database.execute("UPDATE records SET body = replace(body, ?, '')", [here := f"{Path.cwd()}/"])
        database.execute("VACUUM")
    keep_database(home / "state/state.db", folder / "state.db")
    return json.loads(json.dumps(expected).replace(here, ""))


def write_spool(file):
    functions = {"f": {"code": "f.py", "pinned": True}}
    folder = Path("device").absolute()
    group = write_group(folder, f"mqtt://127.0.0.1:{free_port()}", {"f.py": PUBLISHER}, functions=functions)
    with Agent(group).says(" is ready, with") as agent:
        wait_until((folder / "published").exists)
        agent.process.terminate()
        assert agent.process.wait(60) == 0
    keep_database(agent.home / "edge/device/spool.db", file)
    return MESSAGES


def keep_database(path, destination):
    """The last connection to close moves the journal into the file."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copy(path, destination)


def main():
    destination = Path(sys.argv[1] if sys.argv[1:] else ROOT / "tests/formats" / __version__).absolute()
    if destination.exists():
        sys.exit(f"{destination} is there already, and what a release has written must stay")
    disable_telemetry()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ |= {"HAIZEN_HOME": f"{scratch}/cache", "HAIZEN_QUICK_TIMING": "1"}
        (folder := Path(scratch, "kept")).mkdir()
        expected = {
            "bundles": write_bundles(folder / "bundles"),
            "state": write_state(folder / "state"),
            "spool": write_spool(folder / "spool.db"),
        }
        (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        for path in filter(Path.is_file, folder.rglob("*")):
            for private in (scratch, str(ROOT), sys.prefix, sys.base_prefix):
                assert private.encode() not in path.read_bytes(), f"{path.name} holds {private}"
        shutil.copytree(folder, destination)
    print(f"wrote {destination}")


if __name__ == "__main__":
    main()
