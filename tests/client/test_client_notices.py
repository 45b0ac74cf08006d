"""`haizen.Client` passes on what the server says beside an answer."""

import pytest
from managed import managed
from models import tiny_text_classifier


def test_a_text_that_was_cut_is_a_warning(tmp_path):
    with managed(tmp_path / "home", tiny_text_classifier(tmp_path / "mood")) as server:
        assert server.api.predict("mood", "good")[0]["label"]
        with pytest.warns(UserWarning, match="mood has the notice x-haizen-truncated"):
            server.api.predict("mood", "good " * 2000)
