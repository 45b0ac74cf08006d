"""PyTorch modules inside unchanged handlers: when a build answers for them, and when it must not."""

import glob
import io
import tarfile
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from managed import model, under_load
from PIL import ExifTags, Image, ImageOps
from support import ROOT, error_line, library, predictions, serve, succeed, wait_until
from torchserve_support import TorchServe, archive

pytestmark = pytest.mark.slow

FILES = ROOT / "tests/files/autotune"
MODULES = FILES / "modules.py"
NOW_RUNS = "which gave PyTorch's answers on live inputs"
COMPILING_SECONDS = 400


@pytest.fixture(scope="module", autouse=True)
def torch():
    library("onnxscript")
    return library("torch")


def run(server, code):
    """Its value, and whether PyTorch ran a module for it."""
    reply = server.answer(textwrap.dedent(code), headers={"content-type": "text/plain"})
    return reply["value"], reply["on_pytorch"]


def checked_call(server, arguments="torch.randn(1, 8)"):
    """Whether PyTorch answered. The answer must be its own either way."""
    found, on_pytorch = run(server, f"arguments = {arguments},\nnet(*arguments).scores")
    expected, _ = run(server, "Net.forward(net, *arguments).scores")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    return on_pytorch


def until_compiled(server, arguments="torch.randn(1, 8)"):
    wait_until(lambda: not run(server, f"net({arguments}).scores")[1], COMPILING_SECONDS, lasts=True)


def is_mostly_compiled(server, arguments="torch.randn(1, 8)"):
    """A few calls are still compared."""
    return sum(checked_call(server, arguments) for _ in range(4)) <= 1


@pytest.fixture(scope="module")
def running(home):
    with serve(MODULES) as server:
        # Otherwise each of a dozen exports imports these anew, in its copy of the worker.
        run(server, "import onnxscript.optimizer, torch._dynamo, torch.onnx._internal.exporter._compat\n0")
        yield server


@pytest.fixture
def compiled(running):
    """With a module that no earlier test has changed."""
    until_compiled(running)
    yield running
    if run(running, "globals().pop('is_changed', False)")[0]:
        run(running, "Settings.factor = 1.0\nnet = Net()\n0")


def test_a_build_takes_over_and_is_named(compiled):
    assert is_mostly_compiled(compiled)
    wait_until(lambda: NOW_RUNS in compiled.log)
    assert 'haizen_build_info{build="' in compiled.get("/metrics").text
    assert "int8" not in compiled.log


def test_the_handler_sees_the_same_module_and_the_same_kind_of_answer(compiled):
    look = "[type(net).__name__, net.labels, list(net.state_dict()), repr(net), sorted(set(dir(net)))]"
    assert run(compiled, look)[0] == run(compiled, f"(lambda net: {look})(Net())")[0]
    kinds = "repr([type(a), type(a[0]), a[0].dtype, a[0].shape, a[1]['best'].dtype, a[1]['none']])"
    seen = [run(compiled, f"(lambda a: {kinds})(net(torch.ones(1, 8)))") for _ in range(3)]
    expected, _ = run(compiled, f"(lambda a: {kinds})(Net.forward(net, torch.ones(1, 8)))")
    assert (expected, False) in seen


def test_an_answer_is_not_overwritten_by_the_next(compiled):
    code = (
        "first = net(torch.ones(1, 8)).scores\nkept = first.clone()\n[net(torch.randn(1, 8)) for _ in '123']"
    )
    assert run(compiled, f"{code}\nfirst.equal(kept)")[0]


@pytest.mark.parametrize("copy", ["copy.deepcopy(net)", "pickle.loads(pickle.dumps(net))"])
def test_a_copy_answers_from_its_own_weights(compiled, copy):
    code = f"import copy, pickle\nother = {copy}\nother.scale = 0\nother(torch.ones(1, 8)).scores"
    assert run(compiled, code) == ([[0] * 4], True)
    run(compiled, "del other\n0")


@pytest.mark.parametrize(
    "arguments", ["torch.randn(3, 8)", "torch.randn(1, 2, 8)", "torch.randn(1, 8), True", "torch.zeros(0, 8)"]
)
def test_a_shape_or_an_argument_that_was_not_checked_goes_to_pytorch(compiled, arguments):
    assert checked_call(compiled, arguments)
    assert is_mostly_compiled(compiled)


