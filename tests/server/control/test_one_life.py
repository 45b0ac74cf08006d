"""An endpoint lives the same life wherever its model came from."""

import contextlib
import http.server
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from managed import ask, managed, model, weights
from models import doubler, save_graph
from support import wait_until

import haizen
from haizen.artifacts.changes import fingerprint_of
from haizen.core.model_spec import ModelSpec
from haizen.core.specs import TrafficChange, Version
from haizen.host.files import cache_key
from haizen.server.control import changes
from haizen.server.control.restarts import declared, has_followed, with_files_as_they_are
from haizen.server.state.records import EndpointRecord, Snapshot, Traffic, VersionRecord

DIES = "import os\ndef predict(x: int):\n    return os._exit(1) if x < 0 else {}\n"


def times(file, factor):
    graph = f"(float[N] x) => (float[N] y) {{ k = Constant<value = float {{{factor}}}>() y = Mul(x, k) }}"
    return save_graph(file, graph)


def factors(server, name, count=1):
    path = f"/v1/models/{name}:predict"
    return {server.answer(json={"instances": [1]}, path=path)["predictions"][0] for _ in range(count)}


def test_a_model_that_is_edited_in_place_keeps_its_versions_apart_across_restarts(tmp_path):
    file, home = model(tmp_path / "m", DIES.format(1)), tmp_path / "home"
    with managed(home, f"m={file}") as server:
        model(tmp_path / "m", DIES.format(22))
        assert server.post("-1").status_code >= 500
        wait_until(lambda: server.post("0").status_code == 200)
        assert server.answer("0") == 1  # From a worker that started after the edit.
        assert not (home / "state/state.db").exists()
        server.api.deploy("m", file, weight=20)
    model(tmp_path / "m", "0", "unrelated.py")
    with managed(home, f"m={file}") as server:
        assert weights(server.api.endpoint("m")) == {1: 80, 2: 20}
        assert {ask(server, "m") for _ in range(10)} == {(1, 1), (2, 22)}
        server.api.rollback("m")
    with managed(home, f"m={file}") as server:
        assert ask(server, "m") == (1, 1)
        server.process.terminate()
        server.process.wait()
        assert not list(home.glob("cache/snapshots/*/*"))


def test_a_server_is_not_ready_while_the_endpoint_that_it_names_cannot_answer(tmp_path):
    (needed := tmp_path / "needed").touch()
    file, home = model(tmp_path / "m", "1"), tmp_path / "home"
    with managed(home, f"m={file}") as server:
        server.api.deploy("m", model(tmp_path / "n", f"open({str(needed)!r})\ndef predict(x): return 2"))
    needed.unlink()
    with managed(home, f"m={file}", until="/health/live") as server:
        server.expects_tracebacks = True
        wait_until(lambda: server.api.endpoint("m")["versions"][1]["state"] == "failed")
        assert (server.post("1").status_code, server.status_of("/health/ready")) == (503, 503)
        needed.touch()
        wait_until(lambda: server.status_of("/health/ready") == 200)
        assert ask(server, "m") == (2, 2)


@pytest.mark.parametrize("by_contents", [False, True])
def test_only_an_edit_counts_against_the_stored_changes(tmp_path, by_contents):
    spec = ModelSpec(source=str(model(tmp_path, "1")))

    def now():
        return with_files_as_they_are(declared(spec, [spec]), by_contents)

    record = EndpointRecord("m", declared=now())
    if not by_contents:  # Earlier releases stored this digest, and no other.
        assert record.declared.files == cache_key([fingerprint_of(spec.order("model"))])
    model(tmp_path, "0", "unrelated.py")
    assert has_followed(record, now())
    (requirements := tmp_path / "requirements.txt").touch()
    assert not has_followed(record, now())
    requirements.unlink()
    model(tmp_path, "22")
    assert not has_followed(record, now())

    second = Snapshot("2", ModelSpec(source=str(model(tmp_path, "2", "second.py"))), None)
    versions = VersionRecord(1, Snapshot("1", spec, None)), VersionRecord(2, second)
    record = EndpointRecord("m", versions, declared=now())
    model(tmp_path, "333", "second.py")
    assert has_followed(record, now())
    (tmp_path / "second.py").unlink(), (tmp_path / "unrelated.py").unlink()
    assert has_followed(record, now())
    model(tmp_path, "4444")
    assert not has_followed(record, now())
    (tmp_path / "model.py").unlink()
    assert has_followed(record, now())


