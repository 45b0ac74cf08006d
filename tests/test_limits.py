"""Exceeds each limit in docs/reference/limits.md under a memory cap, then asks for a good answer.

The cap is on each process. Most of these inputs would take many times the cap if they were read first.
"""

import json
import re
import shlex
import struct
import tarfile
from typing import NamedTuple

import bombs
import grpc
import pytest
from bad_photos import BAD_BODIES, JPEG
from bombs import npy_header, zip_declaring, zipped
from managed import managed, model
from models import doubler
from request_bodies import CSV, FORM, MULTIPART, form
from support import HAIZEN, ROOT, error_line

from haizen.core.settings import MB
from haizen.protocols.protos import serving, vertex

CAP_KIB = 1_000_000
KEY = {"Authorization": "Bearer limits"}
ROWS = {"type": "record", "name": "Row", "fields": [{"name": "x", "type": "double"}]}
GOOD = {
    "graph": (b"[[1, 2]]", {"outputs": {"y": [[2, 4]]}}),
    "photo": (JPEG, 321),
    "sum": (b'{"x": [1, 2]}', 3),
    "rows": (b'{"x": 1}', 1),
}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    script = tmp_path_factory.mktemp("capped") / "haizen"
    script.write_text(f'#!/bin/sh\nulimit -d {CAP_KIB} || exit 1\nexec {shlex.quote(HAIZEN)} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.fixture(scope="module")
def server(tmp_path_factory, capped):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "rows.pfa").write_text(json.dumps({"input": ROWS, "output": "double", "action": "input.x"}))
    sources = [
        doubler(folder / "graph.onnx"),
        folder / "rows.pfa",
        model(folder, "import PIL.Image\ndef predict(x: PIL.Image.Image):\n    return x.width", "photo.py"),
        model(folder, "def predict(x: list, more: int = 0):\n    return sum(x) + more", "sum.py"),
    ]
    env = {"HAIZEN_MAX_COPY_MB": "50", "HAIZEN_API_KEY": "limits"}
    with managed(folder / "home", *sources, env=env, program=capped, grpc=True) as server:
        yield server
        assert server.metric("haizen_worker_restarts_total") == 0


def assert_it_still_answers(server, name):
    body, expected = GOOD[name]
    assert server.answer(body, f"/predict/{name}") == expected


class Over(NamedTuple):
    row: str  # How its row in the docs begins.
    to: str
    body: object  # Or a function that makes it.
    status: object
    cause: str
    content_type: str = ""
    headers: object = None


def made(body):
    return body() if callable(body) else body


def many(item, count, before=b"[", after=b"]"):
    return lambda: before + (item + b",") * (count - 1) + item + after


def instances(item, count):
    return many(item, count, b'{"instances": [', b"]}")


def tensor(name, shape):
    return json.dumps({"inputs": [{"name": name, "datatype": "FP32", "shape": shape, "data": []}]}).encode()


def part_with(headers):
    return b"--B\r\n" + headers + b"\r\n1\r\n--B--\r\n"


def reused(row, case):
    return Over(row, "/predict/photo", *BAD_BODIES[case])


