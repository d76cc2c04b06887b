"""A cluster that the released version set up, after the chart is upgraded. Tests run in order."""

import json
import os
import subprocess
from dataclasses import dataclass, replace

import huggingface_hub
import pytest
import requests
import yaml

from hack.support.cluster import assert_no_trouble
from hack.support.kubectl import Kubectl, wait_for
from hack.support.streams import Streams
from specrelease_api.bundle import digest_of
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, REVISION_LABEL, ROLLBACK, SPECULATIVE_LABEL
from specrelease_api.status import Phase
from specrelease_sandbox.cluster import Sandbox
from tests.pod.agent.models import write_ascii_checkpoint
from tests.pod.sealing import loopback_hub
from tests.upgrade.released import COMMIT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

SYSTEM = "specrelease-system"
RELEASES = PROMOTED, LATCHED, CANARY, STOCK = "promoted", "latched", "canary", "stock"
MISSEALED = "missealed"
NGRAM = {"method": "ngram", "maxDepth": 8}
# One letter over and over, so that every draft is accepted and the gain is beyond doubt.
BODY = {"prompt": "aaaa", "max_tokens": 200, "temperature": 0, "logit_bias": {"67": 100}}
STREAMED = BODY | {"stream_options": {"include_usage": True}}
STAGES = {
    "stages": [{"name": "full", "exposure": 90, "weight": 50}],
    "gate": {
        "blockSeconds": 1,
        "blockDecodeTimes": 0,
        "looks": [20, 40, 80],
        "alpha": 0.05,
        "tailQuantile": 0.5,
        "maxTailIncreasePercent": 1000,
        "maxTtftIncreasePercent": 1000,
        "peakConcurrency": 0.1,
    },
}


@dataclass(frozen=True)
class Before:
    pods: dict
    receipts: dict
    statuses: dict
    operator_log: str
    sealed_file: str


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory, model):
    """Its hub cache holds a model in the layout that the released version sealed wrongly."""
    cache = tmp_path_factory.mktemp("cache")
    with loopback_hub.serving_a_hub(cache) as hub:
        hub.publish(model)
        huggingface_hub.snapshot_download(loopback_hub.NAME)
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_HUB_OFFLINE", "1")
        sandbox.up(None, detach=False)
    yield sandbox
    sandbox.down()
    assert_no_trouble(sandbox)


@pytest.fixture(scope="module")
def kubectl(sandbox):
    return Kubectl(sandbox.env())


@pytest.fixture(scope="module")
def before(sandbox, kubectl, old, new, model, tmp_path_factory):
    """Sets the releases up with the old version, and then upgrades."""
    for part in ("operator", "runtime"):
        sandbox.push_image(f"specrelease-{part}:{COMMIT}", [old.packages])
    install(
        sandbox, old.chart, f"--set-string=operator.image.tag={COMMIT},runtime.image.tag={COMMIT}"
    )
    stock = {
        "target": {"model": str(write_ascii_checkpoint(tmp_path_factory.mktemp("ascii")))},
        "proposer": NGRAM,
        "runtime": {"engine": "llama.cpp", "args": ["--threads", "1", "--poll", "0"]},
    }
    apply(kubectl, STOCK, stock)
    apply(kubectl, PROMOTED, own(model, NGRAM | {"maxDepth": 4}))
    for name in (LATCHED, CANARY):
        apply(kubectl, name, own(model, {"method": "none"}))
    for name in (STOCK, PROMOTED):
        promote(kubectl, name)
    for name in (LATCHED, CANARY):
        kubectl.follow(name, lambda status: status.holds("Promoted"))
    for name in (PROMOTED, LATCHED, CANARY):
        apply(kubectl, name, own(model))
    promote(kubectl, PROMOTED)
    kubectl.follow(LATCHED, lambda status: status.phase is Phase.CANARY)
    kubectl("annotate", "specrel", LATCHED, f"{ROLLBACK}=true")
    kubectl.follow(LATCHED, lambda status: status.phase is Phase.ROLLED_BACK)
    kubectl.follow(CANARY, lambda status: status.phase is Phase.CANARY)
    with Streams(url_of(sandbox, CANARY), [STREAMED]):
        kubectl.follow(CANARY, lambda status: pairs_of(status) >= 2)
    apply(kubectl, MISSEALED, own(loopback_hub.NAME))
    kubectl.follow(MISSEALED, lambda status: "has changed since it was sealed" in status.message)

    statuses = {name: settled(kubectl, name) for name in RELEASES}
    assert statuses[CANARY].phase is Phase.CANARY
    state = Before(
        pods={name: pods(kubectl, name) for name in RELEASES},
        receipts={name: receipts(kubectl, name) for name in RELEASES},
        statuses=statuses,
        operator_log=leader_log(kubectl),
        sealed_file=old.run("seal", PROMOTED, env=sandbox.env()).stdout,
    )
    with Streams(url_of(sandbox, PROMOTED), [STREAMED], clients=1, pause=0.2) as streams:
        install(sandbox, new.chart)
        operators = replace(kubectl, namespace=SYSTEM)
        wait_for("the old operator to go", lambda: COMMIT not in operators("get", "pods", "-oyaml"))
        for name in RELEASES:  # An answer shows that the new operator has been over each.
            kubectl("annotate", "specrel", name, f"{ROLLBACK}=sideways")
        for name in RELEASES:
            kubectl.follow(name, lambda status: status.commands[-1].value == "sideways")
    assert streams.ended and streams.failures == []
    return state


