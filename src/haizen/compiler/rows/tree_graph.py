"""Trees as ONNX, with thresholds and leaves in float64.

The libraries' own converters round them to float32, which sends a row near a threshold down the wrong side.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper

from haizen.compiler.rows.graph import ML_DOMAIN, Graph
from haizen.core.tensors import Array
from haizen.runtime.rows.original import NotConvertible
from haizen.runtime.rows.trees import LEAF, Ensemble, Link, Tree

_MAX_TABLE_CELLS = 20_000_000


def add_ensemble(graph: Graph, ensemble: Ensemble, features: str, width: int) -> str:
    if ensemble.reads_float32:
        features = graph.add("Cast", graph.add("Cast", features, to=TensorProto.FLOAT), to=TensorProto.DOUBLE)
    features, trees = _with_thresholds_only(graph, list(map(_with_a_split, ensemble.trees)), features, width)
    targets = len(ensemble.offset)
    if trees[0].value.ndim == 1 or targets == 1:
        total = _add_trees(graph, trees, features, targets)
    else:
        # ONNX allows one number per leaf, so each tree outputs its leaf's row number in a table.
        table = np.concatenate([tree.value[tree.left == LEAF] for tree in trees])
        starts = np.cumsum([0, *((tree.left == LEAF).sum() for tree in trees)])
        numbered = [
            replace(tree, value=starts[number] + np.cumsum(tree.left == LEAF) - 1, target=number)
            for number, tree in enumerate(trees)
        ]
        leaves = graph.add("Cast", _add_trees(graph, numbered, features, len(trees)), to=TensorProto.INT64)
        total = graph.add("ReduceSum", graph.add("Gather", table, leaves, axis=0), np.array([1]), keepdims=0)
    margins = graph.add("Add", graph.add("Div", total, float(ensemble.divisor)), ensemble.offset)
    return _add_link(graph, ensemble.link, margins)


def _add_link(graph: Graph, link: Link, margins: str) -> str:
    if link == "identity":
        return margins
    if link in ("exp", "softmax"):
        return graph.add("Exp", margins) if link == "exp" else graph.add("Softmax", margins, axis=1)
    positive = graph.add("Div", 1.0, graph.add("Add", graph.add("Exp", graph.add("Neg", margins)), 1.0))
    return graph.join([graph.add("Sub", 1.0, positive), positive]) if link == "binary" else positive


def _with_a_split(tree: Tree) -> Tree:
    """Gives a single-leaf tree a dummy root whose two children have that leaf's value."""
    if tree.left[0] != LEAF:
        return tree
    left, right, zeros = np.array([1, LEAF, LEAF]), np.array([2, LEAF, LEAF]), np.zeros(3, np.int64)
    return Tree(left, right, zeros, np.zeros(3), zeros, tree.value[zeros], tree.target)


def _with_thresholds_only(
    graph: Graph, trees: list[Tree], features: str, width: int
) -> tuple[str, list[Tree]]:
    """Each set of categories becomes a feature: 0 for its members, 1 for the others, and NaN if missing."""
    sets: dict[int, dict[frozenset[int], None]] = defaultdict(dict)
    for tree in trees:
        for node, members in tree.members.items():
            sets[int(tree.feature[node])][members] = None
    if not sets:
        return features, trees
    added, places = [], dict[tuple[int, frozenset[int]], int]()
    for feature, listed in sets.items():
        codes = max(max(members, default=0) for members in listed) + 1
        if codes * len(listed) > _MAX_TABLE_CELLS:
            raise NotConvertible(f"it splits {codes:,} categories in {len(listed):,} ways, which is too many")
        table = np.ones((codes + 2, len(listed)))
        table[-1] = np.nan
        for number, members in enumerate(listed):
            table[list(members), number] = 0
            places[feature, members] = width + len(places)
        added.append(graph.look_up(table, features, feature))
    plain = [replace(tree, feature=tree.feature.copy(), threshold=tree.threshold.copy()) for tree in trees]
    for tree in plain:
        for node, members in tree.members.items():
            tree.feature[node], tree.threshold[node] = places[int(tree.feature[node]), members], 0.5
    return graph.join([features, *added]), plain


def _add_trees(graph: Graph, trees: list[Tree], features: str, targets: int) -> str:
    parts: dict[str, list[Array]] = defaultdict(list)
    splits = leaves = 0
    for tree in trees:
        is_leaf, inner = tree.left == LEAF, tree.splits()
        number = np.where(is_leaf, leaves + np.cumsum(is_leaf), splits + np.cumsum(~is_leaf)) - 1
        for side, children in (("true", tree.left[inner]), ("false", tree.right[inner])):
            parts[f"nodes_{side}nodeids"].append(number[children])
            parts[f"nodes_{side}leafs"].append(is_leaf[children])
        parts["tree_roots"].append(number[:1])
        parts["nodes_featureids"].append(tree.feature[inner])
        parts["nodes_missing_value_tracks_true"].append(tree.missing_goes_left[inner])
        parts["nodes_splits"].append(tree.threshold[inner])
        parts["leaf_weights"].append(tree.value[is_leaf].ravel())
        parts["leaf_targetids"].append(np.full(is_leaf.sum(), tree.target))
        splits, leaves = splits + len(inner), leaves + int(is_leaf.sum())
    numbers = {
        name: numpy_helper.from_array(np.concatenate(parts.pop(name)).astype(np.float64))
        for name in ("nodes_splits", "leaf_weights")
    }
    return graph.add(
        "TreeEnsemble",
        features,
        domain=ML_DOMAIN,
        n_targets=targets,
        nodes_modes=numpy_helper.from_array(np.zeros(splits, np.uint8)),  # Mode 0 is "less than or equal".
        **numbers,
        **{name: np.concatenate(arrays).astype(np.int64).tolist() for name, arrays in parts.items()},
    )
