"""Tokenizers that are read without transformers give its very tokens and offsets."""

import json

import pytest
from models import WORDS, tiny_text_classifier
from support import library
from tiny_hub_models import tiny_tokenizer
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from haizen.artifacts.locate import locate
from haizen.compiler.importers.detect import find_recipe
from haizen.core.errors import SetupError
from haizen.tasks.common.text.tokenizer_config import input_names, read_tokenizer
from haizen.tasks.config_files import UnknownTask

pytestmark = pytest.mark.slow

TEXTS = (
    "The Café's ÜBER-naïve owner didn't pay $1,234.50 (again)!",
    "  Anna  lives in 東京。\tParis 🙄 \n",
    "a [SEP] b </s> c <mask> d [MASK] the Novelty novelty <extra> film",
)
LSTRIP = {"content": "<mask>", "lstrip": True, "rstrip": False, "normalized": True, "single_word": False}


def write(folder, files):
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))


def assert_as_in_transformers(folder):
    theirs, files = library("transformers").AutoTokenizer.from_pretrained(folder), locate(str(folder))
    ours = Tokenizer.from_str(read_tokenizer(files, may_guess=True).to_str())
    for texts in (*zip(TEXTS), TEXTS[:2]):
        found, (expected,) = ours.encode(*texts), theirs(*texts).encodings
        for part in ("tokens", "ids", "offsets", "type_ids", "word_ids", "special_tokens_mask"):
            assert getattr(found, part) == getattr(expected, part), part
        assert ours.decode(found.ids) == theirs.backend_tokenizer.decode(found.ids)
    return set(input_names(files)) == set(theirs.model_input_names)


@pytest.mark.parametrize(
    ("family", "files"),
    [
        ("bert", {}),
        ("bert", {"tokenizer_config.json": {"do_lower_case": False, "max_len": 512, "init_inputs": []}}),
        ("bert", {"tokenizer_config.json": {"strip_accents": False, "tokenize_chinese_chars": False}}),
        ("bert", {"tokenizer_config.json": {"tokenizer_class": "DistilBertTokenizerFast"}}),
        (
            "bert",
            {"tokenizer_config.json": {"cls_token": "a"}, "special_tokens_map.json": {"cls_token": "?"}},
        ),
        ("mpnet", {}),
        ("roberta", {}),
        ("roberta", {"tokenizer_config.json": {"add_prefix_space": True}}),
        ("roberta", {"tokenizer_config.json": {"trim_offsets": False}}),
        ("roberta", {"tokenizer_config.json": {"mask_token": LSTRIP | {"__type": "AddedToken"}}}),
        ("roberta", {"special_tokens_map.json": {"mask_token": LSTRIP}}),
    ],
    ids=str,
)
def test_a_vocabulary_without_tokenizer_json(tmp_path, family, files):
    tiny_tokenizer(family).backend_tokenizer.model.save(str(tmp_path))
    write(tmp_path, {"config.json": {"model_type": family}} | files)
    assert assert_as_in_transformers(tmp_path)


def test_tokens_that_were_added_to_a_vocabulary(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    files = {
        "config.json": {"model_type": "distilbert"},
        "added_tokens.json": {"<extra>": len(tokenizer) + 1, "novelty": len(tokenizer)},
        "tokenizer_config.json": {"additional_special_tokens": ["<extra>"]},
    }
    write(tmp_path, files)
    assert_as_in_transformers(tmp_path)
    write(tmp_path, {"added_tokens.json": {"<extra>": 9000}})
    with pytest.raises(UnknownTask, match=r"`added_tokens\.json` contradicts"):
        read_tokenizer(locate(str(tmp_path)))


@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet", "roberta", "xlm-roberta"])
def test_a_tokenizer_as_transformers_saves_it(tmp_path, family):
    tiny_tokenizer(family).save_pretrained(tmp_path)
    write(tmp_path, {"config.json": {"model_type": family}})
    assert assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("named", ["XLMRobertaTokenizer", "CamembertTokenizer", "PreTrainedTokenizerFast"])
def test_a_sentencepiece_tokenizer_as_older_versions_saved_it(tmp_path, named):
    tokenizer = tiny_tokenizer("xlm-roberta").backend_tokenizer
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(" {2,}"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(
        tmp_path, {"config.json": {"model_type": "bert"}, "tokenizer_config.json": {"tokenizer_class": named}}
    )
    assert assert_as_in_transformers(tmp_path)


def test_an_onnx_graph_beside_a_vocabulary_gets_its_task(tmp_path):
    (tiny_text_classifier(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join([*WORDS[:-3], "[CLS]", "[SEP]", "[MASK]"]))
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}})
    imported = find_recipe(locate(str(tmp_path))).convert([])
    assert imported.task.task_name == "classify-text"
    assert Tokenizer.from_str(imported.tokenizer).encode("GOOD").tokens == ["[CLS]", "good", "[SEP]"]


def test_a_vocabulary_that_is_absent_or_corrupt_is_named(tmp_path):
    write(tmp_path, {"config.json": {"model_type": "roberta"}, "tokenizer_config.json": {}, "vocab.json": []})
    with pytest.raises(UnknownTask, match=r"no tokenizer\.json, and no vocabulary"):
        read_tokenizer(locate(str(tmp_path)))
    (tmp_path / "merges.txt").write_text("")
    with pytest.raises(SetupError, match=r"vocab\.json or merges\.txt is corrupt"):
        read_tokenizer(locate(str(tmp_path)))
