"""The commands. Each is a module of this package with `add_arguments(parser)` and `run(arguments)`."""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    examples: tuple[str, ...]  # Each example is the text that follows `haizen NAME`.


def _command(summary: str, *examples: str) -> Command:
    return Command(summary, examples)


_MODEL = "hf:timm/resnet50.a1_in1k"

GROUPS = {
    "run a model": {
        "serve": _command(
            "serve models over HTTP and gRPC", _MODEL, "mood=model.py --port 9000", "--config haizen.yaml"
        ),
        "inspect": _command(
            "say what a source would be served as, or why it is refused, without fetching its weights",
            "hf:sentence-transformers/all-MiniLM-L6-v2",
            "model.onnx --task classify-image --labels labels.txt --preprocess imagenet",
        ),
        "predict": _command(
            "print a model's answer for each file, one JSON line each",
            f"{_MODEL} cat.jpg --top-k 1",
            "http://localhost:8080 cat.jpg",
        ),
        "batch": _command(
            "answer every record of a folder, a glob, JSON Lines, CSV or a video",
            f"{_MODEL} photos/ -o answers.jsonl",
            "mood texts.jsonl -o moods.jsonl --on-server",
        ),
    },
    "optimise a model": {
        "compile": _command(
            "build a bundle and print the report", f"{_MODEL} --samples photos/ -o resnet.haizen"
        ),
        "bench": _command("measure a model's latency and throughput", "http://localhost:8080 cat.jpg -c 8"),
        "export": _command(
            "write a build that a server here learnt from its traffic as a bundle", "photos -o photos.haizen"
        ),
    },
    "manage a running server": {
        "deploy": _command(
            "add a version to an endpoint", "mood=model.py --weight 10", "--config haizen.yaml"
        ),
        "list": _command("show the endpoints, or all versions of one", "", "mood"),
        "traffic": _command("split an endpoint's traffic between its versions", "mood 1=90 2=10"),
        "rollback": _command("give an endpoint's traffic back to an earlier version", "mood", "mood --to 1"),
        "undeploy": _command(
            "remove an endpoint, or one version that has no traffic", "mood --version 2", "mood"
        ),
        "logs": _command("print an endpoint's latest log lines", "mood -n 20"),
        "jobs": _command("list, cancel, resume or delete batch jobs", ""),
        "keys": _command(
            "create, list and revoke keys", "create web --endpoint mood --expires 30d", "revoke web"
        ),
    },
    "run somewhere else": {
        "image": _command(
            "write a container's build context, for Kubernetes, SageMaker or Vertex AI",
            "mood=model.py -o mood-image",
        ),
        "kubernetes": _command(
            "write manifests: a Deployment, a KServe runtime or a KubeRay cluster",
            "--image registry.example.com/mood:1 -o mood.yaml",
        ),
        "edge": _command(
            "run models and functions on a device, over MQTT", "group.yaml --check", "group.yaml"
        ),
        "fleet": _command(
            "publish a group or a model to many devices, and show their state",
            "key fleet.key",
            "status group.yaml",
        ),
    },
    "stand in for another tool": {
        "torchserve": _command(
            "act as the torchserve command, with its flags, ports and files",
            "--start --model-store store/ --models all",
            "--stop",
        ),
        "run": _command("run a script with the shims (ts, rebel, dlr, konduit) importable", "script.py"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
