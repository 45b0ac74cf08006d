"""Deploys, traffic, shadows and rollbacks, through the commands and the client."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import tritonclient.grpc
import yaml
from aws_support import runtime
from managed import ask, managed, model, under_load, weights
from models import doubler, save_graph
from support import ROOT, message_of, wait_until
from torchserve_support import archive

import haizen


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with managed(tmp_path_factory.mktemp("home"), grpc=True) as running:
        running.expects_tracebacks = True
        yield running


@pytest.fixture(scope="module")
def pair(server, tmp_path_factory):
    """Version 1 answers x and version 2 answers -x."""
    for body in ("x", "-x"):
        server.api.deploy("pair", model(tmp_path_factory.mktemp("pair"), body))
    return "pair"


def test_the_clients_parameters_arrive_as_they_were_given(server, tmp_path):
    code = """
        def predict(x: float, loud=True, tags=(), word: str | None = None):
            return [loud, tags, word]
    """
    server.api.deploy("given", model(tmp_path, code))
    assert server.api.predict("given", 1, loud=False, tags=["a"], word=None) == [False, ["a"], None]
    assert server.api.predict("given", 1, word="False") == [True, [], "False"]
    server.api.undeploy("given")


def test_an_endpoints_life_through_the_commands(server, tmp_path):
    file = model(tmp_path, "def predict(x: float):\n    print('saw \\x1b[2J', x)\n    return x + 1\n")
    assert "100%" in server.run("deploy", f"life={file}")
    model(tmp_path, "x + 2")
    assert weights(server.json("deploy", "life", file, "--weight", "10", "--alias", "next")) == {1: 90, 2: 10}
    assert "2 (next)  10%" in server.run("list")
    assert weights(server.json("traffic", "life", "next=100")) == {2: 100}
    assert ask(server, "life") == (2, 3)

    file.unlink()  # A version outlives its source.
    assert weights(server.json("rollback", "life")) == {1: 100}
    assert ask(server, "life") == (1, 2)
    log = wait_until(lambda: "saw" in (text := server.run("logs", "life")) and text)
    assert "[version 1] saw \\x1b[2J 1.0" in log
    assert "[haizen] traffic: 90% to version 1, 10% to version 2" in log
    assert "no earlier version" in server.refusal("rollback", "life")
    assert "move that first" in server.refusal("undeploy", "life", "--version", "1")
    assert [each["version"] for each in server.json("undeploy", "life", "--version", "2")["versions"]] == [1]

    server.run("undeploy", "life")
    assert "no model named 'life'" in message_of(server.post("1", "/predict/life"), 404)
    assert 'endpoint="life"' not in server.get("/metrics").text


def test_twenty_deploys_and_rollbacks_under_load_lose_no_request(server, tmp_path):
    def deploy(number):
        slow = f"import time\ndef predict(x: float):\n    time.sleep(0.005)\n    return {number}\n"
        assert server.api.deploy("busy", model(tmp_path, slow))["deployed"] == number

    deploy(1)
    with under_load(f"{server.url}/predict/busy") as replies:
        for number in range(2, 22):
            deploy(number)
            assert ask(server, "busy") == (number, number)
            server.api.rollback("busy")
            assert ask(server, "busy") == (1, 1)
    assert {(status, version == body) for status, version, body in replies} == {(200, True)}
    assert len(replies) > 10
    assert len(server.api.endpoint("busy")["versions"]) == 11  # The last ten that stopped are kept.
    server.api.undeploy("busy")


def test_a_split_measures_as_its_weights_on_every_protocol(server, pair):
    server.api.traffic(pair, {1: 90, 2: 10}, sticky="")
    instances, invoke = {"instances": [1]}, runtime(server).invoke_endpoint
    given = tritonclient.grpc.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))

    def version_at(path):
        return lambda: server.post(json=instances, path=path).headers["x-haizen-version"]

    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as triton:
        for version in (
            version_at("/predict/pair"),
            version_at("/predictions/pair"),
            version_at("/v1/models/pair:predict"),
            version_at("/v1/projects/p/locations/l/endpoints/pair:predict"),
            lambda: triton.infer(pair, [given]).get_response().model_version,
            lambda: invoke(EndpointName=pair, Body=b"1")["InvokedProductionVariant"],
        ):
            counts = Counter(version() for _ in range(200))
            assert counts == {"1": pytest.approx(180, abs=2), "2": pytest.approx(20, abs=2)}
    assert server.metric("haizen_version_requests_total", endpoint=pair, version="2") >= 110
    named = server.answer(json=instances, path="/v1/models/pair/versions/2:predict")
    assert named == {"predictions": [-1]}


def test_torchserves_routes_suit_the_version_whose_turn_it_is(server, tmp_path):
    server.api.deploy("mixed", archive(tmp_path, "probe"))
    server.api.deploy(
        "mixed", model(tmp_path, "def predict(x: str, times: int = 1):\n    return x * times\n")
    )
    server.api.traffic("mixed", {1: 60, 2: 40})  # Only the first is a handler.
    replies = [server.post("a", "/predictions/mixed?times=2") for _ in range(10)]
    assert {each.text for each in replies if each.headers["x-haizen-version"] == "2"} == {"aa"}
    assert {server.post("a", "/explanations/mixed").status_code for _ in range(10)} == {200, 404}
    server.api.undeploy("mixed")


def test_a_sticky_client_stays_and_only_moves_forward(server, pair):
    def on_the_new_one():
        return {user for user in range(400) if ask(server, pair, **{"X-User": str(user)})[0] == 2}

    server.api.traffic(pair, {1: 80, 2: 20}, sticky="X-User")
    early = on_the_new_one()
    assert on_the_new_one() == early
    assert len(early) == pytest.approx(80, abs=25)
    server.api.traffic(pair, {1: 50, 2: 50})
    assert early < on_the_new_one()


def test_a_shadow_is_compared_and_no_client_sees_it(server, tmp_path):
    server.api.deploy("shade", doubler(tmp_path / "a.onnx"))
    # It rounds differently everywhere, and is wrong for negative numbers.
    text = "(float[N, 2] x) => (float[N, 2] y) { z = Abs(x) y = Mul(z, two) }"
    server.api.deploy("shade", save_graph(tmp_path / "b.onnx", text, two=np.float32(2.0001)), shadow=100)

    def compared():
        return server.api.endpoint("shade")["shadow"]["compared"]

    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as triton:
        for count, value in enumerate([1, 2, 3, -4] * 5, 1):
            rows = np.full((1, 2), value, np.float32)
            reply = triton.infer(
                "shade", [tritonclient.grpc.InferInput("x", [1, 2], "FP32").set_data_from_numpy(rows)]
            )
            assert reply.as_numpy("y").tolist() == (2 * rows).tolist()
            wait_until(lambda count=count: compared() == count)
    assert server.post("nonsense", "/predict/shade").status_code == 415  # Neither is at fault for that.
    report = server.api.endpoint("shade")["shadow"]
    assert (report["agreed"], report["disagreed"], report["failed"], report["agreement"]) == (15, 5, 0, 0.75)
    assert report["median_ms"] > 0 < report["live_median_ms"]
    assert "it agrees on 15 of 20 (75.0%)" in server.run("traffic", "shade")
    assert server.api.traffic("shade", {2: 100})["shadow"] is None


def test_a_slow_shadow_holds_no_client_up(server, tmp_path):
    server.api.deploy("quick", model(tmp_path / "a", "x"))
    stuck = (
        f"import os, time\ndef predict(x: float):\n    while not os.path.exists({str(tmp_path / 'go')!r}):\n"
    )
    server.api.deploy(
        "quick", model(tmp_path / "b", stuck + "        time.sleep(0.01)\n    return x"), shadow=100
    )
    assert {ask(server, "quick") for _ in range(60)} == {(1, 1)}
    (tmp_path / "go").touch()
    report = wait_until(lambda: (found := server.api.endpoint("quick")["shadow"])["agreed"] == 33 and found)
    assert report["skipped"] == 27


@pytest.mark.parametrize(
    ("body", "settings", "why"),
    [
        ("1 / 0", {"weight": 50, "rollback_on_errors": 5}, "it failed 5 of its last 5"),
        (
            "def predict(x: list[int]): ...",
            {"weight": 50, "rollback_on_errors": 5},
            "it failed 5 of its last 5",
        ),
        ("1 / 0", {"rollback_on_errors": 5}, "it failed 5 of its last 5"),
        ("x + 1", {"weight": 10, "shadow": 100, "rollback_on_disagreement": 5}, "it disagreed on 5 of"),
    ],
)
def test_a_canary_rolls_itself_back(server, tmp_path, body, settings, why):
    server.api.deploy("canary", model(tmp_path / "a", "x"))
    server.api.deploy("canary", model(tmp_path / "b", body), judge_after=5, **settings)

    def note():
        server.post("1", "/predict/canary")
        return server.api.endpoint("canary")["note"]

    assert f"version 2 rolled itself back: {why}" in wait_until(note)
    assert weights(server.api.endpoint("canary")) == {1: 100}
    assert {ask(server, "canary") for _ in range(20)} == {(1, 1)}
    server.api.undeploy("canary")


def test_a_canary_goes_back_past_a_shadow_and_an_overtaken_deploy_is_dropped(server, tmp_path):
    server.api.deploy("past", model(tmp_path / "a", "x"))
    server.api.deploy("past", model(tmp_path / "b", "1 / 0"), rollback_on_errors=5, judge_after=3)
    server.api.deploy("past", tmp_path / "a/model.py", shadow=10)
    wait_until(lambda: server.post("1", "/predict/past").status_code == 200)
    assert weights(server.api.endpoint("past")) == {1: 100}

    gate = f"import os, time\nprint('waiting')\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.01)\n"
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.api.deploy, "past", model(tmp_path / "c", gate + "def predict(x): ..."))
        wait_until(lambda: server.api.logs("past")[-1]["text"] == "waiting")
        server.api.undeploy("past")
        (tmp_path / "go").touch()
        with pytest.raises(haizen.HaizenError, match="this deploy is dropped"):
            slow.result()
    assert server.post("1", "/predict/past").status_code == 404


def test_a_sound_canary_stays_whatever_clients_get_wrong(server, tmp_path):
    server.api.deploy("sound", model(tmp_path / "a", "x"))
    limits = {"rollback_on_errors": 0, "rollback_on_disagreement": 0, "judge_after": 1}
    server.api.deploy("sound", model(tmp_path / "b", "x + 1e-9"), weight=50, shadow=100, **limits)
    for _ in range(20):
        ask(server, "sound")
        assert server.post("nonsense", "/predict/sound").status_code == 400
    wait_until(lambda: server.api.endpoint("sound")["shadow"]["agreed"])
    assert weights(server.api.endpoint("sound")) == {1: 50, 2: 50}


def test_a_refused_change_leaves_all_as_it_was(server, pair, tmp_path):
    api, broken = server.api, model(tmp_path, "import absent_module\ndef predict(x): ...")
    (tmp_path / "junk.onnx").write_text("junk")
    before, processes = api.traffic(pair, {1: 70, 2: 30}, sticky=""), len(server.children())
    names = [each["name"] for each in api.endpoints()]
    for change, message in (
        (lambda: api.deploy(pair, broken), "No module named 'absent_module'"),
        (lambda: api.deploy("fresh", broken), "fresh cannot start: model.py"),
        (lambda: api.deploy(pair, tmp_path / "junk.onnx"), "junk.onnx is corrupt"),
        (lambda: api.deploy(pair, tmp_path / "absent.py"), "absent.py: no such file"),
        (lambda: api.deploy("fresh", broken, weight=10), "its first takes all the traffic"),
        (lambda: api.deploy(pair, broken, wieght=10), "no key 'wieght'; did you mean 'weight'"),
        (lambda: api.deploy(pair, broken, weight=101), "<= 100.0 - at `weight`"),
        (lambda: api.deploy(pair, broken, alias="7"), "would be taken for a version's number"),
        (lambda: api.deploy("../up", broken), "cannot name an endpoint"),
        (lambda: api.traffic(pair, {1: 60, 2: 30}), "add up to 90; they must add up to 100"),
        (lambda: api.traffic(pair, {1: 50, 9: 50}), "pair has no version '9'; the versions are: 1, 2"),
        (lambda: api.traffic(pair, {"1": 100, "v1": 100}), "one weight for each version"),
        (lambda: api.traffic(pair, sticky="a\r\nb: c"), "is not a header's name"),
        (lambda: api.traffic(pair, {1: 100}, shadow={1: 5}), "none has traffic"),
        (lambda: api.rollback(pair, 9), "has no version '9'"),
        (lambda: api.traffic("piar", {1: 100}), "did you mean 'pair'"),
    ):
        with pytest.raises(haizen.HaizenError, match=message) as refused:
            change()
        assert refused.value.status in (400, 404)
    assert "cannot name a model" in server.refusal("deploy", f"../up={broken}")
    (failed,) = api.endpoint(pair)["deploys"]  # The last deploy that got as far as its files.
    assert (failed["state"], failed["source"]) == ("failed", str(tmp_path / "absent.py"))
    assert "absent.py: no such file" in failed["error"]
    assert api.endpoint(pair) == before | {"deploys": [failed]}
    assert (api.endpoint("fresh")["state"], api.endpoint("fresh")["versions"]) == ("failed", [])
    assert server.post("1", "/predict/fresh").status_code == 404
    api.undeploy("fresh")
    assert [each["name"] for each in api.endpoints()] == names
    assert len(server.children()) <= processes
    kept = sum(len(each["versions"]) for each in api.endpoints())
    wait_until(lambda: len(list((server.home / "state/models").iterdir())) == kept)
    assert "absent_module" in server.run("logs", "fresh")


CONFIG = """
endpoints:
  no:
    source: a/model.py
    env: {OFFSET: "5"}
  both:
    sticky: x-user
    versions:
      stable: {source: a/model.py, weight: 75}
      next: {source: b/model.py}
