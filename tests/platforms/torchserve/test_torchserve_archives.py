"""Archives of each format, bad ones too, and the built-in handlers."""

import base64
import http.server
import io
import json
import tarfile
import threading
import zipfile

import pytest
from PIL import Image
from support import error_line, library, message_of, serve
from torchserve_support import PROBE, TorchServe, archive, vision_archives

MANIFEST = "MAR-INF/MANIFEST.json"


def zipped(members, **model):
    stream = io.BytesIO()
    usual = {
        MANIFEST: json.dumps({"model": {"modelName": "m", "handler": "probe.py"} | model}),
        "probe.py": PROBE.read_text(),
    }
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as opened:
        for name, content in (usual | members).items():
            opened.writestr(name, content)
    return stream.getvalue()


def zip_link(name):
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o120777 << 16
    return info


def tarred(*members):
    """Each member is a name, a type and a link's target."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as opened:
        for name, kind, target in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            opened.addfile(info)
    return stream.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]


OUTSIDE = "outside the archive's folder"
BAD = {
    "empty.mar": (b"", "is empty"),
    "text.mar": (b"<html>", "is corrupt, or not a zip or tar.gz archive"),
    "cut.mar": (zipped({})[:-40], "is corrupt"),
    "flipped.mar": (flipped(zipped({}), 400), "is corrupt"),
    "checksum.tar.gz": (flipped(tarred(("m/a", tarfile.REGTYPE, "")), -6), "is corrupt"),
    "climbing.mar": (zipped({"../../escaped": ""}), OUTSIDE),
    "backslashes.mar": (zipped({"..\\escaped": ""}), OUTSIDE),
    "absolute.mar": (zipped({"/escaped": ""}), OUTSIDE),
    "link.mar": (zipped({zip_link("up"): "../.."}), OUTSIDE),
    "link.tar.gz": (tarred(("m/up", tarfile.SYMTYPE, "/")), OUTSIDE),
    "chain.tar.gz": (tarred(("a", tarfile.SYMTYPE, "b/.."), ("b", tarfile.SYMTYPE, ".")), OUTSIDE),
    "hard.tar.gz": (tarred(("m/a", tarfile.LNKTYPE, "../a")), OUTSIDE),
    "pipe.tar.gz": (tarred(("m/a", tarfile.FIFOTYPE, "")), "a device or a pipe"),
    "bomb.mar": (zipped({"zeros": bytes(3_000_000)}), "unpacks to more than 2 MB (HAIZEN_MAX_UNPACKED_MB)"),
    "manifest.mar": (zipped({MANIFEST: "{"}), f"{MANIFEST} is not valid JSON"),
    "pointing.mar": (zipped({}, configFile="../a.yaml"), "is not a path inside the archive's folder"),
    "yaml.mar": (zipped({"a.yaml": "a: ["}, configFile="a.yaml"), "a.yaml is not valid YAML"),
    "unnamed.mar": (zipped({}, handler=""), "names no handler"),
    "missing.mar": (zipped({}, handler="gone.py"), "its handler, gone.py, is not in the archive"),
    "unknown.mar": (
        zipped({}, handler="image_clasifier"),
        "its handler, image_clasifier, is not in the archive",
    ),
    "classless.mar": (zipped({"probe.py": "x = 1"}), "probe.py must define a function `handle`"),
}
# TorchServe accepts these, and finds the fault when it starts their workers.
WHOSE_WORKERS_FAIL = {"missing.mar", "unknown.mar", "classless.mar"}


@pytest.fixture(scope="module")
def elsewhere():
    """Redirects /allowed/moved.mar to a URL that is not allowed."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302)
            self.send_header("Location", "/private/m.mar")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}", asked
        files.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, elsewhere):
    folder = tmp_path_factory.mktemp("archives")
    server = TorchServe(
        folder, f"allowed_urls={elsewhere[0]}/allowed/.*", env={"HAIZEN_MAX_UNPACKED_MB": "2"}
    )
    archive(server.store, "probe")
    with server.started("--models", "probe.mar"):
        yield server


@pytest.mark.parametrize("file", BAD)
def test_a_bad_archive_is_named_with_its_cause_and_the_others_go_on(server, file):
    content, cause = BAD[file]
    (server.store / file).write_bytes(content)
    refused = server.register(file, initial_workers=1)
    said = refused.json().get("cause") or refused.json()["message"]
    assert refused.status_code == (500 if file in WHOSE_WORKERS_FAIL else 400)
    assert said.startswith(file)
    assert cause in said
    assert (server.names(), server.do("").status_code) == (["probe"], 200)
    assert list(server.folder.rglob("escaped")) == []
    assert len(list(server.folder.glob("tmp/haizen-scratch-*/*"))) == 1


