"""A pod's status, as a function of its containers' states."""

from dataclasses import dataclass, field

from specrelease_sandbox.addresses import NODE_ADDRESS
from specrelease_sandbox.node.api import Object


def waiting(reason: str, message: str = "") -> Object:
    return {"waiting": {"reason": reason, "message": message}}


@dataclass(frozen=True)
class ContainerStatus:
    name: str
    image: str
    state: Object
    last_state: Object = field(default_factory=dict)
    image_id: str = ""  # Known once it has been created.
    restarts: int = 0
    started: bool = False
    ready: bool = False
    finished: bool = False  # It will not run again.

    @property
    def succeeded(self) -> bool:
        return self.finished and self.state.get("terminated", {}).get("exitCode") == 0

    def to_api(self, *, is_init: bool) -> Object:
        return {
            "name": self.name,
            "image": self.image,
            "imageID": self.image_id,
            "state": self.state,
            "lastState": self.last_state,
            "restartCount": self.restarts,
            "started": self.started,
            "ready": self.succeeded if is_init else self.ready,
        }


def phase(init: list[ContainerStatus], main: list[ContainerStatus]) -> str:
    if any(each.finished and not each.succeeded for each in init):
        return "Failed"
    if all(each.finished for each in main):
        return "Succeeded" if all(each.succeeded for each in main) else "Failed"
    if any("waiting" in each.state and not each.last_state for each in main):
        return "Pending"
    return "Running"


def pod_status(
    pod: Object,
    init: list[ContainerStatus],
    main: list[ContainerStatus],
    address: str | None,
    previous: Object,
    now: str,
) -> Object:
    current = phase(init, main)
    ended = current in ("Succeeded", "Failed")
    theirs = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    gates = [gate["conditionType"] for gate in pod["spec"].get("readinessGates", [])]
    unready = "PodCompleted" if ended else "ContainersNotReady"
    containers = None if all(each.ready for each in main) else unready
    gated = None if all(theirs.get(gate) == "True" for gate in gates) else "ReadinessGatesNotReady"
    obstacles = {
        "PodReadyToStartContainers": None if address and not ended else "",
        "Initialized": None if all(each.succeeded for each in init) else "ContainersNotInitialized",
        "ContainersReady": containers,
        "Ready": containers or gated,
    }
    since = {
        (each["type"], each["status"]): each["lastTransitionTime"]
        for each in previous.get("conditions", [])
    }
    conditions = [
        {
            "type": kind,
            "status": str(obstacle is None),
            "reason": obstacle or None,
            "lastTransitionTime": since.get((kind, str(obstacle is None)), now),
        }
        for kind, obstacle in obstacles.items()
    ]
    return {
        "phase": current,
        "conditions": conditions,
        "startTime": previous.get("startTime", now),
        "hostIP": NODE_ADDRESS,
        "hostIPs": [{"ip": NODE_ADDRESS}],
        **({"podIP": address, "podIPs": [{"ip": address}]} if address else {}),
        "initContainerStatuses": [each.to_api(is_init=True) for each in init],
        "containerStatuses": [each.to_api(is_init=False) for each in main],
    }
