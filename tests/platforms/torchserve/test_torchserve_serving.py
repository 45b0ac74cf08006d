"""`haizen torchserve` where it is meant to do better than the original."""

import json
import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from support import is_gone, message_of, serve, wait_until
from torchserve_support import TorchServe, archive

BATCHED = "batchSize: 4\nmaxBatchDelay: 60000"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    properties = "max_response_size=100000\nblacklist_env_vars=.*SECRET.*\nmetrics_mode=prometheus"
    server = TorchServe(tmp_path_factory.mktemp("shared"), properties, env={"MY_SECRET": "1", "MY_NAME": "2"})
    archive(server.store, "probe")
    archive(server.store, "batched", yaml=BATCHED)
    with server.started("--models", "all"):
        yield server


@pytest.fixture
def own(tmp_path):
    server = TorchServe(tmp_path, env={"PROBE_FAILS_WHILE": str(tmp_path / "failing")})
    archive(server.store, "probe")
    return server


def at_once(server, model, orders):
    with ThreadPoolExecutor(len(orders)) as threads:
        return list(threads.map(lambda n: server.do(orders[n], model, b"%d" % n), range(len(orders))))


def handler_file(folder, source, name="handler.py"):
    (folder / name).write_text(textwrap.dedent(source))
    return folder / name


def test_a_full_batch_runs_at_once_and_each_caller_gets_its_own_answer(shared):
    answers = [each.json() for each in at_once(shared, "batched", ["batch"] * 4)]
    assert [each["size"] for each in answers] == [4] * 4
    assert [each["own"]["body"] for each in answers] == [f"bytearray:3{n}" for n in range(4)]


@pytest.mark.parametrize(
    ("order", "status"),
    [
        ("raise value", 503),
        ("refuse 422", 422),
        ("return set", 503),
        ("large 100001", 500),
        ("too many", 503),
        ("forge", 503),
    ],
)
def test_one_bad_request_fails_alone_and_the_worker_lives(shared, order, status):
    before = shared.describe("batched")["workers"][0]["pid"]
    replies = at_once(shared, "batched", ["batch", order, "batch", "batch"])
    assert [each.status_code for each in replies] == [200, status, 200, 200]
    assert [replies[n].json()["own"]["body"] for n in (0, 2, 3)] == [
        "bytearray:30",
        "bytearray:32",
        "bytearray:33",
    ]
    assert {replies[n].json()["pid"] for n in (0, 2, 3)} == {before}
    assert "x-forged" not in replies[1].headers


def test_a_crash_fails_only_the_request_that_caused_it(shared):
    replies = at_once(shared, "batched", ["batch", "crash", "batch", "batch"])
    assert [each.status_code for each in replies] == [200, 500, 200, 200]
    assert replies[1].json()["message"] == "Worker died."


def test_a_handler_can_opt_out_of_retries(own):
    archive(own.store, "once", yaml=f"{BATCHED}\nhaizen: {{retry: false}}")
    with own.started("--models", "once.mar"):
        assert {
            each.status_code for each in at_once(own, "once", ["batch", "raise value", "batch", "batch"])
        } == {503}


def test_what_a_handler_prints_reaches_the_model_log_and_blacklisted_variables_do_not_reach_it(shared):
    assert [shared.do(f"batch {name}").json()["variable"] for name in ("MY_SECRET", "MY_NAME")] == [None, "2"]
    wait_until(lambda: "W-probe-stdout MODEL_LOG - a line from the handler" in shared.log("model"))
    assert '"POST /predictions/probe HTTP/1.1" 200' in shared.log("access")


def test_an_unlisted_metric_gets_one_warning(shared):
    for _ in range(2):
        shared.do("metrics")
    wait_until(lambda: "'Seen' is left out" in shared.log())
    assert shared.log().count("'Seen' is left out") == 1
    scraped = shared.metrics.get("/metrics").text
    assert "Seen" not in scraped
    assert 'PredictionTime{ModelName="probe",Level="Model",Hostname=' in scraped
    assert 'MemoryUsed{Level="Host",Hostname=' in scraped


