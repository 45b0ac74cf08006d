"""A job succeeds only if its output is whole, in its place, and made from one input by one model."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
from managed import managed, model
from stores import store_server
from support import ROOT, error_line, message_of, succeed

from haizen.artifacts.objects import find_entries
from haizen.core.columns import Column
from haizen.core.errors import SetupError
from haizen.core.messages import JSON_TYPE, Result
from haizen.core.predictor import Parameter, Signature
from haizen.core.specs import BatchOptions
from haizen.core.tensors import TensorSpec
from haizen.server.jobs.batch.inputs import open_input
from haizen.server.jobs.batch.messages import Order, Start
from haizen.server.jobs.run import Answerer, run_job

FUNCTION = Signature("f", "arguments", "value", parameters=(Parameter("x", "value"),))
PNG = Result(200, [(b"content-type", b"image/png")], b"\x89PNG...")


def echo(request):
    wrapped = request.body.startswith(b'{"instances"')
    return Result(
        200, [JSON_TYPE], request.body.replace(b"instances", b"predictions") if wrapped else request.body
    )


def run(given, output, answer=echo, on_tenth=lambda: None, overwrite=False, **order):
    """The job's own process, with `answer` for a model. Returns its last progress and how many it asked."""
    asked, progress = [], []

    def ask(request, on_answer):
        asked.append(request)
        if len(asked) == 10:
            on_tenth()
        on_answer(answer(request))

    options = BatchOptions(input=str(given), output=str(output), overwrite=overwrite)
    asyncio.run(run_job(Order(options, "m", **order), Answerer(FUNCTION, 1, 10**6, ask), progress.append))
    return progress[-1], len(asked)


def lines_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def numbers(path, count, first=0):
    path.write_text("".join(f"{first + number:<2000}\n" for number in range(count)))
    return path


def files(folder, count=30):
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:02}.png").write_text(str(number))
    return folder


@pytest.fixture
def store(monkeypatch):
    with store_server() as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        store.objects = {f"in/{number:02}.json": b"%d" % number for number in range(30)}
        yield store


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_a_rewritten_input_fails_the_job_before_any_of_it_is_answered(tmp_path, name):
    given, output = numbers(tmp_path / name, 400), tmp_path / "out.jsonl"
    with pytest.raises(SetupError, match=f"{name} changed while the job was reading it"):
        run(given, output, on_tenth=lambda: numbers(given, 300, first=5000))
    answers = [line["prediction"] for line in lines_in(output)]
    assert answers == list(range(len(answers)))


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("77777")])
def test_a_file_that_changes_or_goes_is_no_bad_record(tmp_path, change):
    given = files(tmp_path / "in")
    with pytest.raises(SetupError, match=r"25\.png"):
        run(given, tmp_path / "out.jsonl", on_tenth=lambda: change(given / "25.png"))
    assert all("prediction" in line for line in lines_in(tmp_path / "out.jsonl"))


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("mine\n" * 10_000)])
def test_an_output_that_is_disturbed_fails_the_job(tmp_path, change):
    output = tmp_path / "out.jsonl"
    with pytest.raises(SetupError, match="moved, deleted or changed"):
        run(numbers(tmp_path / "in.jsonl", 30), output, on_tenth=lambda: change(output))


def test_pictures_are_all_there_and_none_is_an_earlier_jobs(tmp_path):
    given, output = files(tmp_path / "in"), tmp_path / "out"
    with pytest.raises(SetupError, match=r"00\.png was written and has gone"):
        run(given, output, lambda _: PNG, on_tenth=(output / "00.png").unlink)
    run(given, output, lambda each: Result(400, [], b"no") if each.body == b"5" else PNG, overwrite=True)
    assert {path.name for path in output.glob("*.png")} == {f"{n:02}.png" for n in range(30) if n != 5}


def test_a_resumed_job_removes_an_earlier_picture_too_and_no_other_files(tmp_path):
    given, output = files(tmp_path / "in"), tmp_path / "out"
    (given / "29").write_text("99")
    run(given, output, lambda each: PNG._replace(body=PNG.body + each.body))
    assert [(output / name).read_bytes()[-2:] for name in ("29.png", "29.png.png")] == [b"29", b"99"]
    with pytest.raises(SetupError, match="stopped"):
        run(given, output, lambda each: "stopped" if each.body == b"15" else PNG, overwrite=True)
    run(given, output, lambda each: Result(400, [], b"no") if each.body in (b"20", b"99") else PNG)
    assert {path.name for path in output.glob("*.png")} == {f"{n:02}.png" for n in range(30) if n != 20}


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_bucket_loses_the_earlier_picture_of_a_record_that_fails(store, tmp_path, scheme):
    def answer(request):
        return {b"1": Result(400, [], b"no"), b"20": "stopped"}.get(request.body, PNG)

    store.objects = dict.fromkeys(("out/00.png", "out/01.png", "out/mine.png"), b"old")
    with pytest.raises(SetupError, match="stopped"):  # This store takes no uploads.
        run(files(tmp_path / "in"), f"{scheme}://models/out/", answer, overwrite=True)
    assert set(store.objects) == {"out/00.png", "out/mine.png"}


