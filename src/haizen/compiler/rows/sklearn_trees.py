"""The trees of scikit-learn's own estimators."""

from typing import Any

import numpy as np
from sklearn import ensemble, tree
from sklearn.dummy import DummyClassifier, DummyRegressor

from haizen.core.tensors import Array
from haizen.runtime.rows.original import NotConvertible
from haizen.runtime.rows.trees import LEAF, Ensemble, Link, Tree

_SINGLE = (
    tree.DecisionTreeClassifier, tree.DecisionTreeRegressor,
    tree.ExtraTreeClassifier, tree.ExtraTreeRegressor,
)  # fmt: skip
_FORESTS = (
    ensemble.RandomForestClassifier, ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor,
)  # fmt: skip
_BOOSTED = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_BINNED = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


def ensemble_of(model: Any) -> Ensemble | None:
    """Returns the model's trees, or None for any class that is not listed here, subclasses included."""
    if type(model) in (*_SINGLE, *_FORESTS):
        return _averaged(model.estimators_ if type(model) in _FORESTS else [model])
    if type(model) in _BOOSTED:
        return _boosted(model)
    return _binned(model) if type(model) in _BINNED else None


def _tree(grown: Any, value: Array, target: int = 0) -> Tree:
    goes_left = grown.missing_go_to_left.astype(bool)
    return Tree(
        grown.children_left, grown.children_right, grown.feature, grown.threshold, goes_left, value, target
    )


def _averaged(members: list[Any]) -> Ensemble:
    trees = [_tree(each.tree_, each.tree_.value.reshape(each.tree_.node_count, -1)) for each in members]
    return Ensemble(trees, np.zeros(trees[0].value.shape[1]), divisor=len(trees), reads_float32=True)


def _link(model: Any) -> Link:
    if hasattr(model, "classes_"):
        return "binary" if len(model.classes_) == 2 else "softmax"
    return "exp" if model.loss in ("poisson", "gamma") else "identity"


def _boosted(model: Any) -> Ensemble:
    if model.init_ != "zero" and (
        model.init or not isinstance(model.init_, DummyClassifier | DummyRegressor)
    ):
        raise NotConvertible("it starts from an estimator of its own")
    scale = 2.0 if model.loss == "exponential" else 1.0
    trees = [
        _tree(each.tree_, scale * model.learning_rate * each.tree_.value.ravel(), target)
        for stage in model.estimators_
        for target, each in enumerate(stage)
    ]
    offset = scale * model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    return Ensemble(trees, offset, _link(model), reads_float32=True)


def _binned(model: Any) -> Ensemble:
    if model.is_categorical_ is not None:
        raise NotConvertible(f"the categorical splits of a {type(model).__name__} are not converted")
    trees = []
    for stage in model._predictors:
        for target, nodes in enumerate(each.nodes for each in stage):
            left = np.where(nodes["is_leaf"], LEAF, nodes["left"].astype(np.int64))
            goes_left = nodes["missing_go_to_left"].astype(bool)
            split = nodes["feature_idx"], nodes["num_threshold"], goes_left
            trees.append(Tree(left, nodes["right"].astype(np.int64), *split, nodes["value"], target))
    return Ensemble(trees, model._baseline_prediction.ravel(), _link(model))
