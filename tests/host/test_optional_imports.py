import importlib
import sys

import pytest

from haizen.host.imports import as_if_missing


def test_a_module_is_missing_only_inside_the_block(tmp_path, monkeypatch):
    (tmp_path / "heavy_and_optional.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError), as_if_missing("heavy_and_optional"):
        importlib.import_module("heavy_and_optional")
    module = importlib.import_module("heavy_and_optional")
    with as_if_missing("heavy_and_optional"):
        assert importlib.import_module("heavy_and_optional") is module
    assert sys.modules.pop("heavy_and_optional") is module