def install(sandbox, chart, *options):
    command = ["helm", "upgrade", "--install", "specrelease", chart, "--namespace", SYSTEM]
    command += ["--create-namespace", "--wait", "--set=operator.replicas=1", *options]
    subprocess.run(command, env=os.environ | sandbox.env(), check=True)


def own(model, proposer=NGRAM):
    return {
        "target": {"model": str(model)},
        "proposer": proposer,
        "runtime": {"maxBatch": 2},
        "controller": {"policy": "fixed_k"},
    }


def apply(kubectl, name, bundle):
    document = {"apiVersion": "specrelease.io/v1alpha1", "kind": "SpeculativeRelease"}
    spec = {"bundle": bundle, "canary": STAGES}
    document |= {"metadata": {"name": name}, "spec": spec}
    kubectl("apply", "-f", "-", stdin=json.dumps(document))


def promote(kubectl, name):
    status = kubectl.follow(name, lambda status: status.phase is Phase.CANARY)
    kubectl("annotate", "specrel", name, f"{PROMOTE}={status.attempt}")
    kubectl.follow(name, lambda status: status.holds("Promoted"))


def pairs_of(status):
    return status.progress.stages[-1].pairs or 0


def settled(kubectl, name):
    """With no pod starting or stopping."""

    def is_settled(status):
        ready = [
            "deletionTimestamp" not in pod["metadata"]
            and all(
                it["ready"] for it in pod["status"].get("containerStatuses", [{"ready": False}])
            )
            for pod in kubectl.parts("pods", name)
        ]
        return all(ready) and status.holds("Ready") and not status.are_pods_changing

    return kubectl.follow(name, is_settled)


def pods(kubectl, name):
    """Each one's UID and its containers' restarts, by name."""
    return {
        pod["metadata"]["name"]: (
            pod["metadata"]["uid"],
            [it["restartCount"] for it in pod["status"].get("containerStatuses", [])],
        )
        for pod in kubectl.parts("pods", name)
    }


def receipts(kubectl, name):
    names = (it["metadata"]["name"] for it in kubectl.parts("configmaps", name))
    return {it for it in names if "-receipt-" in it}


def labels(kubectl, name, key):
    return [pod["metadata"]["labels"].get(key) for pod in kubectl.parts("pods", name)]


def leader_log(kubectl):
    return replace(kubectl, namespace=SYSTEM)("logs", "deployment/specrelease")


def all_run(version, kubectl, name):
    container = "agent" if name == STOCK else "runtime"
    return all(version.wrote(kubectl("logs", pod, "-c", container)) for pod in pods(kubectl, name))


def url_of(sandbox, name):
    url = sandbox.url(name)
    wait_for(f"a route to {name}", lambda: requests.get(f"{url}/health", timeout=60).ok)
    return url


def answered_by(sandbox, name):
    reply = requests.post(f"{url_of(sandbox, name)}/v1/completions", json=BODY, timeout=60)
    return reply.json()["system_fingerprint"] if reply.ok else None


def rung_of(kubectl, pod):
    """By the pod's own word."""
    metrics = kubectl("get", "--raw", f"/api/v1/namespaces/default/pods/{pod}:8000/proxy/metrics")
    return next(it for it in Rung if f'specrelease_rung{{rung="{it}"}} 1.0' in metrics)


def assert_promoted_on_proof(sandbox, kubectl, name):
    with Streams(url_of(sandbox, name), [STREAMED]):
        status = kubectl.follow(
            name, lambda it: it.phase is not Phase.CANARY or it.holds("Stalled")
        )
    assert status.phase is Phase.PROMOTED, status.message
    assert status.revision(status.progress.revision).promoted_by == "Gate"


def test_the_operator_is_new_and_the_pods_are_old(before, kubectl, old):
    assert old.wrote(before.operator_log)
    assert "leading in term" in leader_log(kubectl) and not old.wrote(leader_log(kubectl))
    assert all(all_run(old, kubectl, name) for name in RELEASES)


@pytest.mark.parametrize("name", RELEASES)
def test_no_pod_restarts_and_no_release_id_changes(before, kubectl, name):
    was = before.statuses[name]
    status = kubectl.follow(name, lambda it: (it.phase, it.state) == (was.phase, was.state))
    assert [it.release_id for it in status.revisions] == [it.release_id for it in was.revisions]
    assert receipts(kubectl, name) == before.receipts[name], "it was certified again"
    assert (status.release_id, status.attempt) == (was.release_id, was.attempt)
    settled(kubectl, name)
    assert pods(kubectl, name) == before.pods[name]


@pytest.mark.parametrize("verb", ["status", "why", "history", "report"])
def test_the_new_plugin_reads_what_the_old_operator_stored(before, sandbox, new, verb):
    for name in RELEASES:
        assert new.run(verb, name, env=sandbox.env()).stdout