GZIP = {"Content-Encoding": "gzip"}
CONTEXT = b'{"context": {"c": "%s"}, "examples": [' % (b"a" * MB)
REQUESTS = [
    Over("Request body", "/predict/sum", lambda: bytes(100 * MB + 1), 413, "limit of 100 MB"),
    Over("Request body", "/v1/models/graph:predict", bombs.gzipped_zeros(2000), 413, "100 MB", headers=GZIP),
    Over("Request headers", "/predict/sum", b"1", 431, "65536 bytes", headers={"X-Long": "a" * 65_600}),
    Over("A tensor's axes", "/predict/graph", b"[" * 33 + b"]" * 33, 400, "more than 32 deep"),
    Over("A tensor's axes", "/predict/graph", npy_header(*[1] * 33) + b"1", 400, "limit is 32"),
    Over("A tensor's axes", "/v2/models/graph/infer", tensor("x", [1] * 33), 400, "limit is 32"),
    Over("A declared shape", "/v2/models/graph/infer", tensor("x", [2**31, 2]), 400, "no request can fill"),
    Over("Rows of an empty", "/v2/models/sum/infer", tensor("x", [2**31, 0]), 413, "100,000 rows that"),
    Over("Rows of an empty", "/predict/graph", npy_header(10**12, 0), 413, "100,000 rows that"),
    reused("Other nesting in JSON", "deep json"),
    Over("Lists and objects", "/predict/sum", many(b"[]", 20_000_000), 413, "10,000,000 lists and objects"),
    Over("Lists and objects", "/predict/rows", many(b"{}", 20_000_000), 413, "10,000,000 lists and objects"),
    Over(
        "Lists and objects",
        "/predict/rows",
        lambda: npy_header(1, 10**7 + 1) + bytes(10**7 + 1),
        413,
        "10,000,000 values",
    ),
    Over(
        "Lists and objects",
        "/endpoints/graph/invocations",
        lambda: b"1\n" * 20_000_000,
        424,  # InvokeEndpoint's form of any refusal by a model.
        "10,000,000 cells",
        CSV,
    ),
    Over("A CSV cell", "/predict/rows", b"1" * 131_073, 400, "131072", CSV),
    Over("CSV columns", "/predict/rows", b"a," * 10_001 + b"a", 400, "10,002 cells", CSV),
    reused("Instances, or multipart", "too many instances"),
    Over(
        "Instances, or multipart",
        "/predict/photo",
        form(*[("x", b"1")] * 1025),
        413,
        "1,024 parts",
        MULTIPART,
    ),
    Over("Fields of a form", "/predict/sum", lambda: b"x=1&" * 10**7, 413, "limit is 100,000", FORM),
    Over(
        "Instances, or multipart",
        "/v1/models/sum:predict",
        many(b"1", 6 * 10**6, b'{"inputs": {"x": [', b"]}}"),
        413,
        "limit is 1,024",
    ),
    Over("Instances or examples", "/predict/graph", instances(b"1", 6 * 10**6), 413, "limit is 1,000,000"),
    Over(
        "Instances or examples",
        "/v1/models/graph:classify",
        many(b"1", 10**6 + 1, b'{"examples": [', b"]}"),
        413,
        "limit is 1,000,000",
    ),
    Over(
        "A tf.Example context", "/v1/models/graph:classify", many(b"{}", 5000, CONTEXT, b"]}"), 413, "100 MB"
    ),
    Over("Rows in a request", "/predict/rows", instances(b"[1]", 100_001), 413, "limit is 100,000"),
    Over("Rows in a request", "/predict/rows", b"1\n" * 100_002, 413, "100,000 rows", CSV),
    Over(
        "Rows in a request",
        "/predict/rows",
        lambda: npy_header(20 * MB) + bytes(20 * MB),
        413,
        "limit is 100,000",
    ),
    Over("A multipart part's", "/predict/photo", part_with(b"A: b\r\n" * 9), 400, "header count", MULTIPART),
    Over(
        "A multipart part's",
        "/predict/photo",
        part_with(b"A: %s\r\n" % (b"b" * 4300)),
        400,
        "header size",
        MULTIPART,
    ),
    reused("Image size", "jpeg of 30000x30000"),
    reused("Image size", "png of 30000x30000"),
    Over("A JPEG's header", "/predict/photo", JPEG[:2] + b"\xff\xfe\0\2" * 2000 + JPEG[2:], 400, "no pixels"),
    Over("A `.npz` body", "/predict/graph", zip_declaring("x.npy", 1001 * MB), 413, "more than 1000 MB"),
    Over(
        "A `.npz` body", "/predict/graph", zip_declaring("x.npy", 9, bombs.deflated_zeros(2000)), 400, "CRC"
    ),
    Over("A `.npz` body", "/predict/graph", zip_declaring("x.npy", 0, times=10_001), 413, "10,000 arrays"),
    Over("A zip member's", "/predict/graph", bombs.bzip2_member("x.npy"), 400, "neither stored nor deflated"),
]


def label(case):
    return f"{case.row}: {case.to}: {case.cause}"


@pytest.mark.parametrize("case", REQUESTS, ids=label)
def test_a_request_over_a_limit(server, case):
    headers = {"Content-Type": case.content_type} | (case.headers or {})
    response = server.post(made(case.body), case.to, headers=headers)
    assert (response.status_code, case.cause in response.text) == (case.status, True), response.text[:500]
    assert_it_still_answers(server, next(name for name in GOOD if f"/{name}" in case.to))


