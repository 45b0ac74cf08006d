"""An instance is a graph's inputs: arrays by name."""

from collections.abc import Mapping

from haizen.core.modality import Conversion, Form, Modality
from haizen.core.predictor import Signature
from haizen.core.task_schema import BINARY, Schema, array_of, object_of
from haizen.core.tensor_view import tensors_schema
from haizen.core.tensors import TensorSpec


class NamedTensors(Modality):
    noun = "bare tensors"
    fields = ()
    is_one_value = is_a_file = False

    def conversions(self) -> Mapping[Form, Conversion]:
        from haizen.modalities.tensor.conversions import TENSOR_CONVERSIONS

        return TENSOR_CONVERSIONS

    def tensor_inputs(self, signature: Signature) -> tuple[TensorSpec, ...]:
        return signature.inputs

    def bodies(self, signature: Signature) -> dict[str, Schema]:
        instances = object_of(instances=array_of(tensors_schema(signature.inputs, skip=1)))
        either = {"anyOf": [object_of(inputs=tensors_schema(signature.inputs)), instances]}
        return {"application/json": either, "application/x-npy": BINARY, "application/x-npz": BINARY}
