"""MLflow's model folders, as mlflow saves them, against the answers of MLflow's own scoring server."""

import json
import shutil

import numpy as np
import pytest
from fitting import fitted, refusal
from models import doubler
from support import library, serve

from haizen.artifacts.kinds import MLFLOW, MODEL, kind_of
from haizen.core.columns import Column, with_names
from haizen.core.errors import SetupError
from haizen.core.messages import Request
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.platforms.mlflow import launch
from haizen.platforms.mlflow.bodies import is_mlflows

pytestmark = pytest.mark.filterwarnings("ignore")

CODE = """
import os

import mlflow


class Scaler(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        return model_input.assign(total=model_input.sum(axis=1) * params["scale"])


mlflow.models.set_model(Scaler())
"""
ROWS = [[0.5, 9], [3.5, 1]]
BODIES = [
    {"dataframe_split": {"columns": ["size", "age"], "data": ROWS}},
    {
        "dataframe_split": {"columns": ["age", "size"], "data": [row[::-1] for row in ROWS]},
        "params": {"scale": 3},
    },
    {"dataframe_records": [{"age": age, "size": size} for size, age in ROWS]},
    {"inputs": {"size": [0.5, 3.5], "age": [9, 1]}},
    {"instances": [{"size": size, "age": age} for size, age in ROWS]},
    "age,size\n9,0.5\n1,3.5\n",
]
FAULTY = [{"dataframe_records": [{"size": 0.5}]}, {"dataframe_records": [{"size": "big", "age": 1}]}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    mlflow, pandas, root = library("mlflow"), library("pandas"), tmp_path_factory.mktemp("mlflow")
    table = pandas.DataFrame({"size": np.arange(8) / 2, "age": [9, 8, 7, 6, 4, 3, 2, 1]})
    model = library("sklearn.linear_model").LogisticRegression()
    model.fit(table.to_numpy(), ["old"] * 4 + ["new"] * 4)  # Only the signature names its columns.
    # Only mlflow-skinny is installed, and it stands in for the mlflow that these folders require.
    options = {
        "pip_requirements": ["mlflow==3.1.0", "pandas"],
        "signature": mlflow.models.infer_signature(table),
    }
    library("mlflow.sklearn").save_model(
        model, root / "labels", serialization_format="cloudpickle", **options
    )
    (root / "scaler.py").write_text(CODE)
    options["signature"] = mlflow.models.infer_signature(table, params={"scale": 1})
    mlflow.pyfunc.save_model(root / "code", python_model=str(root / "scaler.py"), **options)
    return root


@pytest.fixture(scope="module")
def server(folders):
    with serve(
        folders / "labels",
        folders / "code",
        env={"MLFLOW_DISABLE_TELEMETRY": "false", "DO_NOT_TRACK": "true"},
    ) as server:
        yield server


@pytest.mark.parametrize("name", ["labels", "code"])
def test_invocations_answer_as_mlflows_server_does(folders, server, name):
    scoring = library("mlflow.pyfunc.scoring_server")
    theirs = library("starlette.testclient").TestClient(scoring.init(scoring.load_model(str(folders / name))))
    for body in BODIES + FAULTY:
        is_csv = isinstance(body, str)
        headers = {
            "content-type": "text/csv" if is_csv else "application/json",
            "x-amzn-sagemaker-target-model": name,
        }
        found, expected = (
            client.post("/invocations", content=body if is_csv else json.dumps(body), headers=headers)
            for client in (server.client, theirs)
        )
        assert found.status_code == (400 if body in FAULTY else 200), found.text
        assert (found.status_code, found.json()) == (expected.status_code, expected.json())


def test_a_model_that_compiles_keeps_every_other_client(server):
    assert server.answer(path="/endpoints/labels/invocations", json=BODIES[0]) == {
        "predictions": ["old", "new"]
    }
    assert server.answer(path="/predict/labels", json={"size": 0.5, "age": 9})[0]["label"] == "old"
    headers = {"content-type": "text/csv", "accept": "application/json"}
    ranked = server.answer("0.5,9\n3.5,1\n", "/endpoints/labels/invocations", headers=headers)
    assert [each[0]["label"] for each in ranked["predictions"]] == ["old", "new"]


def test_a_header_orders_the_columns_that_only_the_signature_names(server):
    headers = {"content-type": "text/csv", "accept": "text/csv"}
    swapped, plain = (
        server.client.post("/endpoints/labels/invocations", content=body, headers=headers)
        for body in (BODIES[-1], "0.5,9\n3.5,1\n")
    )
    assert (swapped.status_code, swapped.text) == (200, plain.text)


def test_a_bundle_keeps_the_names_that_only_the_signature_has(folders, tmp_path):
    (samples := tmp_path / "rows.csv").write_text("age,answer,size\n9,old,0.5\n1,new,3.5\n")
    columns = fitted(folders / "labels", samples=str(samples)).model.graph.columns
    assert [each.name for each in columns] == ["size", "age"]
    unnamed = (Column(""), Column(""))
    assert with_names(unnamed, ["0", "1"]) == with_names(unnamed, ["x"]) == unnamed
    assert with_names(columns, ["a", "b"]) == columns


def test_a_custom_models_artifact_is_not_compiled_in_its_place(folders, tmp_path):
    doubler(shutil.copytree(folders / "code", tmp_path / "code") / "artifacts/model.onnx")
    assert "its own Python code, which can be served but not compiled" in refusal(tmp_path / "code")


def test_a_model_that_only_mlflow_runs_takes_instances_on_other_routes(server):
    for path in ("/predict/code", "/v1/models/code:predict"):
        assert [each["total"] for each in server.answer(path=path, json=BODIES[4])["predictions"]] == [
            9.5,
            4.5,
        ]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("a,b\n1,2", [], True),
        ("0,1\n1.5,2", [], True),
        ("1,2\n3,4", ["a", "b"], False),
        ("0,1\n3,4", ["a", "b"], False),
        ("red,2\nblue,3", [], False),
        ("b,a\nred,blue", ["a", "b"], True),
    ],
)
def test_mlflow_gets_no_csv_whose_first_row_it_would_drop(text, columns, expected):
    assert is_mlflows(Request(text.encode(), [(b"content-type", b"text/csv")]), columns) is expected


def test_a_folder_that_cannot_be_served(tmp_path, monkeypatch):
    order = CompileOrder("m", ModelSpec(source=str(tmp_path)))
    (tmp_path / "MLmodel").write_text("flavors:\n  crate: {model: crate.bin}\n")
    with pytest.raises(SetupError, match="has no python_function flavor"):
        launch.prepare(order)
    (tmp_path / "MLmodel").write_text(json.dumps({"flavors": {"python_function": {"loader_module": "own"}}}))
    monkeypatch.setattr(launch.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match="needs haizen's mlflow extra"):
        launch.prepare(order)
    assert kind_of(str(tmp_path)) is MLFLOW
    (tmp_path / "inference.py").write_text("def model_fn(folder): ...")
    assert kind_of(str(tmp_path)) is MODEL
