import pytest

from specrelease_api.drafter import DRAFTER
from specrelease_api.names import COMPONENT_LABEL, RUNTIME_CONTAINER
from specrelease_operator.links import Links
from specrelease_operator.observe.objects import Objects
from specrelease_operator.observe.snapshot import control_peers, observe
from tests.api.samples import BUNDLE
from tests.links import OURS

RELEASE = {
    "metadata": {"name": "chat", "namespace": "default", "generation": 1},
    "spec": {"bundle": BUNDLE},
}


def pod(component, phase):
    labels, created = {COMPONENT_LABEL: component}, "2026-01-01T00:00:00Z"
    containers = [{"name": RUNTIME_CONTAINER, "state": {"running": {}}}]
    return {
        "metadata": {"name": phase, "labels": labels, "creationTimestamp": created},
        "status": {"phase": phase, "podIP": "127.0.0.1", "containerStatuses": containers},
    }


@pytest.mark.parametrize(
    ("component", "kept"), [(RUNTIME_CONTAINER, "pods"), (DRAFTER, "drafters")]
)
def test_a_pod_that_has_ended_is_neither_waited_for_nor_dialled(component, kept):
    pods = [pod(component, phase) for phase in ("Running", "Failed", "Succeeded")]
    objects = Objects(RELEASE, [], pods, {})
    world = observe(objects, Links(None, OURS, lambda: None), {}, ())
    assert [it.name for it in getattr(world, kept)] == ["Running"]
    assert control_peers(objects).keys() == {"Running"}


RUNNING, WAITING = {"state": {"running": {}}}, {"state": {"waiting": {}}}


@pytest.mark.parametrize(
    ("stage", "runtime", "seconds"),
    [
        (None, RUNNING | {"started": False}, 3600),
        (RUNNING | {"started": True}, WAITING, 3600),
        (None, RUNNING | {"started": False, "restartCount": 1}, 0),
        (None, RUNNING | {"started": True}, 0),
        (None, WAITING, 0),
    ],
)
def test_a_pod_is_loading_until_its_first_start_has_passed_or_failed(stage, runtime, seconds):
    probe = {"startupProbe": {"periodSeconds": 5, "failureThreshold": 720}}
    stored = pod(RUNTIME_CONTAINER, "Running")
    stored["spec"] = {"containers": [{"name": RUNTIME_CONTAINER} | probe]}
    stored["status"] |= {
        "conditions": [{"type": "Initialized", "status": str(stage is None)}],
        "initContainerStatuses": [{"name": "stage"} | stage] if stage else [],
        "containerStatuses": [{"name": RUNTIME_CONTAINER} | runtime],
    }
    world = observe(Objects(RELEASE, [], [stored], {}), Links(None, OURS, lambda: None), {}, ())
    assert world.pods[0].loading_seconds == seconds
