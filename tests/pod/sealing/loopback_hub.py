"""A hub on loopback with one repository, for the real client to talk to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, file_download

NAME = "team/model"
_LARGE = (".safetensors", ".bin", ".gguf")


def xet_hash(content):
    return hashlib.blake2s(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, patch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._patch = patch
        self.commits, self.main = {}, None
        self.failure = None
        """The status of every answer."""
        self.sent = []
        """The files whose content was asked for."""

    def publish(self, folder):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def configure(self, **settings):
        """The client's, which it read from the environment when it was imported."""
        for name, value in settings.items():
            self._patch.setattr(constants, name, value)

    def transfer(self, *, incomplete_path, xet_file_data, displayed_filename, **_):
        """Xet's own service is not served. Where the client puts a file is still its own doing."""
        self.sent.append(displayed_filename)
        contents = (it for files in self.commits.values() for it in files.values())
        incomplete_path.write_bytes({xet_hash(it): it for it in contents}[xet_file_data.file_hash])


@contextmanager
def serving_a_hub(cache):
    with pytest.MonkeyPatch.context() as patch, Hub(patch) as hub:
        hub.configure(
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(cache),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_XET=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        )
        patch.setattr(file_download, "xet_get", hub.transfer)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.failure:
            return self._answer(hub.failure)
        if f"/{NAME}" not in path:
            return self._answer(404)
        verb, revision, *file = path.partition(NAME)[2].split("/")[1:] or ["revision", "main"]
        commit = hub.main if revision == "main" else revision
        if (files := hub.commits.get(commit)) is None:
            return self._answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return self._answer(200, json.dumps({"id": NAME, "sha": commit}).encode())
        if verb == "tree":
            return self._answer(200, json.dumps([_entry(*it) for it in files.items()]).encode())
        entry = _entry(file[0], files[file[0]])
        headers = {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry)["oid"]}
        hub.sent += file if self.command == "GET" else []
        return self._answer(200, files[file[0]], headers)

    do_HEAD = do_GET

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _entry(name, content):
    size = len(content)
    entry = {"type": "file", "path": name, "size": size, "oid": hashlib.sha1(content).hexdigest()}
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": size, "pointerSize": 134}
    return entry | ({"lfs": lfs, "xetHash": xet_hash(content)} if name.endswith(_LARGE) else {})
