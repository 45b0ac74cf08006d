"""`haizen kubernetes`: its manifests against the schemas, and their containers as real processes."""

import ast
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from kubelet import NAMESPACE, environment_of, expanded, running
from managed import model
from models import doubler
from support import free_port, library, message_of, succeed, wait_until

from haizen.cli.main import main

IMAGE = "example.com:5000/team/photo_app:1.2"
OLDEST_KUBERNETES = "1.27"
EVERY_FLAG = [
    "photos=s3://bucket/photos.haizen", "--namespace", NAMESPACE, "--replicas", 3, "--max-replicas", 9,
    "--cpus", 4, "--memory", "1.5Gi", "--gpus", 1, "--secret", "a.b", "--shared-state", "--env-from", "aws",
    "--service-account", "reader", "--grpc-port", 8081, "--allow-host", "photos.example.com",
]  # fmt: skip
ODD_TEXT = "$(HAIZEN_API_KEY) $$ $HOME {{.Name}} '\"\\ #: é\n- y"
WAITING_MODEL = """
    import os, pathlib, time

    def wait_for(name):
        while not pathlib.Path("/tmp", name).exists():
            time.sleep(0.02)

    wait_for("loaded")

    def predict(x: int):
        if x:
            pathlib.Path("/tmp/taken").touch()
            wait_for("answered")
        return [os.getuid(), *map(os.environ.get, ("ODD", "HF_TOKEN", "HAIZEN_API_KEY"))]
"""


@pytest.fixture
def command(monkeypatch, capsys):
    """In this process, since the tables below would start fifty. Gives its exit and its output."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["haizen", "kubernetes", "--image", IMAGE, *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr()

    return run


@pytest.fixture
def written(command):
    def run(*words):
        status, output = command(*words)
        assert status == 0, output.err
        return list(yaml.safe_load_all(output.out))

    return run


def only(kind, manifests):
    (found,) = [each for each in manifests if each["kind"] == kind]
    return found


def ray_templates(cluster):
    return [
        each["template"] for each in (cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"])
    ]


def kserve_pod(manifests):
    """As KServe's controller merges the two, and fills in the template."""
    runtime, service = only("ServingRuntime", manifests)["spec"], only("InferenceService", manifests)
    predictor = dict(service["spec"]["predictor"])
    own = predictor.pop("model")
    assert own["runtime"] == only("ServingRuntime", manifests)["metadata"]["name"]
    assert own["modelFormat"]["name"] == runtime["supportedModelFormats"][0]["name"]
    (container,) = runtime["containers"]
    actions = {".Name": service["metadata"]["name"], "`{{`": "{{"}
    args = [re.sub(r"\{\{(.*?)\}\}", lambda action: actions[action[1]], each) for each in container["args"]]
    pod = {name: value for name, value in predictor.items() if not re.match("m..Replicas|scale", name)}
    merged = container | {"args": args, "lifecycle": own["lifecycle"]}
    return pod | {"containers": [merged], "volumes": runtime["volumes"]}


def pods_in(manifests):
    for each in manifests:
        match each["kind"]:
            case "Deployment":
                yield each["spec"]["template"]["spec"]
            case "RayCluster":
                yield from (template["spec"] for template in ray_templates(each))
            case "InferenceService":
                yield kserve_pod(manifests)


@pytest.mark.parametrize(
    "words",
    [
        [*EVERY_FLAG, "--tls-secret", "tls"],
        [*EVERY_FLAG, "--kind", "kserve"],
        [*EVERY_FLAG, "--kind", "kuberay", "--nodes", 0, "--max-nodes", 5],
    ],
    ids=["deployment", "kserve", "kuberay"],
)
def test_kubernetes_own_schemas_take_them_and_no_pod_has_privileges(written, words):
    schemas, manifests = library("kubernetes_validate").utils, written(*words)
    pods = list(pods_in(manifests))
    built_in = [each for each in manifests if not each["apiVersion"].startswith(("ray.io", "serving.kserve"))]
    for each in built_in + [{"apiVersion": "v1", "kind": "Pod", "spec": pod} for pod in pods]:
        for version in (OLDEST_KUBERNETES, schemas.latest_version()):
            assert version.startswith(schemas.validate(each, version, strict=True))
    with pytest.raises(schemas.ValidationError):
        schemas.validate({"apiVersion": "v1", "kind": "Pod", "spec": pods[0] | {"volume": []}}, "1.30", True)
    assert {each["metadata"]["namespace"] for each in manifests} == {NAMESPACE}
    for pod in pods:
        (container,) = pod["containers"]
        assert pod["securityContext"]["runAsUser"] == 10001
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert container["resources"]["limits"] == container["resources"]["requests"]
        assert {each["name"] for each in container["volumeMounts"]} == {
            each["name"] for each in pod["volumes"]
        }


