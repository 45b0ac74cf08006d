"""A KServe ServingRuntime, and an InferenceService that uses it."""

import re
from pathlib import PurePosixPath
from urllib.parse import unquote

from haizen.artifacts.kinds import YAML_SUFFIXES, split_python_source
from haizen.core.errors import SetupError
from haizen.deploy.kubernetes import pods
from haizen.deploy.kubernetes.deployment import CPU_PERCENT
from haizen.deploy.kubernetes.pods import Json, resource
from haizen.deploy.kubernetes.workload import MAX_NAME, Workload, check_name

_FORMAT = "haizen"
_SERVICE_SUFFIX = "-predictor"
_DOWNLOADS = "/mnt/models"
# Files with these suffixes must be named. haizen finds any other model in the download folder by itself.
_NAMED_FILES = (".py", ".mar", ".war", *YAML_SUFFIXES)


def manifests(workload: Workload) -> list[Json]:
    serving = workload.serving
    check_name(workload.name, MAX_NAME - len(_SERVICE_SUFFIX))
    if len(serving.sources) > 1:
        raise SetupError(f"an InferenceService has one model; got {len(serving.sources)} sources")
    if workload.tls_secret or serving.uses_ray:
        raise SetupError(f"{'--ray' if serving.uses_ray else '--tls-secret'} cannot be used under KServe")
    uri, path = _storage(serving.sources[0]) if serving.sources else (None, "")
    words = [
        "{{.Name}}=" + _literal(path) if each in serving.sources else _literal(each) for each in serving.words
    ]
    server = pods.server_container(workload, "kserve-container", workload.name + _SERVICE_SUFFIX, words)
    del server["ports"][0]["name"]  # Knative has its own names for ports.
    runtime = {
        "supportedModelFormats": [{"name": _FORMAT, "autoSelect": False}],
        "protocolVersions": ["v1", "v2"],
        "containers": [server],
        "volumes": pods.server_volumes(workload),
    }
    # Fields that Knative refuses go in the InferenceService, so that a serverless one can share the runtime.
    model = {
        "modelFormat": {"name": _FORMAT},
        "runtime": workload.name,
        "storageUri": uri,
        "lifecycle": pods.PAUSE,
    }
    predictor = {
        "model": pods.without_empty(model),
        "minReplicas": workload.replicas.least,
        "maxReplicas": workload.replicas.most,
        "scaleMetric": "cpu",
        "scaleTarget": CPU_PERCENT,
        "terminationGracePeriodSeconds": pods.grace_seconds(workload),
        **pods.pod_settings(workload),
    }
    service = resource(workload, "serving.kserve.io/v1beta1", "InferenceService", {"predictor": predictor})
    # Newer KServe releases call this mode Standard, and still accept the old name.
    service["metadata"]["annotations"] = {"serving.kserve.io/deploymentMode": "RawDeployment"}
    return [resource(workload, "serving.kserve.io/v1alpha1", "ServingRuntime", runtime), service]


def _literal(text: str) -> str:
    """Escapes an argument for KServe, which reads the whole container as a Go template."""
    return pods.literal(text).replace("{{", "{{`{{`}}")


def _storage(named_source: str) -> tuple[str, str]:
    """Returns the URI that KServe downloads, and the model's path after the download."""
    source = re.sub(r"^[\w.-]+=", "", named_source)
    if re.match(r"hf:(?!//)", source):
        return f"hf://{source.removeprefix('hf:').replace('@', ':')}", _DOWNLOADS
    if "://" not in source:
        raise SetupError(f"KServe downloads its model, so give a URL or no source at all; got {source!r}")
    if "#" in source:
        raise SetupError("KServe downloads the model, and would not check what follows # in its URL")
    uri, function = split_python_source(source) or (source, "")
    if not uri.lower().endswith(_NAMED_FILES):
        return uri, _DOWNLOADS
    if uri.startswith("pvc://"):
        raise SetupError(f"KServe mounts a volume's path as {_DOWNLOADS}, so give a folder; got {uri!r}")
    name = PurePosixPath(unquote(uri) if uri.startswith("http") else uri).name
    return uri, f"{_DOWNLOADS}/{name}{':' * bool(function)}{function}"
