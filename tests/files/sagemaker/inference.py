"""Reads the photo that a request names from S3, and asks the model over gRPC."""

import io
import json

import boto3
import grpc
import numpy as np
from PIL import Image
from tensorflow.core.framework import tensor_pb2, types_pb2
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

S3 = boto3.client("s3")


def handler(stream, context):
    where = json.loads(stream.read().decode("utf-8"))
    stored = S3.get_object(Bucket=where["bucket"], Key=where["s3_key"])["Body"].read()
    pixels = np.array(Image.open(io.BytesIO(stored)).convert("RGB"))[None]
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_UINT8, tensor_content=pixels.tobytes())
    for size in pixels.shape:
        tensor.tensor_shape.dim.add(size=size)

    question = predict_pb2.PredictRequest()
    question.model_spec.name, question.model_spec.signature_name = "imagenet-resnet50", "serving_default"
    question.inputs["images"].CopyFrom(tensor)
    with grpc.insecure_channel(f"localhost:{context.grpc_port}") as channel:
        answer = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(question, 20.0)

    reply = {"model_version": int(answer.model_spec.version.value)}
    for name, output in answer.outputs.items():
        is_text = output.dtype == types_pb2.DT_STRING
        values = np.array(output.string_val).astype(str) if is_text else np.array(output.float_val)
        reply[name] = values.reshape([axis.size for axis in output.tensor_shape.dim]).tolist()
    return json.dumps(reply), "application/json"
