"""What a client sends is what the model gets, on every protocol, and no body is ever the server's fault."""

import base64
import csv
import gzip
import io
import json
import random
import zlib

import numpy as np
import pytest
from bombs import npy_header
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from odd_values import changed
from request_bodies import (
    CSV,
    JSON,
    MODELS,
    MULTIPART,
    ROUTES,
    answered,
    decoded,
    form,
    good_requests,
    graph,
    npy,
    npz,
    route,
    status_of,
    table,
)
from seeded import seeded
from tritonclient.utils import deserialize_bytes_tensor, np_to_triton_dtype, serialize_byte_tensor

from haizen.core.columns import Column
from haizen.core.errors import TooLarge
from haizen.core.tensors import ITEM_BYTES
from haizen.modalities.tensor.nd4j import read_nd4j, write_nd4j
from haizen.protocols.protos import inference, serving
from haizen.protocols.tfserving.common import TYPES
from haizen.serialization.compression import inflated
from haizen.serialization.synset import as_synset, read_synset

GOOD = good_requests()
SHAPES = arrays.array_shapes(max_dims=4, max_side=3)
NUMBERS = arrays.arrays(st.sampled_from(sorted(ITEM_BYTES)), SHAPES)
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1).filter(str.strip)


def dumped(value):
    return json.dumps(value).encode()


def spelled(value):
    """NumPy reads "NaN" and "Infinity" as floats."""
    return np.array(value, object)


def over_json(codec, key, read):
    def ask(model, x):
        return spelled(read(json.loads(answered(model, route(codec, JSON), dumped({key: x.tolist()})).body)))

    return ask


def over_numpy(write):
    def ask(model, x):
        reply = answered(model, route("native", accept="application/x-npz"), write(x))
        return np.load(io.BytesIO(reply.body))["x"]

    return ask


def described(x):
    return {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}


def over_open_inference_json(model, x):
    body = dumped({"inputs": [described(x) | {"data": x.ravel().tolist()}]})
    (output,) = json.loads(answered(model, route("open-inference-rest"), body).body)["outputs"]
    assert output["datatype"] == np_to_triton_dtype(x.dtype)
    return spelled(output["data"]).reshape(output["shape"])


def over_open_inference_binary(model, x):
    given = described(x) | {"parameters": {"binary_data_size": x.nbytes}}
    head = dumped({"inputs": [given], "parameters": {"binary_data_output": True}})
    request = route("open-inference-rest", inference_header_content_length=str(len(head)))
    reply = answered(model, request, head + x.tobytes())
    length = int(dict(reply.headers)[b"inference-header-content-length"])
    return np.frombuffer(reply.body[length:], x.dtype).reshape(
        json.loads(reply.body[:length])["outputs"][0]["shape"]
    )


def over_open_inference_grpc(model, x):
    raw = serialize_byte_tensor(x).item() if x.dtype.hasobject else x.tobytes()
    body = inference.ModelInferRequest(inputs=[described(x)], raw_input_contents=[raw]).SerializeToString()
    reply = inference.ModelInferResponse.FromString(answered(model, route("open-inference-grpc"), body).body)
    (raw,) = reply.raw_output_contents
    flat = deserialize_bytes_tensor(raw) if x.dtype.hasobject else np.frombuffer(raw, x.dtype)
    return flat.reshape(reply.outputs[0].shape)


def over_tensorflow_grpc(model, x, is_packed=False):
    dtype, field = TYPES[x.dtype.name]
    stored = np.dtype(np.uint16 if x.dtype == np.float16 else x.dtype)
    values = {"tensor_content": x.tobytes()} if is_packed else {field: x.view(stored).ravel().tolist()}
    proto = {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in x.shape]}, **values}
    body = serving.PredictRequest(inputs={"x": proto}).SerializeToString()
    output = serving.PredictResponse.FromString(answered(model, route("tfserving-grpc"), body).body).outputs[
        "x"
    ]
    shape = [each.size for each in output.tensor_shape.dim]
    return np.array(getattr(output, field)[:], stored).view(x.dtype).reshape(shape)


def over_konduit(model, x):
    return np.load(io.BytesIO(answered(model, route("konduit", query=b"numpy/numpy"), npy(x)).body))


