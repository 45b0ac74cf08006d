"""The agent's models, its broker and its spool."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess

import httpx
import psutil
import pytest
from edge_support import Agent, Listener, Mosquitto, error_in, hanging_up_on, write_group
from pictures import picture, saved
from support import error_line, free_port, need, succeed, wait_until

from haizen.core.errors import HaizenError
from haizen.deploy.edge.group_file import read_group
from haizen.deploy.edge.spool import Spool
from haizen.deploy.edge.topics import wildcards_in, without_overlaps

ECHO = {"echo.py": "def handler(event, context):\n    return event\n"}
ECHOES = {
    "functions": {"echo": {"code": "echo.py"}},
    "subscriptions": [{"topic": "in", "to": "echo", "reply": "out"}],
}
# It counts from where the file says that the last one stopped, and notes each number once it is published.
COUNTER = """
    import greengrasssdk, os, pathlib, time
    done, go = (pathlib.Path(__file__).with_name(name) for name in ("done", "go"))
    while not go.exists():
        time.sleep(0.01)
    for number in range(int(done.read_text()) if done.exists() else 0, int(go.read_text())):
        greengrasssdk.client("iot-data").publish(topic="results", payload=str(number))
        done.write_text(str(number + 1))
    def handler(event, context):
        pass
"""


def count_to(folder, number):
    (folder / "next").write_text(str(number))
    (folder / "next").rename(folder / "go")


def has_counted(folder, number):
    return wait_until(lambda: (folder / "done").exists() and (folder / "done").read_text() == str(number), 90)


def test_the_smallest_group_answers_as_predict_does(classifier, tmp_path):
    succeed("compile", classifier, "-o", tmp_path / "r.haizen", "--target", "linux-x86_64")
    port, photos = (
        free_port(),
        [saved(picture(*size, seed=n)) for n, size in enumerate([(2000, 1500), (70, 70)] * 5)],
    )
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        (group := tmp_path / "group.yaml").write_text(
            f"broker: {broker.url}\nmodels:\n  r: {{source: r.haizen}}\nhttp: {port}\nsubscriptions:\n"
            "  - {topic: photos/+, to: r, reply: results}\n"
            "  - {topic: 'by/+/#', to: r, reply: 'seen/{2}/{1}'}\n"
        )
        assert "accepts" in succeed("edge", group, "--check").stdout
        with Agent(group).ready() as agent:
            for photo in photos:
                client.send("photos/door", photo)
            expected = [
                httpx.post(f"http://127.0.0.1:{port}/predict", content=each).json() for each in photos
            ]
            for found, wanted in zip(map(json.loads, client.wait_for("results", 10)), expected, strict=True):
                assert found == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in wanted]
            assert "image" in error_in(client.ask("photos/door", b"hello", "results"))
            assert "empty" in error_in(client.ask("photos/door", b"", "results"))
            assert client.ask("by/a/b/c", photos[1], "seen/b/c/a")[0]["label"] == expected[1][0]["label"]
            assert "haizen_edge_connected 1" in httpx.get(f"http://127.0.0.1:{port}/metrics").text
            assert "running already" in error_line("edge", group, env=agent.env)

            client.send("photos/door", photos[0])
            client.ask("by/a/b/c", b"x", "seen/b/c/a")
            agent.process.send_signal(signal.SIGTERM)
            assert agent.process.wait(60) == 0
            assert len(client.wait_for("results", 13)) == 13


def test_200_results_outlast_a_stopped_broker_and_a_killed_agent(tmp_path):
    broker = Mosquitto(tmp_path, shared=f"persistence true\npersistence_location {tmp_path}/").start()
    functions = {"counter": {"code": "counter.py", "pinned": True}}
    group = write_group(tmp_path / "a", broker.url, {"counter.py": COUNTER}, functions=functions)
    try:
        with Listener(broker, "keeper") as client:
            with Agent(group).ready() as agent:
                broker.stop()
                agent.says("lost the broker", f"cannot reach the broker {broker.url}: Connection refused")
                count_to(group.parent, 120)
                has_counted(group.parent, 120)
                agent.kill()
            count_to(group.parent, 200)
            with Agent(group).says("the spool holds 120 messages"):
                has_counted(group.parent, 200)
                broker.start()
                assert client.wait_for("results", 200) == [b"%d" % number for number in range(200)]
    finally:
        broker.stop()


def test_a_full_spool_drops_the_oldest_and_counts_them(tmp_path):
    spool = Spool(path := tmp_path / "spool.db", 1000)
    for number in range(25):
        spool.add("t", b"%067d" % number)
    with pytest.raises(HaizenError, match="more than the spool holds"):
        spool.add("t", bytes(1000))
    spool.close()
    spool = Spool(path, 1000)
    assert (spool.waiting, spool.dropped, int(spool.after(0).payload)) == (10, 15, 15)
    spool.close()

    sqlite3.connect(path).executescript("PRAGMA user_version = 2").close()
    with pytest.raises(HaizenError, match="spool format 2"):
        Spool(path, 1000)
    (path := tmp_path / "other.db").write_bytes(b"noise" * 1000)
    assert Spool(path, 1000).waiting == 0
    assert next(tmp_path.glob("other.db.corrupt-*")).read_bytes() == b"noise" * 1000


def test_aws_limits_and_a_message_that_the_broker_will_never_take(tmp_path):
    # It waits, since what is sent after the broker has hung up would reach no session.
    files = {"echo.py": "import time\ndef handler(n, _):\n    time.sleep(n == 60_000)\n    return 'x' * n\n"}
    with Mosquitto(tmp_path, shared="max_packet_size 50000") as broker, Listener(broker) as client:
        group = write_group(tmp_path / "a", broker.url, files, aws_iot=True, **ECHOES)
        with Agent(group).ready() as agent:
            assert "AWS IoT Core takes 131,072" in error_in(client.ask("in", 131_071, "out"))
            for size in (60_000, 1, 2):
                client.send("in", size)
            assert client.wait_for("out", 3)[1:] == [b'"x"', b'"xx"']
            assert "hung up 5 times on one message to out" in agent.log


def test_a_filter_that_the_broker_hangs_up_on_costs_no_other(tmp_path):
    routes = [{"topic": topic, "to": "echo", "reply": "out"} for topic in ("banned", "in")]
    with Mosquitto(tmp_path) as broker, Listener(broker) as client, hanging_up_on(b"banned", broker) as url:
        group = write_group(tmp_path / "a", url, ECHO, **ECHOES | {"subscriptions": routes})
        with Agent(group).ready() as agent:
            assert client.ask("in", 1, "out") == 1
            assert "hung up on a subscription to banned" in agent.log


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name, authority in (
        ("ca", ""),
        ("other", ""),
        ("broker", "ca"),
        ("device", "ca"),
        ("stranger", "other"),
    ):
        command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
        command += f"-keyout {name}.key -out {name}.crt -addext subjectAltName=IP:127.0.0.1"
        command += f" -CA {authority}.crt -CAkey {authority}.key" if authority else ""
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_mutual_tls_and_each_way_to_get_it_wrong(certificates, tmp_path):
    def group(url, ca="ca.crt", cert="device.crt", key="device.key"):
        tls = {name: certificates / file for name, file in (("ca", ca), ("cert", cert), ("key", key)) if file}
        return write_group(tmp_path / "a", url, ECHO, **ECHOES, **({"tls": tls} if tls else {}))

    settings = "require_certificate true\ncafile {0}/ca.crt\ncertfile {0}/broker.crt\nkeyfile {0}/broker.key"
    with Mosquitto(tmp_path, settings.format(certificates)) as broker, Listener(broker) as client:
        url = broker.url.replace("mqtt:", "mqtts:")
        with Agent(group(url)).ready():
            for size in (1, 16_000, 300_000):
                assert client.ask("in", "x" * size, "out") == "x" * size
        stranger = {"cert": "stranger.crt", "key": "stranger.key"}
        with Agent(group(url, **stranger)) as agent:
            agent.says(f"accept the certificate {certificates}/stranger.crt", "trying again")
        for cause, address, files in (
            ("is not trusted", url, {"ca": "other.crt"}),
            ("Hostname mismatch", url.replace("127.0.0.1", "localhost"), {}),
            ("may want a client certificate", url, {"cert": None, "key": None}),
            ("is not the key of the certificate", url, {"key": "other.key"}),
            ("tls.ca: cannot read", url, {"ca": "absent.crt"}),
            ("is not a certificate", url, {"ca": "ca.key"}),
            ("write mqtts://", broker.url, dict.fromkeys(("ca", "cert", "key"))),
            ("TLS", f"mqtts://127.0.0.1:{broker.plain_port}", {}),
        ):
            assert cause in error_line("edge", group(address, **files), "--check")


def test_a_password_is_sent_and_never_shown(tmp_path):
    need(shutil.which("mosquitto_passwd"), "mosquitto is not installed")
    subprocess.run(["mosquitto_passwd", "-b", "-c", tmp_path / "users", "pi", "s3@cret"], check=True)
    with Mosquitto(tmp_path, f"password_file {tmp_path}/users") as broker:
        right, wrong = (broker.url.replace("//", f"//pi:{each}@") for each in ("s3%40cret", "wr0ng"))
        assert (
            "cret"
            not in succeed("edge", write_group(tmp_path / "a", right, ECHO, **ECHOES), "--check").stdout
        )
        line = error_line("edge", write_group(tmp_path / "a", wrong, ECHO, **ECHOES), "--check")
        assert line.endswith(f"the broker {broker.url} refused this client: Not authorized")


GOOD = "broker: mqtt://127.0.0.1\nmodels: {r: {source: r.haizen}}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected the keys"),
        ("broker: [", "line 1"),
        ("models: {r: {source: a}}", "missing required field `broker`"),
        (GOOD.replace("mqtt:", "http:"), "broker must be mqtt://"),
        (GOOD + "subscription: []", "did you mean 'subscriptions'"),
        (GOOD + "subscriptions: [{topic: a, to: r, replay: b}]", r"subscriptions\[0\]; did you mean 'reply'"),
        (GOOD + "subscriptions: [{topic: a, to: rr, reply: b}]", "subscription 1: `to` cannot be 'rr'"),
        (GOOD + "subscriptions: [{topic: a, to: r}]", "needs `reply`"),
        (GOOD + "subscriptions: [{topic: a/#/b, to: r, reply: b}]", "whole last one"),
        (GOOD + "subscriptions: [{topic: a, to: r, reply: b/+}]", "has a wildcard"),
        (GOOD + "subscriptions: [{topic: a/+, to: r, reply: 'b/{2}'}]", r"\{2\} stands for nothing"),
        (GOOD + "subscriptions: [{topic: a/+, to: r, reply: a/out}]", "without end"),
        (GOOD + "subscriptions: [{topic: a, to: r, reply: b}, {topic: b, to: r, reply: a}]", "without end"),
        (GOOD + "aws_iot: true\nsubscriptions: [{topic: a, to: r, reply: 1/2/3/4/5/6/7/8/9}]", "7 slashes"),
        (GOOD + "functions: {r: {code: a.py}}", "'r' is taken"),
        (GOOD + "functions: {f: {code: a.py, models: {ml: m}}}", "must be an absolute path"),
        (GOOD + "name: ../x", "cannot name a device"),
        (GOOD + "tls: {ca: a}", "must start with mqtts://"),
    ],
)
def test_a_bad_group_file_is_named(tmp_path, text, cause):
    (group := tmp_path / "group.yaml").write_text(text)
    with pytest.raises(HaizenError, match=f"group.yaml: .*{cause}"):
        read_group(group)


def test_a_missing_model_ends_the_agent(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"mqtt://127.0.0.1:{silent.getsockname()[1]}"
        line = error_line("edge", write_group(tmp_path / "a", url, models={"r": {"source": "r.haizen"}}))
    assert line.endswith(f"r cannot start: {tmp_path}/a/r.haizen: no such file or folder")


def test_filters():
    assert wildcards_in("a/+/#", "a/b") == ["b", ""]
    assert wildcards_in("+/+", "/x") == ["", "x"]
    assert [wildcards_in(each, "$aws/x") for each in ("#", "+/x", "$aws/x/+", "$aws")] == [None] * 4
    assert without_overlaps(["a/#", "a/+", "a", "b/+", "b/c", "b/c/#"]) == {"a/#", "b/+", "b/c/#"}


def test_the_systemd_unit(tmp_path):
    need(shutil.which("systemd-analyze"), "systemd is not installed")
    group = write_group(tmp_path / 'my "100%" $pi', "mqtt://127.0.0.1", ECHO, name="pi", **ECHOES)
    (unit := tmp_path / "haizen-edge.service").write_text(succeed("edge", group, "--systemd").stdout)
    assert r'my \"100%%\" $$pi/group.yaml"' in unit.read_text()
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, env=env)
    assert (verdict.returncode, unit.name in verdict.stderr) == (0, False), verdict.stderr


def test_a_flood_is_refused_in_order_and_holds_no_memory(tmp_path):
    code = "import os, time\ndef handler(event, _):\n    while not os.path.exists('go'): time.sleep(0.01)\n"
    functions = {
        "echo": {"code": "echo.py", "pinned": True, "encoding": "binary"},
        "mark": {"code": "mark.py"},
    }
    routes = [*ECHOES["subscriptions"], {"topic": "mark", "to": "mark", "reply": "marked"}]
    files = {"echo.py": code + "    return event[0]", "mark.py": ECHO["echo.py"]}
    with (
        Mosquitto(tmp_path) as broker,
        Listener(broker, pattern="out") as client,
        Listener(broker, pattern="marked") as other,
    ):
        group = write_group(tmp_path / "a", broker.url, files, functions=functions, subscriptions=routes)
        with Agent(group).ready() as agent:
            for number in range(150):
                client.send("in", bytes([number]) * 2_000_000)
            other.ask("mark", 0, "marked")
            assert psutil.Process(agent.process.pid).memory_info().rss < 220e6
            group.with_name("go").touch()
            answers = list(map(json.loads, client.wait_for("out", 150)))
    assert 30 < sum(answer == number for number, answer in enumerate(answers)) < 70
    assert all(each == n or each["error"]["code"] == "overloaded" for n, each in enumerate(answers))


def test_a_retained_message_is_answered_once_and_a_kept_session_loses_none(tmp_path):
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        group = write_group(tmp_path / "a", broker.url, ECHO, **ECHOES)
        client.send("in", 0, retain=True)
        with Agent(group).ready() as agent:
            client.wait_for("out")
            with Listener(broker, "a", "in/other"):  # It takes the agent's place.
                agent.says("is another client named a?")
            wait_until(lambda: agent.log.count("connected to") > 1)
            client.ask("in", 1, "out")
            agent.process.terminate()
            assert agent.process.wait(60) == 0
        client.send("in", 2)
        succeed("edge", group, "--check")  # It must leave that message to the agent.
        client.send("in", 2, retain=True)
        with Agent(group).ready():
            assert client.wait_for("out", 4) == [b"0", b"1", b"2", b"2"]
