"""A release's log goes from status to the cluster, and people are told."""

import logging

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


async def flush_outbox(
    status: ReleaseStatus, release: Json, namespace: Namespace, webhook: Webhook
) -> tuple[ReleaseStatus, list[str]]:
    """It must be stored, so that a crash loses nothing. Returns it with what is left, and why."""
    key, refusals = (namespace.name, release["metadata"]["name"]), []

    async def write(manifest: Json) -> bool:
        if why := await refusal_of(manifest, namespace.create(manifest)):
            refusals.append(why)
        return why is None

    events, entries = status.unwritten_events, status.ledger.unwritten
    while entries and await write(log_entry_manifest(release, entries[0])):
        webhook.offer(key, entries[0])
        entries = entries[1:]
    while events and await write(disable_event_manifest(release, event := events[0])):
        # Once for each disable. Readiness is none: it tells of what already ran at K=0.
        if event.trigger is not Trigger.READINESS and RELEASES.mark(key, event):
            fields = {"releaseId": event.release_id, "failureEpoch": event.failure_epoch}
            whose = {"fields": fields | {"scope": event.scope, "pod": event.pod}}
            log.warning("disabled for %s: %s", event.reason_code, event.message, extra=whose)
            webhook.offer(key, event)
        events = events[1:]
    ledger = status.ledger.replace(unwritten=entries)
    return status.replace(unwritten_events=events, ledger=ledger), refusals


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
