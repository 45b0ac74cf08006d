"""Graphs of steps, served as one model."""

import contextlib
import io
import json
import shutil
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import yaml
from edge_support import Agent, Listener, Mosquitto
from managed import ask, managed, under_load
from models import doubler
from pictures import picture, saved
from PIL import Image
from support import (
    HAIZEN,
    HELPERS,
    ROOT,
    SHARED,
    error_line,
    free_port,
    is_gone,
    message_of,
    need,
    serve,
    succeed,
    wait_until,
)
from torchserve_support import TorchServe, archive, workflow_archives

import haizen
from haizen.artifacts.changes import fingerprint_of, marks_of
from haizen.core.model_spec import CompileOrder, ModelSpec


def write(folder, name, text):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(HELPERS / "pipeline_steps.py", folder / "steps.py")
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


PIPELINES = {
    "chain": """
        steps:
          twice: {source: steps.py:double}
          plus: {source: steps.py:add, parameters: {y: 1}}
          inverse: {source: steps.py:invert}
        """,
    "logic": """
        inputs: {n: integer, limit: {type: number, default: 2}}
        steps:
          numbers: {source: steps.py:count_to, inputs: n}
          inverses: {source: steps.py:invert, each: numbers, when: item > 0}
          doubled: {source: steps.py:double, each: inverses}
          batches: {source: steps.py:sizes, each: numbers}
          big: {source: steps.py:double, inputs: n, when: n >= 5}
          small: {source: steps.py:same, inputs: limit, when: not big}
          after_big: {source: steps.py:double, inputs: big}
          optional: {source: steps.py:add, inputs: {x: n, y: big}}
          last: {source: steps.py:same, inputs: numbers.-1, when: numbers}
          point: {source: steps.py:point, inputs: n}
          height: {source: steps.py:height}
          fails: {source: steps.py:invert, each: numbers, when: n == 7}
        outputs:
          doubled: doubled
          batches: batches
          either: big or small
          after_big: after_big
          optional: optional
          last: last
          point: point.x
          height: height
        """,
    "branches": """
        inputs: {folder: text}
        steps:
          one: {source: steps.py:meet, inputs: [folder], parameters: {me: a, other: b}}
          other: {source: steps.py:meet, inputs: [folder], parameters: {me: b, other: a}}
        outputs: [one, other]
        """,
    "fused": """
        inputs: {x: number, spoils: {type: boolean, default: false}}
        steps:
          pair: {source: steps.py:pair, inputs: x}
          first: {source: steps.py:place}
          second: {source: steps.py:place, inputs: first.values}
          graph: {source: double.onnx, inputs: pair}
          again: {source: double.onnx}
          sum: {source: steps.py:total, inputs: again.y}
          spoil: {source: steps.py:spoil, inputs: pair, when: spoils}
          numbers: {source: steps.py:same, inputs: "first.values.0.*"}
          emptied: {source: steps.py:empty}
        outputs: [first, second, sum, numbers]
        """,
    "photos": """
        inputs: {photo: image, best: {type: integer, default: 2}}
        steps:
          whole: {source: TINY, inputs: {image: photo, top_k: best}}
          half: {source: steps.py:left_half, inputs: photo}
          of_the_half: {source: TINY, parameters: {top_k: 2}}
          scribbled: {source: steps.py:scribble, inputs: photo}
          corner: {source: steps.py:corner, inputs: {photo: photo, after: scribbled}}
        outputs: [whole, of_the_half, scribbled, corner]
        """,
    "apart": """
        inputs: {x: number}
        steps:
          risky: {source: steps.py:risky, timeout: 2}
          odd: {source: elsewhere/steps.py:oddities}
          described: {source: steps.py:describe}
          nested: {source: chain.yaml, inputs: x}
          handled: {source: echo.mar, inputs: {x: x, twice: odd.scalar}}
        outputs: [described, nested, handled]
        """,
    "hazards": """
        inputs: {n: integer}
        steps:
          numbers: {source: steps.py:count_to, inputs: n}
          reused: {source: steps.py:Reusing, each: numbers}
          twice: {source: steps.py:unsafe, inputs: n, parameters: {factor: 2}}
          thrice: {source: steps.py:unsafe, inputs: n, parameters: {factor: 3}}
          base: {source: steps.py:count_to, inputs: n}
          grown: {source: steps.py:grow, each: numbers, inputs: {items: base, x: item}}
          cached: {source: steps.py:only_odd, inputs: n}
          odd: {source: steps.py:only_odd, each: numbers}
          even: {source: steps.py:double, each: numbers, when: item != 1}
          packaged: {source: tools/scale.py:scale, inputs: n}
          masked: {source: steps.py:masked, inputs: n, when: n == 5, separate: true}
        outputs:
          {reused: reused, branches: twice, other: thrice, grown: grown, either: cached or twice,
           merged: odd or even, packaged: packaged}
        """,
    "batched": "steps: {company: {source: steps.py:company, separate: true}}",
    "script": """
        inputs: {word: text}
        steps:
          counting: {script: counting.py, inputs: [word], outputs: {length: integer, seen: any},
                     parameters: {greeting: setting up}}
          twice: {source: steps.py:double, inputs: counting.length}
        outputs: {twice: twice, seen: counting.seen}
        """,
}
COUNTING = """\
import pickle, sys
print(greeting)
def measured():
    global leaked
    leaked = True
    return len(word)
# haizen: per request
seen = sorted({"leaked", "length", "seen"} & globals().keys())
sys.path.append(pickle.loads(pickle.dumps(measured)) and "/nowhere")
assert sys.path.count("/nowhere") <= 2
if word == "fail":
    {}["key"]
if word != "silent":
    length = word if word == "wrong" else measured()
"""
IN_PYTHON = """
    import haizen
    import steps

    def triple(x: float) -> float:
        return 3 * x

    pipeline = haizen.Pipeline(inputs={"n": "integer"}, outputs="sum")
    pipeline.step("numbers", steps.count_to).step("tripled", triple, each="numbers")
    pipeline.step("sum", "steps.py:total")
    """


