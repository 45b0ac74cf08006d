"""A web page on another origin, in Chromium."""

import contextlib
import functools
import http.server
import json
import threading

import pytest
from browser import chromium
from managed import managed, model
from support import error_line, succeed

from haizen.core.errors import SetupError
from haizen.server.transport.cors import as_browsers_send_it

MANAGING_KEY = "a-key-that-manages-0123456789"
FETCH = """
    const [url, options, done] = arguments;
    const read = async (reply) =>
        ({status: reply.status, headers: Object.fromEntries(reply.headers), text: await reply.text()});
    fetch(url, options).then(read).then(done, (error) => done(error.name));
"""
WORDS = """
    def predict(x: str):
        yield from x.split()
"""


@contextlib.contextmanager
def a_site(folder):
    pages = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), pages) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_only_a_page_from_an_allowed_origin_predicts_and_none_manages(tmp_path):
    sources = f"twice={model(tmp_path / 'a', '2 * x')}", f"words={model(tmp_path / 'b', WORDS)}"
    env = {"HAIZEN_HOME": str(tmp_path / "home")}
    key = succeed("keys", "create", "web", env=env).stdout.strip()
    with (
        a_site(tmp_path / "a") as ours,
        a_site(tmp_path / "a") as theirs,
        managed(
            tmp_path / "home", *sources, "--allow-origin", f"{ours}/", env={"HAIZEN_API_KEY": MANAGING_KEY}
        ) as server,
        chromium() as page,
    ):

        def fetch(path, body=None, key=key, method="POST"):
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json", "X-Own": "1"}
            options = {"method": method, "headers": headers, "body": body and json.dumps(body)}
            return page.driver.execute_async_script(FETCH, server.url + path, options)

        page.driver.get(ours)
        reply = fetch("/predict/twice", 21)
        assert (reply["status"], json.loads(reply["text"])) == (200, 42)
        assert "x-haizen-version" in reply["headers"]
        assert fetch("/predict/words", "a b c")["text"] == "abc"
        # A page must be able to read why it was refused.
        assert fetch("/predict/twice", 21, key="another")["status"] == 401
        assert fetch("/predict/twice", "many")["status"] in (400, 422)
        assert fetch("/no/such/route", method="GET")["status"] == 404
        refused = fetch("/api/v1/endpoints/twice", key=MANAGING_KEY, method="DELETE")
        assert (refused["status"], "but not manage" in refused["text"]) == (403, True)

        page.driver.get(theirs)
        assert fetch("/predict/twice", 21) == "TypeError"
        server.client.headers["authorization"] = f"Bearer {MANAGING_KEY}"
        assert server.metric("haizen_requests_total", endpoint="twice", status="200") == 1


def test_any_origin_may_predict_under_a_star_while_the_servers_own_pages_still_manage(tmp_path):
    flags = "--allow-origin", "*"
    with managed(
        tmp_path / "home", f"m={model(tmp_path / 'm', 'x')}", *flags, env={"HAIZEN_API_KEY": MANAGING_KEY}
    ) as server:
        reply = server.post(json=1, headers={"origin": "https://any.example"})
        assert (reply.json(), reply.headers["access-control-allow-origin"]) == (1, "https://any.example")
        plain = server.post(json=1)
        assert (plain.headers["vary"], "access-control-allow-origin" in plain.headers) == ("origin", False)
        for origin, status in (("https://any.example", 403), (server.url, 200)):
            headers = {"origin": origin, "authorization": f"Bearer {MANAGING_KEY}"}
            assert server.get("/api/v1/endpoints", headers=headers).status_code == status


def test_no_origin_is_allowed_by_default(photo_server):
    headers = {"origin": "https://app.example", "access-control-request-method": "POST"}
    reply = photo_server.client.options("/predict", headers=headers)
    assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (403, False)
    assert "--allow-origin" in reply.text


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("HTTPS://App.Example.com:443/", "https://app.example.com"),
        ("http://localhost:3000", "http://localhost:3000"),
        ("http://[::1]:80", "http://[::1]"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("chrome-extension://abcdef", "chrome-extension://abcdef"),
    ],
)
def test_an_origin_is_read_as_browsers_send_it(given, sent):
    assert as_browsers_send_it(given) == sent


@pytest.mark.parametrize(
    "given",
    [
        "app.example.com",
        "localhost:3000",
        "https://a.example/page",
        "https://*.example",
        "null",
        "http://a:b",
        "",
    ],
)
def test_what_is_no_origin_is_refused(given):
    with pytest.raises(SetupError, match="--allow-origin takes an origin such as"):
        as_browsers_send_it(given)


def test_the_command_refuses_it_before_it_listens():
    assert "got 'localhost:3000'" in error_line("serve", "--port", 0, "--allow-origin", "localhost:3000")
