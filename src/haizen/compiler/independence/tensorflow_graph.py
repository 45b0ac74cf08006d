"""The rules for TensorFlow's operations, and a signature's graph to follow them through."""

from collections.abc import Callable, Sequence
from typing import Any

from haizen.compiler.independence.rules import (
    BY_SHAPE,
    RESHAPE,
    Operator,
    Rule,
    Step,
    einsum_keeps_rows,
    rows_first,
)
from haizen.compiler.rewrites.tensorflow_inlining import with_functions_inlined
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.runtime.engines.tensorflow import SavedModel, library

_ATTRIBUTES = ("axis", "batch_dims", "equation", "is_training")


def _off_the_axis_in(position: int) -> Callable[[Step], bool]:
    return lambda step: step.avoids(*step.numbers(position % len(step.inputs)))


def _pads_no_rows(step: Step) -> bool:
    return step.avoids(*(axis for axis, before in enumerate(step.numbers(1)[::2]) if before))


def _gathers_within_rows(step: Step) -> bool:
    return step.avoids(*(step.numbers(2) or [0]), operands=slice(1))


_GROUPS = {
    """Abs Add AddN AddV2 AsString BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAdd Bucketize Cast Ceil
    CheckNumerics ClipByValue Cos DivNoNan Elu EnsureShape Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod
    Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogicalAnd
    LogicalNot LogicalOr LookupTableFindV2 MatMul Maximum Minimum Mul MulNoNan Neg NotEqual Pack Pow RealDiv
    Reciprocal Relu Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Softplus Softsign Sqrt Square
    SquaredDifference StaticRegexReplace StopGradient StringLower StringStrip StringToHashBucketFast
    StringToNumber Sub Tanh Transpose Unpack
    """: BY_SHAPE,
    "All Any ArgMax ArgMin Max Mean Min OneHot Prod Sum Tile": Rule(takes_rows=1),
    "ExpandDims Reshape Squeeze": RESHAPE,
    "BroadcastTo": Rule(sizes=(1,)),
    """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative LRN MaxPool MaxPool3D
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor SpaceToDepth
    """: Rule(rows_first, takes_rows=1),
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": Rule(
        lambda step: rows_first(step) and not step.attributes["is_training"], takes_rows=1
    ),
    # Their sparse results have no axis of rows, so only dense features pass.
    "ParseExample ParseExampleV2": Rule(takes_rows=1),
    "LogSoftmax Softmax TopKV2": Rule(lambda step: step.avoids(-1), takes_rows=1),
    "ConcatV2 SplitV": Rule(_off_the_axis_in(-1)),
    "Split": Rule(_off_the_axis_in(0)),
    "Cumsum": Rule(_off_the_axis_in(1), takes_rows=1),
    "Slice": Rule(takes_rows=1, sizes=(2,)),
    "StridedSlice": Rule(lambda step: min(step.numbers(3)) > 0, takes_rows=1, sizes=(2,)),
    "MirrorPad Pad PadV2": Rule(_pads_no_rows, takes_rows=1),
    "Einsum": Rule(einsum_keeps_rows),
    "Gather GatherV2 ResourceGather": Rule(_gathers_within_rows),
}
_RULES = {kind: rule for kinds, rule in _GROUPS.items() for kind in kinds.split()}


class SignatureGraph:
    def __init__(self, model: SavedModel, signature: Signature) -> None:
        tf = library()
        self._model, self._definition = model, with_functions_inlined(model.meta_graph, signature)
        with tf.Graph().as_default() as self._graph:
            tf.import_graph_def(self._definition, name="")
        self.inputs = {spec.name: self._graph.get_tensor_by_name(spec.node).name for spec in signature.inputs}
        self.outputs = [self._graph.get_tensor_by_name(spec.node).name for spec in signature.outputs]
        self.operators = [
            each for operation in self._graph.get_operations() for each in _operators(operation)
        ]

    def is_a_weight(self, tensor: str) -> bool:
        return not self._graph.get_tensor_by_name(tensor).dtype.is_integer

    def tracer(self, shapes: Sequence[str], values: Sequence[str]) -> Callable[[Tensors], Sequence[Array]]:
        tf, prefix = library(), self._model.add(self._definition)
        with self._model.graph.as_default() as graph:
            measured = [
                tf.raw_ops.Shape(input=graph.get_tensor_by_name(prefix + name)).name for name in shapes
            ]
        fed = [prefix + tensor for tensor in self.inputs.values()]
        run = self._model.function(fed, [*measured, *(prefix + name for name in values)])
        return lambda feeds: list(run(*(feeds[name] for name in self.inputs)))


def _operators(operation: Any) -> list[Operator]:
    kind, inputs, outputs = (
        operation.type,
        [t.name for t in operation.inputs],
        [t.name for t in operation.outputs],
    )
    if kind == "IdentityN":
        return [Operator(kind, [one], [other], BY_SHAPE) for one, other in zip(inputs, outputs, strict=True)]
    attributes = {name: operation.get_attr(name) for name in _ATTRIBUTES if name in operation.node_def.attr}
    reads_only_shapes = kind in ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
    return [Operator(kind, inputs, outputs, _RULES.get(kind), attributes, reads_only_shapes)]
