"""A team's week, each part of it played with that party's own credentials. In order."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
import requests
import yaml
from typer.testing import CliRunner

from hack.support.kubectl import Kubectl, StepFailed, wait_for
from hack.support.streams import Streams
from hack.support.tiny import write_checkpoint
from specrelease_api.ladder import Rung
from specrelease_api.names import API_VERSION, APPLIED_BY, CHANGE_CAUSE
from specrelease_cli.main import app
from tests.runtime.pods import LETTERS

pytestmark = pytest.mark.cluster

NAMESPACES = ("default", "search")
ROLES = {
    "pipeline": "edit",
    "on-call": "specrelease-steer",
    "lead": "specrelease-approve",
    "auditor": "specrelease-view",
}
# No stage ends by itself and no trigger fires, however busy the machine is.
UNHURRIED = {
    "canary": {
        "stages": [{"name": "shadow", "exposure": 0}, {"name": "full", "exposure": 25}],
        "gate": {"shadowProposals": 10**9, "maxSlowdownPercent": 100, "looks": [640]},
        "holdbackPercent": 0,
    },
    "triggers": {"performance": {"maxGoodputLossPercent": 100}},
}


@dataclass(frozen=True)
class Party:
    name: str
    kubectl: Kubectl

    def __call__(self, *words, code=0):
        """What the verb printed with `-o json`, or its errors."""
        result = self.run(*words, "-o", "json")
        assert result.exit_code == code, result.output
        return result.stderr if code else json.loads(result.stdout)

    def run(self, *words):
        return CliRunner().invoke(app, list(words), env=self.kubectl.env, catch_exceptions=False)


@pytest.fixture(scope="module")
def team(kubectl, tmp_path_factory):
    kubectl("create", "namespace", "search")
    parties, config = {}, json.loads(kubectl("config", "view", "--raw", "--flatten", "-o", "json"))
    for name, role in ROLES.items():
        kubectl("create", "serviceaccount", name)
        binding = name, f"--clusterrole={role}", f"--serviceaccount=default:{name}"
        for namespace in NAMESPACES:
            replace(kubectl, namespace=namespace)("create", "rolebinding", *binding)
        for user in config["users"]:
            user["user"] = {"token": kubectl("create", "token", name, "--duration=2h").strip()}
        (path := tmp_path_factory.mktemp(name) / "kubeconfig").write_text(json.dumps(config))
        own = Kubectl(kubectl.env | {"KUBECONFIG": str(path)})
        parties[name] = Party(f"system:serviceaccount:default:{name}", own)
    return parties


@pytest.fixture(scope="module")
def ship(team, tmp_path_factory):
    model, pipeline = write_checkpoint(tmp_path_factory.mktemp("model") / "tiny"), team["pipeline"]

    def apply(depth, cause, namespace="default", devices=1, **spec):
        bundle = {
            "target": {"model": str(model)},
            "proposer": {"method": "ngram", "maxDepth": depth},
            "controller": {"policy": "fixed_k"},
            "runtime": {"maxBatch": 2, "topology": {"tp": devices}},
        }
        notes = {APPLIED_BY: pipeline.name, CHANGE_CAUSE: cause}
        release = {
            "apiVersion": API_VERSION,
            "kind": "SpeculativeRelease",
            "metadata": {"name": "chat", "annotations": notes},
            "spec": UNHURRIED | {"bundle": bundle} | spec,
        }
        own = replace(pipeline.kubectl, namespace=namespace)
        own("apply", "-f", "-", stdin=json.dumps(release))
        return own.follow("chat", lambda it: it.release_id or it.phase == "Rejected")

    return apply


@pytest.fixture(scope="module")
def week():
    """What the days leave for the report to be checked against."""
    return {}


@pytest.fixture(scope="module")
def clients(sandbox):
    body = {"prompt": "abcd", "max_tokens": 8, "logit_bias": LETTERS}
    body |= {"stream_options": {"include_usage": True}}
    with Streams(sandbox.url("chat"), [body], clients=1, pause=0.3) as streams:
        yield streams


def rungs(party):
    return [party("list", "-n", it)["releases"][0]["state"] for it in NAMESPACES]


def test_monday_the_pipeline_ships_a_first_version(team, ship, week):
    week["v1"] = ship(1, "first version").progress.revision
    ship(1, "first version", "search")
    for namespace in NAMESPACES:
        assert team["pipeline"]("wait", "chat", "-n", namespace)["result"] == "Serving"
        team["on-call"]("promote", "chat", "-n", namespace, "--reason", "no traffic yet")
    assert team["pipeline"]("wait", "chat", "--promoted")["serving"] == f"{week['v1']} 1/1"
    week["monday"] = datetime.now(UTC)


def test_tuesday_a_bad_bundle_fails_the_pipeline_and_its_fix_waits_out_a_freeze(
    team, ship, week, clients
):
    pipeline, on_call = team["pipeline"], team["on-call"]
    ship(2, "a slip", devices=2)
    assert "tp=2" in pipeline("wait", "chat", "--timeout", "1h", code=1)
    (serving,) = team["auditor"]("status", "chat")["serves"]
    assert (serving["revision"], serving["readyPods"]) == (week["v1"], 1)
    assert f"{week['v1']} 1/1" in pipeline.kubectl("get", "specrel", "chat")

    on_call("freeze", "--all", "--reason", "quarter end")
    logged = {"name": "runtime", "env": [{"name": "SPECRELEASE_ACCESS_LOG", "value": "true"}]}
    week["template"] = {"spec": {"containers": [logged]}}
    week["v2"] = ship(2, "deeper drafts", template=week["template"]).progress.revision
    frozen = pipeline.kubectl.follow("chat", lambda it: not it.are_pods_changing)
    assert (frozen.holds("Reconciling").reason, frozen.candidate.pods) == ("Frozen", 0)
    assert "quarter end" in on_call("promote", "chat", code=1)
    assert "forbidden" in pipeline("thaw", "--all", code=1)
    on_call("thaw", "--all")
    on_call("promote", "chat", "--reason", "proven in staging")
    assert pipeline("wait", "chat")["serving"] == f"{week['v2']} 1/1"
    changes = json.loads(pipeline.run("diff", "chat", "-o", "json").stdout)["changes"]
    assert [it["field"] for it in changes] == [
        "proposer.maxDepth",
        "template.spec.containers.runtime.env.SPECRELEASE_ACCESS_LOG.value",
    ]


def test_wednesday_a_third_version_waits_for_the_lead(team, ship, week, clients):
    pipeline, lead = team["pipeline"], team["lead"]
    hold = {"apiVersion": API_VERSION, "kind": "Hold", "metadata": {"name": "sign-off"}}
    lead.kubectl("apply", "-f", "-", stdin=json.dumps(hold | {"spec": {"type": "Approval"}}))
    status = ship(3, "deeper still", template=week["template"])
    week["v3"], identity = status.progress.revision, f"{status.release_id}/{status.attempt}"
    assert "nothing waits" in lead("approve", "chat", identity, code=1)
    pipeline("promote", "chat")
    pipeline.kubectl.follow("chat", lambda it: it.progress.awaits_approval)
    assert "waits for approval" in pipeline("wait", "chat", "--timeout", "1s", code=1)
    for other in (pipeline, team["on-call"]):
        assert "right to `approve`" in other("approve", "chat", identity, code=1)
    with pytest.raises(StepFailed, match="right to `approve`"):
        team["on-call"].kubectl("delete", "hold", "sign-off")
    assert "give the release ID" in lead("approve", "chat", status.stable.release_id, code=1)
    lead("approve", "chat", identity, "--reason", "reviewed")
    assert pipeline("wait", "chat")["serving"] == f"{week['v3']} 1/1"


def test_thursday_an_incident_stops_two_namespaces_until_it_is_over(
    team, ship, week, kubectl, clients
):
    on_call, pipeline = team["on-call"], team["pipeline"]
    assert "forbidden" in on_call("stop", "-A", code=1)
    for namespace in NAMESPACES:
        on_call("stop", "--all", "-n", namespace, "--reason", "INC-7")
    assert rungs(on_call) == [Rung.TARGET_ONLY] * 2
    week["thursday"] = datetime.now(UTC)

    # Neither a sync from Git nor a new operator lifts it. Scaling shows when that one leads.
    system = replace(kubectl, namespace="specrelease-system")
    system("delete", "pods", "-l", "app.kubernetes.io/name=specrelease", "--wait=false")
    wait_for("the old operator to go", lambda: "Terminating" not in system("get", "pods"))
    ship(3, "deeper still", template=week["template"], replicas=2)
    status = kubectl.follow("chat", lambda it: it.stable.ready_pods == 2)
    assert status.state is Rung.TARGET_ONLY and rungs(on_call)[1] == Rung.TARGET_ONLY
    assert "INC-7" in pipeline("wait", "chat", code=1)
    assert "Hold/stop-" in on_call("start", "chat", code=1)

    for namespace in NAMESPACES:
        on_call("start", "--all", "-n", namespace, "--reason", "INC-7 is over")
    wait_for("speculation", lambda: rungs(on_call) == [Rung.ENABLED] * 2)
    assert [it["metadata"]["name"] for it in kubectl.get("holds", "-A")["items"]] == ["sign-off"]

    body, headers = {"prompt": "abcd", "stream": True}, {"X-Request-Id": "ticket-7"}
    reply = requests.post(f"{clients.url}/v1/completions", json=body, headers=headers, timeout=300)
    assert reply.headers["X-Request-Id"] == "ticket-7"
    follow = [Path(sys.executable).with_name("specrelease"), "logs", "chat", "--follow"]
    env = os.environ | on_call.kubectl.env
    with subprocess.Popen(follow, env=env, stdout=subprocess.PIPE, text=True) as logs:
        try:
            assert any("ticket-7" in line for line in logs.stdout)
        finally:
            logs.terminate()
    assert "no container of chat has restarted" in on_call("logs", "chat", "--previous", code=1)
    said = on_call.run("logs", "chat", "-o", "json", "--tail", "-1").stdout
    lines = (json.loads(line) for line in said.splitlines())
    (line,) = (it for it in lines if it.get("requestId") == "ticket-7")
    assert (line["revision"], line["status"], line["whole"]) == (week["v3"], 200, True)
    assert "abcd" not in said
    ship(3, "deeper still", template=week["template"], replicas=1)


def test_friday_undo_goes_two_steps_back_and_git_follows(team, ship, week, clients):
    on_call, pipeline = team["on-call"], team["pipeline"]
    undone = on_call.run("undo", "chat", "--to", week["v1"], "--reason", "bad answers", "--wait")
    assert undone.exit_code == 0, undone.output
    latched = {it["revision"] for it in on_call("latches", "chat")["latches"]}
    assert latched == {week["v2"], week["v3"]}
    assert "ManualRollback" in pipeline("wait", "chat", code=1)
    ship(0, "back to the first", **yaml.safe_load(undone.stdout)["spec"])
    assert pipeline("wait", "chat")["serving"] == f"{week['v1']} 1/1"


def test_a_restart_replaces_the_pods_and_nothing_else(team, week, kubectl, clients):
    def pods():
        live = (it["metadata"] for it in kubectl.parts("pods", "chat"))
        return {it["uid"] for it in live if "deletionTimestamp" not in it}

    before, attempt = pods(), team["auditor"]("status", "chat")["attempt"]
    assert team["on-call"]("restart", "chat", "--wait")["attempt"] == attempt
    assert pods() and not pods() & before


def test_no_request_failed(clients):
    ended = len(clients.ended)
    wait_for("one more", lambda: len(clients.ended) > ended or clients.failures)
    assert clients.failures == []


def test_the_report_tells_the_story(team, week):
    auditor = team["auditor"]
    names = {week[it]: it for it in ("v1", "v2", "v3")}
    timeline = auditor("report", "chat")["timeline"]
    told = [
        (
            it["event"] if it["event"] != "Command" else it["message"].partition("=")[0],
            it["by"].rpartition(":")[2],
            it.get("reason"),
        )
        for it in timeline
        if "by" in it and it["event"] != "Refused"
    ]
    assert told == [
        ("Applied", "pipeline", "first version"),
        ("promote", "on-call", "no traffic yet"),
        ("Applied", "pipeline", "a slip"),
        ("Held", "on-call", "quarter end"),
        ("Applied", "pipeline", "deeper drafts"),
        ("Lifted", "on-call", None),
        ("promote", "on-call", "proven in staging"),
        ("Applied", "pipeline", "deeper still"),
        ("promote", "pipeline", None),
        ("approve", "lead", "reviewed"),
        ("Held", "on-call", "INC-7"),
        ("Lifted", "on-call", "INC-7 is over"),
        ("undo", "on-call", "bad answers"),
        ("Applied", "pipeline", "back to the first"),
        ("restart", "on-call", None),
    ]
    alone = (it["serving"][0] for it in timeline if len(it.get("serving", ())) == 1)
    served = " ".join(names[it["revision"]] for it in alone)
    assert re.fullmatch(r"(v1 )+(v2 )+(v3 )+(v1 ?)+", served), served

    monday, thursday = (
        auditor("history", "chat", "--at", week[day].isoformat())["at"]
        for day in ("monday", "thursday")
    )
    assert [it["applied"]["reason"] for it in monday["serving"]] == ["first version"]
    assert [(it["revision"], it["heldAt"]) for it in thursday["serving"]] == [
        (week["v3"], "TARGET_ONLY")
    ]
    assert thursday["lastChange"]["by"] == team["on-call"].name
    page = auditor.run("report", "chat", "--at", week["thursday"].isoformat()).stdout
    assert "<q>bad answers</q>" in page and f"{week['v3']} (promoted, at TARGET_ONLY)" in page
