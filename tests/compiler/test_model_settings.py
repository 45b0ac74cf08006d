"""Each setting in a model's config files is honoured or refused. The model's own library is the judge."""

import json

import msgspec
import numpy as np
import onnx
import pytest
from models import WORDS, save_graph, tiny_text_classifier
from onnx import numpy_helper
from pictures import picture, saved
from support import library
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from haizen.artifacts.locate import locate
from haizen.compiler.checking.reference import Reference
from haizen.compiler.importers.detect import find_recipe
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.tasks.common.images import image_config
from haizen.tasks.common.images.image_fit import fit_image
from haizen.tasks.common.text.tokenizer_config import read_tokenizer
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.recognition import recognise

TEXT = "The GOOD café 東京 was [MASK] bad"
MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
CHAT = {"message": {"method": "forward", "method_output_name": "last_hidden_state", "format": "flat"}}


def write(folder, files):
    for name, settings in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(settings))
    return locate(str(folder))


def bert_tokenizer(folder, settings):
    """Its tokenizer.json is cased, and keeps accents."""
    words = [*WORDS, "[CLS]", "[SEP]", "[MASK]", "The", "cafe", "東", "京", "東京"]
    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 13), ("[CLS]", 12))
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "BertTokenizer", "mask_token": "[MASK]"}
    return write(folder, {"tokenizer_config.json": named | settings})


def checked(folder, build, **settings):
    """The compiler's first steps, up to its trials: the task, and the reference with its checks."""
    build.mkdir()
    imported = find_recipe(locate(str(folder))).convert([])
    compilation = OnnxStrategy("m", imported, [], ModelSpec(**settings), build)
    compilation.ask_the_reference()
    return compilation


def answer_of(compilation, instance):
    task = compilation.task
    reference = Reference(compilation.folder, compilation.model, task)
    feeds, context, _ = task.prepare(instance, {}, {})
    return task.present(reference.answer(feeds), {}, context)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"sentence_bert_config.json": {"modality_config": CHAT}}, "sets `modality_config`"),
        ({"sentence_bert_config.json": {"processing_kwargs": {"text": {"max_length": 4}}}}, "processing_kw"),
        ({"sentence_roberta_config.json": {"novelty": 1}}, "unknown setting 'novelty'"),
        ({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "sets `model_type`"),
        ({"config_sentence_transformers.json": {"model_type": "CrossEncoder"}}, "cross-encoder"),
        ({"1_Pooling/config.json": {"pooling_mode": "mean", "layers": 4}}, "unknown setting 'layers'"),
        ({"modules.json": [MODULES[0] | {"type": "custom.Transformer"}, MODULES[1]]}, "custom.Transformer"),
        ({"tokenizer_config.json": {"split_special_tokens": True}}, "sets `split_special_tokens`"),
        ({"tokenizer_config.json": {"normalize_digits": True}}, "unknown setting 'normalize_digits'"),
        ({"tokenizer.json": {"truncation": {"direction": "Left"}}}, "truncates on the left"),
        (
            {
                "config.json": {
                    "architectures": ["BertForSequenceClassification"],
                    "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity",
                }
            },
            "cross-encoder",
        ),
    ],
)
def test_a_text_setting_that_is_not_reproduced_is_refused(tmp_path, files, cause):
    plain = {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode": "mean"}}
    assert recognise(write(tmp_path, plain), "text").pooling == ("mean",)
    with pytest.raises(UnknownTask, match=cause):
        recognise(write(tmp_path, files), "text")


@pytest.mark.parametrize(
    "settings", [{"add_bos_token": False}, {"cls_token": "the"}, {"unk_token": "the"}, {"pad_token": "<pad>"}]
)
def test_without_transformers_a_contradiction_is_refused(tmp_path, settings):
    with pytest.raises(UnknownTask, match=f"`{next(iter(settings))}` contradicts"):
        read_tokenizer(bert_tokenizer(tmp_path, settings))


def test_a_setting_that_no_class_would_apply_must_agree_with_tokenizer_json(tmp_path):
    tiny_text_classifier(tmp_path)
    assert read_tokenizer(write(tmp_path, {"tokenizer_config.json": {"do_lower_case": True}})).encode(
        "GOOD"
    ).ids == [2]
    with pytest.raises(UnknownTask, match="`do_lower_case` contradicts"):
        read_tokenizer(write(tmp_path, {"tokenizer_config.json": {"do_lower_case": False}}))


def test_only_berts_own_classes_lowercase_by_default(tmp_path):
    assert read_tokenizer(bert_tokenizer(tmp_path, {})).encode("The").tokens[1] == "the"
    cased = bert_tokenizer(tmp_path, {"tokenizer_class": "HerbertTokenizer"})
    assert read_tokenizer(cased).encode("The").tokens[1] == "The"


def test_a_prefix_space_is_added_as_tokenizer_config_says(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "good": 1, "Ġgood": 2, "Ġa": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    assert read_tokenizer(write(tmp_path, {"tokenizer_config.json": settings})).encode("good").ids == [2]


def test_a_masked_language_models_logits_are_not_pooled(tmp_path):
    tiny_text_classifier(tmp_path)
    write(tmp_path, {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode": "mean"}})
    assert "is not the tokens' vectors" in find_recipe(locate(str(tmp_path))).convert([]).notes[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"do_flip_channel_order": True}, "unknown setting 'do_flip_channel_order'"),
        ({"do_resize": None}, "does not resize"),
        ({"image_mean": None}, "needs `image_mean`"),
        ({"use_square_size": True}, "use_square_size"),
        ({"data_format": "channels_last"}, "sets `data_format`"),
        ({"size": {"height": 8, "width": 8, "longest_edge": 4}}, "is not supported"),
    ],
)
def test_an_image_setting_that_is_not_reproduced_is_refused(settings, cause):
    with pytest.raises(UnknownTask, match=cause):
        image_config.transformers_settings(settings, "vit")


def test_a_timm_model_that_transformers_saved_is_a_classifier(tmp_path):
    config = {
        "architecture": "resnet18",
        "architectures": ["TimmWrapperForImageClassification"],
        "do_pooling": True,
        "dtype": "float32",
        "initializer_range": 0.02,
        "label_names": ["cat", "dog"],
        "model_args": None,
        "model_type": "timm_wrapper",
        "num_classes": 2,
        "pretrained_cfg": {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.5] * 3},
        "problem_type": "single_label_classification",
        "transformers_version": "5.27.1",
    }
    task = recognise(write(tmp_path, {"config.json": config}), "image")
    assert (task.classes.labels, task.image.crop) == (("cat", "dog"), (64, 64))
    config["problem_type"] = "multi_label_classification"
    with pytest.raises(UnknownTask, match=r"multi_label_classification, is not supported for a timm model$"):
        recognise(write(tmp_path, {"config.json": config}), "image")


