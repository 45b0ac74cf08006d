"""A model's requirements.txt."""

import zipfile

import pytest
from support import error_line, predictions, serve
from torchserve_support import TorchServe, archive

VERSION_OF = "import {0}\ndef predict(text: str):\n    return {0}.__version__\n"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Two versions of one package, so that these tests need no index."""
    folder = tmp_path_factory.mktemp("wheels")
    for version in ("1.0", "2.0"):
        with zipfile.ZipFile(folder / f"pinned-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("pinned.py", f"__version__ = {version!r}")
            about = f"pinned-{version}.dist-info"
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: pinned\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
    return f"--no-index\n--find-links {folder}\n"


def model(folder, requirements, package="pinned", encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / "requirements.txt").write_text(requirements, encoding)
    (folder / "model.py").write_text(VERSION_OF.format(package))
    return folder / "model.py"


def test_conflicting_pins_run_side_by_side_and_are_installed_once(tmp_path, wheels):
    old = model(tmp_path / "old", f"{wheels}pinned==1.0  # held back")
    new = model(tmp_path / "new", f"{wheels}pinned>1\r\n", encoding="utf-16")
    for installs in (2, 0):
        with serve(f"old={old}", f"new={new}") as server:
            assert [server.post("x", f"/predict/{name}").text for name in ("old", "new")] == ["1.0", "2.0"]
            assert server.log.count("installing") == installs


def test_what_the_server_already_has_needs_no_environment(tmp_path):
    with serve(model(tmp_path, "numpy>=1\nhaizen\n", "numpy")) as server:
        assert "installing" not in server.log


def test_a_requirement_that_cannot_be_met_is_named(tmp_path, wheels):
    refusal = error_line("serve", model(tmp_path, f"{wheels}pinned==3.0"), "--port", 0)
    assert "requirements.txt cannot be installed" in refusal
    assert "pinned==3.0" in refusal


@pytest.mark.slow
def test_a_pin_wins_over_the_servers_own_package(tmp_path):
    assert predictions(model(tmp_path, "numpy==1.26.4", "numpy"), "-", input="x") == ["1.26.4"]


def test_an_archives_requirements_are_installed_when_the_config_says_so(tmp_path, wheels):
    server = TorchServe(tmp_path, "install_py_dep_per_model=true")
    (handler := tmp_path / "handler.py").write_text(
        "import pinned\nhandle = lambda data, context: [pinned.__version__]"
    )
    (tmp_path / "requirements.txt").write_text(f"{wheels}pinned==1.0")
    archive(server.store, "pinned", handler, "--requirements-file", tmp_path / "requirements.txt")
    with server.started("--models", "pinned.mar"):
        assert server.do("", "pinned").text == "1.0"
    server.config.write_text(server.addresses)
    with server.started("--models", "pinned.mar", until_healthy=False):
        assert "pinned.mar has requirements, which need install_py_dep_per_model=true" in server.said
