"""The manual's own commands, and then what they leave in Prometheus and the logs. In order."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import yaml

from hack.support.kubectl import wait_for
from hack.support.streams import Streams
from hack.support.tiny import write_checkpoint
from specrelease_api.names import API_VERSION
from specrelease_operator.manifests.pod_template import merge
from tests.charts.rendering import rules
from tests.manual import PAGES, ROOT, blocks, script
from tests.runtime.pods import LETTERS

pytestmark = pytest.mark.cluster

MONITORING_CRDS = ROOT.parent / "shared/crds/prometheus-operator-v0.93.0"
needs_monitoring_crds = pytest.mark.skipif(
    not MONITORING_CRDS.exists(), reason="the Prometheus Operator's CRDs are not beside the project"
)
RELEASE = {"apiVersion": API_VERSION, "kind": "SpeculativeRelease"}
CHAT_SERVER = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Printing(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response_only(200)
        self.end_headers()
HTTPServer(("", 8000), Printing).serve_forever()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("charts", "examples"):
        (folder / name).symlink_to(ROOT / name)
    return folder


@pytest.fixture(scope="module")
def shell(sandbox, folder):
    """Returns what the script printed, and checks which of its commands failed."""
    env = os.environ | sandbox.env()
    env["SPECRELEASE_SANDBOX"] = str(sandbox.logs.parent)
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def run(text, failing=()):
        text = f"set -Eo pipefail; trap 'echo \"failed with $?: $BASH_COMMAND\"' ERR\n{text}"
        output = subprocess.run(
            ["bash", "-c", text],
            env=env,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout
        assert tuple(re.findall(r"failed with (\d+: .*)", output)) == failing, output
        return output

    return run


def query(sandbox, expression):
    reply = requests.get(
        f"{sandbox.prometheus_url}/api/v1/query", {"query": expression}, timeout=30
    )
    assert reply.ok, (expression, reply.text)
    return [it for it in reply.json()["data"]["result"] if it["value"][1] != "NaN"]


def test_the_webhook_is_set_up_as_the_manual_says(kubectl, shell):
    security = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "it", "image": "it", "command": ["python", "-c", CHAT_SERVER]}
    spec = {"containers": [container | {"securityContext": security}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "slack"}, "spec": spec}
    kubectl("create", "-f", "-", stdin=json.dumps(pod))
    address = wait_for("its address", lambda: kubectl.get("pod", "slack")["status"].get("podIP"))
    shell(f"WEBHOOK_URL=http://{address}:8000/secret-path\n{script('install', 'Post to a chat')}")


@needs_monitoring_crds
def test_the_monitors_and_rules_fit_the_real_schemas(kubectl, shell):
    kubectl("create", *(f"--filename={path}" for path in MONITORING_CRDS.glob("*.yaml")))
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    shell(script("install", "Monitor"))
    found = kubectl.get("podmonitors,prometheusrules", "-A", "-l", "release=prometheus")["items"]
    assert [it["kind"] for it in found] == ["PodMonitor", "PodMonitor", "PrometheusRule"]
    (holder,) = kubectl.get("configmaps", "-A", "-l", "grafana_dashboard=1")["items"]
    assert json.loads(holder["data"]["specrelease.json"])["uid"] == "specrelease"


def test_the_tutorial_runs(shell, folder):
    text = "".join(blocks("docs/tutorial.md", "sh")[1:])
    text = re.sub(r"HuggingFaceTB/\S+", str(write_checkpoint(folder / "tiny")), text)
    output = shell(text, failing=("1: kubectl specrelease diff chat chat.yaml",))
    for expected in (
        r"Waiting for: +the evidence that passes stage",
        r"chat: paused in stage",
        r"chat: Promoted at ENABLED",
        r"-proposer.maxDepth: 5\n\+proposer.maxDepth: 3\n",
        r"chat-\S+ +stable +Ready +\[o-----\] ENABLED",
        r"chat: Disabled at TARGET_ONLY",
        r"chat: RolledBack at PRIOR_RELEASE",
        r"Reason: +ManualRollback(.*\n)+To undo: +kubectl specrelease retry chat -n default",
        r"Command +admin +rollback=TARGET_ONLY",
        r"Disabled +- +revision \w+, from ENABLED to TARGET_ONLY: ManualRollback",
        r"chat: attempt 3 starts from the first stage(.*\n)+chat: Canary",
    ):
        assert re.search(expected, output), f"{expected}\n{output}"
    assert "\x1b" not in output
    assert "ManualRollback" in (folder / "chat.html").read_text()


def test_each_disable_was_posted_once(kubectl):
    def posts():
        return [json.loads(line)["text"] for line in kubectl("logs", "slack").splitlines()]

    wait_for("both posts", lambda: len(posts()) >= 2, 60)
    assert [re.search(r"failure epoch (\d+)", it)[1] for it in posts()] == ["1", "2"]


def test_the_commands_of_the_other_pages_run(shell, folder):
    dry = 'helm() { [ $1 = test ] || command helm "$@" --dry-run=server > /dev/null; }\n'
    dry += (
        "REGISTRY=example.com; kubectl create namespace team-a; kubectl create namespace team-b\n"
    )
    for page, heading in (
        ("install", "Install the chart"),
        ("install", "Connect Prometheus"),
        ("install", "Back up"),
        ("releases", ""),
        ("clusters", ""),
        ("clusters", "Give out rights"),
        ("gate", ""),
        ("gitops", "Freeze changes"),
        ("gitops", "Find out who changed what"),
        ("on-call", "Roll back"),
        ("on-call", "Stop everything"),
        ("on-call", ""),
    ):
        dry += script(page, heading)
    output = shell(f"{dry}kubectl specrelease start chat")
    assert re.search(r"chat +RolledBack +PRIOR_RELEASE|Reason: +ManualRollback", output), output
    assert "kind: ControllerRevision" in (folder / "parts.yaml").read_text()


def test_the_plugin_has_kubectls_habits(shell):
    overview = json.loads(shell("kubectl specrelease -n default status specrel/chat -o json"))
    assert (overview["name"], overview["serving"]) == ("chat", True)
    assert shell("kubectl __complete specrelease why c 2> /dev/null") == "chat\n:4\n"
    for call, code, words in (
        ("status caht", 1, "has no release caht; it has chat"),
        ("status chat --context nowhere", 1, "nowhere"),
        ("promote chat", 1, "refused: it is rejected or latched"),
        ("rollback chat --to sideways", 2, "TARGET_ONLY"),
        ("diff chat@none chat", 2, "does not name one revision"),
    ):
        command = f"kubectl specrelease {call}"
        assert words in shell(command, failing=(f"{code}: {command}",))


def test_a_watch_prints_each_change_and_ends_with_the_release(sandbox, kubectl, shell):
    command = [Path(sys.executable).with_name("specrelease"), "status", "chat", "--watch"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | sandbox.env(), **pipes) as watch:
        try:
            assert any("attempt 3" in line for line in watch.stdout)
            shell(script("on-call", "Come back"))
            assert any("attempt 4" in line for line in watch.stdout)
        finally:
            kubectl("delete", "specrel", "chat")
        assert "has no release chat" in watch.stdout.read()
    assert watch.returncode == 1


def test_the_api_server_takes_every_example(kubectl):
    minimal = yaml.safe_load((ROOT / "examples/minimal.yaml").read_text())
    parts = {"controller": "bundle", "proposer": "bundle", "runtime": "bundle", "canary": None}
    releases = []
    for document in (yaml.safe_load(it) for page in PAGES for it in blocks(page, "yaml")):
        if (first := next(iter(document))) in parts:
            document = {"spec": {"bundle": document} if parts[first] else document}
        if document.get("kind") == "Hold":
            releases.append(document)
        if "spec" in document and document.get("kind", RELEASE["kind"]) == RELEASE["kind"]:
            releases.append(merge(minimal, document) | {"metadata": {"name": f"n{len(releases)}"}})
    assert len(releases) > 10
    kubectl("create", "--dry-run=server", "-f", "-", stdin="\n".join(map(json.dumps, releases)))
    kubectl("apply", "--dry-run=server", "-f", str(ROOT / "examples"))


def test_a_deleted_release_can_still_be_asked_why(shell):
    assert re.search(
        r"Reason: +Stopped(.*\n)+Now: +The release is deleted", shell("specrelease why chat")
    )


def test_every_query_of_the_dashboard_returns_data(sandbox, kubectl, shell, folder):
    target = write_checkpoint(folder / "target", seed=1)
    draft = write_checkpoint(folder / "draft", seed=1, noise=0.1)
    bundle = {
        "target": {"model": str(target)},
        "proposer": {"method": "draft", "model": str(draft), "placement": "remote", "maxDepth": 2},
        "runtime": {"maxBatch": 2},
        "controller": {"policy": "fixed_k"},
    }
    # The first look spends so little that it cannot end the canary.
    gate = {"blockSeconds": 0.5, "blockDecodeTimes": 0, "looks": [10, 640], "alpha": 1e-30}
    stages = [{"name": "full", "exposure": 100}]
    spec = {"bundle": bundle, "canary": {"stages": stages, "gate": gate}}
    release = RELEASE | {"metadata": {"name": "shown"}, "spec": spec}
    kubectl("apply", "-f", "-", stdin=json.dumps(release))
    kubectl.follow("shown", lambda status: status.stage)

    text = (ROOT / "charts/specrelease/files/dashboard.json").read_text()
    values = {
        "$namespace": "default",
        "$release": "shown",
        "$__rate_interval": "1m",
        "$__range": "1h",
    }
    for name, value in values.items():
        text = text.replace(name, value)
    board = json.loads(text)
    (marks,) = board["annotations"]["list"]
    empty = {it["expr"] for panel in board["panels"] for it in panel.get("targets", ())}
    empty.add(marks["expr"])

    def await_data(but=()):
        def are_answered():
            empty.difference_update([it for it in empty if query(sandbox, it)])
            return all(any(word in it for word in but) for it in empty)

        try:
            wait_for("data", are_answered, 120)
        finally:
            print(*empty, sep="\n")

    body = {"prompt": "abcd", "max_tokens": 40, "logit_bias": LETTERS}
    with Streams(sandbox.url("shown"), [body], clients=1):
        await_data(but=["disable_timestamp"])
        shell("kubectl specrelease rollback shown --to target-only --wait")
        await_data()
    wait_for("the mark", lambda: "ManualRollback" in str(query(sandbox, marks["expr"])), 60)

    (mark,) = (it for it in query(sandbox, marks["expr"]) if it["metric"]["scope"] == "Release")
    events = (it["spec"] for it in kubectl.parts("disableevents", "shown"))
    event = next(it for it in events if it["scope"] == "Release")
    shown = [mark["metric"][it] for it in ("release_id", "profile", "decision", "failure_epoch")]
    fields = ("releaseId", "profileGeneration", "controllerDecisionId", "failureEpoch")
    assert shown == [str(event[it]) for it in fields]


def test_the_rules_ask_only_for_series_that_exist(sandbox):
    expressions = " ".join(rule["expr"] for group in rules()["groups"] for rule in group["rules"])
    selectors = set(re.findall(r"(?<![:\w\"])specrelease_\w+(?:\{.*?\})?", expressions))
    assert len(selectors) > 10
    missing = {it for it in selectors if not query(sandbox, f"count_over_time({it}[1h])")}
    assert missing <= {"specrelease_release_stalled"}  # Nothing here has needed a person.
    kept = query(sandbox, "count by (__name__) ({__name__=~'specrelease_.*'})")
    for name in (it["metric"]["__name__"] for it in kept):
        assert re.fullmatch(r"[a-z_]+", name) and not name.endswith("_created")


def test_logs_are_json_with_the_release_id_and_the_failure_epoch(sandbox):
    for pods in ("specrelease-system_*", "default_chat-*_runtime*"):
        paths = [path for path in sandbox.logs.glob(f"pods/{pods}") if "-seal-" not in path.name]
        text = "".join(path.read_text() for path in paths)
        lines = [json.loads(line) for line in text.splitlines()]
        told = [
            it for it in lines if re.match("now at|disabled for|CommandAccepted", it["message"])
        ]
        assert told and all("sha256:" in it["releaseId"] and it["failureEpoch"] >= 0 for it in told)
        assert "secret-path" not in text
