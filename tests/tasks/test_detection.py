"""The detect task."""

import base64
import io
import json
import shutil
import zipfile
from types import SimpleNamespace

import av
import jsonschema
import numpy as np
import pytest
import tritonclient.grpc
import yaml
from detectors import COLOURS, spotted, spotter
from edge_support import Agent, Listener, Mosquitto, error_in, write_group
from every_protocol import PROTOCOLS, Case
from managed import managed
from models import doubler, inverter
from pictures import saved
from PIL import ExifTags, Image
from support import (
    HELPERS,
    ROOT,
    SHARED,
    compile_report,
    error_line,
    library,
    message_of,
    need,
    succeed,
    wait_until,
)

import haizen
from haizen.compiler.prepare import prepare
from haizen.core.errors import SetupError
from haizen.core.messages import AGREES
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.runtime.worker.output_summary import summary_of
from haizen.tasks.detect.boxes import Boxes, suppress

FACES = SHARED / "data" / "faces"
SPOTS = {"layout": "ssd", "resize": "stretch", "mean": 0, "std": 255, "labels": COLOURS}
# Five times the graph's size, so that each spot fills a cell.
TWO_SPOTS = [("red", (40, 80, 80, 120)), ("blue", (280, 0, 320, 40))]


def as_png(picture, **options):
    picture.save(stream := io.BytesIO(), "PNG", **options)
    return stream.getvalue()


def spots_in(answer):
    return sorted(((each["label"], tuple(map(round, each["box"]))) for each in answer), reverse=True)


@pytest.fixture(scope="module")
def limiter():
    need(FACES.is_dir(), "the face detector in ../shared/data is not here")
    return (FACES / "crowd.jpg").read_bytes()


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spots")
    graph, bundle = spotter(folder / "spots.onnx", "ssd"), folder / "spots.haizen"
    succeed("compile", graph, "--task", "detect", "--detection", json.dumps(SPOTS), "-o", bundle)
    return bundle


@pytest.fixture(scope="module")
def server(tmp_path_factory, limiter, spots):
    home = tmp_path_factory.mktemp("detectors")  # What is deployed is stored there.
    settings = ("--detection", ROOT / "examples/faces.yaml")
    with managed(home, f"faces={FACES / 'version-RFB-640.onnx'}", *settings, grpc=True) as running:
        running.api.deploy("spots", spots)
        yield running


def test_the_crowd_has_51_faces_where_the_models_own_recipe_finds_them(server, limiter):
    found = server.answer(limiter, "/predict/faces")
    assert len(found) == 51
    assert {(*each, each["label"], each["index"]) for each in found} == {
        ("label", "index", "score", "box", "face", 1)
    }
    scores = [each["score"] for each in found]
    assert scores == sorted(scores, reverse=True)

    pixels = np.asarray(Image.open(io.BytesIO(limiter)).resize((640, 480), Image.Resampling.BILINEAR))
    np.save(body := io.BytesIO(), ((np.float32(pixels) - 127) / 128).transpose(2, 0, 1)[None])
    raw = server.answer(body.getvalue(), "/predict/faces?signature=graph")["outputs"]
    candidates = np.array(raw["boxes"][0])[np.array(raw["scores"][0])[:, 1] > 0.69] * [720, 478, 720, 478]
    assert max(np.abs(candidates - each["box"]).max(axis=1).min() for each in found) < 0.1

    sure = [each for each in found if each["score"] > 0.999]
    assert server.answer(limiter, "/predict/faces?threshold=0.999") == sure != found
    assert server.answer(files={"file": limiter}, data={"top_k": 3}, path="/predict/faces") == found[:3]
    assert server.answer(saved(Image.new("RGB", (1, 900))), "/predict/faces") == []


def test_boxes_are_in_the_pixels_of_the_upright_picture_at_any_size(server):
    picture = spotted((320, 240), *TWO_SPOTS)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = picture.transpose(Image.Transpose.ROTATE_90)
    assert spots_in(server.answer(as_png(on_its_side, exif=exif), "/predict/spots")) == TWO_SPOTS
    on_its_side.resize((2400, 3200)).save(large := io.BytesIO(), "JPEG", exif=exif)
    assert spots_in(server.answer(large.getvalue(), "/predict/spots")) == [
        (colour, tuple(10 * side for side in box)) for colour, box in TWO_SPOTS
    ]