@pytest.fixture(scope="module")
def server(tmp_path_factory, classifier):
    folder = tmp_path_factory.mktemp("pipelines")
    files = [
        write(folder, f"{name}.yaml", text.replace("TINY", str(classifier)))
        for name, text in PIPELINES.items()
    ]
    write(folder / "elsewhere", "unused.txt", "")
    write(folder, "counting.py", COUNTING)
    write(folder / "tools", "__init__.py", "FACTOR = 7")
    write(folder / "tools", "scale.py", "from . import FACTOR\nscale = lambda x: x * FACTOR")
    doubler(folder / "double.onnx")
    handler = write(folder, "echo.py", "def handle(data, context):\n    return data and [data[0]['body']]\n")
    archive(folder, "echo", handler)
    with serve(
        *files,
        write(folder, "python.py", IN_PYTHON),
        f"tiny={classifier}",
        f"reusing={folder}/steps.py:Reusing",
    ) as server:
        server.expects_tracebacks = True
        server.call = lambda name, value: server.post(json=value, path=f"/predict/{name}")
        yield server


def answer(server, name, value):
    return server.answer(json=value, path=f"/predict/{name}")


def test_each_step_takes_the_one_before_and_the_input_is_what_the_first_takes(server):
    assert answer(server, "chain", 2) == 0.2
    assert answer(server, "chain", {"instances": [2, 0]}) == {"predictions": [0.2, 1]}
    assert "Expected `float`, got `str`" in message_of(server.call("chain", "two"), 400)
    assert server.answer(json={"instances": [2]}, path="/v1/models/chain:predict") == {"predictions": [0.2]}
    assert "/predict/chain" in server.get("/openapi.json").json()["paths"]


def test_a_pipeline_in_python(server):
    assert answer(server, "python", 4) == 18


