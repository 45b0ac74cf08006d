import contextlib
import importlib.util
import os
import sqlite3

import environment  # noqa: F401
import pytest
from durations import Durations
from filelock import FileLock
from models import tiny_resnet
from support import ROOT, SHARED, need, serve, uv


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out the slowest tests, to end in five minutes"
    )
    parser.addoption("--record-durations", action="store_true", help="update tests/durations.json")


def pytest_configure(config):
    config.pluginmanager.register(Durations())


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """One folder for all the processes of a test run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if hasattr(request.config, "workerinput") else base


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory, shared_folder):
    """Each test process has its own state, and they all share the models that they compile."""
    folder = tmp_path_factory.mktemp("home")
    for each in (folder / "cache", shared_folder / "builds"):
        each.mkdir(0o700, exist_ok=True)
    (folder / "cache/builds").symlink_to(shared_folder / "builds")
    os.environ["HAIZEN_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def leaves_no_record(home):
    """A stored endpoint or key would reach every later server of this process, and fail some other file."""
    yield
    if (state := home / "state/state.db").exists():
        with contextlib.closing(sqlite3.connect(state)) as database, database:
            left = database.execute("DELETE FROM records RETURNING name").fetchall()
        assert not left, "a test that stores records needs a HAIZEN_HOME of its own"


@pytest.fixture(scope="session")
def wheel(shared_folder):
    """The working tree's wheel, which is built once in a run."""
    folder = shared_folder / "wheel"
    with FileLock(shared_folder / "wheel.lock"):
        if not any(folder.glob("*.whl")):
            uv("build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def photos():
    need((SHARED / "data" / "photos").is_dir(), "the photos in ../shared/data are not here")
    return sorted((SHARED / "data" / "photos").glob("*.jpg"))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """A folder with a very small ResNet, as timm saves one."""
    return tiny_resnet(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def photo_server(home, classifier):
    with serve(classifier) as server:
        yield server


@pytest.fixture(scope="session")
def saved_models():
    need((SHARED / "data" / "saved_models").is_dir(), "the SavedModels in ../shared/data are not here")
    need(importlib.util.find_spec("tensorflow"), "tensorflow is not installed")
    return SHARED / "data" / "saved_models"
