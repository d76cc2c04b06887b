"""`tests/end_to_end/test_groups.py` has the real schema."""

import socket
import subprocess
import sys

import pytest

from specrelease_api import pod as contract
from specrelease_api.engines import with_control
from specrelease_api.release import ReleaseSpec
from specrelease_api.validation import validate
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.workloads import WORKLOADS
from tests.api.engines.test_drivers import DEFINED
from tests.api.samples import BUNDLE
from tests.links import CHART, OURS

RELEASE = {"metadata": {"namespace": "a", "name": "chat", "uid": "1"}, "spec": {}}
RUNTIME = {"engine": "vllm", "image": "e", "imageGeneration": 2, "topology": {"tp": 4, "nodes": 2}}


def manifests(runtime=(), **spec):
    spec = ReleaseSpec(bundle=BUNDLE | {"runtime": RUNTIME | dict(runtime)}, **spec)
    return Manifests(RELEASE, spec, OURS, CHART)


def group(runtime=(), replicas=1, **spec):
    made = manifests(runtime, **spec)
    return made.deployment("r", made.spec.bundle, replicas, speculative=True)


def roles(stored):
    return [template for template, _ in WORKLOADS[stored["kind"]].templates(stored)]


@pytest.mark.parametrize(("engine", "more"), [("vllm", ["--headless"]), ("sglang", [])])
def test_workers_run_the_leaders_engine_and_join_it_by_flags_that_the_engine_has(engine, more):
    leader, worker = (
        it["spec"]["containers"][0]["args"] for it in roles(group({"engine": engine}))
    )
    assert worker == leader + more and "--speculative" in str(worker)
    assert leader[-6:-2] == ["--nnodes", "2", "--node-rank", "$(LWS_WORKER_INDEX)"]
    assert leader[-1].startswith("$(LWS_LEADER_ADDRESS)")
    known = {flag for names in DEFINED[engine]["flags"] for flag in names.split()}
    assert {it for it in worker if it.startswith("--")} <= known


def test_only_the_leader_is_selected_probed_scraped_and_given_the_key():
    selector = manifests().service(None)["spec"]["selector"]
    for template, leads in zip(roles(group()), (True, False), strict=True):
        assert (selector.items() <= template["metadata"]["labels"].items()) == leads
        for mark in ("'agent'", "Probe", "prometheus.io", "specrelease-identity"):
            assert (mark in str(template)) == leads, mark


def test_the_budget_counts_groups_and_the_policies_let_a_groups_pods_talk():
    made = manifests(replicas=4, disruptionBudget={"maxUnavailable": "25%"}, networkPolicy={})
    of_workers, budget, of_leaders = (it["spec"] for it in made.guards([made.spec.bundle]))
    assert budget["maxUnavailable"] == 1
    assert budget["selector"]["matchExpressions"][0]["values"] == ["runtime", "worker"]
    for policy in (of_workers, of_leaders):
        assert policy["ingress"][-1] == {"from": [{"podSelector": budget["selector"]}]}


@pytest.mark.parametrize("replicas", [0, 1, 3])
def test_the_pace_never_comes_to_nothing_which_its_webhook_would_refuse(replicas):
    strategy = group(replicas=replicas, rollout={"maxSurge": 0})["spec"]["rolloutStrategy"]
    assert strategy["rollingUpdateConfiguration"] == {"maxSurge": 0, "maxUnavailable": 1}


@pytest.mark.parametrize(
    ("ready", "wanted", "size"),
    [("111", 2, 2), ("011", 2, 3), ("010", 1, 2), ("011", 0, 0), ("001", 5, 5)],
)
def test_a_set_does_not_shrink_past_the_groups_that_must_stay_ready(ready, wanted, size):
    stored = group(replicas=3)
    labels = {"leaderworkerset.sigs.k8s.io/name": (name := stored["metadata"]["name"])}
    pods = [
        {
            "kind": "Pod",
            "metadata": {"name": f"{name}-{index}", "labels": labels},
            "status": {"conditions": [{"type": "Ready", "status": str(it == "1")}]},
        }
        for index, it in enumerate(ready)
    ]
    assert WORKLOADS[stored["kind"]].least_size(stored, pods, wanted) == size


def test_a_worker_that_is_told_to_stop_waits_until_its_leader_has_drained():
    hook = roles(group())[1]["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    with socket.create_server(("127.0.0.1", 0)) as leader:
        script = hook[-1].replace(str(contract.KUBELET_PORT), str(leader.getsockname()[1]))
        command, env = [sys.executable, "-c", script], {contract.LEADER_VARIABLE: "127.0.0.1"}
        with subprocess.Popen(command, env=env) as worker, leader.accept()[0] as asked:
            assert asked.recv(1000).startswith(b"GET /drained ") and worker.poll() is None
            asked.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    assert worker.returncode == subprocess.run(command, env=env).returncode == 0


def test_a_group_is_switched_by_replacing_it():
    assert with_control(manifests().spec.bundle).runtime.control == "restart"


@pytest.mark.parametrize(
    ("name", "runtime", "field"),
    [
        ("a" * 33, {}, "metadata.name"),
        ("a", {"engine": "llama.cpp"}, "topology.nodes"),
        ("a", {"engine": "specrelease"}, "topology.nodes"),
        ("a", {"topology": {"tp": 4, "nodes": 3}}, "topology.nodes"),
        ("a", {"topology": {"tp": 8, "nodes": 2}}, "each of 2 pods 2"),
        ("a", {"args": ["--nnodes=4"]}, "runtime.args"),
        ("a", {"workerCommand": ["ray"], "topology": {}}, "workerCommand"),
        ("a", {"workerCommand": ["ray", "--hf-token=x"]}, "workerCommand"),
        ("a", {}, None),
    ],
)
def test_validate_names_what_keeps_a_group_from_starting(name, runtime, field):
    own = {"name": "runtime", "resources": {"limits": {"nvidia.com/gpu": 2}}}
    spec = {
        "bundle": BUNDLE | {"runtime": RUNTIME | runtime},
        "template": {"spec": {"containers": [own]}},
    }
    head = {"apiVersion": "specrelease.io/v1alpha1", "kind": "SpeculativeRelease"}
    found = " ".join(map(str, validate(head | {"metadata": {"name": name}, "spec": spec})))
    assert field in found if field else not found
