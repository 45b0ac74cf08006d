"""Under `haizen torchserve`, a registered model is an endpoint like any other."""

import json

import pytest
from managed import model
from support import wait_until
from torchserve_support import TorchServe, archive

import haizen

HANDLER = "import os\ndef handle(data, context):\n    return data and [{!r}]\n"


def versioned(server, tmp_path, version):
    handler = model(tmp_path / version, HANDLER.format(version), "handler.py")
    return archive(server.store, "m", handler, version=version, file=f"m{version}.mar")


def test_the_console_and_the_api_change_what_torchserve_registered(tmp_path):
    server = TorchServe(tmp_path / "server")
    versioned(server, tmp_path, "1.0"), versioned(server, tmp_path, "2.0")
    with server.started("--models", "m1.0.mar", usual=("--dt", "--enable-model-api")):
        api, management = haizen.Client(str(server.management.base_url)), server.management

        def answers():
            return {server.inference.post("/predictions/m", content="x").text for _ in range(8)}

        assert "<html" in management.get("/", headers={"accept": "text/html"}).text
        assert management.get("/").status_code == 405
        assert api.deploy("m", "m2.0.mar", weight=50)["deployed"] == 2
        assert answers() == {"1.0", "2.0"}
        (shown,) = management.get("/console/state").json()["endpoints"]
        assert [(each["version"], each["weight"]) for each in shown["versions"]] == [("1.0", 50), ("2.0", 50)]

        assert management.put("/models/m/2.0/set-default").status_code == 200
        assert answers() == {"2.0"}
        api.rollback("m")
        assert answers() == {"1.0"}
        assert server.inference.post("/predictions/m/2.0", content="x").text == "2.0"
        api.traffic("m", {2: 100})
        api.undeploy("m", 1)
        assert [each["modelVersion"] for each in management.get("/models/m/all").json()] == ["2.0"]

        assert management.post("/models?url=absent.mar").status_code == 404
        assert "Model not found" in api.endpoint("absent")["deploys"][0]["error"]
        assert not server.register("odd://me:hush@127.0.0.1/odd.mar?sig=hush").is_success
        assert "hush" not in json.dumps(api.endpoints())
        with pytest.raises(haizen.BadInput, match="leave out timeout"):
            api.deploy("m", "m1.0.mar", timeout=5)
    with server.started(usual=("--dt",)):  # From its snapshot.
        assert wait_until(lambda: server.inference.post("/predictions/m", content="x").text == "2.0")
        for change in (lambda: api.deploy("m", "m1.0.mar"), lambda: api.undeploy("m")):
            with pytest.raises(haizen.HaizenError, match="needs --enable-model-api"):
                change()


def test_either_api_forgets_a_model_that_failed_at_the_start(tmp_path):
    server = TorchServe(tmp_path / "server")
    flags = ("--dt", "--ncs", "--enable-model-api")
    with server.started("--models", "a.mar", "b.mar", usual=flags, until_healthy=False):
        api = haizen.Client(str(server.management.base_url))
        wait_until(lambda: [each["state"] for each in api.endpoints()] == ["failed"] * 2)
        assert server.management.delete("/models/a").is_success
        assert (len(api.endpoints()), server.inference.get("/ping").status_code) == (1, 500)
        api.undeploy("b")
        assert (api.endpoints(), server.inference.get("/ping").status_code) == ([], 200)


def test_they_need_the_management_key_and_a_folder_runs_from_a_snapshot(tmp_path):
    server = TorchServe(tmp_path / "server")
    handler = model(tmp_path, HANDLER.format("old"), "handler.py")
    folder = archive(server.store, "m", handler, "--archive-format", "no-archive")
    with server.started("--models", "m", usual=("--ncs",)):
        keys = json.loads((server.folder / "key_file.json").read_text())
        managing, inferring = (
            {"authorization": f"Bearer {keys[k]['key']}"} for k in ("management", "inference")
        )
        for path in ("/console/state", "/api/v1/endpoints", "/metrics", "/health/ready"):
            assert server.management.get(path, headers=inferring).status_code == 401
        assert server.management.get("/api/v1/endpoints", headers=managing).status_code == 200
        for headers, status in ((managing, 401), (inferring, 200)):
            assert server.management.post("/predict/m", content="x", headers=headers).status_code == status
        assert server.management.get("/console/app.js").status_code == 200
        assert server.inference.get("/api/v1/endpoints", headers=inferring).status_code == 404

        (folder / "handler.py").write_text(HANDLER.format("edited"))
        assert server.management.put("/models/m?min_worker=0&synchronous=true", headers=managing).is_success
        assert server.management.put("/models/m?min_worker=1&synchronous=true", headers=managing).is_success
        assert server.inference.post("/predictions/m", content="x", headers=inferring).text == "old"
