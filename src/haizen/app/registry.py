"""Names every part that plugs in. Each process imports this module, so it must import none of them."""

from haizen.core.registry import BUILT_IN

BUILT_IN["engines"] = {
    "cuda": "haizen.runtime.engines.onnxruntime:OnnxRuntimeCuda",
    "onnxruntime": "haizen.runtime.engines.onnxruntime:OnnxRuntime",
    "openvino": "haizen.runtime.engines.openvino:OpenVino",
}

# Stored bundles hold these names, so the names must not change.
BUILT_IN["tasks"] = {
    "answer": "haizen.tasks.answer.task:Answer",
    "classify-image": "haizen.tasks.classify_image.task:ClassifyImage",
    "classify-text": "haizen.tasks.classify_text.task:ClassifyText",
    "detect": "haizen.tasks.detect.task:Detect",
    "embed": "haizen.tasks.embed.task:Embed",
    "embed-image": "haizen.tasks.embed_image.task:EmbedImage",
    "fill-mask": "haizen.tasks.fill_mask.task:FillMask",
    "image-to-image": "haizen.tasks.image_to_image.task:ImageToImage",
    "rerank": "haizen.tasks.rerank.task:Rerank",
    "rows": "haizen.tasks.rows.task:Rows",
    "segment": "haizen.tasks.segment.task:Segment",
    "tag-text": "haizen.tasks.tag_text.task:TagText",
    "tensors": "haizen.tasks.tensors.task:BareTensors",
    "zero-shot": "haizen.tasks.zero_shot.task:ZeroShot",
}

# A `Signature` names its modality in `takes`.
BUILT_IN["modalities"] = {
    "arguments": "haizen.modalities.calls.modality:Arguments",
    "image": "haizen.modalities.image.modality:Images",
    "object": "haizen.modalities.json_object.modality:JsonObjects",
    "request": "haizen.modalities.calls.modality:Requests",
    "rows": "haizen.modalities.table.modality:TableRows",
    "tensors": "haizen.modalities.tensor.modality:NamedTensors",
    "text": "haizen.modalities.text.modality:Texts",
}

# An importer turns a model's files into an ONNX graph. `compiler.importers.detect` chooses the importer.
BUILT_IN["importers"] = {
    "dl4j": "haizen.compiler.importers.dl4j.network:import_dl4j",
    "encoder": "haizen.compiler.importers.encoders.importing:import_encoder",
    "mxnet": "haizen.compiler.importers.mxnet:import_mxnet",
    "onnx": "haizen.compiler.importers.onnx_file:import_onnx",
    "resnet": "haizen.compiler.importers.resnet:import_resnet",
    "state-dict": "haizen.compiler.importers.checkpoints.architectures:import_state_dict",
    "timm": "haizen.compiler.importers.torch_libraries:import_timm",
    "torch-export": "haizen.compiler.importers.torch_files:import_exported",
    "torchscript": "haizen.compiler.importers.torch_files:import_torchscript",
    "transformers": "haizen.compiler.importers.torch_libraries:import_transformers",
    "whole-model": "haizen.compiler.importers.checkpoints.whole_models:import_whole_model",
}

# Each function opens a tabular model with the model's own library. Stored bundles hold these names.
BUILT_IN["row_formats"] = {
    "lightgbm": "haizen.runtime.rows.lightgbm_model:open_file",
    "pfa": "haizen.runtime.rows.pfa_model:PfaModel",
    "pickle": "haizen.runtime.rows.pickles:open_pickle",
    "pmml": "haizen.runtime.rows.pmml:Pmml",
    "xgboost": "haizen.runtime.rows.xgboost_model:open_file",
}

# A route gives its codec's name with each request.
BUILT_IN["codecs"] = {
    "native": "haizen.protocols.native.worker.codec:NativeCodec",
    "verbatim": "haizen.protocols.native.worker.verbatim:VerbatimCodec",
    "step": "haizen.runtime.pipelines.packing:StepCodec",
    "open-inference-rest": "haizen.protocols.open_inference.worker.rest:RestCodec",
    "open-inference-grpc": "haizen.protocols.open_inference.worker.grpc:GrpcCodec",
    "tfserving-rest": "haizen.protocols.tfserving.worker.rest:RestCodec",
    "tfserving-grpc": "haizen.protocols.tfserving.worker.grpc:GrpcCodec",
    "openai": "haizen.protocols.openai.worker.codec:OpenAiCodec",
    "cohere": "haizen.protocols.cohere.worker.codec:CohereCodec",
    "huggingface": "haizen.protocols.huggingface.worker.codec:HuggingFaceCodec",
    "konduit": "haizen.platforms.konduit.worker.codec:KonduitCodec",
    "sagemaker": "haizen.platforms.sagemaker.worker.codec:SageMakerCodec",
    "torchserve": "haizen.platforms.torchserve.worker.codec:TorchServeCodec",
    "vertex-rest": "haizen.platforms.vertex.worker.codec:RestCodec",
    "vertex-grpc": "haizen.platforms.vertex.worker.codec:GrpcCodec",
}

