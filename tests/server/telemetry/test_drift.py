"""The drift figures: low on traffic like the samples, and high once it shifts."""

import base64
import hashlib
import json
import zipfile

import numpy as np
import pytest
from detectors import COLOURS, spotted, spotter
from models import WORDS, inverter, tiny_text_classifier
from observability_support import rows, scorer, write_lines
from pictures import picture, saved
from support import compile_report, library, serve, wait_until

from haizen.runtime.bundles.profile import Summary, read_profile, write_profile

SPOTS = {"layout": "ssd", "resize": "stretch", "mean": 0, "std": 255, "labels": COLOURS}
SAMPLES = 60  # Too few for int8, which would only take time here.
LIKE, SHIFTED = 100, 400  # A model that has been quiet observes all of these at once.


def photos(count, seed, dimming=1):
    pictures = (picture(80, 80, seed * 1000 + n).point(lambda level: level // dimming) for n in range(count))
    return [saved(each) for each in pictures]


def spots(count, seed, colour=(1, 0, 0)):
    levels = np.random.default_rng(seed).integers((220, 16), (256, 30), (count, 2)).tolist()
    patches = ((tuple(level * each for each in colour), (8, 8, side, side)) for level, side in levels)
    return [saved(spotted((64, 48), patch), "PNG") for patch in patches]


def write_files(folder, files):
    folder.mkdir()
    for number, data in enumerate(files):
        (folder / str(number)).write_bytes(data)
    return folder


def texts(count, seed, words=WORDS[2:], longest=8):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(words, random.integers(4, longest))) for _ in range(count)]


def people(count, seed, age=40, cities=("Oslo", "Lima")):
    random = np.random.default_rng(seed)
    return [
        {"age": random.normal(age, 10), "height": random.normal(170, 9), "city": str(random.choice(cities))}
        for _ in range(count)
    ]


def in_json(files):
    return [{"b64": base64.b64encode(each).decode()} for each in files]


# Traffic like the samples, traffic that has shifted, and a feature of the inputs that shows it.
TRAFFIC = {
    "photos": (in_json(photos(LIKE, 1)), in_json(photos(SHIFTED, 2, dimming=3)), "brightness"),
    "boxes": (in_json(spots(LIKE, 1)), in_json(spots(SHIFTED, 2, (0, 1, 0))), "warmth"),
    "pictures": (in_json(spots(LIKE, 1)), in_json(spots(SHIFTED, 2, (0, 1, 0))), "warmth"),
    "texts": (texts(LIKE, 1), texts(SHIFTED, 2, ["bad", "film"], 30), "tokens"),
    "tensors": ([row for (row,) in rows(LIKE, 1)], [row for (row,) in rows(SHIFTED, 2, 3)], "x mean"),
    "rows": (people(LIKE, 1), people(SHIFTED, 2, 75, ["Lima"]), "age"),
}


def fitted(path):
    library("sklearn")
    import joblib
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    table = pd.DataFrame(people(200, 9))
    columns = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    joblib.dump(make_pipeline(columns, LogisticRegression(max_iter=500)).fit(table, table.age > 40), path)
    return path


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, classifier):
    folder = tmp_path_factory.mktemp("drift")
    red = write_files(folder / "red", spots(SAMPLES, 0))
    as_a_detector = "--task", "detect", "--detection", json.dumps(SPOTS)
    sources = {
        "photos": (classifier, write_files(folder / "photos", photos(SAMPLES, 0))),
        "boxes": (spotter(folder / "spotter.onnx", "ssd"), *as_a_detector, red),
        "pictures": (inverter(folder / "inverter.onnx"), "--task", "image-to-image", red),
        "texts": (tiny_text_classifier(folder / "text"), write_lines(folder / "a.jsonl", texts(SAMPLES, 0))),
        "tensors": (scorer(folder / "scorer.onnx"), write_lines(folder / "b.jsonl", rows(SAMPLES, 0))),
        "rows": (fitted(folder / "fitted.joblib"), write_lines(folder / "c.jsonl", people(SAMPLES, 0))),
    }
    for name, (*source, samples) in sources.items():
        _, report = compile_report(*source, "--samples", samples, "-o", folder / f"{name}.haizen")
        assert "against which a server measures drift" in " ".join(report["notes"])
    return folder


def with_its_profile(bundle, destination, profile):
    """As another release would have written it."""
    with zipfile.ZipFile(bundle) as old, zipfile.ZipFile(destination, "w") as new:
        index = old.namelist()[0]
        files = {name: old.read(name) for name in old.namelist() if name not in (index, "profile.json")}
        files |= {"profile.json": profile} if profile else {}
        sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        for name, data in (
            files | {index: json.dumps(json.loads(old.read(index)) | {"files": sums})}
        ).items():
            new.writestr(name, data)
    return destination


@pytest.fixture(scope="module")
def server(bundles):
    with_its_profile(bundles / "tensors.haizen", bundles / "older.haizen", None)
    with_its_profile(bundles / "tensors.haizen", bundles / "newer.haizen", b'{"format": 2}')
    with serve(*(f"{each.stem}={each}" for each in bundles.glob("*.haizen"))) as running:
        yield running


def send(server, name, instances):
    for instance in instances:
        server.answer(json={"instances": [instance]}, path=f"/predict/{name}")


def has_a_figure(server, name):
    return f'haizen_input_drift{{endpoint="{name}"}}' in server.get("/metrics").text


@pytest.mark.parametrize("name", TRAFFIC)
def test_the_figures_rise_only_when_the_traffic_shifts(server, name):
    like, shifted, feature = TRAFFIC[name]

    def figures():
        return [server.metric(f"haizen_{side}_drift", endpoint=name) for side in ("input", "prediction")]

    assert not has_a_figure(server, name)
    send(server, name, like)
    wait_until(lambda: has_a_figure(server, name))
    assert max(figures()) < 0.05

    send(server, name, shifted)
    wait_until(lambda: min(figures()) > 0.2)
    assert server.metric("haizen_feature_drift", endpoint=name, of="inputs", feature=feature) > 0.2
    assert server.metric("haizen_feature_drift", endpoint=name, feature="height") == 0


def test_a_bundle_with_no_profile_that_can_be_read_serves_without_a_figure(server):
    for name in ("older", "newer"):
        send(server, name, TRAFFIC["tensors"][0])
        wait_until(
            lambda name=name: server.metric("haizen_stage_seconds_total", endpoint=name, stage="engine")
        )
        assert not has_a_figure(server, name)


def test_too_few_samples_give_a_note_and_no_profile(tmp_path):
    few = [{"x": 1.0}] * 5
    assert "needs 20 samples, and 5 could be used" in write_profile(tmp_path, few, few)
    assert read_profile(tmp_path) is None


@pytest.mark.parametrize("samples", [20, 100, 1000])
def test_chance_alone_seldom_gives_a_figure(samples):
    random = np.random.default_rng(0)

    def draw(count):
        columns = random.normal(size=count), random.poisson(2, count) / 1, random.integers(0, 1000, count)
        return [
            dict(zip("abc", row, strict=True)) for row in zip(*(c.tolist() for c in columns), strict=True)
        ]

    figures = [max(Summary.of(draw(samples)).drift_of(draw(500)).values()) for _ in range(100)]
    assert np.count_nonzero(figures) <= 2
    assert max(figures) < 0.1


def test_missing_values_and_one_class_taking_over_are_drift():
    samples = Summary.of([{"x": float(n), "class": n} for n in range(100)])
    figures = samples.drift_of([{"x": float("nan"), "class": 7}] * 500)
    assert min(figures["x"], figures["class"]) > 0.7
