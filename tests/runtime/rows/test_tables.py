"""Models of rows, as clients and the command line see them. They share one server."""

import io
import json
import os
import pickle
import shutil
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import joblib
import numpy as np
import psutil
import pytest
import sklearn
import tritonclient.http
from aws_support import pack, runtime
from every_protocol import PROTOCOLS, Case
from jsonschema import validate
from openapi_spec_validator import validate as validate_openapi
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge
from support import (
    SHARED,
    compile_report,
    error_line,
    haizen,
    is_gone,
    library,
    message_of,
    need,
    predictions,
    serve,
    succeed,
    wait_until,
)
from table_models import AMOUNTS, CATEGORIES, GRADES, MIXED, NUMBERS, SOLD, best, prepared, records, scores

from haizen import load
from haizen.protocols.protos import serving

FORMATS = SHARED / "data" / "formats"
IRISES = [[5.1, 3.5, 1.4, 0.2], [7.0, 3.2, 4.7, 1.4], [6.3, 3.3, 6.0, 2.5]]
PMML = {
    "IrisTree": [[1, 0, 0], [0, 0.91892, 0.08108], [0, 0.02857, 0.97143]],
    "single_iris_logreg": [[1, 0, 0], [0, 0.99999, 0.00001], [0, 0, 1]],
    "single_iris_mlp": [[1, 0.02121, 0.00178], [0, 0.99409, 0.00458], [0, 0.00131, 0.99901]],
    "IrisMultinomReg": [[1, 0, 0], [0.00007, 0.99993, 0], [0, 0, 1]],
}
ROW = {"length": 0.5, "net price": 1e5, "count": 3, "share": 0.25, "city": "007", "size": 10, "is_new": True}
HEADER, LINE = ",".join(ROW), "0.5,100000,3,0.25,007,10,true"
LINE_PMML = """<PMML version="4.4" xmlns="http://www.dmg.org/PMML-4_4"><Header/>
<DataDictionary>
  <DataField name="x" optype="continuous" dataType="double"/>
  <DataField name="shop" optype="categorical" dataType="string"><Value value="a"/><Value value="b"/>
  </DataField>
  <DataField name="y" optype="continuous" dataType="double"/>
</DataDictionary>
<RegressionModel functionName="regression">
  <MiningSchema><MiningField name="x"/><MiningField name="shop"/><MiningField name="y" usageType="target"/>
  </MiningSchema>OUTPUT
  <RegressionTable intercept="1">
    <NumericPredictor name="x" coefficient="2"/><CategoricalPredictor name="shop" value="b" coefficient="10"/>
  </RegressionTable>
</RegressionModel></PMML>"""
STUMP = """<TreeModel functionName="classification">
  <MiningSchema><MiningField name="x"/><MiningField name="shop" usageType="target"/></MiningSchema>
  <Node><True/><Node score="b"><True/><ScoreDistribution value="b" recordCount="3"/></Node></Node>
</TreeModel></PMML>"""
DOUBLED = """<Output><OutputField name="raw" feature="predictedValue" dataType="double"/>
<OutputField name="twice" feature="transformedValue" dataType="double" optype="continuous">
<Apply function="*"><FieldRef field="raw"/><Constant>2</Constant></Apply></OutputField></Output>"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    need(FORMATS.is_dir(), "the samples in ../shared/data/formats are not here")
    need(shutil.which("java"), "Java is not installed")
    folder, options = tmp_path_factory.mktemp("tables"), {"n_estimators": 8, "n_jobs": 1}
    forest = prepared(RandomForestClassifier(10, random_state=0)).fit(MIXED, GRADES)
    line = Ridge().fit(NUMBERS.to_numpy(), AMOUNTS)
    xgb = library("xgboost").XGBClassifier(**options, enable_categorical=True).fit(CATEGORIES, SOLD)
    lgb = library("lightgbm").LGBMRegressor(**options, verbose=-1).fit(CATEGORIES, AMOUNTS + 5 * SOLD)
    joblib.dump(forest, folder / "forest.joblib", compress=3)
    pack(folder / "line.tar.gz", {"model.pkl": pickle.dumps(line)})
    xgb.save_model(folder / "xgb.json")
    lgb.booster_.save_model(folder / "lgb.txt")
    return SimpleNamespace(folder=folder, forest=forest, line=line, xgb=xgb, lgb=lgb)


@pytest.fixture(scope="module")
def server(home, made):
    sources = [made.folder / name for name in ("forest.joblib", "line.tar.gz", "xgb.json", "lgb.txt")]
    sources += [f"iris={FORMATS}/pmml/IrisTree.xml", f"pfa={FORMATS}/pfa/simple_tree.pfa"]
    with serve(*sources, grpc=True) as running:
        yield running


def ask(server, name, value, query=""):
    return server.answer(json.dumps(value), f"/predict/{name}{query}")


def test_each_library_s_file_answers_as_the_library_does(server, made):
    rows = [*records(MIXED), ROW | {"city": "Atlantis"}]
    table = MIXED.from_records(rows).astype({"city": "str"})
    answers = ask(server, "forest", {"instances": rows})["predictions"]
    assert best(answers) == made.forest.predict(table).tolist()
    np.testing.assert_allclose(scores(answers), made.forest.predict_proba(table), atol=1e-12)

    answers = ask(server, "xgb", rows[:-1])["predictions"]
    np.testing.assert_allclose(scores(answers), made.xgb.predict_proba(CATEGORIES), atol=1e-6)
    expected = made.lgb.predict(table.astype({"city": "category", "size": "category"}))
    np.testing.assert_allclose(ask(server, "lgb", rows)["predictions"], expected, rtol=1e-12)
    assert server.log.count("onnxruntime float64") >= 4


def test_a_classifier_ranks_its_classes_and_a_regressor_gives_a_number(server, made):
    ranked = ask(server, "forest", ROW)
    assert [each.keys() for each in ranked] == [{"label", "index", "score"}] * 3
    assert [each["score"] for each in ranked] == sorted((each["score"] for each in ranked), reverse=True)
    assert [made.forest.classes_[each["index"]] for each in ranked] == [each["label"] for each in ranked]
    assert ask(server, "forest", ROW, "?top_k=1") == ranked[:1]
    assert (
        ask(server, "forest", list(ROW.values()))
        == ask(server, "forest", dict(reversed(ROW.items())))
        == ranked
    )
    assert ask(server, "line", [1, 2, 3, 4]) == pytest.approx(made.line.predict([[1, 2, 3, 4]])[0])


def test_a_header_tells_of_a_category_that_the_model_has_not_seen(server):
    assert (
        server.post(json.dumps(ROW | {"city": "oslo"}), "/predict/forest").headers["x-haizen-unseen"]
        == "city"
    )
    assert "x-haizen-unseen" not in server.post(json.dumps(ROW), "/predict/forest").headers


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"{HEADER}\n{LINE}\n\n",
        f"\ufeff{HEADER}\r\n{LINE}\r\n",
        f",{HEADER}\n0,{LINE}",
        f"{HEADER},\n{LINE},",
        '"0.5","1e5","3","0.25","007","10","TRUE"',
        "0,5;100000;3;0,25;007;10;1",
        ";" + HEADER.replace(",", ";") + "\n1;0,5;100000;3;0,25;007;10;TRUE",
        "sep=|\n" + LINE.replace(",", "|"),
        "IS_NEW\tSize\tcity\tshare\tcount\tNet Price\tlength\nTrue\t10\t007\t.25\t3\t100000\t0.5",
    ],
)
def test_csv_as_people_save_it(server, text):
    expected = {"predictions": [ask(server, "lgb", ROW)]}
    assert server.answer(text.encode(), "/predict/lgb") == expected
    assert (
        server.answer(files={"file": text.lstrip("\ufeff").encode("utf-16")}, path="/predict/lgb") == expected
    )


def test_a_whole_table_as_csv_or_npy(server, made):
    table = MIXED.sample(3000, replace=True, random_state=0)
    answers = server.answer(table[sorted(table)].to_csv(index=False), "/predict/forest")["predictions"]
    np.testing.assert_allclose(scores(answers), made.forest.predict_proba(table), atol=1e-12)
    np.save(stream := io.BytesIO(), NUMBERS.to_numpy())
    answers = server.answer(stream.getvalue(), "/predict/line")["predictions"]
    np.testing.assert_allclose(answers, made.line.predict(NUMBERS.to_numpy()))


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("forest", {k: v for k, v in ROW.items() if k != "count"}, "column 'count' is missing"),
        ("forest", ROW | {"lenght": 1}, "no column 'lenght'; did you mean 'length'?"),
        ("forest", ROW | {"Count": 1}, "column 'count' is given twice"),
        ("forest", json.dumps(ROW)[:-1] + ', "count": 4}', "column 'count' is given twice"),
        ("forest", ROW | {"count": "3"}, "column 'count' takes a number; got '3'"),
        ("forest", ROW | {"count": float("inf")}, "column 'count' takes a finite number"),
        ("forest", ROW | {"count": 1e300}, "too large for dtype('float32')"),
        ("forest", ROW | {"city": 7}, "column 'city' takes text; got 7"),
        ("forest", ROW | {"size": 10.5}, "column 'size' takes a whole number"),
        ("forest", ROW | {"size": 11}, "column 'size' has no category 11"),
        ("forest", [ROW, ROW | {"size": None}], "instance 1: column 'size' has no value"),
        ("forest", [1, 2], "the row has 2 values, and the model takes 7 columns: length, net price"),
        ("forest", {"instances": []}, "at least one"),
        ("forest", f"{HEADER},count\n{LINE},3", "column 'count' is given twice"),
        ("forest", f"{HEADER},id\n{LINE},3", "no column 'id'"),
        (
            "forest",
            f"{HEADER}\n{LINE}\n{LINE.replace(',3,', ',many,')}",
            "line 3: column 'count' takes a number",
        ),
        ("forest", f"{LINE}\n\n{LINE}", "line 2: it is empty"),
        ("forest", f"{LINE}\n1,2", "line 2: it has 2 cells"),
        ("forest", f'{LINE}\n"1,2', "is a quote left open?"),
        ("forest", HEADER, "a header and no row"),
        ("forest", "0,5;100.000;3;0,25;007;10;1", "may mean thousands"),
        ("xgb", ROW | {"city": "Olso"}, "column 'city' has no category 'Olso'; did you mean 'Oslo'?"),
        ("line", "0,1,2,3\n.5,1,1,1", "line 1: '0, 1, 2, 3' may be a header or a record"),
        ("line", {"a": 1}, "columns have no names"),
        ("line", [1, None, 3, 4], "column 2 has no value"),
        ("iris", [[1.4], [70]], "instance 1: column 'petal_length' has 70.0, which the model's DataField"),
        ("pfa", {"one": 1.5, "two": 7, "three": "x"}, "column 'one' takes a whole number"),
        ("pfa", {"one": None, "two": 7, "three": "x"}, "one"),
    ],
)
def test_a_bad_row_is_refused_by_name(server, name, body, message):
    response = server.post(body if isinstance(body, str) else json.dumps(body), f"/predict/{name}")
    assert message in message_of(response, 400)


def test_requests_that_run_together_keep_their_own_answers_and_errors(server):
    lengths = [1.4, 70, 4.7, 6.0] * 15
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(lambda length: server.post(f"[{length}]", "/predict/iris"), lengths))
    found = [each.json()[0]["index"] if each.is_success else each.status_code for each in responses]
    assert found == [0, 400, 1, 2] * 15


@pytest.mark.parametrize("protocol", [name for name in PROTOCOLS if name != "tensorflow serving grpc"])
def test_rows_on_every_protocol(server, made, protocol):
    clients, rows = SimpleNamespace(server=server), NUMBERS.to_numpy()[:3]
    found = PROTOCOLS[protocol](clients, "line", Case("input", rows, "output", None))
    np.testing.assert_allclose(found, made.line.predict(rows))
    labels = PROTOCOLS[protocol](clients, "iris", Case("flowers", np.array(IRISES), "label", None))
    assert [each[0] for each in labels] == ["Iris-setosa", "Iris-versicolor", "Iris-virginica"]


def test_a_tensor_for_each_column(server):
    expected = ask(server, "lgb", ROW)
    described = server.get("/v2/models/lgb").json()
    assert described["outputs"] == [{"name": "output", "datatype": "FP64", "shape": [-1]}]
    inputs, types = [], {"FP64": "float64", "INT64": "int64", "BYTES": "object"}
    for spec, value in zip(described["inputs"], ROW.values(), strict=True):
        given = tritonclient.http.InferInput(spec["name"], [2], spec["datatype"])
        inputs.append(given.set_data_from_numpy(np.array([value] * 2, types[spec["datatype"]])))
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.infer("lgb", inputs[::-1]).as_numpy("output").tolist() == [expected] * 2

    columns = {name: [value] for name, value in ROW.items()}
    assert server.answer(json={"inputs": columns}, path="/v1/models/lgb:predict") == {"outputs": [expected]}
    assert server.answer(json={"examples": [ROW]}, path="/v1/models/lgb:regress") == {"results": [expected]}
    cells = [each.encode() for each in LINE.split(",")]
    table = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": 1}, {"size": 7}]}, "string_val": cells}
    request = serving.PredictRequest(model_spec={"name": "lgb"}, inputs={"rows": table})
    with grpc.insecure_channel(server.grpc_address) as channel:
        reply = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(
            request.SerializeToString()
        )
    output = serving.PredictResponse.FromString(reply).outputs["output"]
    assert (list(output.double_val) or np.frombuffer(output.tensor_content).tolist()) == [expected]


def test_sagemaker_s_and_vertex_s_bodies(server):
    expected = {"predictions": [ask(server, "lgb", ROW)] * 2}
    for kind, line in (("text/csv", LINE), ("application/jsonlines", json.dumps(ROW))):
        reply = runtime(server).invoke_endpoint(
            EndpointName="lgb", Body=f"{line}\n{line}\n", ContentType=kind
        )
        assert json.load(reply["Body"]) == expected
    path = "/v1/projects/p/locations/l/endpoints/lgb:predict"
    answer = server.answer(json={"instances": [ROW, ROW | {"size": 10.0}]}, path=path)
    assert answer["predictions"] == expected["predictions"]


def test_sagemaker_answers_csv_and_tells_of_unseen_categories(server):
    line = LINE.replace("007", "Atlantis")
    label = ask(server, "forest", ROW | {"city": "Atlantis"})[0]["label"]
    reply = runtime(server).invoke_endpoint(
        EndpointName="forest", Body=f"{line}\n{line}\n", ContentType="text/csv", Accept="text/csv"
    )
    assert (reply["ContentType"], reply["Body"].read().decode()) == ("text/csv", f"{label}\n" * 2)
    assert reply["ResponseMetadata"]["HTTPHeaders"]["x-haizen-unseen"] == "city"
    reply = runtime(server).invoke_endpoint(EndpointName="forest", Body=line, ContentType="text/csv")
    assert reply["ResponseMetadata"]["HTTPHeaders"]["x-haizen-unseen"] == "city"


def test_the_openapi_document_has_the_columns(server):
    document = server.get("/openapi.json").json()
    validate_openapi(document)
    for name, row in (("forest", ROW), ("xgb", ROW | {"is_new": 1})):
        operation = document["paths"][f"/predict/{name}"]["post"]
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        assert schema["anyOf"][0]["anyOf"][0]["required"] == list(ROW)
        validate({"instances": [row]}, schema)
        validate(
            ask(server, name, ROW), operation["responses"]["200"]["content"]["application/json"]["schema"]
        )


def test_the_pfa_sample(server):
    rows = "one,two,three\n1,7,whatever\n1,0,whatever\n15,7,TEST\n15,7,ZEST\n"
    assert server.answer(rows, "/predict/pfa") == {"predictions": ["yes-yes", "yes-no", "no-yes", "no-no"]}
    assert ask(server, "pfa", {"three": "TEST", "two": 7, "one": 15}) == "no-yes"


@pytest.mark.parametrize("name", PMML)
def test_each_pmml_sample(server, name, tmp_path):
    (body := tmp_path / "irises.json").write_text(json.dumps(IRISES))
    (gap := tmp_path / "gap.json").write_text("[5.1, null, 1.4, 0.2]")
    source = f"{server.url}/predict/iris" if name == "IrisTree" else FORMATS / "pmml" / f"{name}.xml"
    answer, of_the_gap = map(json.loads, haizen("predict", source, body, gap).stdout.splitlines())
    if name != "IrisTree":  # pypmml itself names a class for such a row, with no scores.
        assert of_the_gap["error"]["message"].endswith(
            "column 'sepal_width' has no value, and the model needs one"
        )
    assert best(answer["predictions"]) == ["Iris-setosa", "Iris-versicolor", "Iris-virginica"]
    np.testing.assert_allclose(scores(answer["predictions"]), PMML[name], atol=1e-5)


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (LINE_PMML.replace("OUTPUT", ""), 17),
        (LINE_PMML.replace("OUTPUT", DOUBLED), {"raw": 17, "twice": 34}),
        (
            LINE_PMML.partition("<RegressionModel")[0] + STUMP,
            [{"label": "b", "index": 1, "score": 1}, {"label": "a", "index": 0, "score": 0}],
        ),
    ],
    ids=["a number", "its own outputs", "a leaf of one class"],
)
def test_other_answers_of_pmml(made, document, expected, tmp_path):
    (tmp_path / "m.pmml").write_text(document)
    (tmp_path / "row.csv").write_text("x\n3" if STUMP in document else "shop,x\nb,3")
    assert predictions(tmp_path / "m.pmml", tmp_path / "row.csv") == [{"predictions": [expected]}]


def test_java_opens_no_port_and_ends_with_its_worker(server):
    ask(server, "iris", IRISES[0])
    (worker,) = (each for each in server.children() if any("libjvm" in m.path for m in each.memory_maps()))
    assert (worker.children(), worker.net_connections("inet")) == ([], [])
    front = psutil.Process(server.process.pid)
    assert not any(name in each.path for each in front.memory_maps() for name in ("sklearn", "libjvm"))
    worker.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(worker))
    wait_until(lambda: server.post("[1.4]", "/predict/iris").is_success)


def starting_with(folder, code):
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


def without(folder, *modules):
    """An environment in which they are not installed."""
    return starting_with(folder, f"import sys; sys.modules.update(dict.fromkeys({modules!r}))")


def test_a_bundle_needs_no_library_and_holds_no_pickle(made, tmp_path):
    bundle, samples = tmp_path / "m.haizen", tmp_path / "samples.csv"
    MIXED.assign(grade=GRADES).to_csv(samples, index=False)
    builds, report = compile_report(made.folder / "forest.joblib", "-o", bundle, "--samples", samples)
    assert builds["onnxruntime float64"]["outcome"] == "chosen"
    assert "thresholds; 400 samples" in report["notes"][0]
    with zipfile.ZipFile(bundle) as archive:
        assert set(archive.namelist()) == {"manifest.json", "graph.onnx", "checks.npz", "profile.json"}
        assert json.loads(archive.read("manifest.json"))["format"] == 6

    output, bare = tmp_path / "out.jsonl", without(tmp_path, "sklearn", "joblib", "pandas")
    samples.write_text(samples.read_text() + "1,2,3,4,Olso,5,True,low\n1,2,many,4,Oslo,5,True,low\n")
    finished = haizen("batch", bundle, samples, "-o", output, env=bare)
    assert finished.stderr.count("categories that the model has not seen: city (1)") == 1
    *lines, _, bad = map(json.loads, output.read_text().splitlines())
    assert "column 'count' takes a number" in bad["error"]["message"], finished.stderr
    np.testing.assert_allclose(scores(each["prediction"] for each in lines), made.forest.predict_proba(MIXED))
    assert 'pip install ".[sklearn]"' in error_line(
        "serve", made.folder / "line.tar.gz", env=bare | fresh(tmp_path)
    )


def fresh(folder):
    return {"HAIZEN_HOME": str(folder / "home")}


def test_load_takes_rows_arrays_and_data_frames(server, made):
    model, expected = load(made.folder / "forest.joblib"), ask(server, "forest", ROW)
    assert model(ROW) == model(list(ROW.values())) == model(np.array(list(ROW.values()), object)) == expected
    assert model(MIXED[sorted(MIXED)]) == model.batch(MIXED) == model.batch(records(MIXED))
    assert best(model(MIXED, top_k=1)) == made.forest.predict(MIXED).tolist()
    line, rows = load(made.folder / "line.tar.gz"), NUMBERS.to_numpy()
    assert line(rows) == line.batch(rows) == pytest.approx(made.line.predict(rows))
    assert line(rows[0]) == line(rows[:1])[0]


def test_a_model_with_no_graph_is_bundled_as_it_is(made, tmp_path):
    bundle = tmp_path / "m.haizen"
    assert "pfa reference" in succeed("compile", FORMATS / "pfa/simple_tree.pfa", "-o", bundle).stdout
    assert load(bundle)([1, 0, "x"]) == "yes-no"
    assert "--target needs a graph" in error_line(
        "compile", bundle, "-o", tmp_path / "n.haizen", "--target", "rasp4b"
    )


def test_an_image_holds_the_model_s_own_file_and_what_reads_it(made, tmp_path):
    """A deploy keeps the same copy, which can so answer the rows that its graph cannot."""
    succeed("image", made.folder / "lgb.txt", "-o", tmp_path)
    with zipfile.ZipFile(tmp_path / "model" / "model.haizen") as bundle:
        assert {"graph.onnx", "model/lgb.txt"} <= set(bundle.namelist())
    assert "libgomp1" in (steps := (tmp_path / "Dockerfile").read_text())
    assert ".whl[lightgbm]" in steps


def of_another_version():
    saved = pickle.dumps(Ridge().fit([[0], [1]], [0, 1]))
    return saved.replace(sklearn.__version__.encode(), b"0" + sklearn.__version__[1:].encode())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.pkl", b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "is a pickle, such as torch.save writes"),
        ("m.pkl", b"cnowhere\nModel\n.", "No module named 'nowhere'"),
        ("m.joblib", of_another_version(), "run pip install scikit-learn==0."),
        ("m.txt", b"tree\nversion=v4\nnum_class=1\n", "cut short"),
        ("m.json", b'{"learner": {"attri', "XGBoost cannot read it"),
        ("m.pmml", LINE_PMML[:300].encode(), "not valid XML"),
        ("m.xml", b'<!DOCTYPE PMML [<!ENTITY e SYSTEM "other.xml">]><PMML>&e;</PMML>', "has a DOCTYPE"),
        ("m.pmml", LINE_PMML.replace("RegressionModel", "OracleModel").encode(), "OracleModel"),
        ("m.pfa", b'{"input": "double", "output": "double", "action": {"m.oracle": "input"}}', "m.oracle"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(made, name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    line = error_line("compile", name, cwd=tmp_path)
    assert name in line
    assert message in line


def test_pmml_without_its_extra_or_java_says_what_to_install(made, tmp_path):
    (model := tmp_path / "line.pmml").write_text(LINE_PMML.replace("OUTPUT", ""))
    arguments = "compile", model, "-o", tmp_path / "m.haizen"
    assert 'pip install ".[pmml]"' in error_line(
        *arguments, env=without(tmp_path, "pypmml") | fresh(tmp_path)
    )
    # JPype also looks in the system's own folders, which no variable hides.
    no_java = starting_with(
        tmp_path, "import jpype._jvmfinder as f; f.JVMFinder.find_libjvm = lambda *_: None"
    )
    assert "apt install default-jre-headless" in error_line(*arguments, env=no_java | fresh(tmp_path))
