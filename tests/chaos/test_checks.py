"""Each of the chaos run's checks passes a sound record, and fails one with its own fault."""

from collections import Counter
from dataclasses import replace

import pytest

from specrelease_api.control import LocalDisable
from specrelease_api.ladder import Rung, Scope
from specrelease_api.names import PROMOTE, RETRY
from specrelease_api.reasons import Reason
from specrelease_api.status import Phase
from tests.chaos import checks
from tests.chaos.record import Fault, Record, Reply, Scrape
from tests.operator.stand_in import Cluster, bundle

CANARY, LATCHED = 50, 500


@pytest.fixture
def record():
    """A canary, a rollback to TARGET_ONLY, and a pod that is killed."""
    cluster, record = Cluster(), Record(exposure=25, at_depth_zero={0: "text"}, replicas=1)
    start = cluster.now.timestamp()
    identity = cluster.apply(bundle()).release_id
    cluster.wait(100)
    cluster.annotate(rollback="target-only")
    record.statuses = [(plan.state.now.timestamp(), plan.summary.status) for plan in cluster.plans]
    record.events = cluster.events

    def reply(time, **more):
        return Reply(start + time, start + time + 1, 0, identity, "text", 100, **more)

    record.replies = [reply(CANARY, speculated=25), reply(LATCHED), reply(600, error="cut short")]
    record.faults = [Fault("pod killed", start + 600, "rollback", identity)]
    record.scrapes = record.serving_at_end = [
        Scrape("pod", start + time, start + time, identity, Rung.TARGET_ONLY, drafts=drafts)
        for time, drafts in ((LATCHED, 9), (550, 9), (700, 0))
    ]
    return record


def edit(items, index, **changes):
    items[index] = replace(items[index], **changes)


def acknowledge_an_unrecorded_disable(record):
    scrape = record.scrapes[0]
    disable = LocalDisable(
        number=1,
        time=scrape.began - 2,
        scope=Scope.POD,
        cause=Reason.PROPOSER_FAILED.cause(""),
        state_before=Rung.ENABLED,
        state_after=Rung.TARGET_ONLY,
    )
    record.disables.append(("other", disable))
    record.scrapes = [*record.scrapes, replace(scrape, pod="other", rung=Rung.ENABLED)]


def stay_in_the_canary(record):
    time, status = record.statuses[-1]
    record.statuses.append((time, status.replace(phase=Phase.CANARY)))


FAULTS = {
    checks.exposure_stays_within_its_bound: [
        lambda it: edit(it.replies, 0, speculated=26),
        lambda it: edit(it.replies, 0, release_id="never in a stage"),
    ],
    checks.a_latched_release_never_speculates: [
        lambda it: edit(it.replies, 1, speculated=1),
        lambda it: edit(it.scrapes, 1, drafts=10),
        lambda it: edit(it.scrapes, 2, drafts=1),
    ],
    checks.no_event_is_lost_or_doubled: [
        lambda it: it.events.pop(),
        lambda it: it.events.clear(),
        lambda it: it.events.append(it.events[0]),
        acknowledge_an_unrecorded_disable,
    ],
    checks.no_stream_fails_or_changes: [
        lambda it: edit(it.replies, 1, text="test"),
        lambda it: edit(it.replies, 1, error="cut short"),
        lambda it: edit(it.faults, 0, killed="another release"),
        lambda it: edit(it.scrapes, 1, broken=1),
    ],
    checks.the_release_converges: [
        stay_in_the_canary,
        lambda it: setattr(it, "serving_at_end", []),
        lambda it: edit(it.serving_at_end, 0, rung=Rung.ENABLED),
    ],
}


def failing(record):
    return [check for check in checks.CHECKS if list(check(record, Counter()))]


@pytest.mark.parametrize(
    ("check", "fault"), [(check, fault) for check in checks.CHECKS for fault in FAULTS[check]]
)
def test_a_check_finds_its_own_fault(record, check, fault):
    assert not failing(record)
    fault(record)
    assert failing(record) == [check]


def test_a_retry_and_a_promotion_end_what_they_lift(record):
    edit(record.replies, 1, speculated=100)
    reply = record.replies[1]
    record.commands = [(reply.began - 1, it, reply.release_id) for it in (RETRY, PROMOTE)]
    assert not failing(record)