def test_timms_settings_are_honoured_or_refused():
    fixed = {"pretrained_cfg": {"fixed_input_size": True}, "model_args": {"img_size": 96}}
    assert image_config.timm_settings(fixed).crop == (96, 96)
    for config, cause in (
        ({"pretrained_cfg": {"bgr": True}}, "unknown setting 'bgr'"),
        ({"pretrained_cfg": {}, "mean": [0, 0, 0]}, "`mean` outside `pretrained_cfg`"),
        ({"pretrained_cfg": {"label_offset": 1}}, "sets `label_offset`"),
    ):
        with pytest.raises(UnknownTask, match=cause):
            image_config.timm_settings(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": False},
        {"do_lower_case": True, "strip_accents": False},
        {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False},
        {"do_lower_case": True, "tokenizer_class": "PreTrainedTokenizerFast"},
        {"do_basic_tokenize": False, "never_split": ["GOOD"], "init_inputs": [], "num_labels": 3},
        {"tokenizer_class": "MPNetTokenizer", "cls_token": "[CLS]", "sep_token": "[SEP]"},
    ],
    ids=str,
)
def test_tokenizer_config_overrides_tokenizer_json_as_in_transformers(tmp_path, settings):
    files = bert_tokenizer(tmp_path, settings)
    expected = library("transformers").AutoTokenizer.from_pretrained(tmp_path)(TEXT)["input_ids"]
    assert read_tokenizer(files).encode(TEXT).ids == expected


