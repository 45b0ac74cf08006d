"""`haizen edge` with ResNet-50: its memory, and its latency over MQTT against its own over HTTP."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import servers
from load import MODELS, WORK
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from results import markdown

_MOST_MB = {"int8": 300, "float32": 600}
_MOST_LATENCY = 1.10
_PHOTOS_A_ROUND = 120


class Mqtt:
    """No thread of its own, like the HTTP client. Photos go at QoS 0 or 1, and results come back at that."""

    def __init__(self, port: int, qos: int) -> None:
        self._client, self._qos, self._answers = Client(CallbackAPIVersion.VERSION2), qos, []
        self._client.on_message = lambda _c, _d, message: self._answers.append(message.payload)
        self._client.connect("127.0.0.1", port, keepalive=0)
        self._client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._client.subscribe(f"results/{qos}", qos)

    def ask(self, *photos: bytes) -> list[bytes]:
        self._answers = []
        for photo in photos:
            self._client.publish(f"photos/{self._qos}", photo, self._qos)
        while len(self._answers) < len(photos):
            self._client.loop()
        return self._answers


class Http:
    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port)

    def ask(self, photo: bytes) -> list[bytes]:
        self._connection.request("POST", "/predict", photo)
        return [self._connection.getresponse().read()]


def median_ms(clients: dict[str, Mqtt | Http], photos: list[bytes]) -> dict[str, float]:
    """They take turns with each photo, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in clients}
    for photo, order in zip(photos, itertools.cycle(itertools.permutations(clients))):
        for name in order:
            start = time.perf_counter()
            (answer,) = clients[name].ask(photo)
            times[name].append(time.perf_counter() - start)
            if b'"label"' not in answer:
                raise RuntimeError(answer)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def bundle_in(precision: str, folder: Path, environment: dict[str, str]) -> Path:
    command = [servers.BIN / "haizen", "compile", servers.MODEL, "--target", "linux-x86_64", "--keep-samples"]
    command += ["-o", folder / "r.haizen", *["--samples", MODELS / "samples"] * (precision == "int8")]
    subprocess.run(command, env=os.environ | environment, check=True, stdout=sys.stderr)
    plan = json.loads(zipfile.Path(folder / "r.haizen", "manifest.json").read_text())["plan"]
    if not any(c["outcome"] == "chosen" and c["build"]["precision"] == precision for c in plan["candidates"]):
        raise RuntimeError(f"{precision} was not chosen on this CPU")
    return folder / "r.haizen"


def measure(precision: str, broker_port: int, files: list[Path], rounds: int) -> list[list[str]]:
    (folder := WORK / "run" / f"edge-{precision}").mkdir(parents=True, exist_ok=True)
    # Not the shared home: the keys that other benchmarks store there would make the agent ask for one.
    environment, port = {"HAIZEN_HOME": str(folder / "home")}, servers.free_port()
    (group := folder / "group.yaml").write_text(
        f"broker: mqtt://127.0.0.1:{broker_port}\nhttp: {port}\n"
        f"models: {{r: {{source: {bundle_in(precision, folder, environment).name}}}}}\n"
        "subscriptions: [{topic: photos/+, to: r, reply: 'results/{1}'}]\n"
    )
    command, url = [str(servers.BIN / "haizen"), "edge", str(group)], f"http://127.0.0.1:{port}/predict"
    agent = servers.Server(precision, command, url, folder, environment=environment)
    photos = itertools.cycle([file.read_bytes() for file in files])
    try:
        agent.start(files[0], "image/jpeg")
        clients = {"HTTP": Http(port), "QoS 0": Mqtt(broker_port, 0), "QoS 1": Mqtt(broker_port, 1)}
        times: dict[str, list[float]] = {name: [] for name in clients}
        memory = []
        for turn in range(-1, rounds):  # The first warms up.
            some = list(itertools.islice(photos, _PHOTOS_A_ROUND))
            for name, median in median_ms(clients, some).items():
                times[name] += [median] * (turn >= 0)
            clients["QoS 1"].ask(*some)  # A burst, so that every lane has had its memory.
            memory.append(agent.megabytes("rss"))
    finally:
        agent.stop()
    most = _MOST_MB[precision]
    rows = [
        [
            f"{precision}: peak MB (RSS)",
            f"{max(memory):.0f}",
            "-",
            "-",
            f"at most {most}",
            max(memory) <= most,
        ]
    ]
    for name in ("QoS 0", "QoS 1"):
        ratios = [ours / theirs for ours, theirs in zip(times[name], times["HTTP"], strict=True)]
        ratio = statistics.median(ratios)
        rows.append(
            [
                f"{precision}: p50 ms, MQTT at {name} / HTTP",
                " / ".join(f"{statistics.median(times[each]):.2f}" for each in (name, "HTTP")),
                f"{ratio:.2f}x",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"under {_MOST_LATENCY:.2f}x",
                ratio < _MOST_LATENCY,
            ]
        )
    return [[*row[:-1], "yes" if row[-1] else "NO"] for row in rows]


def compare(photos: list[Path], rounds: int) -> str:
    port, config = servers.free_port(), WORK / "run" / "mosquitto.conf"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n")
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin") or "mosquitto"
    with (
        subprocess.Popen([program, "-c", config], stderr=subprocess.DEVNULL) as broker,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(broker.kill)
        rows = [row for precision in _MOST_MB for row in measure(precision, port, photos, rounds)]
    return markdown([["measure", "figures", "ratio", "range over rounds", "target", "met"], *rows])
