"""A large body is read and answered a piece at a time, and gives what a small one would."""

import base64
import io
import json
import tracemalloc

import numpy as np
import pytest
from pictures import saved
from PIL import Image
from request_bodies import CSV, JSON, MODELS, answered, decoded, graph, npy, route, table

from haizen.core.columns import Column
from haizen.core.errors import BadInput, Cancelled
from haizen.modalities.table import number_rows
from haizen.modalities.tensor import instances
from haizen.runtime.codec import codec_named, decode_call, encode_answers
from haizen.runtime.python.predictor import FunctionPredictor
from haizen.serialization import json_arrays, json_bodies, json_writing

_random = np.random.default_rng(0)


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a body of a few kilobytes is read and written as one of 90 MB is."""
    monkeypatch.setattr(json_bodies, "_MANY_VALUES", 10)
    monkeypatch.setattr(json_arrays, "_PIECE_BYTES", 200)
    monkeypatch.setattr(number_rows, "_PIECE_CHARACTERS", 200)
    for module in (json_writing, instances):
        monkeypatch.setattr(module, "VALUES_AT_ONCE", 50)


def inference(array, data):
    datatype = {"float32": "FP32", "int64": "INT64", "bool": "BOOL"}[array.dtype.name]
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": array.shape, "data": data}]}


def requests_for(array):
    listed = array.tolist()
    return [
        ("native", {"inputs": listed}),
        ("native", {"instances": [{"x": row} for row in listed], "parameters": {"ignored": listed}}),
        ("native", {"instances": listed}),
        ("tfserving-rest", {"instances": listed}),
        ("tfserving-rest", {"inputs": {"x": listed}}),
        ("vertex-rest", {"instances": listed}),
        ("vertex-rest", {"instances": listed, "endpoint": "e"}),
        ("sagemaker", listed),
        ("open-inference-rest", inference(array, listed)),
        ("open-inference-rest", inference(array, array.ravel().tolist())),
    ]


def with_gaps(array):
    array.flat[::97], array.flat[5] = np.nan, -np.inf
    return array


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "array",
    [
        with_gaps(_random.normal(size=(3, 2, 90)).astype(np.float32)),
        _random.normal(size=(1, 300)).astype(np.float32),
        _random.integers(-(2**62), 2**62, (200, 1)),
        _random.random((40, 9)) < 0.5,
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_a_tensor_in_pieces_is_the_same_tensor_on_every_route(array, indent, request):
    model = graph(x=(array.dtype.name, None))
    asked = [
        (route(name, JSON), json.dumps(value, indent=indent).encode()) for name, value in requests_for(array)
    ]
    whole = [answered(model, *each).body for each in asked]
    request.getfixturevalue("small_pieces")
    for each, expected in zip(asked, whole, strict=True):
        np.testing.assert_array_equal(decoded(model, *each)[0].instances[0]["x"], array, strict=True)
        assert json.loads(answered(model, *each).body, parse_constant=str) == json.loads(
            expected, parse_constant=str
        )


@pytest.mark.parametrize("first", [None, 1])
@pytest.mark.parametrize("width", [2, 70])
@pytest.mark.usefixtures("small_pieces")
def test_rows_of_several_outputs_are_written_in_pieces(first, width):
    model = graph(x=("int64", (first, width)), text=("object", (first,)))
    given = [{"x": list(range(row, row + width)), "text": f'"a":[{row}]'} for row in range(40)]
    for name in ("native", "tfserving-rest"):
        reply = answered(model, route(name, JSON), json.dumps({"instances": given}).encode())
        assert json.loads(reply.body) == {"predictions": given}


ROW = b"[" + b"1," * 149 + b"1]"


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (b"[%s,%s,[1]]" % (ROW, ROW), "unequal length"),
        (b"[%s,1]" % ROW, "unequal length"),
        (b"[%s,%s,]" % (ROW, ROW), "not valid JSON"),
        (b"[%s %s]" % (ROW, ROW), "not valid JSON"),
        (b"[%s]" % ROW.replace(b"1]", b"1,]"), "not valid JSON"),
        (b"%s,%s" % (ROW, ROW), "not valid JSON"),
        (b"[%s,%s" % (ROW, ROW), "not valid JSON"),
        (ROW.replace(b"1]", b"256]"), "whole numbers from 0 to 255"),
        (ROW.replace(b"1]", b"null]"), "whole numbers from 0 to 255"),
        (b"[" * 40 + ROW + b"]" * 40, "nested more than 32 deep"),
        (b'%s,"inputs":%s' % (ROW, ROW), "given twice"),
    ],
    ids=range(11),
)
@pytest.mark.usefixtures("small_pieces")
def test_a_faulty_tensor_is_refused_in_pieces_too(tensor, message):
    with pytest.raises(BadInput, match=message):
        decoded(MODELS["any shape"], route("native", JSON), b'{"inputs":%s}' % tensor)


@pytest.mark.usefixtures("small_pieces")
def test_only_tensors_are_left_as_text(tmp_path):
    (file := tmp_path / "kinds.py").write_text(
        "import numpy\n"
        "def predict(x: numpy.ndarray, other: dict):\n"
        "    return [x.dtype.name, x.shape, other]\n"
    )
    predictor = FunctionPredictor(str(file), "", "kinds")
    other = {"x": [1] * 100, "text": ":" + str([1] * 100)}
    for value, dtype in ((1, "int64"), (0.5, "float64"), (True, "bool")):
        body = json.dumps({"x": [[value] * 100] * 2, "other": other}).encode()
        call, _ = decoded(predictor.description, route("native", JSON), body)
        assert predictor.predict([call], True) == [[[dtype, (2, 100), other]]]


def test_a_json_tensor_and_its_answer_take_under_ten_times_the_body():
    body = b'{"instances":[%s]}' % b",".join([ROW] * 5000)
    tracemalloc.start()
    try:
        reply = answered(graph(x=("float32", None)), route("tfserving-rest"), body)
        assert tracemalloc.get_traced_memory()[1] < 10 * len(body)
    finally:
        tracemalloc.stop()
    assert reply.body == body.replace(b"1", b"1.0").replace(b"instances", b"predictions") + b"\n"


NUMBERS = table(Column("a"), Column("id", is_used=False), Column("b", takes_missing=False))
MIXED = table(Column("a"), Column("id", "text", ("7",)), Column("b", takes_missing=False))
VALUES = [(None if n % 9 == 0 else a, b) for n, (a, b) in enumerate(_random.normal(size=(200, 2)).tolist())]


def as_csv(line="{a},7,{b}\n", header="", gap=""):
    return header + "".join(line.format(a=gap if a is None else a, b=b) for a, b in VALUES)


@pytest.mark.parametrize(
    "text",
    [
        as_csv(),
        as_csv("{a}, 7, {b}\r\n", gap="NA"),
        as_csv("{a}\t7\t{b}\r", gap="nan"),
        as_csv("0,{b},{a},7\n", header=',"B",a,id\n'),
        as_csv("{a};7;{b};\n").replace(".", ","),
        as_csv('"{a}","7","{b}"\n', gap="#N/A").replace('"0.', '".'),
    ],
    ids=range(6),
)
@pytest.mark.usefixtures("small_pieces")
def test_a_long_csv_gives_each_number_exactly(text):
    for model, middle in ((NUMBERS, None), (MIXED, "7")):
        call, _ = decoded(model, route("native", CSV), text.encode())
        assert list(call.instances) == [(a, middle, b) for a, b in VALUES]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,7,", "column 'b' has no value"),
        ("1e999,7,1", "column 'a' takes a finite number"),
        ("1_0,7,1", "column 'a' takes a number"),
        ('"1,2,3",7,1', "column 'a' takes a number"),
        ("1,7\n1,7,1,1", "it has 2 cells"),
        ("\n1,7,1", "it is empty"),
    ],
)
def test_a_fault_deep_in_a_csv_has_its_line(line, message):
    for model in (NUMBERS, MIXED):
        with pytest.raises(BadInput, match=f"CSV line 201: {message}"):
            decoded(model, route("native", CSV), (as_csv() + line).encode())


@pytest.mark.usefixtures("small_pieces")
def test_a_long_table_gives_the_same_rows_as_json_and_as_an_array():
    listed = [[a, 7, b] for a, b in VALUES]
    bodies = [
        json.dumps(listed).encode(),
        json.dumps({"instances": listed}).encode(),
        npy(np.array(listed, float)),
    ]
    for body in bodies:
        assert list(decoded(NUMBERS, route("native"), body)[0].instances) == [(a, None, b) for a, b in VALUES]
    with pytest.raises(BadInput, match="instance 200: column 'b' has no value"):
        decoded(NUMBERS, route("native"), json.dumps([*listed, [1, 7, None]]).encode())


@pytest.mark.parametrize(
    ("model", "request_", "body"),
    [
        (NUMBERS, route("native", CSV), as_csv()),
        (MIXED, route("native", CSV), as_csv()),
        (MIXED, route("native"), json.dumps([{"a": 1, "id": "7", "b": 2}] * 200)),
        (MODELS["floats"], route("sagemaker", CSV), "1,2\n" * 1000),
        (MODELS["floats"], route("sagemaker", JSON), "[1,2]\n" * 1000),
        (MODELS["floats"], route("native"), json.dumps({"inputs": [[1, 2]] * 1000})),
    ],
    ids=range(6),
)
@pytest.mark.usefixtures("small_pieces")
def test_a_long_body_reports_progress_and_stops_when_its_client_has_left(model, request_, body):
    asked = codec_named(request_.codec), request_._replace(body=body.encode()), model
    with pytest.raises(Cancelled):
        decode_call(*asked, lambda: False)
    call, encode = decode_call(*asked, lambda: True)
    if call.signature.takes == "tensors":
        assert call.instances[0]["x"].tolist() == [[1, 2]] * 1000
        call.is_wanted = lambda: False
        with pytest.raises(Cancelled):
            encode_answers(encode, call, call.instances)


PHOTOS = """
import weakref
import haizen
from PIL import Image

