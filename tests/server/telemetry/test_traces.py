"""Traces, as a collector receives them."""

import json
import secrets
import signal

import pytest
from managed import model
from observability_support import HANDLER, Collector, infer, pipeline
from pictures import picture, saved
from support import error_line, serve, wait_until
from torchserve_support import TorchServe, archive

CALLER = "00f067aa0ba902b7"
QUICKLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


def new_trace(is_sampled=True):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{CALLER}-0{is_sampled:d}"}


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, classifier, collector):
    folder = tmp_path_factory.mktemp("traced")
    models = {
        "photos": classifier,
        "twice": model(folder, HANDLER),
        "words": model(folder, "def predict(text: str):\n    yield from text.split()", "words.py"),
        "graph": pipeline(folder / "graph"),
    }
    env = QUICKLY | {"OTEL_SERVICE_NAME": "shop", "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue"}
    sources = (f"{name}={source}" for name, source in models.items())
    with serve(*sources, "--otlp-endpoint", collector.url, env=env, grpc=True) as running:
        running.expects_tracebacks = True
        yield running


def test_a_callers_trace_goes_on_through_every_stage(server, collector):
    trace, headers = new_trace()
    reply = server.post(saved(picture()), "/predict/photos", headers=headers | {"tracestate": "shop=1"})
    root = collector.tree(trace)
    assert (root.name, root.parent, root.state) == ("POST /predict/{name}", CALLER, "shop=1")
    assert root.attributes["http.response.status_code"] == 200
    assert root.attributes["haizen.request_id"] == reply.headers["x-request-id"]

    hop = root["predict photos"]
    assert hop.names == ["queue", "decode", "engine", "encode"]
    assert server.metric("haizen_build_info", build=hop.attributes["haizen.build"], endpoint="photos") == 1
    assert all(root.start <= each.start <= each.end <= root.end for each in root.family())
    assert not any(each.has_failed for each in root.family())


def test_the_usual_variables_apply(server, collector):
    trace, headers = new_trace()
    server.answer("1", "/predict/twice", headers=headers)
    assert collector.tree(trace)["predict twice"].names == ["queue", "decode", "handler", "encode"]
    assert collector.resource["service.name"] == "shop"
    assert {(path, given["x-team"]) for path, given, _ in collector.exports} == {("/v1/traces", "blue")}


@pytest.mark.parametrize("path", ["/v1/models/twice:predict", "/predictions/twice"])
def test_other_protocols_are_traced(server, collector, path):
    trace, headers = new_trace()
    server.answer(json={"instances": [1]}, path=path, headers=headers)
    assert "handler" in collector.tree(trace)["predict twice"].names


@pytest.mark.parametrize(("x", "status"), [(1, "OK"), (400, "INVALID_ARGUMENT"), (500, "INTERNAL")])
def test_grpc_continues_a_trace(server, collector, x, status):
    trace, headers = new_trace()
    found, trailers = infer(server, "twice", x, **headers)
    root = collector.tree(trace)
    assert (root.name, root.parent) == ("inference.GRPCInferenceService/ModelInfer", CALLER)
    assert root.attributes["rpc.response.status_code"] == found == status
    assert root.attributes["haizen.request_id"] == trailers["x-request-id"]
    assert root.has_failed == root["predict twice"].has_failed == (x == 500)


def test_each_step_of_a_pipeline_is_a_span(server, collector):
    trace, headers = new_trace()
    assert server.answer("3", "/predict/graph", headers=headers) == 12
    hop = collector.tree(trace)["predict graph"]
    steps = {f"step {name}" for name in ("near", "far", "sum", "pair", "scores")}
    assert set(hop.names) == {"queue", "decode", "encode", *steps}
    assert hop["step sum"].start >= max(hop["step near"].end, hop["step far"].end)
    assert "engine" in hop["step scores"].names
    assert hop["step far"]["predict graph/far"].names == ["queue", "decode", "handler", "encode"]


def test_a_failure_is_marked_where_it_happened_and_not_quoted(server, collector):
    trace, headers = new_trace()
    assert server.post("500", "/predict/graph", headers=headers).status_code == 500
    failed = [each.name for each in collector.tree(trace).family() if each.has_failed]
    assert failed == ["POST /predict/{name}", "predict graph", "step far", "predict graph/far"]
    assert not any(b"as ordered" in body for _, _, body in collector.exports)


def test_a_lost_worker_ends_its_trace(server, collector):
    trace, headers = new_trace()
    status = server.post("666", "/predict/twice", headers=headers).status_code
    hop = collector.tree(trace)["predict twice"]
    assert hop.has_failed
    assert (hop.attributes["haizen.status"], hop.attributes["error.type"]) == (status, "worker_lost")
    wait_until(lambda: server.post("1", "/predict/twice").status_code == 200)


