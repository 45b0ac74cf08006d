"""LightGBM's models: their columns, their answers and their trees."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from haizen.core.columns import Column
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Array
from haizen.runtime.rows.boosters import Booster
from haizen.runtime.rows.estimator_columns import kind_of
from haizen.runtime.rows.original import NotConvertible
from haizen.runtime.rows.trees import LEAF, Ensemble, Link, Tree
from haizen.serialization.text import encoding_of, preview

_LINKS: dict[str, Link] = {
    "binary": "binary", "cross_entropy": "sigmoid", "multiclass": "softmax", "multiclassova": "sigmoid",
    "poisson": "exp", "gamma": "exp", "tweedie": "exp",
}  # fmt: skip
_ZERO = float(np.float32(1e-35))  # LightGBM reads any value this small as 0.


def open_file(path: Path) -> "LightgbmModel":
    # LightGBM's own reader crashes on CRLF, or on half a file.
    text = (data := path.read_bytes()).decode(encoding_of(data), "replace").replace("\r\n", "\n")
    if "\nend of trees" not in text:
        raise SetupError("it is a LightGBM model that is cut short")
    try:
        return LightgbmModel(lightgbm.Booster(model_str=text))
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise SetupError(f"LightGBM cannot read it: {one_line(error)}") from None


class LightgbmModel(Booster):
    library = extra = "lightgbm"

    def __init__(self, model: Any) -> None:
        if not isinstance(model, lightgbm.Booster) and not getattr(model, "fitted_", False):
            raise SetupError(f"its {type(model).__name__} is not a fitted model")
        booster = _booster(model)
        text = booster.model_to_string(num_iteration=1)
        objective = found[1] if (found := re.search(r"^objective=(\w+)", text, re.MULTILINE)) else ""
        classes = booster.num_model_per_iteration() * objective.startswith("multiclass")
        super().__init__(model, _columns(booster, text), 2 if objective == "binary" else classes)
        self.notes = _check_categories(self.columns, text)

    def _predict(self, matrix: Array) -> Array:
        return np.asarray(self.model.predict(matrix, num_threads=1))


def _booster(model: Any) -> Any:
    return model if isinstance(model, lightgbm.Booster) else model.booster_


def _columns(booster: Any, text: str) -> list[Column]:
    names = booster.feature_name()
    if names == [f"Column_{position}" for position in range(len(names))]:
        names = [""] * len(names)
    listed = re.search(r"^\[categorical_feature: ([\d,]*)\]", text, re.MULTILINE)
    places = sorted(int(each) for each in (listed[1] if listed else "").split(",") if each)
    stored = booster.pandas_categorical or []
    if stored and len(stored) != len(places):
        raise SetupError(
            f"it was trained with {len(stored)} pandas categories and {len(places)} categorical features, "
            "and LightGBM does not record which column has which; make each of them an unordered category"
        )
    columns = [Column(name, "integer" if place in places else "number") for place, name in enumerate(names)]
    for place, categories in zip(places, stored, strict=False):
        plain = tuple(each.item() if isinstance(each, np.generic) else each for each in categories)
        columns[place] = Column(names[place], kind_of(plain), plain)
    return columns


def _check_categories(columns: Sequence[Column], text: str) -> tuple[str, ...]:
    """Checks that the stored pandas categories belong to their columns, and returns notes for the report.

    If the model was trained with `categorical_feature`, the categories may be another column's. The evidence
    is in `feature_infos`: "-1:0:2:1" lists a categorical column's codes, and "[0:2]" is any other's range.
    """
    found = re.search(r"^feature_infos=(.*)", text, re.MULTILINE)
    held, doubts = found[1].split() if found else [], []
    for place, (column, own) in enumerate(zip(columns, held, strict=False)):
        if not column.categories:
            continue
        last = len(column.categories) - 1
        top = max(map(int, own.split(":"))) if re.fullmatch(r"[-\d:]+", own) else None
        rivals = [columns[n].title(n) for n, each in enumerate(held) if each == f"[0:{last}]"]
        if top is not None and (top > last or (top < last and rivals)):
            raise SetupError(
                f"the pandas categories {preview(list(column.categories))} do not fit {column.title(place)}, "
                "and LightGBM does not record whose they are; make each categorical feature an unordered "
                "category, and each category a categorical feature"
            )
        # A wrong pairing is harmless for text, which is then refused as not a number, and for the categories
        # 0, 1, ..., which equal their codes.
        if rivals and column.kind != "text" and column.categories != tuple(range(last + 1)):
            raise SetupError(
                f"the pandas categories {preview(list(column.categories))} fit both {column.title(place)} "
                f"and {rivals[0]}, and LightGBM does not record whose they are; train it with them as text, "
                "or serve it from a Python function that builds the DataFrame"
            )
        if rivals and column.kind == "text":
            doubts.append(f"those of {column.title(place)} would also fit {rivals[0]}")
    note = (
        f"LightGBM does not record whose its pandas categories are, and {'; '.join(doubts[:5])}. Rows are "
        "refused if it was trained with a categorical_feature that left out a pandas category."
    )
    return (note,) if doubts else ()


def ensemble_of(model: Any) -> Ensemble:
    dumped = _booster(model).dump_model()
    objective, *settings = dumped.get("objective", "custom").split()
    scale = next((float(each[8:]) for each in settings if each.startswith("sigmoid:")), 1.0)
    targets, grown = dumped["num_tree_per_iteration"], dumped["tree_info"]
    trees = [_tree(each["tree_structure"], scale, number % targets) for number, each in enumerate(grown)]
    divisor = len(trees) // targets if dumped["average_output"] else 1
    return Ensemble(trees, np.zeros(targets), _LINKS.get(objective, "identity"), divisor)


def _tree(root: Any, scale: float, target: int) -> Tree:
    nodes, fields, members = [root], [], {}
    for number, node in enumerate(nodes):
        if "leaf_const" in node:
            raise NotConvertible("LightGBM's linear trees are not converted")
        if "leaf_value" in node:
            fields.append((LEAF, LEAF, 0, 0.0, False, scale * node["leaf_value"]))
            continue
        if node["missing_type"] == "Zero":
            raise NotConvertible("it takes 0 for a missing value")
        if node["decision_type"] == "==":
            members[number] = frozenset(map(int, str(node["threshold"]).split("||")))
            threshold, missing_goes_left = 0.0, False
        else:
            threshold = float(np.nextafter(-_ZERO, -1) if node["threshold"] == -_ZERO else node["threshold"])
            missing_goes_left = node["default_left"] if node["missing_type"] == "NaN" else threshold >= 0
        fields.append((len(nodes), len(nodes) + 1, node["split_feature"], threshold, missing_goes_left, 0.0))
        nodes += node["left_child"], node["right_child"]
    left, right, feature, thresholds, goes_left, value = map(np.array, zip(*fields, strict=True))
    return Tree(left, right, feature, thresholds, goes_left, value, target, members)
