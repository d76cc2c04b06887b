"""The end of a disable's road: its events go from status to the cluster, and people are told."""

import logging

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import LADDER, Scope, Trigger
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
    """`status` must be stored, so that a crash loses no event. Returns what is left, and why."""
    key = namespace.name, release["metadata"]["name"]
    for index, event in enumerate(status.unwritten_events):
        manifest = disable_event_manifest(release, event)
        if why := await refusal_of(manifest, namespace.create(manifest)):
            return status.replace(unwritten_events=status.unwritten_events[index:]), [why]
        # Once for each disable. Readiness is none: it tells of what already ran at K=0.
        if event.trigger is not Trigger.READINESS and RELEASES.mark(key, event):
            fields = {"releaseId": event.release_id, "failureEpoch": event.failure_epoch}
            whose = {"fields": fields | {"scope": event.scope, "pod": event.pod}}
            log.warning("disabled for %s: %s", event.reason_code, event.message, extra=whose)
            webhook.offer(key, event)
    return status.replace(unwritten_events=()), []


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
