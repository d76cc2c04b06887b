"""One installation's life under a real kubelet and kube-proxy, with a tiny model. In order.

The chart is installed as it is, under Pod Security `restricted`, and every image comes from a
registry that asks for a password. Clients run in a pod and use the Service's own address, and each
of their streams must be whole and have the same text.
"""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from hack.support.cluster import CHART
from hack.support.kubectl import wait_for
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, RETRY, ROLLBACK
from specrelease_api.pod import SHIM_FOLDER
from tests.node.conftest import NAME, PATIENCE

pytestmark = [pytest.mark.timeout(5400), pytest.mark.usefixtures("helm")]

PULLING = {"imagePullSecrets": [{"name": "registry"}]}
UNHURRIED = {
    "startupProbe": {"periodSeconds": 10, "timeoutSeconds": 30, "failureThreshold": 360},
    "readinessProbe": {"periodSeconds": 10, "timeoutSeconds": 30},
    "livenessProbe": {"periodSeconds": 30, "timeoutSeconds": 30, "failureThreshold": 10},
}
"""An emulated node has little time for probes, and is slow to answer them."""
OPERATORS = "pods", "-l", "app.kubernetes.io/name=specrelease"


def apply(kubectl, name, runtime, **container):
    container |= {"name": "runtime", "volumeMounts": [{"name": "model", "mountPath": "/model"}]}
    container |= UNHURRIED
    pod = PULLING | {
        # Each pod then asks the registry for its sealed digest, as one on another node would.
        "containers": [container | {"imagePullPolicy": "Always"}],
        "volumes": [{"name": "model", "configMap": {"name": "model"}}],
    }
    spec = {
        "bundle": {
            "target": {"model": "/model", "dtype": "float32"},
            "proposer": {"method": "ngram", "maxDepth": 3},
            "runtime": runtime | {"maxBatch": 2, "maxContext": 1024},
            "controller": {"policy": "fixed_k"},
        },
        "template": {"spec": pod},
        "canary": {
            "stages": [{"name": "full", "exposure": 90}],
            "gate": {"looks": [640], "peakConcurrency": 2},  # So that no timing decides anything.
        },
    }
    release = {"apiVersion": "specrelease.io/v1alpha1", "kind": "SpeculativeRelease"}
    release |= {"metadata": {"name": name}, "spec": spec}
    kubectl("apply", "-f", "-", stdin=json.dumps(release))
    wait_for("a status", lambda: kubectl.get("specrel", name).get("status"), PATIENCE)
    status = kubectl.follow(name, lambda it: it.stage, seconds=PATIENCE)
    kubectl("annotate", "specrel", name, f"{PROMOTE}={status.attempt}")
    return reach(kubectl, name, Rung.ENABLED)


def reach(kubectl, name, rung):
    return kubectl.follow(name, lambda it: it.state is rung and it.holds("Ready"), seconds=PATIENCE)


def steer(kubectl, name, rung):
    attempt = kubectl.get("specrel", name)["status"]["attempt"]
    order = f"{RETRY}={attempt}" if rung is Rung.ENABLED else f"{ROLLBACK}={rung}"
    kubectl("annotate", "--overwrite", "specrel", name, order)
    return reach(kubectl, name, rung)


def serving_pod(kubectl, name):
    (pod,) = (it for it in kubectl.parts("pods", name) if it["spec"]["restartPolicy"] == "Always")
    return pod


def python_in(kubectl, pod, container, code):
    return kubectl("exec", pod["metadata"]["name"], "-c", container, "--", "python3", "-c", code)


@contextmanager
def clients(kubectl, target, name, tokens):
    """In a pod, at the Service's own address. Every stream must be whole, and of the same text.

    Yields a function that waits for more of them, and returns all.
    """
    service = kubectl.get("service", name)["spec"]
    url = f"http://{service['clusterIP']}:{service['ports'][0]['port']}/v1/completions"
    code = Path(__file__).with_name("client.py").read_text()
    container = {
        "name": "client",
        "image": target.image("agent"),
        "command": ["python", "-c", code, url, name, str(tokens)],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = PULLING | {"containers": [container], "terminationGracePeriodSeconds": 1}
    spec["securityContext"] = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec}
    kubectl("create", "-f", "-", stdin=json.dumps(pod))
    kubectl("wait", "pod/client", "--for=condition=Ready", f"--timeout={PATIENCE}s")

    def ended():
        return [json.loads(it) for it in kubectl("logs", "client").splitlines()]

    def more():
        least = len(ended()) + 2
        return wait_for("streams", lambda: len(found := ended()) >= least and found, PATIENCE)

    more()
    yield more
    streams = more()
    kubectl("delete", "pod/client")
    assert [it for it in streams if not it["whole"]] == []
    assert len({it["text"] for it in streams}) == 1


