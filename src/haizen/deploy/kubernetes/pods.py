"""The parts that every kind of manifest shares."""

import math
from collections.abc import Sequence
from typing import Any

from haizen.deploy.image import ENVIRONMENT, USER
from haizen.deploy.kubernetes.workload import Size, Workload

Json = dict[str, Any]

# A pod gets new requests until every proxy has heard that it is terminating. SIGTERM closes the port, so the
# signal is delayed for this long.
_PAUSE_SECONDS = 10
_EXIT_SECONDS = 10
_TLS_FOLDER = "/run/haizen/tls"
PAUSE = {"preStop": {"exec": {"command": ["sleep", str(_PAUSE_SECONDS)]}}}
UNPRIVILEGED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
TMP_VOLUME = {"name": "tmp", "emptyDir": dict[str, str]()}
TMP_MOUNT = {"name": "tmp", "mountPath": "/tmp"}


def labels(workload: Workload, component: str = "") -> dict[str, str]:
    """Returns our labels. They omit app.kubernetes.io/name, by which KubeRay selects its own pods."""
    given = {"part-of": "haizen", "instance": workload.name, "component": component}
    return {f"app.kubernetes.io/{name}": value for name, value in given.items() if value}


def resource(workload: Workload, api: str, kind: str, spec: Json, suffix: str = "") -> Json:
    metadata = {"name": workload.name + suffix, "namespace": workload.namespace, "labels": labels(workload)}
    return {"apiVersion": api, "kind": kind, "metadata": without_empty(metadata), "spec": spec}


def without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, [])}


def literal(text: str) -> str:
    """Escapes an argument for the kubelet, which expands $(NAME) and reads $$ as $."""
    return text.replace("$", "$$")


def from_the_secret(workload: Workload, key: str) -> Json:
    return {"name": key, "valueFrom": {"secretKeyRef": {"name": workload.secret, "key": key}}}


def pod_settings(workload: Workload) -> Json:
    settings = {
        "serviceAccountName": workload.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named ray would set RAY_PORT.
        "shareProcessNamespace": True,  # Process 1 then reaps the orphans of a killed worker.
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return without_empty(settings)


def grace_seconds(workload: Workload) -> int:
    return _PAUSE_SECONDS + math.ceil(workload.serving.drain_seconds) + _EXIT_SECONDS


def container(workload: Workload, name: str, size: Size, env: Sequence[Json]) -> Json:
    # haizen counts its cores by the CPU limit. Without one, it would tune itself for the whole node.
    amounts = {"cpu": str(size.cpus), "memory": size.memory}
    amounts |= {"nvidia.com/gpu": str(size.gpus)} if size.gpus else {}
    return {
        "name": name,
        "image": workload.image,
        "workingDir": "/tmp",
        "env": [*({"name": key, "value": value} for key, value in ENVIRONMENT.items()), *env],
        "envFrom": [{"secretRef": {"name": each}} for each in workload.env_from],
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": UNPRIVILEGED,
        "volumeMounts": [TMP_MOUNT],
    }


def probes(action: Json, startup_seconds: int, live_action: Json | None = None) -> Json:
    def probe(action: Json, period: int, failures: int) -> Json:
        return action | {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}

    return {
        "startupProbe": probe(action, 2, math.ceil(startup_seconds / 2)),
        "readinessProbe": probe(action, 5, 3),
        "livenessProbe": probe(live_action or action, 10, 6),
    }


def server_container(
    workload: Workload, name: str, service: str, words: Sequence[str], env: Sequence[Json] = ()
) -> Json:
    """Returns the container that runs `haizen serve`. The caller must have escaped `words`."""
    serving = workload.serving
    env = [*(from_the_secret(workload, key) for key in workload.secret_keys), *env]
    flags = ["--host=0.0.0.0", f"--port={serving.port}", *["--require-keys"] * serving.needs_keys]
    # --allow-host refuses every unlisted name, so the Service's are added. Probes use an IP address.
    if serving.lists_hosts:
        env += [{"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}]
        domains = ["", *(f".$(POD_NAMESPACE){end}" for end in ("", ".svc", ".svc.cluster.local"))]
        flags += [f"--allow-host={service}{domain}" for domain in domains]
    found = container(workload, name, workload.size, env)
    if workload.tls_secret:
        flags += [f"--tls-cert={_TLS_FOLDER}/tls.crt", f"--tls-key={_TLS_FOLDER}/tls.key"]
        found["volumeMounts"] += [{"name": "tls", "mountPath": _TLS_FOLDER, "readOnly": True}]

    def get(path: str) -> Json:
        scheme = "HTTPS" if workload.tls_secret else "HTTP"
        return {"httpGet": {"path": path, "port": serving.port, "scheme": scheme}}

    start = {
        "name": name,
        "image": workload.image,
        "command": ["haizen"] if serving.sources else None,  # The image's entry point names its own model.
        "args": ["serve", *flags, *words],
        "ports": [{"name": name, "containerPort": port} for name, port in ports_of(workload).items()],
    }
    checks = probes(get("/health/ready"), workload.startup_seconds, get("/health/live"))
    return without_empty(start | found | checks)


def server_volumes(workload: Workload) -> list[Json]:
    tls = {"name": "tls", "secret": {"secretName": workload.tls_secret, "defaultMode": 0o440}}
    return [TMP_VOLUME, tls] if workload.tls_secret else [TMP_VOLUME]


def ports_of(workload: Workload) -> dict[str, int]:
    """Names each port after its protocol, since a service mesh reads the protocol from the name."""
    serving = workload.serving
    names = ("https", "tls-grpc") if workload.tls_secret else ("http", "grpc")
    return {name: port for name, port in zip(names, (serving.port, serving.grpc_port), strict=True) if port}
