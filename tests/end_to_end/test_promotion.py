"""Replayed traffic, Prometheus, sealing and an HTTPRoute, with a tiny model. In order."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import requests
import yaml

from hack.support import ROOT
from hack.support.kubectl import wait_for
from hack.support.tiny import write_checkpoint
from specrelease_api.checks import CheckState
from specrelease_api.findings import Verdict
from specrelease_api.ladder import Rung
from specrelease_api.names import LENT_LABEL, PROMOTE, RETRY
from specrelease_api.status import Phase
from tests.end_to_end.conftest import apply
from tests.end_to_end.test_clusters import validate

pytestmark = pytest.mark.cluster

NAME = "tiny"
GATEWAY_CRDS = ROOT.parent / "shared/crds/gateway-api-v1.6.1"
GATEWAY_API = "gateway.networking.k8s.io/v1"
needs_gateway_api = pytest.mark.skipif(
    not GATEWAY_CRDS.exists(), reason="the Gateway API's CRDs are not beside the project"
)
PODS_UP = {"name": "up", "query": 'sum(up{pod=~"$candidatePods"})', "min": 1}
# An hour long, so that only a test ends it.
LAST_STAGE = {"name": "full", "exposure": 5, "weight": 10, "durationSeconds": 3600}


def write_route(kubectl, rules):
    """As Helm does it: on the server, and without forcing a conflict."""
    spec = {"parentRefs": [{"name": "edge"}], "rules": rules}
    route = {"apiVersion": GATEWAY_API, "kind": "HTTPRoute", "metadata": {"name": "public"}}
    as_helm = ("--server-side", "--field-manager=helm")
    kubectl("apply", *as_helm, "-f", "-", stdin=json.dumps(route | {"spec": spec}))


def seal(sandbox, *arguments):
    command = [Path(sys.executable).with_name("specrelease"), "seal", *arguments]
    return subprocess.run(command, env=os.environ | sandbox.env(), capture_output=True, text=True)


def answered_by(sandbox):
    body = {"prompt": "abcd", "max_tokens": 2, "ignore_eos": True}
    reply = requests.post(f"{sandbox.gateway_url}/v1/completions", json=body, timeout=60)
    return reply.json()["system_fingerprint"] if reply.ok else reply.status_code


def backends(kubectl):
    rules = kubectl.get("httproute", "public")["spec"]["rules"]
    return [[(ref["name"], ref["weight"]) for ref in rule["backendRefs"]] for rule in rules]


@pytest.fixture(scope="module", autouse=True)
def gateway(kubectl):
    """First of all, since Traefik takes a while to notice the CRDs."""
    if not GATEWAY_CRDS.exists():
        return
    crds = [f"--filename={path}" for path in GATEWAY_CRDS.glob("*s.yaml") if "vap" not in path.name]
    kubectl("create", *crds)
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    controller = "traefik.io/gateway-controller"
    apply(kubectl, GATEWAY_API, "GatewayClass", "traefik", controllerName=controller)
    listener = {"name": "http", "port": 80, "protocol": "HTTP"}
    apply(kubectl, GATEWAY_API, "Gateway", "edge", gatewayClassName="traefik", listeners=[listener])


def test_with_no_client_stages_run_on_replayed_traffic_and_ask_prometheus(
    kubectl, tmp_path_factory
):
    model = write_checkpoint(tmp_path_factory.mktemp("model") / "tiny")
    apply(
        kubectl,
        *("specrelease.io/v1alpha1", "SpeculativeRelease", NAME),
        bundle={"target": {"model": str(model)}, "proposer": {"method": "ngram"}},
        canary={
            "stages": [{"name": "shadow", "exposure": 0}, LAST_STAGE],
            "gate": {"blockSeconds": 0.5, "blockDecodeTimes": 0, "looks": [640]},
            "replay": {"concurrency": 2},
            "prometheus": {"intervalSeconds": 1, "failureLimit": 100, "checks": [PODS_UP]},
        },
    )
    status = kubectl.follow(NAME, lambda s: s.stage == "full" and s.progress.stages[-1].pairs)
    shadow, full = status.progress.stages
    assert (shadow.verdict, full.replayed, full.exposure) == (Verdict.PASS, "built-in", 0)
    assert "on replayed traffic" in status.message
    assert [(it.state, it.value) for it in status.progress.checks] == [(CheckState.MET, 1)]
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}={status.attempt}")
    kubectl.follow(NAME, lambda status: status.holds("Promoted"))


def test_a_sealed_release_runs_elsewhere_on_its_receipt_unless_that_was_altered(kubectl, sandbox):
    assert "no such release" in seal(sandbox, "other").stderr
    assert "give --hardware" in seal(sandbox, NAME, "--hardware=abacus").stderr
    sealed = seal(sandbox, NAME).stdout
    evidence, release = yaml.safe_load_all(sealed)
    assert len(release["spec"]["bundle"]["evidence"]) == 4
    assert release["spec"].keys() == {"bundle", "canary"}
    assert release["spec"]["bundle"]["runtime"]["image"].startswith("specrelease-runtime@sha256:")
    assert json.loads(evidence["data"]["receipt.json"])["replay"]["saturation"]["pairs"]

    kubectl("create", "namespace", "prod")
    prod = replace(kubectl, namespace="prod")
    prod("apply", "-f", "-", stdin=sealed.replace('"failures": 0', '"failures": 1', 1))
    assert "altered" in prod.follow(NAME, lambda status: status.phase is Phase.REJECTED).message
    prod("delete", "configmap", evidence["metadata"]["name"])
    prod("apply", "-f", "-", stdin=sealed)
    prod("annotate", "specrel", NAME, f"{RETRY}=1")
    prod.follow(NAME, lambda status: status.phase is Phase.CANARY)
    assert seal(sandbox, NAME, "-n", "prod").stdout == sealed
    prod("delete", "specrel", NAME)


@needs_gateway_api
def test_a_route_gives_the_candidate_exactly_its_weight(kubectl, sandbox):
    theirs = {
        "matches": [{"path": {"value": "/docs"}}],
        "backendRefs": [{"name": "docs", "port": 80}],
    }
    rules = [{"backendRefs": [{"name": NAME, "port": 8000}]}, theirs]
    write_route(kubectl, rules)
    slo = {"maxTtftSeconds": 100, "maxTpotSeconds": 2, "maxRequestSeconds": 100}
    prometheus = {"slo": slo | {"maxErrorPercent": 0, "windowSeconds": 60}}
    canary = {"stages": [LAST_STAGE], "replay": None, "prometheus": prometheus}
    changes = {"bundle": {"proposer": {"maxDepth": 2}}, "service": {"httpRoute": "public"}}
    kubectl.patch(NAME, changes | {"canary": canary})
    status = kubectl.follow(NAME, lambda status: status.route.weight)
    assert backends(kubectl) == [[(NAME, 9), (f"{NAME}-candidate", 1)], [("docs", 1)]]

    ids = {status.stable.release_id: 90, status.candidate.release_id: 10}
    wait_for("Traefik", lambda: answered_by(sandbox) == status.candidate.release_id)
    # Traefik starts its rotation again whenever it reloads.
    wait_for("an exact split", lambda: Counter(answered_by(sandbox) for _ in range(100)) == ids, 60)


@needs_gateway_api
def test_the_slo_guards_read_the_pods_own_metrics(kubectl, sandbox):
    def all_met(status):
        answered_by(sandbox)
        return [it.state for it in status.progress.checks] == [CheckState.MET] * 5

    values = {it.name: it.value for it in kubectl.follow(NAME, all_met).progress.checks}
    assert values["slo.maxErrorPercent"] == values["slo.maxTtftSeconds"] == 0


@needs_gateway_api
def test_a_failed_check_takes_the_weight_back_and_fails_no_request(kubectl, sandbox):
    check = PODS_UP | {"min": 2}
    kubectl.patch(NAME, {"canary": {"prometheus": {"checks": [check], "failureLimit": 2}}})
    answers = set()

    def is_rolled_back(status):
        answers.update(answered_by(sandbox) for _ in range(20))
        return status.phase is Phase.ROLLED_BACK

    status = kubectl.follow(NAME, is_rolled_back)
    assert answers <= {status.stable.release_id, status.release_id}
    event = kubectl.disable_events(NAME, status.release_id)[-1]
    assert (event.reason_code, event.observed_value, event.threshold) == ("CheckFailed", 1, 2)
    assert backends(kubectl)[0] == [(NAME, 1)]
    assert not kubectl.get("httproute", "-l", LENT_LABEL)["items"]


@needs_gateway_api
def test_a_route_takes_its_owners_next_write_and_status_says_what_is_wrong_with_it(kubectl):
    kubectl.follow(NAME, lambda status: "ResolvedRefs: False" in status.message)
    rule = {"backendRefs": [{"name": NAME, "port": 8000, "weight": 10}]}
    write_route(kubectl, [rule])
    kubectl.patch(NAME, {"rollout": {"historyLimit": 6}})  # Or the route is read only in a while.
    kubectl.follow(NAME, lambda status: "timeouts.request" in status.message)


@needs_gateway_api
def test_a_route_that_is_no_longer_named_is_handed_back(kubectl):
    kubectl.patch(NAME, {"service": {"httpRoute": "missing"}})
    assert "does not exist" in kubectl.follow(NAME, lambda s: "missing" in s.message).message
    assert backends(kubectl) == [[(NAME, 10)]]
    kubectl.patch(NAME, {"service": {"httpRoute": None}})
    wait_for("one Service", lambda: len(kubectl.parts("services", NAME)) == 1)


@needs_gateway_api
def test_a_pool_is_led_to_the_pods_that_the_service_has(kubectl, sandbox):
    def remarks(pool):
        spec = kubectl.get("specrel", NAME)["spec"] | {"service": {"inferencePool": pool}}
        result = validate(sandbox, "default", **spec)
        assert result.exit_code == 0, result.output
        return result.stderr

    (crd,) = GATEWAY_CRDS.parent.glob("inference-extension-*/*.yaml")
    kubectl("create", f"--filename={crd}")
    kubectl("wait", "--for=condition=Established", f"--filename={crd}")
    theirs = {"selector": {"matchLabels": {"app": "old"}}, "targetPorts": [{"number": 8080}]}
    picker = {"endpointPickerRef": {"name": "picker", "port": {"number": 9002}}}
    apply(kubectl, "inference.networking.k8s.io/v1", "InferencePool", "pool", **theirs, **picker)
    assert "InferencePool other: it does not exist" in remarks("other")
    assert "InferencePool" not in remarks("pool")
    assert kubectl.get("inferencepool", "pool")["spec"]["selector"] == theirs["selector"]
    kubectl.patch(NAME, {"service": {"inferencePool": "pool"}})
    selector = {"matchLabels": kubectl.get("service", NAME)["spec"]["selector"]}
    wait_for(
        "the pool", lambda: kubectl.get("inferencepool", "pool")["spec"]["selector"] == selector
    )
    assert kubectl.get("inferencepool", "pool")["spec"]["targetPorts"] == [{"number": 8000}]


@needs_gateway_api
def test_a_release_is_deleted_with_no_operator_and_the_next_one_restores_route_and_pool(kubectl):
    written = backends(kubectl)
    service = {"httpRoute": "public", "inferencePool": None}
    canary = {"stages": [LAST_STAGE | {"weight": 25}], "prometheus": None}
    kubectl.patch(
        NAME, {"bundle": {"proposer": {"maxDepth": 3}}, "service": service, "canary": canary}
    )
    kubectl.follow(NAME, lambda status: status.route and status.route.weight)
    assert backends(kubectl) == [[(NAME, 75), (f"{NAME}-candidate", 25)]]
    system = replace(kubectl, namespace="specrelease-system")
    replicas = system.get("deployment", "specrelease")["spec"]["replicas"]
    system("scale", "deployment", "specrelease", "--replicas=0")
    wait_for("no operator", lambda: not system.get("pods")["items"])
    kubectl("delete", "specrel", NAME, "--timeout=20s")
    system("scale", "deployment", "specrelease", f"--replicas={replicas}")
    lent = ("httproute,inferencepool", "-l", LENT_LABEL)
    wait_for("both to be given back", lambda: not kubectl.get(*lent)["items"])
    pool = kubectl.get("inferencepool", "pool")["spec"]
    assert backends(kubectl) == written and pool["selector"] == {"matchLabels": {"app": "old"}}
    assert pool["targetPorts"] == [{"number": 8080}]


def test_two_pods_share_a_drafter_that_fails_alone_and_follows_the_ladder(
    kubectl, sandbox, tmp_path
):
    name = "remote"
    target = write_checkpoint(tmp_path / "target", seed=1)
    draft = write_checkpoint(tmp_path / "draft", seed=1, noise=0.1)
    bundle = {
        "target": {"model": str(target)},
        "proposer": {"method": "draft", "model": str(draft), "placement": "remote"},
        "runtime": {"maxBatch": 2},
        "controller": {"policy": "fixed_k"},
    }
    triggers = {"recovery": {"backoffSeconds": 1, "maxBackoffSeconds": 1}}
    spec = {"replicas": 2, "bundle": bundle, "triggers": triggers, "networkPolicy": {}}
    apply(kubectl, "specrelease.io/v1alpha1", "SpeculativeRelease", name, **spec)
    attempt = kubectl.follow(name, lambda status: status.phase is Phase.CANARY).attempt
    kubectl("annotate", "specrel", name, f"{PROMOTE}={attempt}")
    release_id = kubectl.follow(name, lambda status: status.holds("Promoted")).release_id

    def drafters():
        names = (pod["metadata"]["name"] for pod in kubectl.parts("pods", name))
        return [it for it in names if "-drafter-" in it]

    def links():
        path = f"/api/v1/namespaces/default/pods/{drafter}:8000/proxy/metrics"
        return float(kubectl("get", "--raw", path).split("\nspecrelease_drafter_links ")[1][:3])

    def complete():
        body = {"prompt": "abcd", "max_tokens": 32, "ignore_eos": True, "seed": 1}
        reply = requests.post(f"{sandbox.url(name)}/v1/completions", json=body, timeout=60).json()
        texts.add(reply["choices"][0]["text"])
        return reply["usage"]["speculation"]["accepted"]

    def overloads():
        complete()
        events = (event["spec"] for event in kubectl.parts("disableevents", name))
        return {it["pod"] for it in events if it["reasonCode"] == "DrafterOverloaded"}

    (drafter,), texts = drafters(), set()
    wait_for("both links and drafts", lambda: links() == 2 and complete(), 90)
    policy = kubectl.get("networkpolicy", f"{name}-drafter")["spec"]
    assert [rule["ports"][0]["port"] for rule in policy["ingress"] if "from" in rule] == [
        8001,
        8003,
    ]
    with sandbox.faults.cut(f"default/{drafter}", 8003):
        wait_for("both pods' triggers", lambda: len(overloads()) == 2, 60)
        assert not complete()
    wait_for("drafts again", complete, 60)

    def recorded_rungs():
        return [event.state_after for event in kubectl.disable_events(name, release_id)]

    def reach(rung):
        kubectl.patch(name, {"maxState": rung})
        wait_for(rung, lambda: rung in recorded_rungs(), 60)

    reach(Rung.PROPOSER_QUIESCED)
    assert links() == 0
    reach(Rung.UNLOADED)
    wait_for("no drafter", lambda: not drafters(), 60)
    assert not complete() and len(texts) == 1
