"""Files of text samples, as people save them."""

import pytest
from models import tiny_text_classifier

from haizen.compiler.checking.samples import load_samples, needed_to_judge
from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec
from haizen.tasks.base import create_task
from haizen.tasks.classify_text.config import ClassifyTextConfig
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.text.config import TextSettings

TEXTS = ["good café", "bad film", "the film"]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    specs = (TensorSpec("input_ids", "int64", (None, None)),)
    graph = Signature("graph", "tensors", "tensors", specs, specs)
    folder = tiny_text_classifier(tmp_path_factory.mktemp("text"))
    return create_task(ClassifyTextConfig(TextSettings(40), Classes()), graph, folder)


def texts_in(path, task):
    return sorted(sample.instance for sample in load_samples(str(path), task, 0.97).judged)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.txt", "\n".join(TEXTS).encode()),
        ("s.txt", "\r\n\r\n".join([*TEXTS, ""]).encode("utf-8-sig")),
        ("s.TXT", "\r".join(TEXTS).encode("utf-16")),
        ("s.jsonl", '"good café"\r\n{"text": "bad film"}\n\n"the film"\n{broken\n'.encode("utf-8-sig")),
    ],
)
def test_one_sample_a_line(tmp_path, task, name, content):
    (tmp_path / name).write_bytes(content)
    assert texts_in(tmp_path / name, task) == sorted(TEXTS)


def test_one_sample_a_file(tmp_path, task):
    for name, text in zip(["a.txt", "b.txt", "c", ".DS_Store"], [*TEXTS, "was"], strict=True):
        (tmp_path / name).write_text(text)
    assert texts_in(tmp_path, task) == sorted(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("s.csv", b"text,label\ngood,1\n", "is a table"), ("s.txt", "café".encode("cp1252"), "not valid utf-8")],
)
def test_what_would_be_misread_is_refused(tmp_path, task, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=cause):
        texts_in(tmp_path / name, task)


def test_a_stricter_agreement_needs_more_samples():
    assert [needed_to_judge(share) for share in (0.5, 0.97, 0.99, 0.995, 1)] == [50, 50, 100, 200, 1000]
    assert [needed_to_judge(share, ranks=True) for share in (0.97, 0.995, 0.999)] == [50, 50, 250]