@pytest.mark.slow
def test_an_onnx_text_model_is_checked_against_transformers_tokenizer(tmp_path):
    library("transformers")
    folder = tiny_text_classifier(tmp_path / "m")
    model = onnx.load(folder / "model.onnx")
    table = np.resize(numpy_helper.to_array(model.graph.initializer[0]), (20, 2))
    table[len(WORDS) :] = 0
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(table, "table"))
    onnx.save(model, folder / "model.onnx")
    bert_tokenizer(folder, {"do_lower_case": True})
    compilation = checked(folder, tmp_path / "build")
    assert "The graph's inputs match those of transformers on 6 texts." in compilation.notes
    assert answer_of(compilation, "GOOD GOOD bad")[0]["label"] == "glad"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"do_normalize": None}),
        ("ViT", {"do_rescale": None, "do_normalize": False}),
        ("ViT", {"size": 64, "default_to_square": False, "do_center_crop": True, "crop_size": 48}),
        ("CLIP", {"size": 230, "default_to_square": True}),
        ("CLIP", {"use_square_size": True}),
        ("DeiT", {"do_center_crop": None}),
    ],
    ids=str,
)
def test_an_image_processors_settings_are_honoured_as_in_transformers(tmp_path, kind, settings):
    given = {"image_processor_type": f"{kind}ImageProcessor"} | settings
    write(tmp_path, {"preprocessor_config.json": given})
    theirs = library("transformers").AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    ours, photo = image_config.transformers_settings(given, ""), picture(401, 300)
    pixels = fit_image(saved(photo, "PNG"), msgspec.structs.replace(ours, fast=False))
    found = ((pixels - np.array(ours.mean)) / ours.std).transpose(2, 0, 1)
    np.testing.assert_allclose(found, theirs(photo)["pixel_values"][0], atol=1e-4)


@pytest.mark.slow
def test_a_path_that_differs_from_the_librarys_is_refused(tmp_path, monkeypatch):
    library("transformers")
    folder = tmp_path / "m"
    body = "y = ReduceMean<axes = [2, 3], keepdims = 0>(x)"
    save_graph(folder / "model.onnx", f"(float[N, 3, 224, 224] x) => (float[N, 3] y) {{ {body} }}")
    config = {"architectures": ["ViTForImageClassification"], "model_type": "vit", "num_labels": 3}
    write(folder, {"config.json": config, "preprocessor_config.json": {"do_resize": True}})
    assert "match those of transformers on 2 photos" in " ".join(checked(folder, tmp_path / "right").notes)
    # As if a new version of transformers had changed a default.
    monkeypatch.setitem(image_config.PROCESSORS, "ViT", {"resample": 3})
    with pytest.raises(SetupError, match=r"does not answer as transformers does: .* pixels differ"):
        checked(folder, tmp_path / "wrong")
    with pytest.raises(SetupError, match=r"does not answer as transformers does: .* pixels differ"):
        checked(folder, tmp_path / "named", task="classify-image")
    assert "transformers" not in " ".join(checked(folder, tmp_path / "bare", task="tensors").notes)


def test_a_task_that_is_asked_for_is_refused_with_the_setting_that_prevents_it(tmp_path):
    folder = tiny_text_classifier(tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    write(folder, {"config.json": config | {"problem_type": "ranking"}})
    with pytest.raises(SetupError, match=r"cannot do the task classify-text, .* its problem_type, ranking"):
        checked(folder, tmp_path / "build", task="classify-text")


@pytest.mark.slow
def test_an_embedding_follows_truncate_dim_and_an_older_file_of_settings(tmp_path):
    transformers, sentence_transformers = library("transformers"), library("sentence_transformers")
    library("torch").manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=20, initializer_range=0.5, **sizes)
    transformers.BertModel(config).save_pretrained(folder := tmp_path / "m")
    bert_tokenizer(folder, {"do_lower_case": False})
    normalize = {"idx": 2, "name": "2", "path": "2_Norm", "type": "sentence_transformers.models.Normalize"}
    files = {
        "modules.json": [*MODULES, normalize],
        "1_Pooling/config.json": {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True},
        "sentence_distilbert_config.json": {"max_seq_length": 9, "do_lower_case": True},
        "config_sentence_transformers.json": {"truncate_dim": 5},
    }
    write(folder, files)
    compilation = checked(folder, tmp_path / "build")
    assert "inputs and answers match those of sentence-transformers" in " ".join(compilation.notes)
    expected = sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(TEXT * 2)
    assert len(expected) == 5
    np.testing.assert_allclose(answer_of(compilation, TEXT * 2), expected, atol=1e-5)
