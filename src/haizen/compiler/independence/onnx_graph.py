"""The rules for ONNX's operators, and a graph to follow them through."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner

from haizen.compiler.independence.rules import (
    BY_SHAPE,
    RESHAPE,
    MayMixRows,
    Operator,
    Rule,
    Step,
    einsum_keeps_rows,
    rows_first,
)
from haizen.core.tensors import Array, Tensors
from haizen.runtime.engines.onnxruntime import unoptimised_session

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_LARGEST_PARAMETER = 64  # In elements.


def _off_its_axis(default: int) -> Callable[[Step], bool]:
    return lambda step: step.avoids(step.attributes.get("axis", default))


def _before_its_axis(default: int) -> Callable[[Step], bool]:
    """Returns the test for an operator that works on its `axis` and all later axes."""

    def allows(step: Step) -> bool:
        rank = len(step.inputs[0].shape)
        return step.avoids(*range(step.attributes.get("axis", default) % rank, rank))

    return allows


def _slices_forwards(step: Step) -> bool:
    """Whether a Slice leaves the rows in order.

    Its shape has shown that it keeps them all, so only a negative step could move them.
    """
    steps = step.numbers(4)
    return step.avoids(
        *(axis for axis, each in zip(step.numbers(3) or range(32), steps, strict=False) if each < 0)
    )


def _pads_no_rows(step: Step) -> bool:
    pads = step.numbers(1) or step.attributes["pads"]
    axes = step.numbers(3) or range(len(pads) // 2)
    return step.avoids(*(axis for axis, before in zip(axes, pads, strict=False) if before))


def _gathers_within_rows(step: Step) -> bool:
    return step.avoids(step.attributes.get("axis", 0), operands=slice(1))


def _gather(source: Array, indices: Array, attributes: Mapping[str, Any]) -> Array:
    return np.take(source, indices, attributes.get("axis", 0))


def _gather_nd(source: Array, indices: Array, attributes: Mapping[str, Any]) -> Array:
    if attributes.get("batch_dims"):
        raise MayMixRows("GatherND is not known to keep rows apart")
    return np.asarray(source[tuple(np.moveaxis(indices, -1, 0))])


def _is_recurrent_by_row(step: Step) -> bool:
    return step.inputs[0].axis == (0 if step.attributes.get("layout") else 1)


_GROUPS = {
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BiasGelu Binarizer BitShift BitwiseAnd
    BitwiseNot BitwiseOr BitwiseXor Cast CastLike CategoryMapper Ceil Celu Clip Cos Cosh DequantizeLinear
    Div Dropout Elu Equal Erf Exp FastGelu Floor Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LabelEncoder LeakyRelu Less LessOrEqual Log MatMul MatMulInteger
    MatMulIntegerToFloat Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu QLinearAdd QLinearMatMul
    QuantizeLinear QuickGelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Sub Sum Swish Tan Tanh ThresholdedRelu Transpose Where Xor
    """: BY_SHAPE,
    """OneHot ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Tile
    """: Rule(takes_rows=1),
    "Flatten Reshape Squeeze Unsqueeze": RESHAPE,
    "Expand": Rule(sizes=(1,)),
    """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool
    GlobalLpPool GlobalMaxPool GroupNormalization Imputer InstanceNormalization LinearClassifier
    LinearRegressor LpPool LRN MatMulNBits MaxPool Normalizer OneHotEncoder QLinearConv
    QLinearGlobalAveragePool Scaler SpaceToDepth SVMClassifier SVMRegressor TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor Upsample
    """: Rule(rows_first, takes_rows=1),
    """Attention EmbedLayerNormalization GridSample MultiHeadAttention SkipLayerNormalization
    """: Rule(rows_first),
    "Resize": Rule(rows_first, takes_rows=1, sizes=(3,)),
    "LayerNormalization RMSNormalization": Rule(_before_its_axis(-1), takes_rows=1),
    "Hardmax LogSoftmax LpNormalization Softmax TopK": Rule(_off_its_axis(-1), 1),
    "Split": Rule(_off_its_axis(0), takes_rows=1),
    "Concat": Rule(_off_its_axis(0)),
    "CumSum": Rule(lambda step: step.avoids(*step.numbers(1)), takes_rows=1),
    "Trilu": Rule(lambda step: step.avoids(-2, -1), takes_rows=1),
    "Slice": Rule(_slices_forwards, takes_rows=1, sizes=(2,)),
    "Pad": Rule(_pads_no_rows, takes_rows=1),
    "Einsum": Rule(einsum_keeps_rows),
    "Gather": Rule(_gathers_within_rows, selects=_gather),
    "GatherElements": Rule(
        lambda step: step.inputs[0].axis == step.inputs[1].axis and _gathers_within_rows(step)
    ),
    "ArrayFeatureExtractor": Rule(lambda step: step.avoids(-1, operands=slice(1))),
    "GatherND": Rule(lambda step: step.inputs[0].axis is None and step.avoids(-1), selects=_gather_nd),
    "GRU LSTM RNN": Rule(_is_recurrent_by_row),
}
_RULES = {kind: rule for kinds, rule in _GROUPS.items() for kind in kinds.split()}
# Before opset 13, these operators flatten their `axis` together with all later axes.
_OLD_RULES = dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), Rule(_before_its_axis(1), takes_rows=1))


