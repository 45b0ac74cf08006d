"""What SageMaker's code in the front and in the workers shares."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from haizen.core.predictor import Signature

CODEC = "sagemaker"
ONLY_VARIANT = "AllTraffic"
ATTRIBUTES = b"x-amzn-sagemaker-custom-attributes"
TRANSFORM_LABEL = "sagemaker.transform"  # This label of a job holds the request that created it.
PARAMETERS_KEY = "execution_parameters"  # This is a key of a description's schemas.


class Archive(Struct, frozen=True):
    """An unpacked model.tar.gz. "other" is a TorchServe model, a pipeline or a model with no handler."""

    kind: Literal["tensorflow", "toolkit", "other"]
    origin: str
    folder: str
    script: str = ""
    packages: str | None = None
    models: dict[str, dict[int, str]] = {}  # Each SavedModel's folders by version, the default model first.


class ModelServer(Struct, frozen=True):
    """Where a TensorFlow handler finds its model."""

    rest_port: int
    grpc_port: int
    default_model: str
    is_multi_model: bool


def reads_several_records(signature: Signature) -> bool:
    """Whether a model can read several records from one body. Others would see one long record."""
    return signature.takes in ("tensors", "rows", "request")


def custom_attributes(raw: str) -> dict[str, str]:
    pairs = (each.partition("=") for each in raw.split(","))
    return {name.strip(): value.strip() for name, _, value in pairs}


class _S3Source(Struct, rename="pascal"):
    s3_uri: str
    s3_data_type: Literal["S3Prefix", "ManifestFile"] = "S3Prefix"


class _DataSource(Struct, rename="pascal"):
    s3_data_source: _S3Source


class _Input(Struct, rename="pascal"):
    data_source: _DataSource
    content_type: str = ""
    compression_type: Literal["None", "Gzip"] = "None"
    split_type: Literal["None", "Line"] = "None"


class _Output(Struct, rename="pascal"):
    s3_output_path: str
    accept: str = ""
    assemble_with: Literal["None", "Line"] = "None"


class Transform(Struct, rename="pascal"):
    """What haizen reads of a CreateTransformJob."""

    model_name: str
    transform_input: _Input
    transform_output: _Output
    batch_strategy: Literal["SingleRecord", "MultiRecord"] | None = None
    max_payload_mb: Annotated[int, Meta(ge=0, le=100)] = field(default=6, name="MaxPayloadInMB")
    environment: dict[str, str] = {}
    data_processing: dict[str, str] = {}
