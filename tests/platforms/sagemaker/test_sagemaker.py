"""SageMaker's scikit-learn and PyTorch archives, its container contract, and boto3."""

import asyncio
import dataclasses
import functools
import io
import json
import pickle
import tarfile

import numpy as np
import pytest
import scipy.sparse
from aws_support import pack, runtime
from botocore.exceptions import EventStreamError
from models import doubler
from sklearn.linear_model import LinearRegression
from support import error_line, library, plain_message_of, serve, wait_until

from haizen import BadInput
from haizen.app.build import build_server
from haizen.app.contents import contents_of
from haizen.artifacts.versions import Version
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.platforms.sagemaker.front.detect import may_be_an_archive
from haizen.platforms.sagemaker.worker.media import decode
from haizen.server.control.reconciler import Reconciler
from haizen.server.control.records import Records
from haizen.server.control.rollouts import Rollouts
from haizen.server.control.sources.sources import Sources
from haizen.server.models.snapshots import Snapshots
from haizen.server.scheduler.config import ServerConfig

WEIGHTS = pickle.dumps(LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [1, 3, 4]))
MODEL_FN = """
    import os, pickle

    def model_fn(folder):
        with open(os.path.join(folder, "model.pkl"), "rb") as file:
            return pickle.load(file)
"""
HOOKS = """
    import json
    from sagemaker_inference import content_types, decoder, errors
    from helper import SUFFIX

    def model_fn(folder, context):
        return context.system_properties["model_dir"] == folder

    def input_fn(body, kind):
        if kind != content_types.JSON:
            raise errors.UnsupportedFormatError(kind)
        return decoder.decode(body, kind).tolist()

    def predict_fn(data, model, context):
        attributes = context.get_request_header(0, "X-Amzn-SageMaker-Custom-Attributes")
        return [1 / each for each in data], model, attributes

    def output_fn(prediction, accept):
        return json.dumps([*prediction, accept, SUFFIX]), "application/x-mine"
"""
STREAM = """
    def model_fn(folder):
        return None

    def transform_fn(model, body, kind, accept):
        def pieces():
            for word in bytes(body).split():
                if word == b"fail":
                    raise ValueError("no more")
                yield word

        return pieces(), "text/plain"
"""


def npy(array, **options):
    np.save(stream := io.BytesIO(), array, **options)
    return stream.getvalue()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    hooks = {"deep/code/inference.py": HOOKS, "deep/code/lib/helper.py": "SUFFIX = '!'", "deep/._x.py": b"\0"}
    sources = [
        pack(folder / "linear.tar.gz", {"./model.pkl": WEIGHTS, "./code/inference.py": MODEL_FN}),
        pack(folder / "hooks.tar.gz", hooks),
        pack(folder / "stream.tgz", {"weights/code/inference.py": STREAM, "README": ""}),
        pack(folder / "graph.tar.gz", {"model.onnx": doubler(folder / "m.onnx")}),
    ]
    with serve(*sources) as running:
        running.sagemaker = runtime(running)
        yield running


def invoke(server, name, body, kind="application/json", **options):
    return server.sagemaker.invoke_endpoint(EndpointName=name, Body=body, ContentType=kind, **options)


def model_error(server, *arguments, **options):
    with pytest.raises(server.sagemaker.exceptions.ModelError) as raised:
        invoke(server, *arguments, **options)
    response = raised.value.response
    assert response["ResponseMetadata"]["HTTPStatusCode"] == 424
    return response["OriginalStatusCode"], json.loads(response["OriginalMessage"])["error"]


def sparse(rows):
    scipy.sparse.save_npz(stream := io.BytesIO(), scipy.sparse.csr_matrix(rows))
    return stream.getvalue()


ROWS = [
    (b"[[1, 1], [2, 0]]", "application/json"),
    (b"\xef\xbb\xbf[[1, 1], [2, 0]]\r\n", "Application/JSON; charset=UTF-8"),
    (b"1,1\n2,0", "text/csv"),
    (b"a;b\n1;1\n2;0", "text/csv"),
    (b'\xef\xbb\xbf1, "1"\r\n2.0,0e0\r\n\r\n', "text/csv; charset=utf-8"),
    ("1,1\n2,0\n".encode("utf-16"), "text/csv"),
]


