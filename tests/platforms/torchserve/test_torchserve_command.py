"""The flags, config.properties, the environment and snapshots."""

import json
import socket
import ssl
import subprocess

import httpx
import pytest
from support import HAIZEN, is_gone, wait_until
from torchserve_support import PROBE, TorchServe, archive

MODELS = 'models={\\\n  "probe": {\\\n    "1.0": {"batchSize": 3, "marName": "x.mar"}\\\n  }\\\n}\n'
WITH_SNAPSHOTS = ("--dt", "--enable-model-api")


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return archive(tmp_path_factory.mktemp("archive"), "probe").read_bytes()


@pytest.fixture
def server(tmp_path, probe):
    server = TorchServe(tmp_path)
    (server.store / "probe.mar").write_bytes(probe)
    return server


def add(server, text):
    server.config.write_text(server.config.read_text() + text + "\n")


def test_it_detaches_from_a_script_that_reads_its_output_and_stops_leaving_nothing(server):
    command = [HAIZEN, "torchserve", "--model-store", "store", "--models", "probe.mar", "--ncs"]
    try:
        subprocess.run(
            command, cwd=server.folder, env=server.env, capture_output=True, check=True, timeout=60
        )
        key = json.loads((server.folder / "key_file.json").read_text())["inference"]["key"]
        assert server.do("return text", Authorization=f"Bearer {key}").text == "é\n"
        family = [server.front, *server.front.children()]
        assert "already running" in server.run("--model-store", "store").stdout
    finally:
        stopped = server.run("--stop")
    assert stopped.stdout == "TorchServe has stopped.\n"
    wait_until(lambda: all(map(is_gone, family)), 2)
    assert list((server.folder / "tmp").iterdir()) == []
    assert not (server.folder / "key_file.json").exists()


def test_a_stale_pid_file_names_nobody(server):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        (server.folder / "tmp" / ".model_server.pid").write_text(str(bystander.pid))
        assert server.run("--stop").stdout == "TorchServe is not currently running.\n"
        assert bystander.poll() is None
        bystander.kill()


def test_in_the_foreground_it_prints_the_log_and_ends_on_a_signal(server):
    command = [
        HAIZEN,
        "torchserve",
        "--foreground",
        "--model-store",
        "store",
        "--models",
        "probe.mar",
        "--dt",
    ]
    with subprocess.Popen(
        command, cwd=server.folder, env=server.env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(lambda: server.ping() == 200)
            server.do("batch")
            assert "a line from the handler" in process.stdout.readline()
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "  \r\n").replace("=", " : ").encode(),
        lambda text: ("! é\n# a comment\n" + text.replace("=", " ")).encode("latin-1"),
    ],
    ids=["bom", "utf-16", "crlf-colons-blanks", "latin-1"],
)
def test_a_config_file_reads_the_same_however_it_was_saved(server, saved):
    server.config.write_bytes(
        saved(f"{server.addresses}default_workers_per_model=1\nload_models=probe.mar\n{MODELS}")
    )
    with server.started():
        assert [server.describe("probe")[key] for key in ("batchSize", "minWorkers")] == [3, 1]
        assert "warning" not in server.said


def test_the_environment_beats_flags_and_flags_beat_the_file(server):
    add(
        server,
        "enable_envvars_config=true\nload_models=a=probe.mar\njob_queue_size=$$QUEUE$$\ndefault_response_timeout=5",
    )
    server.env |= {"QUEUE": "7", "TS_DEFAULT_RESPONSE_TIMEOUT": "9", "TS_ALLOWED_URLS": "none"}
    with server.started("--models", "b=probe.mar"):
        described = server.describe("b")
        assert (described["responseTimeout"], described["jobQueueStatus"]["remainingCapacity"]) == (9, 7)
        assert (
            "TS_ALLOWED_URLS counts only with enable_envvars_config=true and use_env_allowed_urls=true"
            in server.said
        )
    server.env["TS_LOAD_MODELS"] = "c=probe.mar"
    with server.started("--models", "b=probe.mar"):
        assert server.names() == ["c"]


