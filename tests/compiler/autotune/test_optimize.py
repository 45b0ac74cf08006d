"""--optimize: int8 is learnt from traffic, promoted, watched, and given up when the traffic shifts."""

import io
import itertools

import numpy as np
import pytest
from managed import managed, model
from models import doubler, save_graph
from support import error_line, library, serve, succeed, wait_until

from haizen.compiler.autotune.agreement_monitor import AgreementMonitor

pytestmark = pytest.mark.slow

CLASSES, WIDTH = 4, 2048
PROMOTED = "live inputs that it was not tuned on"
SECONDS = 400


def weights():
    """A class is the quarter of the input that is brightest. Reading the weights is nearly all of the work,
    so fewer bits are faster on any CPU."""
    block = np.random.default_rng(0).uniform(0, 0.01, (WIDTH // CLASSES, WIDTH))
    pool = np.full((WIDTH, 1), 1 / WIDTH)
    return [np.kron(np.eye(CLASSES), each).astype(np.float32) for each in (block, pool)]


@pytest.fixture(scope="module")
def quarters(tmp_path_factory):
    text = f"(float[1, {WIDTH}] x) => (float[1, {CLASSES}] y) "
    text += "{ h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }"
    return save_graph(
        tmp_path_factory.mktemp("m") / "quarters.onnx", text, **dict(zip("wv", weights(), strict=True))
    )


class Traffic:
    def __init__(self, server, top_class=lambda answer: np.argmax(answer["outputs"]["y"])):
        self._server, self._top_class, self._random = server, top_class, np.random.default_rng(0)

    def is_right(self, is_faint=False):
        """A faint input's class is a difference that 8 bits cannot hold, nor bfloat16."""
        wanted = self._random.integers(CLASSES)
        quarter = np.repeat(np.eye(CLASSES)[wanted], WIDTH // CLASSES)
        x = 0.5 + 1e-4 * quarter * self._random.uniform(1, 2) if is_faint else quarter
        x = x if is_faint else x + self._random.uniform(0, 0.2, WIDTH)
        np.save(body := io.BytesIO(), x[None].astype(np.float32))
        answer = self._server.answer(body.getvalue(), headers={"accept": "application/json"})
        return self._top_class(answer) == wanted

    def until(self, line, is_faint=False, must_be_right=True):
        def is_said():
            assert sum(self.is_right(is_faint) for _ in range(10)) == 10 or not must_be_right
            return line in self._server.log

        wait_until(is_said, SECONDS, lasts=True)


def live_samples(folder):
    return [each for each in folder.rglob("*.npz") if each.name != "checks.npz"]


def test_int8_is_promoted_cached_and_exported_and_falls_back_when_the_traffic_shifts(quarters, tmp_path):
    env = {"HAIZEN_HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    flags = quarters, "--optimize", "--agree-on", "top-1"
    with serve(*flags, env=env) as server:
        traffic = Traffic(server)
        # No sample is a close call, so the build gets no guard, and only the monitor can notice the shift.
        assert all(traffic.is_right() for _ in range(2))
        assert len(live_samples(tmp_path)) == 2
        traffic.until(PROMOTED)
        assert not live_samples(tmp_path)

    succeed("export", "quarters", "-o", tmp_path / "learnt.haizen", env=env)
    with serve(tmp_path / "learnt.haizen") as exported:
        assert Traffic(exported).is_right()
        assert "float32" not in exported.log.splitlines()[-1]

    with serve(*flags, env=env) as server:
        assert PROMOTED in server.log
        traffic = Traffic(server)
        assert all(traffic.is_right() for _ in range(100))
        wait_until(lambda: server.metric("haizen_build_comparisons_total"))
        assert not server.metric("haizen_build_disagreements_total")

        traffic.until("fell back", is_faint=True, must_be_right=False)
        assert all(traffic.is_right(is_faint=True) for _ in range(20))
        wait_until(lambda: server.metric("haizen_build_fallbacks_total") == 1)
        # It tries again on the new traffic, for which no reduced build is good enough.
        traffic.until("stays in float32", is_faint=True)
        assert server.log.count(PROMOTED) == 1

    with serve(*flags, env=env) as server:
        assert PROMOTED not in server.log


def test_int8_is_learnt_inside_a_handler_and_falls_back_there(tmp_path):
    library("onnxscript")
    np.savez(tmp_path / "weights.npz", *weights())
    handler = """
        from pathlib import Path
        import numpy as np
        import torch

        class Quarters(torch.nn.Module):
            def __init__(self, w, v):
                super().__init__()
                self.w, self.v = (torch.nn.Parameter(torch.from_numpy(each)) for each in (w, v))

            def forward(self, x):
                sum(range(1_500_000))
                return (x @ self.w).relu() @ self.v

        net = Quarters(*np.load(Path(__file__).with_name("weights.npz")).values())

        def predict(x: torch.Tensor) -> int:
            with torch.no_grad():
                return net(x).argmax(1).item()
    """
    with serve(model(tmp_path, handler), "--optimize", "--keep-live-samples", tmp_path / "kept") as server:
        traffic = Traffic(server, top_class=int)
        traffic.until(PROMOTED)
        assert "top" in server.log.partition(PROMOTED)[2]  # It saw that the handler only ranks the output.
        assert len(live_samples(tmp_path / "kept" / "model" / "Quarters")) > 100
        traffic.until("fell back", is_faint=True, must_be_right=False)
        assert all(traffic.is_right(is_faint=True) for _ in range(20))


def test_without_the_flag_no_input_is_kept(quarters, tmp_path):
    with serve(quarters, env={"TMPDIR": str(tmp_path)}) as server:
        assert all(Traffic(server).is_right() for _ in range(20))
        assert not live_samples(tmp_path)


def test_a_repeated_input_is_sampled_once_and_the_sample_ends_with_its_endpoint(tmp_path):
    with managed(tmp_path / "home", env={"TMPDIR": str(tmp_path)}) as server:
        server.run("deploy", doubler(tmp_path / "doubler.onnx"), "--optimize")
        for number in itertools.islice(itertools.cycle(range(3)), 30):
            assert server.answer(json={"inputs": {"x": [[number, 1]]}})["outputs"] == {"y": [[2 * number, 2]]}
        assert len(live_samples(tmp_path)) == 3
        server.run("undeploy", "doubler")
        wait_until(lambda: not live_samples(tmp_path))


def test_a_flag_that_cannot_work_is_refused_or_named(tmp_path):
    code = model(tmp_path, "x")
    assert "settings of --optimize" in error_line("serve", code, "--keep-live-samples", "kept")
    image = "image", code, "-o", tmp_path / "image"
    assert "a setting of --optimize" in error_line(*image, "--agree-on", "cosine")
    assert "give it to the container" in error_line(*image, "--optimize", "--keep-live-samples", "kept")
    with managed(tmp_path / "home") as server:
        assert "cannot write to" in server.refusal(
            "deploy", code, "--optimize", "--keep-live-samples", code / "x"
        )
        server.run("deploy", f"a={code}", "--optimize", "--no-compile-handler")
        server.run("deploy", f"b={code}", "--agree-on", "cosine")
        assert "a: --optimize does nothing for a handler" in server.log
        assert "b: --agree-on and --keep-live-samples do nothing" in server.log


@pytest.mark.parametrize(("share", "must_go"), [(0.01, False), (0.1, True), (0.5, True)])
def test_the_watch_tells_a_shift_from_chance(share, must_go):
    watch, verdicts = AgreementMonitor(0.97, 0.02), np.random.default_rng(0).random(3000) >= share
    assert any(watch.record([bool(each)], 0) for each in verdicts) == must_go
