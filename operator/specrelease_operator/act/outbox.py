"""A release's log goes from status, where a crash cannot lose it, to the cluster and to people.

An entry is stored in the same write as the step that it records, and then created under a name
derived from its content, so a crash neither loses nor doubles it. A pod repeats a disable until
that write is done. While the API server refuses entries, the release is Stalled and the first
`MOST_UNWRITTEN` wait in status.
"""

import logging
import time
from datetime import datetime

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import LADDER, Scope, Trigger
from specrelease_api.log_entry import LogEntrySpec
from specrelease_api.names import RELEASE_LABEL, REVISION_LABEL
from specrelease_api.status import ReleaseStatus
from specrelease_api.wire import Json
from specrelease_operator.act.webhook import Webhook
from specrelease_operator.cluster import Kind, Namespace, refusal_of
from specrelease_operator.metrics import RELEASES

log = logging.getLogger(__name__)

_LINGER_SECONDS = 30  # A new leader would offer the webhook again what status still has.
_MOST_LINGERING = 20


class Outbox:
    def __init__(self, namespace: Namespace, webhook: Webhook) -> None:
        self._namespace = namespace
        self._webhook = webhook
        self._written: set[tuple[int, datetime]] = set()
        """Status still has these entries. They leave it with its next write, which saves one."""
        self._written_at = 0.0

    @property
    def is_untidy(self) -> bool:
        return bool(self._written)

    @property
    def may_linger(self) -> bool:
        """Whether they can still wait for that write."""
        is_recent = time.monotonic() < self._written_at + _LINGER_SECONDS
        return is_recent and len(self._written) <= _MOST_LINGERING

    def tidy(self, status: ReleaseStatus) -> ReleaseStatus:
        entries = status.ledger.unwritten
        left = tuple(it for it in entries if (it.sequence, it.time) not in self._written)
        return status.replace(ledger=status.ledger.replace(unwritten=left))

    async def flush(self, stored: ReleaseStatus, release: Json) -> tuple[ReleaseStatus, list[str]]:
        """Returns it with the DisableEvents that are left, and why anything was refused."""
        key, refusals = (self._namespace.name, release["metadata"]["name"]), []

        async def write(manifest: Json) -> bool:
            if why := await refusal_of(manifest, self._namespace.create(manifest)):
                refusals.append(why)
            return why is None

        self._written &= {(it.sequence, it.time) for it in stored.ledger.unwritten}
        for entry in self.tidy(stored).ledger.unwritten:
            if not await write(log_entry_manifest(release, entry)):
                break
            self._written.add((entry.sequence, entry.time))
            self._written_at = time.monotonic()
            self._webhook.offer(key, entry)
        events = stored.unwritten_events
        while events and await write(disable_event_manifest(release, event := events[0])):
            # Once for each disable. Readiness is none: it tells of what already ran at K=0.
            if event.trigger is not Trigger.READINESS and RELEASES.mark(key, event):
                fields = {"releaseId": event.release_id, "failureEpoch": event.failure_epoch}
                whose = {"fields": fields | {"scope": event.scope, "pod": event.pod}}
                log.warning("disabled for %s: %s", event.reason_code, event.message, extra=whose)
                self._webhook.offer(key, event)
            events = events[1:]
        return stored.replace(unwritten_events=events), refusals


def log_entry_manifest(release: Json, entry: LogEntrySpec) -> Json:
    """Like a DisableEvent, it is named by what it records and has no owner."""
    owner = release["metadata"]
    digest = abbreviate(digest_of([owner["uid"], entry.time.isoformat(), entry.event]))[:6]
    labels = {RELEASE_LABEL: owner["name"], REVISION_LABEL: entry.revision}
    metadata = {"name": f"{owner['name']}-{entry.sequence:05}-{digest}", "labels": labels}
    return Kind.LogEntry.manifest(metadata, spec=entry.to_json())


def disable_event_manifest(release: Json, event: DisableEventSpec) -> Json:
    """Named by what it records, so writing it again after a crash makes no second one.

    It has no owner, so it outlives the release.
    """
    owner, pod = release["metadata"], None if event.scope is Scope.RELEASE else event.pod
    identity = [owner["uid"], event.release_id, event.reason_code, pod]
    if event.state_before is event.state_after:
        identity.append(event.time.isoformat())  # One descent may have several of these.
    digest, step = abbreviate(digest_of(identity))[:6], LADDER.index(event.state_after)
    name = f"{owner['name']}-{event.failure_epoch:03}-{digest}-{step}"
    labels = {RELEASE_LABEL: owner["name"], REVISION_LABEL: event.revision}
    return Kind.DisableEvent.manifest({"name": name, "labels": labels}, spec=event.to_json())
