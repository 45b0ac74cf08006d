"""The messages of TensorFlow Serving's PredictionService."""

import functools
from collections.abc import Sequence
from typing import Any

from haizen.core.bare_graph import about_raw_input
from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import Request, Result, Target, bare_error_result
from haizen.core.predictor import DEFAULT_SIGNATURE, Call, Description, Signature
from haizen.core.tensors import Tensors
from haizen.modalities.tensor_view import call_with, outputs_of, signature_taking
from haizen.protocols.protos import serving, tensorflow
from haizen.protocols.tfserving.common import find_signature
from haizen.protocols.tfserving.worker.examples import call_with_examples, classes_of, values_of
from haizen.protocols.tfserving.worker.tensors import read_tensors, write_tensor
from haizen.runtime.codec import Encode
from haizen.serialization.protobuf import parsed


class GrpcCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        target = Target.of(request)
        # A regression's request has the same fields as a classification's.
        kind = serving.PredictRequest if target.method == "predict" else serving.ClassificationRequest
        message = parsed(kind, request.body)
        name = message.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = find_signature(description, name, over_grpc=True)
        spec = serving.ModelSpec(name=target.name, version={"value": target.version}, signature_name=name)
        if target.method == "predict":
            tensors = read_tensors(message.inputs, target.body_limit)
            signature = signature_taking(description, signature, tensors)
            _check_count(signature, tensors)
            encode = functools.partial(_encode_outputs, spec, list(message.output_filter))
            return call_with(signature, tensors, {}, request.headers), encode
        listed = getattr(message.input, message.input.WhichOneof("kind") or "example_list")
        call = call_with_examples(
            signature, listed.examples, getattr(listed, "context", tensorflow.Example())
        )
        encode_results = _encode_classes if target.method == "classify" else _encode_values
        return call, functools.partial(encode_results, spec, len(listed.examples))

    def encode_error(self, error: HaizenError) -> Result:
        return bare_error_result(error)


def _check_count(signature: Signature, tensors: Tensors) -> None:
    needed = sum(not spec.is_optional for spec in signature.inputs)
    if signature.takes == "tensors" and not needed <= len(tensors) <= len(signature.inputs):
        refusal = BadInput(
            f"input size does not match signature: got {sorted(name[:80] for name in tensors)[:20]}; "
            f"the model takes {', '.join(map(str, signature.inputs))}"
        )
        raise about_raw_input(refusal, any(each.dtype.hasobject for each in tensors.values()))


def _encode_outputs(spec: Any, wanted: Sequence[str], call: Call, answers: list[Any]) -> Result:
    outputs, response = outputs_of(call, answers), serving.PredictResponse(model_spec=spec)
    for name in wanted or outputs:
        if name not in outputs:
            raise BadInput(
                f"output tensor alias not found in signature: {name[:80]}; "
                f"the outputs are: {', '.join(outputs)}"
            )
        if name in response.outputs:
            raise BadInput(f"duplicate output tensor alias: {name}")
        write_tensor(outputs[name], response.outputs[name])
    return Result(200, [], response.SerializeToString())


def _encode_classes(spec: Any, count: int, call: Call, answers: list[Any]) -> Result:
    rows = [
        {"classes": [{"label": label, "score": score} for label, score in row]}
        for row in classes_of(call, answers, count)
    ]
    response = serving.ClassificationResponse(model_spec=spec, result={"classifications": rows})
    return Result(200, [], response.SerializeToString())


def _encode_values(spec: Any, count: int, call: Call, answers: list[Any]) -> Result:
    rows = [{"value": value} for value in values_of(call, answers, count)]
    response = serving.RegressionResponse(model_spec=spec, result={"regressions": rows})
    return Result(200, [], response.SerializeToString())
