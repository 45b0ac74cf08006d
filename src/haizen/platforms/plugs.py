"""What the platforms add to the layers below them. Workers import this, so it imports nothing."""

# Each is a `codecs.base.Codec`. A route gives its name in each request.
CODECS = {
    "konduit": "haizen.platforms.konduit.worker.codec:KonduitCodec",
    "torchserve": "haizen.platforms.torchserve.worker.codec:TorchServeCodec",
    "tfserving-rest": "haizen.platforms.tfserving.worker.rest:RestCodec",
    "tfserving-grpc": "haizen.platforms.tfserving.worker.grpc:GrpcCodec",
    "open-inference-rest": "haizen.platforms.open_inference.worker.rest:RestCodec",
    "open-inference-grpc": "haizen.platforms.open_inference.worker.grpc:GrpcCodec",
    "sagemaker": "haizen.platforms.sagemaker.worker.codec:SageMakerCodec",
    "vertex-rest": "haizen.platforms.vertex.worker.codec:RestCodec",
    "vertex-grpc": "haizen.platforms.vertex.worker.codec:GrpcCodec",
}
# Each is a `batch.layout.Layout`. Stored jobs hold these names.
LAYOUTS = {
    "vertex": "haizen.platforms.vertex.worker.batch:VertexLayout",
    "sagemaker": "haizen.platforms.sagemaker.worker.transform:TransformLayout",
}
# For each `sources.kinds.Kind` that is a platform's.
PREPARERS = {
    "archive": "haizen.platforms.torchserve.launch:prepare",  # SageMaker's never get this far.
    "program": "haizen.platforms.vertex.launch:prepare_program",
    "routine": "haizen.platforms.vertex.launch:prepare_routine",
    "pipeline": "haizen.platforms.graphs:plan",
}
# Each reads a file beside numbered versions into a `sources.versions.FolderConfig`.
FOLDER_CONFIGS = {"config.pbtxt": "haizen.platforms.open_inference.front.model_config:read"}
