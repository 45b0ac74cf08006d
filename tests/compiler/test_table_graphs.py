"""Which estimators become graphs, and that each answers as its own library does either way."""

import dataclasses
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import cluster, decomposition, ensemble, linear_model, naive_bayes, neural_network, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
    TargetEncoder,
)
from support import library
from table_models import (
    AMOUNTS,
    CATEGORIES,
    GRADE_CODES,
    GRADES,
    MIXED,
    NUMBERS,
    SOLD,
    WITH_GAPS,
    best,
    prepared,
    scores,
)

from haizen.compiler.driver import compile_with
from haizen.compiler.importers.base import RowsSource
from haizen.compiler.rows import to_onnx
from haizen.compiler.rows.bundles import without_the_original
from haizen.compiler.rows.strategy import RowsStrategy
from haizen.core.columns import Column
from haizen.core.errors import BadInput, SetupError
from haizen.modalities.table.csv_records import read_rows
from haizen.modalities.table.row_tensors import rows_in
from haizen.modalities.table.row_values import to_instance
from haizen.runtime.bundles.manifest import read_manifest, write_manifest
from haizen.runtime.python.load import Model
from haizen.runtime.rows.formats import format_of
from haizen.runtime.rows.pmml_file import PmmlFile
from haizen.runtime.rows.predictor import RowsPredictor

xgboost, lightgbm = library("xgboost"), library("lightgbm")
XGB, LGB = {"n_estimators": 8, "n_jobs": 1}, {"n_estimators": 8, "n_jobs": 1, "verbose": -1}
GRAPH = "its answers hold"


def compiled(folder, model, name="model.joblib", samples=()):
    """In this process, since a new one takes seconds to import the libraries."""
    if model is not None:
        joblib.dump(model, folder / name)
    (built := folder / f"{name}.built").mkdir()
    compile_with(RowsStrategy("m", RowsSource(folder / name, format_of(folder / name)), samples, built))
    return Model(RowsPredictor(str(built))), read_manifest(built).plan


def fitted(model, table, target):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(table, target)