@pytest.mark.parametrize(
    ("body", "kind"),
    [*ROWS, (npy([[1, 1], [2, 0]]), "application/x-npy"), (sparse([[1, 1], [2, 0]]), "application/x-npz")],
    ids=range(8),
)
def test_the_default_input(server, body, kind):
    response = invoke(server, "linear", body, kind)
    assert (response["ContentType"], response["InvokedProductionVariant"]) == (
        "application/json",
        "AllTraffic",
    )
    assert json.load(response["Body"]) == pytest.approx([6, 5])


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        *ROWS,
        (b"[1, 1]\r\n[2, 0]\r\n\r\n", "application/jsonlines"),
        (b'{"x": [1, 1]}{"x": [2, 0]}', "application/jsons"),
        (b'{"instances": [[1, 1], [2, 0]]}', "application/json"),
    ],
    ids=range(9),
)
def test_a_graph_with_no_handler_reads_rows(server, body, kind):
    assert json.load(invoke(server, "graph", body, kind)["Body"]) == {"predictions": [[2, 2], [4, 0]]}


def test_the_default_output(server):
    def answer(accept):
        return invoke(server, "linear", "[[1, 1], [2, 0]]", Accept=accept)["Body"].read()

    assert list(map(float, answer("image/png, text/csv;q=0.5").split())) == pytest.approx([6, 5])
    assert np.load(io.BytesIO(answer("application/x-npy"))) == pytest.approx([6, 5])
    assert model_error(server, "linear", "[[1, 1]]", Accept="image/png")[0] == 406


@pytest.mark.parametrize("name", ["linear", "graph"])
@pytest.mark.parametrize(
    ("body", "kind", "status", "says"),
    [
        (npy(np.array([{}]), allow_pickle=True), "application/x-npy", 400, "pickled objects"),
        (npy(np.ones((2, 2)))[:-1], "application/x-npy", 400, "needs 32 bytes; 31 arrived"),
        (b"1,1\n2", "text/csv", 400, "line 2: it has 1 cells"),
        (b"1,1\n\n2,2", "text/csv", 400, "line 2: it is empty"),
        (b"1,1\na,b", "text/csv", 400, "line 2: expected a number"),
        (b"1,1\n,\n2,2", "text/csv", 400, "line 2: it is empty"),
        (b"1 1", "text/csv", 400, "expected a number; got '1 1'"),
        (b"[[1, 1, 1]]", "application/json", 400, "[1, 3]"),
        (b"[[1, 1", "application/json", 400, "not valid JSON"),
        (b"x", "image/png", 415, "Unsupported Media Type: image/png"),
    ],
    ids=range(10),
)
def test_bad_bodies(server, name, body, kind, status, says):
    found, message = model_error(server, name, body, kind)
    assert found == status
    assert says in message


def test_hooks_their_context_and_their_errors(server):
    response = invoke(server, "hooks", "[4]", "application/json; charset=utf-8", CustomAttributes="a=b")
    assert response["ContentType"] == "application/x-mine"
    assert json.load(response["Body"]) == [[0.25], True, "a=b", "application/json", "!"]
    assert model_error(server, "hooks", "4", "text/csv") == (415, "Unsupported Media Type: text/csv")


def test_streams(server):
    def events(name, body, kind="text/plain"):
        call = server.sagemaker.invoke_endpoint_with_response_stream
        return (
            e["PayloadPart"]["Bytes"] for e in call(EndpointName=name, Body=body, ContentType=kind)["Body"]
        )

    assert list(events("stream", "one two")) == [b"one", b"two"]
    assert json.loads(b"".join(events("graph", "1,2", "text/csv"))) == {"predictions": [[2, 4]]}
    assert invoke(server, "stream", "one two", "text/plain")["Body"].read() == b"onetwo"
    assert "SageMaker looks only for code/inference.py" in server.log


