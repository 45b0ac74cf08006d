"""A version that would refuse today's requests gets no traffic unless it is forced to."""

import dataclasses
import itertools
import sys

import pytest
from managed import ask, managed, model, weights

import haizen
from haizen.core.columns import Column
from haizen.core.predictor import Description, Signature
from haizen.core.tensors import TensorSpec
from haizen.runtime.python.predictor import FunctionPredictor
from haizen.server.control.compatibility import first_conflict

PREAMBLE = """
import dataclasses, typing, numpy, PIL.Image
def record(**fields):
    return dataclasses.make_dataclass("Record", fields.items())
"""
PHOTOS, HANDLER = Signature("s", "image", "classes"), Signature("s", "request", "reply")
COLOUR = Column("colour", "text", ("red", "blue"), takes_unseen=False)
_numbers = itertools.count()


def tensors(*shape, name="x", dtype="float32", output="y"):
    return Signature(
        "s", "tensors", "tensors", (TensorSpec(name, dtype, shape),), (TensorSpec(output, dtype, None),)
    )


def rows(*columns):
    return Signature(
        "s", "rows", "value", columns=tuple(Column(c) if isinstance(c, str) else c for c in columns)
    )


def described(folder, takes):
    """Text is the parameters of a function."""
    if isinstance(takes, Signature):
        return Description((takes,))
    file = model(folder, f"{PREAMBLE}def predict({takes}): ...", f"takes_{next(_numbers)}.py")
    return FunctionPredictor(str(file), "predict", "m").description


@pytest.mark.parametrize(
    ("old", "new", "conflict"),
    [
        (PHOTOS, tensors(None, 3, 8, 8), "takes bare tensors, where clients now send photos"),
        (PHOTOS, Signature("s", "text", "vector"), "takes text, where clients now send photos"),
        (PHOTOS, "x: float", "takes JSON for its parameter 'x', where clients now send photos"),
        (PHOTOS, "photo: PIL.Image.Image, size: int", "needs 'size' too"),
        (PHOTOS, "photo: PIL.Image.Image, size: int = 3", None),
        (PHOTOS, "body: bytes", None),
        (PHOTOS, Signature("s", "image", "boxes"), None),
        (HANDLER, PHOTOS, None),
        (tensors(None, 4), tensors(None, 5), "takes 'x' (float32 [?, 5]), and not 'x' (float32 [?, 4])"),
        (tensors(None, 4), tensors(1, 4), "takes 'x' (float32 [1, 4]), and not 'x' (float32 [?, 4])"),
        (tensors(4), tensors(4, dtype="int64"), "takes 'x' (int64 [4]), and not 'x' (float32 [4])"),
        (tensors(4), tensors(4, name="z"), "has no input 'x'"),
        (tensors(4), tensors(4, output="z"), "has no output 'y'"),
        (tensors(1, 4), tensors(None, None), None),
        (rows("a", "b"), rows("a", "b", "c"), "needs the column 'c'"),
        (
            rows("a", "b"),
            rows("b", "a"),
            "has its columns in another order, so a row without names would be misread",
        ),
        (rows("", ""), rows("", "", ""), "takes rows of 3 values, and not of 2"),
        (rows("", ""), rows("a", "b"), None),
        (rows("colour"), rows(COLOUR), "takes text for column 'colour', and not number"),
        (
            rows(COLOUR),
            rows(dataclasses.replace(COLOUR, categories=("red",))),
            "does not take 'blue' for column 'colour'",
        ),
        (rows("", ""), tensors(None, 2), None),
        (rows("a", "b"), tensors(None, 2), "takes a bare tensor, and not columns by name"),
        (tensors(None, 3), rows("a", "b"), "takes rows of 2 values, and not of 3"),
        ("x: int", "x: float | None, y: str = ''", None),
        ("x", "x: float", None),
        ("x: list[float]", "x: numpy.ndarray", None),
        ("x: float", "x: int", "takes integer for 'x', and not number"),
        ("x: float", "y: float", "has no parameter 'x'"),
        ("x: int, y: int = 1", "x: int, y: int", "needs the parameter 'y'"),
        ("x: int, y: int", "y: int, x: int", "takes a bare body as 'y', and not as 'x'"),
        ("x: list[str]", "x: list[int]", "takes integer for 'x[]', and not string"),
        ("x: typing.Literal['a', 'b']", "x: typing.Literal['a']", "does not take 'b' for 'x'"),
        ("x: record(a=int)", "x: record(a=int, b=int)", "needs the field 'b' in 'x'"),
        ("x: record(a=int)", "x: record(a=str) | None", "takes string for 'x.a', and not integer"),
    ],
)
def test_what_conflicts(tmp_path, monkeypatch, old, new, conflict):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before, after = described(tmp_path, old), described(tmp_path, new)
    assert first_conflict(before, after) == conflict
    assert first_conflict(after, after) is None


def test_every_way_to_give_it_traffic_is_refused_until_forced(tmp_path):
    numbers = model(tmp_path / "a", "2 * x")
    photos = model(tmp_path / "b", "import PIL.Image\ndef predict(x: PIL.Image.Image):\n    return x.size")
    (config := tmp_path / "haizen.yaml").write_text("endpoints: {m: {source: b/model.py}}")
    with managed(tmp_path / "home", f"m={numbers}") as server:
        api = server.api
        assert "version 2 of m takes photos, where clients now send JSON" in server.refusal(
            "deploy", "m", photos
        )
        api.deploy("m", photos, weight=0)
        for change in (
            lambda: api.traffic("m", {1: 99, 2: 1}),
            lambda: api.deploy("m", photos, weight=10, rollback_on_errors=5),
            lambda: api.apply(config),
        ):
            with pytest.raises(haizen.HaizenError, match="--force") as refused:
                change()
            assert (refused.value.status, ask(server, "m")) == (409, (1, 2))
        assert weights(server.json("traffic", "m", "1=50", "2=50", "--force")) == {1: 50, 2: 50}
        assert weights(api.traffic("m", {1: 100})) == {1: 100}
        assert list(map(weights, server.json("deploy", "--config", config, "--force"))) == [{2: 100}]
        assert weights(api.rollback("m")) == {1: 100}
        assert weights(server.json("deploy", "m", photos, "--force")) == {3: 100}
