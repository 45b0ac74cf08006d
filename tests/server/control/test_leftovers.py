"""Temporary files end with the version that needed them."""

import pytest
from managed import managed, model
from support import wait_until
from torchserve_support import archive

from haizen.core.errors import HaizenError


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leftovers")
    (temporary := folder / "tmp").mkdir()
    with managed(folder / "home", env={"TMPDIR": str(temporary)}) as server:
        server.unpacked = lambda: [each.name for each in temporary.rglob("*.py")]
        server.expects_tracebacks = True
        yield server


def test_an_unpacked_archive_ends_with_its_version(server, tmp_path):
    good = model(tmp_path, "def handle(data, context): return data and ['ok']", "good.py")
    bad = model(tmp_path, "def handle(data, context): raise ValueError", "bad.py")
    made = archive(tmp_path / "store", "good", good)
    for _ in range(2):
        server.api.deploy("handler", made)
    with pytest.raises(HaizenError, match="cannot start"):
        server.api.deploy("handler", archive(tmp_path / "store", "bad", bad))
    wait_until(lambda: server.unpacked() == ["good.py"])
    assert server.post("x", "/predict/handler").text == "ok"
    server.api.undeploy("handler")
    assert server.unpacked() == []
