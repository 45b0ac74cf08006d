"""Greengrass's functions, unchanged, and its exported groups."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import yaml
from aws_support import pack
from edge_support import Agent, Listener, Mosquitto, error_in, write_group
from managed import need_namespaces
from models import LABELS, doubler
from mxnet_files import resnet
from safetensors.numpy import load_file
from support import ROOT, SHARED, error_line, need, succeed, wait_until

from haizen.artifacts.locate import locate

UTILS = """
import numpy as np

def transform_image(image):
    pixels = np.array(image.convert("RGB").resize((224, 224))) - [123.0, 117.0, 104.0]
    return (pixels / [58.395, 57.12, 57.375]).transpose(2, 0, 1)[None]
"""
# As a user with no rights, in a namespace that owns nothing of the real system.
AS_ANYONE = ("unshare", "--map-user=1234", "--map-group=1234")
# As in a container, where no further namespace can be made.
WITH_NO_NAMESPACES = (
    "unshare", "-r", "sh", "-c", 'cd /proc/sys/user; echo 0 > max_mnt_namespaces; exec "$0" "$@"',
)  # fmt: skip


def zipped(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Mosquitto(tmp_path_factory.mktemp("broker")) as running:
        yield running


@pytest.fixture
def client(broker):
    with Listener(broker) as listener:
        yield listener


def each_on_its_own_topic(functions):
    subscriptions = [{"topic": f"in/{name}", "to": name, "reply": f"out/{name}"} for name in functions]
    return {"functions": functions, "subscriptions": subscriptions}


@pytest.mark.slow
def test_the_tutorial(broker, client, photos, tmp_path):
    tutorial = SHARED / "tutorials" / "neo-greengrass.ja.txt"
    need(tutorial.exists(), "the tutorials in ../shared are not here")
    need_namespaces()
    code = re.search(r"(?s)# Copyright 2010-2018.*?ggc/var/log\.'\)", tutorial.read_text())[0]
    sdk = "import greengrass_common"  # The real one, which needs a core.
    zipped(
        tmp_path / "a/function.zip",
        {"inference.py": code, "utils.py": UTILS, "greengrasssdk/__init__.py": sdk},
    )
    labels = (ROOT / "src/haizen/tasks/common/classes/imagenet1k.txt").read_text().splitlines()
    # The tutorial's network is a ResNet-50. A ResNet-18 takes the same steps in a third of the time.
    weights = load_file(locate("hf:timm/resnet18.a1_in1k").path("model.safetensors"))
    zipped(
        tmp_path / "a/resnet50.zip", resnet(weights).files() | {"synset.txt": repr(dict(enumerate(labels)))}
    )
    (tmp_path / "a/frames").mkdir()
    shutil.copy(next(photo for photo in photos if photo.name.startswith("283")), tmp_path / "a/frames")
    function = {"code": "function.zip", "handler": "inference.handler", "pinned": True, "timeout": 10}
    group = write_group(
        tmp_path / "a",
        broker.url,
        functions={"classify": function | {"memory_mb": 1024, "models": {"/ml_model": "resnet50.zip"}}},
        cameras={"pi": {"source": "frames"}},
        subscriptions=[{"topic": "/resnet-50/test", "to": "classify"}],
    )
    with Agent(group).ready():
        client.send("/resnet-50/test", {"message": "Hello from AWS IoT console"})
        *progress, result = client.wait_for("/resnet-50/predictions", 3, seconds=300)
        assert not Path("/ml_model").exists()
    assert progress == [b"Taking a photo...", b"Start predicting..."]
    assert re.fullmatch(
        rb'Prediction Result: Inference result: "Persian cat" with probability 0\.\d+\.', result
    )


def test_both_forms_of_dlr(classifier, tmp_path):
    doubler(tmp_path / "doubler" / "model.onnx")
    pack(tmp_path / "neo.tar.gz", {"compiled.so": b"\x7fELF"})
    (tmp_path / "script.py").write_text(f"""
