"""Batch jobs, from the command and on a server."""

import io
import json
import os
import pty
import subprocess

import av
import numpy as np
import pytest
from aws_support import s3_server
from google_support import gcs_server
from managed import managed, model
from models import doubler, inverter, tiny_text_classifier
from PIL import Image
from support import HAIZEN, error_line, predictions, succeed, wait_until

from haizen.artifacts.objects import find_entries
from haizen.core.errors import HaizenError
from haizen.core.predictor import Parameter, Signature
from haizen.core.specs import BatchOptions
from haizen.core.tensors import TensorSpec
from haizen.server.jobs.batch.inputs import open_input
from haizen.server.jobs.batch.messages import Order, Start

SLOW = """
    import os, time, haizen

    @haizen.options(concurrency=4)
    def predict(x: int):
        time.sleep(0.002 * (x % 7))
        while x >= 600 and not os.path.exists({gate!r}):
            time.sleep(0.01)
        if x % 100 == 13:
            raise haizen.BadInput("unlucky")
        return [x, {factor}]
"""


def lines_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def batch(source, given, output, *flags, **options):
    succeed("batch", source, given, "-o", output, *flags, **options)
    return lines_in(output / "predictions.jsonl" if output.is_dir() else output)


def picture(shade, size=(40, 30), form="PNG"):
    stream = io.BytesIO()
    Image.new("RGB", size, (shade, 0, 200)).save(stream, form)
    return stream.getvalue()


def counting(tmp_path, factor=1):
    (given := tmp_path / "in.jsonl").write_text("".join(f"{number}\n" for number in range(700)))
    return model(tmp_path / "m", SLOW.format(gate=str(tmp_path / "go"), factor=factor)), given


def assert_each_once(output):
    lines = lines_in(output)
    assert [line["input"] for line in lines] == list(range(700))
    for line in lines:
        unlucky = {"error": {"code": "bad_input", "message": "unlucky"}}
        assert line == {"input": line["input"]} | (
            unlucky if line["input"] % 100 == 13 else {"prediction": [line["input"], 1]}
        )


def has_lines(path, count):
    return path.exists() and path.read_bytes().count(b"\n") >= count


def test_a_folder_and_a_glob_answer_in_order_and_a_bad_file_is_a_line(classifier, tmp_path):
    (folder := tmp_path / "in/deep").mkdir(parents=True)
    names = ["a.png", "b\udcff=1.png", "c.png", "deep/d.png", "e.png"]
    for number, name in enumerate(names):
        (folder.parent / name).write_bytes(picture(50 * number) if name != "c.png" else b"not a picture")
    (folder / ".DS_Store").write_text("litter")
    (folder.parent / "f.png").symlink_to("absent")
    lines = batch(classifier, folder.parent, output := folder.parent / "out.jsonl", "--top-k", 2)
    assert [line["input"] for line in lines] == [f"{folder.parent}/{name}" for name in (*names, "f.png")]
    assert (lines[2]["error"]["code"], lines[5]["error"]["code"]) == ("unsupported_media", "bad_input")
    good = [line for line in lines if "prediction" in line]
    alone = predictions(classifier, *(line["input"] for line in good), "--top-k", 2)
    assert [[each["index"] for each in line["prediction"]] for line in good] == [
        [e["index"] for e in a] for a in alone
    ]
    assert "already done" in succeed("batch", classifier, folder.parent, "-o", output, "--top-k", 2).stderr
    assert "--overwrite replaces it" in error_line("batch", classifier, f"{tmp_path}/in/**/d.*", "-o", output)
    assert lines_in(output) == lines
    (line,) = batch(classifier, f"{tmp_path}/in/**/d.*", output, "--overwrite")
    assert line["input"].endswith("deep/d.png")


def test_a_killed_job_resumes_with_no_record_lost_or_doubled(tmp_path):
    (source, given), output = counting(tmp_path), tmp_path / "out.jsonl"
    for count in (250, 600):  # The model then stalls, and all that it has answered must be there.
        with subprocess.Popen([HAIZEN, "batch", source, given, "-o", output]) as process:
            try:
                wait_until(lambda count=count: has_lines(output, count), 60)
            finally:
                process.kill()
        with output.open("ab") as file:
            file.write(b'{"input": 9, "predic')
    (tmp_path / "go").touch()
    assert "resuming after" in succeed("batch", source, given, "-o", output).stderr
    assert_each_once(output)
    whole = output.read_bytes()
    output.write_bytes(b"mine" + whole)
    assert "has changed" in error_line("batch", source, given, "-o", output)
    output.write_bytes(whole)
    counting(tmp_path, factor=22)
    assert "is from another model, input or options" in error_line("batch", source, given, "-o", output)


