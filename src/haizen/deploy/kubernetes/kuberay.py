"""A KubeRay cluster that runs the workers, and a Deployment of fronts that serve on it."""

from dataclasses import replace

from haizen.core.errors import SetupError
from haizen.deploy.kubernetes import deployment, pods
from haizen.deploy.kubernetes.pods import Json, resource
from haizen.deploy.kubernetes.workload import MAX_NAME, Size, Workload, check_name

_HEAD_PORT, _NODE_PORT = 6379, 6380
_LONGEST_SUFFIX = "-serve-svc"  # This is the longest suffix of the Services that KubeRay creates.
_HEAD = Size(1, "2Gi")
_NODE_STARTUP_SECONDS = 300


def manifests(workload: Workload) -> list[Json]:
    serving = workload.serving
    check_name(workload.name, MAX_NAME - len(_LONGEST_SUFFIX))
    if serving.uses_ray:
        raise SetupError("--kind kuberay makes a Ray cluster of its own; for another, leave --kind out")
    flags = [f"--ray={workload.name}-head-svc:{_HEAD_PORT}"]
    flags += ["--resource=GPU=1"] * (bool(workload.size.gpus) and not serving.reserves_gpus)
    joining = replace(serving, words=(*flags, *serving.words), uses_ray=True)
    # A front runs on one core, and is scaled by that core's load. It needs the full memory to compile.
    fronts = replace(workload, serving=joining, size=Size(1, workload.size.memory))
    return [_cluster(workload), *_fences(workload), *deployment.manifests(fronts, _ray_env(workload))]


def _ray_env(workload: Workload) -> list[Json]:
    """Turns on Ray's token authentication, since Ray runs any code for whoever can connect."""
    return [
        {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"},
        {"name": "RAY_AUTH_MODE", "value": "token"},
        pods.from_the_secret(workload, "RAY_AUTH_TOKEN"),
    ]


def _cluster(workload: Workload) -> Json:
    nodes = workload.nodes
    head = {
        "rayStartParams": {"num-cpus": "0", "include-dashboard": "false", "disable-usage-stats": "true"},
        "template": _node(replace(workload, env_from=(), service_account=None), "head", _HEAD),
    }
    workers = {
        "groupName": "workers",
        "replicas": nodes.least,
        "minReplicas": nodes.least,
        "maxReplicas": nodes.most,
        "rayStartParams": {"node-manager-port": str(_NODE_PORT)},
        "template": _node(workload, "worker", workload.size),
    }
    spec: Json = {"headGroupSpec": head, "workerGroupSpecs": [workers]}
    if nodes.most > nodes.least:
        # The autoscaler runs beside the head, under an account that KubeRay makes for it.
        del spec["headGroupSpec"]["template"]["spec"]["automountServiceAccountToken"]
        options = {
            "env": _ray_env(workload),
            "securityContext": pods.UNPRIVILEGED,
            "volumeMounts": [pods.TMP_MOUNT],
        }
        spec |= {"enableInTreeAutoscaling": True, "autoscalerOptions": options}
    return resource(workload, "ray.io/v1", "RayCluster", spec)


def _node(workload: Workload, role: str, size: Size) -> Json:
    """Returns a Ray node's pod template. KubeRay supplies the command. We supply the probes, since KubeRay's
    own would need wget and Ray's dashboard.
    """
    name, port = ("gcs-server", _HEAD_PORT) if role == "head" else ("node-manager", _NODE_PORT)
    node = pods.container(workload, f"ray-{role}", size, _ray_env(workload))
    node["ports"] = [{"name": name, "containerPort": port}]
    node |= pods.probes({"tcpSocket": {"port": port}}, _NODE_STARTUP_SECONDS)
    spec = {"containers": [pods.without_empty(node)], "volumes": [pods.TMP_VOLUME]}
    return {
        "metadata": {"labels": pods.labels(workload, f"ray-{role}")},
        "spec": spec | pods.pod_settings(workload),
    }


def _fences(workload: Workload) -> list[Json]:
    """Returns network policies under which our pods reach each other, and others only the serving ports."""

    def policy(suffix: str, selector: Json, rule: Json) -> Json:
        spec = {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": [rule]}
        return resource(workload, "networking.k8s.io/v1", "NetworkPolicy", spec, suffix)

    ours = {"matchLabels": pods.labels(workload)}
    fronts = {"matchLabels": pods.labels(workload, deployment.SERVER)}
    return [
        policy("-ray", ours, {"from": [{"podSelector": ours}]}),
        policy("-clients", fronts, {"ports": [{"port": port} for port in pods.ports_of(workload).values()]}),
    ]
