from dataclasses import replace
from datetime import UTC, datetime, timedelta

from specrelease_api.bundle import Bundle
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL
from specrelease_api.receipts import receipt_key
from specrelease_operator.act.retention import expired, forsaken, outdated
from specrelease_operator.manifests.receipts import outdated_receipts
from specrelease_operator.settings import ChartValues
from tests.api.samples import BUNDLE

NOW = datetime(2026, 6, 1, tzinfo=UTC)
SETTINGS = ChartValues("specrelease", "system", "image", event_days=30, most_events=2)


def stored(days, namespace="a", of_release=True, **labels):
    created = (NOW - timedelta(days)).isoformat()
    metadata = {"name": str(days), "namespace": namespace, "creationTimestamp": created}
    return {
        "metadata": metadata | {"labels": {RELEASE_LABEL: "chat"} | labels},
        "isOfRelease": of_release,
    }


def test_each_release_keeps_its_latest_events_while_they_are_young():
    events = [stored(3), stored(1), stored(2), stored(4, "b"), stored(31, "b")]
    assert expired(events, SETTINGS, NOW) == [events[0], events[4]]
    assert expired(events, replace(SETTINGS, event_days=0, most_events=0), NOW) == []


def test_the_records_of_pods_never_push_out_a_releases_own():
    own, of_pods = stored(9), [stored(days, of_release=False) for days in (1, 2, 3)]
    assert expired([own, *of_pods], SETTINGS, NOW) == of_pods[1:]


def test_a_latch_expires_only_when_it_is_old_and_its_release_is_gone():
    latches = [stored(366), stored(366, "b"), stored(364, "b")]
    releases = [{"metadata": {"namespace": "a", "name": "chat"}}]
    assert forsaken(latches, releases, SETTINGS, NOW) == [latches[1]]
    assert forsaken(latches, releases, replace(SETTINGS, latch_days=0), NOW) == []


def test_a_retained_bundle_keeps_its_receipt_however_old():
    bundle = Bundle.model_validate(BUNDLE)
    receipts = [
        stored(days, **{COMPONENT_LABEL: "receipt"}) | {"data": {"key": "other"}}
        for days in range(13)
    ]
    receipts[12]["data"]["key"] = receipt_key(bundle)
    assert outdated_receipts([*receipts, stored(99)], [bundle]) == [receipts[11], receipts[10]]


def test_what_served_is_known_for_as_long_as_the_log_is_kept():
    entries = [stored(days) | {"tellsWhatServes": days > 35} for days in (1, 35, 40, 50)]
    releases = [{"metadata": {"namespace": "a", "name": "chat"}}]
    assert outdated(entries, releases, SETTINGS, NOW) == [entries[1], entries[3]]
    assert outdated(entries, [], SETTINGS, NOW) == entries[1:]
