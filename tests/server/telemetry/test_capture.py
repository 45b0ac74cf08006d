"""--capture."""

import base64
import json
import stat

import numpy as np
import pytest
from managed import managed, model
from observability_support import HANDLER, infer, scorer
from pictures import picture, saved
from support import error_line, predictions, serve, wait_until

EVERY = "--capture-percent", "100"


@pytest.fixture(scope="module")
def server(tmp_path_factory, classifier):
    folder = tmp_path_factory.mktemp("captured")
    models = {
        "photos": classifier,
        "twice": model(folder, HANDLER),
        "echo": model(folder, "def predict(text: str):\n    yield text\n    yield '!'", "echo.py"),
        "scorer": scorer(folder / "scorer.onnx"),
    }
    sources = (f"{name}={source}" for name, source in models.items())
    with managed(folder / "home", *sources, "--capture", folder / "kept", *EVERY, grpc=True) as running:
        running.kept = folder / "kept"
        running.client.headers["authorization"] = f"Bearer {running.run('keys', 'create', 'k').strip()}"
        yield running


def records_in(folder):
    return [json.loads(each.read_text()) for each in sorted(folder.glob("*/records/2*.json"))]


def record_of(server, headers):
    own = headers["x-request-id"]
    (found,) = wait_until(lambda: [each for each in records_in(server.kept) if each["request_id"] == own])
    return found


def test_a_request_and_its_reply_are_kept(server):
    photo = saved(picture())
    reply = server.post(photo, "/predict/photos", headers={"content-type": "image/jpeg"})
    record = record_of(server, reply.headers)
    assert record.items() >= {"format": 1, "endpoint": "photos", "version": "1.0", "status": 200}.items()
    assert server.metric("haizen_build_info", endpoint="photos", build=record["build"]) == 1
    assert record["reply"] == {"content_type": "application/json", "text": reply.text}
    assert record["request"] == {"content_type": "image/jpeg", "file": record["inputs"][0]}
    file = server.kept / "photos" / record["request"]["file"]
    assert (file.suffix, file.read_bytes()) == (".jpg", photo)
    assert {stat.S_IMODE(each.stat().st_mode) for each in server.kept.rglob("*")} == {0o600, 0o700}


def test_inputs_from_any_protocol_can_be_run_again(server, classifier):
    photos = [saved(picture(seed=seed), "PNG") for seed in (1, 2)]
    instances = [{"b64": base64.b64encode(each).decode()} for each in photos]
    reply = server.post(json={"instances": instances}, path="/v1/models/photos:predict")
    files = [server.kept / "photos" / each for each in record_of(server, reply.headers)["inputs"]]
    assert [each.read_bytes() for each in files] == photos

    reply = server.post(json={"x": [[1, 2, 3, 4]]}, path="/predict/scorer")
    (file,) = (server.kept / "scorer" / each for each in record_of(server, reply.headers)["inputs"])
    assert np.load(file)["x"].tolist() == [[1, 2, 3, 4]]
    key = {"HAIZEN_API_KEY": server.client.headers["authorization"].split()[1]}
    assert predictions(f"{server.url}/predict/scorer", file, env=key) == [reply.json()]


def test_grpc_messages_are_kept(server):
    _, trailers = infer(server, "twice", 4, authorization=server.client.headers["authorization"])
    record = record_of(server, trailers)
    assert (record["protocol"], record["status"]) == ("grpc", 200)
    assert b"twice" in base64.b64decode(record["request"]["b64"])


def test_a_refusal_is_recorded_and_is_no_input(server):
    record = record_of(server, server.post("400", "/predict/twice").headers)
    assert (record["status"], record["inputs"], record["request"]["text"]) == (400, [], "400")
    assert "not that one" in record["reply"]["text"]


def test_credentials_are_left_out_even_of_bodies(server):
    key = server.client.headers["authorization"].split()[1]
    body, headers = f"mine is {key}, Authorization: Basic b3RoZXI=", {"cookie": "session=s3cret"}
    reply = server.post(body, "/predict/echo", headers=headers)
    assert reply.text == f"{body}!"
    assert record_of(server, reply.headers)["reply"]["text"] == "mine is [key], Authorization: Basic [key]!"
    everything = b"".join(each.read_bytes() for each in server.kept.glob("*/*/2*"))
    assert not [secret for secret in (key, "b3RoZXI=", "s3cret") if secret.encode() in everything]


def test_the_oldest_give_way_across_restarts_and_nothing_else_is_deleted(tmp_path):
    kept, file = tmp_path / "kept", model(tmp_path, "x")
    (mine := kept / "model" / "records" / "mine.json").parent.mkdir(parents=True)
    mine.write_text("{}")
    for first in (0, 100):
        with serve(file, "--capture", kept, *EVERY, "--capture-max-mb", "0.1") as server:
            for number in range(first, first + 30):
                server.answer(str(number))
            last = f'"text": "{number}"'
            wait_until(lambda last=last: any(last in text for text in texts_in(kept)))
    numbers = [int(each["request"]["text"]) for each in records_in(kept)]
    assert numbers == list(range(130 - len(numbers), 130))
    assert 50_000 < sum(each.stat().st_blocks * 512 for each in kept.glob("*/*/2*")) <= 0.1 * 2**20
    assert mine.exists()


def texts_in(folder):
    """Of the records that are not deleted meanwhile."""
    for path in folder.glob("*/records/2*"):
        try:
            yield path.read_text()
        except FileNotFoundError:
            continue


def test_a_share_is_kept_and_a_broken_folder_fails_no_request(tmp_path):
    kept = tmp_path / "kept"
    with serve(model(tmp_path, "x"), "--capture", kept) as server:
        for _ in range(300):
            server.answer("1")
        assert 0 < len(wait_until(lambda: records_in(kept))) < 90
        kept.rename(tmp_path / "moved")
        kept.touch()
        wait_until(lambda: server.answer("1") == 1 and "capture: cannot write" in server.log)


def test_settings_that_cannot_work_are_refused(tmp_path):
    file = model(tmp_path, "x")
    assert "not a folder" in error_line("serve", file, "--capture", file)
    assert "settings of --capture" in error_line("serve", file, *EVERY)
