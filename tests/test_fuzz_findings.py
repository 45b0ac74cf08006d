"""Input that once raised a stray exception, took minutes or filled the memory."""

import types
import zipfile

import bombs
import numpy as np
import pytest
from request_bodies import CSV, JSON, MODELS, decoded, npy, npz, route

from haizen.artifacts.kinds import is_bundle
from haizen.artifacts.remote import buckets
from haizen.artifacts.unpack import unpack
from haizen.compiler.importers.neo import is_an_archive
from haizen.core.errors import BadInput, HaizenError, SetupError, TooLarge
from haizen.modalities.tensor.numpy_files import read_numpy
from haizen.platforms.sagemaker.worker import media
from haizen.platforms.torchserve.archive import MANIFEST, open_archive, read_yaml
from haizen.platforms.torchserve.front.properties import read_properties
from haizen.protocols.tfserving.front.config import read_config
from haizen.runtime.bundles.archive import manifest_in
from haizen.runtime.bundles.manifest import parse_manifest
from haizen.serialization.bounds import check_as_lists, check_csv
from haizen.serialization.forms import form_fields
from haizen.serialization.synset import read_synset
from haizen.serialization.yaml_text import parse_yaml

# Each of the slow ones took from minutes to years.
pytestmark = pytest.mark.timeout(30)


def test_a_line_that_ends_in_a_million_delimiters():
    call, _ = decoded(MODELS["unnamed rows"], route("native", CSV), b"1,2" + b"," * 1_000_000)
    assert call.instances == [(1, 2.0)]


def test_a_long_run_of_digits_that_is_no_number():
    with pytest.raises(BadInput, match="takes a number"):
        decoded(MODELS["unnamed rows"], route("native", CSV), b"1,2\n1," + b"1" * 130_000 + b"x")


def test_labels_after_a_line_of_hashes():
    assert read_synset(b"# " * 100 + b"\ncat") == ("# " * 99 + "#", "cat")
    assert read_synset(b"# " * 100 + b"\r\n\r\n# more\r['cat']") == ("cat",)


def test_too_long_a_list_of_labels():
    with pytest.raises(BadInput, match="too many for a list of labels"):
        read_synset(bytes(20_000_001))


@pytest.mark.parametrize("charset", ["punycode", "IDNA", "unicode_escape", "utf-7"])
def test_pythons_own_codecs_are_no_charsets(charset):
    with pytest.raises(BadInput, match="is unknown; use UTF-8"):
        decoded(MODELS["text"], route("native", f"text/plain; charset={charset}"), b"a-a")


def test_one_long_string_does_not_widen_all_the_others():
    assert media.decode('["long", "a"]', JSON).tolist() == ["long", "a"]
    with pytest.raises(TooLarge, match="more than 1000 MB"):
        media.decode('["%s"%s]' % ("a" * 10**6, ', "a"' * 10**5), JSON)  # noqa: UP031
    with pytest.raises(TooLarge, match="more than 1000 MB"):
        media.decode("a" * 10**5 + "\na" * 10**4, CSV)


@pytest.mark.parametrize(
    ("model", "sent", "body", "instances"),
    [
        ("text", route("native", JSON), rb'{"text": "cut \ud83d"}', ["cut \ufffd"]),
        ("rows of text", route("native"), rb'{"text": "\\\uD800\ud800\udc00"}', [("\\\ufffd\U00010000",)]),
        ("text", route("sagemaker", "application/jsonlines"), rb'"a" "\udc00"', ["a", "\ufffd"]),
    ],
)
def test_half_a_character_in_json_becomes_the_replacement_character(model, sent, body, instances):
    assert decoded(MODELS[model], sent, body)[0].instances == instances


def test_half_a_character_in_utf8():
    with pytest.raises(BadInput, match="not valid JSON"):
        decoded(MODELS["floats"], route("native"), b'["\xed\xa0\x80"]')


def test_what_is_large_but_ordinary_is_within_the_bounds(tmp_path):
    table = ("0," * 783 + "0\n") * 13_000
    check_csv(table, ",", 784)
    with pytest.raises(TooLarge, match="cells"):
        check_csv(table, ",", 4)
    check_as_lists("a 4K frame", (1, 2160, 3840, 3))
    assert len(form_fields(b"&".join([b"x=1"] * 1500))) == 1500
    assert parse_yaml(b"a: 1\n#" + b"#" * 10_000_001, "model.yaml", is_a_model=True) == {"a": 1}
    for method in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with zipfile.ZipFile(tmp_path / "m.mar", "w", method) as archive:
            archive.writestr("handler.py", "code")
        unpack(tmp_path / "m.mar", tmp_path / str(method), "m.mar")
        assert (tmp_path / str(method) / "handler.py").read_text() == "code"


def test_a_whole_pair_and_a_backslash_are_not_that():
    call, _ = decoded(MODELS["rows of text"], route("native"), rb'{"text": "\ud83d\ude00 \\ud800"}')
    assert call.instances == [("\U0001f600 \\ud800",)]