def test_a_request_can_lower_the_threshold_and_a_box_can_have_two_classes(server):
    picture = as_png(spotted((64, 48), ("#660066", (8, 8, 16, 16))))
    assert server.answer(picture, "/predict/spots") == []
    found = server.answer(picture, "/predict/spots?threshold=0.3")
    assert [(each["index"], round(each["score"], 2)) for each in found] == [(1, 0.4), (3, 0.4)]


def test_the_boxes_can_be_drawn(server, limiter):
    picture = as_png(spotted((320, 240), TWO_SPOTS[0]))
    reply = server.post(picture, "/predict/spots?draw=true")
    assert reply.headers["content-type"] == "image/png"
    changed = (np.asarray(Image.open(io.BytesIO(reply.content))) != Image.open(io.BytesIO(picture))).any(
        axis=2
    )
    assert changed[80:120, [40, 79]].all()
    assert changed[119, 40:80].all()
    assert not changed[85:115, 45:75].any()
    assert not changed[120:].any()

    for accept, kind in (("image/*", "JPEG"), ("image/webp, */*", "WEBP")):
        drawn = Image.open(
            io.BytesIO(server.post(limiter, "/predict/faces", headers={"accept": accept}).content)
        )
        assert (drawn.format, drawn.size) == (kind, (720, 478))
    assert len(server.answer(picture, "/predict/spots", headers={"accept": "text/html,image/avif,*/*"})) == 1
    asked = {"instances": [{"b64": base64.b64encode(picture).decode()}], "parameters": {"draw": True}}
    for path in ("/predict/spots", "/v1/models/spots:predict"):
        (answer,) = server.answer(json=asked, path=path)["predictions"]
        assert base64.b64decode(answer["b64"]) == reply.content


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("threshold=70", "threshold must be a number from 0 to 1; got '70'"),
        ("threshold=nan", "threshold must be"),
        ("top_k=0", "top_k must be"),
        ("draw=perhaps", "draw must be true or false"),
        ("draw=1&format=gif", "format must be"),
    ],
)
def test_a_bad_parameter_is_named(server, query, message):
    assert message in message_of(server.post(as_png(spotted((9, 9))), f"/predict/spots?{query}"), 400)


def test_every_protocol_gives_the_boxes(server):
    pictures = [as_png(spotted((320, 240), each)) for each in TWO_SPOTS]
    for name, ask in PROTOCOLS.items():
        if name != "tensorflow serving grpc":  # Its client is TensorFlow. It has Open Inference's tensors.
            found = ask(SimpleNamespace(server=server), "spots", Case("image", pictures, "box", None))
            assert np.array(found).tolist() == [[list(box)] for _, box in TWO_SPOTS], name
    instances = [{"b64": base64.b64encode(each).decode()} for each in pictures]
    vertex = "/v1/projects/p/locations/l/endpoints/spots:predict"
    found = server.answer(json={"instances": instances, "parameters": {"top_k": 1.0}}, path=vertex)
    assert list(map(spots_in, found["predictions"])) == [[each] for each in TWO_SPOTS]


def test_tensors_are_filled_up_to_the_longest_list(server):
    def outputs(*pictures, **parameters):
        given = tritonclient.grpc.InferInput("image", [len(pictures)], "BYTES")
        given.set_data_from_numpy(np.array(list(map(as_png, pictures)), object))
        with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
            return client.infer("spots", [given], parameters=parameters).as_numpy

    nothing, red = spotted((9, 9)), spotted((320, 240), TWO_SPOTS[0])
    found = outputs(nothing, red)
    assert (found("count").tolist(), found("index").tolist()) == ([0, 1], [[-1], [1]])
    assert found("label").tolist() == [[b""], [b"red"]]
    assert outputs(nothing)("box").shape == (1, 0, 4)
    assert outputs(red, draw=True)("output")[0].startswith(b"\x89PNG")


