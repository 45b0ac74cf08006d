"""Konduit's SDK, YAML files and routes of 2019."""

import contextlib
import io
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile

import httpx
import numpy as np
import psutil
import pytest
import yaml
from managed import managed, need_namespaces
from models import doubler, save_graph
from pictures import picture, saved
from PIL import Image
from support import (
    FILES,
    HAIZEN,
    ROOT,
    SHARED,
    error_line,
    free_port,
    haizen,
    library,
    need,
    serve,
    wait_until,
)

from haizen.modalities.tensor.nd4j import read_nd4j, write_nd4j

FORMATS = SHARED / "data" / "formats"


def python(code, inputs, outputs):
    return {"type": "PYTHON", "python_code": code, "python_inputs": inputs, "python_outputs": outputs}


def config(folder, steps, **serving):
    (file := folder / "konduit.yaml").write_text(
        yaml.safe_dump({"serving": serving, "steps": steps}, sort_keys=False)
    )
    return file


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def array_in(response):
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))


def test_the_tutorials_client_prints_51(tmp_path):
    faces, tutorial = SHARED / "data" / "faces", SHARED / "tutorials" / "konduit.ja.txt"
    need(faces.is_dir() and tutorial.exists(), "the tutorial and its detector in ../shared are not here")
    need_namespaces()  # Its port is fixed.
    work = shutil.copytree(FILES / "konduit", tmp_path / "work")
    for name, place in (
        ("crowd.jpg", "imgs/1.jpg"),
        ("version-RFB-640.onnx", "models/onnx/version-RFB-640.onnx"),
    ):
        (copy := work / "Ultra-Light-Fast-Generic-Face-Detector-1MB" / place).parent.mkdir(parents=True)
        shutil.copy(faces / name, copy)
    script = re.search(r"^from konduit import \*.*?^server\.stop\(\)$", tutorial.read_text(), re.M | re.S)[0]
    (work / "run_konduit.py").write_text(script)
    before = set(work.iterdir())
    launch = [HAIZEN, "run", "run_konduit.py"]
    (tmp_path / "run.py").write_text(f"import subprocess\nsubprocess.run({launch}, check=True)")
    command = ["unshare", "-rn", sys.executable, ROOT / "tests/scenarios/offline.py", tmp_path / "run.py"]
    finished = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=300)
    assert (finished.returncode, finished.stdout) == (0, "51\ndone\n"), finished.stderr
    (warning,) = [line for line in finished.stderr.splitlines() if "warning" in line]
    assert "utils.py, line 16, uses np.fromstring on bytes" in warning
    assert set(work.iterdir()) <= {*before, work / "__pycache__"}


ROWS = """
assert "before" not in globals()
before = True
if name == "fail":
    1 / 0
greeting = '{"to": "%s"}' % name if name == "json" else "hello " + name
if name != "silent":
    older = age + 1
"""


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    steps = {
        "greet": python(ROWS, {"name": "STR", "age": "INT"}, {"greeting": "STR", "older": "INT"}),
        "pass on": python(
            "text = words\nhalf = number / 2",
            {"words": "STR", "number": "FLOAT"},
            {"text": "STR", "half": "FLOAT"},
        ),
    }
    (folder / "old.py").write_text("import numpy\ndef predict(x: int):\n    return hasattr(numpy, 'float')\n")
    with serve(
        config(folder, steps, input_data_format="JSON", jar_path="konduit.jar"), folder / "old.py"
    ) as server:
        server.expects_tracebacks = True
        yield server


