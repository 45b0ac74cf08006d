"""Every codec against every kind of model, with no server, and good bodies to start from."""

import base64
import gzip
import io
import json
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow
from pictures import picture, saved
from PIL import Image

from haizen.core.columns import Column
from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import Reply, Request, Target
from haizen.core.predictor import Description, Signature
from haizen.core.settings import MB
from haizen.core.tensors import TensorSpec
from haizen.modalities.tensor.nd4j import write_nd4j
from haizen.platforms.torchserve.worker.rows import read_input
from haizen.protocols.protos import inference, serving, vertex
from haizen.runtime.codec import codec_named
from haizen.runtime.python.arguments import Arguments
from haizen.runtime.python.reader import Reader
from haizen.tasks.common.classes.config import RANKED
from haizen.tasks.common.pairs.classifying import TextClassifier
from haizen.tasks.common.pairs.ranking import Ranker
from haizen.tasks.embed.task import EMBEDDING
from haizen.tasks.zero_shot.task import ZeroShot

JSON, CSV, FORM = "application/json", "text/csv", "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=B"


@dataclass
class Point:
    x: float
    tags: list[str] | None = None


def graph(**inputs):
    """It answers with its inputs. Each is given as its type and its shape."""
    specs = tuple(TensorSpec(name, *form) for name, form in inputs.items())
    return Description((Signature("graph", "tensors", "tensors", specs, specs),))


def table(*columns):
    return Description((Signature("rows", "rows", "value", columns=columns),))


_ARGUMENTS = {}


def function(name, **hints):
    readers = {key: Reader(key, hint, "{name}", {}) for key, hint in hints.items()}
    _ARGUMENTS[name] = Arguments(readers, list(hints)[:1], name)
    parameters = tuple(each.parameter for each in readers.values())
    schemas = {"parameters": {key: each.schema for key, each in readers.items()}}
    return Description((Signature(name, "arguments", "value", parameters=parameters),), schemas=schemas)


MODELS = {
    "floats": graph(x=("float32", (None, 2))),
    "any shape": graph(x=("uint8", None)),
    "two inputs": graph(x=("int64", (None, None)), text=("object", (None,))),
    "bytes": graph(x=("object", None, True)),
    "image": Description((Signature("classify", "image", "classes", schema=RANKED),)),
    "text": Description((Signature("embed", "text", "vector", schema=EMBEDDING),)),
    "reranker": Description((Ranker.signature, TextClassifier.signature)),
    "zero-shot": Description((ZeroShot.signature, TextClassifier.signature)),
    "handler": Description((Signature("handle", "request", "reply"),)),
    "named rows": table(Column("x"), Column("text", "text", ("a", "b"), takes_unseen=False)),
    "unnamed rows": table(Column("", "integer"), Column("", "number", (0.5, 2.0))),
    "rows of text": table(Column("text", "text")),
    "rows of anything": table(),
    "text function": function("words", text=str, x=list[float], loud=bool),
    "array function": function("array", x=np.ndarray),
    "object function": function("point", x=Point),
    "any function": function("anything", x=Any),
    "image function": function("photo", image=Image.Image, x=bytes),
}


def route(codec, content_type="", method="predict", query=None, **headers):
    """A request that lacks only its body."""
    has_a_target = codec not in ("native", "konduit", "torchserve")
    query = Target("m", 1, method, MB).packed() if has_a_target else query or b""
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return Request(b"", [(b"content-type", content_type.encode()), *pairs], query, codec)


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def npz(**arrays):
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def arrow(**columns):
    rows, sink = pyarrow.table(columns), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return bytes(sink.getvalue())


def form(*files, **fields):
    """`files` are pairs of a name and bytes."""
    parts = [(f'name="{name}"; filename="a"', data) for name, data in files]
    parts += [(f'name="{name}"', data) for name, data in fields.items()]
    head = b"--B\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n"
    return b"".join(head % (names.encode(), data) for names, data in parts) + b"--B--\r\n"


def _json(*values):
    return [json.dumps(value).encode() for value in values]


def _messages(kind, *fields):
    return [kind(**each).SerializeToString() for each in fields]


def _proto(dtype, *shape, **values):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **values}


def _input(name, datatype, *shape, **more):
    return {"name": name, "datatype": datatype, "shape": shape, **more}


def _with_binary(head, data):
    return json.dumps(head).encode().ljust(200) + data


