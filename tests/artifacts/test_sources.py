"""Downloads, from a real HTTPS server on loopback that can also play the hub."""

import asyncio
import hashlib
import json
import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from models import doubler
from pictures import picture, saved
from support import error_line, free_port, predictions

from haizen.artifacts.locate import locate
from haizen.artifacts.remote.download import download
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Launch
from haizen.core.redaction import without_secrets
from haizen.host import child
from haizen.host.progress import Progress, listening

CONTENT = os.urandom(3_000_000)


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server, self.path.partition("?")[0]
        site.requests.append((path, dict(self.headers)))
        if path in site.redirects:
            self.send_response(302)
            self.send_header("Location", site.redirects[path])
            return self.end_headers()
        if path not in site.files:
            return self.send_error(404)
        content = site.files[path]
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        start = int(self.headers["Range"][6:-1]) if self.headers["If-Range"] == etag else 0
        self.send_response(206 if start else 200)
        self.send_header("ETag", etag)
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        return self.wfile.write(content[start : site.cut_at(start)])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost"
    subprocess.run(
        [*command.split(), names, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}"
        server.files, server.redirects, server.requests = {"/m.bin": CONTENT}, {}, []
        server.cut_at = lambda start: None
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("HAIZEN_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetched(source, **options):
    files = locate(source, **options)
    return files.path(files.names[0]).read_bytes()


def ranges(site):
    return [headers.get("Range") for _, headers in site.requests]


def test_a_model_at_a_url_is_served_and_a_second_start_asks_nothing(site, tmp_path):
    site.files["/m.onnx"] = doubler(tmp_path / "m.onnx").read_bytes()
    (tmp_path / "x.json").write_text("[[1, 2]]")
    for _ in range(2):
        assert predictions(f"{site.url}/m.onnx", tmp_path / "x.json") == [{"outputs": {"y": [[2, 4]]}}]
    assert len(site.requests) == 1


def test_a_dropped_connection_resumes_and_progress_shows(site, capsys):
    site.cut_at = lambda start: start + 1_000_000
    assert fetched(f"{site.url}/m.bin") == CONTENT
    assert ranges(site) == [None, "bytes=1000000-", "bytes=2000000-"]
    assert "downloading m.bin: 3 of 3 MB" in capsys.readouterr().err


@pytest.mark.parametrize("later", [CONTENT, CONTENT[::-1]], ids=["same file", "changed file"])
def test_a_later_run_resumes_unless_the_file_has_changed(site, later):
    site.cut_at = lambda start: 1_000_000
    with pytest.raises(SetupError, match="closed after 1000000 of 3000000 bytes"):
        fetched(f"{site.url}/m.bin")
    site.cut_at, site.files["/m.bin"], site.requests = lambda start: None, later, []
    assert fetched(f"{site.url}/m.bin") == later
    assert ranges(site) == ["bytes=1000000-"]


def test_a_child_process_tells_its_caller_how_far_a_download_has_come(site):
    site.files["/m.py"], heard = b"#" * 3_000_000, []
    with listening(heard.append):
        asyncio.run(
            child.call_async("prepare-python", ModelSpec(source=f"{site.url}/m.py").order("m"), Launch)
        )
    assert [heard[0], heard[-1]] == [
        Progress("downloading", "m.py", done, 3_000_000) for done in (0, 3_000_000)
    ]


def test_loopback_is_never_reached_through_a_proxy_and_no_url_is_logged(site, monkeypatch, caplog):
    for name, value in {
        "https_proxy": f"http://127.0.0.1:{free_port()}",
        "no_proxy": "",
        "NO_PROXY": "",
    }.items():
        monkeypatch.setenv(name, value)
    site.redirects["/moved"] = "m.bin"
    with caplog.at_level("INFO"):
        assert fetched(f"{site.url}/moved?signature=SECRET") == CONTENT
    assert "SECRET" not in caplog.text


def test_a_token_that_cannot_be_sent_is_not_shown(site, tmp_path):
    with pytest.raises(SetupError, match="has a line break") as raised:
        download(f"{site.url}/a", tmp_path / "a", credentials={"Authorization": "Bearer SECRET\n"})
    assert "SECRET" not in str(raised.value)


def test_a_circle_of_redirects_ends(site):
    site.redirects["/again"] = "/again"
    with pytest.raises(SetupError, match="the server answered 302"):
        fetched(f"{site.url}/again")


def test_refresh(site):
    fetched(f"{site.url}/m.bin")
    site.files["/m.bin"] = b"newer"
    assert fetched(f"{site.url}/m.bin") == CONTENT
    assert fetched(f"{site.url}/m.bin", refresh=True) == b"newer"


def test_a_pinned_checksum(site):
    assert fetched(f"{site.url}/m.bin#sha256={hashlib.sha256(CONTENT).hexdigest()}") == CONTENT
    with pytest.raises(SetupError, match="expected SHA-256 000"):
        fetched(f"{site.url}/m.bin#sha256={'0' * 64}")


def test_an_error_names_the_url_but_not_its_secret(site):
    line = error_line("serve", f"{site.url}/nothing.onnx?signature=SECRET", "--port", 0)
    assert f"{site.url}/nothing.onnx: the server answered 404" in line
    assert "SECRET" not in line
    for password in ("SECRET#1", "SECRET?1"):
        assert "SECRET" not in error_line("serve", site.url.replace("//", f"//me:{password}@") + "/m.onnx")


def test_an_untrusted_certificate_and_a_downgrade_are_refused(site, monkeypatch):
    site.redirects["/moved"] = f"http://127.0.0.1:{site.server_port}/m.bin"
    with pytest.raises(SetupError, match="not https"):
        fetched(f"{site.url}/moved")
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(SetupError, match="certificate verify failed"):
        fetched(f"{site.url}/m.bin")


def test_the_hub_is_asked_once_and_the_token_goes_only_to_it(site, classifier, photo_server, tmp_path):
    names, commit = ["config.json", "model.safetensors", "pytorch_model.bin", "../config.json"], "c" * 40
    listing = {"id": "me/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in names]}
    site.files["/api/models/me/tiny/revision/main"] = json.dumps(listing).encode()
    site.files[f"/me/tiny/resolve/{commit}/config.json"] = (classifier / "config.json").read_bytes()
    site.redirects[f"/me/tiny/resolve/{commit}/model.safetensors"] = (
        f"https://localhost:{site.server_port}/cdn"
    )
    site.files["/cdn"] = (classifier / "model.safetensors").read_bytes()
    (tmp_path / "a.jpg").write_bytes(saved(picture()))
    expected = photo_server.answer(saved(picture()))[0]
    for _ in range(2):
        (answer,) = predictions("hf:me/tiny", tmp_path / "a.jpg", env={"HF_TOKEN": "hf_test"})
        assert answer[0] == pytest.approx(expected, abs=1e-5)
    tokens = [{k.lower(): v for k, v in headers.items()}.get("authorization") for _, headers in site.requests]
    assert tokens == ["Bearer hf_test"] * 3 + [None]


def test_a_wrong_model_name(site):
    assert "hf:me/nothing was not found" in error_line("serve", "hf:me/nothing", "--port", 0)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://me:pa/ss@camera:554/a", "rtsp://camera:554/a"),
        ("rtsp://me:p#a?s@s@camera/a", "rtsp://camera/a"),
        ("rtsp://me:/pass@camera/a", "rtsp://camera/a"),
        ("rtsp://me:p@a/ss@camera/a?token=se@cret", "rtsp://camera/a"),
        ("https://host:8080/model@2?token=secret", "https://host:8080/model@2"),
        ("https://[::1]:8080/model@2", "https://[::1]:8080/model@2"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert without_secrets(url) == shown
