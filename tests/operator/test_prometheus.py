"""Against a real Prometheus behind TLS. Its remote store is down, so stored series warn."""

import asyncio
import http.server
import json
import random
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import requests
import trustme

from hack.support.kubectl import wait_for
from specrelease_operator.prometheus import Endpoint, Readings
from specrelease_operator.promql import CannotConfine, confine
from specrelease_sandbox import programs
from tests.runtime.pods import free_ports

pytestmark = pytest.mark.cluster

TWO_SERIES = 'label_replace(vector(1), "a", "1", "", "") or vector(2)'
ONE = {"status": "success", "data": {"resultType": "scalar", "result": [0, "1"]}}


@contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def store():
    """A remote store that fails, and keeps each selector that Prometheus asks it for."""
    selectors = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            selectors.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_error(500)

    with serving(Handler) as url:
        yield url, selectors


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, store):
    folder, authority = tmp_path_factory.mktemp("prometheus"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls")
    (port,), remote = free_ports(1), {"url": store[0], "read_recent": True}
    (folder / "prometheus.yml").write_text(json.dumps({"remote_read": [remote]}))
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

    with serving(Handler) as url:
        yield Endpoint(url), seen


@pytest.mark.parametrize(
    ("query", "value"), [("vector(0)", 0), ("1 + 1", 2), ("-0.5 # &a=b", -0.5)]
)
def test_one_number_is_a_reading(prometheus, query, value):
    reading = prometheus.read(query, "team")
    assert (reading.value, reading.problem) == (value, None)


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("vector(1) > 2", "no series came back from the namespace team"),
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


SELECTORS = {
    'sum(up{pod=~"$candidatePods"})': 1,
    'sum by (le) (rate(a:b{x!="1", namespace!="",}[5m] offset -1h30m)) / SUM(c) BY (d)': 2,
    "a > bool on (x) group_left (y) b unless ignoring () c * on (x) group_right d": 4,
    "max_over_time(rate(x[90s])[1m:500ms] @ end()) * 1e-3 - time() + -Inf ^ 0x1F % .5": 1,
    r"""up{a="x\"} or b{c=\""} + up{a='x"} or b{c="'} + up{a=~`\d+"}`}""": 3,
    'label_replace(x, "a", "$1 # \\"", "b", `(y)`) # or secret {\r or z': 2,
    '{__name__=~"x|y"} or topk(scalar(a), b)': 3,
    "sum + by + offset + and or or unless start + info + nano + infra + bool_total": 10,
}
# Nothing else in a request is like it, so compression leaves it legible.
TEAM = "zq7xk"


@pytest.fixture(scope="module")
def selected(prometheus, store):
    """The selectors that Prometheus itself finds in a query."""

    def selected(query):
        store[1].clear()
        url = f"{prometheus.url}/api/v1/query"
        session.get(url, params={"query": query}, verify=prometheus.ca_file)
        return [TEAM.encode() in selector for selector in store[1]]

    with requests.Session() as session:
        yield selected


@pytest.mark.parametrize("query", SELECTORS)
def test_every_selector_is_confined_to_the_namespace(selected, query):
    assert selected(query) == SELECTORS[query] * [False]
    assert selected(confine(query, TEAM)) == SELECTORS[query] * [True]


def test_names_in_quotes_are_kept():
    confined = confine('sum by ("a.b") ({"http.requests", "a.b"="c"})', "team")
    assert confined == 'sum by ("a.b") ( {namespace="team","http.requests", "a.b"="c"})'


def test_no_mangled_query_gets_a_selector_past_the_confinement(selected):
    chance, found = random.Random(0), []
    for _ in range(600):
        query, other = chance.choices(list(SELECTORS), k=2)
        at, piece = chance.randrange(len(query)), other[chance.randrange(len(other)) :]
        query = query[:at] + piece[: chance.randrange(9)] + query[at + chance.randrange(4) :]
        with suppress(CannotConfine):
            found += selected(confine(query, TEAM))
            assert all(found), query
    assert len(found) > 200


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ('sum(x{namespace="other"}) or vector(0)', 'asks for the namespace "other"'),
        ("x{'namespace'=~'team|other'}", "asks for the namespace 'team|other'"),
        ('x{a="1" or b="2"}', "not plain PromQL at '{a="),
        ("WITH (f = secret) f", "not plain PromQL at ' = secret"),
        ("info(up)", "not plain PromQL at '(up)"),
    ],
)
def test_a_query_that_could_read_another_namespace_is_sent_only_if_the_chart_allows(query, words):
    with proxy() as (endpoint, seen):
        problem = endpoint.read(query, "team").problem
        assert words in problem and "confineToNamespace" in problem and not seen
        assert replace(endpoint, confines=False).read(query, "team").value == 1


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
