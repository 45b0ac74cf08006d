"""XGBoost's models: their columns, their answers and their trees."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from haizen.core.columns import Category, Column
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Array
from haizen.runtime.rows.boosters import Booster
from haizen.runtime.rows.estimator_columns import kind_of
from haizen.runtime.rows.original import NotConvertible
from haizen.runtime.rows.trees import Ensemble, Link, Tree
from haizen.serialization.text import ascii_start, encoding_of

_LINKS: dict[str, Link] = {
    "binary:logistic": "binary", "reg:logistic": "sigmoid", "multi:softprob": "softmax",
    "multi:softmax": "softmax", "count:poisson": "exp", "reg:gamma": "exp", "reg:tweedie": "exp",
    "survival:cox": "exp", "survival:aft": "exp",
}  # fmt: skip
# This is stored on the booster, so the converter sees it too.
_STOPS_AT_THE_BEST = "haizen_stops_at_the_best"


def open_file(path: Path) -> "XgboostModel":
    data = path.read_bytes()
    try:
        # A file that starts with "{L" is UBJSON.
        is_json = ascii_start(data).startswith(b"{") and not data.startswith(b"{L")
        saved = data.decode(encoding_of(data)).lstrip().encode() if is_json else data
        booster = xgboost.Booster(model_file=bytearray(saved))
    except (xgboost.core.XGBoostError, UnicodeError) as error:
        raise SetupError(f"XGBoost cannot read it: {_reason(error)}") from None
    # SageMaker's container gives the file this name, and stops where XGBoost 1 recorded the best round.
    if path.name == "xgboost-model" and "best_ntree_limit" in booster.attributes():
        booster.set_attr(**{_STOPS_AT_THE_BEST: "true"})
    return XgboostModel(booster)


def _reason(error: Exception) -> str:
    return one_line(ValueError(str(error).partition("Stack trace:")[0]), 200)


class XgboostModel(Booster):
    library = extra = "xgboost"

    def __init__(self, model: Any) -> None:
        if not isinstance(model, xgboost.Booster) and not hasattr(model, "_Booster"):
            raise SetupError(f"its {type(model).__name__} is not a fitted model")
        learner = _learner(model)
        settings, self._objective = learner["learner_model_param"], learner["objective"]["name"]
        is_binary = self._objective == "binary:logistic" and settings.get("num_target", "1") == "1"
        classes = 2 if is_binary else int(settings["num_class"]) * self._objective.startswith("multi:")
        super().__init__(model, _columns(learner), classes)
        self._rounds = _rounds(model)
        # A scikit-learn wrapper predicts labels whatever its objective.
        self.objective = "" if self._is_wrapped else self._objective
        if (best := learner["attributes"].get("best_iteration")) is not None:
            self.notes = (
                f"It uses the {self._rounds} rounds up to its best iteration, as XGBoost's estimators do."
                if self._rounds
                else f"It uses every round, as Booster.predict does, though its best iteration was {best}.",
            )

    def _predict(self, matrix: Array) -> Array:
        is_of_labels = self._objective == "multi:softmax"
        data = xgboost.DMatrix(matrix, feature_types=self.model.feature_types, enable_categorical=True)
        numbers: Array = self.model.predict(
            data, output_margin=is_of_labels, iteration_range=(0, self._rounds), validate_features=False
        )
        if is_of_labels:
            numbers = np.exp(numbers - numbers.max(axis=1, keepdims=True))
            numbers /= numbers.sum(axis=1, keepdims=True)
        return numbers


def _booster(model: Any) -> Any:
    return model if isinstance(model, xgboost.Booster) else model.get_booster()


def _learner(model: Any) -> Any:
    return json.loads(_booster(model).save_raw("json"))["learner"]


def _rounds(model: Any) -> int:
    """Returns how many boosting rounds are used, or 0 for all.

    XGBoost's estimators, the files that they save, and SageMaker's older files stop at the best iteration.
    """
    attributes = _booster(model).attributes()
    is_an_estimators = not isinstance(model, xgboost.Booster) or "scikit_learn" in attributes
    stops = is_an_estimators or _STOPS_AT_THE_BEST in attributes
    return int(attributes.get("best_iteration", -1)) + 1 if stops else 0


def _columns(learner: Any) -> list[Column]:
    count = int(learner["learner_model_param"]["num_feature"])
    names, types = learner.get("feature_names") or [""] * count, learner.get("feature_types") or [""] * count
    booster = learner["gradient_booster"]
    stored = booster.get("gbtree", booster).get("model", {}).get("cats", {}).get("enc") or [{}] * count
    columns = []
    for name, kind, encoded in zip(names, types, stored, strict=True):
        if categories := _categories(name, encoded):
            columns.append(Column(name, kind_of(categories), categories, takes_unseen=False))
        else:
            columns.append(Column(name, "integer" if kind == "c" else "number"))
    return columns


def _categories(name: str, encoded: dict[str, Any]) -> tuple[Category, ...]:
    values = encoded.get("values", [])
    if "offsets" not in encoded:
        return tuple(values)
    data, offsets = bytes(value % 256 for value in values), encoded["offsets"]
    if not data.isascii():  # XGBoost counts characters but stores bytes, so other names come back truncated.
        raise SetupError(
            f"XGBoost does not keep categories outside ASCII intact, and column {name!r} has some; "
            "train it on their codes"
        )
    return tuple(data[start:end].decode() for start, end in itertools.pairwise(offsets))


def ensemble_of(model: Any) -> Ensemble:
    learner = _learner(model)
    booster, settings = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] != "gbtree":
        raise NotConvertible(f"XGBoost's {booster['name']} booster is not converted")
    missing = getattr(model, "missing", None)
    if missing is not None and not np.isnan(missing):
        raise NotConvertible(f"it takes {missing} for a missing value")
    grown, rounds = booster["model"], _rounds(model)
    end = grown["iteration_indptr"][rounds] if rounds else None
    trees = list(map(_tree, grown["trees"][:end], grown["tree_info"]))
    link = _LINKS.get(learner["objective"]["name"], "identity")
    targets = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    base = np.broadcast_to(np.array(json.loads(settings["base_score"]), np.float64), targets)
    if link in ("binary", "sigmoid"):
        base, link = np.log(base / (1 - base)), link if targets == 1 else "sigmoid"
    offset = np.log(base) if link == "exp" else base
    return Ensemble(trees, offset, link, reads_float32=True, sums_in_float32=True, skips_sparse_zeros=True)


def _tree(grown: Any, target: int) -> Tree:
    if int(grown["tree_param"].get("size_leaf_vector", 1)) > 1:
        raise NotConvertible("XGBoost's trees with several outputs a leaf are not converted")
    conditions = np.array(grown["split_conditions"], np.float32)  # For a leaf, this holds its value.
    tree = Tree(
        np.array(grown["left_children"]),
        np.array(grown["right_children"]),
        np.array(grown["split_indices"]),
        np.nextafter(conditions, -np.inf).astype(np.float64),  # XGBoost compares with <, and Tree with <=.
        np.array(grown["default_left"], bool),
        conditions.astype(np.float64),
        target,
    )
    spans = zip(
        grown["categories_nodes"], grown["categories_segments"], grown["categories_sizes"], strict=True
    )
    members = {node: frozenset(grown["categories"][start : start + size]) for node, start, size in spans}
    for node in members:  # XGBoost sends a split's categories right, and Tree sends them left.
        tree.left[node], tree.right[node] = tree.right[node], tree.left[node]
        tree.missing_goes_left[node] = not tree.missing_goes_left[node]
    return replace(tree, members=members)
