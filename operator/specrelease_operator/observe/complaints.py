"""What Kubernetes says only in Events: why a pod is not made, or why its volume is not mounted."""

import time
from contextlib import suppress
from datetime import UTC, datetime

from specrelease_api.wire import Json
from specrelease_operator.cluster import CALL_ERRORS, Kind, Namespace
from specrelease_operator.cluster.conditions import explain

_REASONS = ("FailedCreate", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_PATIENCE_SECONDS = 10
_MOST_SUBJECTS = 3


class Complaints:
    """Events are many and are not watched. They are asked for seldom, about what is stuck."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._known: dict[str, str] = {}
        self._asked_at = -float(_PATIENCE_SECONDS)

    async def about(self, waiting: list[tuple[str, Json]]) -> dict[str, str]:
        """The latest for each name, from the time that the object beside it was made."""
        now = datetime.now(UTC)
        made = {name: it["metadata"]["creationTimestamp"] for name, it in waiting}
        ages = {name: now - datetime.fromisoformat(it) for name, it in made.items()}
        stuck = sorted(it for it in made if ages[it].total_seconds() > _PATIENCE_SECONDS)
        if stuck and time.monotonic() > self._asked_at + _PATIENCE_SECONDS:
            self._asked_at = time.monotonic()
            for name in stuck[:_MOST_SUBJECTS]:
                with suppress(*CALL_ERRORS):  # No rollback may wait for an explanation.
                    self._known[name] = await self._latest(name, made[name])
        self._known = {name: it for name, it in self._known.items() if it and name in stuck}
        return dict(self._known)

    async def _latest(self, name: str, since: str) -> str:
        fields = f"type=Warning,involvedObject.name={name}"
        events, _ = await self._namespace.find(Kind.Event, fields=fields)
        told = [
            (at, explain(it["reason"], it.get("message")))
            for it in events
            if it.get("reason") in _REASONS
            if (at := it.get("lastTimestamp") or it["metadata"]["creationTimestamp"]) >= since
        ]
        return max(told)[1] if told else ""