def deployed(count):
    record = EndpointRecord("m")
    for number in range(1, count + 1):
        record = changes.with_version(record, Snapshot(str(number), ModelSpec(), None))
        record = changes.placed(record, number, Version(), None)
    return record


@pytest.mark.parametrize("count", [2, 3])
def test_a_rollback_undoes_a_switch(count):
    by_traffic = changes.retrafficked(deployed(count), TrafficChange({"1": 100}))
    for switched in (by_traffic, changes.rolled_back(deployed(count), "1")):
        assert changes.rolled_back(switched).traffic.serving == [count]


def test_a_version_whose_number_is_taken_moves_and_is_not_lost():
    own = VersionRecord(2, Snapshot("own", ModelSpec(), None), labels={"folder": "x"})
    running = EndpointRecord("m", (own,), Traffic({2: 100}), (2,), 2)
    for record in (
        changes.with_numbered_versions(deployed(2), [own], {}, "folder"),
        changes.merged(running, deployed(2)),
    ):
        assert {each.number: each.model.id for each in record.versions} == {1: "1", 2: "own", 3: "2"}
        assert (record.traffic.serving, changes.rolled_back(record).traffic.serving) == ([2], [3])


def test_a_folder_of_versions_and_a_models_config_are_endpoints_like_any_other(tmp_path):
    for name in ("folder", "listed"):
        times(tmp_path / name / "1/model.onnx", 1)
    (config := tmp_path / "models.config").write_text(
        'model_config_list { config { name: "listed" base_path: "listed" } }'
    )
    command, three = (tmp_path / "home", tmp_path / "folder", config), times(tmp_path / "three.onnx", 3)
    with managed(*command) as server:
        for name in ("folder", "listed"):
            assert weights(server.api.deploy(name, three, weight=50)) == {1: 50, 2: 50}
    with managed(*command) as server:
        assert factors(server, "folder", 6) == factors(server, "listed", 6) == {1, 3}
        (tmp_path / "folder/5").mkdir()
        (tmp_path / "folder/5/model.onnx").write_bytes(three.read_bytes())
        wait_until(lambda: weights(server.api.endpoint("folder")) == {5: 100}, 90)
        (tmp_path / "folder/1/model.onnx").write_bytes(three.read_bytes())
        assert weights(server.api.rollback("folder")) == {1: 100}
        assert factors(server, "folder") == {1}
        server.api.undeploy("listed")
    with contextlib.closing(sqlite3.connect(tmp_path / "home/state/state.db")) as database:
        ((name, body),) = database.execute("SELECT name, body FROM records WHERE kind = 'endpoint'")
    assert (name, [each["number"] for each in json.loads(body)["versions"]]) == ("folder", [1, 2, 5])


@contextlib.contextmanager
def held_download(body):
    """Its URL, and the event that ends its dripping."""
    go = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            sent = 0
            while sent < len(body) - 1 and not go.wait(0.05):
                sent += self.wfile.write(body[sent : sent + 1])
            self.wfile.write(body[sent:])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{files.server_port}/model.py", go
        finally:
            go.set()
            files.shutdown()