def test_a_shape_that_keeps_coming_is_compiled_too(compiled):
    until_compiled(compiled, "torch.randn(5, 8)")
    assert is_mostly_compiled(compiled, "torch.randn(5, 8)")
    until_compiled(compiled)


def test_input_that_is_not_finite_or_is_refused_gets_pytorchs_reply(compiled):
    assert run(compiled, "net(torch.full((1, 8), torch.nan)).scores") == ([["NaN"] * 4], True)
    compiled.expects_tracebacks = True
    reply = compiled.post("net(torch.ones(1, 7))", headers={"content-type": "text/plain"})
    assert "shapes cannot be multiplied" in reply.text


def test_an_explanation_gets_pytorchs_gradients(compiled):
    gradient = "x = torch.ones(1, 8, requires_grad=True)\ntorch.autograd.grad({}.scores.sum(), x)[0]"
    found, on_pytorch = run(compiled, gradient.format("net(x)"))
    assert on_pytorch
    assert found == run(compiled, gradient.format("Net.forward(net, x)"))[0]
    run(compiled, gradient.format("net(x)"))
    wait_until(lambda: "left on PyTorch for some calls: gradients are asked of it" in compiled.log)
    assert compiled.log.count("gradients are asked of it") == 1


def test_a_gradient_of_the_weights_is_pytorchs_even_after_a_build_answered(compiled):
    gradient = "is_changed = True\ntorch.autograd.grad({}.scores.sum(), net.layers[0].weight)[0]"
    found, _ = run(compiled, gradient.format("net(torch.ones(1, 8))"))
    assert np.any(found)
    assert found == run(compiled, gradient.format("Net.forward(net, torch.ones(1, 8))"))[0]


@pytest.mark.parametrize(
    "change",
    [
        "with torch.no_grad(): net.layers[3].bias[2] += 1",
        "net.layers[3].weight.data[1, 3] += 1",
        "net.layers[3].weight.data = torch.ones(4, 16)",
        "net.layers[3].bias.detach().numpy()[:] += 1",
        "net.layers[0].weight.detach().numpy()[5, 1] += 9",
        "net.load_state_dict({name: each * 2 for name, each in net.state_dict().items()})",
        "net.layers[1] = torch.nn.Tanh()",
        "net.scale = 3.0",
        "net.slots.factor = 3.0",
        "net.adjust.keywords['more'].factor = 3.0",
        "net.adjust.func.__self__.factor = 3.0",
        "Settings.factor += 1",
        "with torch.inference_mode(): net.offsets[0, 1] = 3",
        "net.layers[0].register_forward_hook(lambda module, given, answer: answer + 1)",
    ],
)
def test_the_call_after_a_change_goes_to_pytorch(compiled, change):
    run(compiled, f"is_changed = True\n{change}\n0")
    assert all(checked_call(compiled) for _ in range(3))


def test_training_mode_gets_pytorchs_dropout(compiled):
    run(compiled, "is_changed = True\nnet.train()\n0")
    assert len({str(run(compiled, "net(torch.ones(1, 8)).scores")) for _ in range(4)}) > 1


def test_changed_weights_are_compiled_anew(compiled):
    run(compiled, "is_changed = True\nnet.layers[3].bias.data += 5\n0")
    until_compiled(compiled)
    assert is_mostly_compiled(compiled)
    assert "has changed, so PyTorch answers until it is compiled again" in compiled.log


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("Branching", "its control flow depends on its data"),
        ("Padded", "its control flow depends on its data"),
        ("Noisy", "it draws random numbers"),
        ("Consuming", "it changes its arguments"),
        ("Echoing", "its answer shares memory with its arguments or its weights"),
        ("Timed", "it calls time.time (modules.py:"),
        ("Ranking", "it uses the indices of topk or sort"),
        ("OneHot", "PyTorch checks the values that its one_hot is given"),
        ("Dividing", "PyTorch checks the values that its division of integers is given"),
        ("OneBased", "PyTorch checks the values that its embedding is given"),
        ("Counting", "its weights or attributes keep changing"),
    ],
)
def test_a_module_that_no_graph_can_stand_for_is_left_alone_and_the_log_says_why_once(running, kind, reason):
    line = f"{kind} is left on PyTorch: {reason}"
    run(running, f"odd = {kind}()\n0")

    def call():
        assert run(running, "odd(torch.rand(1, 8)).scores")[1]
        return line in running.log

    wait_until(call, COMPILING_SECONDS, lasts=True)
    assert all(call() for _ in range(12))
    assert running.log.count(line) == 1
    run(running, "del odd\n0")