def test_json_rows_pass_through_the_steps_in_order(rows):
    assert rows.answer(json={"name": "ann", "age": 3}, path="/raw/json") == {"text": "hello ann", "half": 2}
    assert rows.answer(json={"name": "json", "age": 1}, path="/json/json")["text"] == {"to": "json"}
    several = rows.answer(json=[{"name": "a", "age": 1}, {"age": 2, "name": "b"}], path="/raw/json")
    assert several == [{"text": "hello a", "half": 1}, {"text": "hello b", "half": 1.5}]
    assert rows.answer(json={"name": "ann", "age": 3}, path="/predict/konduit") == {
        "text": "hello ann",
        "half": 2,
    }
    assert rows.get("/healthcheck").status_code == 204
    told = rows.get("/config/pretty").json()
    assert told["steps"][0]["inputNames"] == ["default"]
    assert told["servingConfig"]["outputDataFormat"] == "JSON"


@pytest.mark.parametrize(
    ("row", "status", "message"),
    [
        ({"name": "fail", "age": 1}, 500, "step 'greet': <greet>, line 5: ZeroDivisionError"),
        ({"name": "silent", "age": 1}, 500, "<greet> ended at line 8 without setting its output 'older'"),
        ({"name": "ann"}, 400, "'age' is missing"),
        ({"name": "ann", "age": 1.5}, 400, "age: Expected `int`, got `float`"),
        ({"name": "ann", "age": 1, "aeg": 2}, 400, "there is no parameter 'aeg'"),
        ([1], 400, "expected an object keyed by column"),
    ],
)
def test_a_failure_names_its_cause_and_cannot_pass_for_json(rows, row, status, message):
    response = rows.post(json=row, path="/raw/json")
    assert (response.status_code, response.headers["content-type"]) == (status, "text/plain; charset=utf-8")
    assert message in response.text


def test_other_workers_keep_todays_numpy(rows):
    assert rows.answer(json=1, path="/predict/old") is False


def test_arrow_rows(rows):
    arrow = library("pyarrow")
    table, sink = arrow.table({"age": [1, 2], "name": ["a", "é"]}), arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    response = rows.post(files={"default": bytes(sink.getvalue())}, path="/arrow/arrow")
    found = arrow.ipc.open_file(response.content).read_all().to_pydict()
    assert found == {"text": ["hello a", "hello é"], "half": [1, 1.5]}
    assert rows.post(files={"default": bytes(sink.getvalue())[:200]}, path="/arrow/arrow").status_code == 400


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays")
    doubler(folder / "double.onnx")
    (folder / "first.py").write_text(
        "if first.ndim == 4:\n    first = first[:, :2, 0, 0]\nfirst += 1\nsecond = first\n"
    )
    steps = {
        "script": python(None, {"first": "NDARRAY"}, {"second": "NDARRAY"})
        | {"python_code_path": "./first.py"},
        "model": {
            "type": "KERAS",  # Its names are only labels.
            "model_loading_path": "double.onnx",
            "input_names": ["in"],
            "output_names": ["out"],
        },
    }
    with serve(config(folder, steps)) as server:
        yield server


def test_an_objects_keys_are_not_taken_for_an_arrays_columns(arrays):
    response = arrays.post(json={"low": 1, "high": 5}, path="/raw/json")
    assert (response.status_code, "no parameter 'high'" in response.text) == (400, True)


def test_steps_with_other_python_paths_import_their_own_modules_even_once_deployed(tmp_path):
    steps = {}
    for name, factor in (("one", 2), ("other", 100)):
        (folder := tmp_path / "app" / name).mkdir(parents=True)
        (folder / "utils.py").write_text(f"FACTOR = {factor}")
        code = "from utils import FACTOR\nx *= FACTOR"
        steps[name] = python(code, {"x": "INT"}, {"x": "INT"}) | {"python_path": str(folder)}
    with managed(tmp_path / "home") as server:
        server.api.deploy("k", config(tmp_path / "app", steps))
        shutil.rmtree(tmp_path / "app")
        assert server.answer(json={"x": 1}, path="/raw/json") == [{"x": 200}]


