"""Folders of numbered versions, and models.config."""

import shutil
import threading

import pytest
from aws_support import s3_server
from models import save_graph
from support import error_line, plain_message_of, predictions, serve, wait_until


def version(folder, factor):
    graph = f"(float[N] x) => (float[N] y) {{ k = Constant<value = float {{{factor}}}>() y = Mul(x, k) }}"
    return save_graph(folder / "model.onnx", graph)


def factor(server, which="m"):
    return server.answer(json={"instances": [1]}, path=f"/v1/models/{which}:predict")["predictions"][0]


def states(server):
    return {
        each["version"]: each["state"] for each in server.get("/v1/models/m").json()["model_version_status"]
    }


def test_versions_come_and_go_under_load_and_no_request_fails(tmp_path):
    base, seen, done = tmp_path / "m", [], threading.Event()
    version(base / "001", 1)
    whole = version(tmp_path / "staged", 3).read_bytes()
    (base / "notes").mkdir()

    def keep_asking():
        while not done.wait(0.01):
            response = server.post(json={"instances": [1]}, path="/v1/models/m:predict")
            seen.append(response.json().get("predictions", [response.text])[0])

    with serve(base) as server:
        asking = threading.Thread(target=keep_asking)
        asking.start()
        try:
            (base / "3").mkdir()
            (base / "3/model.onnx").write_bytes(whole[:40])
            wait_until(lambda: states(server) == {"1": "AVAILABLE", "3": "END"}, 90)
            (status,) = server.get("/v1/models/m/versions/3").json()["model_version_status"]
            assert "corrupt" in status["status"]["error_message"]
            assert factor(server) == 1

            (base / "3/model.onnx").write_bytes(whole)
            wait_until(lambda: states(server) == {"1": "END", "3": "AVAILABLE"}, 90)
            assert factor(server) == 3
            wait_until(lambda: len(server.children()) == 1)

            shutil.rmtree(base / "3")
            wait_until(lambda: factor(server) == 1, 90)
            wait_until(lambda: seen[-1] == 1)
        finally:
            done.set()
            asking.join()
    assert [each for before, each in zip([None, *seen], seen, strict=False) if each != before] == [1, 3, 1]


def test_a_broken_newest_version_is_passed_over_at_the_start(tmp_path):
    version(tmp_path / "m/1", 1)
    version(tmp_path / "m/2", 2).write_bytes(b"")
    with serve(tmp_path / "m") as server:
        assert factor(server) == 1
        assert "version 2 is passed over" in server.log
        assert server.get("/console/state").json()["endpoints"][0]["deploys"][0]["state"] == "failed"
    shutil.rmtree(tmp_path / "m/1")
    assert "m/2 is corrupt" in error_line("serve", tmp_path / "m", "--port", 0)


CONFIG = """# Relative paths start here.
model_config_list {{
  config: {{ name: 'm' base_path: "m" model_platform: "tensorflow"
    model_version_policy {{ {policy} }}
    version_labels {{ key: "stable" value: {stable} }} }}
  {other}
}}
"""


def test_models_config_chooses_versions_and_labels_and_is_followed(tmp_path):
    for number in (1, 3):
        version(tmp_path / f"m/{number}", number)
    config, other = tmp_path / "models.config", 'config { name: "other" base_path: "m/3/model.onnx" }'
    text = CONFIG.format(policy="all {}", stable=1, other=other)
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with serve(config) as server:
        assert [factor(server, each) for each in ("m", "m/versions/1", "m/labels/stable", "other")] == [
            3,
            1,
            1,
            3,
        ]
        assert server.get("/v1/models").json()["models"] == ["m", "other"]
        assert server.get("/v2/models/m").json()["versions"] == ["1", "3"]

        config.write_text(text[:-20])
        wait_until(lambda: "is not applied" in server.log)
        config.write_text(CONFIG.format(policy="specific { versions: 9 }", stable=9, other=""))
        wait_until(lambda: "has none of the versions [9]" in server.log)
        assert [factor(server, each) for each in ("m/labels/stable", "other")] == [1, 3]
        config.write_text(text.replace(other, other + other.replace("other", "third")))
        wait_until(lambda: server.get("/v1/models/third").status_code == 200)
        assert server.status_of("/health/ready") == 200  # Also while that one loads.
        config.write_text(CONFIG.format(policy="specific { versions: 3 }", stable=3, other=""))
        wait_until(lambda: server.get("/v1/models").json()["models"] == ["m"], 60)
        assert factor(server, "m/labels/stable") == 3
        gone = server.post(json={"instances": [1]}, path="/v1/models/m/versions/1:predict")
        assert "Servable not found for request: Specific(m, 1)" in plain_message_of(gone, 404)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "expected model_config_list"),
        ('model_config_list { config { name: "m" base_pth: "m" } }', 'no field named "base_pth"'),
        ('model_config_list { config { name: "m" } }', "needs a base_path"),
        ('model_config_list { config { name: "m" base_path: "absent" } }', "absent: no such file"),
        (CONFIG.format(policy="", stable=1, other=""), "need a folder of numbered versions"),
        (CONFIG.format(policy="specific { versions: 2 }", stable=1, other=""), "its policy leaves out"),
        (
            CONFIG.format(policy="", stable=1, other='config { name: "m" base_path: "n" }'),
            "two models are named",
        ),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, says):
    (tmp_path / "models.config").write_text(text)
    assert says in error_line("serve", tmp_path / "models.config", "--port", 0)


def test_s3_objects_and_prefixes(tmp_path):
    (row := tmp_path / "row.json").write_text("[1]")

    def answer(source, env):
        return predictions(source, row, env=env)[0]["outputs"]["y"]

    with s3_server() as (s3, env):
        for number in (1, 3):
            graph = str(version(tmp_path / str(number), number))
            s3.upload_file(graph, "models", f"m/{number}/model.onnx")
            s3.upload_file(graph, "models", "a b/m.onnx")
            assert answer("s3://models/a b/m.onnx", env) == [number]  # An overwritten key is fetched again.
        with serve("s3://models/m", env=env) as server:
            assert states(server) == {"3": "AVAILABLE"}
        assert "no such object" in error_line("serve", "s3://models/n.onnx", "--port", 0, env=env)
        assert "NoSuchBucket" in error_line("serve", "s3://absent/m.onnx", "--port", 0, env=env)
    assert answer("s3://models/a b/m.onnx", env | {"AWS_MAX_ATTEMPTS": "1"}) == [3]


def test_a_config_cannot_take_over_a_model_from_the_command_line(tmp_path):
    (config := tmp_path / "models.config").write_text("model_config_list {}")
    with serve(f"m={version(tmp_path / 'own', 1)}", config) as server:
        version(tmp_path / "m/1", 3)
        config.write_text(CONFIG.format(policy="", stable=1, other=""))
        wait_until(lambda: "'m' is the name of a model that came from elsewhere" in server.log)
        assert factor(server) == 1