@pytest.mark.slow
def test_kserves_own_models_have_every_field(written, tmp_path):
    """They are read and not imported, which would need all of KServe's dependencies."""
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path, "kserve==0.21.0"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    fields = {}
    for path in (tmp_path / "kserve/models").glob("v1*.py"):
        for class_ in (each for each in ast.parse(path.read_text()).body if isinstance(each, ast.ClassDef)):
            found = {
                e.targets[0].id: ast.literal_eval(e.value) for e in class_.body if isinstance(e, ast.Assign)
            }
            fields[class_.name] = {
                key: found["openapi_types"][n] for n, key in found["attribute_map"].items()
            }

    def check(value, kind):
        """Kubernetes' own types are the other test's."""
        if item := re.fullmatch(r"list\[(\w+)\]", kind):
            assert isinstance(value, list)
            return sum(check(each, item[1]) for each in value)
        if kind in fields:
            assert value.keys() <= fields[kind].keys(), kind
            return 1 + sum(check(each, fields[kind][key]) for key, each in value.items())
        assert type(value).__name__ == ("dict" if kind.startswith("V1") else kind)
        return 0

    runtime, service = written(*EVERY_FLAG, "--kind", "kserve")
    assert (check(runtime, "V1alpha1ServingRuntime"), check(service, "V1beta1InferenceService")) == (3, 5)


def test_a_deployments_pod_starts_answers_and_drains(tmp_path):
    context, root, file = tmp_path / "context", tmp_path / "root", tmp_path / "manifests.yaml"
    succeed("image", model(tmp_path / "m", WAITING_MODEL), "-o", context)
    tls = {name: tmp_path / name for name in ("tls.crt", "tls.key")}
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=photos"
    subprocess.run([*words.split(), "-out", tls["tls.crt"], "-keyout", tls["tls.key"]], check=True)
    said = succeed(
        *("kubernetes", "--image", IMAGE, "--port", free_port(), "--env", f"ODD={ODD_TEXT}", "-o", file),
        *("--allow-host", "photos.example.com", "--tls-secret", "tls", "--env-from", "hub", "--timeout", 200),
    ).stderr
    assert "the Secret photo-app, with HAIZEN_API_KEY" in said
    secrets = {
        "photo-app": {"HAIZEN_API_KEY": "sesame"},
        "hub": {"HF_TOKEN": "t"},
        "tls": {name: path.read_text() for name, path in tls.items()},
    }
    (spec,) = pods_in(manifests := list(yaml.safe_load_all(file.read_text())))
    (container,) = spec["containers"]
    assert only("Service", manifests)["spec"]["ports"][0]["targetPort"] == container["ports"][0]["name"]
    program, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert (program, spec["terminationGracePeriodSeconds"] - int(pause)) == ("sleep", 210)

    with running(spec, container, root, context, secrets) as pod, ThreadPoolExecutor() as clients:
        assert not pod.passes("startupProbe")
        assert not pod.passes("readinessProbe")
        (root / "tmp/loaded").touch()
        wait_until(lambda: pod.passes("startupProbe"), 120, lasts=True)
        assert pod.passes("readinessProbe")
        expected = [10001, ODD_TEXT, "t", None]
        for host in ("photo-app", f"photo-app.{NAMESPACE}.svc.cluster.local:8080", "photos.example.com"):
            assert pod.post("/predict", 0, host, "sesame").json() == expected
        assert "--allow-host" in message_of(pod.post("/predict", 0, "other.example.com", "sesame"), 403)
        assert "needs the server's key" in message_of(pod.post("/predict", 0, "photo-app"), 401)

        in_flight = clients.submit(pod.post, "/predict", 1, "photo-app", "sesame")
        wait_until((root / "tmp/taken").exists)
        pod.process.terminate()
        wait_until(lambda: not pod.passes("readinessProbe"))
        (root / "tmp/answered").touch()
        assert in_flight.result().json() == expected
        assert pod.process.wait(60) == 0