# A `Launch` names the predictor that its workers load.
BUILT_IN["predictors"] = {
    "bundle": "haizen.runtime.bundles.predictor:BundlePredictor",
    "rows": "haizen.runtime.rows.predictor:RowsPredictor",
    "early-bundle": "haizen.runtime.bundles.early:EarlyPredictor",
    "mlflow": "haizen.platforms.mlflow.predictor:MlflowPredictor",
    "function": "haizen.runtime.python.predictor:FunctionPredictor",
    "pipeline": "haizen.runtime.pipelines.predictor:PipelinePredictor",
    "step-function": "haizen.runtime.pipelines.functions:StepFunction",
    "step-script": "haizen.runtime.pipelines.scripts:ScriptPredictor",
    "camera": "haizen.deploy.edge.camera_worker:CameraPredictor",
    "greengrass-function": "haizen.platforms.greengrass.worker.function:FunctionPredictor",
    "konduit-script": "haizen.platforms.konduit.worker.script:KonduitScript",
    "sagemaker-tensorflow": "haizen.platforms.sagemaker.worker.tensorflow:HandlerPredictor",
    "sagemaker-toolkit": "haizen.platforms.sagemaker.worker.toolkit:ToolkitPredictor",
    "torchserve-handler": "haizen.platforms.torchserve.worker.predictor:HandlerPredictor",
    "torchserve-workflow": "haizen.platforms.torchserve.worker.workflow:WorkflowPredictor",
    "vertex-program": "haizen.platforms.vertex.worker.program:ProgramPredictor",
    "vertex-routine": "haizen.platforms.vertex.worker.routine:RoutinePredictor",
}

# A worker wraps its predictor with these functions.
BUILT_IN["predictor_wrappers"] = {"autotune": "haizen.compiler.autotune.start:autotuned"}

# These functions run in a short-lived child process, so that the caller never imports their libraries.
BUILT_IN["child_functions"] = {
    "prepare-model": "haizen.compiler.prepare:prepare",
    "prepare-python": "haizen.runtime.python.prepare:prepare",
    "prepare-mlflow": "haizen.platforms.mlflow.launch:prepare",
    "prepare-torchserve": "haizen.platforms.torchserve.launch:prepare",
    "prepare-program": "haizen.platforms.vertex.launch:prepare_program",
    "prepare-routine": "haizen.platforms.vertex.launch:prepare_routine",
    "prepare-greengrass": "haizen.platforms.greengrass.resources:prepare",
    "plan-pipeline": "haizen.app.pipeline_files:plan",
    "plan-workflow": "haizen.platforms.torchserve.workflow:plan_workflow",
    "write-bundle": "haizen.compiler.prepare:write_bundle",
    "write-snapshot": "haizen.app.snapshots:write_exported",
    "write-private-snapshot": "haizen.app.snapshots:write_whole",
    "write-light-snapshot": "haizen.app.snapshots:write_light",
    "open-sagemaker-archive": "haizen.platforms.sagemaker.archive:open_archive",
    "compile-for-dlr": "haizen.platforms.greengrass.resources:compile_for_dlr",
    "compile-for-neo": "haizen.platforms.sagemaker.compiling:write_artifact",
}

# A pipeline's `Node` names the function that makes its `Launch`.
BUILT_IN["step_preparers"] = {
    "script": "haizen.runtime.pipelines.planning:prepare_script",
    "konduit-script": "haizen.platforms.konduit.translation:prepare_script",
    "torchserve-function": "haizen.platforms.torchserve.workflow:prepare_function",
    "torchserve-model": "haizen.platforms.torchserve.workflow:prepare_model",
}

# A layout is the format of a batch job's input and output. Stored jobs hold these names.
BUILT_IN["job_layouts"] = {
    "native": "haizen.server.jobs.batch.native:NativeLayout",
    "sagemaker": "haizen.platforms.sagemaker.worker.transform:TransformLayout",
    "vertex": "haizen.platforms.vertex.worker.batch:VertexLayout",
}

# Each key is a file that may lie beside a folder's numbered versions, and its function reads that file.
BUILT_IN["folder_configs"] = {"config.pbtxt": "haizen.protocols.open_inference.front.model_config:read"}

# Each command is a module. Its summary and examples are in `cli.commands`.
BUILT_IN["commands"] = {
    "batch": "haizen.cli.batch",
    "bench": "haizen.cli.bench",
    "compile": "haizen.cli.compile",
    "deploy": "haizen.cli.deploy",
    "edge": "haizen.cli.edge",
    "export": "haizen.cli.export",
    "fleet": "haizen.cli.fleet",
    "image": "haizen.cli.image",
    "inspect": "haizen.cli.inspect",
    "jobs": "haizen.cli.jobs",
    "keys": "haizen.cli.keys",
    "kubernetes": "haizen.cli.kubernetes",
    "list": "haizen.cli.list",
    "logs": "haizen.cli.logs",
    "predict": "haizen.cli.predict",
    "rollback": "haizen.cli.rollback",
    "run": "haizen.cli.run",
    "serve": "haizen.cli.serve",
    "torchserve": "haizen.cli.torchserve",
    "traffic": "haizen.cli.traffic",
    "undeploy": "haizen.cli.undeploy",
}

# Each key is a URL scheme, and its module reaches the buckets of that service.
BUILT_IN["bucket_services"] = {"gs": "haizen.artifacts.remote.gcs", "s3": "haizen.artifacts.remote.s3"}