import numpy as np, pytest, dlr
from dlr.counter.phone_home import PhoneHome
PhoneHome.disable_feature()

later = dlr.DLRModel("doubler", "cpu", 0, use_default_dlr=True)
(output,) = later.run(np.array([1, 2]))
assert output.tolist() == later.run({{"x": [[1, 2]]}})[0].tolist() == [[2, 4]]
assert (later.get_input_names(), later.get_output_name(0)) == (["x"], "y")
assert later.get_input_dtype(0) == "float32"
assert later.get_input("x").tolist() == [[1, 2]]
with pytest.raises(ValueError, match="needs 2 elements"):
    later.run(np.ones(3))

early = dlr.DLRModel({str(classifier)!r}, {{"data": [1, 3, 40, 48]}}, [1, 8], "cpu")
data = np.random.rand(1, 3, 40, 48)
assert early.run({{"data": data.flatten()}}).shape == (1, 8)
assert (early.run({{"data": data.flatten()}}) == early.run(data)).all()
with pytest.raises(ValueError, match="needs"):
    early.run(data.transpose(0, 2, 3, 1))
with pytest.raises(ValueError, match="does not exist"):
    dlr.DLRModel("absent")
with pytest.raises(Exception, match="needs the original model"):
    dlr.DLRModel("neo.tar.gz")
