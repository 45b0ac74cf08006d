"""A byte-order mark names a file's encoding, and no other encoding is guessed."""

import lightgbm
import numpy as np
import pytest
import xgboost

from haizen.core.errors import BadInput, SetupError
from haizen.platforms.torchserve.front.properties import read_properties
from haizen.runtime.rows.formats import format_of
from haizen.serialization.text import ascii_start, decode_text

MARKED = ["utf-8-sig", "utf-16", "utf-32"]


@pytest.mark.parametrize("encoding", MARKED)
def test_a_mark_wins_over_the_charset(encoding):
    assert decode_text("café".encode(encoding), "iso-8859-1") == "café"
    assert ascii_start((" " * 5000 + '{"a"').encode(encoding)) == b'{"a"'


@pytest.mark.parametrize("data", [b"a\0bc", "good".encode("utf-16-le"), "café".encode("cp1252")])
def test_without_a_mark_nothing_is_guessed(data):
    with pytest.raises(BadInput, match="expected text"):
        decode_text(data)


@pytest.mark.parametrize("encoding", MARKED)
def test_a_boosters_file_that_an_editor_saved_opens(tmp_path, encoding):
    rows = np.random.default_rng(0).normal(size=(100, 2))
    first = xgboost.train({"nthread": 1}, xgboost.DMatrix(rows, rows[:, 0]), 1)
    second = lightgbm.train({"num_threads": 1, "verbose": -1}, lightgbm.Dataset(rows, rows[:, 0]), 1)
    for text, expected in (
        (first.save_raw("json").decode(), first.inplace_predict(rows)),
        (second.model_to_string(), second.predict(rows)),
    ):
        (path := tmp_path / "model").write_text(text, encoding, newline="\r\n")
        found = format_of(path).open(path).score(list(map(tuple, rows.tolist())))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_only_a_comment_of_a_properties_file_may_be_latin_1(tmp_path):
    (path := tmp_path / "config.properties").write_bytes("# é\nmodel_store=caf\\u00e9\n".encode("latin-1"))
    assert read_properties(path) == {"model_store": "café"}
    path.write_bytes("model_store=café\n".encode("latin-1"))
    with pytest.raises(SetupError, match=r"'model_store' .* save the file as UTF-8"):
        read_properties(path)
