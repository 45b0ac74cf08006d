"""Forms, repeated names and CSV's first and last lines: the model gets what was meant, or nothing."""

from dataclasses import replace
from urllib.parse import urlencode

import pyarrow.ipc
import pytest
from request_bodies import CSV, FORM, JSON, MODELS, MULTIPART, answered, decoded, form, function, route, table

from haizen.core.columns import Column
from haizen.core.errors import BadInput
from haizen.core.predictor import Description
from haizen.platforms.vertex.common import IN_A_CONTAINER

TEXT = "Tom & Jerry: 100% café + fun"
SHOUT = function("shout", text=str)
NUMBERS, TEXTS = table(Column("a"), Column("b")), MODELS["rows of text"]
FORM_ROUTES = {
    "native": route("native", FORM),
    "torchserve": route("torchserve", FORM),
    "sagemaker": route("sagemaker", FORM),
    "vertex": route("vertex-rest", FORM, method=IN_A_CONTAINER),
}


def instances(model, request, body):
    return list(decoded(model, request, body.encode())[0].instances)


@pytest.mark.parametrize("name", FORM_ROUTES)
@pytest.mark.parametrize(
    ("model", "expected"), [(MODELS["text"], TEXT), (SHOUT, {"text": TEXT.encode()}), (TEXTS, (TEXT,))]
)
def test_a_form_that_names_the_input_is_decoded(name, model, expected):
    assert instances(model, FORM_ROUTES[name], urlencode({"text": TEXT})) == [expected]


@pytest.mark.parametrize("text", ["A warm film", TEXT, "E=mc2 is famous", "a+b=c d", "YQ==", "YWI="])
def test_what_curl_calls_a_form_is_taken_as_it_stands(text):
    assert instances(MODELS["text"], FORM_ROUTES["native"], text) == [text]
    assert instances(SHOUT, FORM_ROUTES["native"], text) == [{"text": text.encode()}]


def test_a_form_holds_settings_several_texts_a_photo_or_a_row():
    call, _ = decoded(MODELS["text"], FORM_ROUTES["native"], b"top_k=1&text=a+b&text=c")
    assert (call.instances, call.parameters) == (["a b", "c"], {"top_k": "1"})
    assert instances(MODELS["image"], FORM_ROUTES["native"], "image=%2F9j%2F") == [b"\xff\xd8\xff"]
    assert instances(NUMBERS, FORM_ROUTES["native"], "b=-2e%2B1&a=") == [(None, -20.0)]
    assert instances(MODELS["text"], route("native", "text/plain"), "text=a+b") == ["text=a+b"]


@pytest.mark.parametrize("model", [MODELS["text"], SHOUT, TEXTS])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("review=A+warm+film", "the field 'review'; name the input 'text'"),
        ("text=Tom & Jerry", "an & that begins no field"),
        ("text=a&text_pair=b", "text_pair"),
    ],
)
def test_a_form_that_cannot_be_read_whole_is_refused(model, body, message):
    with pytest.raises(BadInput, match=message):
        answered(model, FORM_ROUTES["native"], body.encode())


@pytest.mark.parametrize("model", ["image", "image function"])
def test_base64_whose_plus_signs_were_not_escaped_is_refused(model):
    with pytest.raises(BadInput, match="how a form reads"):
        instances(MODELS[model], FORM_ROUTES["native"], "image=/9j/AA++++AA")
    assert instances(MODELS[model], FORM_ROUTES["native"], urlencode({"image": "/9j/AA++++AA"}))


INFERENCE = (
    b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2], "data": [3, 4]}]}'
)


@pytest.mark.parametrize(
    ("model", "request_", "body"),
    [
        ("handler", route("torchserve", MULTIPART), form(("photo", b"a"), ("photo", b"b"))),
        ("handler", route("torchserve", FORM), b"a=1&a=2"),
        ("handler", route("torchserve", FORM, query=b"a=1"), b"a=2"),
        ("handler", route("torchserve", JSON), b'{"a": 1, "a": 2}'),
        ("text", route("native", JSON), b'{"text": "a", "text": "b"}'),
        ("text", route("native", JSON), b'{"instances": ["a:b", {"text": "a", "te\\u0078t": "b"}]}'),
        ("text", route("native", query=b"top_k=1&top_k=2"), b"a"),
        ("text", route("native", query=b"top_k=1"), b'{"instances": ["a"], "parameters": {"top_k": 2}}'),
        ("image", route("native", MULTIPART, query=b"top_k=1"), form(("file", b"a"), top_k=b"2")),
        ("text function", route("native", FORM), b"text=a&text=b"),
        ("text function", route("konduit", query=b"raw/json"), b'{"text": "a", "text": "b"}'),
        ("text function", route("tfserving-rest"), b'{"instances": ["a"], "parameters": {"text": "b"}}'),
        ("any function", route("native", MULTIPART), form(x=b'{"a": 1, "a": 2}')),
        ("floats", route("tfserving-rest"), b'{"inputs": {"x": [[1, 2]], "x": [[3, 4]]}}'),
        ("floats", route("vertex-rest"), b'{"instances": [[1, 2]], "instances": [[3, 4]]}'),
        ("floats", route("sagemaker", JSON), b'{"x": [1, 2]}\n{"x": [1, 2], "x": [3, 4]}'),
        ("floats", route("open-inference-rest"), INFERENCE),
        ("named rows", route("sagemaker", "application/jsonlines"), b'{"x": 1, "text": "a", "x": 2}'),
        ("named rows", route("native", FORM), b"x=1&text=a&x=2"),
    ],
)
def test_a_repeated_name_loses_no_value(model, request_, body):
    with pytest.raises(BadInput, match="is given twice"):
        answered(MODELS[model], request_, body)