_FLOATS, _PNG = np.array([[1, 2], [3, 4]], np.float32), saved(picture(4, 4), "PNG")
_INSTANCES = _json(
    {"instances": [[1, 2], [3, 4.5]]},
    {"instances": [{"x": 1, "text": "a"}], "parameters": {"top_k": 1}},
    {"instances": [{"x": [1], "text": {"b64": "YQ=="}}]},
    {"instances": ["a", {"b64": "YQ=="}]},
)
_VALUES = _INSTANCES + _json(
    {"inputs": {"x": [[1, 2]]}}, {"x": 1, "text": "a"}, {"text": "a"}, {"x": 1, "tags": ["a"]}, [[1, 2]], "a"
)
_TABLES = [b"1,2\n3,4\n", b'x,text\r\n1.5,"a"\r\n,b\r\n', b"sep=;\n1;0,5\n", b"text\na b\n", b"a\nb\n"]
_ARRAYS = [npy(_FLOATS), npy(np.array(["a", "b"])), npz(x=_FLOATS.astype("i8"), text=np.array(["a"]))]
_EXAMPLES = _json({"context": {"text": "a"}, "examples": [{"x": [1.0, 2.0]}]}, {"examples": [{"x": "a"}]})
_INFERENCES = _json(
    {"id": "1", "inputs": [_input("x", "FP32", 1, 2, data=[1, 2])], "outputs": [{"name": "x"}]},
    {"inputs": [_input("x", "INT64", 1, 1, data=[[1]]), _input("text", "BYTES", 1, data=["a"])]},
    {"inputs": [_input("text", "BYTES", 1, data=["a"])], "parameters": {"binary_data_output": True}},
    {
        "inputs": [_input("x", "UINT8", 2, data=[1, 2])],
        "outputs": [{"name": "x", "parameters": {"classification": 1}}],
    },
)
_BINARY = [
    _with_binary({"inputs": [_input(name, kind, *shape, parameters={"binary_data_size": 8})]}, data)
    for name, kind, shape, data in (
        ("x", "FP32", (1, 2), bytes(8)),
        *((name, "BYTES", (1,), struct.pack("<I", 4) + b"abcd") for name in ("text", "image", "body")),
    )
]
_COHERE_EMBEDS = _json(
    {"texts": ["a"]}, {"texts": ["a"], "input_type": "search_query", "embedding_types": ["float", "base64"]}
)
_SIMILARITIES = _json({"inputs": {"source_sentence": "a", "sentences": ["b", "c"]}, "parameters": {}})
_INPUTS = _json(
    {"inputs": "a", "parameters": {}},
    {"inputs": ["a"], "parameters": {"candidate_labels": ["b", "c"], "multi_label": True}},
    {"inputs": [base64.b64encode(_PNG).decode()], "parameters": {"top_k": 1}},
    {"table": {"x": [1, "2"], "text": ["a", None]}},
)
_FEATURES = {"features": {"feature": {"x": {"float_list": {"value": [1, 2]}}}}}