def test_steps_map_over_lists_and_are_skipped(server):
    assert answer(server, "logic", {"n": 5}) == {
        "doubled": [None, 2, 1, 2 / 3, 0.5],
        "batches": [4, 4, 4, 4, 1],
        "either": 10,
        "after_big": 20,
        "optional": 15,
        "last": 4,
        "point": 5,
        "height": -5,
    }
    none = answer(server, "logic", {"n": 0})
    assert (none["doubled"], none["either"], none["after_big"], none["last"]) == ([], 2, None, None)
    assert none["optional"] == 100
    assert answer(server, "logic", {"n": 1, "limit": 9})["either"] == 9


def test_errors_and_timings_name_the_step(server):
    assert (
        message_of(server.call("chain", -0.5), 500)
        == "step 'inverse': ZeroDivisionError: float division by zero"
    )
    assert message_of(server.call("chain", -3), 400) == "step 'inverse': x must not be negative"
    assert message_of(server.call("logic", {"n": 7}), 500).startswith("step 'fails', item 0: ZeroDivision")
    timing = server.call("chain", 1).headers["server-timing"]
    assert [each.partition(";dur=")[0] for each in timing.split(", ")] == ["twice", "plus", "inverse"]
    wait_until(lambda: server.metric("haizen_step_errors_total", endpoint="chain", step="inverse") == 2)
    assert server.metric("haizen_step_errors_total", endpoint="chain", step="plus") == 0
    assert server.metric("haizen_step_runs_total", endpoint="chain", step="plus") >= 2
    assert server.metric("haizen_step_seconds_total", endpoint="chain", step="plus") > 0


def test_branches_run_at_the_same_time(server, tmp_path):
    assert answer(server, "branches", str(tmp_path)) == {"one": True, "other": True}


def test_fused_steps_share_a_process_and_an_array_that_none_can_change(server):
    found = answer(server, "fused", {"x": 1})
    assert found["first"] == found["second"]
    assert (found["sum"], found["numbers"]) == (12, [1, 2])
    assert "fused: steps with workers of their own" not in server.log
    refusal = message_of(server.call("fused", {"x": 1, "spoils": True}), 500)
    assert refusal.startswith("step 'spoil'")
    assert "read-only" in refusal


def test_no_step_item_or_request_sees_anothers_changes(server):
    reused = [{"whole": [n, n], "view": [n]} for n in range(4)]
    assert answer(server, "hazards", 4) == {
        "reused": reused,
        "branches": 8,
        "other": 12,
        "grown": [5, 5, 5, 5],
        "either": 8,
        "merged": [0, 1, 4, 3],
        "packaged": 28,
    }
    assert answer(server, "reusing", {"instances": [0, 1, 2, 3]}) == {"predictions": reused}
    assert "cannot pass between processes: it holds a MaskedArray" in message_of(
        server.call("hazards", 5), 500
    )


def test_a_model_answers_in_a_pipeline_as_it_does_alone(server):
    photo = saved(picture(1600, 1200))
    found, opened = server.answer(photo, path="/predict/photos"), Image.open(io.BytesIO(photo))
    for name, file in (("whole", photo), ("of_the_half", saved(opened.crop((0, 0, 800, 1200)), "PNG"))):
        alone = server.answer(file, path="/predict/tiny?top_k=2")
        assert found[name] == [each | {"score": pytest.approx(each["score"], abs=1e-3)} for each in alone]
    assert len(server.answer(photo, path="/predict/photos?best=1")["whole"]) == 1
    assert "no parameter 'top_k'" in message_of(server.post(json=1, path="/predict/chain?top_k=1"), 400)
    assert found["scribbled"] == [255, 0, 0]
    assert found["corner"] == pytest.approx(opened.getpixel((0, 0)), abs=3)
    assert message_of(server.post(b"hello", path="/predict/photos"), 415).startswith("photo: not an image")


