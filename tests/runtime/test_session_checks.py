"""A build that passed its trial and then loads wrongly never answers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from bundle_files import rewritten, with_engines, with_the_build
from models import doubler
from pictures import picture, saved
from support import serve, succeed


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flaky")
    env, samples = with_engines(folder, "Flaky"), folder / "samples.jsonl"
    samples.write_text("".join(f"[[{n + 1}, {n * n}]]\n" for n in range(55)))
    succeed("compile", doubler(folder / "m.onnx"), "--samples", samples, "-o", folder / "m.haizen", env=env)
    return folder / "m.haizen", env


@pytest.mark.parametrize(
    ("build", "fault", "rows"),
    [
        ("flaky float32", "always", 1),
        ("flaky bfloat16", "always", 1),
        ("flaky float32", "on other threads", 1),
        ("flaky float32", "for other shapes", 70),
    ],
)
def test_the_next_build_serves(compiled, build, fault, rows):
    bundle, env = compiled
    with (
        serve(with_the_build(bundle, build, lanes=2, max_batch=1), env=env | {"FLAKY": fault}) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        answers = pool.map(lambda n: server.answer(json=[[n, 1]] * rows)["outputs"]["y"], range(200))
        assert list(answers) == [[[2 * n, 2]] * rows for n in range(200)]
        assert f"{build} failed its check as it loaded" in server.log
        assert "flaky" not in server.get("/metrics").text


def test_a_sound_build_stays(compiled):
    bundle, env = compiled
    with serve(with_the_build(bundle, "flaky bfloat16"), env=env) as server:
        assert server.answer(json=[[1, 2]] * 70)["outputs"]["y"] == [[2, 4]] * 70
        assert "failed its check" not in server.log
        assert "flaky bfloat16" in server.get("/metrics").text


def test_a_tasks_bare_graph_is_checked_on_its_first_request(classifier, photo_server, tmp_path):
    env = with_engines(tmp_path, "Flaky")
    succeed("compile", classifier, "-o", tmp_path / "m.haizen", env=env)

    def only_flaky(members):
        plan = members["manifest.json"]["plan"]
        plan["candidates"] = [
            each | {"outcome": "chosen"} for each in plan["candidates"] if each["build"]["engine"] == "flaky"
        ]

    tensors = {"json": [[[[0.5] * 64] * 64] * 3], "params": {"signature": "graph"}}
    with serve(rewritten(tmp_path / "m.haizen", only_flaky), env=env | {"FLAKY": "always"}) as server:
        assert server.answer(saved(picture()))[0] == pytest.approx(
            photo_server.answer(saved(picture()))[0], abs=1e-4
        )
        (found,), (expected,) = (
            each.answer(**tensors)["outputs"].values() for each in (server, photo_server)
        )
        assert found[0] == pytest.approx(expected[0], abs=1e-4)
