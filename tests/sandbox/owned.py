"""A sandbox that a child process owns, and the objects that tests run in it."""

import http.client
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from pathlib import Path

from specrelease_sandbox.cluster import Sandbox

OWNER = """
import sys
from pathlib import Path
from specrelease_sandbox.cluster import Sandbox

Sandbox(Path(sys.argv[1])).up(None, detach=False)
print("up", flush=True)
sys.stdin.read()
"""

# Answers with its pod's name. A stream goes on past SIGTERM, until the test lets it finish.
SERVER = """
import http.server, os, signal, threading, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def send(self, part): self.wfile.write(b"%x\\r\\n%s\\r\\n" % (len(part), part))
    def do_GET(self):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        self.send(b"answer 42\\n" if self.path == "/stats" else name)
        if self.path == "/stream":
            signal_seen.wait()
            self.send(b"terminating\\n")
            while not os.path.exists("/shared/finish"):
                time.sleep(0.05)
            self.send(b"done\\n")
        self.send(b"")
    def log_message(self, *_): pass
name, signal_seen = os.environ["HOSTNAME"].encode() + b"\\n", threading.Event()
signal.signal(signal.SIGTERM, lambda *_: signal_seen.set())
server = http.server.ThreadingHTTPServer(("", 8000), Handler)
server.daemon_threads = False
threading.Thread(target=server.serve_forever).start()
signal_seen.wait()
time.sleep(1)  # For the proxy to hear of it.
server.shutdown()
"""


class KubectlError(Exception):
    pass


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.home = folder / ("a-home-too-long-for-a-unix-socket-" * 4)
        self.sandbox = Sandbox(self.home)
        (folder / "library").mkdir()
        (folder / "library/on_the_path.py").write_text("VALUE = 7")
        hub = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        # A hub that accepts and never answers, so that a fetch lasts until the test ends it.
        self.hub = socket.create_server(("127.0.0.1", 0))
        hub["HF_ENDPOINT"] = f"http://127.0.0.1:{self.hub.getsockname()[1]}"
        search = ":".join(filter(None, [str(folder / "library"), os.environ.get("PYTHONPATH")]))
        self.owner = subprocess.Popen(
            [sys.executable, "-c", OWNER, self.home],
            env=os.environ | hub | {"PYTHONPATH": search, "HOST_SECRET": "x"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def kubectl(self, *arguments, stdin=""):
        result = subprocess.run(
            ["kubectl", f"--cache-dir={self.folder / 'kube'}", *arguments],
            env=self.sandbox.env(),
            input=stdin,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise KubectlError(result.stderr)
        return result.stdout

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def get(self, *selection):
        return json.loads(self.kubectl("get", *selection, "-o", "json"))

    def define_releases(self):
        """With no schema, since there is no chart."""
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        definition = {
            "group": "specrelease.io",
            "scope": "Namespaced",
            "names": {"kind": "SpeculativeRelease", "plural": "speculativereleases"},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        }
        name = "speculativereleases.specrelease.io"
        self.apply(
            thing("CustomResourceDefinition", name, "apiextensions.k8s.io/v1", spec=definition)
        )
        self.kubectl("wait", f"crd/{name}", "--for=condition=Established")

    def until_container(self, pod, condition):
        def matching():
            statuses = self.get("pod", pod)["status"].get("containerStatuses", [])
            return next(filter(condition, statuses), None)

        return until(matching)

    def until_waiting(self, pod, text):
        return self.until_container(
            pod, lambda status: text in status["state"].get("waiting", {}).get("message", "")
        )

    def result(self, pod):
        """What a pod that runs once has printed, as JSON."""
        status = self.until_container(pod, lambda status: "terminated" in status["state"])
        output = self.kubectl("logs", pod)
        assert status["state"]["terminated"]["exitCode"] == 0, output
        return json.loads(output)

    def processes(self):
        """Every live process that descends from the owner, by ID."""
        parents = {pid: parent for pid, (parent, _) in process_table().items()}
        family = {self.owner.pid}
        while more := {pid for pid, parent in parents.items() if parent in family} - family:
            family |= more
        return {pid: entry[1] for pid, entry in process_table().items() if pid in family}


def process_table():
    table = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = stat.read_text().partition("(")[2].rpartition(")")
            state, parent = rest.split()[:2]
            if state != "Z":
                table[int(stat.parent.name)] = int(parent), name
    return table


def until(attempt, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := attempt()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return result


def connect(url):
    return closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60))


def fetch(url, path="/"):
    with connect(url) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode().strip()


def thing(kind, name, version="v1", labels=None, **fields):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def container(code, name="main", **fields):
    command = ["python", "-c", textwrap.dedent(code)]
    return {"name": name, "image": "any", "command": command, **fields}


def pod(name, main, restart="Never", labels=None, **spec):
    spec = {"containers": [main], "restartPolicy": restart, **spec}
    return thing("Pod", name, labels=labels, spec=spec)


def mounts(**paths):
    return [{"name": name, "mountPath": path} for name, path in paths.items()]


def is_ready(status):
    return status["ready"]
