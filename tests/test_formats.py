"""What earlier releases stored still opens, whole. scripts/formats adds a release; none is ever rewritten."""

import io
import json
import shutil
import sqlite3
import zipfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from edge_support import Agent, Listener, Mosquitto, write_group
from managed import ask, managed
from PIL import Image
from support import library, message_of, predictions

from haizen.deploy.edge import spool
from haizen.runtime.bundles import manifest
from haizen.server.state import sqlite

RELEASES = sorted(path.parent for path in Path(__file__).with_name("formats").glob("*/expected.json"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def kept(request):
    return request.param


@pytest.fixture(scope="module")
def expected(kept):
    return json.loads((kept / "expected.json").read_text())


@pytest.fixture(scope="module")
def server(kept, expected, tmp_path_factory):
    """On that state, and with the bundles of the base install beside it."""
    folder = tmp_path_factory.mktemp("kept")
    shutil.copytree(kept / "state", folder / "home/state")
    bundles = [kept / f"bundles/{name}.haizen" for name in expected["bundles"] if name != "tensorflow"]
    with managed(folder / "home", *bundles, cwd=folder) as server:
        server.folder = folder
        server.keys = {
            n: {"Authorization": f"Bearer {key}"} for n, (_, key) in expected["state"]["secrets"].items()
        }
        yield server


def assert_holds(found, wanted):
    """A later release may add fields."""
    if isinstance(wanted, dict):
        for name, value in wanted.items():
            assert_holds(found[name], value)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_holds(*pair)
    else:
        assert found == pytest.approx(wanted, abs=1e-4)


def test_each_format_that_is_written_today_is_kept():
    def of_a_bundle(path):
        with zipfile.ZipFile(path) as bundle:
            return json.loads(bundle.read("manifest.json"))["format"]

    def of_a_database(path):
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    for read, pattern, newest in (
        (of_a_bundle, "bundles/*.haizen", manifest.FORMAT),
        (of_a_database, "state/state.db", len(sqlite.MIGRATIONS)),
        (of_a_database, "spool.db", spool.FORMAT),
    ):
        found = {read(path) for release in RELEASES for path in release.glob(pattern)}
        assert found == set(range(1, newest + 1)), f"run scripts/formats, to keep the new {pattern}"


def test_its_bundles_give_their_known_answers(server, kept, expected):
    for name, case in expected["bundles"].items():
        if name == "tensorflow":
            continue
        body = (kept / "bundles" / case["file"]).read_bytes() if "file" in case else None
        reply = server.post(body, f"/predict/{name}", json=case.get("json"), headers=server.keys["admin"])
        assert reply.status_code == 200, reply.text
        if "colour" in case:
            assert Image.open(io.BytesIO(reply.content)).getcolors() == [(16, tuple(case["colour"]))]
        else:
            assert_holds(reply.json(), case["answer"])


@pytest.mark.slow
def test_its_tensorflow_bundle_does_too(kept, expected):
    library("ai_edge_litert")
    case = expected["bundles"]["tensorflow"]
    assert predictions(kept / "bundles/tensorflow.haizen", "-", input=json.dumps(case["json"])) == [
        case["answer"]
    ]


def test_its_keys_open_what_they_did(server, expected):
    assert_holds(server.api.keys(), expected["state"]["keys"])
    assert server.post(path="/predict/m", json=1, headers=server.keys["web"]).status_code == 200
    assert "it is for: m" in message_of(
        server.post(path="/predict/compiled", headers=server.keys["web"]), 403
    )
    assert "revoked" in message_of(server.post(path="/predict/m", headers=server.keys["old"]), 401)
    assert "needs the server's key" in message_of(server.post(path="/predict/m"), 401)
    access_id, secret = expected["state"]["secrets"]["admin"]
    signing = library("boto3").client(
        "sagemaker-runtime",
        endpoint_url=server.url,
        aws_access_key_id=access_id,
        aws_secret_access_key=secret,
    )
    reply = signing.invoke_endpoint(EndpointName="compiled", Body=b"[[1, 2]]", ContentType="application/json")
    assert json.load(reply["Body"]) == {"predictions": [[2, 4]]}


def test_its_jobs_are_there_and_the_failed_one_resumes(server, expected):
    assert_holds(jobs := server.api.jobs(), expected["state"]["jobs"])
    assert [(each["state"], each["failed"]) for each in jobs] == [("succeeded", 1), ("failed", 0)]
    (server.folder / "late.jsonl").write_text("5\n")
    assert server.api.wait_for_job(server.api.resume_job(jobs[1]["id"])["id"])["state"] == "succeeded"
    assert json.loads((server.folder / "late-out.jsonl").read_text()) == {"input": 5, "prediction": 6}


def test_its_endpoints_keep_their_split_and_roll_back(server, expected):
    for each in expected["state"]["endpoints"]:
        assert_holds(server.api.endpoint(each["name"]), each)
    key = server.keys["admin"]
    assert Counter(ask(server, "m", 5, **key) for _ in range(20)) == {(2, 6): 15, (3, 50): 5}
    assert len({ask(server, "m", 5, **key, **{"X-User": "a"}) for _ in range(8)}) == 1
    server.api.rollback("m")
    assert {ask(server, "m", 5, **key) for _ in range(4)} == {(2, 6)}
    server.api.rollback("m")
    assert ask(server, "m", 5, **key) == (1, -5)


def test_its_spool_is_delivered_in_order(kept, expected, tmp_path):
    (folder := tmp_path / "device/home/edge/device").mkdir(parents=True)
    shutil.copy(kept / "spool.db", folder)
    wanted = [(topic, payload.encode("latin-1")) for topic, payload in expected["spool"]]
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        idle = {"f.py": "def handler(event, context): ..."}
        group = write_group(tmp_path / "device", broker.url, idle, functions={"f": {"code": "f.py"}})
        with Agent(group).says(f"the spool holds {len(wanted)} messages"):
            for topic in dict(wanted):
                payloads = [payload for each, payload in wanted if each == topic]
                assert client.wait_for(topic, len(payloads)) == payloads
