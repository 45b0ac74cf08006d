"""What changes an answer comes from the model's own files or from a flag, and is never guessed."""

import io
import json

import numpy as np
import onnx
import pytest
from aws_support import pack
from models import doubler, save_graph, tiny_text_classifier
from mxnet_files import Symbol
from pictures import picture, saved
from PIL import Image
from support import library

import haizen
from haizen.artifacts.locate import locate
from haizen.artifacts.relative import located
from haizen.compiler import prepare
from haizen.compiler.importers.detect import find_recipe
from haizen.compiler.onnx.graph import save_graph as save_model
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.tasks.common.classes.recognition import timm_classes
from haizen.tasks.common.images.preprocessing import read_preprocessing
from haizen.tasks.detect.settings import read_detection
from haizen.tasks.image_to_image.sizes import picture_task
from haizen.tasks.tensors.config import TensorsConfig

WHITE = Image.new("RGB", (30, 20), "white")


def brightness_model(folder):
    """It takes pixels from 0 to 255, and is "bright" if its first channel is above 128."""
    save_graph(
        folder / "model.onnx",
        """(float[N, 3, 8, 8] x) => (float[N, 2] y) {
            mean = ReduceMean<axes = [2, 3], keepdims = 0>(x) y = Gemm(mean, weights, bias)
        }""",
        weights=np.float32([[-0.02, 0.02], [0, 0], [0, 0]]),
        bias=np.float32([2.56, -2.56]),
    )
    (folder / "synset.txt").write_text("dark\nbright\n")
    return folder


def refusal(source, **options):
    with pytest.raises(SetupError) as raised:
        prepare.prepare(CompileOrder("m", ModelSpec(source=str(source), **options)))
    return str(raised.value)


def bright(level):
    return pytest.approx(1 / (1 + np.exp(-0.04 * (level - 128))), abs=1e-4)


def score_of(model, photo):
    return next(each["score"] for each in model(photo) if each["label"] == "bright")


def test_a_model_with_only_labels_is_refused_until_its_preprocessing_is_given(tmp_path):
    folder = brightness_model(tmp_path / "m")
    archive = pack(tmp_path / "m.tar.gz", {path.name: path for path in folder.iterdir()})
    assert "give --preprocess imagenet|0-1|0-255|FILE" in refusal(archive)
    assert score_of(haizen.load(archive, preprocess="0-255"), WHITE) == bright(255)

    settings = tmp_path / "pixels.yaml"
    settings.write_text("mean: [100, 0, 0]\nstd: 1\nchannels: bgr\nresize: stretch\n")
    blue = Image.new("RGB", (30, 20), (0, 0, 250))
    bundle = tmp_path / "m.haizen"
    options = ModelSpec(source=str(folder), preprocess=str(settings))
    prepare.write_bundle(CompileOrder("m", options, str(bundle)))
    assert score_of(haizen.load(bundle), blue) == bright(150)
    # The cache goes by what the file holds, and a bundle can be told anew.
    settings.write_text("mean: 0\nstd: 2\nchannels: bgr\n")
    assert score_of(haizen.load(folder, preprocess=settings), blue) == bright(125)
    assert score_of(haizen.load(bundle, preprocess="0-1"), WHITE) == bright(1)


def test_naming_the_task_of_an_image_classifier_keeps_its_labels_and_preprocessing(tmp_path):
    folder = brightness_model(tmp_path / "m")
    assert score_of(haizen.load(folder, task="classify-image", preprocess="0-255"), WHITE) == bright(255)
    assert "not for --task embed" in refusal(folder, task="embed", preprocess="0-255")


def test_a_guessed_size_makes_no_classifier(tmp_path):
    net = Symbol()
    net.layer("Flatten", net.layer("Pooling", net.data, global_pool=True))
    archive = pack(tmp_path / "m.tar.gz", net.files() | {"synset.txt": "a\nb\nc"})
    assert "give --input-shapes with the size" in refusal(archive, preprocess="imagenet")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("imagnet", "takes imagenet|0-1|0-255|FILE, and there is no file 'imagnet'"),
        ("{mean: 0}", "missing required field `std`"),
        ("{mean: 0.5, std: 0.5}", "on the scale of 0 to 255"),
        ("{mean: .nan, std: 1}", "finite"),
        ("{mean: 0, std: 1, chanels: bgr}", "did you mean 'channels'"),
        ("{mean: 0, std: 1, resize: stretch, crop_pct: 0.9}", "`crop_pct` does not apply"),
        ("{mean: [104, 117, 123], std: 1}", "say which it is: `channels: bgr` or `channels: rgb`"),
    ],
)
def test_bad_preprocessing_is_named(given, cause):
    with pytest.raises(SetupError) as raised:
        read_preprocessing(given, None)
    assert cause in str(raised.value)


def test_a_detectors_mean_in_bgrs_order_needs_its_channels():
    with pytest.raises(SetupError, match="say which it is"):
        read_detection("{mean: [104, 117, 123]}")
    assert read_detection("{mean: [104, 117, 123], channels: rgb}")["channels"] == "rgb"
    assert read_detection("{mean: [123, 117, 104]}") == {"mean": [123, 117, 104]}


@pytest.mark.parametrize("crop", ["resize: crop", "crop_pct: 0.9"])
def test_a_crop_that_was_asked_for_never_becomes_a_stretch(crop):
    with pytest.raises(SetupError, match="can crop only to a square, and the graph takes 8x16"):
        read_preprocessing(f"{{mean: 0, std: 1, {crop}}}", None).for_size(8, 16)
    assert read_preprocessing("{mean: 0, std: 1}", None).for_size(8, 16).resize == (8, 16)


