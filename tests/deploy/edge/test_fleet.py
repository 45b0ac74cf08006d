"""Signed releases, on their way to several agents."""

import contextlib
import http.server
import json
import os
import threading
from urllib.parse import urlsplit

import numpy as np
import pytest
from edge_support import Agent, Listener, Mosquitto, write_group
from models import save_graph
from support import error_line, free_port, haizen, succeed, wait_until

ROUTES = [
    {"topic": "{device}/model", "to": "m", "reply": "{device}/answer"},
    {"topic": "{device}/function", "to": "f", "reply": "{device}/answer"},
]


class Store(http.server.ThreadingHTTPServer):
    """Serves a folder, with ranges. `change` may alter or cut short what it sends."""

    def __init__(self, folder, change=lambda body: body):
        self.starts, store = [], self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                data = (folder / urlsplit(self.path).path[1:]).read_bytes()
                start = int(self.headers.get("Range", "bytes=0-")[6:-1])
                store.starts.append(start)
                self.send_response(206 if start else 200)
                self.send_header("ETag", '"1"')
                self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
                self.send_header("Content-Length", len(data) - start)
                self.end_headers()
                self.wfile.write(store.change(data[start:]))

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.change = f"http://127.0.0.1:{self.server_port}", change
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Fleet:
    def __init__(self, folder, broker, client):
        self.folder, self.broker, self.client = folder, broker, client
        self.keys = {"name": "shop", "keys": [succeed("fleet", "key", folder / "fleet.key").stdout.strip()]}

    def group(self, name, factor, preamble=""):
        """Its model multiplies by `factor`, and its function answers that number."""
        code = f"import os, time\n{preamble}\ndef handler(event, context):\n    return {factor}\n"
        model = f"def predict(x: int):\n    return x * {factor}\n"
        return write_group(
            self.folder / ".devices" / name,
            self.broker.url,
            {"f/main.py": code, "m.py": model},
            fleet=self.keys,
            models={"m": {"source": "m.py:predict"}},
            functions={"f": {"code": "f"}},
            subscriptions=ROUTES,
        )

    def publish(self, group, *flags, store=None):
        where = ("--store", self.folder / ".store", "--url", store.url) if store else ("--serve", free_port())
        finished = haizen(
            "fleet", "publish", group, "--key", self.folder / "fleet.key", "--json", *where, *flags
        )
        assert "error" not in finished.stderr.lower().replace("assertionerror", ""), finished.stderr
        return finished.returncode, {each["device"]: each for each in json.loads(finished.stdout)}

    def answers(self, device):
        return [self.client.ask(f"{device}/{kind}", 1, f"{device}/answer") for kind in ("model", "function")]


@pytest.fixture
def fleet(tmp_path):
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        yield Fleet(tmp_path, broker, client)


def test_a_corrupt_update_rolls_back_on_one_of_three_and_lands_on_the_others(fleet, tmp_path):
    def flipped(body):
        return body[:-1] + bytes([body[-1] ^ 1])

    with contextlib.ExitStack() as running:
        store, bad_proxy = (
            running.enter_context(Store(tmp_path / ".store", *how)) for how in ((), (flipped,))
        )
        proxies = {"a": store.url, "b": bad_proxy.url, "c": store.url}
        store.url = "http://releases.invalid"  # No proxy is used for loopback.
        agents = [
            running.enter_context(
                Agent(fleet.group(name, 1), {"http_proxy": url, "no_proxy": "", "NO_PROXY": ""})
            )
            for name, url in proxies.items()
        ]
        for agent in agents:
            agent.ready()
        code, devices = fleet.publish(group := fleet.group("desk", 2), store=store)
        assert (code, [each["state"] for each in devices.values()]) == (1, ["running", "failed", "running"])
        assert "does not match its checksum" in devices["b"]["reason"]
        assert [fleet.answers(name) for name in "abc"] == [[2, 2], [1, 1], [2, 2]]

        # Whole, but it does not start on c. Messages keep coming meanwhile, and each is answered.
        bad_proxy.change, before = bytes, len(fleet.client.on("c/answer"))
        fleet.group("desk", 3, "time.sleep(1); assert os.environ['AWS_IOT_THING_NAME'] != 'c', 'no lamp'")
        publishing = threading.Thread(target=lambda: devices.update(fleet.publish(group, store=store)[1]))
        publishing.start()
        sent = 0
        while publishing.join(0.05) or publishing.is_alive():
            fleet.client.send("c/function")
            sent += 1
        assert fleet.client.wait_for("c/answer", before + sent)[before:] == [b"2"] * sent
        assert "no lamp" in devices["c"]["reason"]
        assert [fleet.answers(name) for name in "abc"] == [[3, 3], [3, 3], [2, 2]]

        agents[0].kill()
        rows = [line.split() for line in succeed("fleet", "status", group).stdout.splitlines()]
        assert [row[:4] for row in rows[1:4]] == [
            ["a", "no", str(devices["a"]["version"]), "running"],
            ["b", "yes", str(devices["a"]["version"]), "running"],
            ["c", "yes", str(devices["c"]["version"]), "failed"],
        ]