class OnnxGraph:
    def __init__(self, path: Path) -> None:
        model = onnx.load(path, load_external_data=False)
        self._model = model = inliner.inline_local_functions(model) if model.functions else model
        self._folder, graph = path.parent, model.graph
        self._constants = {each.name: each for each in graph.initializer}
        opset = max((each.version for each in model.opset_import if each.domain in _DOMAINS[:2]), default=13)
        rules = _RULES if opset >= 13 else _RULES | _OLD_RULES
        self.inputs = {each.name: each.name for each in graph.input if each.name not in self._constants}
        self.outputs = [each.name for each in graph.output]
        self.operators = [_operator(node, rules) for node in graph.node]
        self._makers = {name: node for node in graph.node for name in node.output}

    def is_a_weight(self, tensor: str) -> bool:
        node, constant = self._makers.get(tensor), self._constants.get(tensor)
        if node and node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constant = node.attribute[0].t
        if constant:
            return constant.data_type in _FLOATS or math.prod(constant.dims) > _LARGEST_PARAMETER
        if node is None:  # The constant is a sparse initializer.
            return True
        gives_floats = node.op_type == "Cast" and helper.get_node_attr_value(node, "to") in _FLOATS
        is_prepared = gives_floats or node.op_type in ("Transpose", "DequantizeLinear")
        return is_prepared and self.is_a_weight(node.input[0])

    def tracer(self, shapes: Sequence[str], values: Sequence[str]) -> Callable[[Tensors], Sequence[Array]]:
        graph = self._model.graph
        del graph.output[:]
        for number, name in enumerate((*shapes, *values)):
            kind, traced = "Shape" if number < len(shapes) else "Identity", f"haizen_traced_{number}"
            graph.node.append(helper.make_node(kind, [name], [traced]))
            graph.output.add(name=traced)
        if all(each.domain not in _DOMAINS[:2] for each in self._model.opset_import):
            self._model.opset_import.append(helper.make_opsetid("", 13))
        session = unoptimised_session(self._model.SerializeToString(), self._folder)
        return lambda feeds: list(session.run(feeds).values())


def _operator(node: onnx.NodeProto, rules: Mapping[str, Rule]) -> Operator:
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    # CastLike reads only the type of its second operand.
    inputs = [*node.input[: 1 if node.op_type == "CastLike" else None], *_read_by_its_branches(node)]
    # A layer in training takes its statistics from the batch, and MaxPool's indices count across rows.
    has_more = node.op_type in ("BatchNormalization", "MaxPool") and any(node.output[1:])
    is_known = node.domain in _DOMAINS and not has_more and not attributes.get("training_mode")
    rule = rules.get(node.op_type) if is_known else None
    return Operator(node.op_type, inputs, node.output, rule, attributes, node.op_type in ("Shape", "Size"))


def _read_by_its_branches(node: onnx.NodeProto) -> Iterator[str]:
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        yield from (each.name for each in graph.output)
        for inner in graph.node:
            yield from (*inner.input, *_read_by_its_branches(inner))