def filled(name, dtype, size):
    inputs = {"x": {"dtype": dtype, "tensor_shape": {"dim": [{"size": size}]}}}
    return serving.PredictRequest(model_spec={"name": name}, inputs=inputs).SerializeToString()


def nested_lists(depth):
    message = vertex.PredictRequest(endpoint="projects/p/locations/l/endpoints/sum")
    value = message.instances.add()
    for _ in range(depth):
        value = value.list_value.values.add()
    return message.SerializeToString()


PREDICT = "/tensorflow.serving.PredictionService/Predict"
VERTEX = "/google.cloud.aiplatform.v1.PredictionService/Predict"
CALLS = [
    Over("Request body", PREDICT, lambda: bytes(100 * MB + 1), "RESOURCE_EXHAUSTED", "100000000"),
    Over("Request body", PREDICT, filled("sum", "DT_DOUBLE", 2**31), "RESOURCE_EXHAUSTED", "100 MB"),
    Over(
        "Instances, or multipart",
        PREDICT,
        filled("sum", "DT_UINT8", 50 * MB),
        "RESOURCE_EXHAUSTED",
        "is 1,024",
    ),
    Over("gRPC metadata", PREDICT, b"", "RESOURCE_EXHAUSTED", "metadata", headers=[("long", "a" * 17_000)]),
    Over("Nesting in a protobuf", VERTEX, nested_lists(51), "INVALID_ARGUMENT", "not a valid message"),
]


@pytest.mark.parametrize("case", CALLS, ids=label)
def test_a_grpc_call_over_a_limit(server, case):
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(case.to)(made(case.body), metadata=case.headers, timeout=60)
    assert (refusal.value.code().name, case.cause in refusal.value.details()) == (case.status, True), (
        refusal.value
    )
    assert_it_still_answers(server, "sum")


SETTINGS = [
    Over("Lists and objects", "keys", many(b"[]", 20_000_000, b'{"name": [', b"]}"), 413, "10,000,000 lists"),
    Over("The name of", "endpoints/" + "a" * 101 + "/versions", {"source": "absent.py"}, 400, "up to 100"),
    Over("The name of", "keys", {"name": "a" * 101}, 400, "up to 100"),
    Over("Workers of a model", "endpoints/a/versions", {"max_workers": 1025}, 400, "<= 1024"),
    Over("Workers of a model", "endpoints/a/versions", {"concurrency": 65}, 400, "<= 64"),
    Over("Workers of a model", "endpoints/a/versions", {"batch_sizes": [1025]}, 400, "<= 1024"),
]


@pytest.mark.parametrize("case", SETTINGS, ids=lambda case: f"{case.row}: {case.cause}")
def test_a_setting_over_a_limit(server, case):
    body = case.body() if callable(case.body) else json.dumps(case.body)
    response = server.post(body, f"/api/v1/{case.to}", headers=KEY)
    assert (response.status_code, case.cause in response.text) == (case.status, True), response.text
    assert_it_still_answers(server, "sum")


class File(NamedTuple):
    row: str
    to: str  # The command, in which the last word is the file.
    body: object
    cause: str


def mar(config):
    return zipped({"MAR-INF/MANIFEST.json": '{"model": {"configFile": "c.yaml"}}', "c.yaml": config})


def declared_bundle():
    return zip_declaring("manifest.json", 4000 * MB, times=17)


def dl4j_bomb():
    data = zipped({"coefficients.bin": "", "configuration.json": ""})
    at = data.index(b"PK\1\2") + 24
    return data[:at] + struct.pack("<I", 2000 * MB) + data[at + 4 :]