def test_allowed_urls_cover_redirects_encoded_dots_and_folders(server, elsewhere, tmp_path):
    url, asked = elsewhere
    assert "does not match any allowed URL" in server.register(f"{url}/private/m.mar").json()["message"]
    assert (
        "Relative path is not allowed"
        in server.register(f"{url}/allowed/%2e%2e/private/m.mar").json()["message"]
    )
    assert "does not match any allowed URL" in server.register(tmp_path, handler="probe").json()["message"]
    assert (
        "/private/m.mar, which is not allowed" in server.register(f"{url}/allowed/moved.mar").json()["cause"]
    )
    assert asked == ["/allowed/moved.mar"]


def test_a_bad_startup_archive_leaves_the_others_serving_until_it_is_settled(tmp_path):
    server = TorchServe(tmp_path)
    archive(server.store, "probe")
    (server.store / "cut.mar").write_bytes(BAD["cut.mar"][0])
    with server.started("--models", "cut.mar", "probe.mar", "none.mar", until_healthy=False):
        assert "error: cut cannot be loaded from cut.mar: cut.mar is corrupt" in server.said
        assert (server.do("").status_code, server.ping()) == (200, 500)
        assert server.management.delete("/models/none").status_code == 200
        assert server.ping() == 500
        assert server.register("probe.mar", model_name="cut").status_code == 200
        assert server.ping() == 200
    assert "cut.mar is corrupt" in error_line("serve", server.store / "cut.mar", "--port", 0)


@pytest.mark.parametrize("form", ["default", "tgz", "no-archive", "zip-store"])
def test_each_format_brings_its_extra_files_and_yaml(server, tmp_path, form):
    (tmp_path / "helper.py").write_text("WORDS = open('words.txt').read()")
    (tmp_path / "words.txt").write_text(form)
    (handler := tmp_path / "handler.py").write_text(
        "import helper\ndef handle(data, context):\n"
        "    return [[helper.WORDS, context.model_yaml_config['mine']]]"
    )
    extra = ("--extra-files", f"{tmp_path}/helper.py,{tmp_path}/words.txt", "--archive-format", form)
    made = archive(server.store, form, handler, *extra, yaml="mine: 7")
    assert server.register(made.name).status_code == 200
    assert server.do("", form).json() == [form, 7]
    assert server.management.delete(f"/models/{form}").status_code == 200
    assert made.exists()


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


@pytest.mark.slow
def test_the_image_classifier_takes_grey_transparent_and_rotated_photos(tmp_path, photos):
    torch, transforms = library("torch"), library("torchvision").transforms
    net, parts = vision_archives(tmp_path / "store")
    archive(tmp_path / "store", "bare", "image_classifier", "--serialized-file", parts / "net.onnx")
    photo = Image.open(photos[1]).convert("RGB")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])

    def expected(image, label):
        with torch.no_grad():
            best = net(prepare(image.convert("RGB"))[None])[0].softmax(0).topk(5)
        return pytest.approx(
            {label.format(n): p for n, p in zip(best.indices.tolist(), best.values.tolist(), strict=True)},
            abs=1e-5,
        )

    exif = Image.Exif()
    exif[0x0112] = 6
    server = TorchServe(tmp_path)
    with server.started("--models", "eager.mar", "bare.mar"):
        for body, seen in (
            (photos[1].read_bytes(), photo),
            (encoded(photo.convert("L")), photo.convert("L")),
            (encoded(photo.convert("RGBA")), photo),
            (encoded(photo.transpose(Image.Transpose.ROTATE_90), exif=exif), photo),
        ):
            assert server.do("", "eager", body).json() == expected(seen, "class {}")
        assert server.do("", "bare", photos[1].read_bytes()).json() == expected(photo, "{}")
    with serve(server.store / "traced.tar.gz") as served:
        assert served.answer(photos[1].read_bytes()) == expected(photo, "{}")
        assert "not an image" in message_of(served.post(b"words"), 415)


@pytest.mark.slow
def test_a_subclass_for_grey_images_gets_them_grey_and_micro_batches_keep_their_order(tmp_path):
    library("torchvision")
    (handler := tmp_path / "grey.py").write_text(
        "from torchvision import transforms\n"
        "from ts.handler_utils.micro_batching import MicroBatching\n"
        "from ts.torch_handler.vision_handler import VisionHandler\n"
        "class Grey(VisionHandler):\n"
        "    image_processing = transforms.PILToTensor()\n"
        "    def initialize(self, context):\n"
        "        self.model, self.device = lambda pixels: pixels, 'cpu'\n"
        "        self.handle = MicroBatching(self, 2, {'preprocess': 2})\n"
    )
    images = [{"b64": base64.b64encode(encoded(Image.new("L", (1, 1), n))).decode()} for n in range(5)]
    with serve(archive(tmp_path, "grey", handler, yaml="batchSize: 8")) as server:
        assert server.answer(json={"instances": images}) == {"predictions": [[[[n]]] for n in range(5)]}