def roll_back_under_streams(kubectl, target, name, tokens):
    with clients(kubectl, target, name, tokens) as more:
        status = steer(kubectl, name, Rung.TARGET_ONLY)
        streams = more()
    events = kubectl.disable_events(name, status.release_id)
    assert [it.state_after for it in events] == [Rung.DRAINING, Rung.TARGET_ONLY]
    stopped = events[-1].last_speculative_round_time.timestamp()
    assert any(it["opened"] < stopped < it["ended"] for it in streams)


def lives(kubectl, name):
    pod = serving_pod(kubectl, name)
    return pod["metadata"]["uid"], [it["restartCount"] for it in pod["status"]["containerStatuses"]]


def leader(system):
    holder = system.get("lease", NAME)["spec"].get("holderIdentity") or ""
    names = (it["metadata"]["name"] for it in system.get(*OPERATORS)["items"])
    return next((it for it in names if holder.startswith(it)), None)


def assert_is_pinned(pod, repositories):
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"]["containerStatuses"]
    digests = {it["name"]: it["imageID"].rpartition("@")[2] for it in statuses}
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    expected = {name: f"{it}@{digests[name]}" for name, it in repositories.items()}
    assert {it["name"]: it["image"] for it in containers} == expected


def test_the_chart_passes_its_own_test(helm, system, target):
    helm("test")
    pods = system.get(*OPERATORS)["items"]
    restarts = [it["status"]["containerStatuses"][0]["restartCount"] for it in pods]
    assert restarts == [0] * target.operators


def test_a_release_is_sealed_and_pulled_by_digest(kubectl, target):
    apply(kubectl, "own", {})
    assert_is_pinned(serving_pod(kubectl, "own"), {"runtime": target.repository("runtime")})


def test_a_rollback_changes_no_token_of_a_stream_through_the_service(kubectl, target):
    roll_back_under_streams(kubectl, target, "own", 500)


def test_another_operator_takes_over_from_one_that_is_killed(system, kubectl, target):
    before, killed = lives(kubectl, "own"), leader(system)
    with clients(kubectl, target, "own", 50):
        system("delete", "pod", killed, "--grace-period=0", "--force")
        wait_for("a new leader", lambda: leader(system) not in (None, killed), PATIENCE)
        steer(kubectl, "own", Rung.ENABLED)
    assert lives(kubectl, "own") == before


def test_an_upgrade_replaces_the_operator_and_no_serving_pod(helm, system, kubectl, target):
    before, old = lives(kubectl, "own"), leader(system)
    with clients(kubectl, target, "own", 50):
        helm("upgrade", str(CHART), "--reuse-values", "--wait", "--set=runtime.image.tag=newer")
        wait_for("a new leader", lambda: leader(system) not in (None, old), PATIENCE)
        steer(kubectl, "own", Rung.UNLOADED)
    assert lives(kubectl, "own") == before


def test_a_deleted_release_takes_its_pods_along(kubectl):
    kubectl("delete", "specrel", "own")
    wait_for("its pods to go", lambda: not kubectl.parts("pods", "own"), PATIENCE)


def test_the_shim_runs_in_a_vllm_image_that_has_nothing_of_ours(kubectl, target):
    runtime = {"engine": "vllm", "image": target.image("vllm"), "control": "live"}
    runtime["args"] = ["--enforce-eager", "--kv-cache-memory-bytes", "20M"]
    status = apply(kubectl, "stock", runtime, env=[{"name": "OMP_NUM_THREADS", "value": "1"}])
    assert any("is switched live" in it.message for it in status.conditions)
    pod, agent = serving_pod(kubectl, "stock"), target.repository("agent")
    assert_is_pinned(pod, {"stage": agent, "runtime": target.repository("vllm"), "agent": agent})
    find = "from importlib.util import find_spec; print(find_spec({!r}))"
    assert python_in(kubectl, pod, "runtime", find.format("specrelease_pod")) == "None\n"
    assert python_in(kubectl, pod, "agent", find.format("torch")) == "None\n"
    variables = python_in(kubectl, pod, "runtime", "print(open('/proc/1/environ').read())")
    assert f"PYTHONPATH={SHIM_FOLDER}:/opt/vllm" in variables.split("\0")


def test_vllm_is_rolled_back_in_the_same_process(kubectl, target):
    before = lives(kubectl, "stock")
    roll_back_under_streams(kubectl, target, "stock", 200)
    assert lives(kubectl, "stock") == before


def test_pods_serve_on_once_the_chart_is_uninstalled(helm, system, kubectl, target):
    before = lives(kubectl, "stock")
    with clients(kubectl, target, "stock", 20):
        helm("uninstall", "--wait")
        wait_for("the operators to go", lambda: not system.get(*OPERATORS)["items"], PATIENCE)
    assert lives(kubectl, "stock") == before
