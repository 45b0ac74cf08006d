"""A server with a state of its own, and small models to deploy on it."""

import contextlib
import http.client
import json
import subprocess
import sys
import textwrap
import threading
from collections import Counter
from urllib.parse import urlsplit

import pytest
from support import ROOT, error_line, need, serve, succeed

import haizen


def model(folder, body, name="model.py"):
    """`body` is an expression of x, or a whole file."""
    text = textwrap.dedent(body) if "def " in body else f"def predict(x: float):\n    return {body}\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


@contextlib.contextmanager
def managed(home, *arguments, env=None, **options):
    env = {"HAIZEN_HOME": str(home)} | (env or {})
    with serve(*arguments, env=env, **options) as server:
        server.home, server.env = home, env
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HAIZEN_HOME", str(home))
            server.api = haizen.Client(server.url)
        server.run = lambda *words: succeed(*words, env=env).stdout
        server.json = lambda *words: json.loads(server.run(*words, "--json"))
        server.refusal = lambda *words: error_line(*words, env=env)
        yield server


def weights(endpoint):
    return {each["version"]: each["weight"] for each in endpoint["versions"] if each["state"] != "stopped"}


def ask(server, name, x=1, **headers):
    """The version that answered, and its answer."""
    response = server.post(json=x, path=f"/predict/{name}", headers=headers)
    assert response.status_code == 200, response.text
    return int(response.headers["x-haizen-version"]), response.json()


@contextlib.contextmanager
def under_load(url, clients=3):
    """Counts each (status, version, body) until the block ends."""
    seen, is_over = [Counter() for _ in range(clients)], threading.Event()
    total, address = Counter(), urlsplit(url)

    def client(counts):
        # httpx would spend more on each request than the server does.
        with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=60)) as connection:
            while not is_over.wait(0.004):
                try:
                    connection.request("POST", address.path, b"1", {"Content-Type": "application/json"})
                    reply = connection.getresponse()
                    body = reply.read().decode().strip()
                    counts[reply.status, reply.getheader("x-haizen-version"), body] += 1
                except (OSError, http.client.HTTPException) as error:
                    counts[0, None, repr(error)] += 1
                    connection.close()

    threads = [threading.Thread(target=client, args=(each,)) for each in seen]
    for thread in threads:
        thread.start()
    try:
        yield total
    finally:
        is_over.set()
        for thread, counts in zip(threads, seen, strict=True):
            thread.join()
            total.update(counts)


def need_namespaces():
    need(subprocess.run(["unshare", "-rnm", "true"]).returncode == 0, "this user cannot make namespaces")


def with_only_loopback(script, *arguments):
    """Runs one of scenarios/, and all that it starts, where no other network exists."""
    need_namespaces()
    command = ["unshare", "-rn", sys.executable, ROOT / "tests/scenarios/offline.py", script, *arguments]
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-6000:]
    assert finished.stdout.endswith("done\n")