FOR_NUMBERS = {
    "haizen's inputs": over_json("native", "inputs", lambda reply: reply["outputs"]["x"]),
    "tensorflow's columns": over_json("tfserving-rest", "inputs", lambda reply: reply["outputs"]),
    **{
        f"{codec}'s instances": over_json(codec, "instances", lambda reply: reply["predictions"])
        for codec in ("native", "tfserving-rest", "sagemaker", "vertex-rest", "torchserve")
    },
    ".npy": over_numpy(npy),
    ".npy, big-endian": over_numpy(lambda x: npy(x.astype(x.dtype.newbyteorder(">")))),
    ".npz, in Fortran's order": over_numpy(lambda x: npz(x=np.asfortranarray(x))),
    "open inference json": over_open_inference_json,
    "open inference binary": over_open_inference_binary,
    "open inference grpc": over_open_inference_grpc,
    "tensorflow grpc": over_tensorflow_grpc,
    "tensorflow grpc, packed": lambda model, x: over_tensorflow_grpc(model, x, is_packed=True),
    "konduit": over_konduit,
}


def assert_same(actual, expected, where=""):
    actual = actual.astype(expected.dtype) if actual.dtype.hasobject else actual
    np.testing.assert_array_equal(actual, expected, err_msg=where, strict=True)


@seeded(120)
@given(NUMBERS)
def test_numbers_come_back_exactly_on_every_protocol(x):
    model = graph(x=(x.dtype.name, (None,) * x.ndim))
    for name, ask in FOR_NUMBERS.items():
        assert_same(ask(model, x), x, name)


@seeded(50)
@given(st.lists(st.binary(), min_size=1))
def test_any_bytes_come_back_in_a_tensor_of_strings(items):
    x = np.array(items, object)
    for ask in (over_open_inference_grpc, over_tensorflow_grpc):
        assert ask(MODELS["bytes"], x).tolist() == items
    body = dumped({"instances": [{"b64": base64.b64encode(each).decode()} for each in items]})
    for codec in ("native", "tfserving-rest"):
        rows = json.loads(answered(MODELS["bytes"], route(codec), body).body)["predictions"]
        assert [row.encode() if type(row) is str else base64.b64decode(row["b64"]) for row in rows] == items


@seeded(60)
@given(
    arrays.arrays(
        st.sampled_from(sorted(ITEM_BYTES.keys() - {"uint16", "uint32", "uint64"})),
        arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3),
    )
)
def test_an_nd4j_array_reads_back(x):
    assert_same(read_nd4j(write_nd4j(x)), x)


def as_strings(**columns):
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [len(items)], "contents": {"bytes_contents": items}}
        for name, items in columns.items()
    ]
    return route("open-inference-grpc"), inference.ModelInferRequest(inputs=inputs).SerializeToString()


@seeded(60)
@given(TEXTS)
def test_a_text_model_gets_the_same_text_on_every_protocol(text):
    for request, body in (
        (route("native", "text/plain"), text.encode()),
        (route("native", "text/plain"), text.encode("utf-16")),
        (route("native", "text/plain; charset=utf-16-be"), text.encode("utf-16-be")),
        (route("native", JSON), json.dumps({"text": text}, ensure_ascii=False).encode()),
        (route("native", MULTIPART), form(text=text.encode())),
        (route("konduit", query=b"raw/json"), dumped({"text": text})),
        as_strings(text=[text.encode()]),
        *(
            (route(codec, JSON), dumped({"instances": [text]}))
            for codec in ("native", "tfserving-rest", "sagemaker", "vertex-rest", "torchserve")
        ),
    ):
        is_taken_for_a_mark = body.startswith(b"\xff\xfe") and b"16-be" in request.headers[0][1]
        assert is_taken_for_a_mark or decoded(MODELS["text"], request, body)[0].instances == [text], request


@seeded(60)
@given(st.binary().map(b"\x89PNG".__add__), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]))
def test_an_image_model_gets_the_same_file_on_every_protocol(file, encode):
    in_json = dumped({"instances": [{"b64": encode(file).decode().rstrip("=")}]})
    for request, body in (
        (route("native"), file),
        (route("native"), b"data:image/png;base64," + base64.encodebytes(file)),
        (route("native", MULTIPART), form(("photo", file))),
        (route("konduit", query=b"raw/image"), file),
        as_strings(image=[file]),
        *(
            (route(codec, JSON), in_json)
            for codec in ("native", "tfserving-rest", "sagemaker", "vertex-rest")
        ),
    ):
        assert decoded(MODELS["image"], request, body)[0].instances == [file], request


