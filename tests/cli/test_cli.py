"""predict, bench, and the one line that each mistake gets."""

import json
import socket
import subprocess
import sys

import pytest
from models import doubler
from pictures import picture, saved
from support import error_line, free_port, haizen, predictions, succeed

from haizen.host.cpu import cgroup_quota


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(picture()))
    return tmp_path / "a.jpg"


def test_help_imports_nothing_outside_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import haizen.cli.main; "
        "print(*{name.split('.')[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["haizen"]
    assert all(command in succeed("--help").stdout for command in ("serve", "compile", "predict", "bench"))


def test_predict_answers_as_the_server_does(classifier, photo, photo_server):
    expected = photo_server.answer(photo.read_bytes())
    assert predictions(classifier, photo, photo) == [expected, expected]
    assert predictions(photo_server.url, photo, "--top-k", 1, photo) == [expected[:1]] * 2
    with photo.open() as stream:
        assert predictions(f"{photo_server.url}/predict/tiny", "-", stdin=stream) == [expected]


def test_predict_goes_on_after_a_bad_file_and_keeps_the_lines_in_step(photo, photo_server):
    finished = haizen("predict", photo_server.url, __file__, photo)
    failed, answered = map(json.loads, finished.stdout.splitlines())
    assert (finished.returncode, len(answered)) == (1, 5)
    assert "error" in failed
    assert "test_cli.py: " in finished.stderr


def test_bench(classifier, photo, photo_server):
    before = photo_server.metric("haizen_requests_total")
    figures = json.loads(
        succeed("bench", photo_server.url, photo, "-n", 30, "-c", 3, "--warmup", 2, "--json").stdout
    )
    assert photo_server.metric("haizen_requests_total") - before == 32
    assert 0 < figures["min_ms"] <= figures["p50_ms"] <= figures["p99_ms"] <= figures["max_ms"]
    assert figures["variance_ms2"] == pytest.approx(figures["stdev_ms"] ** 2)
    bars = figures["histogram"]
    assert sum(bar["count"] for bar in bars) == 30
    assert (bars[0]["from_ms"], bars[-1]["to_ms"]) == pytest.approx((figures["min_ms"], figures["max_ms"]))
    text = succeed("bench", classifier, photo, "-n", 5).stdout
    assert all(word in text for word in ("mean", "p50", "third quartile", "variance", "deviation", "####"))
    assert "test_cli.py: " in error_line("bench", photo_server.url, __file__)


def test_a_busy_port(classifier):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in error_line(
            "serve", classifier, "--port", port
        )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"\x08\x07garbage" * 9, "corrupt or not an ONNX model"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("m.haizen", b"PK\x03\x04garbage", "corrupt or not a haizen bundle"),
        ("m.pt", b"PK\x03\x04garbage", "truncated or corrupt zip"),
        ("m.pth", b"\x80\x02}q\0.", "holds no graph"),
        ("m.txt", b"hello", "unknown format"),
    ],
)
def test_a_corrupt_file(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    line = error_line("serve", tmp_path / name, "--port", 0)
    assert cause in line
    assert name in line


@pytest.mark.parametrize(
    ("file", "cause"),
    [("model.safetensors", "model.safetensors is corrupt"), ("config.json", "not valid JSON")],
)
def test_a_folder_with_a_truncated_file(classifier, tmp_path, file, cause):
    for each in classifier.iterdir():
        (tmp_path / each.name).write_bytes(each.read_bytes()[: -9 if each.name == file else None])
    assert cause in error_line("serve", tmp_path, "--port", 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve nowhere.onnx --port 0", "nowhere.onnx: no such file"),
        ("serve timm/resnet50 --port 0", "write hf:timm/resnet50"),
        ("serve hf:a/b/c --port 0", "expected hf:owner/name"),
        ("serve ftp://127.0.0.1/m.onnx --port 0", "ftp:// sources are not supported"),
        ("serve m.onnx m.onnx", "two models are named 'm'"),
        ("serve a?b=m.onnx", "cannot name a model"),
        ("serve m.onnx --port 99999", "from 0 to 65535"),
        ("serve m.onnx --min-agreement 97", "from 0.01 to 1"),
        ("serve m.onnx --samples nowhere --port 0", "--samples nowhere: no such file"),
        ("serve m.onnx --samples other=. --port 0", "'other', which is not among"),
        ("serve m.onnx --sample x", "unrecognized arguments"),
        ("compile m.onnx -o nowhere/m.haizen", "cannot write"),
        ("compile m.onnx -o m.onnx", "will not be overwritten"),
        ("compile m.onnx --batch-sizes 1,x", "whole number"),
        ("predict m.onnx nowhere.json", "nowhere.json: no such file"),
        ("predict http://127.0.0.1:{port} m.onnx --refresh --no-keep-samples", "cannot reach"),
        ("predict http://127.0.0.1:{port} m.onnx --pixel-range 0,1", "compiling flags need a source"),
        ("bench http://127.0.0.1:{port} m.onnx --max-megapixels 1", "compiling flags need a source"),
    ],
)
def test_mistakes(tmp_path, arguments, cause):
    doubler(tmp_path / "m.onnx")
    assert cause in error_line(*arguments.format(port=free_port()).split(), cwd=tmp_path)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        (
            "3:cpu,cpuacct:/x\n2:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_the_cores_respect_a_cgroup_quota(tmp_path, membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize(
    "arguments", [("serve", "https://[bad/m.onnx"), ("compile", "m.onnx", "-o", "~nobody9/m")]
)
def test_even_an_unforeseen_failure_is_one_line(arguments):
    (line,) = haizen(*arguments).stderr.splitlines()
    assert line.startswith("haizen: error: ")


@pytest.mark.parametrize("value", ['"0.9"', "NaN", "[1]"])
def test_a_config_value_of_the_wrong_kind(classifier, tmp_path, value):
    (tmp_path / "model.safetensors").write_bytes((classifier / "model.safetensors").read_bytes())
    (tmp_path / "config.json").write_text((classifier / "config.json").read_text().replace("0.9", value))
    assert "a config file has an unusable value" in error_line("serve", tmp_path, "--port", 0)
