"""The cluster as its users drive it: through kubectl."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Scope
from specrelease_api.names import RELEASE_LABEL
from specrelease_api.status import ReleaseStatus

T = TypeVar("T")

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 400


class StepFailed(Exception):
    pass


def wait_for(what: str, probe: Callable[[], T | None], seconds: float = _PATIENCE_SECONDS) -> T:
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise StepFailed(f"gave up waiting for {what}")
        time.sleep(_POLL_SECONDS)
    return found


def is_steady(status: ReleaseStatus) -> bool:
    return bool(status.holds("Ready")) and not status.are_pods_changing


def is_stuck(status: ReleaseStatus) -> bool:
    """A latch also stalls a release, but its phase then moves on once the pods have confirmed."""
    is_latched = any(latch.release_id == status.release_id for latch in status.latches)
    return bool(status.holds("Stalled")) and not is_latched


@dataclass(frozen=True)
class Kubectl:
    env: dict[str, str]
    namespace: str = "default"

    def __call__(self, *arguments: str, stdin: str | None = None) -> str:
        done = subprocess.run(
            ["kubectl", "--namespace", self.namespace, *arguments],
            env=os.environ | self.env,
            input=stdin,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise StepFailed(f"kubectl {' '.join(arguments)}: {done.stderr.strip()}")
        return done.stdout

    def get(self, *arguments: str) -> Any:
        return json.loads(self("get", *arguments, "-o", "json"))

    def parts(self, kinds: str, release: str) -> list[Any]:
        return list(self.get(kinds, "-l", f"{RELEASE_LABEL}={release}")["items"])

    def patch(self, release: str, spec: dict[str, Any]) -> None:
        self("patch", "specrel", release, "--type=merge", "-p", json.dumps({"spec": spec}))

    def disable_events(self, release: str, release_id: str | None) -> list[DisableEventSpec]:
        items = sorted(self.parts("disableevents", release), key=lambda e: e["metadata"]["name"])
        events = [DisableEventSpec.model_validate(item["spec"]) for item in items]
        return [it for it in events if (it.release_id, it.scope) == (release_id, Scope.RELEASE)]

    def follow(
        self,
        release: str,
        until: Callable[[ReleaseStatus], object],
        show: Callable[[ReleaseStatus], None] = lambda _: None,
        seconds: float = _PATIENCE_SECONDS,
    ) -> ReleaseStatus:
        """Wait for a status of the latest spec."""
        latest = ReleaseStatus()

        def probe() -> ReleaseStatus | None:
            nonlocal latest
            stored = self.get("specrel", release)
            latest = ReleaseStatus.model_validate(stored["status"])
            if latest.observed_generation != stored["metadata"]["generation"]:
                return None
            show(latest)
            return latest if until(latest) else None

        try:
            status = wait_for(f"release {release}", probe, seconds)
            if status.unwritten_events:
                wait_for("its DisableEvents", lambda: not self._unwritten_events(release))
            return status
        except StepFailed as failure:
            raise StepFailed(f"{failure}: {latest.phase}, {latest.message}") from None

    def _unwritten_events(self, release: str) -> object:
        return self.get("specrel", release)["status"].get("unwrittenEvents")