def test_kserves_pod_serves_what_was_downloaded_under_the_services_name(written, tmp_path):
    context, root = tmp_path / "context", tmp_path / "root"
    succeed("image", "-o", context, "--extra", "ray")
    assert "ln -s /opt/haizen/venv/bin/ray /usr/local/bin/ray" in (context / "Dockerfile").read_text()
    manifests = written(
        *("--kind", "kserve", "twice=gs://bucket/double", "--no-require-keys", "--port", free_port()),
        *("--env", f"ODD={ODD_TEXT}"),
    )
    assert (
        only("InferenceService", manifests)["spec"]["predictor"]["model"]["storageUri"]
        == "gs://bucket/double"
    )
    (container,) = (spec := kserve_pod(manifests))["containers"]
    assert expanded(container["args"][-1], {}) == f"ODD={ODD_TEXT}"
    doubler(root / "mnt/models/model.onnx")
    with running(spec, container, root, context, {}) as pod:
        wait_until(lambda: pod.passes("startupProbe"), 120, lasts=True)
        host, tensor = (
            "twice-shop.example.com",
            {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]},
        )
        assert pod.post("/v1/models/twice:predict", {"instances": [[1, 2]]}, host).json() == {
            "predictions": [[2, 4]]
        }
        assert pod.post("/v2/models/twice/infer", {"inputs": [tensor]}, host).json()["outputs"][0][
            "data"
        ] == [2, 4]
        assert "the server has none" in message_of(pod.post("/api/v1/keys", {"name": "k"}, host), 403)


@pytest.mark.parametrize(
    ("source", "uri", "served"),
    [
        ("hf:timm/resnet50.a1_in1k@main", "hf://timm/resnet50.a1_in1k:main", "resnet50-a1-in1k=/mnt/models"),
        ("m=s3://b/a=1/model.tar.gz", "s3://b/a=1/model.tar.gz", "m=/mnt/models"),
        ("s3://b/resnet.mar", "s3://b/resnet.mar", "resnet=/mnt/models/resnet.mar"),
        ("m=https://example.com/a%20b.py:f", "https://example.com/a%20b.py", "m=/mnt/models/a b.py:f"),
        ("pvc://models/mood", "pvc://models/mood", "mood=/mnt/models"),
        (None, None, "--require-keys"),
    ],
)
def test_a_source_becomes_kserves_storage_uri(written, source, uri, served):
    manifests = written("--kind", "kserve", *filter(None, [source]))
    (container,) = kserve_pod(manifests)["containers"]
    assert only("InferenceService", manifests)["spec"]["predictor"]["model"].get("storageUri") == uri
    assert (container["args"][-1], "command" in container) == (served, bool(source))


def test_fronts_find_their_ray_cluster_and_only_they_hold_the_keys(written):
    manifests = written(*EVERY_FLAG, "--kind", "kuberay")
    cluster, fronts = only("RayCluster", manifests), only("Deployment", manifests)["spec"]["template"]
    head, worker, front = (pod["containers"][0] for pod in pods_in(manifests))
    address = f"{cluster['metadata']['name']}-head-svc:{head['ports'][0]['containerPort']}"
    assert {f"--ray={address}", "--resource=GPU=1"} <= set(front["args"])
    assert [each["resources"]["limits"].get("nvidia.com/gpu") for each in (head, worker, front)] == [
        None,
        "1",
        None,
    ]
    port = cluster["spec"]["workerGroupSpecs"][0]["rayStartParams"]["node-manager-port"]
    assert worker["livenessProbe"]["tcpSocket"] == {"port": int(port)}

    ours = {"HAIZEN_API_KEY": "k", "HAIZEN_STATE": "s", "RAY_AUTH_TOKEN": "r"}
    secrets = {"a.b": ours, "aws": {"AWS_SECRET_ACCESS_KEY": "a"}}
    held = [set(environment_of(each, secrets).values()) & {*"ksra"} for each in (head, worker, front)]
    assert held == [{"r"}, {"r", "a"}, {*"ksra"}]

    def chosen_by(labels):
        return [
            labels.items() <= each["metadata"]["labels"].items() for each in (*ray_templates(cluster), fronts)
        ]

    among_them, for_clients = (each["spec"] for each in manifests if each["kind"] == "NetworkPolicy")
    assert among_them["ingress"] == [{"from": [{"podSelector": among_them["podSelector"]}]}]
    assert chosen_by(among_them["podSelector"]["matchLabels"]) == [True, True, True]
    assert for_clients["ingress"] == [{"ports": [{"port": 8080}, {"port": 8081}]}]
    for labels in (
        for_clients["podSelector"]["matchLabels"],
        only("Service", manifests)["spec"]["selector"],
        only("PodDisruptionBudget", manifests)["spec"]["selector"]["matchLabels"],
    ):
        assert chosen_by(labels) == [False, False, True]