def test_an_answers_strides_and_shared_memory_are_kept(running):
    run(running, "views = Viewing()\n0")
    wait_until(lambda: not run(running, "views(torch.ones(1, 8)).scores")[1], COMPILING_SECONDS, lasts=True)
    look = "(lambda a: [a[0].fill_(7).stride(), a[1]['spread'].stride(), a[1]['same'], a[1]['column']])"
    expected, _ = run(running, f"{look}(Viewing.forward(views, torch.ones(1, 8)))")
    assert (expected, False) in [run(running, f"{look}(views(torch.ones(1, 8)))") for _ in range(3)]
    run(running, "del views\n0")


def test_a_build_keeps_64_bits_and_pytorchs_error_for_an_index_out_of_range(running):
    small, large = "torch.arange(4)[None], torch.arange(4)[None] * 9", "NOW, NOW + torch.arange(4) * 300"
    run(running, "NOW, precise = torch.full((1, 4), 123 * 15_000_000_000), Precise()\n0")
    wait_until(lambda: not run(running, f"precise({small}).scores")[1], COMPILING_SECONDS, lasts=True)
    expected, _ = run(running, f"Precise.forward(precise, {large}).scores")
    for _ in range(3):
        np.testing.assert_allclose(run(running, f"precise({large}).scores")[0], expected, atol=1e-5)
    running.expects_tracebacks = True
    reply = running.post("precise(NOW * 0 + 16, NOW)", headers={"content-type": "text/plain"})
    assert "index out of range" in reply.text
    run(running, "del precise\n0")


def test_a_restart_is_fast_at_once_and_the_flag_turns_it_off(compiled):
    with serve(MODULES) as again:
        assert NOW_RUNS in again.log
        # Each process first finds what the module reads, and then checks each shape once.
        assert all(checked_call(again) for _ in range(2))
        assert is_mostly_compiled(again)
    with serve(MODULES, "--no-compile-handler") as plain:
        assert all(checked_call(plain) for _ in range(8))
        assert "PyTorch" not in plain.log


def test_a_build_is_exported_as_a_bundle(compiled, tmp_path):
    succeed("export", "modules", "--module", "Net", "-o", tmp_path / "net.haizen")
    np.savez(tmp_path / "in.npz", input_0=np.ones((1, 8), np.float32))
    (answer,) = predictions(tmp_path / "net.haizen", tmp_path / "in.npz")
    assert "has no build of 'Nett'" in error_line("export", "modules", "--module", "Nett")
    assert "no server has learnt a build for 'other'" in error_line("export", "other")
    expected, _ = run(compiled, "Net.forward(Net(), torch.ones(1, 8)).scores")
    np.testing.assert_allclose(next(iter(answer["outputs"].values())), expected, atol=1e-5)


SLOW_DOUBLER = """
import torch

class Doubler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        sum(range(1_500_000))
        return x * self.factor
"""


def test_two_workers_switch_over_under_load_and_lose_no_request(tmp_path):
    code = "net = Doubler()\ndef predict(x: float):\n    return net(torch.tensor([x])).item()\n"
    env = {"HAIZEN_HOME": str(tmp_path / "home")}
    with serve(model(tmp_path / "model", SLOW_DOUBLER + code), "--min-workers", "2", env=env) as server:

        def is_about_to_switch():
            assert server.answer(json=1) == 2
            return glob.glob(f"{tmp_path}/home/cache/learnt/**/graph.onnx", recursive=True)  # noqa: PTH207

        # Until then a load would only starve the export, which has a low priority.
        wait_until(is_about_to_switch, COMPILING_SECONDS, lasts=True)
        assert NOW_RUNS not in server.log
        with under_load(f"{server.url}/predict") as seen:
            wait_until(lambda: server.metric("haizen_build_comparisons_total"), COMPILING_SECONDS, lasts=True)
        assert {(status, body) for status, _, body in seen} == {(200, "2.0")}
        assert server.log.count(NOW_RUNS) == 1
        assert not server.metric("haizen_build_disagreements_total")


