"""What the platforms add to the layers below them. Workers import this, so it imports nothing."""

# Each is a `runtime.codec.Codec`. A route gives its name in each request.
CODECS = {
    "konduit": "haizen.platforms.konduit.worker.codec:KonduitCodec",
    "torchserve": "haizen.platforms.torchserve.worker.codec:TorchServeCodec",
    "tfserving-rest": "haizen.protocols.tfserving.worker.rest:RestCodec",
    "tfserving-grpc": "haizen.protocols.tfserving.worker.grpc:GrpcCodec",
    "open-inference-rest": "haizen.protocols.open_inference.worker.rest:RestCodec",
    "open-inference-grpc": "haizen.protocols.open_inference.worker.grpc:GrpcCodec",
    "sagemaker": "haizen.platforms.sagemaker.worker.codec:SageMakerCodec",
    "vertex-rest": "haizen.platforms.vertex.worker.codec:RestCodec",
    "vertex-grpc": "haizen.platforms.vertex.worker.codec:GrpcCodec",
}
# Each is a `server.jobs.batch.layout.Layout`. Stored jobs hold these names.
LAYOUTS = {
    "vertex": "haizen.platforms.vertex.worker.batch:VertexLayout",
    "sagemaker": "haizen.platforms.sagemaker.worker.transform:TransformLayout",
}
# For each `artifacts.kinds.Kind` that is a platform's.
PREPARERS = {
    "archive": "haizen.platforms.torchserve.launch:prepare",  # SageMaker's never get this far.
    "program": "haizen.platforms.vertex.launch:prepare_program",
    "routine": "haizen.platforms.vertex.launch:prepare_routine",
    "pipeline": "haizen.app.pipeline_files:plan",
}
# Each reads a file beside numbered versions into a `artifacts.versions.FolderConfig`.
FOLDER_CONFIGS = {"config.pbtxt": "haizen.protocols.open_inference.front.model_config:read"}
