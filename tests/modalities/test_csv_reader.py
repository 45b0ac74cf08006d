"""One CSV file gives the same records, or the same refusal, on every route, as samples and in a batch job."""

import json
import re

import pytest
from request_bodies import CSV, MODELS, MULTIPART, decoded, form, route, table

from haizen.artifacts.objects import find_entries
from haizen.compiler.rows.samples import read_samples
from haizen.core.columns import Column
from haizen.core.errors import BadInput, HaizenError
from haizen.core.specs import BatchOptions
from haizen.platforms.sagemaker.worker import media
from haizen.platforms.vertex.common import IN_A_CONTAINER
from haizen.server.jobs.batch.inputs import open_input
from haizen.server.jobs.batch.messages import Order, Start

NAMED = table(Column("a", takes_missing=False), Column("b", takes_missing=False))
UNNAMED = table(*[Column("", takes_missing=False)] * 2)
GRAPH, TEXT = MODELS["floats"], MODELS["text"]
ROUTES = {
    "native": route("native", CSV),
    "sagemaker": route("sagemaker", CSV),
    "torchserve": route("torchserve", CSV),
    "vertex": route("vertex-rest", CSV, method=IN_A_CONTAINER),
}
CLEAN = [[1.5, 2], [3, -4]]


def in_a_job(model, path, **options):
    start = Start(Order(BatchOptions(input=str(path), **options), ""), model.signatures[0], 1, 10**6)
    records = open_input(find_entries(str(path)), start, print).records(0)
    return [json.loads(each.request().body)["instances"][0] for each in records]