def test_values_cross_to_steps_that_have_their_own_workers(server):
    assert answer(server, "apart", 2) == {
        "described": {
            "kinds": {
                "array": "ndarray",
                "scalar": "float32",
                "words": "ndarray",
                "image": "Image",
                "pair": "tuple",
            },
            "rest": {
                "array": [[0, 3], [1, 4], [2, 5]],
                "scalar": 2,
                "words": ["a", "é"],
                "pair": [1, "AA=="],
            },
        },
        "nested": 0.2,
        "handled": {"x": 2, "twice": 2},
    }
    assert "[apart/risky] risking 2" in server.log
    assert (
        message_of(server.call("apart", -3), 400) == "step 'nested': step 'inverse': x must not be negative"
    )
    assert "apart/risky" not in server.get("/health/ready").json()["models"]
    assert server.post(json=1, path="/predict/apart%2Frisky").status_code == 404


def test_a_separate_step_that_dies_or_is_late_fails_only_that_request(server):
    assert message_of(server.call("apart", 13), 500).startswith("step 'risky': a worker was lost")
    wait_until(lambda: server.call("apart", 1).status_code == 200)
    assert message_of(server.call("apart", 30), 504).startswith("step 'risky': no answer within 2 s")
    assert server.metric("haizen_worker_restarts_total", endpoint="apart") == 0


def test_a_separate_step_batches_the_requests_of_several_clients(server):
    with ThreadPoolExecutor(8) as threads:
        sizes = list(threads.map(lambda x: answer(server, "batched", x), range(8)))
    assert max(sizes) > 1


def test_a_script_keeps_its_set_up_and_nothing_else(server):
    for word in ("one", "three", "fives"):
        assert answer(server, "script", word) == {"twice": 2 * len(word), "seen": []}
    assert server.log.count("setting up") == 1
    for word, message in (
        ("fail", "counting.py, line 12: KeyError: 'key'"),
        ("silent", "counting.py ended at line 14 without setting its output 'length'"),
        ("wrong", "counting.py set an output of another type; length: Expected `int`, got `str`"),
    ):
        assert message_of(server.call("script", word), 500) == f"step 'counting': {message}"
    assert answer(server, "script", "ok") == {"twice": 4, "seen": []}


def step(source, **keys):
    return {"source": source if "." in source else f"steps.py:{source}", **keys}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"a": step("double", inputs="b"), "b": step("double")}, "the steps form a cycle: a -> b -> a"),
        ({"a": step("double", inputs="inptu")}, "step 'a': there is no step or input 'inptu'; did you mean"),
        ({"a": step("double", inputs="item")}, "item exists only in a step that has `each`"),
        ({"a": step("double", input="x")}, "there is no key 'input' in steps.a; did you mean 'inputs'?"),
        ({"a": step("double"), "b": step("gone.onnx")}, "step 'b': FOLDER/gone.onnx: no such file"),
        ({"a": step("double", when="input ~ 1")}, "'input ~ 1' is not a condition"),
        (
            {"a": {"script": "broken.py", "inputs": ["input"], "outputs": ["y"]}},
            "broken.py, line 2: SyntaxError",
        ),
        ({"a": step("dobule")}, "step 'a': steps.py: it has no 'dobule'"),
        ({"a": step("add", inputs={"z": "input"})}, "step 'a': it takes no 'z'"),
        ({"a": step("add", inputs={"y": "input"})}, "step 'a': nothing gives it 'x'"),
        (
            {"a": step("shout", separate=True), "b": step("double")},
            "step 'b': 'x' takes a number, but a is text",
        ),
        (
            {"a": step("count_to"), "b": step("double")},
            "but a is a list, each an integer; `each` runs a step",
        ),
        ({"a": step("double"), "b": step("double", each="a")}, "`each` takes a list, but a is a number"),
        ({"a": step("double.onnx"), "b": step("total", inputs="a.z")}, "a.z: there is no field 'z'"),
        (
            {"a": step("left_half"), "b": step("double.onnx")},
            "takes an array (float32 [?, 2]), but a is an image",
        ),
        ({"a": step("double.onnx", parameters={"top_k": 1})}, "step 'a': it has no parameter 'top_k'"),
        ({"a": step("add", parameters={"y": "1"})}, "'y' takes a number, but the parameter '1' is text"),
        ({"a": step("bad.yaml")}, "does one hold itself?"),
    ],
)
def test_a_fault_ends_the_server_and_leaves_no_process(tmp_path, steps, message):
    file = write(tmp_path, "bad.yaml", yaml.safe_dump({"steps": steps}, sort_keys=False))
    write(tmp_path, "broken.py", "y = 1\ny = = 2\n")
    doubler(tmp_path / "double.onnx")
    port, family = free_port(), set()
    with subprocess.Popen(
        [HAIZEN, "serve", file, "--port", str(port)], stderr=subprocess.PIPE, text=True
    ) as run:
        front = psutil.Process(run.pid)

        def has_ended():
            with contextlib.suppress(httpx.TransportError):
                assert httpx.get(f"http://127.0.0.1:{port}/health/ready").status_code == 503
            family.update(front.children(recursive=True))
            return is_gone(front)

        wait_until(has_ended, 120)
        last = run.stderr.read().splitlines()[-1]
    assert run.returncode == 1
    assert last.startswith("haizen: error: ")
    assert message.replace("FOLDER", str(tmp_path)) in last
    assert all(map(is_gone, family))


