"""The embed-image task."""

from types import SimpleNamespace

import numpy as np
import pytest
from every_protocol import PROTOCOLS, Case
from in_process import compiled
from managed import managed
from models import save_graph
from pictures import saved
from PIL import Image
from support import library, message_of
from tiny_hub_models import tiny_image_model

from haizen.core.errors import SetupError

FLAGS = {"task": "embed-image", "preprocess": "0-1"}
MEAN_COLOUR = "y = GlobalAveragePool(x)"


def graph(path, body=MEAN_COLOUR, outputs="float[N, 3, 1, 1] y", size="H, W"):
    return save_graph(path, f"(float[N, 3, {size}] x) => ({outputs}) {{ {body} }}")


def assert_alike(model, theirs, photos):
    """`theirs` takes a PIL image, and gives a tensor with a batch of one."""
    for path in photos[:3]:
        with library("torch").no_grad():
            expected = theirs(Image.open(path).convert("RGB")).numpy().ravel()
        np.testing.assert_allclose(model(path), expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("vectors")
    compiled(graph(home / "m.onnx"), input_shapes='{"x": [1, 3, 16, 16]}', **FLAGS)
    with managed(home, f"colour={home / 'm.onnx.haizen'}", grpc=True) as running:
        yield running


def test_a_bare_graph_gives_its_vector_on_every_protocol(server):
    pictures = [saved(Image.new("RGB", (40, 30), colour), "PNG") for colour in ("red", "#003366")]
    for name, ask in PROTOCOLS.items():
        if name != "tensorflow serving grpc":  # Its client is TensorFlow. It has Open Inference's tensors.
            found = ask(SimpleNamespace(server=server), "colour", Case("image", pictures, "embedding", None))
            np.testing.assert_allclose(found, [[1, 0, 0], [0, 0.2, 0.4]], atol=1e-5, err_msg=name)
    assert server.answer(pictures[1], params={"normalize": True}) == pytest.approx([0, 0.2**0.5, 0.8**0.5])
    assert "true or false" in message_of(server.post(pictures[1], params={"normalize": "l2"}), 400)
    operation = server.get("/openapi.json").json()["paths"]["/predict/colour"]["post"]
    assert "normalize" in {each["name"] for each in operation["parameters"]}


@pytest.mark.parametrize(
    ("body", "outputs", "flags", "cause"),
    [
        (MEAN_COLOUR, "float[N, 3, 1, 1] y", {"preprocess": None}, "give --preprocess"),
        (MEAN_COLOUR, "float[N, 3, 1, 1] y", {"input_shapes": None}, "give --input-shapes"),
        (MEAN_COLOUR, "float[N, 3, 1, 1] y", {"pooling": "cls"}, "a vector for each token"),
        (MEAN_COLOUR, "float[N, 3, 1, 1] y", {"pooling": "max"}, "cls or mean"),
        ("y = Neg(x)", "float[N, 3, H, W] y", {}, "not one vector"),
        ("logits = Flatten(x)", "float[N, C] logits", {}, "a classifier's scores"),
        ("y = Flatten(x) z = Neg(y)", "float[N, C] y, float[N, C] z", {}, "several of its outputs"),
    ],
)
def test_a_graph_whose_vector_would_be_a_guess_is_refused(body, outputs, flags, cause, tmp_path):
    with pytest.raises(SetupError, match=cause):
        compiled(
            graph(tmp_path / "m.onnx", body, outputs),
            **FLAGS | {"input_shapes": '{"x": [1, 3, 8, 8]}'} | flags,
        )


@pytest.mark.slow
def test_dinov2_takes_its_processors_size_and_gives_its_pooled_output(tmp_path, photos):
    transformers = library("transformers")
    folder = tiny_image_model(tmp_path / "m", "dinov2", "", image_size=80)
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 40}, crop_size=32)
    processor.save_pretrained(folder)
    original, (model, report) = transformers.AutoModel.from_pretrained(folder), compiled(folder)
    assert "inputs and answers match those of transformers" in report
    assert_alike(model, lambda photo: original(**processor(photo, return_tensors="pt")).pooler_output, photos)
    with pytest.raises(SetupError, match="--preprocess does not apply"):
        compiled(folder, **FLAGS)


@pytest.mark.slow
def test_a_vit_without_a_trained_pooler_needs_a_named_pooling(tmp_path, photos):
    transformers = library("transformers")
    folder = tiny_image_model(tmp_path / "m", "vit", labels=["a", "b"])
    with pytest.raises(SetupError, match=r"no trained pooler.*--pooling cls"):
        compiled(folder, task="embed-image")
    model, _ = compiled(folder, task="embed-image", pooling="cls")
    original = transformers.AutoModel.from_pretrained(folder)
    processor = transformers.ViTImageProcessorPil.from_pretrained(folder)
    assert_alike(model, lambda photo: original(**processor(photo, return_tensors="pt"))[0][:, 0], photos)


@pytest.mark.slow
def test_clip_gives_the_vector_that_its_texts_are_compared_with(tmp_path, photos):
    transformers = library("transformers")
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config=tower, vision_config=tower | {"image_size": 32, "patch_size": 8}, projection_dim=6
    )
    original = transformers.CLIPModel(config).eval()
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    for each in (original, processor):
        each.save_pretrained(tmp_path / "m")

    def features(photo):
        return original.get_image_features(**processor(photo, return_tensors="pt")).pooler_output

    assert_alike(compiled(tmp_path / "m")[0], features, photos)


@pytest.mark.slow
def test_a_timm_model_gives_its_features_with_no_classes_or_when_asked(tmp_path, photos):
    timm = library("timm")
    original = timm.create_model(
        "resnet10t", num_classes=3, pretrained_cfg_overlay={"input_size": (3, 64, 64)}
    ).eval()
    timm.models._hub.save_for_hf(original, tmp_path / "classifier", safe_serialization=True)
    original.reset_classifier(0)
    timm.models._hub.save_for_hf(original, tmp_path / "backbone", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=original))
    for name, task in (("backbone", None), ("classifier", "embed-image")):
        model, report = compiled(tmp_path / name, task=task)
        assert "inputs and answers match those of timm" in report
        assert_alike(model, lambda photo: original(transform(photo)[None]), photos)
