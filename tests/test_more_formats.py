"""What 0.1.0 stored beyond the samples of test_formats.py still opens, whole. None of it is ever rewritten.

Stored digests include a source's full path, so these were written and are opened under /proc/self/cwd.
"""

import contextlib
import functools
import http.server
import json
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
from edge_support import Agent, Listener, Mosquitto, write_group
from managed import ask, managed
from postgres import Postgres
from support import message_of, serve
from torchserve_support import TorchServe

import haizen

KEPT = Path(__file__).with_name("formats") / "0.1.0"
COMMAND = "m=/proc/self/cwd/app/model.py"


def assert_the_split_holds(server, api, **key):
    versions = [(each["version"], each["alias"], each["weight"]) for each in api.endpoint("m")["versions"]]
    assert versions == [(1, "", 75), (2, "next", 25)]
    assert {ask(server, "m", 5, **key) for _ in range(20)} == {(1, 6), (2, 50)}


def with_the_app(sample, folder):
    """The file on the command line is as it was then, to its date."""
    shutil.copytree(KEPT / sample / "app", folder / "app")
    os.utime(folder / "app/model.py", ns=(10**18, 10**18))


def test_a_second_version_of_the_command_lines_model_outlives_the_upgrade(tmp_path):
    with_the_app("command_line", tmp_path)
    shutil.copytree(KEPT / "command_line/state", tmp_path / "home/state")
    with managed(tmp_path / "home", COMMAND, cwd=tmp_path) as server:
        assert_the_split_holds(server, server.api)
        server.api.rollback("m")
        assert {ask(server, "m", 5) for _ in range(4)} == {(1, 6)}


def test_a_stored_pipeline_has_its_steps_from_elsewhere_and_its_inner_pipeline(tmp_path):
    shutil.copytree(KEPT / "pipeline/state", tmp_path / "home/state")
    with managed(tmp_path / "home", cwd=tmp_path) as server:
        assert ask(server, "p", 1) == (1, -(1 * 2 + 100) * 2)


def test_a_postgresql_state_has_its_endpoint_its_key_and_its_job(tmp_path):
    with_the_app("postgres", tmp_path)
    key = {"Authorization": f"Bearer {(KEPT / 'postgres/key.txt').read_text().strip()}"}
    with Postgres() as database:
        database.rows((KEPT / "postgres/state.sql").read_text())
        env = {"HAIZEN_HOME": str(tmp_path / "home"), "HAIZEN_STATE": database.url(), "HAIZEN_API_KEY": "own"}
        with serve(COMMAND, env=env, cwd=tmp_path) as server:
            api = haizen.Client(server.url, key="own")
            assert_the_split_holds(server, api, **key)
            assert "it is for: m" in message_of(server.post(path="/predict/other", headers=key), 403)
            (job,) = api.jobs()
            assert job["state"] == "failed"
            (tmp_path / "late.jsonl").write_text("5\n")
            assert api.wait_for_job(api.resume_job(job["id"])["id"])["state"] == "succeeded"
            assert json.loads((tmp_path / "out.jsonl").read_text()) == {"input": 5, "prediction": 50}
            api.rollback("m")
            assert ask(server, "m", 5, **key) == (1, 6)


def test_a_torchserve_snapshot_restores_its_models_and_their_settings(tmp_path):
    server = TorchServe(tmp_path, env={"HAIZEN_HOME": str(tmp_path / "home")})
    shutil.copytree(KEPT / "torchserve/store", server.store, dirs_exist_ok=True)
    (snapshot,) = (KEPT / "torchserve/config").iterdir()
    (tmp_path / "logs/config").mkdir(parents=True)
    on_free_ports = server.addresses + re.sub(r"(?m)^\w+_(address|port)=.*\n", "", snapshot.read_text())
    (tmp_path / "logs/config" / snapshot.name).write_text(on_free_ports)
    with server.started(usual=("--dt",)):
        assert (server.names(), server.describe("idle")["workers"]) == (["idle", "m"], [])
        described = server.describe("m")
        assert [described[key] for key in ("modelVersion", "batchSize", "maxBatchDelay")] == ["2.0", 3, 7]
        assert [server.do("", name).text for name in ("m", "m/1.0")] == ["2.0", "1.0"]


class _Proxy(http.server.SimpleHTTPRequestHandler):
    """The release names http://releases.invalid."""

    def translate_path(self, path):
        return str(KEPT / "fleet/store" / path.rpartition("/")[2])


@contextlib.contextmanager
def proxy_to_the_store():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Proxy) as proxy:
        threading.Thread(target=functools.partial(proxy.serve_forever, 0.01), daemon=True).start()
        try:
            yield {"http_proxy": f"http://127.0.0.1:{proxy.server_port}", "no_proxy": "", "NO_PROXY": ""}
        finally:
            proxy.shutdown()


@pytest.mark.parametrize("origin", ["holdings", "release"])
def test_a_device_runs_a_release_that_it_holds_or_hears_of(tmp_path, origin):
    fleet = {"name": "shop", "keys": [(KEPT / "fleet/key.pub").read_text().strip()]}
    with Mosquitto(tmp_path) as broker, Listener(broker) as client, proxy_to_the_store() as env:
        idle = {"f.py": "def handler(event, context): ..."}
        group = write_group(tmp_path / "a", broker.url, idle, fleet=fleet, functions={"f": {"code": "f.py"}})
        if origin == "holdings":
            shutil.copytree(KEPT / "fleet/device", tmp_path / "a/home/edge/a")
        else:
            client.send("haizen/shop/release", (KEPT / "fleet/release.json").read_bytes(), retain=True)
        with Agent(group, env).ready().says(*["running release"] * (origin == "release")):
            assert [client.ask(f"a/{kind}", 1, "a/answer") for kind in ("model", "function")] == [3, 3]