def test_a_fault_in_a_declared_pipeline_ends_the_server_too(tmp_path):
    write(tmp_path, "p.yaml", "steps: {a: {source: steps.py:shout}, b: {source: steps.py:double}}")
    config = write(tmp_path, "haizen.yaml", "endpoints: {p: {source: p.yaml}}")
    line = error_line("serve", "--config", config, "--port", 0, env={"HAIZEN_HOME": str(tmp_path / "h")})
    assert "'x' takes a number, but a is text" in line


def test_a_pipeline_is_deployed_split_and_rolled_back_with_its_steps(tmp_path):
    def deploy(factor, **keys):
        write(tmp_path / "library", "scale.py", f"def scale(x: float):\n    return x * {factor}\n")
        write(tmp_path / "app", "inner.yaml", "steps: {a: {source: ../library/scale.py}}")
        text = "steps: {a: {source: inner.yaml}, b: {source: steps.py:add}}"
        server.api.deploy("p", write(tmp_path / "app", "pipeline.yaml", text).parent, **keys)

    with managed(tmp_path / "home") as server:
        deploy(2)
        with under_load(f"{server.url}/predict/p") as replies:
            deploy(3, weight=50)
            shutil.rmtree(tmp_path / "library")
            shutil.rmtree(tmp_path / "app")
            assert {ask(server, "p") for _ in range(20)} == {(1, 102), (2, 103)}
            server.api.traffic("p", {2: 100})
            assert ask(server, "p") == (2, 103)
            server.api.rollback("p")
            server.api.traffic("p", {1: 100})
            assert ask(server, "p") == (1, 102)
        assert set(replies) == {(200, "1", "102.0"), (200, "2", "103.0")}
    with managed(tmp_path / "home") as server:
        assert ask(server, "p") == (1, 102)
        server.api.undeploy("p")
        wait_until(lambda: not server.children())


@pytest.mark.parametrize("source", ["app", "app/pipeline.yaml", "app/graph.py"])
def test_an_edit_to_a_step_in_another_folder_is_seen(tmp_path, source):
    write(tmp_path / "app", "pipeline.yaml", "steps: {a: {source: inner.yaml}}")
    write(tmp_path / "app", "graph.py", "import haizen\np = haizen.Pipeline().step('a', 'inner.yaml')")
    write(tmp_path / "app", "inner.yaml", "steps: {a: {source: ../library/steps.py:double}}")
    order, seen = CompileOrder("p", ModelSpec(source=str(tmp_path / source))), set()
    for text in ("", "imported = True"):
        write(tmp_path / "library", "helper.py", text)
        seen |= {fingerprint_of(order), repr(marks_of(order))}
    assert len(seen) == 4


