"""A stand-in for the Hugging Face Hub on loopback, which records the files that it is asked for."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if path.startswith("/api/models/"):
            repository, name = "/".join(path.split("/")[3:5]), ""
        else:
            repository, name = path[1:].split(f"/resolve/{COMMIT}/")
            hub.fetched.append(name)
        if refusal := hub.refusals.get((repository, name)):
            return self._reply(*refusal)
        if repository not in hub.repositories:
            return self._reply(404, {}, b"")
        files = {key: _as_bytes(each) for key, each in hub.repositories[repository].items()}
        if name:
            return self._reply(200, {}, files[name])
        siblings = [{"rfilename": key, "size": len(each)} for key, each in files.items()]
        return self._reply(200, {}, _as_bytes({"id": repository, "sha": COMMIT, "siblings": siblings}))

    def _reply(self, status, headers, body):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _as_bytes(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()


@contextlib.contextmanager
def mock_hub(folder):
    """Yields a hub that this process and its children use, with empty caches under `folder`.

    `repositories` maps a name to its files, as bytes or JSON values. `refusals` maps a repository and a file,
    or "" for its listing, to a status, headers and a body.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repositories, hub.refusals, hub.fetched = {}, {}, []
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_HUB_OFFLINE": False,
        }
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(folder), "HAIZEN_HOME": str(folder / "home")}
        variables |= {"HF_HUB_CACHE": settings["HF_HUB_CACHE"], "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with mock.patch.multiple(constants, **settings), mock.patch.dict("os.environ", variables):
                yield hub
        finally:
            hub.shutdown()
