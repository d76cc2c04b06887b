"""A team's own llama.cpp service moves to a release, speculates, rolls back and moves out again."""

import json

import pytest
import requests

from hack.support.kubectl import wait_for
from hack.support.streams import Streams
from specrelease_api.engines import DRIVERS
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, RELEASE_LABEL, ROLLBACK, SPECULATIVE_LABEL
from specrelease_pod.sealing.convert import write_gguf
from tests.end_to_end.conftest import apply
from tests.pod.agent.models import write_ascii_checkpoint

pytestmark = pytest.mark.cluster

ONE_THREAD = ["--threads", "1", "--threads-http", "4", "--poll", "0"]
THEIR_ROUTING = {"selector": {"app": "old"}, "ports": [{"port": 80, "targetPort": 8080}]}
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
HOOK = {"exec": {"command": ["sleep", "3"]}}
BODY = {"prompt": "one two three " * 3, "max_tokens": 100, "temperature": 0}


def start_their_pod(kubectl, file):
    server = {
        "name": "server",
        "image": DRIVERS["llama.cpp"].image,
        "args": ["-m", str(file), "--alias", "old", "--host", "0.0.0.0", *ONE_THREAD],
        "securityContext": RESTRICTED,
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8080}, "periodSeconds": 1},
    }
    pod = {
        "metadata": {"labels": {"app": "old"}},
        "spec": {"containers": [server]},
    }
    apply(
        kubectl,
        "apps/v1",
        "Deployment",
        "old",
        selector={"matchLabels": {"app": "old"}},
        template=pod,
    )


def make_their_service(kubectl):
    apply(kubectl, "v1", "Service", "llm", **THEIR_ROUTING)
    backend = {"service": {"name": "llm", "port": {"number": 80}}}
    rules = [{"http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}}]
    apply(kubectl, "networking.k8s.io/v1", "Ingress", "llm", rules=rules)


def kinds(kubectl):
    labels = (pod["metadata"]["labels"] for pod in kubectl.parts("pods", "tiny"))
    return sorted(it[SPECULATIVE_LABEL] for it in labels if SPECULATIVE_LABEL in it)


def promote_and_roll_back(kubectl, url):
    status = kubectl.follow("tiny", lambda s: s.stage and s.progress.stages[-1].pairs)
    assert 0 < status.progress.stages[-1].exposure < 90 and status.holds("Limited")
    assert kinds(kubectl) == ["false", "true"]
    for deployment in kubectl.parts("deployments", "tiny"):
        pod = deployment["spec"]["template"]["spec"]
        assert all("@sha256:" in it["image"] for it in pod["initContainers"] + pod["containers"])

    def may_drain():
        budget = kubectl.get("pdb", "tiny")["status"]
        return (budget["expectedPods"], budget["disruptionsAllowed"]) == (1, 1)

    wait_for("a budget without the pod that rests", may_drain)

    kubectl("annotate", "specrel", "tiny", f"{PROMOTE}={status.attempt}")
    wait_for("only a pod that speculates", lambda: kinds(kubectl) == ["true"])
    metrics = requests.get(f"{url}/metrics", timeout=60).text
    assert "llamacpp:tokens_predicted_total" in metrics
    assert 'specrelease_rung{rung="ENABLED"} 1.0' in metrics

    kubectl("annotate", "specrel", "tiny", f"{ROLLBACK}=UNLOADED")
    status = kubectl.follow("tiny", lambda status: status.state is Rung.UNLOADED)
    events = kubectl.disable_events("tiny", status.release_id)
    assert [it.state_after for it in events] == list(Rung)[1:5]


def test_no_stream_fails_on_the_way_in_through_a_canary_down_the_ladder_and_out(
    kubectl, sandbox, tmp_path
):
    # With few characters its output repeats, so that certification sees drafts.
    checkpoint, file = write_ascii_checkpoint(tmp_path / "tiny", 4), tmp_path / "tiny/old.gguf"
    write_gguf(checkpoint, file, "float32")
    make_their_service(kubectl)
    apply(
        kubectl,
        *("specrelease.io/v1alpha1", "SpeculativeRelease", "tiny"),
        bundle={
            "target": {"model": str(checkpoint), "dtype": "float32"},
            "proposer": {"method": "ngram"},
            "runtime": {"engine": "llama.cpp", "args": ONE_THREAD},
        },
        service={"name": "llm", "port": 80},
        template={"spec": {"containers": [{"name": "runtime", "lifecycle": {"preStop": HOOK}}]}},
        # No look is reached, so that no timing decides anything.
        canary={
            "stages": [{"name": "full", "exposure": 90}],
            "gate": {"blockSeconds": 0.5, "blockDecodeTimes": 0, "looks": [640]},
        },
    )
    # Only now, since the sandbox shows pods the folders that a release has named.
    wait_for("the sealing Job", lambda: kubectl.parts("pods,deployments", "tiny"))
    start_their_pod(kubectl, file)
    url = sandbox.gateway_url
    wait_for("their pod", lambda: requests.get(f"{url}/health", timeout=60).ok)

    def reaches(*, theirs):
        since = len(streams.ended)
        wait_for("a move", lambda: theirs in [it == "old" for *_, it in streams.ended[since:]])

    # A bare llama-server offers keep-alive and then hangs up after each stream, so Traefik fails a
    # request that comes just as another ends. The agent does not, and gets a second client.
    with Streams(url, [BODY], clients=1, pause=0.1) as streams:
        reaches(theirs=True)
        kubectl("label", "service", "llm", f"{RELEASE_LABEL}=tiny")
        reaches(theirs=False)
        with Streams(url, [BODY], clients=1, pause=0.05) as more:
            promote_and_roll_back(kubectl, url)

        undo = [
            {"op": "replace", "path": f"/spec/{k}", "value": v} for k, v in THEIR_ROUTING.items()
        ]
        undo.append({"op": "remove", "path": "/metadata/labels/specrelease.io~1release"})
        kubectl("patch", "service", "llm", "--type=json", "-p", json.dumps(undo))
        kubectl("delete", "specrel", "tiny")
        reaches(theirs=True)
        wait_for("the release's pods to go", lambda: not kinds(kubectl))
    assert streams.failures + more.failures == []
    assert len({name for *_, name in streams.ended}) == 2
    assert kubectl.get("service", "llm")["spec"]["selector"] == THEIR_ROUTING["selector"]