def test_a_file_whose_pipeline_is_not_recognised_serves_nothing_else(tmp_path):
    file = write(tmp_path, "app.py", "import haizen as h\ndef f(x): ...\np = h.Pipeline().step('f', f)")
    assert "write `p = haizen.Pipeline(`" in error_line("serve", file, "--port", 0)


def test_a_pipeline_runs_as_a_batch_job_and_at_the_edge(tmp_path):
    text = "steps: {half: {source: steps.py:left_half}, colour: {source: steps.py:corner, separate: true}}"
    file = write(tmp_path / "app", "pipeline.yaml", text)
    (photos := tmp_path / "photos").mkdir()
    for colour in ("blue", "red"):
        Image.new("RGB", (8, 8), colour).save(photos / f"{colour}.png")
    succeed("batch", file, photos, "-o", tmp_path / "out.jsonl")
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [each["prediction"] for each in lines] == [[0, 0, 255], [255, 0, 0]]

    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        (group := tmp_path / "group.yaml").write_text(
            f"broker: {broker.url}\nmodels:\n  p: {{source: app/pipeline.yaml}}\n"
            "subscriptions:\n  - {topic: photos, to: p, reply: results}\n"
        )
        with Agent(group).ready():
            assert client.ask("photos", (photos / "red.png").read_bytes(), "results") == [255, 0, 0]


def test_a_workflow_is_a_pipeline(tmp_path):
    torchserve = TorchServe(tmp_path)
    store = workflow_archives(torchserve.store)
    prepared = {"given": {"body": ["str", "hello"]}, "mine": "1"}
    expected = dict.fromkeys(("left", "right"), {"kind": "bytearray", "of": prepared, "mine": "1"})  # noqa: RUF024
    sent = {"content": "hello", "headers": {"Content-Type": "text/plain", "X-Mine": "1"}}
    with torchserve.started("--workflow-store", "store", usual=("--ncs", "--dt")):
        register = torchserve.management.post
        assert register("/workflows", params={"url": f"file://{store}/diamond.war"}).status_code == 403
        assert register("/workflows?url=diamond.war").status_code == 200
        assert torchserve.inference.post("/wfpredict/diamond", **sent).json() == expected
        late = torchserve.inference.post("/wfpredict/diamond", content="late").json()
        assert late["message"].startswith("step 'right': no answer within 1 s")
        assert torchserve.management.delete("/workflows/diamond").status_code == 200
        assert not torchserve.front.children()
    with managed(tmp_path / "home") as server:
        server.api.deploy("flow", store / "diamond.war")
        shutil.rmtree(store)
    with managed(tmp_path / "home") as server:
        for path in ("/wfpredict/flow", "/predict/flow"):
            assert server.client.post(path, **sent).json() == expected


@pytest.mark.slow
def test_the_example_detects_crops_and_classifies(tmp_path):
    need((faces := SHARED / "data" / "faces").is_dir(), "the face detector in ../shared/data is not here")
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (examples / "crowd" / "version-RFB-640.onnx").symlink_to(faces / "version-RFB-640.onnx")
    with serve(examples / "crowd") as server:
        found = server.answer((faces / "crowd.jpg").read_bytes())
        assert len(server.children()) == 1
    assert found["count"] == len(found["faces"]) == 51
    labelled = [face for face in found["faces"] if face["label"]]
    assert 10 < len(labelled) < 51

    photo, classify = Image.open(faces / "crowd.jpg"), haizen.load("hf:timm/resnet18.a1_in1k")
    for face in labelled[:5]:
        box = np.array(face["box"])
        margin = np.tile(box[2:] - box[:2], 2) * [-0.5, -0.5, 0.5, 0.5]
        head = photo.crop(np.clip(np.round(box + margin), 0, photo.size * 2).astype(int).tolist())
        assert face["label"] in [each["label"] for each in classify(head, top_k=2)]