def readers_of(model, path):
    """Each gives the records as lists, or raises the first fault."""
    data = path.read_bytes()

    def over(request, body=data):
        found = decoded(model, request, body)[0].instances
        return (
            found[0]["x"].tolist() if model is GRAPH else found if model is TEXT else list(map(list, found))
        )

    readers = {"job": lambda: in_a_job(model, path)}
    if model is GRAPH:
        return readers | {
            "sagemaker": lambda: over(ROUTES["sagemaker"]),
            "input_fn": lambda: media.decode(data, CSV, "float32").tolist(),
        }
    readers |= {name: lambda request=request: over(request) for name, request in ROUTES.items()}
    if model is not TEXT:
        readers["upload"] = lambda: over(route("native", MULTIPART), form(("file", data)))
        readers["samples"] = lambda: list(map(list, read_samples([path], model.signatures[0].columns)))
    return readers


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (path := tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return path

    return save


@pytest.mark.parametrize("repeats", [1, 400])  # A large table of numbers is read in bulk.
@pytest.mark.parametrize(
    ("top", "rows", "bottom"),
    [
        ("", "1.5,2\n3,-4\n", ""),
        ("\n\n", "1.5, 2\r\n3, -4\r\n", "\r\n,\r\n , \r\n,"),
        (",\na,b\r", '"1.5","2"\r+3,-4e0\r', ""),
        ('"a","b"\n', '"1.5","2"\n"3","-4"\n', ""),
        ("A,B,\n", "1.5,2,\n3,-4,\n", ",,\n"),
        ("", "1.5,2,\n3,-4,\n", ""),
        (",a,b\n", "0,1.5,2\n1,3,-4\n", ""),
        (";a;b\n", "0;1,5;2\n1;3,0;-4\n", ""),
        ("", "1,5;2,0\n3,0;-4,0\n", ";\n"),
        ("a\tb\n", "1.5\t2\n3\t-4\n", "\t\n"),
        ("", "1.5|2\n3|-4\n", ""),
        ("a,b\n", '"1,5",2\n3,-4\n', ""),
        ("sep=;\nSales, third quarter\n\na;b\n", "1.5;2\n3;-4\n", ""),
        ("Sales,\n\nBy region,\n,\nIn euros\n\na,b\n", "1.5,2\n3,-4\n", ""),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_records_everywhere(saved, top, rows, bottom, repeats):
    for encoding in ("utf-8", "utf-8-sig", "utf-16") if repeats == 1 else ("utf-8",):
        path = saved(top + rows * repeats + bottom, encoding)
        for model in (NAMED, UNNAMED, GRAPH):
            for name, read in readers_of(model, path).items():
                assert read() == CLEAN * repeats, name


@pytest.mark.parametrize("above", [1, 600])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("3", "it has 1 cells, and the table has 2 columns"),
        ("3;4;5", "it has 3 cells, and the table has 2 columns"),
        ('3;"4', "is not valid CSV"),
        ('"3"x;4', "is not valid CSV"),
        ("3;many", "a number; got 'many'"),
        ("3;1_0", "a number; got '1_0'"),
        ("0,5;1.234", "may mean thousands"),
        ("a;b", "a number; got 'a'"),
    ],
)
def test_a_faulty_line_has_the_same_number_and_cause_everywhere(saved, line, cause, above):
    path = saved("a;b\n" + "1;2\n" * above + f"{line}\n5;6\n")
    for model in (NAMED, UNNAMED, GRAPH):
        for read in readers_of(model, path).values():
            with pytest.raises(HaizenError, match=rf"line {above + 2}\b.*{re.escape(cause)}"):
                read()


@pytest.mark.parametrize(
    ("model", "text", "cause"),
    [
        (NAMED, "\n,\n", "has no row"),
        (NAMED, "a,c\n1,2\n", "no column 'c'|column 'b' is missing"),
        (NAMED, "a,b\n0,1,2\n1,3,4\n", "line 2: it has 3 cells"),
        (UNNAMED, "oops,\n1,2\n3,4\n", "line 1: column 1 takes a number"),
        (GRAPH, "$5,12kg\n1,2\n", "line 1: expected a number"),
        (TEXT, "review\ngood\nbad\n", "line 1: 'review' may be a header or a record"),
        (TEXT, "Tell us about your visit.\nGood\n", "may be a header or a record"),
        (TEXT, "good\nbad\ntext\nfine\n", "may be a header or a record"),
        (TEXT, "id,body\n1,good\n2,bad\n", "takes one text"),
    ],
)
def test_what_is_unclear_is_refused_everywhere(saved, model, text, cause):
    for read in readers_of(model, saved(text)).values():
        with pytest.raises(HaizenError, match=cause):
            read()


def test_texts_keep_their_commas_spaces_and_line_ends_everywhere(saved):
    path = saved('Text\r\ngood, very\r\n"two\r\n\r\nlines"\r\n a; b\r\n12\r\n\r\n')
    for name, read in readers_of(TEXT, path).items():
        assert read() == ["good, very", "two\r\n\r\nlines", " a; b", "12"], name


def test_a_text_that_spells_the_inputs_name_makes_no_titles_of_those_above_it():
    call, _ = decoded(MODELS["bytes"], ROUTES["sagemaker"], b"a,b\nc,x\nd,e\n")
    assert call.instances[0]["x"].tolist() == [[b"a", b"b"], [b"c", b"x"], [b"d", b"e"]]


def test_a_quoted_empty_cell_is_a_record_everywhere(saved):
    for name, read in readers_of(table(Column("a")), saved('a\n1\n""\n2\n""\n \n')).items():
        assert read() == [[1], [None], [2], [None]], name


def test_only_a_job_leaves_out_an_empty_row_since_its_output_shows_each_input(saved, capsys):
    readers = readers_of(NAMED, saved("a,b\n1.5,2\n,\n\n3,-4\n"))
    assert readers.pop("job")() == CLEAN
    assert "its empty rows are left out" in capsys.readouterr().out
    for read in readers.values():
        with pytest.raises(HaizenError, match="line 3: it is empty"):
            read()


def test_a_list_of_texts_has_a_title_only_above_a_header_that_the_user_vouches_for(saved):
    path = saved("My reviews\ntext\ngood\n")
    assert in_a_job(TEXT, path, header=True) == ["good"]
    assert decoded(TEXT, route("native", f"{CSV}; header=present"), path.read_bytes())[0].instances == [
        "good"
    ]
    with pytest.raises(BadInput, match="may be a header"):
        decoded(TEXT, ROUTES["native"], path.read_bytes())