# Each route, and bodies that one model or more answers there.
ROUTES = {
    "native": (route("native"), [*_VALUES, *_ARRAYS, _PNG, b"data:image/png;base64,AAAA"]),
    "native json": (route("native", JSON, query=b"top_k=2", accept="application/x-npz"), _VALUES),
    "native csv": (route("native", CSV), _TABLES),
    "native utf-16": (route("native", "text/plain; charset=utf-16-le"), ["a b".encode("utf-16-le")]),
    "native form": (route("native", FORM), [b"text=a+b&loud=true&x=%5B1%5D"]),
    "native multipart": (
        route("native", MULTIPART),
        [form(("image", _PNG), top_k=b"1"), form(("x", npy(_FLOATS)), text=b'["a"]'), form(("f", b"1,2"))],
    ),
    "torchserve": (route("torchserve", JSON), _VALUES),
    "torchserve form": (route("torchserve", FORM), [b"text=a&x=%5B1%5D"]),
    "torchserve multipart": (route("torchserve", MULTIPART), [form(("data", _PNG), text=b"a")]),
    "tensorflow rest": (route("tfserving-rest"), _VALUES),
    "tensorflow gzip": (
        route("tfserving-rest", content_encoding="gzip"),
        [gzip.compress(_VALUES[0], mtime=0)],
    ),
    "tensorflow classify": (route("tfserving-rest", method="classify"), _EXAMPLES),
    "tensorflow regress": (route("tfserving-rest", method="regress"), _EXAMPLES),
    "tensorflow grpc": (
        route("tfserving-grpc"),
        _messages(
            serving.PredictRequest,
            {"inputs": {"x": _proto("DT_FLOAT", 2, 2, float_val=[1])}, "output_filter": ["x"]},
            {"inputs": {"x": _proto("DT_UINT8", 2, tensor_content=b"ab")}},
            {"inputs": {"x": _proto("DT_HALF", 1, half_val=[1])}},
            {"inputs": {"text": _proto("DT_STRING", 1, string_val=[b"a"])}},
        ),
    ),
    "tensorflow grpc classify": (
        route("tfserving-grpc", method="classify"),
        _messages(serving.ClassificationRequest, {"input": {"example_list": {"examples": [_FEATURES]}}}),
    ),
    "open inference": (route("open-inference-rest"), _INFERENCES),
    "open inference binary": (route("open-inference-rest", inference_header_content_length="200"), _BINARY),
    "open inference grpc": (
        route("open-inference-grpc"),
        _messages(
            inference.ModelInferRequest,
            {"inputs": [_input("x", "FP32", 1, 2, contents={"fp32_contents": [1, 2]})]},
            {"inputs": [_input("x", "UINT8", 2)], "raw_input_contents": [b"ab"], "outputs": [{"name": "x"}]},
            {"inputs": [_input("text", "BYTES", 1, contents={"bytes_contents": [b"a"]})]},
        ),
    ),
    "sagemaker": (route("sagemaker"), [*_VALUES, *_ARRAYS]),
    "sagemaker csv": (route("sagemaker", CSV, accept=CSV), _TABLES),
    "sagemaker lines": (route("sagemaker", "application/jsonlines"), [b"[1, 2]\n[3, 4]\n", b'"a"\n"b"']),
    "vertex rest": (route("vertex-rest"), _INSTANCES),
    "vertex grpc": (
        route("vertex-grpc"),
        _messages(
            vertex.PredictRequest,
            {"instances": [{"list_value": {"values": [{"number_value": 1}, {"number_value": 2}]}}]},
            {"instances": [{"struct_value": {"fields": {"text": {"string_value": "a"}}}}]},
        ),
    ),
    "openai": (
        route("openai", method="embeddings"),
        _json({"model": "m", "input": ["a", "b"], "encoding_format": "base64"}, {"input": "a", "user": "u"}),
    ),
    **{
        f"cohere {path}": (route("cohere", method=path), _COHERE_EMBEDS)
        for path in ("/v1/embed", "/v2/embed")
    },
    "cohere /v1/rerank": (
        route("cohere", method="/v1/rerank"),
        _json({"query": "a", "documents": ["b", {"text": "c"}], "rank_fields": ["text"], "top_n": 1}),
    ),
    "cohere /v2/rerank": (
        route("cohere", method="/v2/rerank"),
        _json({"model": "m", "query": "a", "documents": ["b"], "max_tokens_per_doc": 9}),
    ),
    "tei embed": (route("huggingface", method="embed"), _json({"inputs": ["a"], "dimensions": 2})),
    "tei rerank": (
        route("huggingface", method="rerank"),
        _json({"query": "a", "texts": ["b"], "return_text": True}),
    ),
    "tei predict": (route("huggingface", method="predict"), _json({"inputs": [["a"], ["b", "c"]]})),
    "tei similarity": (route("huggingface", method="similarity"), _SIMILARITIES),
    "inference client": (route("huggingface", method="own task"), [*_INPUTS, *_SIMILARITIES, _PNG]),
    "konduit json": (route("konduit", query=b"raw/json"), _json({"x": [[1, 2]]}, [{"x": 1, "text": "a"}])),
    "konduit numpy": (route("konduit", query=b"nd4j/numpy"), _ARRAYS),
    "konduit nd4j": (route("konduit", query=b"classification/nd4j"), [write_nd4j(_FLOATS)]),
    "konduit files": (
        route("konduit", MULTIPART, query=b"numpy/numpy"),
        [form(("x[0]", npy(_FLOATS)), ("x[1]", npy(_FLOATS)))],
    ),
    "konduit image": (route("konduit", query=b"json/image"), [_PNG]),
    "konduit arrow": (
        route("konduit", query=b"arrow/arrow"),
        [arrow(x=[1.0], text=["a"]), arrow(a=[1], b=[2])],
    ),
}

_ANSWERS = {
    "classes": [{"label": "cat", "index": 0, "score": 1.0}],
    "vector": [0.5, 1.0],
    "reply": Reply(200, [], b"1", JSON.encode()),
    "value": 1.5,
}


def decoded(description, request, body):
    return codec_named(request.codec).decode(request._replace(body=body), description)


def _ranking_of(instance):
    """Ranks only the first document. A real reranker refuses an instance that has none."""
    if not instance.get("documents"):
        raise BadInput("there are no documents")
    return [{"index": 0, "score": 0.5}]


def answered(description, request, body):
    """The reply of a model that cannot fail."""
    call, encode = decoded(description, request, body)
    signature = call.signature
    if signature.takes == "arguments":
        _ARGUMENTS[signature.name].read(call)
    elif signature.takes == "request":
        for each in call.instances:
            read_input(each, decodes=True)
    if signature.gives == "tensors":
        return encode(call, call.instances)
    if signature.gives == "ranking":
        return encode(call, [_ranking_of(each) for each in call.instances])
    answer = _ANSWERS[signature.gives]
    return encode(call, [[answer] * len(each) if type(each) is list else answer for each in call.instances])


def status_of(model, route_name, body):
    """200 or a 4xx. Anything else is raised, and is a fault of ours."""
    request = ROUTES[route_name][0]
    try:
        return answered(MODELS[model], request, body).status
    except HaizenError as error:
        if not 400 <= error.status < 500:
            raise
        assert codec_named(request.codec).encode_error(error).body
        return error.status


def good_requests():
    return [
        (model, name, body)
        for name, (_, bodies) in ROUTES.items()
        for body in bodies
        for model in MODELS
        if status_of(model, name, body) == 200
    ]
