"""What a user is told when the hub refuses a repository."""

import json

import pytest
from mock_hub import mock_hub

from haizen.artifacts.locate import locate
from haizen.core.errors import SetupError

TOKEN = "hf_" + "s3cret" * 5
RESTRICTED = "Access to model me/m is restricted. You must have access to it and be authenticated."


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories["me/m"] = {"config.json": {}}
        yield hub


def refusal():
    with pytest.raises(SetupError) as raised:
        locate("hf:me/m").path("config.json")
    return str(raised.value)


def test_a_gated_file_names_the_variable_and_passes_on_the_message(hub):
    hub.refusals["me/m", "config.json"] = (
        401,
        {"X-Error-Code": "GatedRepo", "X-Error-Message": RESTRICTED},
        b"",
    )
    assert refusal() == (
        "hf:me/m is gated on Hugging Face (status 401); accept its terms on its page. No token was sent; "
        f"set HF_TOKEN. The hub says: {RESTRICTED}"
    )


@pytest.mark.parametrize("name", ["", "config.json"], ids=["listing", "file"])
@pytest.mark.parametrize("kind", ["application/json", "text/plain"])
def test_the_message_in_a_body_is_one_short_line_without_the_token(hub, monkeypatch, name, kind):
    message = f"Token {TOKEN}\nmay \x1b[31mnot read it. {'And so on. ' * 500}"
    body = json.dumps({"error": message}) if "json" in kind else message
    hub.refusals["me/m", name] = 403, {"Content-Type": kind}, body.encode()
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        told = refusal()
    assert "A token was sent, from HF_TOKEN" in told
    assert "The hub says: Token [key] may [31mnot read it." in told
    assert told.isprintable() and len(told) < 700 and "s3cret" not in told


def test_a_proxys_page_is_not_passed_on(hub):
    hub.refusals["me/m", ""] = 401, {"Content-Type": "text/html"}, b"<html>Sign in</html>"
    assert refusal().endswith("No token was sent; set HF_TOKEN if the model is private or gated")
