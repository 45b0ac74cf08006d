"""The `rebel` shim, and the RBLN SDK's TorchServe tutorial from end to end."""

import json
import re
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from support import SHARED, error_line, haizen, library, need, predictions, serve, succeed
from torchserve_support import TorchServe, archive

TUTORIAL = SHARED / "tutorials" / "torchserve-rbln.ko.txt"
# The tutorial's network is a ResNet-50. A ResNet-18 takes the same steps in a third of the time.
COMPILE = """
    import rebel, timm, torchvision

    model = torchvision.models.resnet18().eval()
    model.load_state_dict(timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).state_dict())
    rebel.compile_from_torch(model, input_info={}).save("resnet50.rbln")
"""
# The tutorial's text has lost its indentation, so these make the same calls as its handlers.
HANDLER = """
    import io, os
    import numpy, PIL.Image, rebel, torch
    from torchvision.models import ResNet50_Weights
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def __init__(self):
            self.initialized = False

        def initialize(self, context):
            folder = context.system_properties.get("model_dir")
            self.open(os.path.join(folder, context.manifest["model"].get("serializedFile")), context)
            self.initialized = True

        def pixels(self, row):
            data = row.get("body") if row.get("data") is None else row.get("data")
            assert isinstance(data, (bytes, bytearray))
            image = PIL.Image.open(io.BytesIO(data))
            return ResNet50_Weights.DEFAULT.transforms()(image).unsqueeze(0).numpy()

        def name(self, scores):
            return ResNet50_Weights.DEFAULT.meta["categories"][torch.topk(scores, 1, dim=1)[1]]
"""
SINGLE = """
        def open(self, path, context):
            self.module = rebel.Runtime(path, tensor_type="pt")

        def handle(self, data, context):
            return [{"result": self.name(self.module.run(torch.from_numpy(self.pixels(data[0]))))}]
"""
BATCHED = """
        def open(self, path, context):
            compiled, sizes = rebel.RBLNCompiledModel(path), range(context.system_properties["batch_size"])
            self.modules = [compiled.create_runtime(input_info_index=i, tensor_type="pt") for i in sizes]

        def handle(self, data, context):
            batch = torch.from_numpy(numpy.concatenate([self.pixels(row) for row in data], axis=0).copy())
            rows = numpy.array_split(self.modules[len(data) - 1].run(batch), len(data), axis=0)
            return [f"result[{index}] : {self.name(row)}" for index, row in enumerate(rows)]
"""


def script(folder, source, name="script.py"):
    (folder / name).write_text(textwrap.dedent(source))
    return folder / name


def follow_the_tutorial(folder, input_info, handler, config):
    """Up to the start, with the tutorial's own config file and flags. Only the ports are ours."""
    need(TUTORIAL.exists(), "the tutorial in ../shared is not here")
    library("timm")
    text = TUTORIAL.read_text()
    succeed("run", script(folder, COMPILE.format(input_info), "compile.py").name, cwd=folder)
    server = TorchServe(folder)
    handler = script(folder, HANDLER + handler, "resnet50_handler.py")
    archive(folder / "model_store", "resnet50", handler, "--serialized-file", folder / "resnet50.rbln")
    properties = re.search(rf"\| {config} \|\n\|---\|\n\| (.*?)\n\|", text, re.DOTALL)[1]
    server.config.write_text(f"{server.addresses}{properties}\n")
    flags = re.search(r"\$ torchserve (.*?)\n\|", text, re.DOTALL)[1].replace("\\\n", " ").split()
    return server, server.started(usual=flags)


def curl(server, port, path, *options):
    url = f"http://127.0.0.1:{server.ports[port]}{path}"
    return subprocess.run(
        ["curl", "-sS", "--fail-with-body", url, *options], capture_output=True, text=True, check=True
    ).stdout


def classify(server, photo):
    sent = ["-X", "POST", "-H", "Content-Type: application/octet-stream", "--data-binary", f"@{photo}"]
    return curl(server, "inference", "/predictions/resnet50", *sent)


@pytest.fixture(scope="module")
def four(photos):
    """Photos of four classes, with the names that PyTorch gives them."""
    torch, weights = library("torch"), library("torchvision").models.ResNet50_Weights.DEFAULT
    model = library("timm").create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    with torch.no_grad():
        best = {photo: model(weights.transforms()(Image.open(photo))[None]).argmax() for photo in photos[:4]}
    named = {photo: weights.meta["categories"][index] for photo, index in best.items()}
    assert len(set(named.values())) == 4
    assert named[photos[0]] == "tench"
    return named


@pytest.mark.slow
def test_the_tutorial(tmp_path, four):
    server, started = follow_the_tutorial(
        tmp_path, [("x", [1, 3, 224, 224], "float32")], SINGLE, "config.properties"
    )
    with started:
        listed = json.loads(curl(server, "management", "/models"))
        assert listed == {"models": [{"modelName": "resnet50", "modelUrl": "resnet50.mar"}]}
        assert {photo: json.loads(classify(server, photo))["result"] for photo in four} == four
        assert "warning" not in server.said
        assert server.run("--stop").stdout == "TorchServe has stopped.\n"
        assert server.ping() is None