def test_failures_raise_boto3s_own_exceptions(tmp_path):
    script = STREAM.replace(
        "return None", "import os, time\n        while not os.path.exists(GO): time.sleep(0.05)"
    )
    archive = pack(
        tmp_path / "m.tar.gz", {"code/inference.py": f"\n    GO = {str(tmp_path / 'go')!r}{script}"}
    )
    with serve(archive, "--max-body-mb", 1, until="/health/live") as server:
        client = server.sagemaker = runtime(server)
        with pytest.raises(client.exceptions.ModelNotReadyException):
            invoke(server, "m", "one", "text/plain")
        (tmp_path / "go").touch()
        wait_until(lambda: server.status_of("/ping") == 200, 60)
        with pytest.raises(client.exceptions.ValidationError, match="Endpoint n of account local not found"):
            invoke(server, "n", "one")
        for options in ({"TargetVariant": "B"}, {"TargetModel": "other.tar.gz"}, {"body": bytes(1_100_000)}):
            with pytest.raises(client.exceptions.ValidationError):
                invoke(server, "m", **{"body": "one", "kind": "text/plain"} | options)
        assert model_error(server, "m", "fail", "text/plain") == (500, "no more")
        stream = client.invoke_endpoint_with_response_stream(
            EndpointName="m", Body="one fail", ContentType="a/b"
        )
        events = iter(stream["Body"])
        assert next(events) == {"PayloadPart": {"Bytes": b"one"}}
        with pytest.raises(EventStreamError, match=r"ModelStreamError.*no more"):
            next(events)
        assert 'inference.py", line' in server.log
        server.expects_tracebacks = True


@pytest.mark.parametrize(
    ("members", "says"),
    [
        ({"code/serve.py": MODEL_FN, "m.pkl": ""}, "no inference.py, but code/serve.py has model_fn"),
        ({"code/serve.py": "def input_fn(a, b): ...", "model.pt": ""}, "code/serve.py has input_fn"),
        ({"a/inference.py": MODEL_FN, "b/inference.py": MODEL_FN}, "several handlers (a/inference.py, b/"),
        ({"code/inference.py": "def handler(data, context): ..."}, "no SavedModel; one belongs at NAME/1/"),
        ({"code/inference.py": STREAM + "\n    def input_fn(a, b): ..."}, "transform_fn takes the place of"),
        ({"code/inference.py": "X = 1", "model.pkl": ""}, "without a model_fn"),
        ({"../inference.py": MODEL_FN}, "outside the archive's folder"),
        ({"README": "hello"}, "m.tar.gz holds no model"),
    ],
    ids=range(8),
)
def test_a_misplaced_or_wrong_handler_is_never_ignored(tmp_path, members, says):
    assert says in error_line("serve", pack(tmp_path / "m.tar.gz", members), "--port", 0)


def test_a_reloaded_archive_keeps_no_model_that_it_has_lost(tmp_path):
    # TensorFlow has no part in this, so one small graph stands in for every SavedModel.
    graph = Version(str(doubler(tmp_path / "graph.onnx")))

    async def inspect(server, order, is_archive):
        found = await contents_of(server, order, is_archive)
        return dataclasses.replace(found, models={name: {1: graph} for name in found.models})

    def archive_of(names):
        return pack(tmp_path / f"{names}.tar.gz", {f"{name}/1/saved_model.pb": "" for name in names})

    async def load_in_turn(*sources):
        snapshots, seen = Snapshots(server := build_server(ServerConfig())), []
        records = Records(server, snapshots, Reconciler(server, snapshots))
        loaded = Sources(Rollouts(records), functools.partial(inspect, server))
        for source in sources:
            await loaded.load(CompileOrder("m", ModelSpec(source=str(source))))
            seen.append((set(server.endpoints), dict(server.aliases)))
        await server.stop()
        return seen

    (function := tmp_path / "plain.py").write_text("def predict(text: str):\n    return text\n")
    both = {"m", "m.b"}, {"a": "m", "b": "m.b"}
    seen = asyncio.run(load_in_turn(*map(archive_of, ("ab", "b", "ab")), function))
    assert seen == [both, ({"m"}, {"b": "m"}), both, ({"m"}, {})]


def unpacked(folder, members):
    with tarfile.open(pack(folder.with_suffix(".tar.gz"), members)) as archive:
        archive.extractall(folder, filter="data")


@pytest.mark.parametrize(
    ("members", "program", "is_one"),
    [
        ({"1/saved_model.pb": "", "code/inference.py": "from elsewhere import *"}, "", True),
        ({"1/saved_model.pb": "", "inference.py": "def handler(data, context): ..."}, "", True),
        ({"model.pt": "", "code/serve.py": "from x import (\n  a,\n  predict_fn,\n)"}, "", True),
        ({"model.pt": "", "code/serve.py": "from elsewhere import *"}, "serve.py", True),
        ({"m/1/saved_model.pb": ""}, "", True),
        ({"1/saved_model.pb": ""}, "", False),
        ({"model.pt": "", "scripts/inference.py": "def loss_fn(handler): ..."}, "", False),
    ],
    ids=range(7),
)
def test_which_folders_are_unpacked_archives(tmp_path, monkeypatch, members, program, is_one):
    unpacked(tmp_path / "m", members)
    if program:
        monkeypatch.setenv("SAGEMAKER_PROGRAM", program)
    assert may_be_an_archive(str(tmp_path / "m")) == is_one