def test_the_autoscaler_alone_counts_the_replicas(written):
    scaled, fixed = written("--replicas", 3), written("--replicas", 3, "--max-replicas", 3)
    scaler = only("HorizontalPodAutoscaler", scaled)["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"], scaler["scaleTargetRef"]["name"]) == (
        3,
        12,
        "photo-app",
    )
    assert "replicas" not in only("Deployment", scaled)["spec"]
    assert [each["kind"] for each in fixed] == ["Deployment", "Service", "PodDisruptionBudget"]
    assert only("Deployment", fixed)["spec"]["replicas"] == 3


def test_names_that_kubernetes_would_read_as_booleans_or_numbers_are_quoted(command):
    _, output = command("--name", "y", "--namespace", "1e3", "--secret", "0o7", "--service-account", "no")
    for line in ('name: "y"', 'namespace: "1e3"', 'name: "0o7"'):
        assert f" {line}\n" in output.out
    assert (
        yaml.safe_load(output.out.partition("---")[0])["spec"]["template"]["spec"]["serviceAccountName"]
        == "no"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--name Photos", "'Photos' cannot name a service"),
        ("--name=", "'' cannot name a service"),
        ("9=s3://b/m", "--name gives another"),
        (f"--name {'a' * 64}", "up to 63"),
        (f"--name {'a' * 54} --kind kserve", "up to 53"),
        (f"--name {'a' * 54} --kind kuberay", "up to 53"),
        ("--namespace a.b", "cannot name a namespace"),
        ("--env-from a..b", "cannot name a Secret"),
        ("--image https://example.com/a", "is not an image's name"),
        ("--memory 512m", "as in 512Mi"),
        ("--replicas 3 --max-replicas 2", "--max-replicas 2 is under --replicas 3"),
        ("--nodes 3", "settings of --kind kuberay"),
        ("model.onnx", "`haizen image` puts a model into the image"),
        ("hf:a/b --samples photos/", "cannot read 'photos/'"),
        ("--config haizen.yaml", "cannot read 'haizen.yaml'"),
        ("--capture /var/capture", "only under /tmp"),
        ("--port 80", "1024 or higher"),
        ("--grpc-port 8080", "ports must differ"),
        ("--host 127.0.0.1", "--host is not for a pod"),
        ("--timeout soon", "expected a number"),
        ("--min-workers 3 --max-workers 2", "is under --min-workers"),
        ("--replica 3", "unrecognized arguments: --replica"),
        ("a=s3://b/1 a=s3://b/2", "two models are named 'a'"),
        ("--env A=\udcff", "only UTF-8"),
        ("--state postgresql://me:hunter2@db/haizen", "use --shared-state"),
        ("--env HF_TOKEN=hunter2", "--env HF_TOKEN would stand in the manifest"),
        ("--otlp-endpoint http://me:hunter2@collector:4318", "would stand in the manifest"),
        ("https://example.com/m.onnx?X-Amz-Signature=hunter2", "would stand in the manifest"),
        ("--kind kuberay --ray other:6379", "a Ray cluster of its own"),
        ("--kind kserve s3://b/one s3://b/two", "has one model"),
        ("--kind kserve /models/m.onnx", "give a URL"),
        ("--kind kserve https://example.com/m.onnx#sha256=00", "would not check"),
        ("-o /no/such/folder/m.yaml", "cannot write /no/such/folder/m.yaml"),
    ],
)
def test_what_could_not_work_in_a_pod_is_refused(command, words, cause):
    status, output = command(*words.split())
    assert status != 0
    assert cause in (line := f"{status} {output.err}")
    assert (output.out, "hunter2" in line) == ("", False)