def test_a_setting_that_picks_a_function_is_not_answered_from_the_cache(tmp_path):
    """Packages are installed beside this handler, as `pip install --target` leaves them."""
    code = """
import os

class Active(Doubler):
    def forward(self, x):
        return self.activation(super().forward(x)).clamp(max=float(os.getenv("CEILING", 99))) * GAIN

net, GAIN = Active(), 1
net.activation = getattr(torch.nn.functional, os.environ["ACTIVATION"])

def predict(x: float, gain: int = 1):
    global GAIN
    GAIN = gain
    return net(torch.tensor([x])).item()
"""
    (tmp_path / "six-1.16.0.dist-info").mkdir()
    handler = model(tmp_path, SLOW_DOUBLER + code)
    with serve(handler, env={"ACTIVATION": "relu"}) as server:
        wait_until(lambda: server.answer(json=1) and NOW_RUNS in server.log, COMPILING_SECONDS, lasts=True)
        assert [server.answer(json=9, params={"gain": gain}) for gain in (1, 1, 2, 2)] == [18, 18, 36, 36]
    with serve(handler, env={"ACTIVATION": "relu6"}) as server:
        assert [server.answer(json=x) for x in (1, 1, 1, 9)] == [2, 2, 2, 6]
    with serve(handler, env={"ACTIVATION": "relu", "CEILING": "5"}) as server:
        assert [server.answer(json=x) for x in (1, 1, 1, 9)] == [2, 2, 2, 5]


def test_a_transformers_model_is_compiled_for_any_length_and_keeps_its_output_class(tmp_path):
    library("transformers")
    code = """
import torch
import transformers

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}

class Bert(transformers.BertModel):
    def forward(self, **inputs):
        sum(range(1_500_000))
        return super().forward(**inputs)

net = Bert(transformers.BertConfig(vocab_size=50, initializer_range=1.0, **sizes)).eval()

@torch.no_grad()
def predict(masks: list[list[int]]):
    mask = torch.tensor(masks)
    inputs = {"input_ids": torch.randint(50, mask.shape), "attention_mask": mask}
    found = net(**inputs)
    expected = transformers.BertModel.forward(net, **inputs)
    assert type(found) is type(expected) and found.keys() == expected.keys()
    return (found.pooler_output - expected.pooler_output).abs().max().item()
"""
    with serve(model(tmp_path, code)) as server:

        def holds(*masks):
            return server.answer(json={"masks": masks}) < 1e-3

        wait_until(lambda: holds([1] * 4, [1] * 4) and NOW_RUNS in server.log, COMPILING_SECONDS, lasts=True)
        for masks in ([[1] * 4, [1, 1, 0, 0]], [[1] * 4, [0] * 4], [[1] * 9, [1] * 9]):
            assert all(holds(*masks) for _ in range(3))


def test_the_model_inside_sentence_transformers_is_compiled(tmp_path):
    library("sentence_transformers")
    code = """
        from sentence_transformers import SentenceTransformer

        # One of its six layers takes the same steps, and is exported much sooner.
        name = "sentence-transformers/all-MiniLM-L6-v2"
        embedder = SentenceTransformer(name, config_kwargs={"num_hidden_layers": 1})
        slow = type(embedder[0].auto_model.pooler)
        forward = slow.forward
        slow.forward = lambda *arguments: sum(range(1_500_000)) and forward(*arguments)

        def predict(text: str):
            return embedder.encode(text)
    """
    with serve(model(tmp_path, code)) as server:
        before = server.answer("A warm film")
        wait_until(lambda: server.answer("Cold") and NOW_RUNS in server.log, COMPILING_SECONDS, lasts=True)
        for _ in range(3):
            assert server.answer("A warm film") == pytest.approx(before, abs=1e-4)


def doubles_until_compiled(server, ask):
    def is_compiled():
        assert ask([1.5, 2]) == [3, 4]
        return "Doubler now runs on" in server.log

    wait_until(is_compiled, COMPILING_SECONDS, lasts=True)
    assert all(ask([number, 1.0]) == [2 * number, 2] for number in range(5))