def test_a_job_on_a_server_outlives_it_and_keeps_its_model(tmp_path):
    (source, given), output = counting(tmp_path), tmp_path / "out.jsonl"
    with managed(tmp_path / "home", f"m={source}") as server:
        job = server.run("batch", "m", given, "-o", output, "--detach").strip()
        wait_until(lambda: has_lines(output, 300), 60)
        assert 10 in {each.nice() for each in server.children()}
        assert "already writing" in server.refusal("batch", "m", given, "-o", output, "--detach")
        server.api.deploy("m", model(tmp_path / "other", "0"))
    with managed(tmp_path / "home") as server:
        wait_until(lambda: server.api.job(job)["done"] > 500, 60)
        assert server.json("jobs", "cancel", job)["state"] == "cancelled"
        (tmp_path / "go").touch()
        server.run("jobs", "resume", job)
        assert server.api.wait_for_job(job)["state"] == "succeeded"
        assert "700 of 700  7" in server.run("jobs")
        line = server.refusal("batch", "m", tmp_path / "absent", "-o", tmp_path / "x.jsonl", "--on-server")
        assert "absent does not exist" in line
    assert_each_once(output)


def test_a_job_waits_while_clients_do(tmp_path):
    text = f"""
        import os, time
        def predict(x: int):
            while x < 0 and not os.path.exists({str(tmp_path / "go")!r}):
                time.sleep(0.01)
            return x
    """
    (given := tmp_path / "in.jsonl").write_text("1\n" * 300)
    with managed(tmp_path / "home", model(tmp_path / "m", text)) as server:
        waiting = [server.send_raw(b"-1") for _ in range(3)]
        job = server.api.start_job("model", given, tmp_path / "out.jsonl")["id"]
        wait_until(lambda: server.api.job(job)["done"] >= 2, 60)  # It is slowed, and never starved.
        assert server.api.job(job)["done"] < 20
        (tmp_path / "go").touch()
        assert server.api.wait_for_job(job)["done"] == 300
        assert all(each.recv(12) == b"HTTP/1.1 200" for each in waiting)