seen = []

def flipped(photo):
    answer = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    seen.extend([weakref.ref(photo), weakref.ref(answer)])
    return {"photo": answer, "alive": sum(each() is not None for each in seen)}

def one(photo: Image.Image):
    return flipped(photo)

@haizen.options(batch_size=2)
def two(photos: list[Image.Image]):
    return list(map(flipped, photos))
"""


@pytest.mark.parametrize(("name", "most"), [("one", 2), ("two", 5)])
def test_a_function_holds_the_pixels_of_one_batch_at_a_time(tmp_path, name, most):
    (file := tmp_path / f"photos_{name}.py").write_text(PHOTOS)
    predictor = FunctionPredictor(str(file), name, name)
    pixels = _random.integers(0, 256, (20, 4, 4, 3), np.uint8)
    files = [{"b64": base64.b64encode(saved(Image.fromarray(each), "PNG")).decode()} for each in pixels]
    call, encode = decoded(predictor.description, route("native"), json.dumps({"instances": files}).encode())
    answers = json.loads(encode(call, *predictor.predict([call], True)).body)["predictions"]
    assert max(each["alive"] for each in answers) <= most
    found = [np.asarray(Image.open(io.BytesIO(base64.b64decode(each["photo"])))) for each in answers]
    np.testing.assert_array_equal(found, pixels[:, :, ::-1])


@pytest.mark.parametrize("count", [1, 1000])
def test_a_signed_na_is_no_missing_value_at_any_size(count):
    model, lines = table(Column("a"), Column("b")), b"a,b\n" + b"NA, NA\n3,\n" * count
    call, _ = decoded(model, route("native", CSV), lines)
    assert list(call.instances) == [(None, None), (3.0, None)] * count
    with pytest.raises(BadInput, match="-NA"):
        decoded(model, route("native", CSV), lines + b"1,-NA\n")


def test_an_array_without_commas_between_its_lines_is_not_json_lines():
    with pytest.raises(BadInput, match="not valid JSON"):
        decoded(MODELS["floats"], route("sagemaker", JSON), b"[[1, 2]\n [3, 4]]")
