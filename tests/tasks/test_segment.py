"""The segment task."""

import base64
import io
import json
import tracemalloc
from types import SimpleNamespace

import av
import jsonschema
import numpy as np
import pytest
import tritonclient.grpc
from every_protocol import PROTOCOLS, Case
from in_process import compiled
from managed import managed
from models import save_graph
from pictures import picture, saved, turned
from PIL import Image
from support import error_line, library, message_of, succeed

from haizen.artifacts.locate import locate
from haizen.compiler.prepare import prepare
from haizen.core.errors import SetupError
from haizen.core.messages import AGREES
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.runtime.worker.output_summary import summary_of
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.recognition import recognise
from haizen.tasks.segment.class_map import class_map
from haizen.tasks.segment.comparator import MapComparator, are_alike
from haizen.tasks.segment.masks import segments_of

COLOURS = {0: "red", 1: "lime", 299: "blue"}
LABELS = [COLOURS.get(index, f"unused {index}") for index in range(300)]
FLAGS = {"task": "segment", "preprocess": "0-1"}


def flag(size=(96, 64)):
    """Red, with a lime left quarter and a blue bottom right corner."""
    image, (width, height) = Image.new("RGB", size, "red"), size
    image.paste("lime", (0, 0, width // 4, height))
    image.paste("blue", (width * 3 // 4, height // 2, width, height))
    return image


def classes_of(image):
    return np.array(list(COLOURS))[np.asarray(image).argmax(axis=2)]


def opened(data):
    return np.asarray(
        Image.open(io.BytesIO(base64.b64decode(data["b64"]) if isinstance(data, dict) else data))
    )


def graph(path, body, size="32, 32", output="float[N, C, A, B] y", **weights):
    weights = {name: np.asarray(values, np.float32) for name, values in weights.items()}
    return save_graph(path, f"(float[N, 3, {size}] x) => ({output}) {{ {body} }}", **weights)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Takes any size, and gives each pixel the class of its strongest colour."""
    folder, weights = tmp_path_factory.mktemp("colours"), np.zeros((300, 3, 1, 1))
    weights[list(COLOURS), range(3)] = 1
    body = "small = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(x) y = Conv(small, w)"
    (folder / "names.txt").write_text("\n".join(LABELS))
    compiled(graph(folder / "m.onnx", body, "H, W", w=weights), labels=str(folder / "names.txt"), **FLAGS)
    return folder / "m.onnx.haizen"


@pytest.fixture(scope="module")
def server(tmp_path_factory, colours):
    with managed(tmp_path_factory.mktemp("segmenters"), f"colours={colours}", grpc=True) as running:
        yield running


def test_json_has_each_class_with_its_share_and_mask(server):
    found = server.answer(turned(flag(), 6, "PNG"))
    assert [(each["label"], each["index"]) for each in found] == [("red", 0), ("lime", 1), ("blue", 299)]
    assert [each["share"] for each in found] == pytest.approx([0.625, 0.25, 0.125], abs=0.01)
    for each in found:
        mask = opened(each["mask"])
        assert (mask.shape, set(mask.flat), (mask > 0).mean()) == ((64, 96), {0, 255}, each["share"])
        assert ((mask > 0) == (classes_of(flag()) == each["index"])).mean() > 0.99
    operation = server.get("/openapi.json").json()["paths"]["/predict/colours"]["post"]
    jsonschema.validate(found, operation["responses"]["200"]["content"]["application/json"]["schema"])


def test_a_png_holds_the_indices_even_for_a_jpeg(server):
    photo = saved(flag())
    reply = server.post(photo, headers={"accept": "image/png"})
    assert reply.headers["content-type"] == "image/png"
    assert (opened(reply.content) == classes_of(flag())).mean() > 0.98
    assert server.post(photo, params={"draw": True}).content == reply.content
    assert "only as png" in message_of(server.post(photo, headers={"accept": "image/jpeg"}), 400)
    assert "not an image" in message_of(server.post(b"hello"), 415)


def test_a_very_long_picture_is_squeezed_with_a_notice(server):
    reply = server.post(saved(flag((4000, 4)), "PNG"), params={"draw": True})
    assert (reply.headers["x-haizen-resized"], opened(reply.content).shape) == ("2080x520", (4, 4000))


def test_every_protocol_gives_the_segments(server):
    pictures = [saved(Image.new("RGB", (9, 9), colour), "PNG") for colour in ("blue", "lime")]
    for name, ask in PROTOCOLS.items():
        if name != "tensorflow serving grpc":  # Its client is TensorFlow. It has Open Inference's tensors.
            found = ask(SimpleNamespace(server=server), "colours", Case("image", pictures, "index", None))
            assert np.array(found).tolist() == [[299], [1]], name
    given = tritonclient.grpc.InferInput("image", [2], "BYTES")
    given.set_data_from_numpy(np.array([pictures[0], saved(flag(), "PNG")], object))
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        output = client.infer("colours", [given]).as_numpy
    assert (output("count").tolist(), output("mask")[0, 1]) == ([1, 3], b"")
    assert opened(output("mask")[0, 0]).tolist() == [[255] * 9] * 9


def test_a_batch_job_writes_the_maps(colours, tmp_path):
    (tmp_path / "in").mkdir()
    flag().save(tmp_path / "in" / "a.jpg")
    succeed("batch", colours, tmp_path / "in", "-o", f"{tmp_path}/out/", "--parameter", "draw=true")
    assert (opened((tmp_path / "out" / "a.jpg.png").read_bytes()) == classes_of(flag())).mean() > 0.98
    with av.open(video := str(tmp_path / "in.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=96, height=64)
        container.mux([*stream.encode(av.VideoFrame.from_image(flag())), *stream.encode(None)])
    assert "would change this model's class indices" in error_line(
        "batch", colours, video, "-o", tmp_path / "out.mp4"
    )


def test_a_pipeline_step_gets_the_indices_unscaled(server, colours, tmp_path):
    (tmp_path / "steps.py").write_text(
        "import numpy\nfrom PIL.Image import Image\n\n"
        "def largest(classes: Image) -> int:\n    return int(numpy.asarray(classes).max())\n"
    )
    steps = {
        "map": {"source": str(colours), "parameters": {"draw": True}},
        "largest": {"source": "steps.py:largest"},
    }
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"steps": steps}))
    server.api.deploy("largest", tmp_path / "pipeline.yaml")
    assert server.answer(saved(flag(), "PNG"), "/predict/largest") == 299
    server.api.undeploy("largest")


def test_one_channel_is_an_object_against_the_background(tmp_path):
    body = "redness = Conv(x, w) y = Sigmoid(redness)"
    source = graph(tmp_path / "m.onnx", body, w=[[[[4]], [[-4]], [[-4]]]])
    model, _ = compiled(source, labels='["red"]', **FLAGS)
    assert [(each["label"], round(each["share"], 1)) for each in model(flag())] == [
        ("red", 0.6),
        ("background", 0.4),
    ]


@pytest.mark.parametrize(
    ("body", "output", "flags", "cause"),
    [
        ("y = Sigmoid(x)", "float[N, 3, A, B] y", {}, "a pixel may have several classes"),
        ("y = ArgMax<axis = 1>(x)", "int64[N, 1, A, B] y", {}, "before any argmax"),
        ("y = ReduceMean<axes = [1]>(x)", "float[N, 1, A, B] y", {}, "either logits or probabilities"),
        ("y = Transpose<perm = [0, 2, 3, 1]>(x)", "float[N, A, B, 3] y", {}, "no map of a picture"),
        ("y = Neg(x)", "float[N, 3, A, B] y", {"labels": '["a", "b"]'}, "2 labels, but the model has 3"),
        ("y = Neg(x)", "float[N, 3, A, B] y", {"preprocess": None}, "give --preprocess"),
        ("y = Neg(x)", "float[N, 3, A, B] y", {"preprocess": "{mean: 0, std: 1, resize: crop}"}, "crops"),
    ],
)
def test_a_graph_whose_answer_would_be_a_guess_is_refused(body, output, flags, cause, tmp_path):
    spec = ModelSpec(source=str(graph(tmp_path / "m.onnx", body, output=output)), **FLAGS | flags)
    with pytest.raises(SetupError, match=cause):
        prepare(CompileOrder("m", spec))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((16, 16, 150), (333, 250)),
        ((130, 173, 21), (70, 200)),
        ((40, 40, 300), (40, 40)),
        ((9, 7, 2), (1, 1)),
        ((1, 1, 5), (70, 3)),
        ((2, 300, 4), (9, 130)),
    ],
)
def test_the_map_is_that_of_resizing_every_score(shape, size):
    torch = library("torch")
    scores = np.random.default_rng(0).standard_normal(shape, np.float32)
    resized = torch.nn.functional.interpolate(
        torch.from_numpy(scores).permute(2, 0, 1)[None], size[::-1], mode="bilinear", align_corners=False
    )
    assert (class_map(scores, *size) == resized[0].argmax(0).numpy()).mean() > 0.9999


def test_twelve_megapixels_of_150_classes_take_little_memory():
    coarse = np.random.default_rng(0).standard_normal((4, 4, 150), np.float32)
    scores = coarse.repeat(32, axis=0).repeat(32, axis=1)
    tracemalloc.start()
    found = segments_of(class_map(scores, 4000, 3000), list(map(str, range(150))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000_000
    assert sum(each["share"] for each in found) == pytest.approx(1)


def test_a_build_that_loses_a_small_object_disagrees():
    expected = np.zeros((100, 100), np.uint16)
    expected[:10, :10] = 7
    assert not are_alike(np.zeros_like(expected), expected)
    assert are_alike(np.roll(expected, 1), expected)
    kept = MapComparator().kept({"scores": np.zeros((520, 693, 21), np.float32)})
    assert sum(each.nbytes for each in kept.values()) < 200_000


def test_a_shadow_is_judged_by_the_pixels_that_keep_their_class():
    def answer(border):
        return [segments_of(np.tile(np.uint8(np.arange(100) < border), (9, 1)), ["a", "b"])]

    live = summary_of(answer(49), b"")
    assert summary_of(answer(52), live) == AGREES
    assert summary_of(answer(69), live) == b"answer[0] has the live one's class on 80% of pixels"


@pytest.mark.slow
def test_segformer_answers_as_transformers_does(tmp_path, photos):
    torch, transformers = library("torch"), library("transformers")
    torch.manual_seed(0)
    sizes = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2], "sr_ratios": [2, 1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=16, num_labels=150, initializer_range=0.5, **sizes
    )
    original = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessorPil(size={"height": 64, "width": 96})
    for each in (original, processor):
        each.save_pretrained(tmp_path / "m")
    model, report = compiled(tmp_path / "m")
    assert "inputs and answers match those of transformers" in report
    for path in photos[:3]:
        photo = Image.open(path).convert("RGB")
        with torch.no_grad():
            outputs = original(**processor(photo, return_tensors="pt"))
        (expected,) = processor.post_process_semantic_segmentation(outputs, [photo.size[::-1]])
        assert len(expected.unique()) > 3
        assert (opened(model(turned(photo, 8, "PNG"), draw=True)) == expected.numpy()).mean() > 0.999

    settings = tmp_path / "m" / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size_divisor": 32}))
    with pytest.raises(UnknownTask, match="size_divisor"):
        recognise(locate(str(tmp_path / "m")), "image")


@pytest.mark.slow
def test_a_torchvision_model_answers_as_with_its_own_transforms(tmp_path):
    torch, models = library("torch"), library("torchvision.models.segmentation")
    torch.manual_seed(0)

    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 8, 8))
    backbone = library("torchvision.models._utils").IntermediateLayerGetter(layers, {"0": "out"})
    original = models.FCN(backbone, models.fcn.FCNHead(32, 21)).eval()
    torch.nn.init.zeros_(original.classifier[-1].bias)
    torch.jit.script(original).save(tmp_path / "m.pt")
    model, _ = compiled(tmp_path / "m.pt", task="segment", preprocess="imagenet")
    photo = picture(333, 250)
    with torch.no_grad():
        scores = original(models.FCN_ResNet50_Weights.DEFAULT.transforms()(photo)[None])["out"]
    expected = torch.nn.functional.interpolate(scores, (250, 333), mode="bilinear")[0].argmax(0)
    assert len(expected.unique()) > 3
    assert (opened(model(photo, draw=True)) == expected.numpy()).mean() > 0.999