CASES = {
    "forest": (ensemble.RandomForestClassifier(10), WITH_GAPS, GRADES, GRAPH),
    "two targets": (ensemble.ExtraTreesRegressor(3), NUMBERS.to_numpy(), np.c_[AMOUNTS, SOLD], GRAPH),
    "true or false": (tree.DecisionTreeClassifier(), NUMBERS, SOLD.astype(bool), GRAPH),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=5), NUMBERS, GRADES, GRAPH),
    "binned": (
        prepared(ensemble.HistGradientBoostingRegressor(max_iter=5), OrdinalEncoder()),
        MIXED,
        AMOUNTS,
        GRAPH,
    ),
    "search": (
        GridSearchCV(prepared(linear_model.LogisticRegression()), {}, cv=2),
        MIXED,
        SOLD * 2 - 1,
        GRAPH,
    ),
    "margins": (make_pipeline(RobustScaler(), svm.LinearSVC()), NUMBERS, SOLD, GRAPH),
    "network": (
        make_pipeline(MinMaxScaler(), neural_network.MLPRegressor(max_iter=5)),
        NUMBERS,
        AMOUNTS,
        GRAPH,
    ),
    "bayes": (naive_bayes.GaussianNB(), NUMBERS, GRADES, GRAPH),
    "clusters": (cluster.KMeans(3, random_state=0), NUMBERS, None, GRAPH),
    "transform": (decomposition.PCA(2), NUMBERS, None, GRAPH),
    "xgboost": (xgboost.XGBClassifier(**XGB, objective="multi:softmax"), WITH_GAPS, GRADE_CODES, GRAPH),
    "xgboost counts": (xgboost.XGBRegressor(**XGB, objective="count:poisson"), WITH_GAPS, AMOUNTS, GRAPH),
    "xgboost categories": (xgboost.XGBClassifier(**XGB, enable_categorical=True), CATEGORIES, SOLD, GRAPH),
    "xgboost, sparse": (prepared(xgboost.XGBClassifier(**XGB), sparse_threshold=1), MIXED, SOLD, GRAPH),
    "lightgbm": (lightgbm.LGBMClassifier(**LGB), WITH_GAPS, GRADES, GRAPH),
    "lightgbm categories": (lightgbm.LGBMClassifier(**LGB), CATEGORIES, SOLD, GRAPH),
    "lightgbm, encoded": (prepared(lightgbm.LGBMRegressor(**LGB), TargetEncoder()), MIXED, AMOUNTS, GRAPH),
    "support vectors": (
        make_pipeline(MinMaxScaler(), svm.SVC()),
        NUMBERS,
        GRADES,
        "no float64 form of its SVC",
    ),
    "neighbours": (KNeighborsClassifier(), NUMBERS, GRADES, "KNeighborsClassifier"),
    "own threshold": (
        FixedThresholdClassifier(naive_bayes.GaussianNB(), threshold=0.6),
        NUMBERS,
        SOLD,
        "Fixed",
    ),
    "blend": (make_pipeline(decomposition.PCA(2), tree.DecisionTreeRegressor()), NUMBERS, AMOUNTS, "blend"),
    "code": (
        make_pipeline(FunctionTransformer(np.abs), linear_model.Ridge()),
        NUMBERS,
        AMOUNTS,
        "Python code",
    ),
    "words": (
        make_pipeline(TfidfVectorizer(), naive_bayes.MultinomialNB()),
        list(GRADES),
        GRADES,
        "free text",
    ),
    "binned categories": (
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        CATEGORIES,
        SOLD,
        "categorical",
    ),
    "missing is 3": (xgboost.XGBRegressor(**XGB, missing=3), NUMBERS, AMOUNTS, "takes 3 for a missing value"),
    "squared": (lightgbm.LGBMRegressor(**LGB, reg_sqrt=True), NUMBERS, AMOUNTS, "its answers differ"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_an_estimator_answers_as_its_library_does(case, tmp_path):
    estimator, table, target, verdict = CASES[case]
    model, plan = compiled(tmp_path, fitted(estimator, table, target))
    assert verdict in plan.candidates[0].reason
    assert (model.build == "onnxruntime float64") == (verdict == GRAPH)
    answers = model.batch(table)
    if not hasattr(estimator, "classes_"):
        expected = getattr(estimator, "predict", None) or estimator.transform
        np.testing.assert_allclose(answers, expected(table), rtol=1e-5, atol=1e-9)
        return
    assert best(answers) == list(map(str, estimator.predict(table).tolist()))
    if hasattr(estimator, "predict_proba"):
        np.testing.assert_allclose(scores(answers), estimator.predict_proba(table), atol=1e-6)


def test_rows_on_a_threshold_go_the_way_that_the_library_sends_them(tmp_path):
    estimator = lightgbm.LGBMRegressor(**LGB, min_child_samples=2).fit(NUMBERS[["length"]], AMOUNTS)
    thresholds = estimator.booster_.trees_to_dataframe()["threshold"].dropna().to_numpy(float)
    values = np.concatenate([thresholds, np.nextafter(thresholds, 9), np.nextafter(thresholds, -9), [0.0]])
    model, _ = compiled(tmp_path, estimator)
    assert model.build == "onnxruntime float64"
    np.testing.assert_allclose(
        model(values[:, None]), estimator.booster_.predict(values[:, None]), rtol=1e-12
    )


@pytest.mark.parametrize(
    "estimator",
    [
        lightgbm.LGBMRegressor(**LGB),
        prepared(lightgbm.LGBMRegressor(**LGB)),
        prepared(tree.DecisionTreeRegressor()),
    ],
)
def test_the_check_catches_thresholds_that_were_rounded_to_float32(estimator, tmp_path, monkeypatch):
    """As the libraries' own converters round them. Random rows never notice."""
    add_ensemble = to_onnx.add_ensemble

    def rounded(graph, given, *rest):
        trees = [
            dataclasses.replace(
                each, threshold=each.threshold.clip(-1e38, 1e38).astype(np.float32).astype(float)
            )
            for each in given.trees
        ]
        return add_ensemble(graph, dataclasses.replace(given, trees=trees), *rest)

    monkeypatch.setattr(to_onnx, "add_ensemble", rounded)
    model, plan = compiled(
        tmp_path, estimator.fit(MIXED if hasattr(estimator, "steps") else NUMBERS, AMOUNTS)
    )
    assert "rows at its thresholds" in plan.candidates[0].reason
    assert model.build.endswith("reference")


def test_rows_that_the_check_did_not_cover_go_to_the_library_or_are_refused(tmp_path, monkeypatch):
    add_ensemble = to_onnx.add_ensemble

    def misled(graph, given, *rest):
        trees = [dataclasses.replace(each, missing_goes_left=~each.missing_goes_left) for each in given.trees]
        return add_ensemble(graph, dataclasses.replace(given, trees=trees), *rest)

    monkeypatch.setattr(to_onnx, "add_ensemble", misled)
    estimator = tree.DecisionTreeRegressor().fit(WITH_GAPS, AMOUNTS)
    model, plan = compiled(tmp_path, estimator)
    assert model.build == "onnxruntime float64"
    assert "A row with a missing value" in plan.notes[-1]
    assert model(WITH_GAPS) == estimator.predict(WITH_GAPS).tolist()

    folder = tmp_path / "model.joblib.built"
    write_manifest(folder, without_the_original(read_manifest(folder)))
    alone = Model(RowsPredictor(str(folder)))
    assert alone(NUMBERS) == estimator.predict(NUMBERS).tolist()
    with pytest.raises(BadInput, match="column 'count' has no value, which this bundle was not proven"):
        alone([1, 2, None, 4])


def test_the_best_iteration_counts_where_it_does_for_the_library(tmp_path):
    train, held = (WITH_GAPS[:200], SOLD[:200]), (WITH_GAPS[200:], SOLD[200:])
    estimator = xgboost.XGBClassifier(n_estimators=50, early_stopping_rounds=5, n_jobs=1)
    estimator.fit(*train, eval_set=[held], verbose=False).save_model(tmp_path / "estimator.json")
    booster = estimator.get_booster()
    booster.save_model(tmp_path / "booster.ubj")
    of_all = booster.predict(xgboost.DMatrix(WITH_GAPS))
    stopped = lightgbm.train(
        {"objective": "binary", "verbose": -1, "num_threads": 1},
        lightgbm.Dataset(*train),
        valid_sets=[lightgbm.Dataset(*held)],
        callbacks=[lightgbm.early_stopping(5, verbose=False)],
        keep_training_booster=True,
    )
    assert np.abs(of_all - estimator.predict_proba(WITH_GAPS)[:, 1]).max() > 0.01
    assert stopped.best_iteration < stopped.current_iteration()
    for name, pickled, expected in (
        ("estimator.json", None, estimator.predict_proba(WITH_GAPS)[:, 1]),
        ("estimator.pkl", estimator, estimator.predict_proba(WITH_GAPS)[:, 1]),
        ("booster.ubj", None, of_all),
        ("stopped.pkl", stopped, stopped.predict(WITH_GAPS)),
    ):
        model, _ = compiled(tmp_path, pickled, name)
        assert model.build == "onnxruntime float64"
        np.testing.assert_allclose(scores(model(WITH_GAPS))[:, 1], expected, atol=1e-6, err_msg=name)


def less_its_mean(table):
    return table - table.mean()


def test_rows_are_never_joined_if_that_changes_their_answers(tmp_path):
    estimator = make_pipeline(FunctionTransformer(less_its_mean), linear_model.Ridge()).fit(NUMBERS, AMOUNTS)
    model, plan = compiled(tmp_path, estimator)
    assert "never joined" in plan.notes[-1]
    assert model(NUMBERS[:3]) == [estimator.predict(NUMBERS[n : n + 1])[0] for n in range(3)]


IRISES, SPECIES = load_iris(return_X_y=True, as_frame=True)


@pytest.mark.parametrize(
    ("table", "narrow"),
    [
        (IRISES.to_numpy("float32"), True),
        (IRISES, False),
        (IRISES.astype("float32").assign(year=2020), True),
    ],
    ids=["float32", "float64", "float32 beside whole numbers"],
)
def test_thresholds_tell_the_type_that_a_pipeline_was_fitted_on(table, narrow, tmp_path):
    estimator = make_pipeline(StandardScaler(), xgboost.XGBClassifier(n_estimators=20, n_jobs=1))
    model, plan = compiled(tmp_path, estimator.fit(table, SPECIES))
    assert ("columns as float32" in " ".join(plan.notes)) == narrow
    typed = np.asarray(table, np.float64).round(1)
    for given in (table, typed):
        np.testing.assert_allclose(scores(model(given)), estimator.predict_proba(table), atol=1e-6)


def test_clusters_that_were_fitted_on_float32(tmp_path):
    table = NUMBERS.astype("float32")
    estimator = make_pipeline(StandardScaler(), cluster.KMeans(3, n_init=1, random_state=0)).fit(table)
    assert compiled(tmp_path, estimator)[0](table) == estimator.predict(table).tolist()


def test_a_type_that_cannot_be_told_is_reported_and_samples_settle_it(tmp_path):
    table = IRISES.to_numpy("float32")
    estimator = make_pipeline(StandardScaler(), tree.DecisionTreeRegressor(random_state=0))
    estimator.fit(table[::3], AMOUNTS[:50])
    assert "does not show whether it was fitted on float32" in compiled(tmp_path, estimator)[1].notes[-1]
    np.save(tmp_path / "samples.npy", table)
    model, plan = compiled(tmp_path, estimator, "told.joblib", [tmp_path / "samples.npy"])
    assert "4 of its columns as float32" in plan.notes[0]
    assert model(table) == estimator.predict(table).tolist()


def encoding(*names, before=()):
    encoder = make_pipeline(*before, OneHotEncoder(handle_unknown="ignore"))
    return make_column_transformer((encoder, list(names)), remainder="passthrough")


def as_text(table):
    return table.astype(str)


def with_a_square(table):
    return table.assign(square=table["length"] ** 2)


SHOPS = MIXED[["size"]].assign(length=NUMBERS["length"], city=MIXED["city"].fillna("Bern"))
SIZES = SHOPS[["size", "length"]]
FRAMES = {
    "spaces": (SHOPS.assign(city=" " + SHOPS["city"]), [encoding("city")]),
    "spaces behind code": (
        SHOPS.assign(city=" " + SHOPS["city"].str[:4]).iloc[:, ::-1],
        [encoding("city", before=[FunctionTransformer(as_text)])],
    ),
    "float32 categories": (SIZES.assign(size=(SIZES["size"] * 0.06).astype("float32")), [encoding("size")]),
    "digits behind code": (
        SHOPS.astype({"size": str}),
        [FunctionTransformer(with_a_square), encoding("size", "city")],
    ),
    "passed through": (
        SHOPS.astype({"size": "category", "city": "category"}),
        [
            make_column_transformer((StandardScaler(), ["length"]), remainder="passthrough").set_output(
                transform="pandas"
            )
        ],
    ),
}


@pytest.mark.parametrize("case", FRAMES)
@pytest.mark.filterwarnings("error:the model has not seen")
def test_a_frame_s_own_csv_gets_the_frame_s_answers(case, tmp_path):
    table, steps = FRAMES[case]
    last = ensemble.HistGradientBoostingRegressor(max_iter=3) if "passed" in case else linear_model.Ridge()
    estimator = make_pipeline(*steps, last).fit(table, AMOUNTS + 5 * SOLD)
    model, _ = compiled(tmp_path, estimator)
    expected = estimator.predict(table[:12])
    np.testing.assert_allclose(model(table[:12].to_csv(index=False).encode()), expected)
    np.testing.assert_allclose(model(table[:12]), expected)


@pytest.mark.parametrize("kind", [int, float])
def test_a_whole_number_finds_its_category_however_it_is_written(kind, tmp_path):
    table = SIZES.astype({"size": kind})
    steps = encoding("size", before=[FunctionTransformer(as_text)]), linear_model.Ridge()
    estimator = make_pipeline(*steps).fit(table, AMOUNTS)
    model, _ = compiled(tmp_path, estimator)
    (expected,) = estimator.predict(pd.DataFrame({"size": [kind(10)], "length": [1.0]}))
    assert [model([10, 1]), model([10.0, 1])] == pytest.approx([expected] * 2)


def test_load_warns_of_an_unseen_category(tmp_path):
    model, _ = compiled(tmp_path, make_pipeline(encoding("city"), linear_model.Ridge()).fit(SHOPS, AMOUNTS))
    with pytest.warns(UserWarning, match="has not seen a category that was given in: city"):
        model([5, 1, "rome"])


TEXT, UNNAMED = [Column("text", "text")], [Column("")] * 3


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ('id,review\n1,good\n2,"bad, very"', TEXT, "has 2 columns, and the model takes one text"),
        ("review\ngood\nbad", TEXT, "'review' may be a header or a record"),
        ("?,?,?\n1,2,3", UNNAMED, "line 1: column 1 takes a number"),
    ],
)
def test_a_csv_body_whose_answers_would_shift_is_refused(text, columns, message):
    with pytest.raises(BadInput, match=message):
        read_rows(text, columns)