STEPS = "steps:\n" + "".join(f"  s{n}: {{source: a.py}}\n" for n in range(201))
BUCKETS = ",".join(map(str, range(1, 34)))
FILES = [
    File("A file of settings", "serve --config haizen.yaml", b"#" * (10 * MB + 1), "limit of 10 MB"),
    File("What YAML's aliases", "serve m.mar", mar(bombs.ALIASES), "more than 200,000 values"),
    File("Nesting in a file", "edge group.yaml", "- " * 2000, "nested too deeply"),
    File(
        "An archive, unpacked",
        "serve m.tar.gz",
        bombs.tar_declaring(tarfile.REGTYPE, 2000),
        "more than 1,000 MB",
    ),
    File(
        "Members of an archive",
        "serve m.mar",
        lambda: zip_declaring("a", 0, times=200_001),
        "200,000 members",
    ),
    File("Folders within", "serve m.mar", zipped({"a/" * 1500 + "a": ""}), "more than 100 deep"),
    File(
        "A tar member's header",
        "serve m.tar.gz",
        bombs.tar_declaring(tarfile.GNUTYPE_LONGNAME, 2000),
        "limit of 1 MB",
    ),
    File(
        "A zip member's", "serve m.haizen", bombs.bzip2_member("manifest.json"), "neither stored nor deflated"
    ),
    File("A bundle, unpacked", "serve m.haizen", declared_bundle, "more than 64,000 MB"),
    File("A member of a DL4J", "serve m.zip", dl4j_bomb, "as a zip bomb does"),
    File("Steps of a pipeline", "serve steps.yaml", STEPS, "1 to 200 steps"),
    File("Shape buckets", f"compile --batch-sizes {BUCKETS} -o m.haizen m.onnx", None, "the limit is 32"),
]


@pytest.mark.parametrize("case", FILES, ids=lambda case: label(case).replace(BUCKETS, "..."))
def test_a_file_over_a_limit(capped, tmp_path, case):
    """That a good file is served under this cap is what `server` shows."""
    *words, name = case.to.split()
    if (content := made(case.body)) is None:
        doubler(tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    port = ["--port", "0"] * (words[0] == "serve")
    assert case.cause in error_line(*words, name, *port, program=capped, cwd=tmp_path)


def test_a_folder_too_large_to_copy(server, tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(51 * MB)
    response = server.post(
        path="/api/v1/endpoints/a/versions", json={"source": str(model(tmp_path, "x"))}, headers=KEY
    )
    assert (response.status_code, "over 50 MB (HAIZEN_MAX_COPY_MB)" in response.text) == (400, True)
    assert_it_still_answers(server, "sum")


# These take a clock, a store or another kind of model, and are exceeded where that is set up.
ELSEWHERE = {
    "The copy of a deployed": "test_limits.py::test_a_folder_too_large_to_copy",
    "Text for": "test_text.py::test_bad_text",
    "Windows of": "test_tag_text.py::test_bad_requests_are_refused",
    "Documents to rerank": "test_pair_requests.py::test_bad_input",
    "Texts to embed": "test_model_apis.py::test_openai_refusals_name_their_cause_and_are_not_retried",
    "A key's rate": "test_keys.py::test_a_key_expires_and_keeps_to_its_rate",
    "Sending the headers": "test_bad_input.py::test_a_request_that_stops_arriving_gets_408",
    "A PFA document": "test_pfa.py::test_a_failure_names_its_cause",
    "Pipelines within": ("test_pipelines.py::test_a_fault_ends_the_server_and_leaves_no_process"),
    "Objects of a model": "test_fuzz_findings.py::test_a_prefix_with_too_many_objects",
    "A list of labels": "test_fuzz_findings.py::test_too_long_a_list_of_labels",
    "SageMaker's default": "test_fuzz_findings.py::test_one_long_string_does_not_widen_all_the_others",
}


def test_every_limit_of_requests_and_files_is_exceeded_by_a_test():
    section, rows = "", []
    for first in re.findall(r"^\| (.+?) \|", (ROOT / "docs/reference/limits.md").read_text(), re.MULTILINE):
        section = first if first.startswith("**") else section
        rows += [first] * (section in ("**A request**", "**Files and settings**") and first != section)
    tested = {case.row for case in (*REQUESTS, *CALLS, *SETTINGS, *FILES)} | ELSEWHERE.keys()
    assert [row for row in rows if not row.startswith(tuple(tested))] == []
    assert [start for start in tested if not any(row.startswith(start) for row in rows)] == []
    for file, test in (each.split("::") for each in ELSEWHERE.values()):
        assert f"def {test}(" in next((ROOT / "tests").rglob(file)).read_text()
