"""A model of rows answers as its own library does: in SageMaker's CSV, and beside other requests."""

import json

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from request_bodies import CSV, JSON, decoded, route
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from haizen.compiler.driver import compile_with
from haizen.compiler.importers.base import RowsSource
from haizen.compiler.rows.strategy import RowsStrategy
from haizen.core.errors import HaizenError
from haizen.core.predictor import Call
from haizen.runtime.rows.formats import format_of
from haizen.runtime.rows.lightgbm_model import LightgbmModel
from haizen.runtime.rows.predictor import RowsPredictor

ROWS = np.random.default_rng(0).normal(size=(300, 2)).round(3)
CLASSES = np.digitize(ROWS[:, 0], [-1, -0.6, -0.2, 0.2, 0.6, 1])  # More than the usual top five.


def compiled(path):
    (folder := path.with_name("bundle")).mkdir()
    compile_with(RowsStrategy("m", RowsSource(path, format_of(path)), [], folder))
    return folder


def booster_in(folder, objective, **attributes):
    settings, labels = ({"num_class": 7}, CLASSES) if "multi" in objective else ({}, CLASSES > 3)
    booster = xgboost.train(
        {"objective": objective, "nthread": 1} | settings, xgboost.DMatrix(ROWS, labels), 2
    )
    booster.set_attr(**attributes)
    (path := folder / "xgboost-model").write_bytes(booster.save_raw())
    return booster, compiled(path)


def csv_answer(folder, rows=ROWS):
    predictor, body = RowsPredictor(str(folder)), "\n".join(f"{a},{b}" for a, b in rows).encode()
    call, encode = decoded(predictor.description, route("sagemaker", CSV, accept=CSV), body)
    return np.loadtxt(encode(call, *predictor.predict([call], True)).body.splitlines(), delimiter=",")


@pytest.mark.parametrize(
    "objective",
    ["binary:logistic", "binary:logitraw", "binary:hinge", "multi:softprob", "multi:softmax", "reg:logistic"],
)
def test_a_csv_line_is_what_the_booster_predicts(tmp_path, objective):
    booster, folder = booster_in(tmp_path, objective)
    for rows in (ROWS, ROWS[:2]):
        np.testing.assert_allclose(
            csv_answer(folder, rows), booster.predict(xgboost.DMatrix(rows)), atol=1e-5
        )


def test_the_built_in_booster_answers_csv_with_csv_unless_told_otherwise(tmp_path, monkeypatch):
    booster, folder = booster_in(tmp_path, "binary:logistic")
    predictor, expected = RowsPredictor(str(folder)), booster.predict(xgboost.DMatrix([[0.5, 1]]))[0]

    def answer(kind, body, **headers):
        call, encode = decoded(predictor.description, route("sagemaker", kind, **headers), body)
        return json.loads(encode(call, *predictor.predict([call], True)).body)

    assert answer(CSV, b"0.5,1") == answer(CSV, b"0.5,1", accept="*/*") == pytest.approx(expected, abs=1e-5)
    as_json = answer(JSON, b"[[0.5, 1]]")
    assert list(as_json) == ["predictions"]
    assert answer(CSV, b"0.5,1", accept=JSON) == as_json
    monkeypatch.setenv("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", JSON)
    assert answer(CSV, b"0.5,1") == as_json
    monkeypatch.delenv("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT")
    (tmp_path / "bare").mkdir()
    booster.save_model(path := tmp_path / "bare" / "model.json")
    predictor = RowsPredictor(str(compiled(path)))
    assert answer(CSV, b"0.5,1", accept="*/*") == as_json  # It is no model of SageMaker's.


def test_the_built_in_algorithm_stops_at_its_best_round(tmp_path):
    booster, folder = booster_in(tmp_path, "binary:logistic", best_iteration="0", best_ntree_limit="1")
    expected = booster.predict(xgboost.DMatrix(ROWS), iteration_range=(0, 1))
    np.testing.assert_allclose(csv_answer(folder), expected, atol=1e-5)


def test_what_would_change_the_line_is_found_out_or_refused(tmp_path, monkeypatch):
    booster, folder = booster_in(tmp_path, "binary:logistic")
    manifest = json.loads((path := folder / "manifest.json").read_text())
    del manifest["model"]["task"]["objective"]  # As the first release wrote it.
    path.write_text(json.dumps(manifest))
    np.testing.assert_allclose(csv_answer(folder), booster.predict(xgboost.DMatrix(ROWS)), atol=1e-5)
    manifest["model"]["task"]["original"] = ""
    path.write_text(json.dumps(manifest))
    with pytest.raises(HaizenError, match="does not record its XGBoost objective"):
        csv_answer(folder)
    monkeypatch.setenv("SAGEMAKER_INFERENCE_OUTPUT", "predicted_label")
    with pytest.raises(HaizenError, match="SAGEMAKER_INFERENCE_OUTPUT is not supported"):
        csv_answer(folder)


def in_thousands(table):
    return table / 1000 if np.max(table) > 500 else table


class InThousands(TransformerMixin, BaseEstimator):
    def fit(self, table, target=None):
        self.n_features_in_ = table.shape[1]
        return self

    def transform(self, table):
        return in_thousands(table)


@pytest.mark.parametrize(
    ("step", "is_joined"),
    [
        (FunctionTransformer(in_thousands), False),
        (InThousands(), False),
        (FunctionTransformer(np.tanh), True),
    ],
)
def test_requests_are_joined_only_where_no_step_can_mix_their_rows(tmp_path, step, is_joined):
    model = make_pipeline(step, KNeighborsRegressor(1)).fit(ROWS, ROWS[:, 0])
    joblib.dump(model, tmp_path / "model.joblib")
    predictor = RowsPredictor(str(compiled(tmp_path / "model.joblib")))
    tables = [[(1.0, 1.0)], [(900.0, 1.0)], [(1.0, 1.0)] * 600 + [(900.0, 1.0)]]
    calls = [Call(predictor.description.signatures[0], rows, {}) for rows in tables]
    assert predictor.predict(calls, True) == [model.predict(np.array(rows)).tolist() for rows in tables]
    assert (predictor.description.max_batch > 1) is is_joined


def test_lightgbms_numeric_categories_are_not_paired_on_a_guess():
    table = pd.DataFrame({"size": pd.Categorical((CLASSES % 2 + 1) * 10), "flag": (CLASSES > 3).astype(int)})
    model = lightgbm.LGBMRegressor(n_estimators=2, verbose=-1, n_jobs=1)
    model.fit(table, ROWS[:, 0], categorical_feature=["flag"])
    with pytest.raises(HaizenError, match="fit both column 'flag' and column 'size'"):
        LightgbmModel(model)