def test_the_canary_goes_on_to_a_verdict(before, sandbox, kubectl):
    was = before.statuses[CANARY]
    assert pairs_of(settled(kubectl, CANARY)) >= pairs_of(was)
    assert_promoted_on_proof(sandbox, kubectl, CANARY)
    settled(kubectl, CANARY)
    assert pods(kubectl, CANARY).items() <= before.pods[CANARY].items()


def test_the_latch_holds_through_another_apply_and_a_scale_up(before, sandbox, kubectl, model):
    stable = before.statuses[LATCHED].stable
    apply(kubectl, LATCHED, own(model))
    kubectl("scale", "specrel", LATCHED, "--replicas=2")
    status = kubectl.follow(LATCHED, lambda status: status.stable.ready_pods == 2)
    assert status.phase is Phase.ROLLED_BACK
    assert set(labels(kubectl, LATCHED, REVISION_LABEL)) == {stable.revision}
    assert {answered_by(sandbox, LATCHED) for _ in range(4)} == {stable.release_id}


def test_a_new_image_is_sealed_by_digest_and_proven_against_old_pods(
    before, sandbox, kubectl, model, old
):
    kubectl("scale", "specrel", LATCHED, "--replicas=1")
    apply(kubectl, LATCHED, own(model, NGRAM | {"maxDepth": 7}))
    kubectl.follow(LATCHED, lambda status: status.phase is Phase.CANARY)
    assert_promoted_on_proof(sandbox, kubectl, LATCHED)
    settled(kubectl, LATCHED)
    (pod,) = kubectl.parts("pods", LATCHED)
    assert pod["spec"]["containers"][0]["image"].startswith("specrelease-runtime@sha256:")
    assert not all_run(old, kubectl, LATCHED)


@pytest.mark.parametrize("name", [PROMOTED, STOCK])
def test_old_pods_are_scaled_up_and_rolled_back(before, sandbox, kubectl, old, new, name):
    kubectl("scale", "specrel", name, "--replicas=2")
    kubectl.follow(name, lambda status: status.stable.ready_pods == 2)
    settled(kubectl, name)
    both = pods(kubectl, name)
    assert len(both) == 2 and before.pods[name].items() < both.items()
    assert all_run(old, kubectl, name)
    wait_for("speculation", lambda: {rung_of(kubectl, it) for it in both} == {Rung.ENABLED})

    new.run("rollback", name, "--to=target-only", "--wait", env=sandbox.env())
    kubectl.follow(name, lambda status: status.state is not Rung.ENABLED)
    if name == STOCK:  # Its K is fixed, so other pods take over.
        wait_for("plain pods", lambda: "false" in labels(kubectl, name, SPECULATIVE_LABEL))
    settled(kubectl, name)
    assert Rung.ENABLED not in {rung_of(kubectl, it) for it in pods(kubectl, name)}
    assert name == STOCK or pods(kubectl, name) == both


def test_a_rollback_reaches_the_release_that_the_old_operator_retained(
    before, sandbox, kubectl, old, new
):
    new.run("rollback", PROMOTED, "--wait", env=sandbox.env())
    kubectl.follow(PROMOTED, lambda status: status.phase is Phase.ROLLED_BACK)
    settled(kubectl, PROMOTED)
    assert answered_by(sandbox, PROMOTED) == before.statuses[PROMOTED].prior.release_id
    assert all_run(old, kubectl, PROMOTED)


def test_an_old_sealed_file_keeps_its_release_id_and_runs_on_its_receipt(
    before, kubectl, new, tmp_path
):
    (file := tmp_path / "sealed.yaml").write_text(before.sealed_file)
    new.run("validate", file)
    _, release = yaml.safe_load_all(before.sealed_file)
    kubectl("create", "namespace", "prod")
    prod = replace(kubectl, namespace="prod")
    prod("apply", "-f", str(file))
    status = prod.follow(PROMOTED, lambda it: it.phase is Phase.CANARY or it.holds("Stalled"))
    assert status.phase is Phase.CANARY, status.message
    assert status.release_id == digest_of(release["spec"]["bundle"])
    prod("delete", "specrel", PROMOTED)


def test_a_retry_repairs_a_seal_with_the_wrong_digest(before, sandbox, kubectl, new):
    wrong = kubectl.follow(MISSEALED, lambda status: not status.holds("Ready")).release_id
    new.run("retry", MISSEALED, env=sandbox.env())
    status = kubectl.follow(MISSEALED, lambda status: status.holds("Ready"))
    assert answered_by(sandbox, MISSEALED) == status.release_id != wrong


def test_an_old_latch_outlives_its_release(before, kubectl, model):
    kubectl("delete", "specrel", LATCHED, "--cascade=foreground")
    apply(kubectl, LATCHED, own(model))
    begun = (None, Phase.PENDING, Phase.CERTIFYING)
    status = kubectl.follow(LATCHED, lambda status: status.phase not in begun)
    assert status.phase in (Phase.DISABLED, Phase.ROLLED_BACK), status.message
    assert status.state is not Rung.ENABLED