def test_the_port_opens_at_once_and_each_step_of_a_deploy_is_shown(tmp_path):
    (gate := tmp_path / "gate").touch()
    waits = (
        f"import os, time\nwhile os.path.exists({str(gate)!r}): time.sleep(0.05)\ndef predict(x): return 7"
    )
    model(tmp_path / "p", waits)
    (pipeline := tmp_path / "p/pipeline.yaml").write_text("steps:\n  only: {source: model.py}\n")
    body = b"def predict(x): return 1\n" + b"#" * 10_000
    with (
        managed(tmp_path / "home", f"p={pipeline}", until="/health/live") as server,
        ThreadPoolExecutor() as pool,
        held_download(body) as (url, go),
    ):
        server.expects_tracebacks = True

        def deploy_of(name):
            listed = {each["name"]: each["deploys"] for each in server.api.endpoints()}
            return (listed.get(name) or [{}])[0]

        try:
            wait_until(lambda: deploy_of("p").get("step") == "starting")
            assert server.post("1", "/predict/p").status_code == 503
            (shown,) = server.get("/console/state").json()["endpoints"][0]["deploys"]
            assert shown["step"] == "starting" and "source" not in shown
            deploying = pool.submit(server.api.deploy, "far", url)
            wait_until(lambda: deploy_of("far").get("step") == "waiting")
        finally:
            gate.unlink()
        seen = wait_until(lambda: (now := deploy_of("far")).get("done") and now)
        assert (seen["step"], seen["total"]) == ("downloading", len(body))
        assert f"far: deploying {url}: downloading model.py, " in server.run("list")
        go.set()
        assert deploying.result()["deploys"] == []
        assert server.post("1", "/predict/p").json() == 7

        with pytest.raises(haizen.HaizenError):
            server.api.deploy("far", model(tmp_path / "bad", "import absent_module\ndef predict(x): ..."))
        assert "failed: far cannot start: model.py" in server.run("list")
        deploying = pool.submit(server.api.deploy, "far", doubler(tmp_path / "double.onnx"), force=True)
        wait_until(lambda: (now := deploy_of("far")).get("step") == "compiling" and now["subject"], 120)
        deploying.result()
        assert deploy_of("far") == {}


def test_deploys_that_overlap_are_shown_and_settled_in_the_order_of_their_asking(tmp_path):
    def gated(name, then=""):
        (gate := tmp_path / f"{name}.gate").touch()
        waits = f"import os, time\nwhile os.path.exists({str(gate)!r}): time.sleep(0.05)\n"
        return model(tmp_path / name, f"{waits}{then}\ndef predict(x): return {name!r}"), gate

    (first, loading), (bad, failing), (good, starting) = gated("m"), gated("bad", "1 / 0"), gated("good")
    with (
        ThreadPoolExecutor() as pool,
        managed(tmp_path / "home", f"m={first}", until="/health/live") as server,
    ):
        server.expects_tracebacks = True

        def steps():
            return [step["step"] for each in server.api.endpoints() for step in each["deploys"]]

        wait_until(lambda: steps() == ["starting"])
        dropped = pool.submit(server.api.deploy, "m", model(tmp_path / "n", "2"))
        wait_until(lambda: steps() == ["starting", "waiting"])
        server.api.undeploy("m")
        loading.unlink()
        with pytest.raises(haizen.HaizenError, match="this deploy is dropped"):
            dropped.result()
        assert server.api.endpoints() == []

        earlier = pool.submit(server.api.deploy, "m", bad)
        wait_until(lambda: steps() == ["starting"])
        later = pool.submit(server.api.deploy, "m", good)
        wait_until(lambda: len(steps()) == 2)
        failing.unlink()
        assert "ZeroDivisionError" in str(earlier.exception())
        starting.unlink()
        assert later.result()["deploys"] == []


def test_code_is_served_from_a_snapshot_though_the_cache_cannot_be_written(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "cache").touch()
    with managed(home, file := model(tmp_path / "m", DIES.format(1))) as server:
        file.unlink()
        assert server.post("-1").status_code >= 500
        wait_until(lambda: server.post("0").text.strip() == "1")
