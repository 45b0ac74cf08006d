"""`haizen.Client`: what the commands do, from Python."""

import json
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from haizen.artifacts.relative import located
from haizen.client.config import read_declarations
from haizen.client.connection import Connection, failure_message
from haizen.core import strict
from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import JSON_TYPE, Headers, Result, header, notices_in
from haizen.core.queries import as_query
from haizen.core.setting_fields import with_keywords_of
from haizen.core.specs import NewVersion, checked_name

Json = dict[str, Any]
StrPath = str | os.PathLike[str]
_POLL_SECONDS = 0.2


class Client:
    """A client of a running haizen server.

    Each call returns the server's JSON, or raises a `HaizenError` that has a `status` and a `code`.

    `url` defaults to HAIZEN_SERVER, or else to the server that you run on this machine. `key` defaults to
    HAIZEN_API_KEY, or else to that local server's own key. Versions are named by number or alias, and shares
    of traffic are percentages.
    """

    def __init__(self, url: str | None = None, *, key: str | None = None, ca_file: str | None = None) -> None:
        self._connection = Connection(url, key, ca_file)
        self.url = self._connection.url

    def _send(self, method: str, path: str, body: bytes, headers: Headers) -> Result:
        try:
            # A deploy compiles, which may take any time.
            result = self._connection.send(method, self._connection.path + path, body, headers, None)
        finally:
            self._connection.close()  # The server may close an idle connection just as the next call uses it.
        if result.status < 300:
            return result
        error = (BadInput if result.status == BadInput.status else HaizenError)(failure_message(result))
        error.status = result.status
        if result.body.startswith(b'{"error": {"code": "'):
            error.code = json.loads(result.body)["error"]["code"]
        raise error

    def _call(self, method: str, path: str, value: Json | None = None) -> Any:
        body = (
            b"" if value is None else json.dumps({k: v for k, v in value.items() if v is not None}).encode()
        )
        return json.loads(self._send(method, f"/api/v1/{path}", body, [JSON_TYPE]).body)

    def _on(self, method: str, name: str, path: str = "", value: Json | None = None) -> Json:
        return dict(self._call(method, f"endpoints/{checked_name(name)}{path}", value))

    def predict(self, name: str, input: Any, **parameters: Any) -> Any:
        """Returns the model's answer as a JSON value, or as bytes if the reply is not JSON.

        `input` is a file's bytes, a `pathlib.Path` or a JSON value. A parameter that is None is left out. A
        notice from the server, such as that a text was cut, becomes a Python warning.
        """
        is_a_file = isinstance(input, bytes | Path)
        body = (
            input.read_bytes()
            if isinstance(input, Path)
            else input
            if is_a_file
            else json.dumps(input).encode()
        )
        kind = (b"content-type", b"application/octet-stream") if is_a_file else JSON_TYPE
        query = as_query({key: value for key, value in parameters.items() if value is not None})
        result = self._send("POST", f"/predict/{checked_name(name)}?{query}", body, [kind])
        for key, notice in notices_in(result.headers):
            warnings.warn(
                f"the answer of {name} has the notice {key.decode()}: {notice.decode()}", stacklevel=2
            )
        is_json = header(result.headers, b"content-type").startswith(JSON_TYPE[1])
        return json.loads(result.body) if is_json else result.body

    def deploy(self, name: str, source: StrPath, *, force: bool = False, **settings: Any) -> Json:
        """Adds a version, and returns once it is warm. `settings` are those of a version in haizen.yaml.

        With `force`, here and in `apply` and `traffic`, a version gets traffic even if it would refuse
        requests that the endpoint takes today.
        """
        requested = located({"source": source, **settings}, Path.cwd())
        return self._on("POST", name, "/versions", requested | {"force": force or None})

    # This signature lets help() and a notebook's completion list the settings.
    deploy.__signature__ = with_keywords_of(deploy, NewVersion)  # type: ignore[attr-defined]

    def apply(self, config: StrPath, *, force: bool = False) -> list[Json]:
        """Creates or changes each endpoint of a haizen.yaml to match that file."""
        return [
            self._on("PUT", name, "", strict.plain(each) | {"force": force or None})
            for name, each in read_declarations(config).items()
        ]

    def endpoints(self) -> list[Json]:
        return list(self._call("GET", "endpoints")["endpoints"])

    def endpoint(self, name: str) -> Json:
        return self._on("GET", name)

    def traffic(
        self,
        name: str,
        weights: Mapping[int | str, float] | None = None,
        *,
        sticky: str | None = None,
        shadow: Mapping[int | str, float] | None = None,
        force: bool = False,
    ) -> Json:
        """Changes an endpoint's traffic. An argument that is left out keeps its present value.

        An empty `sticky` or `shadow` turns that feature off.
        """
        given = {"weights": weights, "shadow": shadow}
        shares = {key: dict(value) for key, value in given.items() if value is not None}
        return self._on("POST", name, "/traffic", {**shares, "sticky": sticky, "force": force or None})

    def rollback(self, name: str, to: int | str | None = None) -> Json:
        return self._on("POST", name, "/rollback", {"to": to})

    def undeploy(self, name: str, version: int | str | None = None) -> Json:
        path = "" if version is None else f"/versions/{checked_name(str(version), 'a version')}"
        return self._on("DELETE", name, path)

    def logs(self, name: str, *, lines: int = 100, after: int = 0) -> list[Json]:
        return list(self._on("GET", name, f"/logs?{urlencode({'lines': lines, 'after': after})}")["lines"])

    def create_key(
        self,
        name: str,
        *,
        manage: bool = False,
        endpoints: Sequence[str] = (),
        expires_in: float | None = None,
        rate: float | None = None,
    ) -> Json:
        """Creates a key. The server shows the secret in this reply and never again."""
        requested = {
            "name": name,
            "manage": manage,
            "endpoints": endpoints,
            "expires_in": expires_in,
            "rate": rate,
        }
        return dict(self._call("POST", "keys", requested))

    def keys(self) -> list[Json]:
        return list(self._call("GET", "keys")["keys"])

    def revoke_key(self, name: str) -> Json:
        return dict(self._call("DELETE", f"keys/{checked_name(name, 'a key')}"))

    def start_job(
        self,
        model: str | Mapping[str, Any],
        input: StrPath,
        output: StrPath,
        *,
        version: int | str | None = None,
        **options: Any,
    ) -> Json:
        """`model` is an endpoint's name, or a model's settings such as {"source": ...}."""
        what = {"endpoint": model} if isinstance(model, str) else {"model": located(dict(model), Path.cwd())}
        places = {"input": _absolute(input), "output": _absolute(output)}
        return dict(
            self._call("POST", "jobs", {**what, **places, "version": version and str(version), **options})
        )

    def jobs(self) -> list[Json]:
        return list(self._call("GET", "jobs")["jobs"])

    def _job(self, method: str, id: str, path: str = "") -> Json:
        return dict(self._call(method, f"jobs/{quote(checked_name(id, 'a job'))}{path}"))

    def job(self, id: str) -> Json:
        return self._job("GET", id)

    def wait_for_job(self, id: str, on_progress: Callable[[Json], None] = lambda job: None) -> Json:
        """Returns the job once it has succeeded, failed or been cancelled."""
        while (job := self.job(id))["state"] in ("queued", "running"):
            on_progress(job)
            time.sleep(_POLL_SECONDS)
        return job

    def cancel_job(self, id: str) -> Json:
        return self._job("POST", id, "/cancel")

    def resume_job(self, id: str) -> Json:
        return self._job("POST", id, "/resume")

    def delete_job(self, id: str) -> Json:
        return self._job("DELETE", id)


def _absolute(address: StrPath) -> str:
    text = os.fspath(address)
    return text if "://" in text else os.path.join(Path.cwd(), os.path.expanduser(text))  # noqa: PTH111, PTH118 (a last slash means a folder)