def test_a_stream_is_one_trace(server, collector):
    trace, headers = new_trace()
    assert server.post("a b c", "/predict/words", headers=headers).text == "abc"
    assert collector.tree(trace)["predict words"].names == ["queue", "decode", "handler", "encode"]


def test_what_is_unsampled_or_routine_is_left_out(server, collector):
    (unsampled, first), (routine, second), (last, third) = new_trace(False), new_trace(), new_trace()
    server.answer("1", "/predict/words", headers=first | {"accept": "application/json"})
    assert server.get("/health/ready", headers=second).status_code == 200
    server.answer("1", "/predict/twice", headers=third)
    collector.tree(last)
    assert not {unsampled, routine} & {each.trace for each in collector.spans}


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense"}])
def test_a_request_with_no_trace_starts_one(server, collector, headers):
    own = server.post("1", "/predict/twice", headers=headers).headers["x-request-id"]
    (span,) = wait_until(lambda: [s for s in collector.spans if s.attributes.get("haizen.request_id") == own])
    assert collector.tree(span.trace).parent == ""
    assert "traces:" not in server.log


def test_a_refusing_collector_costs_one_warning_and_no_request(tmp_path):
    with Collector() as collector:
        collector.status = 401
        env = QUICKLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        with serve(model(tmp_path, "x"), env=env) as server:
            wait_until(lambda: server.answer("1") == 1 and len(collector.exports) > 3)
            assert server.log.count("warning: traces:") == 1


def test_the_last_spans_are_sent_on_stopping(tmp_path, collector):
    trace, headers = new_trace()
    env = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    with serve(model(tmp_path, "x"), env=env) as server:
        server.answer("1", headers=headers)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert collector.tree(trace).names == ["predict model"]


@pytest.mark.parametrize("switch", [None, "OTEL_SDK_DISABLED=true", "OTEL_TRACES_EXPORTER=none"])
def test_with_no_collector_named_the_sdk_is_not_even_loaded(tmp_path, collector, switch):
    env = dict([switch.split("=")], OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) if switch else {}
    with serve(model(tmp_path, "x"), env=env | {"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        reply = server.post("1", headers=new_trace()[1])
        assert "x-request-id" not in reply.headers
        assert "haizen.server.telemetry.request_trace" in server.log
        assert "opentelemetry" not in server.log


def test_settings_that_cannot_work_are_refused(tmp_path, collector):
    file = model(tmp_path, "x")
    assert "must be a collector's URL" in error_line("serve", file, "--otlp-endpoint", "localhost:4318")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    assert "http/protobuf" in error_line("serve", file, env=env)


def test_torchserve_is_observed_once_it_has_detached(tmp_path, collector):
    torchserve = TorchServe(tmp_path, env=QUICKLY)
    archive(torchserve.store, "probe")
    flags = "--otlp-endpoint", collector.url, "--log-format", "json", "--capture", "kept"
    with torchserve.started("--models", "probe.mar", *flags, "--capture-percent", "100"):
        (over_http, headers), (over_grpc, metadata) = new_trace(), new_trace()
        reply = torchserve.do("batch", body=b"by http", **headers)
        torchserve.rpc(
            "Predictions", model_name="probe", input={"data": b"by grpc"}, metadata=[*metadata.items()]
        )
        for trace in (over_http, over_grpc):
            root = collector.tree(trace)
            assert root.parent == CALLER
            assert root["predict probe"].names == ["queue", "decode", "handler", "encode"]

        def lines_of_the_request():
            lines = map(json.loads, torchserve.log().splitlines())
            own = [each for each in lines if each.get("request_id") == reply.headers["x-request-id"]]
            return len(own) == 2 and {each["source"]: each for each in own}

        lines = wait_until(lines_of_the_request)
        assert lines["worker"]["message"] == "a line from the handler"
        assert lines["access"]["trace_id"] == over_http
        inputs = tmp_path / "kept" / "probe" / "inputs"
        wait_until(lambda: {each.read_bytes() for each in inputs.glob("2*")} == {b"by http", b"by grpc"})
        scrape = torchserve.metrics.get("/metrics/haizen").text
        assert 'haizen_requests_total{endpoint="probe",status="200"} 2.0' in scrape

        streamed, metadata = new_trace()
        order = {"model_name": "probe", "input": {"do": b"stream 2"}, "metadata": [*metadata.items()]}
        assert [each.prediction for each in torchserve.rpc("StreamPredictions", **order)] == [
            b"0,",
            b"1,",
            b"end",
        ]
        assert collector.tree(streamed).attributes["rpc.response.status_code"] == "OK"