def test_one_model_a_forgery_and_a_replay(fleet, tmp_path):
    group, topic = fleet.group("desk", 2), "haizen/shop/release"
    with Agent(fleet.group("a", 1)).ready() as agent:
        assert fleet.publish(group, "--model", "m")[0] == 0
        assert fleet.answers("a") == [2, 1]
        assert fleet.publish(fleet.group("desk", 3))[0] == 0
        assert fleet.publish(fleet.group("desk", 4), "--model", "m", "--device", "a")[0] == 0
        assert fleet.answers("a") == [4, 3]
        assert len(list((agent.home / "edge/a/files").iterdir())) == 3  # Of this release and the last.

        first = fleet.client.on(topic)[0]
        for message in (first, b"junk", first.replace(b'"version":20', b'"version":90')):
            fleet.client.send(topic, message)
        agent.says("its signature is not by any of fleet.keys")
        assert fleet.answers("a") == [4, 3]
        assert agent.log.count("fetching release") == 3
    assert (tmp_path / "fleet.key").stat().st_mode & 0o777 == 0o600
    succeed("fleet", "key", other := tmp_path / "other.key")
    assert "no device would take it" in error_line("fleet", "publish", group, "--key", other)
    assert "give --serve" in error_line("fleet", "publish", group, "--key", tmp_path / "fleet.key")


def test_a_loss_of_power_at_each_step_leaves_a_working_version(fleet, tmp_path):
    own, gate = fleet.group("a", 1), tmp_path / "gate"
    wait = f"open('{gate}-reached', 'w')\nwhile not os.path.exists('{gate}'): time.sleep(0.01)"
    group = fleet.group("desk", 2, wait)
    (group.parent / "f/ballast").write_bytes(os.urandom(300_000))
    with Store(
        tmp_path / ".store",
        lambda body: body[:100_000] if len(body) > 250_000 else b"" if len(body) > 999 else body,
    ) as store:
        with Agent(own).ready() as agent:
            fleet.publish(group, "--wait", 0, store=store)
            agent.says("cannot download")
        store.change, store.starts = bytes, []
        with Agent(own).ready():
            wait_until(gate.with_name("gate-reached").exists, 90)
        assert store.starts == [100_000]

    fleet.client.send("haizen/shop/release", b"", retain=True)
    with Agent(own).ready():
        assert fleet.answers("a") == [1, 1]
        gate.touch()
        fleet.client.send("haizen/shop/release", fleet.client.on("haizen/shop/release")[0])
        wait_until(lambda: fleet.answers("a") == [2, 2], 90)
    with Agent(own).ready() as agent:
        assert fleet.answers("a") == [2, 2]
    model = next(agent.home.glob("edge/a/files/*/m.py"))
    whole = model.read_bytes()
    model.write_bytes(bytes(20))
    with Agent(own).says("no longer starts").ready():
        assert fleet.answers("a") == [1, 1]
        model.write_bytes(whole)
        wait_until(lambda: fleet.answers("a") == [2, 2], 90)


def test_a_bundle_that_was_corrupt_before_it_was_signed(fleet, tmp_path):
    models = {"m": {"source": "m.haizen", "keep_samples": True}}  # So that the publisher does not open it.
    group = write_group(tmp_path / "desk", fleet.broker.url, fleet=fleet.keys, models=models)
    graph = save_graph(
        tmp_path / "m.onnx",
        "(float[N, 999] x) => (float[N, 999] y) { y = Mul(x, w) }",
        w=np.full(999, 3, "f"),
    )
    succeed("compile", graph, "-o", bundle := group.with_name("m.haizen"))
    bundle.write_bytes(bundle.read_bytes().replace(np.full(999, 3, "f").tobytes(), bytes(4 * 999)))
    with Agent(fleet.group("a", 1)).ready():
        code, devices = fleet.publish(group, "--model", "m")
        assert (code, devices["a"]["version"]) == (1, 0)
        assert "m.haizen is corrupt" in devices["a"]["reason"]
        assert fleet.answers("a") == [1, 1]


def test_a_model_that_hangs_is_overtaken_and_no_key_travels(fleet, tmp_path):
    def group(code):
        models = {"m": {"source": "m/model.py"}}
        return write_group(
            tmp_path,
            fleet.broker.url,
            {"m/model.py": code, "m/n": "7"},
            fleet=fleet.keys,
            models=models,
            functions={"f": {"code": ".", "handler": "main.handler"}},
            subscriptions=ROUTES,
            name="desk",
        )

    (tmp_path / "main.py").write_text("import os\ndef handler(event, context):\n    return os.listdir()")
    reads_a_neighbour = "def predict(x: int):\n    return int(open(__file__.replace('model.py', 'n')).read())"
    with Store(tmp_path / ".store") as store, Agent(fleet.group("a", 1)).ready() as agent:
        fleet.publish(group("print('hanging')\nimport time\ntime.sleep(600)"), "--wait", 0, store=store)
        agent.says("hanging")
        assert fleet.publish(group(reads_a_neighbour))[0] == 0
        number, files = fleet.answers("a")
        assert (number, {"fleet.key", "group.yaml", "main.py"} & set(files)) == (7, {"main.py"})

        fleet.client.send("haizen/shop/release", b"", retain=True)
        code, devices = fleet.publish(group(reads_a_neighbour), "--model", "m")
        assert (code, "publish the whole group" in devices["a"]["reason"]) == (1, True)

        for path in agent.home.glob("edge/a/files/*/m/n"):
            path.write_text("8")
        assert fleet.publish(group(reads_a_neighbour))[0] == 0
        assert fleet.answers("a")[0] == 7
