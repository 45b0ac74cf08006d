"""--labels, and the labels.txt or classes.txt beside a model."""

import json
import shutil

import numpy as np
import pytest
from fitting import fitted, refusal
from keep_formats import two_cell_detector
from models import doubler, save_graph, tiny_text_classifier
from pictures import saved
from PIL import Image
from support import serve

import haizen
from haizen.artifacts.changes import fingerprint_of
from haizen.compiler import prepare
from haizen.core.errors import BadInput
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.serialization.synset import read_synset

COLOURS = ("red", "green", "blue")
GREEN = Image.new("RGB", (30, 20), (0, 255, 0))


def colours(path, shape="N, 3, 8, 8"):
    """Each class is the mean of one channel."""
    axes = [1, 2] if shape.endswith("3") else [2, 3]
    text = f"(float[{shape}] x) => (float[N, 3] y) {{ y = ReduceMean<axes = {axes}, keepdims = 0>(x) }}"
    return save_graph(path, text)


def write(path, names=COLOURS):
    path.write_text("\n".join(names))
    return str(path)


def test_a_bare_graph_with_labels_serves_photos(tmp_path):
    model, labels = colours(tmp_path / "m/model.onnx", "N, 8, 8, 3"), write(tmp_path / "names")
    with serve(model, "--task", "classify-image", "--labels", labels, "--preprocess", "imagenet") as server:
        best = server.answer(saved(GREEN, "PNG"))[0]
    logits = np.exp((np.array([0, 1, 0]) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
    assert best == {"label": "green", "index": 1, "score": pytest.approx(logits[1] / logits.sum(), abs=1e-5)}


def test_the_cache_and_a_restart_follow_the_file_beside_a_model(tmp_path):
    spec = ModelSpec(source=str(colours(tmp_path / "model.onnx")), preprocess="0-1")
    write(tmp_path / "classes.txt")
    order = CompileOrder("m", spec, str(bundle := tmp_path / "m.haizen"))
    prepare.write_bundle(order)
    before = fingerprint_of(order)
    write(tmp_path / "classes.txt", ("rot", "grün", "blau"))
    assert fingerprint_of(order) != before
    assert haizen.load(spec.source, preprocess="0-1")(GREEN)[0]["label"] == "grün"
    # A bundle keeps its own names until the flag gives others.
    assert haizen.load(bundle)(GREEN)[0]["label"] == "green"
    assert haizen.load(bundle, labels=["rouge", "vert", "bleu"])(GREEN)[0]["label"] == "vert"


def test_a_file_beside_a_bare_graph_changes_nothing_until_preprocessing_is_given(tmp_path):
    colours(tmp_path / "onnx/model.onnx")
    (labels := tmp_path / "onnx/labels.txt").write_bytes(b"\xff\0 not labels")
    bare = fitted(tmp_path)
    assert bare.model.task.task_name == "tensors"
    assert "With --preprocess imagenet|0-1|0-255|FILE, it classifies photos" in bare.notes[0]
    assert "labels.txt: expected text" in refusal(tmp_path, preprocess="0-1")
    write(labels)
    assert "give --preprocess" in refusal(tmp_path, task="classify-image")
    assert fitted(tmp_path, preprocess="0-1").model.labels == COLOURS
    write(labels.with_name("classes.txt"), COLOURS[::-1])
    assert "labels.txt and classes.txt differ" in refusal(tmp_path, preprocess="0-1")
    assert fitted(tmp_path, preprocess="0-1", labels='["a", "b", "c"]').model.labels == ("a", "b", "c")


@pytest.mark.parametrize("shape", ["N, 8, 8, 3", "N, 3, H, W"])
def test_an_archive_that_took_tensors_still_does_despite_its_synset(tmp_path, shape):
    colours(tmp_path / "m/model.onnx", shape)
    write(tmp_path / "m/synset.txt")
    archive = shutil.make_archive(str(tmp_path / "model"), "gztar", tmp_path / "m")
    bare = fitted(archive)
    assert bare.model.task.task_name == "tensors"
    assert "by the names in synset.txt" in bare.notes[0]


@pytest.mark.parametrize(
    ("shape", "given"),
    [("N, 3, H, W", [1, 3, 12, 10]), ("N, C, H, W", [1, 3, 12, 10]), ("N, H, W, 3", [1, 12, 10, 3])],
)
def test_a_free_size_is_asked_for(tmp_path, shape, given):
    model, flags = colours(tmp_path / "m.onnx", shape), {"task": "classify-image", "preprocess": "0-1"}
    assert """--input-shapes with the size that it was trained on, as in '{"x": [1, """ in refusal(
        model, **flags
    )
    assert list(fitted(model, input_shapes=json.dumps({"x": given}), **flags).model.task.input_shape) == given


def test_labels_that_do_not_fit_are_refused(tmp_path):
    model, two = colours(tmp_path / "m.onnx"), write(tmp_path / "two.txt", "ab")
    assert "two.txt has 2 labels, but the model has 3 classes" in refusal(model, labels=two, preprocess="0-1")
    assert "No such file" in refusal(model, labels=str(tmp_path / "none.txt"))
    assert "--labels names the classes of" in refusal(doubler(tmp_path / "d.onnx"), labels=two)
    assert "its task is tensors" in refusal(model, labels=two, task="tensors")


def test_a_single_score_gets_no_softmax(tmp_path):
    text = "(float[N, 3, 8, 8] x) => (float[N, 1] y) { m = ReduceMean<axes = [1, 2, 3]>(x) y = Flatten(m) }"
    model = save_graph(tmp_path / "m.onnx", text)
    assert fitted(model, labels='["lit"]', preprocess="imagenet").model.task.classes.activation == "sigmoid"


def test_a_configs_own_names_give_way_only_to_the_flag(tmp_path):
    folder = tiny_text_classifier(tmp_path)
    labels = write(folder / "labels.txt", ("no", "yes"))
    kept = fitted(folder)
    assert kept.model.labels == ("sad", "glad")
    assert any("labels.txt is not used" in note for note in kept.notes)
    assert fitted(folder, labels=labels).model.labels == ("no", "yes")
    config = json.loads((folder / "config.json").read_text()) | {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert fitted(folder).model.labels == ("no", "yes")
    write(folder / "labels.txt")
    assert "labels.txt has 3 labels, but the model has 2 classes" in refusal(folder)


def test_a_detectors_classes(tmp_path):
    model, labels = two_cell_detector(tmp_path / "m.onnx"), write(tmp_path / "labels.txt")
    settings = {"layout": "ssd", "background": "first", "resize": "stretch", "mean": 0, "std": 255}
    assert fitted(model, detection=json.dumps(settings)).model.task.labels == ("background", *COLOURS)
    assert "the model has 4 classes" in refusal(model, detection=json.dumps(settings), labels='["a"]')
    assert "give one" in refusal(model, detection=json.dumps(settings | {"labels": COLOURS}), labels=labels)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcat\r\nhot dog\r\n\r\n",
        "0 cat\n1 hot dog\n",
        "1: hot dog\n0: cat",
        "0,cat\n1,hot dog",
        "hot dog\t1\ncat\t0",
        '{"hot dog": 1, "cat": 0}',
        '["cat", "hot dog"]',
    ],
)
def test_labels_as_people_save_them(text):
    assert read_synset(text.encode()) == ("cat", "hot dog")


def test_numbers_in_labels():
    for names in (("1 star", "2 stars"), ("0 euros", "5 euros"), ("class 0", "class 1"), ("1", "0")):
        assert read_synset("\n".join(names).encode()) == names
    assert read_synset(b"0  person\n2  car") == ("person", "1", "car")
    with pytest.raises(BadInput, match="line 2 starts a map or a list"):
        read_synset(b'// exported\n["cat", "dog"]')
    folders = [f"{number} {name}" for number, name in enumerate("abcdefghijk")]
    assert read_synset("\n".join(folders).encode()) == tuple("abcdefghijk")
    with pytest.raises(BadInput, match="alphabetical order"):
        read_synset("\n".join(sorted(folders)).encode())
    with pytest.raises(BadInput, match="the same number"):
        read_synset(b'{"cat": 0, "dog": 0}')