def test_each_setting_that_is_not_acted_on_gets_one_warning(server):
    add(server, 'vmargs=-Xmx4g\nnumber_of_netty_threads=8\nmodels={"probe": {"1.0": {"batchsize": 2}}}')
    archive(server.store, "split", yaml="parallelType: tp\ndeviceType: cuda\nhandler: {mine: 1}")
    with server.started("--models", "all", "--log-config", "log4j2.xml"):
        warnings = [line for line in server.said.splitlines() if "warning" in line]
    names = [
        "--log-config",
        "vmargs",
        "number_of_netty_threads",
        "batchsize",
        "parallelType",
        "deviceType",
    ]
    assert len(warnings) == len(names)
    assert all(name in line for name, line in zip(names, warnings, strict=True))


def test_broken_models_json_is_an_error_that_leaves_the_models_serving(server):
    add(server, MODELS.replace("3,", "3"))
    with server.started("--models", "probe.mar"):
        assert "error: config.properties: models is not valid JSON: Expecting ',' delimiter" in server.said
        assert server.do("").status_code == 200


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("", [], "Missing mandatory parameter --model-store"),
        ("", ["--model-store", "none"], "--model-store directory not found: none"),
        ("", ["--ts-config", "none.properties"], "none.properties: No such file"),
        ("model_store=store\njob_queue_size=many", [], "config.properties: job_queue_size cannot be 'many'"),
        ("model_store=$$NO_SUCH$$", [], "uses the environment variable NO_SUCH, which is not set"),
        ("model_store=store\nallowed_urls=(", [], "allowed_urls: '(' is not a regular expression"),
        ("model_store=store\nmetrics_address=8082", [], "metrics_address must be like http://HOST:PORT"),
        ("model_store=store\nmetrics_config=none.yaml", [], "none.yaml: No such file"),
        ("model_store=store\nhaizen_snapshot_format=2", [], "has snapshot format 2"),
    ],
)
def test_a_start_that_cannot_work_says_why(server, line, flags, message):
    add(server, line)
    finished = server.run(*flags)
    assert finished.returncode == 1
    assert message in finished.stdout.splitlines()[-1]
    assert "Traceback" not in finished.stdout
    assert list((server.folder / "tmp").iterdir()) == []


@pytest.mark.parametrize("port", ["management", "grpc_inference"])
def test_a_busy_port_is_named(server, port):
    with socket.create_server(("127.0.0.1", server.ports[port])):
        finished = server.run("--model-store", "store")
    assert finished.returncode == 1
    assert f"is already in use; choose another with {port}_" in finished.stdout


def test_a_snapshot_restores_what_the_api_changed_but_flags_win(server):
    archive(server.store, "probe", version="2.0", file="second.mar")
    with server.started("--models", "probe.mar", usual=WITH_SNAPSHOTS):
        server.register("second.mar", batch_size=3, initial_workers=1)
        server.register("probe.mar", model_name="idle", initial_workers=0)
        server.management.put("/models/probe/2.0/set-default")
    for flags in ([], ["--models", "probe.mar"]):
        with server.started(*flags, usual=WITH_SNAPSHOTS):
            assert [server.describe("probe")[key] for key in ("modelVersion", "batchSize")] == ["2.0", 3]
            assert (server.names(), server.describe("idle")["workers"]) == (["idle", "probe"], [])
            assert server.do("", "probe/1.0").status_code == 200
            server.run("--stop")
    with server.started("--models", "other=probe.mar", usual=WITH_SNAPSHOTS):
        assert server.names() == ["other"]
    with server.started(usual=()):
        assert server.management.get("/models").json()["type"] == "InvalidKeyException"
    occasions = {path.stem.partition("-")[2] for path in (server.folder / "logs" / "config").iterdir()}
    assert occasions == {"startup", "snapshot", "shutdown"}


def test_a_model_that_cannot_be_restored_stays_in_the_snapshot(server, probe):
    entry = {"defaultVersion": True, "marName": "late.mar", "minWorkers": 1, "maxWorkers": 1, "batchSize": 2}
    add(
        server,
        f"model_snapshot={json.dumps({'modelCount': 1, 'models': {'late': {'1.0': entry}}})}",
    )
    with server.started(usual=WITH_SNAPSHOTS, until_healthy=False):
        assert server.ping() == 500
        server.run("--stop")
    (server.store / "late.mar").write_bytes(probe)
    with server.started(usual=WITH_SNAPSHOTS):
        assert server.describe("late")["batchSize"] == 2


