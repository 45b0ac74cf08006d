"""A real Mosquitto, agents as processes, and a client that listens to everything."""

import contextlib
import json
import os
import select
import shutil
import socket
import socketserver
import subprocess
import textwrap
import threading

import psutil
import yaml
from aws_support import is_open
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from support import HAIZEN, free_port, is_gone, need, wait_until

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")


class Mosquitto:
    """`port` is for agents, with `settings`. The test's own client comes in by another, which is plain."""

    def __init__(self, folder, settings="", shared=""):
        need(MOSQUITTO, "mosquitto is not installed")
        self.port, self.plain_port, self._config = free_port(), free_port(), folder / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._config.write_text(
            f"user root\nper_listener_settings true\nmax_queued_messages 10000\n{shared}\n"
            f"listener {self.plain_port} 127.0.0.1\nallow_anonymous true\n"
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\n{settings}\n"
        )

    def start(self):
        self.process = subprocess.Popen([MOSQUITTO, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_until(lambda: is_open(self.port) and is_open(self.plain_port))
        return self

    def stop(self, *_):
        self.process.terminate()
        self.process.wait()

    __enter__, __exit__ = start, stop


@contextlib.contextmanager
def hanging_up_on(word, broker, last_words=b""):
    """The URL of a relay that closes any connection that sends it, as AWS does on a forbidden filter."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", broker.port)) as far, contextlib.suppress(OSError):
                other = {self.request: far, far: self.request}
                while (
                    data := (end := select.select(list(other), [], [])[0][0]).recv(65536)
                ) and word not in data:
                    other[end].sendall(data)
                self.request.sendall(last_words)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"mqtt://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()


class Listener:
    def __init__(self, broker, name="", pattern="#"):
        """With a name, the broker keeps its messages while it is away."""
        self._heard, subscribed = [], threading.Event()
        self._client = client = Client(CallbackAPIVersion.VERSION2, name, clean_session=not name)
        client.on_connect = lambda *_: client.subscribe([(pattern, 1), ("$aws/#", 1)])
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_message = lambda _c, _d, message: self._heard.append((message.topic, message.payload))
        client.reconnect_delay_set(0.05, 0.2)
        client.connect("127.0.0.1", broker.plain_port)
        client.loop_start()
        assert subscribed.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def send(self, topic, payload=b"{}", **options):
        payload = payload if isinstance(payload, bytes) else json.dumps(payload)
        self._client.publish(topic, payload, 1, **options).wait_for_publish(30)

    def on(self, topic):
        return [payload for heard, payload in list(self._heard) if heard == topic]

    def wait_for(self, topic, count=1, seconds=90):
        wait_until(lambda: len(self.on(topic)) >= count, seconds)
        return self.on(topic)

    def ask(self, topic, payload, reply):
        before = len(self.on(reply))
        self.send(topic, payload)
        return json.loads(self.wait_for(reply, before + 1)[before])


def write_group(folder, broker, files=None, **keys):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    group = json.loads(json.dumps({"broker": broker, "name": folder.name} | keys, default=str))
    (folder / "group.yaml").write_text(yaml.safe_dump(group))
    return folder / "group.yaml"


class Agent:
    def __init__(self, group, env=None, under=(), program=HAIZEN):
        self._log, self.home = group.with_name("agent.log"), group.with_name("home")
        self.env = {"HAIZEN_HOME": str(self.home)} | (env or {})
        with self._log.open("w") as log:
            command = [*under, program, "edge", group]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | self.env)

    @property
    def log(self):
        return self._log.read_text()

    def says(self, *texts, seconds=180):
        def has_said():
            log, has_ended = self.log, self.process.poll() is not None
            assert not has_ended, self.log
            return all(text in log for text in texts)

        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            wait_until(has_said, seconds, lasts=True)
            on_failure.pop_all()
        return self

    def ready(self, seconds=180):
        return self.says(" is ready, with", "connected to", seconds=seconds)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.process.pid).children()
            self.process.kill()
            self.process.wait()
            wait_until(lambda: all(map(is_gone, children)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.kill()
        print(self.log)
        assert "\nTraceback" not in self.log  # A function's own has its name in front.


def error_in(answer):
    return answer["error"]["message"]
