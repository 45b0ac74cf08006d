"""TorchServe's gRPC messages, in a pool of their own so that they clash with no client's modules."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# Fields are numbered from 1, and are strings unless marked. On the wire, a map is a list of entries.
_MESSAGES = {
    "Empty": "",
    "Health": "health",
    "Entry": "key value:bytes",
    "Status": "code:int32 message",
    "PredictionsRequest": "model_name model_version input:Entry* sequence_id",
    "PredictionResponse": "prediction:bytes sequence_id status:Status",
    "ManagementResponse": "msg",
    "DescribeModel": "model_name model_version customized:bool",
    "ListModels": "limit:int32 next_page_token:int32",
    "RegisterModel": "batch_size:int32 handler initial_workers:int32 max_batch_delay:int32 model_name "
    "response_timeout:int32 runtime synchronous:bool url s3_sse_kms:bool startup_timeout:int32",
    "ScaleWorker": "model_name model_version max_worker:int32 min_worker:int32 number_gpu:int32 "
    "synchronous:bool timeout:int32",
    "SetDefault": "model_name model_version",
    "UnregisterModel": "model_name model_version",
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="torchserve.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(fields.split(), 1):
            field_name, _, kind = text.removesuffix("*").partition(":")
            label = _Field.LABEL_REPEATED if text.endswith("*") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{(kind or 'string').upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


MESSAGES = _build()
