"""A namespaced install on a cluster with few GPUs, with a tiny model. In order."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event

import pytest
import requests
from typer.testing import CliRunner

from hack.support.cluster import assert_no_trouble
from hack.support.kubectl import Kubectl, StepFailed, is_steady, wait_for
from hack.support.tiny import write_checkpoint
from specrelease_api.names import PROMOTE, ROLLBACK
from specrelease_api.status import Phase
from specrelease_cli.main import app
from specrelease_pod.serving.config import DEFAULT_PROXY_LAG_SECONDS
from specrelease_sandbox.cluster import Sandbox
from tests.end_to_end.conftest import restrict
from tests.runtime.conftest import ENDLESS_CONTEXT
from tests.runtime.pods import ENDLESS

pytestmark = pytest.mark.cluster

NAME, SYSTEM = "tiny", "specrelease-system"
RELEASE = {"apiVersion": "specrelease.io/v1alpha1", "kind": "SpeculativeRelease"}
ON_CPU = [{"name": "SPECRELEASE_DEVICE", "value": "cpu"}]  # The node only claims to have GPUs.
GPU = {"name": "runtime", "resources": {"limits": {"nvidia.com/gpu": 1}}, "env": ON_CPU}


def helm(sandbox, *arguments):
    command, env = ["helm", *map(str, arguments)], os.environ | sandbox.env()
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise StepFailed(done.stdout + done.stderr)


def install(sandbox, chart, *options):
    where = ("--namespace", SYSTEM, "--create-namespace", "--set=watchNamespaces={default}")
    helm(sandbox, "upgrade", "--install", "specrelease", chart, *where, "--wait", *options)


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory, chart):
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.up(None, detach=False)
    try:
        install(sandbox, chart, "--set=operator.replicas=1")
        restrict(Kubectl(sandbox.env()))
        yield sandbox
    finally:
        sandbox.down()
    assert_no_trouble(sandbox)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("model") / "tiny", max_position_embeddings=ENDLESS_CONTEXT
    )


def users_chart(folder, name, **spec):
    (folder / "templates").mkdir()
    (folder / "Chart.yaml").write_text("{apiVersion: v2, name: team, version: 1.0.0}")
    release = RELEASE | {"metadata": {"name": name}, "spec": spec}
    (folder / "templates/release.yaml").write_text(json.dumps(release, indent=1))
    return folder


def set_gpus(kubectl, count):
    gpus = {"nvidia.com/gpu": str(count)}
    patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
    kubectl("patch", "node", "sandbox", "--subresource=status", "--type=merge", "-p", patch)


def pod_uids(kubectl):
    pods = kubectl.parts("pods", NAME)
    return {it["metadata"]["uid"] for it in pods if "deletionTimestamp" not in it["metadata"]}


@contextmanager
def load(url):
    """Requests one after another, none of which may fail or differ."""
    stop, texts = Event(), []

    def ask():
        while not stop.wait(0.05):
            reply = requests.post(f"{url}/v1/completions", json=ENDLESS | {"max_tokens": 20})
            texts.append(reply.json()["choices"][0]["text"] if reply.ok else reply.status_code)

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield
        finally:
            stop.set()
        asking.result()
    assert len(set(texts)) == 1 and isinstance(texts[0], str), set(texts)


def test_the_chart_refuses_what_cannot_work(sandbox, chart):
    for option, words in (
        ("operator.replica=1", "replica"),
        ("prometheus.url=prometheus:9090", "url"),
        (f"watchNamespaces={{{SYSTEM}}}", "operator's own"),
    ):
        with pytest.raises(StepFailed, match=words):
            helm(sandbox, "template", chart, "--namespace", SYSTEM, "--set", option)


def test_helm_test_passes_and_the_operator_has_rights_nowhere_else(sandbox, kubectl):
    helm(sandbox, "test", "specrelease", "--namespace", SYSTEM, "--logs")
    account = f"--as=system:serviceaccount:{SYSTEM}:specrelease"
    assert kubectl("auth", "can-i", "create", "deployments", account).strip() == "yes"
    for namespace in ("kube-system", SYSTEM):
        with pytest.raises(StepFailed):
            replace(kubectl, namespace=namespace)("auth", "can-i", "list", "pods", account)


def test_helm_waits_until_a_release_serves(sandbox, kubectl, model, tmp_path):
    set_gpus(kubectl, 2)
    spec = {
        "replicas": 2,
        "bundle": {"target": {"model": str(model)}, "proposer": {"method": "none"}},
        "canary": {"stages": [{"name": "full", "exposure": 10, "durationSeconds": 3600}]},
        "rollout": {"maxUnavailable": 1},
        "networkPolicy": {},
        "template": {"spec": {"containers": [GPU]}},
    }
    helm(sandbox, "install", "team", users_chart(tmp_path, NAME, **spec), "--wait")
    status = kubectl.follow(NAME, lambda _: True)
    assert (status.stable or status.candidate).ready_pods == 2
    kubectl.follow(NAME, lambda status: status.holds("Promoted"))

    before = kubectl.get("specrel", NAME, "--show-managed-fields")["metadata"]
    helm(sandbox, "upgrade", "team", tmp_path, "--wait")
    assert kubectl.get("specrel", NAME)["metadata"]["generation"] == before["generation"] == 1
    assert [it["manager"] for it in before["managedFields"] if "f:spec" in it["fieldsV1"]] == [
        "helm"
    ]


def test_an_operator_that_is_confined_obeys_a_hold_on_the_cluster(sandbox):
    for verb, held in (("stop", 1), ("start", 0)):
        result = CliRunner().invoke(app, [verb, "-A", "-o", "json"], env=sandbox.env())
        assert result.exit_code == 0, result.output
        (release,) = json.loads(result.stdout)["releases"]
        assert len(release["heldBy"]) == held


def test_helm_fails_on_a_release_that_is_rejected(sandbox, model, tmp_path):
    bundle = {"target": {"model": str(model)}, "proposer": {"method": "ngram"}}
    chart = users_chart(tmp_path, "split", bundle=bundle | {"runtime": {"topology": {"tp": 2}}})
    with pytest.raises(StepFailed, match=r"(?s)Failed.*tp=2"):
        helm(sandbox, "install", "split", chart, "--wait", "--timeout=2m")


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("service", {"selector": {"stray": "1"}}),
        ("networkpolicy", {"ingress": [{}]}),
        ("poddisruptionbudget", {"maxUnavailable": 2}),
        ("deployment", {"revisionHistoryLimit": 7}),
    ],
)
def test_drift_is_repaired(kubectl, kind, change):
    (before,) = kubectl.parts(kind, NAME)
    name = before["metadata"]["name"]
    kubectl("patch", kind, name, "--type=merge", "-p", json.dumps({"spec": change}))
    wait_for("the repair", lambda: kubectl.get(kind, name)["spec"] == before["spec"], 60)


def test_a_network_policy_with_no_clients_opens_the_serving_port_to_nobody(kubectl):
    (rule,) = kubectl.get("networkpolicy", NAME)["spec"]["ingress"]
    assert [it["port"] for it in rule["ports"]] == [8001] and rule["from"]


def test_a_drain_may_take_one_pod_at_a_time(kubectl):
    wait_for("the budget", lambda: kubectl.get("pdb", NAME)["status"]["currentHealthy"] == 2)
    assert kubectl.get("pdb", NAME)["status"]["disruptionsAllowed"] == 1


def test_a_full_cluster_rolls_out_scales_and_rolls_back_under_load(sandbox, kubectl):
    url = sandbox.url(NAME)
    wait_for("the route", lambda: requests.get(f"{url}/health").ok)
    with load(url):
        kubectl.patch(NAME, {"bundle": {"proposer": {"method": "ngram"}}})
        canary = kubectl.follow(NAME, lambda status: status.stage and is_steady(status))
        assert (canary.stable.pods, canary.candidate.pods) == (1, 1)

        target = RELEASE | {"name": NAME}
        autoscaler = {
            "apiVersion": "autoscaling/v2",
            "kind": "HorizontalPodAutoscaler",
            "metadata": {"name": NAME},
            "spec": {"scaleTargetRef": target, "minReplicas": 3, "maxReplicas": 3},
        }
        kubectl("apply", "-f", "-", stdin=json.dumps(autoscaler))
        status = kubectl.follow(
            NAME, lambda status: "Insufficient nvidia.com/gpu" in status.message
        )
        assert (status.attempt, status.replicas) == (canary.attempt, 3)
        assert len(kubectl.get("pods", "-l", status.selector)["items"]) == 3
        kubectl("delete", "hpa", NAME)
        kubectl("scale", "specrel", NAME, "--replicas=2")

        kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=true")
        status = kubectl.follow(NAME, lambda s: s.phase is Phase.ROLLED_BACK and is_steady(s))
        assert status.stable.ready_pods == 2


def test_a_rollback_goes_to_warm_pods_and_an_upgrade_restarts_none(sandbox, kubectl, chart):
    set_gpus(kubectl, 4)
    kubectl.patch(NAME, {"replicas": 1, "rollout": {"keepPriorSeconds": 3600}})
    kubectl.follow(NAME, lambda status: is_steady(status) and status.replicas == 1)
    warm = pod_uids(kubectl)
    with load(sandbox.url(NAME)):
        kubectl.patch(NAME, {"bundle": {"proposer": {"maxDepth": 2}}})
        status = kubectl.follow(NAME, lambda status: status.stage)
        kubectl("annotate", "specrel", NAME, f"{PROMOTE}={status.attempt}")
        kubectl.follow(NAME, lambda status: status.holds("Promoted") and is_steady(status))
        both = pod_uids(kubectl)
        install(sandbox, chart, "--set=operator.replicas=1,runtime.image.tag=next")
        assert warm < both == pod_uids(kubectl)
        kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=true")
        kubectl.follow(NAME, lambda status: status.phase is Phase.ROLLED_BACK)
    assert pod_uids(kubectl) == warm


def test_a_pod_past_the_restricted_level_is_refused_and_explained(kubectl):
    unlatched = {"proposer": {"method": "none", "maxDepth": None}}
    kubectl.patch(NAME, {"bundle": unlatched, "template": {"spec": {"hostNetwork": True}}})
    kubectl.follow(NAME, lambda status: 'violates PodSecurity "restricted' in status.message)


def test_pods_of_a_second_hardware_class_are_certified_by_themselves(kubectl):
    def classes():
        kept = [it["data"].get("receipt.json") for it in kubectl.parts("configmaps", NAME)]
        return {json.loads(text)["hardware"] for text in kept if text}

    (first,) = classes()
    if first not in ("cpu-avx512", "cpu-avx2"):
        pytest.skip("this processor has one class of kernels")
    older = GPU | {"env": [*ON_CPU, {"name": "SPECRELEASE_INSTRUCTION_SET", "value": "portable"}]}
    kubectl.patch(NAME, {"template": {"spec": {"hostNetwork": None, "containers": [older]}}})
    wait_for("a second receipt", lambda: classes() == {first, "cpu-x86-64"})
    status = kubectl.follow(NAME, lambda it: it.stage and is_steady(it) and not it.holds("Stalled"))
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}={status.attempt}")
    kubectl.follow(NAME, lambda status: status.holds("Promoted"))


def test_deleting_a_release_drains_it_and_keeps_its_events(sandbox, kubectl):
    kubectl.patch(NAME, {"rollout": {"keepPriorSeconds": 0}})
    wait_for("one pod", lambda: len(kubectl.parts("pods", NAME)) == 1)
    body = ENDLESS | {"stream": True}
    with requests.post(f"{sandbox.url(NAME)}/v1/completions", json=body, stream=True) as reply:
        events = (line for line in reply.iter_lines() if line)
        assert b'"text"' in next(events)
        kubectl("delete", "specrel", NAME)
        wait_for("the pod's deletion", lambda: not pod_uids(kubectl))
        # Long enough to read what was buffered, and for an idle pod to have gone.
        until = time.monotonic() + 2 * DEFAULT_PROXY_LAG_SECONDS
        while time.monotonic() < until:
            assert b'"text"' in next(events)
        assert kubectl.parts("pods", NAME)
    wait_for("the pod to end", lambda: not kubectl.parts("pods", NAME))
    assert kubectl.parts("disableevents", NAME)