COLUMNS = Column("size"), Column("count", "integer"), Column("note", "text"), Column("sold", "boolean")
FINITE = st.floats(allow_nan=False, allow_infinity=False)
ROWS = st.lists(st.tuples(st.none() | FINITE, st.integers(), TEXTS, st.booleans()), min_size=1, max_size=4)


@seeded(80)
@given(ROWS, st.sampled_from(",;\t"), st.permutations(range(4)))
def test_a_model_of_rows_gets_the_same_rows_on_every_protocol(rows, delimiter, order):
    names = [COLUMNS[place].name for place in order]
    shuffled = [[row[place] for place in order] for row in rows]
    objects = [dict(zip(names, row, strict=True)) for row in shuffled]
    columns = {name: [each[name] for each in objects] for name in names}
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([names, *shuffled])
    for request, body in (
        (route("native", CSV), file.getvalue().encode()),
        (route("native", MULTIPART), form(("table", file.getvalue().encode("utf-8-sig")))),
        (route("sagemaker", CSV), file.getvalue().encode()),
        (route("sagemaker", "application/jsonlines"), b"\n".join(map(dumped, objects))),
        (route("native"), dumped(rows)),
        (route("tfserving-rest"), dumped({"inputs": columns})),
        (route("konduit", query=b"raw/json"), dumped(objects)),
        as_strings(**{name: [str(each).encode() for each in values] for name, values in columns.items()}),
        *(
            (route(codec), dumped({"instances": objects}))
            for codec in ("native", "tfserving-rest", "vertex-rest")
        ),
    ):
        assert decoded(table(*COLUMNS), request, body)[0].instances == rows, request


@seeded(40)
@given(st.binary(), st.integers(0, 40))
def test_a_body_inflates_up_to_its_limit(body, limit):
    for encoding, compress in ((b"gzip", gzip.compress), (b"deflate", zlib.compress)):
        headers = [(b"content-encoding", encoding)]
        if len(body) <= limit:
            assert inflated(compress(body), headers, limit) == body
        else:
            with pytest.raises(TooLarge):
                inflated(compress(body), headers, limit)


@seeded(40)
@given(st.lists(st.text(), min_size=1))
def test_labels_read_back(labels):
    assert read_synset(as_synset(labels).encode()) == tuple(labels)


def test_the_good_requests_reach_every_model_and_route():
    assert {model for model, _, _ in GOOD} == MODELS.keys()
    assert {name for _, name, _ in GOOD} == ROUTES.keys()


def assert_no_fault(model, name, body):
    status = status_of(model, name, body)
    assert status == 200 or 400 <= status < 500


@seeded(60)
@given(st.binary(), st.sampled_from(sorted(MODELS)))
def test_any_bytes_get_an_answer_or_a_4xx(body, model):
    for name in ROUTES:
        assert_no_fault(model, name, body)


@seeded(60)
@given(arrays.array_shapes(min_dims=0, min_side=0, max_side=3), st.binary(min_size=1, max_size=4))
def test_raw_data_is_taken_only_if_it_fills_its_shape(shape, data):
    given = {"name": "x", "datatype": "UINT8", "shape": shape}
    head = dumped({"inputs": [given | {"parameters": {"binary_data_size": len(data)}}]})
    dims = [{"size": size} for size in shape]
    proto = {"dtype": "DT_UINT8", "tensor_shape": {"dim": dims}, "tensor_content": data}
    inferred = inference.ModelInferRequest(inputs=[given], raw_input_contents=[data])
    for name, body in (
        ("native", npy_header(*shape) + data),
        ("open inference binary", head.ljust(200) + data),
        ("open inference grpc", inferred.SerializeToString()),
        ("tensorflow grpc", serving.PredictRequest(inputs={"x": proto}).SerializeToString()),
    ):
        assert status_of("any shape", name, body) == (200 if np.prod(shape) == len(data) else 400), name


def damaged(body, chance):
    try:
        return dumped(changed(json.loads(body), chance))
    except ValueError:
        at, new = chance.randrange(len(body)), chance.randbytes(chance.randrange(3))
        return body[:at] + new + body[at + chance.choice([len(new), len(new), 0, len(body)]) :]


@seeded(15)
@given(st.integers(0))
def test_a_damaged_request_gets_an_answer_or_a_4xx(seed):
    chance = random.Random(seed)
    for model, name, body in GOOD:
        assert_no_fault(model, name, damaged(body, chance))
