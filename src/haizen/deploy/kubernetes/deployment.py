"""A Deployment of servers, with its Service, its disruption budget and its autoscaler."""

from collections.abc import Sequence

from haizen.deploy.kubernetes import pods
from haizen.deploy.kubernetes.pods import Json, resource
from haizen.deploy.kubernetes.workload import Workload

SERVER = "server"
CPU_PERCENT = 70
_PULL_SECONDS = 600


def manifests(workload: Workload, env: Sequence[Json] = ()) -> list[Json]:
    labels, replicas = pods.labels(workload, SERVER), workload.replicas
    selector, scales = {"matchLabels": labels}, replicas.most > replicas.least
    deployment = {
        # With an autoscaler the count is left out, or each `kubectl apply` would reset it.
        "replicas": None if scales else replicas.least,
        "selector": selector,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}},
        "progressDeadlineSeconds": _PULL_SECONDS + workload.startup_seconds,
        "template": {"metadata": {"labels": labels}, "spec": _pod(workload, selector, env)},
    }
    ports = [
        {"name": name, "port": port, "targetPort": name} for name, port in pods.ports_of(workload).items()
    ]
    budget = {"selector": selector, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return [
        resource(workload, "apps/v1", "Deployment", pods.without_empty(deployment)),
        resource(workload, "v1", "Service", {"selector": labels, "ports": ports}),
        resource(workload, "policy/v1", "PodDisruptionBudget", budget),
        *[_autoscaler(workload)] * scales,
    ]


def _pod(workload: Workload, selector: Json, env: Sequence[Json]) -> Json:
    words = [pods.literal(word) for word in workload.serving.words]
    server = pods.server_container(workload, "haizen", workload.name, words, env)
    server["lifecycle"] = pods.PAUSE
    volumes = pods.server_volumes(workload)
    # The server joins Ray as a node, whose object store needs more than a container's 64 MB of /dev/shm.
    if workload.serving.uses_ray:
        volumes += [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
        server["volumeMounts"] += [{"name": "shm", "mountPath": "/dev/shm"}]
    apart = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    return {
        "containers": [server],
        "volumes": volumes,
        "terminationGracePeriodSeconds": pods.grace_seconds(workload),
        "topologySpreadConstraints": [apart | {"labelSelector": selector}],
        **pods.pod_settings(workload),
    }


def _autoscaler(workload: Workload) -> Json:
    """Scales by CPU use. Compiling does not trigger it, since a pod that compiles is not yet ready."""
    cpu = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": CPU_PERCENT}}
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": workload.name},
        "minReplicas": workload.replicas.least,
        "maxReplicas": workload.replicas.most,
        "metrics": [{"type": "Resource", "resource": cpu}],
    }
    return resource(workload, "autoscaling/v2", "HorizontalPodAutoscaler", spec)
