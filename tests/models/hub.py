"""A hub on this machine: one repository whose revisions are folders. It counts what it is asked."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import urlparse

from huggingface_hub import constants

NAME = "tests/model"


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, revisions = urlparse(self.path).path, self.server.revisions
        self.server.asked.append(f"{self.command} {path}")
        found = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(resolve|revision|tree)/([^/]+)/?(.*))?", path)
        kind, revision, file = found.groups() if found else (None, "", None)
        folders = revisions | {commit_of(folder): folder for folder in revisions.values()}
        folder = folders.get("main" if revision is None else revision)
        if folder is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit_of(folder)}
        if file and not (folder / file).is_file():
            return self._answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        if kind == "resolve":
            body = (folder / file).read_bytes()
            return self._answer(200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body)
        files = [
            {"type": "file", "path": x.name, "size": x.stat().st_size, "oid": hashlib.sha1(x.read_bytes()).hexdigest()}
            for x in folder.iterdir()
        ]
        about = {"id": NAME, "sha": commit_of(folder), "siblings": [{"rfilename": x["path"]} for x in files]}
        return self._answer(200, headers, json.dumps(files if kind == "tree" else about).encode())

    do_GET = do_HEAD

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@contextmanager
def serving(revisions):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.revisions, server.asked, server.url = revisions, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def using(url, cache):
    """What HF_ENDPOINT and HF_HUB_CACHE would have set, had they been there at import."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    with (
        mock.patch.multiple(constants, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_IMPLICIT_TOKEN=True, **settings),
        mock.patch("transformers.utils.hub._hf_api", None, create=True),
        mock.patch("huggingface_hub.hf_api.api.endpoint", url),
        mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(cache / "modules")),
    ):
        yield