def test_a_body_that_curl_calls_a_form_arrives_whole(shared):
    reply = shared.do("", body=b"\xff\xd8=&", **{"Content-Type": "application/x-www-form-urlencoded"})
    assert reply.json() == {"body": "bytearray:ffd83d26"}
    reply = shared.do("", body="flag&é=1", **{"Content-Type": "application/x-www-form-urlencoded"})
    assert reply.json() == {"flag": "bytearray:", "é": "bytearray:31"}


def test_a_web_page_cannot_call_a_server_without_keys(shared):
    assert (
        shared.management.post("/models?url=probe.mar", headers={"Origin": "https://example.org"}).status_code
        == 403
    )
    assert shared.management.get("/models", headers={"Host": "example.org"}).status_code == 403


@pytest.mark.parametrize("over", ["http", "grpc"])
def test_a_request_whose_client_has_left_is_not_run(shared, tmp_path, over):
    def waiting():
        return shared.describe("probe")["jobQueueStatus"]["pendingRequests"]

    with ThreadPoolExecutor() as threads:
        first = threads.submit(shared.do, f"await {tmp_path}/go")
        wait_until((tmp_path / "go.started").exists)
        order = f"touch {tmp_path}/ran"
        if over == "grpc":
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                shared.rpc("Predictions", model_name="probe", input={"do": order.encode()}, timeout=1)
        else:
            with socket.create_connection(("127.0.0.1", shared.ports["inference"])) as client:
                client.sendall(
                    f"POST /predictions/probe HTTP/1.1\r\nHost: localhost\r\nX-Do: {order}\r\n\r\n".encode()
                )
                wait_until(lambda: waiting() == 1)
        wait_until(lambda: waiting() == 0)
        (tmp_path / "go").touch()
        assert first.result().text == "waited"
    assert shared.do("").status_code == 200
    assert not (tmp_path / "ran").exists()


def test_a_stream_stops_when_its_client_leaves(shared):
    with shared.inference.stream(
        "POST", "/predictions/probe", headers={"X-Do": "stream 1000000000"}
    ) as reply:
        assert next(reply.iter_bytes()).startswith(b"0,")
    assert shared.do("return text").text == "é\n"


@pytest.mark.parametrize("change", ["scale down", "unregister", "stop"])
def test_requests_in_flight_are_finished(own, tmp_path, change):
    changes = {
        "scale down": lambda: (
            own.management.put("/models/probe?min_worker=0&synchronous=true").status_code == 200
        ),
        "unregister": lambda: own.management.delete("/models/probe").status_code == 200,
        "stop": lambda: own.run("--stop").returncode == 0,
    }

    def is_refused():
        try:
            return own.inference.post("/predictions/probe", timeout=0.5).status_code in (404, 503)
        except httpx.TimeoutException:
            return False
        except httpx.TransportError:
            return True

    with own.started("--models", "probe.mar"), ThreadPoolExecutor() as threads:
        (worker,) = own.front.children()
        running = threads.submit(own.do, f"await {tmp_path}/go")
        wait_until((tmp_path / "go.started").exists)
        queued = threads.submit(own.do, "return text")
        wait_until(lambda: own.describe("probe")["jobQueueStatus"]["pendingRequests"] == 1)
        changed = threads.submit(changes[change])
        wait_until(is_refused)
        (tmp_path / "go").touch()
        assert (running.result().text, queued.result().text) == ("waited", "é\n")
        assert changed.result()
        assert is_gone(worker)


