"""The graphs that are built from safetensors, each against transformers in this process."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file
from support import library
from tiny_hub_models import tiny_image_model, tiny_text_model

from haizen.artifacts.locate import locate
from haizen.compiler.importers.detect import find_recipe
from haizen.compiler.importers.encoders.architecture import read_architecture, why_not_built
from haizen.compiler.importers.encoders.checkpoint import Checkpoint
from haizen.compiler.importers.encoders.text import padded_graph
from haizen.compiler.importers.encoders.vision import image_graph
from haizen.compiler.independence.onnx_graph import OnnxGraph
from haizen.compiler.independence.rules import check_rows_stay_apart
from haizen.core.errors import SetupError

pytestmark = pytest.mark.slow

TEXT_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet")
HEADS = ("", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM")
LABELS = ("a", "b", "c")


def opened(folder):
    architecture = read_architecture(json.loads((folder / "config.json").read_text()))
    return architecture, Checkpoint(locate(str(folder)), architecture.family.prefix)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run(graph, feeds):
    onnx.checker.check_model(graph, full_check=True)  # This compares the declared shapes with inferred ones.
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return dict(zip((each.name for each in graph.graph.output), session.run(None, feeds), strict=True))


def in_transformers(folder, feeds):
    torch, config = library("torch"), json.loads((folder / "config.json").read_text())
    kind = getattr(library("transformers"), config["architectures"][0])
    with torch.no_grad():
        model = kind.from_pretrained(folder, dtype=torch.float32)
        outputs = model(**{name: torch.from_numpy(array) for name, array in feeds.items()})
    return {name: each.numpy() for name, each in outputs.items()}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert np.abs(values[0] - values[-1]).max() > 0.01
        np.testing.assert_allclose(found[name], values, atol=1e-4, strict=True)


def texts(architecture, lengths=(21, 5, 12)):
    """Returns random rows of tokens, padded on the right."""
    random, settings = np.random.default_rng(0), architecture.settings
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.where(mask, random.integers(5, settings.vocab_size, mask.shape), settings.pad_token_id)
    types = {"token_type_ids": random.integers(0, 2, mask.shape)}
    has_types = architecture.family.layout in ("bert", "roberta")
    return {"input_ids": ids, "attention_mask": mask} | (types if has_types else {})


def check_text(folder, **options):
    architecture, weights = opened(folder)
    feeds = texts(architecture, **options)
    graph = padded_graph(architecture, weights, list(feeds))
    assert_same(run(graph, feeds), in_transformers(folder, feeds))
    return graph, feeds


def check_images(folder, size=(32, 32)):
    feeds = {"pixel_values": np.random.default_rng(0).standard_normal((3, 3, *size), np.float32)}
    graph = image_graph(*opened(folder), size)
    assert_same(run(graph, feeds), in_transformers(folder, feeds))
    return graph, feeds


def check_rows_are_independent(graph, feeds, folder):
    onnx.save(graph, folder / "graph.onnx")
    check_rows_stay_apart(OnnxGraph(folder / "graph.onnx"), [feeds])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text(tmp_path, family, head):
    labels = LABELS if head.endswith("Classification") else ()
    graph, feeds = check_text(tiny_text_model(tmp_path, family, head, labels=labels, max_tokens=24))
    check_rows_are_independent(graph, feeds, tmp_path)


@pytest.mark.parametrize("head", ["", "ImageClassification"])
@pytest.mark.parametrize(
    ("family", "config", "size"),
    [
        ("vit", {}, (32, 32)),
        ("vit", {"qkv_bias": False, "pooler_act": "relu", "pooler_output_size": 5}, (32, 32)),
        ("vit", {"image_size": [32, 20], "patch_size": [8, 4], "layer_norm_eps": 0.1}, (32, 20)),
        ("dinov2", {}, (32, 32)),
        ("dinov2", {"image_size": 72, "mlp_ratio": 2}, (32, 32)),
        ("dinov2", {"use_swiglu_ffn": True}, (60, 24)),
        ("dinov2_with_registers", {"image_size": 72}, (32, 100)),
        ("dinov2_with_registers", {"num_register_tokens": 0, "use_swiglu_ffn": True}, (24, 24)),
    ],
    ids=str,
)
def test_images(tmp_path, family, config, size, head):
    graph, feeds = check_images(tiny_image_model(tmp_path, family, head, labels=LABELS, **config), size)
    check_rows_are_independent(graph, feeds, tmp_path)


@pytest.mark.parametrize(
    "activation",
    [
        "gelu_python",
        "gelu_new",
        "gelu_fast",
        "gelu_pytorch_tanh",
        "quick_gelu",
        "relu",
        "silu",
        "swish",
        "tanh",
        "linear",
    ],
)
def test_activations(tmp_path, activation):
    check_text(tiny_text_model(tmp_path, "bert", "MaskedLM", hidden_act=activation))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {"tie_word_embeddings": False, "layer_norm_eps": 0.1}),
        ("roberta", {"tie_word_embeddings": False, "hidden_act": "relu", "pad_token_id": 0}),
        ("distilbert", {"tie_word_embeddings": False, "activation": "relu"}),
        ("distilbert", {"sinusoidal_pos_embds": True, "layer_norm_eps": 0.1, "hidden_act": "relu"}),
        ("mpnet", {"tie_word_embeddings": False, "pad_token_id": 0}),
    ],
    ids=str,
)
def test_settings_are_honoured_or_ignored_as_in_transformers(tmp_path, family, config):
    check_text(tiny_text_model(tmp_path, family, "MaskedLM", **config))


def test_mpnets_bias_at_every_distance(tmp_path):
    check_text(tiny_text_model(tmp_path, "mpnet", max_tokens=160), lengths=(160, 140))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_row_with_no_mask_or_types_and_one_that_is_too_long(tmp_path, family):
    architecture, weights = opened(tiny_text_model(tmp_path, family, max_tokens=8))
    graph = padded_graph(architecture, weights, ["input_ids"])
    feeds = {"input_ids": texts(architecture, (8, 3))["input_ids"]}
    assert_same(run(graph, feeds), in_transformers(tmp_path, feeds))
    openvino, too_long = library("openvino"), {"input_ids": np.full((1, 9), 7)}
    compiled = openvino.compile_model(openvino.Core().read_model(graph.SerializeToString()), "CPU")
    with pytest.raises(RuntimeError, match="shape"):
        compiled(too_long)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_in_shards(tmp_path, dtype):
    source = tiny_text_model(tmp_path / "whole", "bert", "MaskedLM")
    model = library("transformers").AutoModelForMaskedLM.from_pretrained(source, dtype=dtype)
    model.save_pretrained(folder := tmp_path / "m", max_shard_size="5KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    check_text(folder)
    shards[1].unlink()
    with pytest.raises(SetupError, match=f"lacks {shards[1].name}"):
        opened(folder)


def test_old_names_and_either_prefix(tmp_path):
    path = tiny_text_model(tmp_path) / "model.safetensors"
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in load_file(path).items()
    }
    save_file(renamed, path, {"format": "pt"})
    check_text(tmp_path)


@pytest.mark.parametrize(("family", "config"), [("vit", {}), ("dinov2", {"use_swiglu_ffn": True})])
def test_a_state_dict_under_transformers_inner_names(tmp_path, family, config):
    tiny_image_model(tmp_path, family, **config)
    model = library("transformers").AutoModelForImageClassification.from_pretrained(tmp_path)
    weights = {name: each.numpy().copy() for name, each in model.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    check_images(tmp_path)


@pytest.mark.parametrize(("make", "family"), [(tiny_text_model, "bert"), (tiny_image_model, "vit")])
def test_a_pooler_without_weights_is_left_out(tmp_path, make, family):
    def outputs():
        return [each.name for each in find_recipe(locate(str(tmp_path))).convert([]).graph.graph.output]

    path = make(tmp_path, family, "") / "model.safetensors"
    (tmp_path / "preprocessor_config.json").unlink(missing_ok=True)
    assert outputs() == ["last_hidden_state", "pooler_output"]
    save_file({name: array for name, array in load_file(path).items() if "pooler" not in name}, path)
    assert outputs() == ["last_hidden_state"]


def test_weights_that_do_not_fit_are_refused(tmp_path):
    def refusal():
        with pytest.raises(SetupError) as raised:
            padded_graph(*opened(tmp_path), ["input_ids"])
        return str(raised.value)

    path = tiny_text_model(tmp_path, "bert", "TokenClassification") / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"classifier.weight": weights["classifier.weight"].astype(np.int8)}, path)
    assert "classifier.weight is of the type I8" in refusal()
    change_config(tmp_path, id2label=dict(enumerate(LABELS)))
    assert "classifier.weight has the shape [2, 16], not [3, 16]" in refusal()
    change_config(tmp_path, num_hidden_layers=3)
    assert "encoder.layer.2.attention.self.query.weight is missing" in refusal()
    path.write_bytes(path.read_bytes()[:-9])
    assert "model.safetensors is corrupt" in refusal()


def test_relative_positions_are_not_dropped_by_the_export(tmp_path):
    path = tiny_text_model(tmp_path, position_embedding_type="relative_key") / "model.safetensors"
    distances = {"encoder.layer.0.attention.self.distance_embedding.weight": np.ones((127, 8), np.float32)}
    save_file(load_file(path) | distances, path, {"format": "pt"})
    with pytest.raises(SetupError, match="relative `position_embedding_type`"):
        find_recipe(locate(str(tmp_path))).convert([])


def test_a_vit_takes_only_its_own_size(tmp_path):
    tiny_image_model(tmp_path, image_size=40)
    with pytest.raises(SetupError, match=r"cannot take pictures of 32 x 32: its `image_size` is 40 x 40"):
        find_recipe(locate(str(tmp_path))).convert([])


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "electra"},
        {"architectures": ["BertForMultipleChoice"]},
        {"architectures": ["RobertaForMaskedLM"]},
        {"hidden_act": "mish"},
        {"hidden_size": "768"},
        {"num_attention_heads": 7},
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"pruned_heads": {"0": [1]}},
        {"auto_map": {"AutoModel": "own.Model"}},
        {"quantization_config": {"load_in_8bit": True}},
        {"is_causal": True},
    ],
    ids=str,
)
def test_a_setting_that_is_not_reproduced_is_named(setting):
    plain = {"model_type": "bert", "pruned_heads": {}, "is_decoder": False, "num_beams": 1}
    assert why_not_built(plain) is None
    assert next(iter(setting)) in why_not_built(plain | setting)
