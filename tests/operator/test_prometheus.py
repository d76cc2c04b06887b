"""Against a real Prometheus behind TLS. Its remote store is down, so stored series warn."""

import asyncio
import http.server
import json
import socket
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import trustme

from demo.kubectl import wait_for
from specrelease_operator.prometheus import Endpoint, Readings
from specrelease_sandbox import programs
from tests.runtime.pods import free_ports

pytestmark = pytest.mark.cluster

TWO_SERIES = 'label_replace(vector(1), "a", "1", "", "") or vector(2)'
ONE = {"status": "success", "data": {"resultType": "scalar", "result": [0, "1"]}}


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("prometheus"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls")
    port, closed = free_ports(2)
    store = {"url": f"http://127.0.0.1:{closed}/read", "read_recent": True}
    (folder / "prometheus.yml").write_text(json.dumps({"remote_read": [store]}))
    tls = {"tls_server_config": {"cert_file": "tls", "key_file": "tls"}}
    (folder / "web.yml").write_text(json.dumps(tls))
    flags = ["--web.config.file=web.yml", f"--web.listen-address=127.0.0.1:{port}"]
    command = [programs.fetch(print) / "prometheus", *flags]
    endpoint = Endpoint(f"https://127.0.0.1:{port}", ca_file=str(folder / "ca.pem"))
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_for("Prometheus", lambda: endpoint.read("1", "team").value)
            yield endpoint
        finally:
            process.kill()


@contextmanager
def proxy(body=ONE, status=200, content_type="application/json"):
    """What stands in front of Prometheus to check tokens, which it cannot do itself."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Endpoint(f"http://127.0.0.1:{server.server_port}"), seen
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("query", "value"), [("vector(0)", 0), ("1 + 1", 2), ("-0.5 # &a=b", -0.5)]
)
def test_one_number_is_a_reading(prometheus, query, value):
    reading = prometheus.read(query, "team")
    assert (reading.value, reading.problem) == (value, None)


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("vector(1) > 2", "no series came back"),
        (TWO_SERIES, "2 series came back"),
        ("vector(0) / 0", "NaN came back"),
        ("1 / 0", "+Inf came back"),
        ("vector(1)[1m:10s]", "a matrix came back"),
        ('"1"', "a string came back"),
        ("up or vector(1)", "Prometheus warned"),
        ("rate(", "answered 400: invalid parameter"),
        ("vector(1)[10d:100s]", "a matrix came back"),
    ],
)
def test_anything_else_has_no_value_and_says_what_came_back(prometheus, query, words):
    reading = prometheus.read(query, "team")
    assert reading.value is None and words in reading.problem


def test_a_certificate_from_an_unknown_authority_is_refused(prometheus):
    assert "TLS" in replace(prometheus, ca_file="").read("1", "team").problem
    assert "cannot be read" in replace(prometheus, ca_file="/none").read("1", "team").problem


def test_the_token_is_read_for_each_query_and_never_quoted(tmp_path):
    with proxy() as (endpoint, seen):
        endpoint = replace(endpoint, token_file=str(tmp_path / "token"))
        assert "cannot be read" in endpoint.read("1", "team").problem
        for token in ("first", "second"):
            (tmp_path / "token").write_text(f"{token}\n")
            assert endpoint.read("1", "team").value == 1
        assert [header for _, header in seen] == ["Bearer first", "Bearer second"]
        assert "namespace=team" in seen[0][0]
        (tmp_path / "token").write_text("two\nlines")
        assert "lines" not in endpoint.read("1", "team").problem


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"status": 401, "content_type": "text/html"}, "answered 401: Unauthorized"),
        ({"status": 503, "body": {}}, "answered 503"),
        ({"content_type": "text/html"}, "not one that Prometheus gives"),
        ({"body": ONE | {"isPartial": True}}, "is partial"),
        ({"body": ONE | {"warnings": ["no store answered"]}}, "warned: no store"),
        ({"body": []}, "not one that Prometheus gives"),
        ({"body": ONE | {"padding": "x" * 300_000}}, "over 256 KiB"),
    ],
)
def test_other_answers_are_explained_and_not_asked_for_again(answer, words):
    with proxy(**answer) as (endpoint, seen):
        assert words in endpoint.read("1", "team").problem
        assert len(seen) == 1


async def test_a_prometheus_that_hangs_times_out_in_the_background():
    woken = asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = Endpoint(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout_seconds=1)
        readings = Readings(endpoint, "team", woken.set)
        readings.follow({"1": 60})
        await asyncio.sleep(0)
        assert not readings.latest
        await woken.wait()
    assert "took over 1 s" in readings.latest["1"].problem
    readings.follow({})
    assert not readings.latest


def test_with_no_url_it_names_the_setting():
    assert "prometheus.url" in Endpoint().read("1", "team").problem