def test_openapi_describes_the_answer(server, limiter):
    operation = server.get("/openapi.json").json()["paths"]["/predict/faces"]["post"]
    assert {"threshold", "top_k", "draw"} <= {each["name"] for each in operation["parameters"]}
    content = operation["responses"]["200"]["content"]
    assert "image/*" in content
    found, schema = server.answer(limiter, "/predict/faces"), content["application/json"]["schema"]
    jsonschema.validate(found, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate([found[0] | {"box": [1, 2]}], schema)


def test_a_shadow_with_other_settings_is_judged_by_its_boxes(server, spots, tmp_path):
    shutil.copy(spots, tmp_path)
    (tmp_path / "haizen.yaml").write_text(
        "endpoints:\n  shade:\n    versions:\n      old: {source: spots.haizen, weight: 100}\n"
        "      new: {source: spots.haizen, shadow: 100, task: detect, detection: {threshold: 0.7}}\n"
    )
    server.api.apply(tmp_path / "haizen.yaml")
    for count, colour in enumerate(("red", "#990000", "black"), 1):
        server.answer(as_png(spotted((64, 48), (colour, (8, 8, 16, 16)))), "/predict/shade")
        wait_until(lambda count=count: server.api.endpoint("shade")["shadow"]["compared"] == count)
    report = server.api.endpoint("shade")["shadow"]
    assert (report["agreed"], report["disagreed"]) == (2, 1)
    with pytest.raises(Exception, match="no key 'treshold' in detection; did you mean 'threshold'"):
        server.api.deploy("shade", spots, detection={"treshold": 0.5})


def test_applying_again_takes_up_an_edit_to_the_settings(server, spots, tmp_path):
    config, photo = tmp_path / "haizen.yaml", as_png(spotted((64, 48), ("red", (8, 8, 16, 16))))
    config.write_text(json.dumps({"endpoints": {"edited": {"source": str(spots), "detection": "d.yaml"}}}))
    for label in ("red", "scarlet"):
        (tmp_path / "d.yaml").write_text(json.dumps({"labels": [label, *COLOURS[1:]]}))
        server.api.apply(config)
        assert server.answer(photo, path="/predict/edited")[0]["label"] == label
    server.api.undeploy("edited")


def test_a_softmax_over_probabilities_is_refused(limiter):
    settings = yaml.safe_load((ROOT / "examples/faces.yaml").read_text()) | {"activation": "softmax"}
    with pytest.raises(SetupError, match="activation"):
        haizen.load(FACES / "version-RFB-640.onnx", detection=settings)


def test_a_shadow_may_differ_in_order_by_a_pixel_and_by_one_box_of_many():
    def verdict(found, live):
        return summary_of([found], summary_of([live], b""))

    def row(count, shift=0, label="a"):
        boxes = ([20.0 * n + shift, 0.0, 20.0 * n + 10 + shift, 10.0] for n in range(count))
        return [{"label": label, "index": 0, "score": 0.9, "box": box} for box in boxes]

    assert verdict(row(10, shift=1)[::-1], row(11)) == AGREES
    assert verdict([], row(1)) == b"answer[0] lacks 1 of the live one's 1 boxes, and has 0 others"
    for other in (row(2), row(3, shift=6), row(3, label="b"), row(3) * 2):
        assert b"boxes" in verdict(other, row(3))


def test_a_batch_job_writes_boxes_and_a_video_has_them_drawn(spots, tmp_path):
    with av.open(given := str(tmp_path / "in.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10)
        stream.width, stream.height = 320, 240
        container.mux(stream.encode(av.VideoFrame.from_image(spotted((320, 240), *TWO_SPOTS))))
        container.mux(stream.encode(None))
    succeed("batch", spots, given, "-o", tmp_path / "out.jsonl", "--threshold", 0.6)
    assert spots_in(json.loads((tmp_path / "out.jsonl").read_text())["prediction"]) == TWO_SPOTS
    succeed("batch", spots, given, "-o", tmp_path / "out.mp4")
    with av.open(str(tmp_path / "out.mp4")) as container:
        caption = np.asarray(next(container.decode(video=0)).to_image())[70:78, 42:78]
    assert caption.mean() > 60


def test_a_group_at_the_edge_takes_its_settings_from_a_file(spots, tmp_path):
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        group = write_group(
            tmp_path / "door",
            broker.url,
            {"spots.json": json.dumps(SPOTS)},
            models={"spots": {"source": spots.with_suffix(".onnx"), "detection": "spots.json"}},
            subscriptions=[{"topic": "in", "to": "spots", "reply": "out"}],
        )
        with Agent(group).ready():
            assert spots_in(client.ask("in", as_png(spotted((320, 240), *TWO_SPOTS)), "out")) == TWO_SPOTS
            assert "not an image" in error_in(client.ask("in", b"hello", "out"))


def test_a_bundle_has_its_own_format_and_takes_decoded_pictures(spots):
    assert json.loads(zipfile.ZipFile(spots).read("manifest.json"))["format"] == 6
    model = haizen.load(spots)
    larger = np.zeros((300, 400, 3), np.uint8)
    (view := larger[30:270, 50:370])[:] = spotted((320, 240), *TWO_SPOTS)
    assert spots_in(model(view)) == TWO_SPOTS
    assert model(view) == model(as_png(Image.fromarray(view)))
    assert len(model(view, top_k=1)) == 1
    assert model(view, threshold=1) == []
    before = larger.copy()
    assert Image.open(io.BytesIO(model(view, draw=True))).size == (320, 240)
    assert (larger == before).all()
    with pytest.raises(haizen.BadInput, match="the picture is empty: 0x240"):
        model(view[:, :0])
    with pytest.raises(haizen.BadInput):
        model(view.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("layout", "settings", "size", "spot"),
    [
        ("detr", {"antialias": False}, (640, 240), (80, 80, 160, 120)),
        ("yolov5", {"resize": "letterbox", "pad": 0}, (320, 160), (40, 40, 80, 80)),
        ("yolov8", {"resize": "letterbox", "centred": False}, (100, 240), (40, 200, 80, 240)),
        ("rows", {"channels": "bgr", "labels": {0: "blue", 2: "red"}}, (320, 240), (0, 0, 40, 40)),
    ],
)
def test_each_layout_is_read(tmp_path, layout, settings, size, spot):
    given = SPOTS | {"layout": layout} | settings
    model = haizen.load(spotter(tmp_path / "m.onnx", layout), detection=given)
    assert model.build.endswith("float32")
    assert spots_in(model(spotted(size, ("red", spot)))) == [("red", spot)]


def test_no_build_passes_on_empty_lists(tmp_path):
    settings = "{layout: lists, resize: stretch, box_form: corners-yx, box_units: fractions}"
    graph, bundle = spotter(tmp_path / "m.onnx", "lists", takes_bytes=True), tmp_path / "m.haizen"
    rows, _ = compile_report(graph, "--detection", settings, "-o", bundle)
    assert "no check holds a box to compare; give --samples" in rows["onnxruntime float32"]["reason"]
    assert rows["onnxruntime reference"]["outcome"] == "chosen"
    assert spots_in(haizen.load(bundle)(spotted((64, 48), ("green", (8, 16, 16, 24))))) == [
        ("1", (8, 16, 16, 24))
    ]


def test_builds_are_judged_by_their_boxes(spots, tmp_path):
    (metadata := tmp_path / "odd-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: odd\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[haizen.engines]\nblind = detectors:Blind\nshuffling = detectors:Shuffling\n"
    )
    (samples := tmp_path / "samples").mkdir()
    # Too few for int8, which is slow to make. Some hold nothing, and a blind build is right about those.
    for n in range(65):
        level = 255 - n if n < 52 else n
        (samples / f"{n}.png").write_bytes(as_png(spotted((64, 48), ((level, 0, 0), (8, 8, 16, 16)))))
    # No made-up picture has a box above this threshold.
    arguments = (
        spots,
        "--detection",
        "{threshold: 0.785}",
        "--samples",
        samples,
        "-o",
        tmp_path / "m.haizen",
    )
    rows, _ = compile_report(*arguments, env={"PYTHONPATH": f"{tmp_path}:{HELPERS}"})
    assert "it lacks the reference's box of" in rows["blind float32"]["reason"]
    verdicts = {
        name: (row["outcome"] != "failed", row["agreed"], row["judged"]) for name, row in rows.items()
    }
    assert verdicts["blind bfloat16"] == (False, 0, 52)
    assert verdicts["shuffling float32"] == verdicts["shuffling bfloat16"] == (True, 52, 52)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("ssd", {"treshold": 0.5}, "no key 'treshold'; did you mean 'threshold'"),
        (
            "ssd",
            {"mean": None, "std": None},
            "must give `mean` (what is taken from pixels of 0 to 255); `std`",
        ),
        ("ssd", {"mean": 0.5, "std": [0.2, 0.2, 0.2]}, "multiply both by 255"),
        ("ssd", {"std": 0}, "must be above 0"),
        ("ssd", {"threshold": 70}, "<= 1.0 - at `threshold`"),
        ("ssd", {"resize": "Stretch"}, "expected one of: stretch, letterbox, shorter-side"),
        ("ssd", {"pad": 0}, "`pad` does not apply to `resize: stretch`"),
        ("ssd", {"width": 48}, "`width` is 48, but the graph takes"),
        (
            "ssd",
            {"resize": "shorter-side", "shorter_side": 8, "longer_side": 9},
            "a graph that takes any size",
        ),
        ("ssd", {"labels": ["a"]}, "`labels` has 1 names, but the model has 4 classes"),
        ("ssd", {"boxes_output": "locs"}, "there is no 'locs'; did you mean 'loc'"),
        ("ssd", {"box_units": "pixels"}, "check `box_units`"),
        ("ssd", {"std": 1}, "they are not probabilities"),
        ("detr", {"layout": "ssd"}, "they are not probabilities"),
        ("detr", {"box_form": "corners"}, "check `box_form`"),
        ("yolov8", {"box_units": "fractions"}, "check `box_units`"),
        ("yolov8", {"layout": "yolov5"}, "would read [1, 7, 48] as 7 boxes"),
        ("yolov5", {"layout": "rows"}, "the layout needs [1, N, 6]"),
        ("yolov5", {"layout": "ssd"}, "no output clearly holds the scores"),
        ("lists", {}, "must give `box_form`"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, layout, change, message):
    given = {key: value for key, value in (SPOTS | {"layout": layout} | change).items() if value is not None}
    graph = str(spotter(tmp_path / "m.onnx", layout))
    with pytest.raises(SetupError) as refusal:
        prepare(CompileOrder("m", ModelSpec(source=graph, detection=json.dumps(given))))
    assert message in str(refusal.value)


def test_a_command_that_cannot_work_says_why(tmp_path):
    rows, picture = doubler(tmp_path / "rows.onnx"), inverter(tmp_path / "picture.onnx")
    assert "must give `layout`" in error_line("serve", picture, "--task", "detect", "--port", 0)
    (twice := tmp_path / "twice.json").write_text('{\n\t"iou": 1e-1,\n\t"iou": 0.2}')
    for source, options, message in (
        (rows, {"task": "detect"}, "detect needs one float32 or uint8 input"),
        (picture, {"detection": json.dumps(SPOTS)}, "must give `width` and `height`"),
        (picture, {"detection": "none.yaml"}, "none.yaml: No such file"),
        (picture, {"detection": str(twice)}, "'iou' is given twice"),
        (picture, {"detection": "{mean: .nan}"}, "at `mean`"),
        (picture, {"detection": "{}", "task": "image-to-image"}, "the settings of --task detect"),
    ):
        with pytest.raises(SetupError, match=message):
            prepare(CompileOrder("m", ModelSpec(source=str(source), **options)))


@pytest.mark.parametrize("per_class", [True, False])
def test_suppression_is_the_greedy_one_across_blocks(per_class):
    random = np.random.default_rng(0)
    starts = random.uniform(0, 200, (600, 2))
    boxes = Boxes(np.hstack([starts, starts + 20]), np.linspace(1, 0.1, 600), random.integers(0, 2, 600))
    kept = []
    for at in range(600):
        shared = np.prod((20 - np.abs(starts[kept] - starts[at])).clip(0), axis=1)
        rivals = (boxes.classes[kept] == boxes.classes[at]) | (not per_class)
        kept += [at] * (not (rivals & (shared / (800 - shared) > 0.3)).any())
    assert suppress(boxes, 0.3, per_class).scores.tolist() == boxes.scores[kept].tolist()


@pytest.mark.slow
def test_detr_needs_no_settings_and_answers_as_transformers_does(photos, tmp_path):
    torch, transformers = library("torch"), library("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 8, "init_std": 0.3}
    layers = {
        f"{part}_{what}": 1 for part in ("encoder", "decoder") for what in ("layers", "attention_heads")
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label=dict(enumerate(COLOURS)), **sizes, **layers
    )
    original = transformers.DetrForObjectDetection(config).eval()
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 120, "longest_edge": 200})
    original.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    model = haizen.load(tmp_path)
    assert model.build.endswith("float32")
    for photo, size in zip(photos, [(500, 375), (301, 453), (700, 150), (120, 160), (60, 60)], strict=False):
        picture = Image.open(photo).convert("RGB").resize(size)
        with torch.no_grad():
            outputs = original(**processor(picture, return_tensors="pt"))
        (wanted,) = processor.post_process_object_detection(outputs, 0.05, [size[::-1]])
        best_first = wanted["scores"].argsort(descending=True)
        found = model(picture, threshold=0.05)
        assert [each["label"] for each in found] == [COLOURS[n] for n in wanted["labels"][best_first]] != []
        assert [each["score"] for each in found] == pytest.approx(wanted["scores"][best_first], abs=1e-4)
        boxes = wanted["boxes"][best_first].numpy().clip(0, size * 2)
        assert np.array([each["box"] for each in found]) == pytest.approx(boxes, abs=0.02)
