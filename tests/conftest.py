import importlib.util
import os
from collections import Counter

import environment  # noqa: F401
import pytest
from models import tiny_resnet
from support import SHARED, need, serve


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the test processes end together."""
    quick = Counter(item.path for item in items if not item.get_closest_marker("slow"))
    total = Counter(item.path for item in items)
    items.sort(key=lambda item: quick[item.path] / total[item.path])


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    os.environ["HAIZEN_HOME"] = str(folder)
    return folder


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