@pytest.mark.parametrize("code", [0xD800, 0x110000])
@pytest.mark.parametrize("dtype", ["<U1", ">U1", [("a", "<U1")]], ids=str)
def test_numbers_that_are_no_characters_in_a_numpy_file(code, dtype):
    def body(code):
        return npy(np.array([code], ">u4" if dtype == ">U1" else "<u4").view(dtype))

    assert read_numpy(body(0x1F600)).astype("U1").tolist() == ["\U0001f600"]
    with pytest.raises(BadInput, match="no characters"):
        read_numpy(body(code))


def test_an_array_for_a_parameter_that_has_fields():
    request, body = route("konduit", query=b"raw/numpy"), npy(np.ones(2))
    assert decoded(MODELS["any function"], request, body)[0].instances[0]["x"].tolist() == [1, 1]
    with pytest.raises(BadInput, match="takes an object, and got an array"):
        decoded(MODELS["object function"], request, body)


def test_an_npz_file_with_one_name_twice():
    body = npz(x=np.ones((1, 2)), y=np.zeros((1, 2))).replace(b"y.npy", b"x.npy")
    with pytest.raises(BadInput, match="gives an array twice"):
        decoded(MODELS["floats"], route("native"), body)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: !!bool maybe", "line 1: this is not a valid bool"),
        ("a: 1\nb: !!int ''", "line 2: this is not a valid int"),
        ("a: !!timestamp now", "not a valid timestamp"),
        ("a: 2020-13-01", "not a valid timestamp; put text in quotes"),
        ("a: !!set b", "expected a mapping"),
        ('a: "\\UFFFFFFFF"', "line 1"),
        ('a: 1\n"\\ud800": 2', "line 2 has half of a surrogate pair"),
        ("a: &a {<<: *a}", "nested too deeply"),
        (bombs.ALIASES, "aliases expand"),
        (f"a: &a {'a' * 100_000}\nb: [{'*a, ' * 300}]", "aliases expand"),
    ],
    ids=lambda value: value[:20],
)
def test_both_readers_of_yaml_name_the_fault(tmp_path, text, cause):
    (path := tmp_path / "a.yaml").write_text(text)
    for read in (lambda: parse_yaml(text.encode(), path.name), lambda: read_yaml(path, path.name)):
        with pytest.raises(HaizenError, match=cause):
            read()


def test_a_file_of_settings_is_never_read_in_part(tmp_path):
    (path := tmp_path / MANIFEST).parent.mkdir()
    path.write_bytes(b"model_config_list {}".ljust(10_000_001))
    for read in (
        lambda: read_config(str(path)),
        lambda: read_properties(path),
        lambda: read_yaml(path, path.name),
        lambda: open_archive(tmp_path, tmp_path / "unused", "m.mar"),
    ):
        with pytest.raises(SetupError, match="over the limit of 10 MB"):
            read()


def test_half_a_character_in_config_properties(tmp_path):
    (path := tmp_path / "config.properties").write_text(r"model_store=\ud83d\ude00")
    assert read_properties(path) == {"model_store": "\U0001f600"}
    path.write_text(r"model_store=\ud83d")
    with pytest.raises(SetupError, match="'model_store' has half of a surrogate pair"):
        read_properties(path)


def test_ordinary_aliases_still_work():
    assert parse_yaml(b"a: &a {x: 1}\nb: {<<: *a, y: *a}", "a.yaml")["b"] == {"x": 1, "y": {"x": 1}}


def test_yaml_reads_an_emoji_as_json_spells_it():
    assert parse_yaml(rb'{"a": "\ud83d\ude00"}', "a.yaml") == {"a": "\U0001f600"}


@pytest.mark.parametrize(
    "rest", [b'"haizen": "\xff"}', b'"other": ' + b"[" * 100_000], ids=["bytes", "depth"]
)
def test_a_damaged_manifest_is_called_corrupt(rest):
    with pytest.raises(SetupError, match="is corrupt"):
        parse_manifest(b'{"format": 1, ' + rest, "m.haizen")


def test_a_zip_whose_names_are_not_the_utf_8_that_they_claim(tmp_path):
    (path := tmp_path / "m.zip").write_bytes(bombs.zipped({"é": ""}).replace("é".encode(), b"\xff\xff"))
    assert not is_bundle(path)
    assert not is_an_archive(path)
    with pytest.raises(SetupError, match="is corrupt"):
        unpack(path, tmp_path / "unpacked", path.name)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (bombs.bzip2_member("manifest.json"), "neither stored nor deflated"),
        (bombs.zip_declaring("manifest.json", 50_000_001), "more than 50 MB"),
        (bombs.zipped({"manifest.json": "{}"})[4:], "starts before the file does"),
    ],
    ids=["bzip2", "size", "offset"],
)
def test_a_bundle_is_opened_as_any_other_zip(tmp_path, data, cause):
    (path := tmp_path / "m.haizen").write_bytes(data)
    with pytest.raises(SetupError, match=cause):
        manifest_in(path, path.name)


def test_a_prefix_with_too_many_objects(monkeypatch):
    def endless(address):
        return (types.SimpleNamespace(key=f"m/{number}") for number in range(10**9))

    monkeypatch.setattr(
        buckets, "service_of", lambda source: types.SimpleNamespace(under=endless, settings=tuple)
    )
    with pytest.raises(SetupError, match="more than 100,000 objects"):
        buckets.listing("s3://bucket/m/")