def test_a_synset_does_not_undo_a_configs_sigmoid(tmp_path):
    config = {"architectures": ["ViTForImageClassification"], "problem_type": "multi_label_classification"}
    (brightness_model(tmp_path) / "config.json").write_text(json.dumps(config))
    found = score_of(haizen.load(tmp_path, preprocess="0-255"), WHITE)
    assert found == pytest.approx(1 / (1 + np.exp(-0.02 * (255 - 128))), abs=1e-4)


@pytest.mark.slow
def test_a_transformers_model_that_records_no_size_is_not_given_one(tmp_path):
    transformers = library("transformers")
    config = transformers.RegNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], groups_width=8)
    transformers.RegNetForImageClassification(config).save_pretrained(tmp_path)
    assert "give --input-shapes with the size" in refusal(tmp_path, preprocess="imagenet")


def test_only_a_preprocessing_file_is_a_path(tmp_path):
    assert located({"preprocess": "0-1", "samples": "imagenet"}, tmp_path, must_exist=False) == {
        "preprocess": "0-1",
        "samples": str(tmp_path / "imagenet"),
    }
    assert located({"preprocess": "p.yaml"}, tmp_path, False) == {"preprocess": str(tmp_path / "p.yaml")}


def test_a_flag_that_would_change_nothing_is_refused(classifier, tmp_path):
    text, graph = tiny_text_classifier(tmp_path / "text"), doubler(tmp_path / "m.onnx")
    assert "its config says how" in refusal(classifier, preprocess="0-1")
    assert "no synset.txt names its classes" in refusal(graph, preprocess="0-1")
    assert "not for --task" in refusal(graph, preprocess="0-1", task="image-to-image")
    assert "--exact-decoding applies only" in refusal(text, exact_decoding=True)


def test_exact_decoding_gives_a_classifier_pillows_own_pixels(classifier, tmp_path):
    photo, bundle, exact = saved(picture(900, 700)), tmp_path / "m.haizen", tmp_path / "exact.haizen"
    prepare.write_bundle(CompileOrder("m", ModelSpec(source=str(classifier)), output=str(bundle)))
    fast = haizen.load(bundle)
    resized = Image.open(io.BytesIO(photo)).resize((91, 71), Image.Resampling.BICUBIC)
    pixels = (np.asarray(resized)[4:68, 14:78] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    logits = fast(np.float32(pixels.transpose(2, 0, 1)[None]), signature="graph")["logits"][0]
    expected = pytest.approx(np.exp(logits).max() / np.exp(logits).sum(), abs=2e-6)
    assert fast(photo)[0]["score"] != expected
    for source in (classifier, bundle):
        assert haizen.load(source, exact_decoding=True)(photo)[0]["score"] == expected
    prepare.write_bundle(CompileOrder("m", ModelSpec(source=str(bundle), exact_decoding=True), str(exact)))
    anew = "{mean: [123.675, 116.28, 103.53], std: [58.395, 57.12, 57.375], crop_pct: 0.9, resample: bicubic}"
    assert haizen.load(exact, preprocess=anew)(photo)[0]["score"] == expected


@pytest.mark.parametrize(
    ("tag", "first"),
    [
        ("a1_in1k", "tench, Tinca tinca"),
        ("fb_in22k_ft_in1k_384", "tench, Tinca tinca"),
        ("birds", "0"),
        (None, "0"),
    ],
)
def test_imagenets_names_are_only_for_imagenets_weights(tag, first):
    assert timm_classes({"num_classes": 1000, "pretrained_cfg": {"tag": tag}}).labels[0] == first


def test_an_exported_graph_is_not_given_timms_default_mean(tmp_path):
    folder = brightness_model(tmp_path)
    config = {"architecture": "mine", "num_classes": 2, "pretrained_cfg": {"input_size": [3, 8, 8]}}
    (folder / "config.json").write_text(json.dumps(config))
    imported = find_recipe(locate(str(folder))).convert([])
    assert imported.task == TensorsConfig()
    assert "gives no `mean` or `std`; --preprocess can say" in imported.notes[0]


def picture_graph(path, body):
    constants = {"one": np.float32(1), "half": np.float32(0.5), "white": np.float32(255)}
    return save_graph(path, f"(float[N, 3, H, W] x) => (float[N, 3, H, W] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Neg(x)", (-1, 1)),
        ("y = Sub(one, x)", (0, 1)),
        ("y = Sub(white, x)", (0, 255)),
        ("t = Tanh(x) y = Identity(t)", (-1, 1)),
        ("y = Sigmoid(x)", (0, 1)),
        ("s = Div(x, white) y = Sigmoid(s)", None),  # It gives 0 to 1, but takes 0 to 255.
        ("y = Mul(x, half)", None),
        ("y = Relu(x)", None),
    ],
)
def test_a_pixel_range_comes_from_the_graph_or_is_asked_for(tmp_path, body, expected):
    path = picture_graph(tmp_path / "m.onnx", body)
    if expected is None:
        assert "give them, as in --pixel-range 0,1" in refusal(path, task="image-to-image")
        return
    (folder := tmp_path / "build").mkdir()
    assert picture_task(save_model(onnx.load(path), folder), ModelSpec())[0].pixel_range == expected


def test_a_folders_handler_is_not_left_out(tmp_path):
    doubler(tmp_path / "model.onnx")
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "inference.py").write_text("def model_fn(folder): ...")
    assert "can be served but not compiled" in refusal(tmp_path)
