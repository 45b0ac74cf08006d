"""--log-format json."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from managed import model
from observability_support import HANDLER, infer, pipeline, scorer
from support import error_line, haizen, serve, wait_until

KEY = "hz_" + "a1" * 32

TALKERS = """
    import asyncio, logging, os, threading
    import haizen

    print("loading")
    meeting = threading.Barrier(2)

    def echo(text: str):
        print(text)
        logging.warning("logged")
        os.write(2, b"native \\xff\\n")

    @haizen.options(concurrency=2)
    def threads(text: str):
        print("from", end=" ")
        meeting.wait(30)
        print(text)

    async def coroutine(text: str):
        await asyncio.sleep(0.05)
        print("from", text)

    @haizen.options(batch_size=2, batch_delay=30)
    def batched(texts: list[str]):
        print("a batch")
        return texts
    """


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    talkers = model(folder, TALKERS, "talkers.py")
    sources = [f"{name}={talkers}:{name}" for name in ("echo", "threads", "coroutine", "batched")]
    sources += [f"twice={model(folder, HANDLER)}", f"graph={pipeline(folder / 'graph')}"]
    with serve(*sources, "--log-format", "json", grpc=True) as running:
        running.expects_tracebacks = True
        yield running


def lines_of(server):
    return [json.loads(line) for line in server.log.rpartition("\n")[0].splitlines()]


def line(server, **fields):
    """The only one with those fields."""
    (found,) = wait_until(lambda: [each for each in lines_of(server) if fields.items() <= each.items()])
    return found


def ask(server, name, body, own_id):
    return server.post(body, f"/predict/{name}", headers={"x-request-id": own_id})


def test_each_request_has_a_line_and_an_id(server):
    own = server.post("21", "/predict/twice").headers["x-request-id"]
    access = line(server, source="access", request_id=own)
    assert access.pop("duration_ms") > 0
    assert datetime.fromisoformat(access.pop("time")).tzinfo
    assert access == {
        "level": "info",
        "source": "access",
        "message": "POST /predict/twice 200",
        "request_id": own,
        "protocol": "http",
        "method": "POST",
        "path": "/predict/twice",
        "status": 200,
        "endpoint": "twice",
        "version": "1.0",
        "client": "127.0.0.1",
    }
    assert line(server, source="worker", request_id=own)["message"] == "asked for 21.0"


def test_a_failures_traceback_has_its_requests_id(server):
    assert ask(server, "twice", "500", "failing").status_code == 500
    assert line(server, source="access", request_id="failing")["level"] == "error"
    assert line(server, request_id="failing", message="ValueError: as ordered")["endpoint"] == "twice"


def test_a_refused_request_is_logged(server):
    assert ask(server, "none", "1", "refused").headers["x-request-id"] == "refused"
    assert line(server, request_id="refused")["status"] == 404


@pytest.mark.parametrize("given", ["two words", "x" * 200, KEY])
def test_an_unfit_id_is_replaced(server, given):
    own = ask(server, "twice", "1", given).headers["x-request-id"]
    assert line(server, source="access", request_id=own)["status"] == 200
    assert given not in server.log


def test_grpc_calls_are_logged(server):
    assert infer(server, "twice", 400, **{"x-request-id": "remote"})[1]["x-request-id"] == "remote"
    access = line(server, source="access", request_id="remote")
    assert (access["grpc_status"], access["endpoint"]) == ("INVALID_ARGUMENT", "twice")
    assert line(server, source="worker", request_id="remote")["message"] == "asked for 400.0"


@pytest.mark.parametrize("name", ["threads", "coroutine"])
def test_requests_that_overlap_keep_their_own_lines(server, name):
    ids = [f"{name}-1", f"{name}-2"]
    with ThreadPoolExecutor(2) as pool:
        assert {reply.status_code for reply in pool.map(lambda own: ask(server, name, own, own), ids)} == {
            200
        }
    assert [line(server, message=f"from {own}")["request_id"] for own in ids] == ids


def test_a_batchs_line_names_all_its_requests(server):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda own: ask(server, "batched", "x", own), ["one", "other"]))
    assert sorted(line(server, message="a batch")["request_ids"]) == ["one", "other"]


def test_a_separate_step_prints_under_its_pipelines_request(server):
    ask(server, "graph", "7", "stepping")
    assert line(server, request_id="stepping", endpoint="graph", step="far")["message"] == "asked for 7.0"


def test_all_that_a_worker_writes_is_kept_but_keys(server):
    ask(server, "echo", f'"{KEY}" and Authorization: Bearer s3cret', "echoing")
    assert line(server, request_id="echoing", message='"[key]" and Authorization: Bearer [key]')
    assert line(server, request_id="echoing", message="WARNING:root:logged")
    assert "request_id" not in line(server, message="native \\xff")
    assert "request_id" not in line(server, message="loading", endpoint="echo")


def test_the_compiler_and_the_last_words_are_json_too(tmp_path):
    env = {"HAIZEN_LOG_FORMAT": "json", "HAIZEN_HOME": str(tmp_path / "home")}
    with serve(scorer(tmp_path / "new.onnx"), env=env) as server:
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        lines = lines_of(server)
    said = [each["message"] for each in lines]
    assert "GET /health/ready 503" in said
    assert {each["level"] for each in lines} == {"info"}
    assert "new: getting the reference's answers" in said
    assert any("is ready at" in each for each in said)


def test_a_failure_to_start_is_json(tmp_path):
    finished = haizen("serve", tmp_path / "none.onnx", "--log-format", "json", "--port", "0")
    last = json.loads(finished.stderr.splitlines()[-1])
    assert (finished.returncode, last["level"]) == (1, "error")
    assert "none.onnx" in last["message"]
    assert "text or json" in error_line("serve", tmp_path, env={"HAIZEN_LOG_FORMAT": "xml"})
