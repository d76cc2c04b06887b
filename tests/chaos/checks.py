"""The invariants. Each yields its violations, and counts the evidence that it had to go by.

Exposure is read from the drafts in each stream's `usage`. The draft is the target, so about three
quarters of the tokens made while speculating show there. Stored DisableEvents are compared with
every step and latch that status showed, and every disable that a drilled pod told of. Each stream's
text is compared with K=0.

A request for which the proxy finds no live pod is counted and not judged: that happens between a
pod's death and the update of its endpoints, and until a deleted Deployment has pods again.
"""

import math
from collections import Counter, defaultdict
from itertools import pairwise

from specrelease_api.ladder import Rung, Scope, highest, lowest, steps_down
from specrelease_api.names import PROMOTE, RETRY
from specrelease_api.status import Phase

# From a kill until the client hears of it, on a busy machine.
_NOTICE_SECONDS = 3


def exposure_stays_within_its_bound(record, seen):
    """From a release ID's first stage until it is promoted, by what clients received."""
    starts = {}
    for _, status in record.statuses:
        if status.progress and status.progress.stages:
            starts.setdefault(status.release_id, status.progress.stages[0].started_at.timestamp())
    for identity in {reply.release_id for reply in record.replies if reply.speculated}:
        start = starts.get(identity, math.inf)
        end = _first_command(record, PROMOTE, identity, after=0)
        served = [reply for reply in record.replies if reply.ended >= start]
        ours = [it for it in record.replies if it.release_id == identity and it.ended < end]
        spent = 0
        for reply in sorted((it for it in ours if it.speculated), key=lambda it: it.ended):
            spent += reply.speculated
            seen["canary streams with drafts"] += 1
            tokens = sum(other.tokens for other in served if other.began <= reply.ended)
            if 100 * spent > record.exposure * tokens:
                yield f"{identity} speculated {spent} of {tokens} tokens"
                break


def a_latched_release_never_speculates(record, seen):
    """From when status says that it has stopped until a retry, by clients and by pods' metrics."""
    for identity, start, end in latched_spans(record):
        replies, scrapes = (
            [it for it in kind if it.release_id == identity and start <= it.began <= it.ended < end]
            for kind in (record.replies, record.scrapes)
        )
        seen["streams under a latch"] += len(replies)
        seen["scrapes under a latch"] += len(scrapes)
        if any(reply.speculated for reply in replies):
            yield f"a client received drafts from {identity}"
        for before, after in pairwise(sorted(scrapes, key=lambda it: (it.pod, it.began))):
            # A count that has fallen is a new container's.
            if before.pod == after.pod and after.drafts not in (0, before.drafts):
                yield f"{after.pod} verified drafts"


def no_event_is_lost_or_doubled(record, seen):
    written = Counter(
        (it.revision, it.failure_epoch, it.state_before, it.state_after)
        for it in record.events
        if it.scope is Scope.RELEASE and it.state_before is not it.state_after
    )
    seen["DisableEvents"] += len(record.events)
    yield from (f"doubled: {step}" for step, count in written.items() if count > 1)
    waiting = [event for status in record.deleted for event in status.unwritten_events]
    excused = {(it.revision, it.failure_epoch, it.state_before, it.state_after) for it in waiting}
    yield from (f"lost: {step}" for step in _claimed_steps(record) - written.keys() - excused)

    latches = {it.time: it for _, status in record.statuses for it in status.latches}
    causes = {(it.release_id, it.reason_code, it.pod) for it in (*record.events, *waiting)}
    untold = {latch.time for status in record.deleted for latch in status.ledger.untold}
    for latch in (it for it in latches.values() if it.release_id and it.time not in untold):
        seen["latches"] += 1
        if (latch.release_id, latch.cause.reason_code, latch.cause.pod) not in causes:
            yield f"lost: the cause of the latch on {latch.revision}"

    for pod, disable in record.disables:
        seen["disables by pods"] += 1
        code = disable.cause.reason_code
        told = [it for it in record.events if (it.pod, it.reason_code) == (pod, code)]
        own = [it for it in told if (it.scope, it.failure_epoch) == (Scope.POD, disable.number)]
        # Only a directive that acknowledges a disable can raise the pod again.
        later = (it for it in record.scrapes if it.pod == pod and it.began > disable.time + 1)
        is_acknowledged = any(scrape.rung is Rung.ENABLED for scrape in later)
        if len(own) > 1 or (is_acknowledged and not (told if disable.latches else own)):
            yield f"{len(own)} events for {code} in {pod}"


