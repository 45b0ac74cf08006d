"""A hub or a bucket that is busy or silent."""

import email.utils
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from stores import store_server

from haizen.app.inspection.sources import inspect_source
from haizen.artifacts.locate import locate
from haizen.artifacts.remote import gcs, s3
from haizen.artifacts.remote.rate_limits import seconds_asked
from haizen.artifacts.versions import list_versions
from haizen.compiler.prepare import prepare
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.platforms.sagemaker.front.detect import may_be_an_archive

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((time.monotonic(), self.headers["Authorization"]))
        headers = hub.refusals.pop(0) if hub.refusals else None
        names = [{"rfilename": name} for name in ("config.json", "modules.json")]
        body = json.dumps({"id": "me/m", "sha": hub.commit, "siblings": names}).encode()
        self.send_response(429 if headers else 200)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's own cache holds a part of an old commit."""
    held = tmp_path / "hub/models--me--m"
    for name, text in {"refs/main": OLD, f"snapshots/{OLD}/config.json": "{}"}.items():
        (held / name).parent.mkdir(parents=True)
        (held / name).write_text(text)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.requests, hub.refusals, hub.commit = [], [], NEW
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HAIZEN_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(held.parent))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def test_the_hubs_wait_is_kept_for_a_listing_and_for_a_file(hub):
    hub.refusals = [{"RateLimit": '"api";r=0;t=1'}]
    files = locate("hf:me/m", refresh=True)
    hub.refusals = [{"Retry-After": "0"}] * 3 + [{"Retry-After": "1"}]
    assert json.loads(files.path("modules.json").read_text())["sha"] == files.root.name == NEW
    times = [moment for moment, _ in hub.requests]
    assert min(times[1] - times[0], times[-1] - times[-2]) >= 1


def test_a_hub_that_stays_busy_pins_nothing(hub, monkeypatch):
    for refresh in (False, True):
        hub.refusals = [{"Retry-After": "3600"}]
        with pytest.raises(SetupError, match="answered 429, and asks to wait 3,600 s"):
            locate("hf:me/m", refresh)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert locate("hf:me/m").root.name == OLD
    assert locate("hf:me/m").names == ("config.json", "modules.json")
    hub.refusals = [{"Retry-After": "0"}] * 100
    with pytest.raises(SetupError, match="answered 429"):
        locate("hf:me/m", refresh=True)
    assert locate("hf:me/m").root.name == NEW


def test_no_token_is_sent_if_the_user_has_said_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    locate("hf:me/m").path("modules.json")
    assert [token for _, token in hub.requests] == [None, None]


def test_the_forms_of_a_wait():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert seconds_asked({"Retry-After": date}) == pytest.approx(100, abs=30)
    assert seconds_asked({"Retry-After": "5", "RateLimit": '"a";r=9;t=99, "b";r=0;t=55'}) == 55
    assert seconds_asked({"Retry-After": "soon", "RateLimit": '"a";r=10;t=9'}) is None


@pytest.fixture
def store(tmp_path, monkeypatch):
    with store_server() as store:
        for name, value in (store.env | {"HAIZEN_HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(s3, "_SILENCE_SECONDS", 2)
        monkeypatch.setattr(gcs, "_RETRY_SECONDS", 0.001)
        s3._client.cache_clear(), gcs._client.cache_clear()
        yield store
        s3._client.cache_clear(), gcs._client.cache_clear()


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_busy_bucket_gives_the_cached_copy_and_a_refusal_does_not(store, scheme):
    store.objects, source = {"m/7/model.onnx": b"weights"}, f"{scheme}://models/m"
    locate(list_versions(source)[7].source)
    store.fault = lambda key: 503
    assert not may_be_an_archive(source)
    assert locate(list_versions(source)[7].source).path("model.onnx").read_bytes() == b"weights"
    with pytest.raises(SetupError, match="cannot read"):
        locate(f"{source}/7", refresh=True)
    store.fault = lambda key: 403
    with pytest.raises(SetupError, match="cannot read"):
        locate(f"{source}/7")


def test_a_silent_bucket_gives_the_cached_copy(store):
    store.objects, is_over = {"m.onnx": b"weights"}, threading.Event()
    locate("s3://models/m.onnx")
    store.fault = lambda key: is_over.wait(30) and 500
    try:
        assert locate("s3://models/m.onnx").path("m.onnx").read_bytes() == b"weights"
    finally:
        is_over.set()


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_folder_in_a_bucket_is_judged_before_its_weights_are_read(store, scheme):
    asked, order = [], ModelSpec(source=f"{scheme}://models/m").order("m")
    store.fault = asked.append
    store.objects = {
        "m/config.json": b'{"architectures": ["GPT2LMHeadModel"]}',
        "m/model.safetensors": bytes(9),
    }
    for decide in (prepare, inspect_source):
        with pytest.raises(SetupError, match="is a text generator"):
            decide(order)
    store.objects["m/config.json"] = b'{"architectures": ["BertForSequenceClassification"]}'
    store.objects["m/vocab.txt"] = b"a"
    found = inspect_source(order)
    assert (found.task, found.download_bytes) == ("classify-text", 10)
    assert "m/model.safetensors" not in asked
