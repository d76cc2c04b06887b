"""Namespaces that refuse and starve a release, on the real API server and scheduler. In order."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from hack.support import ROOT
from hack.support.kubectl import wait_for
from hack.support.tiny import write_checkpoint
from specrelease_cli.main import app
from tests.api.samples import DIGEST
from tests.cli.importing.sources import GROUPS, group
from tests.end_to_end.conftest import BUDGETED, create
from tests.end_to_end.test_operator import NAME, release

pytestmark = pytest.mark.cluster

SIZED = {"requests": {"cpu": 1, "memory": "1Gi"}, "limits": {"cpu": 1, "memory": "1Gi"}}
EVERYTHING = dict.fromkeys(("requests.cpu", "limits.cpu"), 8)
EVERYTHING |= dict.fromkeys(("requests.memory", "limits.memory"), "8Gi")
STOCK = {
    "target": {"model": "org/m"},
    "proposer": {"method": "ngram"},
    "runtime": {"engine": "vllm"},
}


def template(resources=SIZED, labels=None, **pod):
    spec = {"containers": [{"name": "runtime", "resources": resources}]} | pod
    return {"metadata": {"labels": labels or {}}, "spec": spec}


REMOTE = {
    "target": {"model": "org/m"},
    "proposer": {"method": "draft", "model": "org/d", "placement": "remote"},
}
DRAFTERS = {"replicas": 3, "template": template()}


@pytest.fixture(scope="module")
def strict(kubectl):
    """Its quota wants requests and limits of every container, and nothing fills them in."""
    kubectl("create", "namespace", "strict")
    strict = replace(kubectl, namespace="strict")
    create(strict, "ResourceQuota", "all", hard=EVERYTHING)
    wait_for("the quota", lambda: strict.get("quota", "all")["status"])
    return strict


def validate(sandbox, namespace, **spec):
    words = ["validate", "--cluster", "-n", namespace, "-"]
    return CliRunner().invoke(
        app, words, input=release(**{"bundle": STOCK} | spec), env=sandbox.env()
    )


def test_a_stock_releases_pods_pass_a_quota_and_the_dry_run_stores_nothing(sandbox, strict):
    result = validate(sandbox, "strict", template=template(), networkPolicy={})
    assert result.exit_code == 0 and "operator" not in result.stderr, result.output
    assert not strict.get("specrel,jobs,pods,deployments,services,secrets,pdb")["items"]


@pytest.mark.parametrize(
    ("namespace", "spec", "words"),
    [
        ("strict", {}, ("must specify limits.cpu", "resources in spec.template")),
        ("strict", {"template": template(), "replicas": 3}, ("9 of limits.cpu", "spec.replicas")),
        (
            "strict",  # Either workload would fit alone.
            {"bundle": REMOTE, "template": template(), "replicas": 6, "drafter": DRAFTERS},
            ("9 pods take 9 of limits.cpu",),
        ),
        (
            "strict",
            {"bundle": REMOTE, "template": template(), "drafter": {"template": template({})}},
            ("must specify limits.cpu", "resources in spec.drafter.template"),
        ),
        ("default", {"service": {"inferencePool": "p"}}, ("InferencePool p", "unset spec.service")),
        (
            "default",
            {"template": template(hostPID=True)},
            ("violates PodSecurity", "spec.template"),
        ),
        ("default", {"template": template(serviceAccountName="x")}, ("serviceAccountName",)),
        ("default", {"template": template(labels=BUDGETED)}, ("spec.disruptionBudget.enabled",)),
        ("default", {"service": {"name": "kubernetes"}}, ("it exists", "spec.service.name")),
        (
            "default",
            {"sealing": {"resources": {"requests": {"memory": "1Mi"}}}},
            ("minimum memory usage per Container is 512Mi", "spec.sealing.resources"),
        ),
    ],
)
def test_validate_quotes_the_cluster_and_names_the_setting(sandbox, strict, namespace, spec, words):
    result = validate(sandbox, namespace, **spec)
    assert result.exit_code == 1 and all(it in result.stderr for it in words), result.output


def test_validate_warns_of_a_quota_with_no_room_for_a_canary(sandbox, strict):
    result = validate(sandbox, "strict", template=template(), replicas=2)
    assert result.exit_code == 0 and "in a canary 3 pods take 9" in result.stderr, result.output


def says(kubectl, *words):
    return kubectl.follow(
        NAME, lambda status: all(it in status.message for it in words), seconds=120
    )


def test_status_quotes_a_limit_range_that_refuses_the_sealing_pod(strict, tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model") / "tiny")
    create(strict, "LimitRange", "large", limits=[{"type": "Container", "min": {"memory": "1Gi"}}])
    bundle = {"target": {"model": str(model)}, "proposer": {"method": "none"}}
    with_gpu = SIZED | {"limits": SIZED["limits"] | {"nvidia.com/gpu": 1}}
    strict("apply", "-f", "-", stdin=release(bundle=bundle, template=template(with_gpu)))
    assert says(strict, "per Container is 1Gi", "spec.sealing.resources").holds("Stalled")


def test_the_sealing_pod_runs_on_a_node_that_is_tainted_for_its_gpus(strict):
    gpus = {"nvidia.com/gpu": "1"}
    patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
    strict("patch", "node", "sandbox", "--subresource=status", "--type=merge", "-p", patch)
    strict("taint", "node", "sandbox", "nvidia.com/gpu=present:NoSchedule")
    strict.patch(NAME, {"sealing": {"resources": SIZED}})
    # This cluster adds no toleration to the pod that asks for the GPU.
    assert says(strict, "untolerated taint", "spec.template.spec.tolerations").release_id
    strict("taint", "node", "sandbox", "nvidia.com/gpu-")


def test_a_release_that_is_scaled_to_zero_is_ready(strict):
    strict.patch(NAME, {"replicas": 0})
    strict.follow(NAME, lambda status: status.holds("Ready") and not status.holds("Reconciling"))


GROUP_CRDS = ROOT.parent / "shared/crds/lws-v0.10.0"
GROUP = "leaderworkerset.sigs.k8s.io"
SPANNING = {"engine": "sglang", "image": f"e@{DIGEST}", "topology": {"tp": 4, "nodes": 2}}
needs_groups = pytest.mark.skipif(
    not GROUP_CRDS.exists(), reason="LeaderWorkerSet's CRD is not beside the project"
)


def act_as_the_controller(kubectl, stored):
    """Its two StatefulSets for the first group. The leader is left unscheduled."""
    name, group = stored["metadata"]["name"], stored["spec"]["leaderWorkerTemplate"]
    group["leaderTemplate"]["spec"]["schedulerName"] = "none"
    for start, (title, role) in enumerate(((name, "leader"), (f"{name}-0", "worker"))):
        pod = group[f"{role}Template"]
        pod["metadata"]["labels"] |= {f"{GROUP}/name": name, f"{GROUP}/worker-index": str(start)}
        spec = {"selector": {"matchLabels": pod["metadata"]["labels"]}, "template": pod}
        create(kubectl, "StatefulSet", title, "apps/v1", ordinals={"start": start}, **spec)


@needs_groups
def test_a_replica_that_spans_nodes_is_a_leader_worker_set_once_there_are_such(sandbox, strict):
    model = strict.get("specrel", NAME)["spec"]["bundle"]["target"]
    strict("delete", "specrel", NAME)
    strict("delete", "limitrange", "large")
    large = {"limits": {"cpu": 4, "memory": "1Gi", "nvidia.com/gpu": 2}}
    bundle = {"target": model, "proposer": {"method": "none"}, "runtime": SPANNING}
    spec = {"bundle": bundle, "template": template(large), "networkPolicy": {}}
    strict("apply", "-f", "-", stdin=release(**spec))
    says(strict, "install LeaderWorkerSet")
    strict("create", *(f"--filename={it}" for it in GROUP_CRDS.glob("*.yaml")))
    wait_for("the CRD", lambda: "leaderworkersets" in strict("api-resources", "-o", "name"))
    (stored,) = wait_for("the set", lambda: strict.parts("leaderworkersets", NAME))
    assert stored["spec"]["leaderWorkerTemplate"]["size"] == 2 and not strict.parts("deploy", NAME)
    assert "2 pods take 10 of limits.cpu" in validate(sandbox, "strict", **spec).stderr
    # Were the API server to respell or prune any of it, the operator would write it for ever.
    assert strict.parts("leaderworkersets", NAME)[0]["metadata"] == stored["metadata"]


@needs_groups
def test_a_group_is_one_replica_whose_workers_troubles_are_its_own(strict):
    (stored,) = strict.parts("leaderworkersets", NAME)
    leader = stored["metadata"]["name"] + "-0"
    act_as_the_controller(strict, stored)
    says(strict, f"{leader}-1", "exceeded quota")
    strict("delete", "quota", "all")
    strict("annotate", "statefulset", leader, "again=now")
    status = says(strict, "Insufficient nvidia.com/gpu", f"in its worker {leader}-1")
    assert (status.replicas, (status.stable or status.candidate).pods) == (1, 1)
    selector = ",".join(map("=".join, strict.get("service", NAME)["spec"]["selector"].items()))
    assert strict("get", "pods", "-l", selector, "-o", "name").split() == [f"pod/{leader}"]
    wait_for("the budget", lambda: strict.get("pdb", NAME)["status"]["expectedPods"] == 2)


@needs_groups
def test_a_set_is_imported_from_the_cluster_and_goes_with_its_release(sandbox, strict):
    theirs = group(*GROUPS["ray"]) | {"apiVersion": "leaderworkerset.x-k8s.io/v1"}
    strict("create", "-f", "-", stdin=json.dumps(theirs))
    result = CliRunner().invoke(app, ["import", "lws/llm", "-n", "strict"], env=sandbox.env())
    assert "workerCommand" in result.stdout, result.output
    strict.patch(NAME, {"replicas": 0})
    wait_for("no group", lambda: strict.parts("lws", NAME)[0]["spec"]["replicas"] == 0)
    strict("delete", "specrel", NAME)
    wait_for("the garbage collector", lambda: not strict.parts("lws", NAME))
