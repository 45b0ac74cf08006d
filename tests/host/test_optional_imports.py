import importlib
import subprocess
import sys

import pytest
from support import library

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


_USES_STATISTICS = """
import sys
from haizen.host.imports import import_lightly
import_lightly("user")
import user
print("scipy.optimize" in sys.modules, user.solve([[2, 1], [1, 2]])[1])
"""


@pytest.mark.parametrize(("more", "is_imported"), [("", False), (", OptimizeResult", True)])
def test_a_deferred_function_is_imported_by_its_first_call(tmp_path, more, is_imported):
    library("scipy")
    (tmp_path / "user.py").write_text(f"from scipy.optimize import linear_sum_assignment as solve{more}")
    printed = subprocess.check_output([sys.executable, "-c", _USES_STATISTICS], cwd=tmp_path, text=True)
    assert printed == f"{is_imported} [1 0]\n"