def test_colons_in_texts_and_settings_that_agree_are_no_repeats():
    body = '{"instances": [{"text": "a: b"}, {"text": "c"}], "parameters": {"top_k": 1}}'
    assert instances(MODELS["text"], route("native", query=b"top_k=1&id=1&id=2"), body) == ["a: b", "c"]


@pytest.mark.parametrize("count", [2, 1000])
@pytest.mark.parametrize("mark", ",;\t")
def test_rows_of_bare_delimiters_around_a_table_are_no_records(count, mark):
    body = ",\r\na,b\r\n" + "1,2\r\n" * (count - 1) + "3,\r\n,\r\n , \r\n,"
    expected = [(1.0, 2.0)] * (count - 1) + [(3.0, None)]
    assert instances(NUMBERS, route("native", CSV), body.replace(",", mark)) == expected


@pytest.mark.parametrize("body", [",\n1,2", "1,2\n,\n3,4", "1,2\n" * 1000 + ",\n3,4"])
def test_such_a_row_is_refused_where_skipping_it_would_shift_the_answers(body):
    with pytest.raises(BadInput, match="write NA"):
        instances(NUMBERS, route("native", CSV), body)
    assert (None, None) in instances(NUMBERS, route("native", CSV), f"\n{body}".replace("\n,\n", "\nNA,NA\n"))


def test_a_graph_gets_no_row_of_bare_commas():
    (batch,) = instances(MODELS["bytes"], route("sagemaker", CSV), "a,b\r\n,\r\n,\r\n")
    assert batch["x"].tolist() == [[b"a", b"b"]]


UNNAMED_TEXTS = table(Column("", "text", ("Oslo", "Rome")), Column("", "text"))


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (TEXTS, "customer_feedback\ngood\nbad"),
        (TEXTS, "What did you think of it?\ngood"),
        (UNNAMED_TEXTS, "city,remark\nOslo,good"),
        (table(Column(""), Column("")), "0,1\n0.5,0.25"),
    ],
)
def test_a_first_line_that_may_be_a_header_is_asked_about(model, body):
    with pytest.raises(BadInput, match="header=absent or header=present"):
        instances(model, route("native", CSV), body)
    lines = body.count("\n") + 1
    assert len(instances(model, route("sagemaker", f"{CSV}; header=absent"), body)) == lines
    assert len(instances(model, route("native", CSV, query=b"header=present"), body)) == lines - 1


def test_the_models_own_names_and_categories_settle_it():
    assert instances(TEXTS, route("native", CSV), "Text\ngood") == [("good",)]
    assert instances(TEXTS, route("native", CSV), "good\n") == [("good",)]
    assert instances(UNNAMED_TEXTS, route("native", CSV), "Oslo,a\nBonn,b") == [("Oslo", "a"), ("Bonn", "b")]


def test_a_text_model_reads_csv_as_a_text_for_each_line():
    assert instances(MODELS["text"], route("sagemaker", CSV), 'text\n"good, yes"\nbad\n') == [
        "good, yes",
        "bad",
    ]
    assert instances(MODELS["text"], route("sagemaker", CSV), "good, yes\n") == ["good, yes\n"]
    assert instances(MODELS["text"], route("sagemaker", CSV), '"a ""b"", c"\n') == ['a "b", c']
    assert instances(MODELS["text"], route("sagemaker", CSV), "text\n[sic]\n") == ["[sic]"]
    assert instances(MODELS["text"], route("native", f"{CSV}; header=absent"), "[sic]\nb") == ["[sic]", "b"]
    with pytest.raises(BadInput, match="'review' may be a header"):
        instances(MODELS["text"], route("native", CSV), "review\ngood")


def test_a_graph_of_strings_is_not_given_its_header():
    for kind, body in ((CSV, "x\na"), (f"{CSV}; header=present", "y\na"), (f"{CSV}; header=absent", "a")):
        (batch,) = instances(MODELS["bytes"], route("sagemaker", kind), body)
        assert batch["x"].tolist() == [b"a"]


def test_konduits_replies_keep_a_column_that_the_first_row_lacks():
    call, encode = decoded(SHOUT, route("konduit", query=b"arrow/json"), b'[{"text": "a"}, {"text": "b"}]')
    reply = encode(call, [{"a": 1}, {"a": 2, "b": 3}])
    assert pyarrow.ipc.open_file(reply.body).read_all().to_pydict() == {"a": [1, 2], "b": [None, 3]}


@pytest.mark.parametrize("name", ["native", "open inference", "vertex", "sagemaker"])
def test_one_of_two_signatures_with_the_same_inputs_is_not_guessed(name):
    (graph,) = MODELS["floats"].signatures
    model = Description((replace(graph, name="a"), replace(graph, name="b")))
    request, body = {
        "native": (route("native"), b"[[1, 2]]"),
        "open inference": (route("open-inference-rest"), INFERENCE.replace(b', "data": [3, 4]', b"")),
        "vertex": (route("vertex-rest"), b'{"instances": [[1, 2]]}'),
        "sagemaker": (route("sagemaker", CSV), b"1,2"),
    }[name]
    with pytest.raises(BadInput, match=": a, b"):
        decoded(model, request, body)