def test_a_sagemaker_script_is_compiled(tmp_path):
    code = """
def model_fn(model_dir):
    return Doubler()

def predict_fn(data, model):
    return model(torch.as_tensor(data, dtype=torch.float32)).tolist()
"""
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as packed:
        packed.add(model(tmp_path, SLOW_DOUBLER + code), "code/inference.py")
    with serve(tmp_path / "model.tar.gz") as server:
        doubles_until_compiled(server, lambda x: server.answer(json=x, path="/invocations"))


def test_a_vertex_predictor_is_compiled(tmp_path):
    library("google.cloud.aiplatform")
    code = """
from google.cloud.aiplatform.prediction.predictor import Predictor

class Mine(Predictor):
    def load(self, artifacts_uri):
        self._net = Doubler()

    def predict(self, instances):
        return {"predictions": self._net(torch.tensor(instances["instances"]).float()).tolist()}
"""
    with serve(model(tmp_path, SLOW_DOUBLER + code), "--artifacts", tmp_path) as server:
        doubles_until_compiled(server, lambda x: server.answer(json={"instances": x})["predictions"])


def test_the_stock_image_handler_is_compiled_and_gets_the_fast_decoder(tmp_path, photos, torch):
    torchserve = TorchServe(tmp_path)
    torch.save({"weights": torch.eye(3)}, tmp_path / "weights.pth")
    files = "--model-file", FILES / "colours.py", "--serialized-file", tmp_path / "weights.pth"
    archive(torchserve.store, "colours", "image_classifier", *files)
    turns = iter(photos * 100)

    def ask(photo):
        return torchserve.inference.post("/predictions/colours", content=photo.read_bytes()).json()

    with torchserve.started("--models", "colours.mar", "--optimize"):
        before, refusal = [ask(photo) for photo in photos[:4]], ask(FILES / "colours.py")
        is_fast = "the fast decoder is in use"

        def has_begun():
            return ask(next(turns)) and any(line in torchserve.log() for line in (NOW_RUNS, is_fast))

        # Until then a stream of photos would only starve the export, which has a low priority.
        wait_until(has_begun, COMPILING_SECONDS, lasts=True)
        assert NOW_RUNS in torchserve.log()
        wait_until(lambda: ask(next(turns)) and is_fast in torchserve.log(), COMPILING_SECONDS)
        for photo, expected in zip(photos, before, strict=False):
            assert ask(photo) == pytest.approx(expected, abs=0.01)
        assert ask(FILES / "colours.py") == refusal
        # Whether or not int8 wins, it is judged as a classifier's.
        verdict = "(same top-1 class)"
        wait_until(lambda: ask(next(turns)) and verdict in torchserve.log(), COMPILING_SECONDS, lasts=True)
    with torchserve.started("--models", "colours.mar"):
        is_fast = "the fast decoder is in use, since it gave Pillow's pixels, to within rounding"
        wait_until(lambda: ask(next(turns)) and is_fast in torchserve.log(), COMPILING_SECONDS)
        assert ask(photos[0]) == pytest.approx(before[0], abs=0.001)


@pytest.mark.parametrize("orientation", [1, 6])
def test_by_default_a_large_photo_gets_pillows_pixels_too(orientation, torch):
    """A JPEG that is decoded at a reduced scale, as under --optimize, is further from them."""
    from haizen.platforms.torchserve.worker.photos import IMAGENET, Photos

    steps = library("torchvision.transforms")
    squares = np.random.default_rng(0).integers(0, 2, (230, 310, 3), np.uint8) * 255
    picture, exif = Image.fromarray(squares).resize((3100, 2300), Image.Resampling.NEAREST), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    picture.save(file := io.BytesIO(), "JPEG", exif=exif)
    expected = np.asarray(steps.CenterCrop(224)(steps.Resize(256)(ImageOps.exif_transpose(Image.open(file)))))

    def error(may_reduce):
        check = SimpleNamespace(is_fast=True, may_reduce=may_reduce, is_due=lambda photos: False)
        found = Photos(check, None).batch([file.getvalue()], None)[0].permute(1, 2, 0).numpy()
        return np.abs(((found * IMAGENET.std + IMAGENET.mean) * 255).round() - expected).max()

    assert error(may_reduce=False) <= 2 < error(may_reduce=True)
