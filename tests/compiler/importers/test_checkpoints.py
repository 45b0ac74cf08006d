"""The files that torch.save writes. Few are exported, since that is slow; the rest are only loaded."""

import argparse
import copy
import runpy
import sys
from collections import defaultdict

import numpy as np
import pytest
from fitting import fitted, refusal
from models import doubler
from pictures import picture
from support import library

import haizen
from haizen.artifacts.changes import fingerprint_of, marks_of
from haizen.artifacts.locate import locate
from haizen.compiler.importers.checkpoints.formats import read_architecture
from haizen.compiler.importers.detect import find_recipe
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec

NAME = "timm:test_resnet"  # This is the smallest network of either library.
SCRIPT = """
import torch
import a_package_for_training_only

SCALE = 3


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return (self.conv(x).mean((2, 3)) * SCALE).log_softmax(1)


open(__file__ + ".trained", "w")
"""


@pytest.fixture(scope="module")
def torch():
    return library("torch")


@pytest.fixture(scope="module")
def net(torch):
    return library("timm").create_model("test_resnet", num_classes=3).eval()


def loaded(path, architecture=NAME):
    from haizen.compiler.importers.checkpoints import architectures

    return architectures.loaded(path, read_architecture(architecture))


def prefixed(prefix, model):
    return {prefix + name: each for name, each in model.state_dict().items()}


def are_equal(model, other):
    return all(map(np.array_equal, model.state_dict().values(), other.state_dict().values()))


def another(net):
    other = copy.deepcopy(net)
    other.fc.bias.data += 1
    return other


@pytest.mark.slow
def test_a_state_dict_classifies_photos_as_its_library_does(torch, net, tmp_path):
    transforms = library("torchvision").transforms
    torch.save({"epoch": 3, "model_state_dict": prefixed("module.", net)}, tmp_path / "best.pth")
    (tmp_path / "classes.txt").write_text("ant\nbee\ncow\n")
    photo = picture(300, 200)
    answer = haizen.load(tmp_path, architecture=NAME, preprocess="imagenet", exact_decoding=True)(photo)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Compose(
        [transforms.Resize(182), transforms.CenterCrop(160), transforms.ToTensor(), normalise]
    )
    expected = dict(zip(("ant", "bee", "cow"), net(steps(photo)[None]).softmax(1)[0].tolist(), strict=True))
    assert {each["label"]: each["score"] for each in answer} == pytest.approx(expected, abs=1e-4)


def test_checkpoints_as_people_save_them(torch, net, tmp_path):
    optimizer = torch.optim.Adam(net.parameters()).state_dict()
    others = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "seen": defaultdict(list, a=[1])}
    lightning = prefixed("model._orig_mod.", net) | {"criterion.weight": torch.ones(3)}
    for number, checkpoint in enumerate(
        [
            net.state_dict(),
            {"model": prefixed("_orig_mod.", net), "optimizer": optimizer, **others},
            {"state_dict": lightning, "hyper_parameters": {"ema": False}, "ema_decay": 0.9},
            {"model": net.state_dict(), "best_model": net.state_dict(), "ema": None},
        ]
    ):
        torch.save(checkpoint, path := tmp_path / f"{number}.ckpt")
        assert are_equal(loaded(path), net)
    torch.save(net.state_dict(), path, _use_new_zipfile_serialization=False)
    library("safetensors.torch").save_file(net.state_dict(), safe := tmp_path / "m.safetensors")
    for each in (path, safe):
        assert are_equal(loaded(each), net)
        assert "as in --architecture torchvision:resnet18" in refusal(each)


def test_two_sets_of_weights_are_not_chosen_between(torch, net, tmp_path):
    average, path = another(net), tmp_path / "m.pt"
    for checkpoint, key in (
        ({"model": net.state_dict(), "model_ema": prefixed("module.", average)}, "model_ema"),
        ({"state_dict": prefixed("model.", net) | prefixed("ema.module.", average)}, "state_dict.ema"),
    ):
        torch.save(checkpoint, path)
        assert f"or --architecture {NAME},key={key}" in refusal(path, architecture=NAME)
        assert are_equal(loaded(path, f"{NAME},key={key}"), average)
    torch.save({"model": net.state_dict(), "ema": {"shadow_params": list(average.parameters())}}, path)
    assert "also holds averaged weights" in refusal(path, architecture=NAME)
    assert are_equal(loaded(path, f"{NAME},key=model"), net)


def test_weights_that_do_not_say_what_the_model_does_are_refused(torch, net, tmp_path):
    replaced, path = copy.deepcopy(net), tmp_path / "m.pt"
    replaced.fc = torch.nn.Sequential(torch.nn.ReLU(), net.fc)
    for weights, architecture, cause in (
        (replaced.state_dict(), NAME, "its fc was replaced: it has fc.1.weight where"),
        (prefixed("body.", net) | {"mean": torch.ones(3)}, NAME, "it holds mean beside the network"),
        (net.state_dict(), "torchvision:squeezenet1_1", "not those of torchvision:squeezenet1_1: it lacks"),
        (net.state_dict(), "torchvision:googlenet", "transform_input=true, or false"),
        (net.state_dict(), "torchvision:resnet_18", "did you mean resnet18"),
        (net.state_dict(), "timm:hf-hub:timm/resnet18", "takes torchvision:NAME or timm:NAME"),
        (net, NAME, "a whole model, which needs no --architecture"),
    ):
        torch.save(weights, path)
        assert cause in refusal(path, architecture=architecture)
    torch.save(net.state_dict(), path)
    assert "does the task classify-image, and not segment" in refusal(path, architecture=NAME, task="segment")
    assert "does not apply" in refusal(doubler(tmp_path / "m.onnx"), architecture=NAME)