""")
    succeed("run", "script.py", cwd=tmp_path)


def test_a_function_that_crashes_hangs_or_swells_affects_no_other(broker, client, tmp_path):
    code = """
        import os, time
        def handler(event, context):
            open(os.environ["CALLS"], "a").write(f"{event}\\n")
            if event == "crash":
                os.abort()
            if event == "raise":
                raise KeyError("lamp")
            held = b"x" * 200_000_000 if event == "swell" else None
            time.sleep(600 if event in ("hang", "swell") else 0)
            return os.getpid()
    """
    calls, common = tmp_path / "calls", {"code": "f.py", "pinned": True}
    functions = {
        "steady": common | {"env": {"CALLS": "/dev/null"}},
        "wild": common | {"env": {"CALLS": calls}, "timeout": 2},
        "fat": common | {"env": {"CALLS": calls}, "memory_mb": 100},
        "broken": {"code": "broken.py"},
        "stuck": {"code": "stuck.py", "pinned": True},
    }
    files = {
        "f.py": code,
        "broken.py": "import absent\ndef handler(): pass",
        "stuck.py": "import time\ntime.sleep(600)\ndef handler(): pass",
    }
    with Agent(
        write_group(tmp_path / "a", broker.url, files, **each_on_its_own_topic(functions))
    ).ready() as agent:
        client.send("in/stuck")
        steady = client.ask("in/steady", 0, "out/steady")
        assert "No module named 'absent'" in error_in(client.ask("in/broken", 0, "out/broken"))
        assert "KeyError: 'lamp'" in error_in(client.ask("in/wild", "raise", "out/wild"))
        assert "SIGABRT" in error_in(client.ask("in/wild", "crash", "out/wild"))
        assert "not valid JSON" in error_in(client.ask("in/wild", b"\xff", "out/wild"))
        assert "more than 100 MB" in error_in(client.ask("in/fat", "swell", "out/fat"))
        client.send("in/wild", "hang")
        assert client.ask("in/steady", 0, "out/steady") == steady
        assert "2 s (its timeout)" in error_in(json.loads(client.wait_for("out/wild", 4)[3]))
        assert client.ask("in/wild", 0, "out/wild") > 0
        assert 'f.py", line 8, in handler' in agent.log
    assert calls.read_text().split() == ["raise", "crash", "swell", "hang", "0"]  # None was run twice.


def test_functions_call_each_other_and_keep_shadows(broker, client, tmp_path):
    first = """
        import base64, json, os, greengrasssdk, camera
        data, functions = greengrasssdk.client("iot-data"), greengrasssdk.client("lambda")
        def function_handler(event, context):
            data.publish(topic="local/x", payload=b"\\xff", qos=0)
            data.publish(topic="loud", payload="é")
            data.publish(topic="unheard", payload="")
            given = base64.b64encode(b'{"custom": {"subject": "mine"}}')
            arn = "arn:aws:lambda:us-east-1:1:function:second:3"
            called = functions.invoke(FunctionName=arn, Payload=b"ab", ClientContext=given)
            failed = functions.invoke(FunctionName="second", Payload=b"")
            for state in ({"desired": {"on": 1, "hue": 2}}, {"reported": {"on": 1}}):
                data.update_thing_shadow(thingName="lamp", payload=json.dumps({"state": state}))
            refusals = []
            for call in (lambda: data.get_thing_shadow(thingName="none"), lambda: data.publish(topic="a/#")):
                try:
                    call()
                except Exception as error:
                    refusals.append(type(error).__name__)
            return [
                event, context.client_context.custom["subject"], os.environ["AWS_IOT_THING_NAME"], camera.OWN,
                json.loads(called["Payload"].read()), called["FunctionError"], failed["FunctionError"],
                refusals,
                json.loads(data.get_thing_shadow(thingName="lamp")["payload"])["state"]["delta"],
            ]
    """
    second = """
        def handler(event, context):
            return [list(event), event[0], context.client_context.custom["subject"]]
    """
    group = write_group(
        tmp_path / "pi",
        broker.url,
        {"first/main.py": first, "first/camera.py": "OWN = True", "second.py": second},
        functions={"first": {"code": "first"}, "second": {"code": "second.py", "encoding": "binary"}},
        unmatched="drop",
        subscriptions=[
            {"topic": "to/{device}/+", "to": "first", "reply": "answers"},
            {"from": "first", "topic": "local/#", "to": "second", "reply": "passed-on"},
            {"from": "first", "topic": "loud", "to": "broker"},
            {"topic": "loud", "to": "first", "reply": "echoed"},
            {"from": "shadow", "topic": "$aws/things/+/shadow/update/delta", "to": "broker"},
        ],
    )
    with Agent(group).ready():
        assert client.ask("to/pi/now", {"a": 1}, "answers") == [
            {"a": 1}, "to/pi/now", "pi", True, [[97, 98], 97, "mine"], "", "Unhandled",
            ["ShadowError", "ValueError"], {"hue": 2},
        ]  # fmt: skip
        assert json.loads(client.wait_for("passed-on")[0]) == [[255], 255, "local/x"]
        assert "not valid JSON" in error_in(client.ask("loud", b"[", "echoed"))
    assert len(client.on("echoed")) == 1  # It did not hear its own.
    assert (client.on("loud")[:1], client.on("unheard"), client.on("local/x")) == (["é".encode()], [], [])
    (delta,) = map(json.loads, client.on("$aws/things/lamp/shadow/update/delta"))
    assert (delta["state"], delta["version"]) == ({"on": 1, "hue": 2}, 1)


def test_on_demand_runs_calls_side_by_side_and_answers_in_order(broker, client, tmp_path):
    code = """
        import os, time
        def handler(event, context):
            open(event["mine"], "w").close()
            while not os.path.exists(event["theirs"]):
                time.sleep(0.01)
            return event["mine"]
    """
    with Agent(
        write_group(
            tmp_path / "a", broker.url, {"f.py": code}, **each_on_its_own_topic({"f": {"code": "f.py"}})
        )
    ).ready():
        client.send("in/f", {"mine": "1", "theirs": "2"})
        client.send("in/f", {"mine": "2", "theirs": "1"})
        assert client.wait_for("out/f", 2) == [b'"1"', b'"2"']


@pytest.mark.parametrize("under", [AS_ANYONE, WITH_NO_NAMESPACES], ids=["anyone", "container"])
def test_resources_are_at_their_destinations(broker, client, classifier, tmp_path, under):
    need_namespaces()
    succeed("compile", classifier, "-o", tmp_path / "r.haizen")
    top = "" if under is AS_ANYONE else str(tmp_path)
    code = f"""
        def handler(event, context):
            open("{top}/dest/data/made", "w").write("here")
            return list(eval(open("{top}/ml_model/synset.txt").read()).values())
    """
    (tmp_path / "volume").mkdir()
    places = {"models": {f"{top}/ml_model": "../r.haizen"}, "volumes": {f"{top}/dest/data": "../volume"}}
    keys = each_on_its_own_topic({"f": {"code": "f.py"} | places})
    for _ in range(2):
        with Agent(write_group(tmp_path / "a", broker.url, {"f.py": code}, **keys), under=under).ready():
            assert client.ask("in/f", {}, "out/f") == LABELS
    assert (tmp_path / "volume/made").read_text() == "here"
    assert Path(f"{top}/ml_model").exists() == (under is WITH_NO_NAMESPACES)


def test_an_exported_group_runs(broker, client, tmp_path):
    arn = "arn:aws:lambda:ap-northeast-1:123456789012:function:optimized:live"
    environment = {
        "Variables": {"MODE": "no"},
        "AccessSysfs": True,
        "ResourceAccessPolicies": [{"ResourceId": each, "Permission": "rw"} for each in ("camera", "model")],
    }
    settings = {"Pinned": True, "Timeout": 10, "MemorySize": 1048576, "Environment": environment}
    model = {"S3Uri": "model.zip", "DestinationPath": str(tmp_path / "ml")}
    definitions = {
        "Cores": [{"ThingArn": "arn:aws:iot:ap-northeast-1:123456789012:thing/Pi_Core"}],
        "Functions": [
            {"FunctionArn": arn, "FunctionConfiguration": settings},
            {"FunctionArn": "arn:aws:lambda:::function:GGIPDetector:1"},
        ],
        "Resources": [
            {
                "Id": "camera",
                "ResourceDataContainer": {"LocalDeviceResourceData": {"SourcePath": "/dev/vcsm"}},
            },
            {"Id": "model", "ResourceDataContainer": {"S3MachineLearningModelResourceData": model}},
        ],
        "Subscriptions": [
            {"Source": "cloud", "Subject": "/test", "Target": arn},
            {"Source": arn, "Subject": "/predictions", "Target": "cloud"},
            {"Source": arn, "Subject": "sms", "Target": "arn:aws:greengrass:ap-northeast-1::/connectors/SNS"},
        ],
    }
    (export := tmp_path / "export").mkdir()
    for kind, entries in definitions.items():
        (export / f"{kind}.json").write_text(json.dumps({"Version": "1", "Definition": {kind: entries}}))
    notes = succeed("edge", group := tmp_path / "group.yaml", "--from-greengrass", export).stderr
    assert all(each in notes for each in ("optimized.zip", "GGIPDetector", "/dev/vcsm", "connectors/SNS"))
    assert "will not be overwritten" in error_line("edge", group, "--from-greengrass", export)
    written = yaml.safe_load(group.read_text())
    assert (written["name"], written["functions"]["optimized"]["memory_mb"]) == ("Pi_Core", 1074)

    code = (
        "import os, greengrasssdk\ndef function_handler(event, context):\n"
        f"    text = os.environ['MODE'] + open('{tmp_path}/ml/name').read()\n"
        "    greengrasssdk.client('iot-data').publish(topic='/predictions', payload=text)"
    )
    zipped(tmp_path / "optimized.zip", {"main.py": code})
    zipped(tmp_path / "model.zip", {"name": "rth"})
    group.write_text(group.read_text().replace("mqtt://127.0.0.1:1883", broker.url))
    with Agent(group).ready():
        client.send("/test")
        assert wait_until(lambda: client.on("/predictions")) == [b"north"]