def test_a_finished_job_is_not_done_for_a_model_whose_settings_changed(tmp_path):
    given, output = numbers(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    (labels := tmp_path / "labels.txt").write_text("cat")
    beside = {str(labels): (labels.stat().st_mtime_ns, 3)}
    assert [run(given, output, model_files=beside)[1] for _ in range(2)] == [3, 0]
    labels.write_text("mouse")
    with pytest.raises(SetupError, match=r"labels\.txt lies beside the model's code, and has changed"):
        run(given, output, model_files=beside)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_stores_refusal_stops_the_job_which_then_resumes(store, tmp_path, scheme):
    given, output = f"{scheme}://models/in/", tmp_path / "out.jsonl"
    store.fault = lambda key: key >= "in/20" and 403
    with pytest.raises(SetupError, match=f"cannot read {scheme}://models/in/20"):
        run(given, output)
    store.fault = lambda key: None
    assert run(given, output)[1] < 15
    assert [line["prediction"] for line in lines_in(output)] == list(range(30))
    with pytest.raises(SetupError, match=r"in/29\.json changed"):
        run(given, output, on_tenth=lambda: store.objects.update({"in/29.json": b"99"}), overwrite=True)


def test_a_vertex_file_list_tells_a_missing_file_from_a_refusal(store, tmp_path):
    (tmp_path / "list.txt").write_text("".join(f"gs://models/in/{n}.json\n" for n in ("01", "none", "02")))
    source = {"instancesFormat": "file-list", "gcsSource": {"uris": ["list.txt"]}}
    job = {
        "layout": "vertex",
        "settings": {"vertex.job": {"inputConfig": source}, "vertex.folder": str(tmp_path)},
    }
    store.fault = lambda key: key == "in/02.json" and 403
    with pytest.raises(SetupError, match=r"cannot read gs://models/in/02\.json"):
        run("list.txt", tmp_path / "out", **job)
    store.fault = lambda key: None
    assert run("list.txt", tmp_path / "out", **job)[0][:2] == (3, 1)


def test_a_transform_fails_if_an_object_of_its_manifest_changes(store):
    names = [f"{number:02}.json" for number in range(30)]
    store.objects["list"] = json.dumps([{"prefix": "s3://models/in/"}, *names]).encode()
    job = {
        "ModelName": "m",
        "TransformInput": {
            "DataSource": {"S3DataSource": {"S3DataType": "ManifestFile", "S3Uri": "s3://models/list"}}
        },
        "TransformOutput": {"S3OutputPath": "s3://models/out"},
    }
    with pytest.raises(SetupError, match=r"in/20\.json changed"):
        run(
            "s3://models/list",
            "s3://models/out",
            on_tenth=lambda: store.objects.update({"in/20.json": b"99"}),
            layout="sagemaker",
            settings={"sagemaker.transform": job},
        )


def test_notices_are_on_their_lines_and_are_counted_across_a_resume(tmp_path):
    def answer(request, last):
        (number,) = json.loads(request.body)["instances"]
        headers = [(b"x-haizen-truncated", b"256 tokens")] * (number % 10 == 3)
        return "stopped" if number > last else echo(request)._replace(headers=[JSON_TYPE, *headers])

    given, output = numbers(tmp_path / "in.jsonl", 30), tmp_path / "out.jsonl"
    with pytest.raises(SetupError, match="stopped"):
        run(given, output, lambda request: answer(request, 15))
    assert run(given, output, lambda request: answer(request, 99))[0].notices == {"truncated": 3}
    noted = {line["input"]: line["notices"] for line in lines_in(output) if "notices" in line}
    assert noted == {number: {"truncated": "256 tokens"} for number in (3, 13, 23)}


def test_a_released_checkpoint_resumes_and_a_replaced_remote_model_is_refused(store, tmp_path):
    shutil.copytree(ROOT / "tests/formats/0.1.0/batch", folder := tmp_path / "job")
    os.utime(folder / "in.jsonl", (10**9, 10**9))  # As when the sample was written.
    (folder / "go").touch()
    store.objects["model.py"] = (folder / "model.py").read_bytes()
    command = "batch", "s3://models/model.py", "in.jsonl", "-o", "out.jsonl"
    assert "resuming after 3 records" in succeed(*command, cwd=folder).stderr
    assert [line.get("prediction") for line in lines_in(folder / "out.jsonl")] == [2, None, 6, 8, 10]
    store.objects["model.py"] += b"# Trained again.\n"
    assert "is from another model" in error_line(*command, cwd=folder)


def test_a_model_that_is_edited_is_never_mixed_into_a_job(tmp_path):
    text = """
        import os, pathlib, time
        FACTOR = int(pathlib.Path(__file__).with_name("factor.txt").read_text())
        SIGN = 1

        def predict(x: int):
            time.sleep(1.5 * (x == 10))  # So that an answer is saved before the edit.
            if x == 20:  # The user edits the model, and then its worker dies.
                original = pathlib.Path(os.environ["ORIGINAL"])
                original.with_name("factor.txt").write_text("30")
                if os.environ["EDITS_CODE"]:
                    original.write_text(original.read_text().replace("SIGN = " + "1", "SIGN = -1"))
                os._exit(1)
            return SIGN * x * FACTOR
    """
    source, given = model(tmp_path / "m", text), numbers(tmp_path / "in.jsonl", 25)
    command = "batch", source, given, "-o", "~/out.jsonl", "--env", f"ORIGINAL={source}", "--env"
    for edits_code, refusal in (
        ("", "factor.txt lies beside the model's code"),
        ("yes", "from another model"),
    ):
        source.with_name("factor.txt").write_text("2")
        flag, env = f"EDITS_CODE={edits_code}", {"HOME": str(tmp_path)}
        assert "records: 25, bad: 1" in succeed(*command, flag, "--overwrite", env=env).stderr
        answers = [line.get("prediction") for line in lines_in(tmp_path / "out.jsonl")]
        assert answers == [None if x == 20 else 2 * x for x in range(25)]
        source.with_name("factor.txt").write_text("40")
        assert refusal in error_line(*command, flag, env=env)


def test_a_servers_job_has_fixed_places_and_fails_if_every_record_does(tmp_path):
    text = f"def predict(x: int):\n    return x * int(open({str(tmp_path / 'factor')!r}).read())\n"
    model(tmp_path / "m", text), numbers(tmp_path / "in.jsonl", 3)
    with managed(tmp_path / "home", env={"HOME": str(tmp_path / "me")}, cwd=tmp_path) as server:
        server.expects_tracebacks = True
        key = {"Authorization": f"Bearer {server.api.create_key('k', manage=True)['key']}"}
        requested = {"model": {"source": "m/model.py"}, "input": "in.jsonl", "output": "~/out.jsonl"}
        job = server.answer(path="/api/v1/jobs", json=requested, headers=key)
        assert (job["input"], job["output"]) == (str(tmp_path / "in.jsonl"), str(tmp_path / "me/out.jsonl"))
        job = server.api.wait_for_job(job["id"])
        assert (job["state"], job["failed"]) == ("failed", 3)
        assert "every record failed" in job["error"]
        (tmp_path / "factor").write_text("2")
        assert server.api.wait_for_job(server.api.resume_job(job["id"])["id"])["state"] == "succeeded"
        assert [line["prediction"] for line in lines_in(tmp_path / "me/out.jsonl")] == [0, 2, 4]
        server.api.deploy("m", tmp_path / "m/model.py")
        flags = "-o", tmp_path / "other.jsonl", "--on-server", "--env", "A=1"
        assert "m runs as it was deployed" in server.refusal("batch", "m", tmp_path / "in.jsonl", *flags)
        signed = requested | {"input": "https://127.0.0.1/in.jsonl?Signature=SECRET"}
        assert "got https://" in message_of(server.post(path="/api/v1/jobs", json=signed, headers=key), 400)


TEXT = Signature("classify", "text", "classes")
NUMBERS = Signature("graph", "tensors", "tensors", (TensorSpec("x", "float32", (None, 3)),))
WORDS = Signature(
    "rows", "rows", "classes", columns=(Column("", "text", ("red", "blue")), Column("", "text"))
)


def instances_of(tmp_path, text, signature, **options):
    (path := tmp_path / "t.csv").write_text(text)
    start = Start(Order(BatchOptions(input=str(path), **options), ""), signature, 1, 10**6)
    records = open_input(find_entries(str(path)), start, print).records(0)
    return [json.loads(each.request().body)["instances"][0] for each in records]


@pytest.mark.parametrize(
    ("header", "rows", "signature", "expected"),
    [
        ("Tweet", "A warm film.\nDull", TEXT, ["A warm film.", "Dull"]),
        ('"Overall, how was it?"', "Good, mostly\nDull\nLong", TEXT, ["Good, mostly", "Dull", "Long"]),
        ("0,1,2", "5,6,7\n,,\n", NUMBERS, [[5, 6, 7]]),
        ("colour,size", "red,big\nblue,small\n,\n", WORDS, [["red", "big"], ["blue", "small"]]),
    ],
)
def test_an_unfamiliar_header_is_never_a_record(tmp_path, header, rows, signature, expected):
    with pytest.raises(SetupError, match="--header or --no-header"):
        instances_of(tmp_path, f"{header}\n{rows}", signature)
    assert instances_of(tmp_path, f"{header}\n{rows}", signature, header=True) == expected
    # Nothing in a list of free texts shows that its first line is one of them.
    assert instances_of(tmp_path, rows, signature, header=False if signature is TEXT else None) == expected
