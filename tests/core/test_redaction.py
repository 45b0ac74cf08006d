"""Signed URLs and passwords reach no error, log or list."""

import pytest
from aws_support import pack
from managed import managed
from stores import store_server
from support import haizen

from haizen.core.errors import SetupError, one_line
from haizen.core.redaction import text_without_url_secrets
from haizen.host.log import log


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://h/m.mar?sig=SECRET: not a zip", "https://h/m.mar?[key]: not a zip"),
        ("got 'https://me:SEC#RET@h/a?SECRET'.", "got 'https://h/a?[key]'."),
        ('{"a": "https://SECRET@h/x", "b": 1}', '{"a": "https://h/x", "b": 1}'),
        ("postgresql://me:SEC/RET@db:5432/x (refused)", "postgresql://db:5432/x (refused)"),
        ("['https://a/m','https://me:SECRET@b/m']", "['https://a/m','https://b/m']"),
        ("s3://b/m?X-Amz-Signature=SECRET", "s3://b/m?[key]"),
        ("with url: /m?a=1&X-Goog-Signature=SECRET (x)", "with url: /m?a=1&X-Goog-Signature=[key] (x)"),
        (
            "POST /models?url=https%3A%2F%2Fme%3ASECRET%40h%2Fm.mar%3Fse%3DSECRET&batch_size=2 HTTP/1.1",
            "POST /models?url=https%3A%2F%2Fh%2Fm.mar%3F[key]&batch_size=2 HTTP/1.1",
        ),
    ],
)
def test_any_error_or_message_hides_them(text, shown, capsys):
    log.info(text)
    assert capsys.readouterr().err == f"haizen: {shown}\n"
    assert text_without_url_secrets(shown) == shown
    assert str(SetupError(text)) == one_line(ValueError(text)) == shown


def test_a_long_one_is_hidden_before_it_is_cut():
    assert one_line(ValueError(f"bad: https://h/m?a={'1' * 400}&b=SECRET")) == "bad: https://h/m?[key]"


@pytest.mark.parametrize(
    "text", ["s3://b/in/a?.jpg", "is it http://h:80/m@2?", "postgresql://USER:PASSWORD@HOST/DB", "/x?top_k=1"]
)
def test_what_holds_no_secret_stays(text):
    assert text_without_url_secrets(text) == text


def test_a_signed_source_shows_nowhere(tmp_path):
    with store_server() as store, managed(tmp_path / "home") as server:
        store.objects = {"m.mar": b"<html>Please sign in</html>"}
        handler = {"code/inference.py": "def model_fn(folder): ...\ndef transform_fn(*request): ...\n"}
        store.objects["m.tar.gz"] = pack(tmp_path / "m.tar.gz", handler).read_bytes()
        bad, good = (f"{store.env['AWS_ENDPOINT_URL']}/models/{name}?sig=SECRET" for name in store.objects)
        said = [server.refusal("deploy", f"e={bad}"), server.run("deploy", f"e={good}", "--json")]
        job = server.api.start_job({"source": bad}, tmp_path / "m.tar.gz", tmp_path / "out.jsonl")
        assert "m.mar" in server.api.wait_for_job(job["id"])["error"]
        said += [server.run(*words) for words in (("jobs", "--json"), ("list",), ("logs", "e"))]
        said += [haizen("list", bad).stderr, server.log]
    assert "m.mar" in said[0]
    assert [each for each in said if "SECRET" in each] == []
