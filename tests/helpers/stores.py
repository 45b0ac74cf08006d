"""As much of S3 and Cloud Storage as reading and deleting need, with faults that their emulators lack."""

import contextlib
import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        query, path = dict(parse_qsl(url.query)), unquote(url.path)
        is_google = "/storage/v1/" in path
        key = path.partition("/b/models/o" if is_google else "/models")[2].lstrip("/")
        if status := store.fault(key):
            return self.reply(status, b"<Error><Code>Refused</Code></Error>")
        if not key:
            keys = sorted(each for each in store.objects if each.startswith(query.get("prefix", "")))
            return self.reply(200, self.google_list(keys) if is_google else self.s3_list(keys))
        if key not in store.objects:
            return self.reply(404, b"{}")
        if self.command == "DELETE":
            del store.objects[key]
            return self.reply(204, b"")
        version = self.version(key)
        if (self.headers["If-Match"] or query.get("ifGenerationMatch", version)).strip('"') != version:
            return self.reply(412, b"{}")
        if is_google and query.get("alt") != "media":
            return self.reply(200, json.dumps(self.google_object(key)).encode())
        return self.reply(200, store.objects[key], version)

    do_HEAD = do_DELETE = do_GET

    def version(self, key):
        return str(zlib.crc32(self.server.objects[key]) + 1)

    def google_object(self, key):
        return {"name": key, "generation": self.version(key), "size": len(self.server.objects[key])}

    def google_list(self, keys):
        return json.dumps({"items": list(map(self.google_object, keys))}).encode()

    def s3_list(self, keys):
        form = '<Contents><Key>{}</Key><ETag>"{}"</ETag><Size>{}</Size></Contents>'
        items = "".join(form.format(key, self.version(key), len(self.server.objects[key])) for key in keys)
        return f"<ListBucketResult>{items}</ListBucketResult>".encode()

    def reply(self, status, body, version=""):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{version}"')
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def store_server():
    """Its `objects` are the bucket "models". `fault` takes a key, and may give a status to answer with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as store:
        url = f"http://127.0.0.1:{store.server_port}"
        store.objects, store.fault = {}, lambda key: None
        store.env = {"AWS_ENDPOINT_URL": url, "STORAGE_EMULATOR_HOST": url, "AWS_MAX_ATTEMPTS": "1"}
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()