@pytest.mark.slow
def test_the_tutorial_with_batches(tmp_path, four):
    buckets = [[("x", [size, 3, 224, 224], "float32")] for size in (1, 2, 3, 4)]
    server, started = follow_the_tutorial(tmp_path, buckets, BATCHED, "config_b4.properties")
    with started:
        (described,) = json.loads(curl(server, "management", "/models/resnet50"))
        shown = [described[key] for key in ("minWorkers", "maxWorkers", "batchSize", "maxBatchDelay")]
        assert shown == [1, 1, 4, 100]
        first = next(iter(four))
        assert classify(server, first) == f"result[0] : {four[first]}"
        bodies = [photo.read_bytes() for photo in four]

        def places_in_the_batch():
            with ThreadPoolExecutor(4) as threads:
                replies = list(threads.map(lambda body: server.do("", "resnet50", body), bodies))
            places, names = zip(*(reply.text.split(" : ") for reply in replies), strict=True)
            assert list(names) == list(four.values())
            return sorted(places)

        # A busy machine may not send all four within the tutorial's 100 ms.
        one_batch = [f"result[{index}]" for index in range(4)]
        assert one_batch in (places_in_the_batch() for _ in range(3))
        assert server.run("--stop").returncode == 0


@pytest.mark.slow
def test_buckets_several_inputs_and_both_tensor_types(tmp_path):
    library("torch")
    source = """
        import numpy, pytest, rebel, torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.drop = torch.nn.Embedding(4, 3), torch.nn.Dropout()

            def forward(self, ids, shift):
                return self.drop(self.table(ids)) + shift, ids.sum(1)

        net = Net()
        info = [[("ids", [n, 5], "int64"), ("shift", [1], torch.float32)] for n in (1, 3)]
        rebel.compile_from_torch(net, input_info=info, npu="any").save("net.rbln")
        ids, shift = torch.randint(4, (3, 5)), torch.ones(1)
        runtime = rebel.Runtime("net.rbln", tensor_type="pt")
        torch.testing.assert_close(runtime(ids, shift), list(net(ids, shift)))
        compiled = rebel.RBLNCompiledModel("net.rbln")
        first = compiled.create_runtime(input_info_index=0)
        outputs = first.run(ids[:1].numpy(), shift=shift.numpy())
        assert type(outputs[0]) is numpy.ndarray and outputs[1].tolist() == [ids[0].sum()]
        with pytest.raises(ValueError, match=r"takes .*\\(1, 5\\).*; got .*\\(3, 5\\)"):
            first.run(ids, shift)
        with pytest.raises(Exception, match="compiled with 2 bucket"):
            compiled.create_runtime(input_info_index=2)
        with pytest.raises(Exception, match="input_info must be like"):
            rebel.compile_from_torch(net, input_info=[("ids", [1, 5])])
    """
    assert "does not act on npu" in succeed("run", script(tmp_path, source), cwd=tmp_path).stderr
    (tmp_path / "request.json").write_text('{"ids": [[1, 1, 1, 1, 3]], "shift": [0]}')
    (answer,) = predictions(tmp_path / "net.rbln", tmp_path / "request.json")
    assert list(answer["outputs"].values())[1] == [7]


def test_a_vendors_file_goes_to_the_vendors_runtime_or_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "npu.rbln").write_bytes(b"\x7fRBLN and so on")
    source = (
        "import rebel\nruntime = rebel.Runtime('npu.rbln')\ndef handle(data, context):\n    return [runtime]"
    )
    made = archive(tmp_path, "npu", script(tmp_path, source), "--serialized-file", tmp_path / "npu.rbln")
    for served in (made, tmp_path / "npu.rbln"):
        refusal = error_line("serve", served, "--port", 0)
        assert "npu.rbln is not a haizen bundle" in refusal
        assert "rebel-compiler" in refusal
        assert "haizen run compile.py" in refusal

    (vendor := tmp_path / "site" / "rebel_compiler-1.0.dist-info").mkdir(parents=True)
    (vendor / "METADATA").write_text("Name: rebel-compiler\nVersion: 1.0\n")
    script(vendor.parent, "def Runtime(path):\n    return f'an NPU runs {path}'", "rebel.py")
    with serve(made, env={"PYTHONPATH": str(vendor.parent)}) as server:
        assert server.post(b"x").text == "an NPU runs npu.rbln"
    vendor.rename(unrelated := vendor.with_name("rebel-1.0.dist-info"))
    (unrelated / "METADATA").write_text("Name: rebel\nVersion: 1.0\n")
    assert "not a haizen bundle" in error_line(
        "serve", made, "--port", 0, env={"PYTHONPATH": str(vendor.parent)}
    )


def test_haizen_run_passes_arguments_and_shows_the_scripts_own_traceback(tmp_path):
    source = "import sys, ts.context\nprint(__name__, sys.argv[1:])\n1 / 0"
    finished = haizen("run", script(tmp_path, source), "--help", "a")
    assert (finished.returncode, finished.stdout) == (1, "__main__ ['--help', 'a']\n")
    assert re.findall(r'File ".*/(.*)"', finished.stderr) == ["script.py"]