def test_ping_is_unhealthy_while_a_startup_model_has_no_worker_and_the_log_says_why(own, tmp_path):
    (failing := tmp_path / "failing").touch()
    with own.started("--models", "probe.mar", until_healthy=False):
        wait_until(
            lambda: "probe cannot start: probe.mar: RuntimeError: the weights are missing" in own.log()
        )
        assert (own.ping(), json.loads(own.rpc("Ping").health)) == (500, {"status": "Unhealthy"})
        assert 'probe.py", line' in own.log("model")
        failing.unlink()
        wait_until(lambda: own.ping() == 200, 60)
        failing.touch()
        own.front.children()[0].kill()
        wait_until(lambda: own.ping() == 500)


def test_a_full_queue_a_job_ticket_and_the_time_limits(own, tmp_path):
    archive(own.store, "short", yaml="jobQueueSize: 1\nclientTimeoutInMills: 3000")
    archive(own.store, "ticket", yaml="useJobTicket: true\nresponseTimeout: 3")
    with own.started("--models", "short.mar,ticket.mar"), ThreadPoolExecutor() as threads:
        assert own.do("", "ticket").status_code == 200
        running = [threads.submit(own.do, f"await {tmp_path}/{name}", name) for name in ("short", "ticket")]
        wait_until(lambda: len(list(tmp_path.glob("*.started"))) == 2)
        queued = threads.submit(own.do, "", "short")
        wait_until(lambda: own.describe("short")["jobQueueStatus"]["remainingCapacity"] == 0)
        assert [own.do("", name).status_code for name in ("short", "ticket")] == [503, 503]
        assert [each.result().status_code for each in (*running, queued)] == [504, 500, 504]
        assert "made no progress for 3 s (responseTimeout)" in own.log()


def test_helper_classes_a_named_function_and_a_coroutine(own, tmp_path):
    helped = """
        class Abacus:
            def add(self, row): return len(row["body"])
        class Base:
            def handle(self, data, context): return [self.abacus.add(row) for row in data]
        class Handler(Base):
            def initialize(self, context): self.abacus = Abacus()
    """
    named = "async def entry(data, context):\n    return data and ['entered']"
    archive(own.store, "helped", handler_file(tmp_path, helped))
    archive(own.store, "named", f"{handler_file(tmp_path, named, 'named.py').with_suffix('')}:entry")
    with own.started("--models", "helped.mar", "other=named.mar"):
        assert (own.do("", "helped", b"abc").text, own.do("", "other").text) == ("3", "entered")


def test_continuous_batching_goes_on_until_each_request_has_stopped(own, tmp_path):
    source = """
        counts = {}
        def handle(data, context):
            if data is None:
                return None
            for index, key in context.request_ids.items():
                counts[key] = counts.get(key, int(data[index]["body"]) + 2) - 1
            context.stopping_criteria = [lambda answer: answer == "0"] * len(data)
            return [str(counts[key]) for key in context.request_ids.values()]
    """
    archive(
        own.store, "counting", handler_file(tmp_path, source), yaml=f"{BATCHED}\ncontinuousBatching: true"
    )
    with own.started("--models", "counting.mar"):
        assert [each.text for each in at_once(own, "counting", [""] * 4)] == ["10", "210", "3210", "43210"]


