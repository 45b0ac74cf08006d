"""Samples decide whether large JPEGs are decoded at a smaller scale than usual."""

import json

import numpy as np
import pytest
from fitting import fitted
from models import save_graph
from pictures import picture, saved
from PIL import Image
from support import library

from haizen.compiler.selection.confidence import lower_bound
from haizen.modalities.image.decode import ImageFile
from haizen.tasks.common.images.image_fit import fit_image


def classifier(folder, body, **constants):
    save_graph(
        folder / "model.onnx", f"(float[N, 3, 16, 16] x) => (float[N, 2] logits) {{ {body} }}", **constants
    )
    settings = {"input_size": [3, 16, 16], "crop_pct": 1, "mean": [0] * 3, "std": [1 / 255] * 3}
    config = {"architecture": "toy", "num_classes": 2, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def by_colour(tmp_path):
    """Its class is whether a photo has more red than green."""
    body = "means = GlobalAveragePool(x) flat = Flatten(means) logits = Gather<axis = 1>(flat, two)"
    return classifier(tmp_path / "colour", body, two=np.array([0, 1]))


def photos(folder, count, side, format="JPEG"):
    folder.mkdir(exist_ok=True)
    for seed in range(count):
        tint = Image.new("RGB", (side, side), ("red", "lime")[seed % 2])
        data = saved(Image.blend(picture(side, side, seed), tint, 0.5), format)
        (folder / f"{side}-{seed}.{format}").write_bytes(data)
    return str(folder)


def test_large_samples_allow_a_smaller_scale_and_no_coarser_than_their_own(by_colour, tmp_path, monkeypatch):
    strategy = fitted(by_colour, samples=photos(tmp_path / "samples", 132, 96))
    settings = strategy.model.task.image
    assert settings.oversampling == 1.5
    assert 0.97 <= strategy.model.decoder_agreement < 0.98
    assert "Large JPEGs are decoded at half the usual scale, which kept 99 of 99 answers." in strategy.notes

    reductions, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file, n=1: reductions.append(n) or decode(file, n))
    for side in (40, 64, 96):
        fit_image(saved(picture(side, side)), settings)
    assert reductions == [1, 2, 4]


@pytest.mark.parametrize(("side", "format"), [(24, "JPEG"), (96, "PNG")])
def test_samples_that_it_would_not_change_are_no_evidence(by_colour, tmp_path, side, format):
    photos(tmp_path / "samples", 132, side, format)
    strategy = fitted(by_colour, samples=photos(tmp_path / "samples", 30, 96))
    assert strategy.model.task.image.oversampling == 2


def test_a_model_that_reads_fine_detail_keeps_the_usual_scale(tmp_path):
    """Its class is whether rows differ by 42. The samples' do by 28, and by 58 at half the scale."""
    body = """
        upper = Slice(x, zero, last, rows) lower = Slice(x, one, end, rows) step = Sub(upper, lower)
        size = Abs(step) means = GlobalAveragePool(size) flat = Flatten(means)
        red = Gather<axis = 1>(flat, zero) lead = Sub(red, threshold) logits = Mul(lead, signs)
    """
    folder = tmp_path / "samples"
    folder.mkdir()
    stripes = 100 * np.sin(np.arange(64) * np.pi / 4 * 1.25)[:, None, None]
    for seed in range(132):
        pixels = 128 + stripes + np.random.default_rng(seed).integers(-9, 9, (64, 64, 3))
        (folder / f"{seed}.jpg").write_bytes(saved(Image.fromarray(pixels.astype(np.uint8))))
    places = {"zero": 0, "one": 1, "rows": 2, "last": 15, "end": 16}
    indices = {name: np.array([at]) for name, at in places.items()}
    signs = np.array([1, -1], np.float32)
    model = classifier(tmp_path / "m", body, threshold=np.float32(42), signs=signs, **indices)
    settings = fitted(model, samples=str(folder)).model.task.image
    assert (settings.fast, settings.oversampling) == (True, 2)


@pytest.mark.parametrize(("agreed", "judged"), [(75, 75), (98, 100), (1, 50), (1950, 2000)])
def test_the_bound_is_the_exact_one(agreed, judged):
    expected = library("scipy.stats").beta.ppf(0.05, agreed, judged - agreed + 1)
    assert lower_bound(agreed, judged) == pytest.approx(expected, abs=1e-6)