def test_the_toolkits_decoder_keeps_integers():
    assert decode("[9007199254740993]", "application/json").tolist() == [9007199254740993]
    assert decode("1,2\n \n", "text/csv").dtype == np.int64
    with pytest.raises(BadInput, match="unequal length"):
        decode("[[1, 2], [3]]", "application/json")


def test_the_container_contract(tmp_path):
    script = MODEL_FN + "\n    def execution_parameters_fn():\n        return {'MaxPayloadInMB': 3}"
    unpacked(tmp_path / "model", {"model.pkl": WEIGHTS, "code/mine.py": script})
    env = {"SAGEMAKER_BASE_DIR": str(tmp_path), "SAGEMAKER_PROGRAM": "mine.py"}
    with serve(
        "--host", "127.0.0.1", until="/ping", env=env | {"SAGEMAKER_MODEL_SERVER_WORKERS": "2"}
    ) as server:
        assert server.get("/ping").content == b""
        assert server.answer(json=[[1, 1]], path="/invocations") == pytest.approx([6])
        assert server.get("/execution-parameters").json() == {"MaxPayloadInMB": 3}
        assert len(server.children()) == 2
        assert server.get("/models").status_code == 404
        assert f"port {server.port} on 127.0.0.1 is already in use" in error_line(
            "serve", "--host", "127.0.0.1", env=env | {"SAGEMAKER_BIND_TO_PORT": str(server.port)}
        )
        server.process.terminate()
        assert server.process.wait(25) == 0
    assert "give a SOURCE" in error_line(
        "serve", "--container", env={"SAGEMAKER_BASE_DIR": str(tmp_path / "model")}
    )


def test_the_multi_model_routes(tmp_path):
    models = tmp_path / "models"
    unpacked(models / "a/model", {"model.pkl": WEIGHTS})
    unpacked(models / "code", {"inference.py": MODEL_FN})
    unpacked(models / "huge/model", {"code/inference.py": "def model_fn(folder): raise MemoryError"})
    (models / "link").symlink_to(tmp_path)
    env = {"SAGEMAKER_BASE_DIR": str(tmp_path), "SAGEMAKER_MULTI_MODEL": "true"}
    with serve("--host", "127.0.0.1", until="/ping", env=env) as server:

        def load(name, url):
            return server.post(json={"model_name": name, "url": str(url)}, path="/models")

        entry = {"modelName": "3f:é", "modelUrl": str(models / "a/model")}
        assert load(*entry.values()).status_code == 200
        assert load(*entry.values()).status_code == 409
        for outside in (tmp_path, models / "link", models / "../elsewhere"):
            assert "must lie inside" in plain_message_of(load("b", outside), 403)
        assert load("huge", models / "huge/model").status_code == 507
        assert server.get("/models").json() == {"models": [entry]}
        assert server.get("/models/3f:é").json() == entry
        assert server.answer(json=[[1, 1]], path="/models/3f:é/invoke") == pytest.approx([6])
        assert server.client.delete("/models/3f:é").status_code == 200
        assert server.post(json=[[1, 1]], path="/models/3f:é/invoke").status_code == 404
        assert server.children() == []
        server.expects_tracebacks = True


@pytest.mark.slow
def test_a_torchscript_archive_needs_no_script(tmp_path):
    torch = library("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout())
    torch.jit.script(model).save(tmp_path / "net.pth")
    expected = model.eval()(torch.tensor([[1.0, 2.0]])).tolist()
    with serve(pack(tmp_path / "m.tar.gz", {"net.pth": tmp_path / "net.pth"})) as server:
        server.sagemaker = runtime(server)
        for body, kind in ((b"1,2\n", "text/csv"), (npy(np.float32([[1, 2]])), "application/x-npy")):
            assert np.allclose(json.load(invoke(server, "m", body, kind)["Body"]), expected)
        assert model_error(server, "m", "[[1, 2, 3]]")[0] == 400
        assert server.get("/execution-parameters").json()["BatchStrategy"] == "MULTI_RECORD"
