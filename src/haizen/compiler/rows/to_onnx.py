"""An estimator as one float64 graph. Only what a check can cover is converted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import pandas as pd
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer

from haizen.compiler.rows import sklearn_trees
from haizen.compiler.rows.graph import OPSET, Graph
from haizen.compiler.rows.tree_graph import add_ensemble
from haizen.core.columns import Column, Row
from haizen.core.errors import one_line
from haizen.core.tensors import Array
from haizen.runtime.rows.boosters import Booster
from haizen.runtime.rows.estimator import Estimator, dense, steps_of
from haizen.runtime.rows.estimator_columns import LIBRARIES, is_passthrough, parts_of
from haizen.runtime.rows.matrix import INPUT
from haizen.runtime.rows.original import NotConvertible
from haizen.runtime.rows.probes import unseen_value, with_value
from haizen.runtime.rows.trees import Ensemble

# These operators have no threshold inside, so agreement on synthetic rows carries over to all others. ONNX's
# own operators for support vectors and trees hold only float32, and a neighbour search breaks ties in its own
# way.
_SMOOTH = {
    "Abs", "Add", "ArgMax", "ArgMin", "ArrayFeatureExtractor", "Cast", "Clip", "Concat", "ConstantOfShape",
    "Div", "Exp", "Flatten", "Gather", "Gemm", "Identity", "Log", "MatMul", "Max", "Min", "Mul", "Neg", "Not",
    "Pow", "Reciprocal", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceProd", "ReduceSum",
    "ReduceSumSquare", "Relu", "Reshape", "Shape", "Sigmoid", "Slice", "Softmax", "Sqrt", "Sub", "Sum",
    "Tanh", "Transpose",
}  # fmt: skip
_MAX_CATEGORIES = 2000  # A column's lookup table may have the square of this many cells.


@dataclass(frozen=True)
class Converted:
    graph: onnx.ModelProto
    ensemble: Ensemble | None  # The estimator's last step, if that is a tree model.
    before_the_trees: Sequence[Any]


def convert(estimator: Estimator) -> Converted:
    """Converts an estimator to a graph, or raises NotConvertible."""
    steps, columns = steps_of(estimator.model), estimator.columns
    for step in steps:
        _check_it_is_known(step)
    free = (c for c in columns if c.is_used and c.kind in ("text", "value") and not c.categories)
    if not columns or any(free):
        raise NotConvertible("it takes free text or values of any kind, which made-up rows cannot cover")
    graph, ensemble = Graph(), ensemble_of(steps[-1])
    before = steps[:-1] if ensemble else steps
    if ensemble and before and estimator.float32_columns:
        raise NotConvertible("its trees read what was computed in float32, and the graph has float64")
    coded = [None] * len(columns) if isinstance(estimator, Booster) else list(columns)
    matrix = _add_steps(graph, before, INPUT, coded, estimator.answer != "numbers" and not ensemble)
    if ensemble:
        if ensemble.skips_sparse_zeros and _gives_a_sparse_matrix(before):
            matrix = graph.add("Where", graph.add("Equal", matrix, 0.0), np.nan, matrix)
        matrix = add_ensemble(graph, ensemble, matrix, steps[-1].n_features_in_ if before else len(columns))
    return Converted(graph.finish(matrix, len(columns)), ensemble, before if ensemble else ())


def _check_it_is_known(step: Any) -> None:
    is_code = type(step) is preprocessing.FunctionTransformer and not is_passthrough(step)
    if is_code or not type(step).__module__.startswith(LIBRARIES):
        raise NotConvertible(f"its {type(step).__name__} is Python code")


def ensemble_of(model: Any) -> Ensemble | None:
    if type(model).__module__.startswith("xgboost."):
        from haizen.runtime.rows import xgboost_model

        return xgboost_model.ensemble_of(model)
    if type(model).__module__.startswith("lightgbm."):
        from haizen.runtime.rows import lightgbm_model

        return lightgbm_model.ensemble_of(model)
    return sklearn_trees.ensemble_of(model)


def _gives_a_sparse_matrix(steps: Sequence[Any]) -> bool:
    return any(getattr(step, "sparse_output_", getattr(step, "sparse_output", False)) for step in steps)


def _add_steps(
    graph: Graph, steps: Sequence[Any], matrix: str, columns: Sequence[Column | None], predicts: bool = False
) -> str:
    """Adds the steps to the graph, and returns their output.

    `columns` describes the matrix's columns while they are still the model's own. With `predicts`, the last
    step predicts instead of transforming.
    """
    encoder = next((number for number, step in enumerate(steps) if hasattr(step, "categories_")), None)
    if encoder is not None:
        if not all(column and column.categories for column in columns):
            raise NotConvertible(f"its {type(steps[encoder]).__name__} reads what another step has computed")
        matrix = _add_encoding(graph, steps[: encoder + 1], matrix, [each for each in columns if each])
        steps, columns = steps[encoder + 1 :], ()
    for number, step in enumerate(steps):
        _check_it_is_known(step)
        if type(step) is ColumnTransformer:
            matrix = _add_parts(graph, step, matrix, columns)
        elif any(column and column.categories for column in columns):
            raise NotConvertible(f"ONNX has no form of its {type(step).__name__} that takes categories")
        elif predicts and number == len(steps) - 1:
            matrix = _add_with_skl2onnx(graph, step, matrix, predicts=True)
        elif not is_passthrough(step):
            matrix = _add_scaling(graph, step, matrix) or _add_with_skl2onnx(graph, step, matrix, False)
        columns = ()
    return matrix


def _add_parts(graph: Graph, transformer: Any, matrix: str, columns: Sequence[Column | None]) -> str:
    if transformer.transformer_weights:
        raise NotConvertible("its ColumnTransformer weighs its parts")
    return graph.join(
        [
            _add_steps(
                graph,
                steps_of(part),
                graph.pick(matrix, chosen),
                [columns[n] if columns else None for n in chosen],
            )
            for part, chosen in parts_of(transformer)
        ]
    )


def _add_scaling(graph: Graph, step: Any, matrix: str) -> str | None:
    """Adds an imputer or scaler, or returns None for any other step.

    The operations are in scikit-learn's order, since a tree's split can depend on a number's last bit.
    """
    kind = type(step)
    if kind is SimpleImputer and not step.add_indicator:
        if step.missing_values is not None and not pd.isna(step.missing_values):
            raise NotConvertible(f"its SimpleImputer takes {step.missing_values!r} for a missing value")
        fills = step.statistics_.astype(np.float64)
        filled = graph.add("Where", graph.add("IsNaN", matrix), fills, matrix)
        return graph.pick(filled, np.flatnonzero(~np.isnan(fills)).tolist())
    if kind is preprocessing.StandardScaler:
        operations = [("Sub", step.mean_)] * step.with_mean + [("Div", step.scale_)] * step.with_std
    elif kind is preprocessing.RobustScaler:
        operations = [("Sub", step.center_)] * step.with_centering + [
            ("Div", step.scale_)
        ] * step.with_scaling
    elif kind is preprocessing.MaxAbsScaler and not getattr(step, "clip", False):
        operations = [("Div", step.scale_)]
    elif kind is preprocessing.MinMaxScaler and not step.clip:
        operations = [("Mul", step.scale_), ("Add", step.min_)]
    else:
        return None
    for operator, operand in operations:
        matrix = graph.add(operator, matrix, operand)
    return matrix


def _add_with_skl2onnx(graph: Graph, step: Any, matrix: str, predicts: bool) -> str:
    from skl2onnx import to_onnx

    name, has_classes = type(step).__name__, predicts and hasattr(step, "classes_")
    if has_classes and not hasattr(step, "predict_proba"):
        return _add_margins(graph, step, matrix)
    try:
        example = np.zeros((1, step.n_features_in_))
        model = to_onnx(step, example, target_opset=OPSET, options={"zipmap": False} if has_classes else None)
    except Exception as error:
        raise NotConvertible(
            f"skl2onnx cannot convert its {name} in float64 ({one_line(error, 100)})"
        ) from None
    if others := {node.op_type for node in model.graph.node} - _SMOOTH:
        raise NotConvertible(
            f"its {name} needs ONNX's {min(others)}, whose answers cannot be proven the same"
        )
    output = graph.inline(model, matrix, 0 if predicts and not has_classes else -1)
    return graph.add("Cast", output, to=onnx.TensorProto.DOUBLE)


def _add_margins(graph: Graph, step: Any, matrix: str) -> str:
    """Adds a linear classifier that has no probabilities. skl2onnx converts those only in float32."""
    if not hasattr(step, "densify") and not type(step).__name__.startswith("Ridge"):
        raise NotConvertible(f"ONNX has no float64 form of its {type(step).__name__}")
    weights = np.atleast_2d(dense(step.coef_)).astype(np.float64)
    margins = graph.add(
        "Add", graph.add("MatMul", matrix, weights.T), np.asarray(step.intercept_, np.float64)
    )
    return graph.join([graph.add("Neg", margins), margins]) if len(weights) == 1 else margins


def _add_encoding(graph: Graph, steps: Sequence[Any], matrix: str, columns: Sequence[Column]) -> str:
    """Adds a category encoder as a lookup table, which is filled by running the steps on each category."""
    for step in steps[:-1]:
        if type(step) is not SimpleImputer and not is_passthrough(step):
            raise NotConvertible(f"its {type(step).__name__} reads a column of categories as it is")
    first = tuple(column.categories[0] for column in columns)
    usual = _encoded(steps, [first], columns)[0]
    blocks, owners = [], list[int]()
    for position, column in enumerate(columns):
        if len(column.categories) > _MAX_CATEGORIES:
            raise NotConvertible(f"{column.title(position)} has more than {_MAX_CATEGORIES:,} categories")
        values = (*column.categories, unseen_value(column), None)
        rows = [with_value(first, position, value) for value in values]
        odd = [_encoded_or(usual, steps, row, columns) for row in rows[-2:]]
        table = np.vstack([_encoded(steps, rows[:-2], columns), *odd])
        is_its_own = (table != usual).any(axis=0)
        if position == len(columns) - 1:  # The last column also carries the constant outputs.
            is_its_own[np.setdiff1d(np.arange(len(usual)), owners)] = True
        is_its_own[owners] = False
        if is_its_own.any():
            blocks.append(graph.look_up(table[:, is_its_own], matrix, position))
            owners += np.flatnonzero(is_its_own).tolist()
    return graph.pick(graph.join(blocks), np.argsort(owners).tolist())


def _encoded(steps: Sequence[Any], rows: Sequence[Row], columns: Sequence[Column]) -> Array:
    table: Any = np.array([[np.nan if value is None else value for value in row] for row in rows], object)
    if all(column.kind != "text" for column in columns):
        table = table.astype(np.float64)
    if (names := getattr(steps[0], "feature_names_in_", None)) is not None:
        table = pd.DataFrame(table, columns=names, dtype=table.dtype)
    for step in steps:
        table = step.transform(table)
    return dense(table).astype(np.float64)


def _encoded_or(otherwise: Array, steps: Sequence[Any], row: Row, columns: Sequence[Column]) -> Array:
    """Encodes a row, or returns `otherwise` if the steps refuse it.

    Such a value is refused before it reaches the graph, so its entry in the table is never used.
    """
    try:
        return _encoded(steps, [row], columns)[0]  # type: ignore[no-any-return]
    except (ValueError, TypeError):
        return otherwise