def test_json_lines_and_csv_through_real_models_with_a_bar(tmp_path):
    (given := tmp_path / "in.jsonl").write_bytes(
        b'\xef\xbb\xbf[1, 2]\r\n\r\n{"x": [3, NaN]}\n[1,\n[1]\n"\xff"\n'
    )
    terminal, theirs = pty.openpty()
    command = [HAIZEN, "batch", doubler(tmp_path / "d.onnx"), given, "-o", tmp_path / "a.jsonl"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"5/5" in os.read(terminal, 100_000)
    lines = lines_in(tmp_path / "a.jsonl")
    assert lines[:2] == [
        {"input": [1, 2], "prediction": [2, 4]},
        {"input": {"x": [3, "NaN"]}, "prediction": [6, "NaN"]},
    ]
    assert [
        word in line["error"]["message"]
        for word, line in zip(("JSON", "shape", "UTF-8"), lines[2:], strict=True)
    ] == [True] * 3

    (given := tmp_path / "in.csv").write_text(
        'Reviews;\n\nid;Text\n1;"good; good, film"\n;\n2;bad\n', "utf-8-sig"
    )
    lines = batch(tiny_text_classifier(tmp_path / "text"), given, tmp_path / "b.jsonl")
    assert [(line["input"]["id"], line["prediction"][0]["label"]) for line in lines] == [
        ("1", "glad"),
        ("2", "sad"),
    ]


NUMBERS = Signature("graph", "tensors", "tensors", (TensorSpec("x", "float32", (None, 2)),))
TEXT = Signature("classify", "text", "classes")
FUNCTION = Signature(
    "f", "arguments", "value", parameters=(Parameter("zip", "value"), Parameter("note", "text"))
)
CLEAN = [[1.5, 2], [3, -4]]


def instances_of(tmp_path, data, signature, **options):
    (path := tmp_path / "t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    start = Start(Order(BatchOptions(input=str(path), **options), ""), signature, 1, 10**6)
    found = []
    for record in open_input(find_entries(str(path)), start, print).records(0):
        try:
            found += json.loads(record.request().body)["instances"]
        except HaizenError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize(
    ("data", "signature", "options", "expected"),
    [
        ("1.5,2\n3,-4", NUMBERS, {}, CLEAN),
        ("\ufeffa,b\r\n1.5, 2\r\n\r\n,\r\n3,-4\r\n\r\n", NUMBERS, {}, CLEAN),
        ("a;b\n1,5;2\n3;-4\n", NUMBERS, {}, CLEAN),
        ("1,5;2,0\n3,0;-4,0\n", NUMBERS, {}, CLEAN),
        ("sep=;\rSales, 2026\r\ra;b\r1.5;2\r3;-4\r", NUMBERS, {}, CLEAN),
        ("Sales,\na,b\n1.5,2\n3,-4\n", NUMBERS, {}, CLEAN),
        ("a\tb\n1.5\t2\n3\t-4\n".encode("utf-16"), NUMBERS, {}, CLEAN),
        (",a,b\n0,1.5,2\n1,3,-4\n", NUMBERS, {}, CLEAN),
        ("a,b,\n1.5,2,\n3,-4,\n", NUMBERS, {}, CLEAN),
        ("1.5,2,\n3,-4,\n", NUMBERS, {}, CLEAN),
        ("0,1\n1.5,2\n3,-4\n", NUMBERS, {"header": True}, CLEAN),
        ("id,b,a\nx,2,1.5\ny,-4,3\n", NUMBERS, {"columns": ("a", "b")}, CLEAN),
        (
            "1,2\n3\n4,x\n,5\n6,7\n",
            NUMBERS,
            {},
            [
                [1, 2],
                "CSV line 2: it has 1 cells, and the table has 2 columns",
                "CSV line 3: expected a number; got 'x'",
                "CSV line 4: a cell is empty",
                [6, 7],
            ],
        ),
        (
            "1,5;1.234\n",
            NUMBERS,
            {},
            ["CSV line 1: '1.234' may mean thousands, since this file has decimal commas"],
        ),
        ('"1,234",2\n', NUMBERS, {}, ["CSV line 1: expected a number; got '1,234'"]),
        ("Place,Words\nZip, NOTE\n5,b\n", FUNCTION, {}, [{"zip": 5, "note": "b"}]),
        ("Report;Q3\na;b\n1,5;2\n3;-4\n", NUMBERS, {}, CLEAN),
        ("My reviews\ntext\ngood\n", TEXT, {"header": True}, ["good"]),
        ("zip\n1,5\n2,25\n", FUNCTION, {}, [{"zip": 1.5}, {"zip": 2.25}]),
        ("1,5\n2,25\n", FUNCTION, {"delimiter": ";"}, [1.5, 2.25]),
        ("good; very\nbad\nso-so\n", TEXT, {"header": False}, ["good; very", "bad", "so-so"]),
        ("good, very good\nbad\nso-so\n", TEXT, {"header": False}, ["good, very good", "bad", "so-so"]),
        ('text\n"two\nlines"\n12\n', TEXT, {}, ["two\nlines", "12"]),
        (
            "id,note,zip\n1,12,01234\n2,b,5\n",
            FUNCTION,
            {},
            [{"zip": "01234", "note": "12"}, {"zip": 5, "note": "b"}],
        ),
    ],
)
def test_csv_as_people_save_it(tmp_path, data, signature, options, expected):
    assert instances_of(tmp_path, data, signature, **options) == expected


@pytest.mark.parametrize(
    ("data", "signature", "options", "message"),
    [
        ('1,2\n3,"4\n5,6\n', NUMBERS, {}, "line 2 is not valid CSV.*quote left open"),
        ("text\ncafé\n".encode("cp1252"), TEXT, {}, "line 2 is not UTF-8"),
        ("1,2\n".encode("utf-16-le"), NUMBERS, {}, "UTF-16 with no BOM"),
        ("id,a,b\n1,2,3\n", NUMBERS, {}, "has 3 columns, and the model takes 'x'"),
        ("\n", NUMBERS, {}, "has no row"),
        ("a,a\n1,2\n", NUMBERS, {"header": True}, "two columns named 'a'"),
        ("id,body\n1,good\n", TEXT, {}, "choose a column of .* with --columns: id, body"),
        ("id,body\n1,good\n", TEXT, {"columns": ("bdoy",)}, "did you mean 'body'"),
    ],
)
def test_csv_that_cannot_be_read_says_why(tmp_path, data, signature, options, message):
    with pytest.raises(HaizenError, match=message):
        instances_of(tmp_path, data, signature, **options)


def test_several_tables_are_matched_by_their_columns_names(tmp_path):
    for name, text in (("1.csv", "a,b\n1,2\n"), ("2.csv", "b;a\n4;3\n"), ("_SUCCESS", "")):
        (tmp_path / name).write_text(text)
    start = Start(Order(BatchOptions(), ""), NUMBERS, 1, 10**6)
    records = open_input(find_entries(str(tmp_path)), start, print).records(0)
    assert [json.loads(each.request().body)["instances"] for each in records] == [[[1, 2]], [[3, 4]]]


@pytest.fixture(scope="module")
def negative(tmp_path_factory):
    folder = tmp_path_factory.mktemp("negative")
    succeed("compile", inverter(folder / "n.onnx"), "--task", "image-to-image", "-o", folder / "n.haizen")
    return folder / "n.haizen"


def test_pictures_are_written_from_and_to_both_clouds(negative, tmp_path):
    with s3_server() as (s3, aws), gcs_server() as (bucket, google):
        bucket.blob("m/n.haizen").upload_from_filename(negative)
        for name, data in {
            "a.png": picture(10),
            "b/c.bmp": picture(20, form="BMP"),
            "d.png": b"",
            "e.txt": b"",
        }.items():
            s3.put_object(Bucket="models", Key=f"in/{name}", Body=data)
        env = aws | google
        succeed(
            "batch", "gs://models/m/n.haizen", "s3://models/in/**/*.*p*", "-o", "gs://models/out/", env=env
        )
        lines = list(map(json.loads, bucket.blob("out/predictions.jsonl").download_as_bytes().splitlines()))
        assert [line.get("prediction") for line in lines] == [
            {"file": "gs://models/out/a.png"},
            {"file": "gs://models/out/b/c.bmp.png"},
            None,
        ]
        assert Image.open(io.BytesIO(bucket.blob("out/a.png").download_as_bytes())).getpixel((0, 0)) == (
            245,
            255,
            55,
        )
        succeed("batch", negative, "gs://models/out/b", "-o", "s3://models/back/", env=env)
        back = s3.get_object(Bucket="models", Key="back/c.bmp.png")["Body"].read()
        assert Image.open(io.BytesIO(back)).getpixel((0, 0)) == (20, 0, 200)
        assert "does not exist" in error_line(
            "batch", negative, "gs://models/none", "-o", tmp_path / "o", env=env
        )


def test_a_video_becomes_a_video_with_its_sound(negative, tmp_path):
    with av.open(given := str(tmp_path / "in.mp4"), "w") as container:
        video, audio = (
            container.add_stream("libx264", rate=10),
            container.add_stream("aac", rate=8000, layout="mono"),
        )
        video.width, video.height = 64, 48
        for number in range(20):
            container.mux(
                video.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), (10 * number,) * 3)))
            )
        sound = av.AudioFrame.from_ndarray(np.sin(np.arange(16000, dtype=np.float32))[None], "fltp", "mono")
        sound.sample_rate, sound.pts = 8000, 0
        container.mux([*audio.encode(sound), *audio.encode(None), *video.encode(None)])
    succeed("batch", negative, given, "-o", tmp_path / "out.mp4")
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert len(container.streams.audio) == 1
        frames = [
            (frame.time, frame.to_ndarray(format="rgb24").mean()) for frame in container.decode(video=0)
        ]
    assert [seconds for seconds, _ in frames] == pytest.approx(
        [number / 10 for number in range(20)], abs=1e-3
    )
    assert [shade for _, shade in frames] == pytest.approx([255 - 10 * number for number in range(20)], abs=4)
    assert lines_in(tmp_path / "out.mp4.jsonl")[3]["input"] == {"video": given, "frame": 3, "seconds": 0.3}

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.png").write_bytes(picture(1))
    (tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile {given}\n")
    for name, output, message in (
        ("list.mp4", "x.mp4", "is not a video that can be read"),
        ("in.mp4", "in.mp4", "would overwrite the input"),
        ("in.mp4", "x.csv", "name it .jsonl"),
        (".", "mine", "would overwrite the input"),
    ):
        assert message in error_line(
            "batch", negative, tmp_path / name, "-o", tmp_path / output, "--overwrite"
        )