"""


def test_a_config_declares_the_same_and_a_restart_keeps_later_changes(tmp_path):
    model(tmp_path / "a", "x + int(__import__('os').environ.get('OFFSET', 0))")
    model(tmp_path / "b", "-x")
    (config := tmp_path / "haizen.yaml").write_text(CONFIG)
    with managed(tmp_path / "home", "--config", config) as server:
        assert ask(server, "no") == (1, 6)
        assert weights(server.api.endpoint("both")) == {1: 75, 2: 25}
        server.api.traffic("both", {"next": 100})
    with managed(tmp_path / "home", "--config", config) as server:
        assert weights(server.api.endpoint("both")) == {2: 100}
        (tmp_path / "b/any-data.txt").write_text("new")
        assert list(map(weights, server.json("deploy", "--config", config))) == [{1: 100}, {1: 75, 3: 25}]

        for old, new, message in (
            ("weight:", "wieght:", "'wieght' in endpoints.both.versions.stable; did you mean 'weight'?"),
            ("endpoints:", "endpoint:", "did you mean 'endpoints'?"),
            ("next:", "stable:", "line 10: 'stable' is given twice"),
            ("b/model.py", "b/model.py, weight: 35", "add up to 110"),
            (
                "75",
                "most",
                "endpoints.both.versions.stable: Expected `float | null`, got `str` - at `weight`",
            ),
            ("both:", "../both:", "cannot name an endpoint"),
            ("sticky: ", "sticky: [", "haizen.yaml"),
        ):
            config.write_text(CONFIG.replace(old, new))
            assert message in server.refusal("deploy", "--config", config)
        schema = server.api._call("GET", "schema")
    assert schema == json.loads((ROOT / "docs/haizen.schema.json").read_text()), "save /api/v1/schema there"
    jsonschema.validate(yaml.safe_load(CONFIG.replace("no:", "one:")), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CONFIG.replace("no:", "one:").replace("weight", "wieght")), schema)
