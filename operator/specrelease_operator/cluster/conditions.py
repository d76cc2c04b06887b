"""What Kubernetes says of a pod, a Job or a Deployment."""

from datetime import datetime

from specrelease_api.names import AGENT_CONTAINER, RUNTIME_CONTAINER
from specrelease_api.wire import Json

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_DETAIL_LIMIT = 600


def problem_of(pod: Json) -> str | None:
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return explain(scheduled.get("reason", "Unschedulable"), scheduled.get("message"))
    for container in _containers(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason", _ORDINARY_WAITS[0]) not in _ORDINARY_WAITS:
            ended = container.get("lastState", {}).get("terminated", {})
            last_words = "OOMKilled" if ended.get("reason") == "OOMKilled" else _last_words(ended)
            return explain(waiting["reason"], last_words or waiting.get("message"))
    return None


def _last_words(ended: Json) -> str:
    """The kubelet may give the tail of a log, in which the error comes last."""
    words = str(ended.get("message") or "").strip()
    is_log = "\n" in words and len(words) > _DETAIL_LIMIT
    return words[-_DETAIL_LIMIT:] if is_log else words


def loading_seconds(pod: Json) -> float:
    """How long it may take to start, while it is on its first try: its start-up probe says."""
    every = _containers(pod)
    is_prepared = condition_of(pod, "Initialized").get("status") != "False"
    running = (it for it in every if "running" in it.get("state", {}))
    is_loading = any(not (is_prepared and it.get("started")) for it in running)
    if not is_loading or any(it.get("restartCount") for it in every):
        return 0
    own = (
        it for it in pod.get("spec", {}).get("containers", ()) if it["name"] == RUNTIME_CONTAINER
    )
    probe: Json = next((it.get("startupProbe", {}) for it in own), {})
    tries = probe.get("failureThreshold", 0) * probe.get("periodSeconds", 0)
    return float(probe.get("initialDelaySeconds", 0) + tries)


def listens_since(pod: Json) -> datetime | None:
    """Since when its control port must be open: an agent's is while its engine loads."""
    since = _state(pod, AGENT_CONTAINER).get("running", {}).get("startedAt")
    if (ready := condition_of(pod, "Ready")).get("status") == "True":
        since = ready.get("lastTransitionTime")
    return datetime.fromisoformat(since) if since else None


def waits_unexplained(pod: Json) -> bool:
    is_waiting = all("waiting" in it.get("state", {}) for it in _containers(pod))
    return pod["status"].get("phase") == "Pending" and is_waiting and not problem_of(pod)


def is_running(pod: Json) -> bool:
    return "running" in runtime_state(pod)


def runtime_state(pod: Json) -> Json:
    return _state(pod, RUNTIME_CONTAINER)


def _state(pod: Json, container: str) -> Json:
    return next((it.get("state", {}) for it in _containers(pod) if it["name"] == container), {})


def _containers(pod: Json) -> list[Json]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def condition_of(item: Json, type_: str) -> Json:
    conditions = item.get("status", {}).get("conditions") or []
    return next((condition for condition in conditions if condition["type"] == type_), {})


def explain(reason: str, detail: str | None) -> str:
    return f"{reason}: {detail.strip()[:_DETAIL_LIMIT]}" if detail else reason
