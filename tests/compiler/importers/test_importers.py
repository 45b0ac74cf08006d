"""Graphs and pre-processing that we build ourselves, against the libraries that define them."""

import json
from pathlib import Path

import numpy as np
import pytest
from pictures import picture, saved
from support import error_line, library, predictions, succeed

from haizen.compiler.importers.resnet import build_resnet
from haizen.compiler.importers.resnet_family import is_member
from haizen.tasks.common.classes.recognition import timm_classes
from haizen.tasks.common.images import image_config
from haizen.tasks.common.images.image_fit import fit_image
from haizen.tasks.config_files import UnknownTask

pytestmark = pytest.mark.slow

# One of each way in which the family's members differ.
TIMM_RESNETS = [
    "resnet10t", "resnet14t", "resnet18", "resnet18d", "resnet26t", "resnet50c", "resnet50s", "resnet101",
    "resnext50_32x4d", "resnext50d_32x4d", "wide_resnet50_2", "seresnet18", "seresnext26t_32x4d",
]  # fmt: skip


@pytest.fixture
def torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = library("torch")
    module.manual_seed(0)
    with module.no_grad():
        yield module


def assert_built_alike(torch, model, config, call):
    """Fresh batch norms are identities or zeros, which would hide most mistakes."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for values in (layer.weight, layer.running_var):
                values.uniform_(0.4, 0.9)
            for values in (layer.bias, layer.running_mean):
                values.normal_(0, 0.1)
    graph = build_resnet({name: values.numpy() for name, values in model.state_dict().items()}, config)
    pixels = torch.randn(2, 3, 101, 75)
    session = library("onnxruntime").InferenceSession(graph.SerializeToString())
    expected = call(model.eval(), pixels).numpy()
    found = session.run(None, {"pixel_values": pixels.numpy()})[0]
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", TIMM_RESNETS)
def test_timm_resnets(torch, name):
    assert is_member({"architecture": name})
    model = library("timm").create_model(name, num_classes=7)
    assert_built_alike(torch, model, {"architecture": name}, lambda model, x: model(x))


def test_every_timm_name_that_we_claim_has_only_layers_that_we_build(torch):
    timm = library("timm")
    plain = {"ResNet", "Sequential", "BasicBlock", "Bottleneck", "Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d"}
    plain |= {"AvgPool2d", "Identity", "SEModule", "Sigmoid", "SelectAdaptivePool2d", "AdaptiveAvgPool2d"}
    claimed = [name for name in timm.list_models() if is_member({"architecture": name})]
    assert len(claimed) > 40
    for name in claimed:
        with torch.device("meta"):
            model = timm.create_model(name)
        assert {type(layer).__name__ for layer in model.modules()} <= plain | {"Flatten", "Linear"}, name
        assert isinstance(model.maxpool, torch.nn.MaxPool2d), name


@pytest.mark.parametrize(
    "options",
    [{}, {"layer_type": "basic"}, {"downsample_in_first_stage": True}, {"downsample_in_bottleneck": True}],
)
def test_transformers_resnets(torch, options):
    transformers = library("transformers")
    config = transformers.ResNetConfig(
        depths=[1, 2, 1], hidden_sizes=[32, 64, 64], embedding_size=16, **options
    )
    model = transformers.ResNetForImageClassification(config)
    assert_built_alike(torch, model, config.to_dict(), lambda model, x: model(x).logits)


def test_the_imagenet_labels_are_timms():
    info = library("timm.data").ImageNetInfo()
    assert list(timm_classes({"num_classes": 1000, "tag": "in1k"}).labels) == list(
        map(info.index_to_description, range(1000))
    )


def assert_preprocessed_alike(settings, theirs):
    for size in ((333, 500), (501, 376)):
        image = picture(*size)
        ours = ((fit_image(saved(image, "PNG"), settings) - settings.mean) / settings.std).transpose(2, 0, 1)
        assert np.abs((ours - np.asarray(theirs(image))) * min(settings.std)).max() < 2.1  # Levels of 255.


@pytest.mark.parametrize(
    "name", ["resnet50", "vit_base_patch16_224", "convnext_tiny.fb_in22k_ft_in1k_384", "resnet26t"]
)
def test_timm_preprocessing(name):
    timm = library("timm")
    config = timm.get_pretrained_cfg(name).to_dict()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    assert_preprocessed_alike(image_config.timm_settings({"pretrained_cfg": config}), transform)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (kind, options)
        for kind in image_config.PROCESSORS
        # For Siglip a lone number is the shorter side, which gives one size only with a crop.
        for crop in [{"do_center_crop": True, "crop_size": 224} if kind == "Siglip" else {}]
        for options in ({}, {"size": 256} | crop, {"do_normalize": False, "resample": 2})
    ],
    ids=str,
)
def test_transformers_preprocessing(kind, options):
    processor = getattr(library("transformers"), f"{kind}ImageProcessor")(**options)
    settings = image_config.transformers_settings(
        {"image_processor_type": f"{kind}ImageProcessor"} | options, ""
    )
    assert_preprocessed_alike(
        settings, lambda image: processor(image, return_tensors="pt")["pixel_values"][0]
    )


def test_preprocessing_that_we_do_not_reproduce_is_never_guessed():
    with pytest.raises(UnknownTask, match="LevitImageProcessor"):
        image_config.transformers_settings({"image_processor_type": "LevitImageProcessor"}, "vit")
    with pytest.raises(UnknownTask, match="varying size"):
        image_config.transformers_settings({"image_processor_type": "SiglipImageProcessor", "size": 256}, "")
    with pytest.raises(UnknownTask, match="crops twice"):
        image_config.transformers_settings(
            {"size": 256, "do_center_crop": True, "crop_size": 224}, "convnext"
        )
    with pytest.raises(UnknownTask, match="border"):
        image_config.timm_settings({"pretrained_cfg": {"crop_mode": "border"}})


def outputs_of(source, inputs, *flags):
    Path("x.json").write_text(json.dumps({"inputs": inputs}))
    return list(predictions(source, "x.json", *flags)[0]["outputs"].values())


def test_a_timm_model_outside_the_family(torch, tmp_path):
    timm = library("timm")
    model = timm.create_model("test_efficientnet", num_classes=6).eval()
    timm.models._hub.save_for_hf(model, "m", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    (tmp_path / "a.png").write_bytes(saved(picture(), "PNG"))
    (answer,) = predictions("m", "a.png", "--top-k", 6)
    expected = dict(enumerate(model(transform(picture())[None])[0].softmax(0).tolist()))
    assert {each["index"]: each["score"] for each in answer} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("how", ["trace", "script", "export"])
def test_pytorch_files(torch, how):
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.GELU(), torch.nn.Linear(8, 2)).eval()
    example = torch.randn(2, 3)
    if how == "export":
        program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
        torch.export.save(program, path := "m.pt2")
    else:
        (torch.jit.trace(model, example) if how == "trace" else torch.jit.script(model)).save(path := "m.pt")
    x = torch.randn(5, 3)
    np.testing.assert_allclose(outputs_of(path, x.tolist()), [model(x)], atol=1e-5)
    assert "The exported graph matches PyTorch" in succeed("compile", path).stdout


def test_torchscript_with_several_inputs_needs_their_shapes(torch):
    class Pair(torch.nn.Module):
        def forward(self, a, b):
            return a + b, a * b

    torch.jit.trace(Pair(), (torch.ones(1, 2), torch.ones(1, 2))).save("m.pt")
    assert "--input-shapes" in error_line("compile", "m.pt")
    found = outputs_of("m.pt", {"a": [[1, 2]], "b": [[3, 4]]}, "--input-shapes", '{"a": [1, 2], "b": [1, 2]}')
    assert found == [[[4, 6]], [[3, 8]]]


def test_an_export_that_answers_differently_is_refused(torch):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    torch.export.save(torch.export.export(Noisy(), (torch.ones(1, 4),)), "m.pt2")
    assert "does not answer as PyTorch does" in error_line("compile", "m.pt2")


def test_missing_weights_are_not_made_up(torch, tmp_path):
    transformers = library("transformers")
    config = transformers.DeiTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.DeiTModel(config).save_pretrained("m")
    path = tmp_path / "m" / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"architectures": ["DeiTForImageClassification"]})
    )
    assert "classifier.bias is missing" in error_line("compile", "m")
