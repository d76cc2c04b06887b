"""What Kubernetes says of a pod, a Job or a Deployment."""

from specrelease_api.names import RUNTIME_CONTAINER
from specrelease_api.wire import Json

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_DETAIL_LIMIT = 300


def problem_of(pod: Json) -> str | None:
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return explain(scheduled.get("reason", "Unschedulable"), scheduled.get("message"))
    status = pod["status"]
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason", _ORDINARY_WAITS[0]) not in _ORDINARY_WAITS:
            last_words = container.get("lastState", {}).get("terminated", {}).get("message")
            return explain(waiting["reason"], last_words or waiting.get("message"))
    return None


def is_running(pod: Json) -> bool:
    return "running" in runtime_state(pod)


def runtime_state(pod: Json) -> Json:
    containers = pod["status"].get("containerStatuses", [])
    return next((c.get("state", {}) for c in containers if c["name"] == RUNTIME_CONTAINER), {})


def condition_of(item: Json, type_: str) -> Json:
    conditions = item.get("status", {}).get("conditions") or []
    return next((condition for condition in conditions if condition["type"] == type_), {})


def explain(reason: str, detail: str | None) -> str:
    return f"{reason}: {detail.strip()[:_DETAIL_LIMIT]}" if detail else reason