def test_arrays_in_each_format(arrays):
    given = np.float32([[1, 2], [4, 3]])
    wanted, files = (given + 1) * 2, {"default": npy(given)}
    for path in ("/numpy/numpy", "/raw/numpy"):
        assert np.array_equal(array_in(arrays.post(files=files, path=path)), wanted)
    one_by_one = {f"first[{n}]": npy(given[[n]]) for n in (1, 0)}
    assert np.array_equal(array_in(arrays.post(files=one_by_one, path="/numpy/numpy")), wanted)
    response = arrays.post(files={"default": write_nd4j(given)}, path="/nd4j/nd4j")
    assert np.array_equal(read_nd4j(response.content), wanted)

    def told(path):
        (name, output), *_ = arrays.answer(json={"first": given.tolist()}, path=path).items()
        assert name == "out"
        assert output.pop("batchId")
        return output

    assert told("/raw/json") == {"ndArray": {"dataType": "FLOAT", "shape": [2, 2], "data": [4, 6, 10, 8]}}
    assert told("/regression/json") == {"values": wanted.tolist()}
    assert told("/classification/json") == {
        "decisions": [1, 0],
        "probabilities": wanted.tolist(),
        "labels": ["0", "1"],
    }
    photo = saved(Image.new("RGB", (4, 3), (10, 20, 30)), "PNG")
    assert array_in(arrays.post(files={"default": photo}, path="/numpy/image")).tolist() == [[62, 42]]
    for path, data in (
        ("/numpy/numpy", npy(given)[:-4]),
        ("/numpy/numpy", npy(np.array([{}]))),
        ("/numpy/nd4j", b"x"),
    ):
        assert arrays.post(files={"default": data}, path=path).status_code == 400


def test_any_model_answers_on_the_routes(photo_server, tmp_path):
    photo = saved(picture())
    (row,) = photo_server.answer(files={"default": photo}, path="/raw/image")
    assert row["default"] == photo_server.answer(photo)
    text = "(float[N] a, float[N] b) => (float[N] sum, float[N] less) { sum = Add(a, b) less = Sub(a, b) }"
    with serve(save_graph(tmp_path / "two.onnx", text)) as server:
        response = server.post(
            files={"b": npy(np.float32([1])), "a": npy(np.float32([5]))}, path="/numpy/numpy"
        )
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        assert {name: np.load(archive.open(name)).item() for name in archive.namelist()} == {
            "sum": 6,
            "less": 4,
        }


def run(tmp_path, code):
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    finished = haizen("run", "script.py", cwd=tmp_path)
    assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(tmp_path)]
    return finished


def test_the_sdk_serves_a_dl4j_model_and_a_yaml_file(tmp_path):
    need(FORMATS.is_dir(), "the samples in ../shared/data/formats are not here")
    library("pyarrow")
    port, moon = free_port(), FORMATS / "dl4j" / "MLPMoon"
    steps = {"rows": python("b = a * 2", {"a": "INT"}, {"b": "INT"})}
    config(tmp_path, steps, http_port=port, input_data_format="ARROW", output_data_format="ARROW")
    finished = run(
        tmp_path,
        f"""
        import numpy as np, pandas
        from konduit import *
        from konduit.client import Client
        from konduit.load import from_file
        from konduit.server import Server

        path = "{moon}/Model_RANDOM_INIT_UNTRAINED.zip"
        kind = ModelConfigType(model_type="MULTI_LAYER_NETWORK", model_loading_path=path)
        step = ModelStep(
            model_config=ModelConfig(model_config_type=kind),
            parallel_inference_config=ParallelInferenceConfig(workers=1),
            input_names=["features"],
            output_names=["classes"],
        )
        server = Server(serving_config=ServingConfig(http_port={port}), steps=step)
        process = server.start()
        rows = np.loadtxt("{moon}/moon_data_eval_first10.csv", delimiter=",")[:1, 1:]
        print(Client(port={port}).predict(rows).astype(float).round(5).tolist())
        print(Client(port={port}).predict({{"features": np.zeros(7)}}))
        server.stop()
        print(process.returncode)

        server, client = from_file("konduit.yaml")
        print(client.predict(pandas.DataFrame({{"a": [1, 2]}}))["b"].tolist())
        """,
    )
    assert finished.stdout.splitlines() == ["[[0.41114, 0.58886]]", "None", "0", "[2, 4]"], finished.stderr
    assert re.search(r"konduit: no prediction: 400 .* has shape \[7\]", finished.stderr)


