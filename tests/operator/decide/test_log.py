import pytest

from specrelease_api.holds import Signature
from specrelease_api.names import APPLIED_BY, CHANGE_CAUSE, REASON, SIGNED
from tests.operator.stand_in import ONE_STAGE, bundle


def told(cluster, *events):
    return [(it.by, it.reason) for it in cluster.log if it.event in events]


def test_every_command_and_takeover_is_kept(serving):
    first, written = serving.revision, serving.spec["bundle"]
    serving.promote(bundle(2))
    serving.apply(written)
    for _ in range(9):
        serving.annotate(rollback="sideways")
    assert [it.revision for it in serving.log if it.event == "TookOver"].count(first) == 2
    assert len(told(serving, "Refused")) == 9
    assert [it.sequence for it in serving.log] == list(range(1, len(serving.log) + 1))


@pytest.mark.parametrize(
    ("signed", "vouches", "by"),
    [
        ("rollback=true ann lee", True, "ann lee"),
        ("rollback=true ann", False, None),
        ("rollback=draining ann", True, None),
        ("ann", True, None),
    ],
)
def test_a_name_is_given_only_for_what_it_signed_and_never_twice(canary, signed, vouches, by):
    canary.vouches = vouches
    canary.annotations |= {SIGNED: signed, REASON: "slow"}
    canary.annotate(rollback="true")
    canary.annotate(rollback="true")
    assert told(canary, "Command", "Refused") == [(by, "slow"), (None, None)]


def test_an_edit_has_its_author_and_a_fresh_cause_and_steering_is_no_edit(serving):
    serving.log.clear()
    serving.annotations |= {APPLIED_BY: "ci", CHANGE_CAUSE: "new pool"}
    serving.apply(template={"metadata": {"labels": {"a": "b"}}})
    serving.apply(replicas=2, maxState="DRAINING", canary=ONE_STAGE | {"paused": True})
    serving.apply(bundle(2))
    assert told(serving, "Applied") == [("ci", "new pool"), ("ci", None)]
    assert told(serving, "Held") == [(None, None)] * 2
    assert "changed template" in serving.log[0].message


def test_whoever_lifts_a_hold_is_named_and_whoever_deletes_one_is_not(serving):
    serving.hold("Stop", by="ann", reason="INC-1")
    serving.holds = (serving.holds[0].replace(lifted=Signature(by="bob", reason="over")),)
    serving.hold("Freeze", by="ann")
    serving.lift_holds()
    assert told(serving, "Held") == [("ann", "INC-1"), ("ann", None)]
    assert told(serving, "Lifted") == [("bob", "over"), (None, None)]


def test_the_log_of_an_older_release_begins_with_what_its_status_remembers(serving):
    serving.annotate(rollback="target-only")
    remembered = ("Started", "Passed", "TookOver", "Command")
    before = {(it.event, it.time) for it in serving.log if it.event in remembered}
    serving.log.clear()
    serving.status = serving.status.replace(ledger=serving.status.ledger.replace(logged=None))
    serving.settle()
    *rest, last = serving.log
    assert {(it.event, it.time) for it in rest} == before and len(rest) == 4
    assert last.serving[0].held_at == "TARGET_ONLY"