def no_stream_fails_or_changes(record, seen):
    for reply in record.replies:
        if reply.release_id is None:
            seen["requests that the proxy found no pod for"] += 1
        elif not reply.error:
            seen["streams equal to K=0"] += 1
            if reply.text != record.at_depth_zero[reply.prompt]:
                yield f"a stream of {reply.release_id} changed"
        elif any(
            fault.killed == reply.release_id and abs(reply.ended - fault.time) < _NOTICE_SECONDS
            for fault in record.faults
        ):
            seen["streams that died with their pod"] += 1
        else:
            yield f"a stream of {reply.release_id} failed: {reply.error}"
    # A client cannot tell a killed pod from its sibling, but only a survivor can count a failure.
    yield from (f"{pod} broke a stream" for pod in {it.pod for it in record.scrapes if it.broken})


def the_release_converges(record, seen):
    _, status = record.statuses[-1]
    if status.phase not in (Phase.PROMOTED, Phase.DISABLED, Phase.ROLLED_BACK):
        yield f"it is still {status.phase}: {status.message}"
    if status.are_pods_changing or status.ledger.is_descending or status.unwritten_events:
        yield f"it is still changing: {status.message}"
    if len(record.serving_at_end) < record.replicas:
        yield f"{len(record.serving_at_end)} pods serve"
    latches = {latch.release_id: latch.rung for latch in _of_whole_bundles(status)}
    proven = {it.release_id for it in status.revisions if it.promoted_by}
    for pod in record.serving_at_end:
        # What an automatic latch has held stays target-only until it is proven again.
        unlatched = None if pod.release_id in proven else Rung.TARGET_ONLY
        rung = latches.get(pod.release_id, unlatched)
        if rung is Rung.PRIOR_RELEASE or (pod.rung.is_below(Rung.DRAINING) != bool(rung)):
            yield f"{pod.pod} serves at {pod.rung}, and is held at {rung}"
        elif rung and highest(pod.rung, rung) is not rung:
            yield f"{pod.pod} is above its latch"


CHECKS = (
    exposure_stays_within_its_bound,
    a_latched_release_never_speculates,
    no_event_is_lost_or_doubled,
    no_stream_fails_or_changes,
    the_release_converges,
)
# With none of one of these, a check has passed for want of anything to look at.
NEEDED = (
    "canary streams with drafts",
    "streams under a latch",
    "DisableEvents",
    "streams equal to K=0",
)


def latched_spans(record):
    spans = {}
    for time, status in record.statuses:
        speculating = {it.release_id for it in status.revisions if it.state is Rung.ENABLED}
        for latch in (it for it in _of_whole_bundles(status) if it.release_id not in speculating):
            end = _first_command(record, RETRY, latch.release_id, after=latch.time.timestamp())
            spans.setdefault((latch.release_id, end), time)
    return [(identity, start, end) for (identity, end), start in spans.items()]


def _of_whole_bundles(status):
    """Clients and metrics know a pod by its release ID, which one template shares with another."""
    return [it for it in status.latches if it.release_id and not it.only_template]


def _claimed_steps(record):
    """Of each descent, from the highest rung that it was seen at to the lowest."""
    reached = defaultdict(list)
    for _, status in record.statuses:
        for name, descent in status.ledger.descents.items():
            reached[name, descent.failure_epoch].append(descent.reached)
    for event in record.events:
        if event.scope is Scope.RELEASE and event.state_before is not event.state_after:
            reached[event.revision, event.failure_epoch] += event.state_before, event.state_after
    return {
        (*descent, *step)
        for descent, rungs in reached.items()
        for step in steps_down(highest(*rungs), lowest(*rungs))
    }


def _first_command(record, annotation, identity, after):
    times = (time for time, *command in record.commands if command == [annotation, identity])
    return next((time for time in times if time > after), math.inf)