def test_a_file_names_its_port_and_a_pmml_step_takes_the_columns_before_it(tmp_path):
    need(
        FORMATS.is_dir() and shutil.which("java"),
        "Java or the samples in ../shared/data/formats are not here",
    )
    library("pypmml")
    steps = {
        "to cm": python("petal_length = mm / 10", {"mm": "FLOAT"}, {"petal_length": "FLOAT"}),
        "tree": {"type": "PMML", "model_loading_path": str(FORMATS / "pmml" / "IrisTree.xml")},
    }
    port = free_port()
    with subprocess.Popen([HAIZEN, "serve", config(tmp_path, steps, http_port=port)]) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_ready(port), 120, lasts=True)
            rows = httpx.post(f"http://127.0.0.1:{port}/raw/json", json=[{"mm": 14}, {"mm": 60}]).json()
        finally:
            server.kill()
    assert [row["default"][0]["label"] for row in rows] == ["Iris-setosa", "Iris-virginica"]


def is_ready(port):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/healthcheck").is_success


def test_a_server_that_cannot_start_says_why(tmp_path):
    finished = run(
        tmp_path,
        f"""
        from konduit import *
        from konduit.server import Server

        step = PythonStep().step(PythonConfig(python_code_path="gone.py", python_outputs={{"y": "INT"}}))
        Server(serving_config=ServingConfig(http_port={free_port()}), steps=[step]).start()
        """,
    )
    assert finished.returncode == 1
    assert "gone.py: no such file" in finished.stderr
    assert finished.stderr.endswith("RuntimeError: the server did not start; its error is above\n")


ONE = python("y = 1", {}, {"y": "INT"})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            {"a": {"type": "SAMEDIFF", "model_loading_path": "x"}},
            "step 'a': SameDiff steps are not supported",
        ),
        (
            {"a": ONE | {"python_output": {}}},
            "there is no key 'python_output'; did you mean 'python_outputs'?",
        ),
        (
            {"a": ONE, "b": python("z = 1", {"p": "INT", "q": "INT"}, {"z": "INT"})},
            "it takes p, q, but the step before it gives y",
        ),
        (
            {"a": ONE, "b": python("z = 1", {"y": "STR"}, {"z": "INT"})},
            "step 'b': 'y' takes text, but a.y is an integer",
        ),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, steps, message):
    assert message in error_line("serve", config(tmp_path, steps))


def test_an_output_that_the_graph_lacks_is_refused(tmp_path):
    doubler(tmp_path / "double.onnx")
    step = {"type": "ONNX", "model_loading_path": "double.onnx", "output_names": ["logits"]}
    file = config(tmp_path, {"a": step})
    haizen("serve", file, timeout=300)  # The run that compiles the graph also prints the report.
    assert "step 'a': its outputs are y, and not logits" in error_line("serve", file)


@pytest.mark.slow
def test_the_last_client_on_pypi_is_answered(tmp_path, arrays, rows):
    """Only its client is run, since its package starts a JVM."""
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        tmp_path,
        "konduit==0.1.11",
        "requests-toolbelt",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    library("pyarrow")
    (tmp_path / "konduit" / "__init__.py").write_text("")
    code = f"""
        import numpy
        from konduit.client import Client
        client = Client({rows.port}, input_data_format="JSON", output_names=["x"])
        print(client.predict({{"name": "a", "age": 1}}))
        print(Client({arrays.port}, output_names=["out"]).predict(numpy.ones((1, 2))))
        """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["{'text': 'hello a', 'half': 1.0}", "[[4. 4.]]"]
