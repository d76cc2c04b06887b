import pytest

pytest.importorskip("pyroute2", reason="the node agent needs Linux")

from specrelease_sandbox.node.status import ContainerStatus, phase, pod_status, waiting


def container(state, **fields):
    return ContainerStatus("main", "image", state, **fields)


CREATING = container(waiting("ContainerCreating"))
RUNNING = container({"running": {}})
READY = container({"running": {}}, ready=True)
DONE = container({"terminated": {"exitCode": 0}}, finished=True)
FAILED = container({"terminated": {"exitCode": 1}}, finished=True)
CRASHING = container(waiting("CrashLoopBackOff"), last_state=FAILED.state)


@pytest.mark.parametrize(
    ("init", "main", "expected"),
    [
        ([], [CREATING, RUNNING], "Pending"),
        ([CRASHING], [CREATING], "Pending"),
        ([FAILED], [CREATING], "Failed"),
        ([DONE], [CRASHING], "Running"),
        ([], [FAILED, RUNNING], "Running"),
        ([], [DONE, DONE], "Succeeded"),
        ([], [DONE, FAILED], "Failed"),
    ],
)
def test_the_phase_follows_from_the_containers(init, main, expected):
    assert phase(init, main) == expected


def conditions(status, key):
    return {condition["type"]: condition[key] for condition in status["conditions"]}


@pytest.mark.parametrize(("gate", "ready"), [(None, "False"), ("False", "False"), ("True", "True")])
def test_a_readiness_gate_holds_a_pod_whose_containers_are_ready(gate, ready):
    pod = {
        "spec": {"readinessGates": [{"conditionType": "gate"}]},
        "status": {"conditions": [{"type": "gate", "status": gate}] if gate else []},
    }
    found = conditions(pod_status(pod, [], [READY], "10.244.0.2", {}, "now"), "status")
    assert (found["ContainersReady"], found["Ready"]) == ("True", ready)


def test_a_condition_keeps_its_time_until_it_changes():
    pod = {"spec": {}, "status": {}}
    first = pod_status(pod, [], [RUNNING], "10.244.0.2", {}, "early")
    assert pod_status(pod, [], [RUNNING], "10.244.0.2", first, "late") == first
    times = conditions(
        pod_status(pod, [], [READY], "10.244.0.2", first, "late"), "lastTransitionTime"
    )
    assert (times["Initialized"], times["Ready"]) == ("early", "late")