def test_keys_expire(server):
    add(server, "token_expiration_min=0.05")

    def status(kind, path):
        key = json.loads((server.folder / "key_file.json").read_text())[kind]["key"]
        return server.management.get(path, headers={"Authorization": f"Bearer {key}"}).status_code

    with server.started(usual=["--ncs"]):
        wait_until(lambda: status("management", "/models") == 400)
        assert (status("API", "/token?type=management"), status("management", "/models")) == (200, 200)


def test_one_port_for_both_apis_over_tls_with_cors_and_metrics_on_a_unix_socket(server):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=server.folder, check=True, capture_output=True)
    url = f"https://127.0.0.1:{server.ports['inference']}"
    add(
        server,
        f"inference_address={url}\nmanagement_address={url}\nmetrics_address=unix:m.sock\nmetrics_mode=prometheus",
    )
    add(
        server, "private_key_file=key.pem\ncertificate_file=cert.pem\ncors_allowed_origin=https://example.org"
    )
    trust = ssl.create_default_context(cafile=server.folder / "cert.pem")
    server.inference = server.management = httpx.Client(base_url=url, verify=trust)
    with server.started("--models", "predict=probe.mar"):
        reply = server.do("", "predict", Origin="https://example.org")
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
            200,
            "https://example.org",
        )
        assert server.describe("predict")["modelName"] == "predict"
        assert server.inference.post("/models/predict/invoke").status_code == 200
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(server.folder / "m.sock"))) as local:
            assert "Requests2XX{" in local.get("http://localhost/metrics").text


def test_metrics_config_names_a_handlers_metrics_and_log_mode_writes_them(server):
    (server.folder / "metrics.yaml").write_text(
        "model_metrics:\n  counter:\n  - {name: Seen, unit: count, dimensions: [ModelName, Level, Colour]}\n"
    )
    add(server, "metrics_config=metrics.yaml")
    with server.started("--models", "probe.mar"):
        server.do("metrics")
        written = server.folder / "logs" / "model_metrics.log"
        wait_until(
            lambda: " - Spent.Milliseconds:5.0|#ModelName:probe,Level:Model|#hostname:" in written.read_text()
        )
    add(server, "metrics_mode=prometheus")
    with server.started("--models", "probe.mar"):
        server.do("metrics")
        wait_until(
            lambda: (
                r'Seen{ModelName="probe",Level="Model",Colour="a \"red\"",'
                in server.metrics.get("/metrics").text
            )
        )


def test_the_same_command_loads_what_the_snapshot_lacks_or_has_scaled_to_nothing(server, probe):
    for name, content in (("a", probe), ("b", b"corrupt")):
        (server.folder / name).mkdir()
        (server.folder / name / "model.mar").write_bytes(content)
    flags = ("--models", "a=a/model.mar", "b=b/model.mar")
    with server.started(*flags, usual=WITH_SNAPSHOTS, until_healthy=False):
        server.management.put("/models/a?min_worker=0")
    (server.folder / "b" / "model.mar").write_bytes(probe)
    with server.started(*flags, usual=WITH_SNAPSHOTS):
        assert [server.do("", name).status_code for name in "ab"] == [200, 200]


def test_all_means_the_models_that_are_in_the_store_now(server):
    (server.store / "lost+found").mkdir()
    other = archive(server.store, "other", PROBE, "--archive-format", "tgz")
    with server.started("--models", "all", usual=WITH_SNAPSHOTS):
        assert server.names() == ["other", "probe"]
        assert "lost+found has no MAR-INF" in server.said
    other.unlink()
    with server.started("--models", "all", usual=WITH_SNAPSHOTS):
        assert server.names() == ["probe"]


def test_a_broken_snapshot_leaves_load_models_in_force(server):
    add(server, "load_models=probe.mar\nmodel_snapshot={")
    with server.started():
        assert (server.names(), "model_snapshot is not valid JSON" in server.said) == (["probe"], True)
