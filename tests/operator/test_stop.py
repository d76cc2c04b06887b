import pytest

from specrelease_api.ladder import Rung
from specrelease_api.names import ROLLBACK
from specrelease_operator.stop import rollback_follows_edit, stop_of
from tests.operator.stand_in import Cluster, bundle

BUNDLE, ANNOTATION = (
    {"f:spec": {"f:bundle": {}}},
    {"f:metadata": {"f:annotations": {f"f:{ROLLBACK}": {}}}},
)


@pytest.fixture
def canary():
    cluster = Cluster()
    cluster.promote(bundle(1))
    cluster.apply(bundle(2))
    return cluster


def rungs(cluster, **status):
    metadata = {"annotations": cluster.annotations}
    stored = {
        "metadata": metadata,
        "spec": cluster.spec,
        "status": cluster.status.to_json() | status,
    }
    return [stop_of(stored).of(revision.name) for revision in cluster.status.revisions]


def test_the_stop_addresses_what_the_decision_will_and_holds_until_a_retry(canary):
    assert rungs(canary) == [Rung.ENABLED, Rung.ENABLED]
    canary.annotations[ROLLBACK] = "true"
    assert rungs(canary) == [Rung.ENABLED, Rung.UNLOADED]
    attempt = canary.settle().attempt
    assert rungs(canary) == [Rung.ENABLED, Rung.UNLOADED]
    canary.annotate(retry=attempt)
    assert rungs(canary) == [Rung.ENABLED, Rung.ENABLED]


def test_a_status_that_cannot_be_read_stops_every_revision(canary):
    canary.annotations[ROLLBACK] = "target-only"
    assert rungs(canary, phase="FromTheFuture") == [Rung.TARGET_ONLY] * 2


def test_max_state_is_a_stop_too(canary):
    canary.spec["maxState"] = "DRAINING"
    assert rungs(canary) == [Rung.DRAINING] * 2


@pytest.mark.parametrize(
    ("writes", "follows"),
    [
        ([(BUNDLE | ANNOTATION, 1)], False),
        ([(BUNDLE, 1), ({"f:spec": {"f:template": {}}} | ANNOTATION, 2)], False),
        ([(ANNOTATION, 1), (BUNDLE, 2)], False),
        ([(ANNOTATION, 1), (BUNDLE, 1)], True),
        ([(BUNDLE, 1), (ANNOTATION, 2)], True),
        ([], False),
    ],
)
def test_the_api_servers_record_of_writes_says_which_came_first(writes, follows):
    entries = [{"fieldsV1": it, "time": f"2026-01-01T00:00:0{time}Z"} for it, time in writes]
    assert rollback_follows_edit({"metadata": {"managedFields": entries}}) is follows