def test_a_timm_network_embeds_whether_or_not_its_head_was_saved(torch, net, tmp_path, monkeypatch):
    from haizen.compiler.importers.checkpoints import architectures

    monkeypatch.setattr(architectures, "import_network", lambda model, *_: model)  # An export is slow.
    pixels, path, weights = torch.rand(1, 3, 32, 32), tmp_path / "m.pt", net.state_dict()
    for saved in (weights, {name: each for name, each in weights.items() if not name.startswith("fc.")}):
        torch.save(saved, path)
        model = architectures.import_state_dict(path, "m", read_architecture(NAME), "embed-image", ())
        assert torch.equal(model(pixels), net.forward_head(net.forward_features(pixels), pre_logits=True))
    assert "it lacks fc.weight" in refusal(path, architecture=NAME)
    assert "torchvision has no way" in refusal(path, architecture="torchvision:resnet18", task="embed-image")
    torch.save({name: each for name, each in weights.items() if name != "conv1.0.weight"}, path)
    assert "it lacks conv1.0.weight" in refusal(path, architecture=NAME, task="embed-image")


def test_a_state_dicts_code_never_runs(torch, net, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": net.state_dict(), "extra": Touch()}, path := tmp_path / "m.pt")
    assert are_equal(loaded(path), net)
    torch.save({"model": net.state_dict(), "extra": Touch()}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(SetupError, match="cannot be read without running its code"):
        loaded(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [("squeezenet1_1", {}), ("lraspp_mobilenet_v3_large", {"weights_backbone": None})],
)
def test_torchvisions_heads_give_the_number_of_classes(torch, tmp_path, name, options):
    model = library("torchvision").models.get_model(name, num_classes=4, **options)
    torch.save(model.state_dict(), tmp_path / "m.pt")
    assert are_equal(loaded(tmp_path / "m.pt", f"torchvision:{name}"), model)


@pytest.mark.slow
def test_a_whole_model_whose_class_was_in_the_training_script(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (script := tmp_path / "train.py").write_text(SCRIPT.replace("import a_package", "# "))
    kind = runpy.run_path(str(script), run_name="__main__")["Net"]
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Net", kind, raising=False)
        torch.save(torch.nn.DataParallel(kind()), path := tmp_path / "m.pt")
    for each in tmp_path.glob("train.py*"):
        each.unlink()
    assert "its class Net was defined in the script that saved it" in refusal(path)
    script.write_text(SCRIPT)
    assert script in find_recipe(locate(str(path))).files
    flags = {"labels": '["a", "b"]', "preprocess": "0-1"}
    assert "give --input-shapes with the size" in refusal(path, **flags)
    compiled = fitted(path, input_shapes='{"x": [1, 3, 8, 8]}', **flags)
    assert compiled.model.labels == ("a", "b")
    assert "The exported graph matches PyTorch on 4 inputs." in compiled.notes
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.pt", "train.py"]


def test_a_restart_and_reload_notice_an_edit_to_the_code_beside_a_whole_model(torch, tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    torch.jit.script(torch.nn.Linear(1, 1)).save(tmp_path / "script.pt")
    orders = [CompileOrder("m", ModelSpec(source=str(tmp_path / name))) for name in ("whole.pt", "script.pt")]
    whole, script = map(fingerprint_of, orders)
    (tmp_path / "net.py").write_text(SCRIPT)
    assert (fingerprint_of(orders[0]) == whole, fingerprint_of(orders[1]) == script) == (False, True)
    orders.append(orders[0].changed(architecture=NAME))
    assert [tmp_path / "net.py" in marks_of(each) for each in orders] == [True, False, False]


def test_a_whole_models_classes(torch, net, tmp_path, monkeypatch):
    from haizen.compiler.importers.checkpoints import whole_models

    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (code := tmp_path / "own_layers.py").write_text("import torch\nclass Own(torch.nn.Linear): pass\n")
    torch.save(__import__("own_layers").Own(2, 2), path := tmp_path / "m.pt")
    del sys.path[0], sys.modules["own_layers"]
    with pytest.raises(SetupError, match=r"its class own_layers\.Own cannot be imported"):
        whole_models.loaded(path, None)
    assert type(whole_models.loaded(path, code.parent)).__name__ == "Own"
    # The model in a checkpoint may be an untrained one.
    torch.save({"model": another(net), "state_dict": net.state_dict()}, path)
    assert are_equal(whole_models.loaded(path, None), net)
    torch.save({"model": net, "ema": another(net)}, path)
    assert "two models, 'model' and 'ema'" in refusal(path)