def test_workers_take_the_gpus_in_turn(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU 0: A\\nGPU 1: A\\nGPU 2: A\\n'")
    tool.chmod(0o755)
    server = TorchServe(tmp_path, "default_workers_per_model=", env={"PATH": str(tmp_path)})
    source = "def handle(data, context):\n    print('on', context.system_properties['gpu_id'])"
    archive(server.store, "gpus", handler_file(tmp_path, source), yaml="deviceIds: [0, 2]")
    server.env.pop("CUDA_VISIBLE_DEVICES", None)
    with server.started("--models", "gpus.mar"):
        wait_until(lambda: "on 0" in server.log("model") and "on 2" in server.log("model"))
        assert [server.describe("gpus")[key] for key in ("minWorkers", "deviceType", "deviceIds")] == [
            2,
            "gpu",
            [0, 2],
        ]


def test_haizen_serve_takes_an_archive(tmp_path):
    with serve(archive(tmp_path, "probe", yaml="responseTimeout: 5\njobQueueSize: 5")) as server:
        assert server.answer(b'{"a": 1}') == {"body": {"a": 1}}
        assert server.answer(json={"instances": ["x", {"b64": "AA=="}]}) == {
            "predictions": [{"body": "x"}, {"body": "bytearray:00"}]
        }
        assert server.post(b"x", headers={"X-Do": "stream 2"}).text == "0,1,end"
        assert message_of(server.post(b"x", headers={"X-Do": "refuse 422"}), 422) == "not today"
        assert server.answer(b"x", "/predictions/probe/1.0") == {"body": "bytearray:78"}
        assert server.get("/ping").json() == {"status": "Healthy"}
        assert "model-config.yaml sets jobQueueSize, which haizen does not act on" in server.log
        assert "responseTimeout" not in server.log


def test_any_model_answers_on_torchserves_route(photo_server, photos):
    photo = photos[0].read_bytes()
    assert (
        photo_server.answer(None, "/predictions/tiny?top_k=2", files={"data": photo})
        == photo_server.answer(photo)[:2]
    )
    refused = photo_server.post(b"words", "/predictions/tiny").json()
    assert (refused["code"], refused["type"]) == (415, "BadRequestException")
    assert photo_server.post(photo, "/explanations/tiny").status_code == 404


def test_a_version_that_cannot_start_is_never_called_scaled_or_healthy(own, tmp_path):
    broken = handler_file(tmp_path, "import ts.metrics.metrics_store")
    archive(own.store, "probe", broken, version="2.0", file="second.mar")
    with own.started("--models", "probe.mar", "second.mar", until_healthy=False):
        assert own.do("").status_code == 200
        for _ in range(2):
            refused = own.management.put("/models/probe/2.0?synchronous=true")
            assert (refused.status_code, own.ping()) == (500, 500)
            assert "haizen has only the parts of ts" in refused.json()["cause"]
        own.management.put("/models/probe/2.0?min_worker=0")
        assert own.ping() == 200


def test_stopping_waits_as_long_as_the_model_may_take_and_then_ends_a_stream(tmp_path):
    server = TorchServe(tmp_path, "unregister_model_timeout=1\ndefault_response_timeout=1")
    source = """
        import time
        from ts.handler_utils.utils import send_intermediate_predict_response as send
        def handle(data, context):
            for _ in range(int(data[0]["body"]) if data else 0):
                send(["."], context.request_ids, "", 200, context)
                time.sleep(0.5)
            return ["done"]
    """
    for name in "ab":
        archive(server.store, name, handler_file(tmp_path, source), yaml="responseTimeout: 6")
    with server.started("--models", "all"), ThreadPoolExecutor() as threads:
        post = server.inference.stream
        with (
            post("POST", "/predictions/a", content=b"8") as short,
            post("POST", "/predictions/b", content=b"999") as long,
        ):
            stopped = threads.submit(server.run, "--stop")
            assert short.read() == b"........done"
            with pytest.raises(httpx.RemoteProtocolError):
                long.read()
        assert stopped.result().returncode == 0
        assert "Traceback" not in server.log()


def test_a_batch_that_is_tried_again_counts_once(tmp_path):
    server = TorchServe(tmp_path, "metrics_mode=prometheus\nmodel_metrics_auto_detect=true")
    source = """
        def handle(data, context):
            context.metrics.add_counter("Rows", len(data or ""))
            return data and [context.get_all_request_header(n)["x-do"][0] for n in range(len(data))]
    """
    archive(server.store, "counting", handler_file(tmp_path, source), yaml=BATCHED)
    with server.started("--models", "all"):
        assert [each.status_code for each in at_once(server, "counting", ["a", "", "b", "c"])] == [
            200,
            503,
            200,
            200,
        ]
        wait_until(lambda: server.metrics.get("/metrics?name[]=Rows").text.endswith(" 4.0\n"))
