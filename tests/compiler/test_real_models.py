"""Real models from the hub, each against its own library's answers."""

import base64
import itertools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pictures import FORMS, saved, turned
from PIL import Image
from support import compile_report, library, serve
from tiny_hub_models import without_pytorch

pytestmark = pytest.mark.slow

RESNET = "timm/resnet50.a1_in1k"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A warm, funny and quietly devastating film.",
    "Two hours that I will never get back.",
    "ok",
    "  Ça ne m'a PAS plu… 🙄 日本語も少し\n",
    "It starts well. " + "Then it goes on, and on, and gets worse. " * 90,
]


@pytest.fixture(scope="module")
def unseen(photos):
    """Every third photo is kept for the samples."""
    return [photo for number, photo in enumerate(photos) if number % 3]


@pytest.fixture(scope="module")
def timms_answers(unseen):
    timm, torch = library("timm"), library("torch")
    model = timm.create_model(f"hf_hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    model, answers = model.to(memory_format=torch.channels_last), []  # This and batches only save time.
    with torch.inference_mode():
        for start in range(0, len(unseen), 4):
            pixels = torch.stack([transform(Image.open(p).convert("RGB")) for p in unseen[start : start + 4]])
            answers += list(model(pixels.to(memory_format=torch.channels_last)).softmax(1).numpy())
    return dict(zip(unseen, answers, strict=True))


@pytest.fixture(scope="module")
def resnet():
    with serve(f"hf:{RESNET}") as server:
        yield server


def best_classes(server, photos):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda photo: server.answer(photo.read_bytes())[0], photos))


def test_resnet_in_float32_agrees_with_timm(resnet, unseen, timms_answers):
    pairs = list(zip(best_classes(resnet, unseen), timms_answers.values(), strict=True))
    assert np.mean([best["index"] == expected.argmax() for best, expected in pairs]) >= 0.995
    assert np.mean([abs(best["score"] - expected[best["index"]]) for best, expected in pairs]) < 0.005


def test_resnet_in_int8_agrees_with_timm_on_photos_that_it_never_saw(photos, unseen, timms_answers, tmp_path):
    (tmp_path / "samples").mkdir()
    for photo in photos[::3]:
        shutil.copy(photo, tmp_path / "samples")
    bundle = tmp_path / "r.haizen"
    candidates, _ = compile_report(f"hf:{RESNET}", "--samples", tmp_path / "samples", "-o", bundle)
    assert {each["judged"] for each in candidates.values()} == {75}
    assert any(each["outcome"] != "failed" for name, each in candidates.items() if name.endswith("int8"))
    with serve(bundle) as server:
        pairs = zip(best_classes(server, unseen), unseen, strict=True)
    assert np.mean([best["index"] == timms_answers[photo].argmax() for best, photo in pairs]) >= 0.97


def test_a_real_cat_in_every_form(resnet, photos):
    cat = Image.open(next(photo for photo in photos if photo.name.startswith("283"))).convert("RGB")
    forms = {name: save(cat) for name, (_, save) in FORMS.items() if "transparent" not in name}
    forms["48 megapixels"] = turned(cat.resize((8000, 6000)), 6)
    forms["base64"] = base64.urlsafe_b64encode(saved(cat))
    labels = {name: resnet.answer(data)[0]["label"] for name, data in forms.items()}
    assert labels == dict.fromkeys(forms, "Persian cat")


def test_a_transformers_image_classifier(photos):
    """ViT-B is a row of `scripts/hub-models`, and test_encoders_served.py serves a tiny one."""
    name = "microsoft/resnet-50"
    pipeline = library("transformers").pipeline("image-classification", name, device="cpu")
    with serve(f"hf:{name}") as server:
        for photo in photos[::25]:
            found, expected = server.answer(photo.read_bytes())[0], pipeline(str(photo))[0]
            # Asking again tells a fault of one run from a fault of the build.
            assert found["label"] == expected["label"], (found, server.answer(photo.read_bytes()), server.log)
            assert found["score"] == pytest.approx(expected["score"], abs=0.02)


def test_text_classification(tmp_path):
    pipeline = library("transformers").pipeline("text-classification", SENTIMENT, device="cpu")
    expected = [pytest.approx(each, abs=1e-4) for each in pipeline(TEXTS, truncation=True)]
    with serve(f"hf:{SENTIMENT}", env=without_pytorch(tmp_path)) as server:
        singly = [server.answer(text) for text in TEXTS]
        together = server.answer(json={"instances": TEXTS})["predictions"]
    for answers in (singly, together):
        assert [{"label": best["label"], "score": best["score"]} for best, _ in answers] == expected


def test_embeddings(tmp_path):
    expected = library("sentence_transformers").SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS)
    with serve(f"hf:{EMBEDDER}", env=without_pytorch(tmp_path)) as server:
        np.testing.assert_allclose([server.answer(text) for text in TEXTS], expected, atol=1e-4)
        np.testing.assert_allclose(
            server.answer(json={"instances": TEXTS})["predictions"], expected, atol=1e-4
        )


def test_embeddings_compiled_with_samples_and_saved_by_todays_library(tmp_path):
    model = library("sentence_transformers").SentenceTransformer(EMBEDDER, device="cpu")
    bert = model[0].auto_model  # Two of its six layers are enough here, and the test above has all of them.
    bert.encoder.layer, bert.config.num_hidden_layers = bert.encoder.layer[:2], 2
    model.save(str(tmp_path / "model"))
    parts = (
        ("The cook", "My neighbour", "A tired pilot", "Every child", "The committee"),
        ("forgot", "praised", "repaired", "sold", "photographed"),
        ("the old bridge", "a green bicycle", "our tax return", "the last apple", "some violins"),
    )
    texts = random.Random(0).sample([" ".join(words) for words in itertools.product(*parts)], 120)
    (tmp_path / "samples.txt").write_text("\n".join(texts[:80]))
    bundle = tmp_path / "m.haizen"
    candidates, _ = compile_report(tmp_path / "model", "--samples", tmp_path / "samples.txt", "-o", bundle)
    assert {each["judged"] for each in candidates.values()} == {60}, candidates
    with serve(bundle) as server:
        found = np.array(server.answer(json={"instances": texts[80:]})["predictions"])
    assert (found * model.encode(texts[80:])).sum(axis=1).mean() >= 0.99
