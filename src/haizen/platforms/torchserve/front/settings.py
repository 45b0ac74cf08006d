"""The keys of config.properties that are acted on, with TorchServe's defaults."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from haizen.platforms.torchserve.archive import Count
from haizen.platforms.torchserve.messages import Envelope

MAX_WORKERS = 1024

_Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
Workers = Annotated[int, Meta(le=MAX_WORKERS)]


class Settings(Struct, frozen=True):
    inference_address: str = "http://127.0.0.1:8080"
    management_address: str = "http://127.0.0.1:8081"
    metrics_address: str = "http://127.0.0.1:8082"
    grpc_inference_address: str = "127.0.0.1"
    grpc_inference_port: _Port = 7070
    grpc_management_address: str = "127.0.0.1"
    grpc_management_port: _Port = 7071
    enable_grpc_ssl: bool = False
    private_key_file: str = ""
    certificate_file: str = ""
    cors_allowed_origin: str = ""
    cors_allowed_methods: str = ""
    cors_allowed_headers: str = ""
    haizen_allowed_hosts: str = ""

    model_store: str = ""
    workflow_store: str = ""
    load_models: str = ""
    allowed_urls: str = ""
    default_workers_per_model: Workers = 0
    default_response_timeout: _Positive = 120
    default_startup_timeout: _Positive = 120
    unregister_model_timeout: _Positive = 120
    job_queue_size: _Positive = 100
    max_request_size: _Positive = 6_553_500
    max_response_size: _Positive = 6_553_500
    number_of_gpu: Annotated[int, Meta(ge=0)] | None = None

    default_service_handler: str = ""
    service_envelope: Envelope | None = None
    decode_input_request: bool = True
    limit_max_image_pixels: bool = True
    install_py_dep_per_model: bool = False
    blacklist_env_vars: str = ""

    disable_token_authorization: bool = False
    token_expiration_min: Annotated[float, Meta(gt=0, le=1e9)] = 60
    enable_model_api: bool = False

    enable_metrics_api: bool = True
    metrics_mode: Literal["log", "prometheus"] = "log"
    metrics_config: str = ""
    model_metrics_auto_detect: bool = False
    disable_system_metrics: bool = False

    enable_envvars_config: bool = False
    use_env_allowed_urls: bool = False


class ModelSettings(Struct, frozen=True, rename="camel", omit_defaults=True):
    """One version's entry in `models` or in `model_snapshot`. A count of 0 or less counts as unset."""

    default_version: bool | None = None
    mar_name: str = ""
    min_workers: Workers | None = None
    max_workers: Count | None = None
    batch_size: Count = 0
    max_batch_delay: Count = 0
    response_timeout: Count = 0
    startup_timeout: Count = 0
    handler: str = ""  # Only snapshots have this, for a handler named at registration.


ByNameAndVersion = dict[str, dict[str, ModelSettings]]