def test_texts_tensors_and_frames_keep_their_rows_and_columns():
    texts = read_rows("good, on the whole\nbad\nfine", TEXT, has_header=False)
    assert texts == [("good, on the whole",), ("bad",), ("fine",)]
    columns = [Column("age"), Column("id", is_used=False)]
    assert rows_in({"Age": np.array([30, 40])}, columns) == [(30, None), (40, None)]
    reordered = pd.DataFrame([[10, 11, 12]])[[2, 0, 1]]
    assert to_instance(reordered, [Column(name) for name in "012"]) == [(10, 11, 12)]
    with pytest.raises(BadInput, match="are out of order"):
        to_instance(reordered, UNNAMED)


def test_pmml_may_hold_only_its_own_elements(tmp_path):
    document = "<PMML><RegressionModel><RegressionTable>{}</RegressionTable></RegressionModel></PMML>"
    (path := tmp_path / "m.pmml").write_text(document.format("<FancyPredictor/>"))
    with pytest.raises(SetupError, match="its <RegressionTable> has a <FancyPredictor>"):
        PmmlFile(path)
    path.write_text(document.format("<Extension><A/></Extension><InlineTable><row><b/></row></InlineTable>"))
    assert PmmlFile(path).model.tag == "RegressionModel"


def without_its_weights():
    estimator = linear_model.Ridge().fit(NUMBERS, AMOUNTS)
    estimator.coef_ = estimator.coef_[:1]
    return estimator


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (without_its_weights, "fails on every row that was tried .*matmul"),
        (
            lambda: lightgbm.LGBMRegressor(**LGB).fit(
                SHOPS.astype({"city": "category"}), AMOUNTS, categorical_feature=["size"]
            ),
            "pandas categories .* do not fit column 'size'",
        ),
        (
            lambda: encoding("size").fit(SIZES.assign(size=SIZES["size"] + 2**60)),
            "column 'size' has whole numbers of 2.53 or more",
        ),
        (lambda: {"weights": [1]}, "holds a dict, which has neither predict nor transform"),
        (linear_model.Ridge, "Ridge has not been fitted"),
        (
            lambda: CalibratedClassifierCV(lightgbm.LGBMClassifier(**LGB), cv=2).fit(CATEGORIES, SOLD),
            "takes pandas categories inside another estimator",
        ),
        (
            lambda: xgboost.XGBClassifier(**XGB, enable_categorical=True).fit(
                CATEGORIES.assign(city=CATEGORIES["city"].cat.rename_categories({"Oslo": "Tromsø"})), SOLD
            ),
            "categories outside ASCII intact, and column 'city'",
        ),
    ],
)
def test_a_model_whose_columns_would_be_a_guess_is_refused(make, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        compiled(tmp_path, make())
