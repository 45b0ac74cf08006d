"""A first start answers in float32 while its builds are tried, and is ready only once one is chosen."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from bundle_files import with_engines
from managed import managed
from models import doubler, tiny_resnet
from pictures import picture, saved
from support import is_gone, message_of, serve, wait_until

from haizen.compiler.early import EARLY_SAMPLES, EarlyBundle
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.host.turns import EARLY_FOLDER, make_locks, turn_to_measure, turns_to_answer
from haizen.runtime.bundles.checks import Check, read_checks
from haizen.runtime.bundles.early import EarlyPredictor
from haizen.runtime.bundles.manifest import CHECKS_FILE, Model, read_manifest
from haizen.tasks.tensors.config import TensorsConfig

READINESS = "/health/ready", "/v2/health/ready", "/v2/models/m/ready", "/hf/m/health"
ROW, DOUBLED = {"x": [[1, 2]]}, {"outputs": {"y": [[2, 4]]}}
# This takes the library's place, and holds up the comparison with it.
SLOW_TIMM = """
import os, time
while not os.path.exists({gate!r}):
    time.sleep(0.02)
raise ImportError("it only waits")
"""


@contextlib.contextmanager
def compiling(folder, *arguments):
    """Yields a server whose compile stops at its first build, until `server.held` is made."""
    env = with_engines(folder, "Held") | {"HELD": str(folder / "held")}
    with managed(folder / "home", *arguments, env=env, until="/health/live") as server:
        server.held = folder / "held"
        yield server


def workers_of(server):
    found = []
    for child in server.children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("haizen.runtime.worker" in child.cmdline())
    return found


def early_bundles(server):
    return [lock.parent for lock in server.home.glob("cache/snapshots/*/*/gate.lock")]


def wait_for_the_first_build(server):
    wait_until(lambda: "checking and timing held" in server.log, seconds=120)


def test_it_answers_once_checked_and_moves_to_the_chosen_build_without_losing_a_request(tmp_path):
    model, photo = tiny_resnet(tmp_path / "model"), saved(picture())
    config = json.loads((model / "config.json").read_text())
    config["pretrained_cfg"]["first_conv"] = "conv1"  # Only timm's own configs are compared with timm.
    (model / "config.json").write_text(json.dumps(config))
    (tmp_path / "timm.py").write_text(SLOW_TIMM.format(gate=str(tmp_path / "compared")))
    with compiling(tmp_path, f"m={model}") as server:
        wait_until(lambda: early_bundles(server), seconds=120)
        assert "still being prepared" in message_of(server.post(photo), 503)
        wait_until(lambda: server.metric("haizen_workers") == 1, seconds=120)
        assert "still being prepared" in message_of(server.post(photo), 503)
        (tmp_path / "compared").touch()
        wait_for_the_first_build(server)

        first, (early_worker,) = server.answer(photo), workers_of(server)
        assert all(server.get(path).status_code != 200 for path in READINESS)
        assert "is ready at" not in server.log
        listed = " ".join(server.run("list").split())
        assert "m - - preparing onnxruntime float32 1 0" in listed
        assert "m: it answers in float32 meanwhile" in listed

        def ask_until_ready():
            replies = []
            while server.get("/health/ready").status_code != 200:
                replies.append(server.post(photo))
            return [*replies, server.post(photo)]

        with ThreadPoolExecutor(2) as pool:
            asking = [pool.submit(ask_until_ready) for _ in range(2)]
            server.held.touch()
        replies = [reply for each in asking for reply in each.result()]
        assert {(each.status_code, each.headers["x-haizen-version"]) for each in replies} == {(200, "1.0")}
        for reply in replies:
            assert reply.json() == [
                each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in first
            ]
        assert all(server.get(path).status_code == 200 for path in READINESS)
        endpoint = server.api.endpoint("m")
        assert (endpoint["early"], endpoint["versions"][0]["requests"]) == (None, len(replies) + 1)
        wait_until(lambda: is_gone(early_worker) and not early_bundles(server))


def test_with_samples_it_checks_a_few_and_decodes_exactly_and_ctrl_c_leaves_nothing(tmp_path):
    (samples := tmp_path / "samples").mkdir()
    for seed in range(EARLY_SAMPLES + 4):
        (samples / f"{seed}.jpg").write_bytes(saved(picture(seed=seed)))
    with compiling(tmp_path, tiny_resnet(tmp_path / "model"), "--samples", samples) as server:
        wait_for_the_first_build(server)
        assert not workers_of(server)  # Nobody has asked yet.
        (folder,) = early_bundles(server)
        task = read_manifest(folder).model.task
        assert task.has_a_fast_decoder
        assert task == task.with_exact_decoding()
        assert sum(each.is_sample for each in read_checks(folder / CHECKS_FILE)) == EARLY_SAMPLES
        assert len(server.answer(saved(picture()))) == 5
        children = server.children()
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: server.process.poll() == 0 and all(map(is_gone, children)))
        assert not early_bundles(server)


def test_the_next_server_removes_what_a_killed_one_left(tmp_path):
    with compiling(tmp_path, doubler(tmp_path / "m.onnx")) as server:
        wait_for_the_first_build(server)
        assert server.answer(json=ROW) == DOUBLED
        children = server.children()
    wait_until(lambda: all(map(is_gone, children)))
    left = [*early_bundles(server), *server.home.glob("cache/builds/*.partial")]
    assert len(left) == 2
    with serve(tmp_path / "m.onnx", env={"HAIZEN_HOME": str(server.home)}, until="/health/live"):
        wait_until(lambda: not any(folder.exists() for folder in left), seconds=120)


def test_a_compile_that_fails_stops_answering(tmp_path):
    model = doubler(tmp_path / "model/m.onnx")
    with compiling(tmp_path, model, "--reload") as server:
        wait_for_the_first_build(server)
        assert server.answer(json=ROW) == DOUBLED
        (worker,) = workers_of(server)
        model.write_bytes(b"")
        server.held.touch()
        wait_until(lambda: is_gone(worker) and not early_bundles(server), seconds=120)
        assert "still being prepared" in message_of(server.post(json=ROW), 503)


def test_under_a_memory_budget_it_waits_for_the_chosen_build(tmp_path):
    with compiling(tmp_path, doubler(tmp_path / "m.onnx"), "--memory-budget-mb", 2000) as server:
        wait_for_the_first_build(server)
        assert "still being prepared" in message_of(server.post(json=ROW), 503)
        assert not early_bundles(server)


@pytest.mark.parametrize(
    ("last", "precision"), [([6, 8], "float32"), ([6, 9], "reference"), (None, "reference")]
)
def test_the_reference_answers_unless_the_early_build_passes_every_check(
    tmp_path, monkeypatch, last, precision
):
    monkeypatch.setenv(EARLY_FOLDER, str(tmp_path / "early"))
    x, y = ((TensorSpec(name, "float32", (None, 2)),) for name in "xy")
    model = Model("m", TensorsConfig(), Signature("graph", "tensors", "tensors", x, y))
    checks = [
        Check({"x": np.float32([given])}, answer and {"y": np.float32([answer])})
        for given, answer in (([1, 2], [2, 4]), ([3, 4], last))
    ]
    EarlyBundle().write(doubler(tmp_path / "workspace/graph.onnx").parent, model, "", checks)
    assert EarlyPredictor(str(tmp_path / "early")).description.build == f"onnxruntime {precision}"


def test_measurements_and_answers_take_turns(tmp_path, monkeypatch):
    monkeypatch.setenv(EARLY_FOLDER, str(tmp_path))
    make_locks(tmp_path)
    pause, is_over, answered = threading.Event().wait, threading.Event(), []

    def one_long_request():
        with turns_to_answer(tmp_path) as wait_for_a_turn:
            while wait_for_a_turn(lambda: not is_over.is_set()):
                pause(0.002)
                answered.append(True)

    with ThreadPoolExecutor(3) as pool:
        lanes = [pool.submit(one_long_request) for _ in range(3)]
        try:
            for _ in range(5):
                before = len(answered)
                wait_until(lambda: len(answered) > before)  # noqa: B023
                with turn_to_measure():
                    before = len(answered)
                    pause(0.02)
                    assert len(answered) == before
        finally:
            is_over.set()
    assert [each.result() for each in lanes] == [None] * 3
