"""Photos as people send them get the answer of the clean, upright photo."""

import base64
import json
import subprocess

import msgspec
import numpy as np
import pytest
from models import LABELS
from pictures import FORMS, picture, saved, turned
from PIL import Image
from support import library

from haizen.tasks.common.images import image_fit
from haizen.tasks.common.images.config import ImageSettings

SETTINGS = ImageSettings(235, (224, 224), "bicubic", (0, 0, 0), (1, 1, 1))
EXACT = msgspec.structs.replace(SETTINGS, fast=False)
JPEG = saved(picture())


@pytest.fixture(params=["simd", "pillow"])
def fit(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(image_fit, "simd", None)
    return lambda data, settings=SETTINGS: image_fit.fit_image(data, settings).astype(int)


def scores(answer):
    return {each["index"]: each["score"] for each in answer}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_pixels_and_answer(form, fit, photo_server):
    seen, save = FORMS[form]
    data, clean = save(picture()), saved(seen(picture()).convert("RGB"), "PNG")
    assert np.abs(fit(data) - fit(clean)).mean() < 1.5
    assert np.abs(fit(data, EXACT) - fit(clean, EXACT)).mean() < 1.5
    found, expected = (scores(photo_server.answer(each, params={"top_k": 8})) for each in (data, clean))
    assert found == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(333, 250), (250, 335), (401, 401)])
def test_a_turned_picture_is_cropped_to_the_very_same_pixels(orientation, size, fit):
    noise = Image.fromarray(np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8))
    assert np.abs(fit(turned(noise, orientation, "PNG")) - fit(saved(noise, "PNG"), EXACT)).max() <= 2


@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 7])
@pytest.mark.parametrize("size", [(500, 375), (333, 500), (150, 97), (260, 900)])
def test_the_fast_path_rounds_as_the_exact_one_does(size, orientation, fit):
    """Resizing the height first would move one pixel in six."""
    noise = Image.fromarray(np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8))
    assert (fit(turned(noise, orientation, "PNG")) != fit(saved(noise, "PNG"), EXACT)).mean() < 0.02


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (235, 235), (100, 61), (640, 427), (236, 1001)])
@pytest.mark.slow
def test_the_exact_path_is_torchvisions(size):
    transforms = library("torchvision.transforms")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    expected = transforms.CenterCrop(224)(transforms.Resize(235, Image.Resampling.BICUBIC)(noise))
    assert np.array_equal(image_fit.fit_image(saved(noise, "PNG"), EXACT), expected)


@pytest.mark.parametrize("size", [(1001, 943), (2003, 1885), (4033, 3771)])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_reduced_decoding_keeps_the_geometry(size, orientation, fit):
    stripes = np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)
    data = turned(Image.fromarray(stripes).resize(size, Image.Resampling.BILINEAR), orientation)
    assert np.abs(fit(data) - fit(data, EXACT)).mean() < 1.2


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 1), (3, 40000), (8000, 6000)])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_extreme_sizes(size, format, photo_server):
    found = photo_server.answer(saved(Image.new("RGB", size, "teal"), format))
    expected = photo_server.answer(saved(Image.new("RGB", (300, 300), "teal"), format))
    assert scores(found) == pytest.approx(scores(expected), abs=1e-3)


def test_the_answer_is_ranked_labels(photo_server):
    answer = photo_server.answer(JPEG)
    assert [each["score"] for each in answer] == sorted((each["score"] for each in answer), reverse=True)
    assert [each["label"] for each in answer] == [LABELS[each["index"]] for each in answer]
    assert len(answer) == 5
    everything = photo_server.answer(JPEG, params={"top_k": 99})
    assert sum(each["score"] for each in everything) == pytest.approx(1)
    assert photo_server.answer(JPEG, params={"top_k": 1}) == everything[:1]


@pytest.mark.parametrize(
    "content_type",
    [
        None,
        "image/png",
        "application/x-www-form-urlencoded",
        "application/json",
        "text/plain",
        "multipart/form-data",
    ],
)
def test_any_content_type(content_type, photo_server):
    headers = {"Content-Type": content_type} if content_type else {}
    assert photo_server.answer(JPEG, headers=headers) == photo_server.answer(JPEG)


@pytest.mark.parametrize(
    "options",
    [
        ["--data-binary", "@{}"],
        ["--data-binary", "@{}", "-H", "Transfer-Encoding: chunked"],
        ["--data-binary", "@{}", "-H", "Expect: 100-continue"],
        ["--data-binary", "@{}", "--http1.0"],
        ["--data-binary", "@{}", "--http2"],
        ["-F", "file=@{}"],
        ["-F", "note=holiday", "-F", "anything=@{};type=text/plain"],
        ["-F", "data=<{}"],
    ],
    ids=" ".join,
)
def test_curl(options, photo_server, tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    options = [option.format(tmp_path / "a.jpg") for option in options]
    reply = subprocess.check_output(["curl", "-sS", *options, f"localhost:{photo_server.port}/predict"])
    assert json.loads(reply) == photo_server.answer(JPEG)


@pytest.mark.parametrize(
    "encode",
    [
        base64.b64encode,
        base64.urlsafe_b64encode,
        base64.encodebytes,
        lambda data: base64.urlsafe_b64encode(data + b"\0" * (1 - len(data) % 3 + 3)).rstrip(b"="),
        lambda data: b"data:image/jpeg;base64," + base64.b64encode(data),
    ],
)
def test_base64(encode, photo_server):
    expected, text = photo_server.answer(JPEG), encode(JPEG).decode()
    assert photo_server.answer(text) == expected
    assert photo_server.answer(json={"b64": text}) == expected
    assert photo_server.answer(json.dumps({"instances": [{"b64": text}]})) == {"predictions": [expected]}


def test_several_photos_in_one_request_keep_their_order(photo_server):
    photos = [saved(picture(seed=seed)) for seed in range(5)]
    expected = [
        pytest.approx(scores(photo_server.answer(photo, params={"top_k": 2})), abs=1e-5) for photo in photos
    ]
    instances = [{"b64": base64.b64encode(photo).decode()} for photo in photos]
    as_json = photo_server.answer(json={"instances": instances, "parameters": {"top_k": 2}})
    as_form = photo_server.answer(files=[("file", photo) for photo in photos], data={"top_k": "2"})
    assert list(map(scores, as_json["predictions"])) == expected
    assert list(map(scores, as_form["predictions"])) == expected


def test_the_bare_graph_is_offered_beside_the_task(photo_server):
    grey = ((128 / 255 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]).reshape(1, 3, 1, 1)
    inputs = {"pixel_values": np.tile(grey, (1, 1, 64, 64)).tolist()}
    (logits,) = photo_server.answer(json={"inputs": inputs}, params={"signature": "graph"})["outputs"][
        "logits"
    ]
    expected = dict(enumerate(np.exp(logits) / np.exp(logits).sum()))
    found = photo_server.answer(saved(Image.new("L", (99, 99), 128), "PNG"), params={"top_k": 8})
    assert scores(found) == pytest.approx(expected, abs=1e-4)


def test_a_photo_in_a_plain_field_beside_a_file_is_not_dropped(photo_server):
    assert len(photo_server.answer(files=[("a", JPEG), ("b", (None, JPEG))])["predictions"]) == 2
