from dataclasses import replace
from datetime import UTC, datetime, timedelta

from specrelease_api.bundle import Bundle
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL
from specrelease_api.receipts import receipt_key
from specrelease_operator.receipts import outdated_receipts
from specrelease_operator.retention import expired
from specrelease_operator.settings import Settings
from tests.api.samples import BUNDLE

NOW = datetime(2026, 6, 1, tzinfo=UTC)
SETTINGS = Settings("specrelease", "system", "image", event_days=30, most_events=2)


def stored(days, namespace="a", **labels):
    created = (NOW - timedelta(days)).isoformat()
    metadata = {"name": str(days), "namespace": namespace, "creationTimestamp": created}
    return {"metadata": metadata | {"labels": {RELEASE_LABEL: "chat"} | labels}}


def test_each_release_keeps_its_latest_events_while_they_are_young():
    events = [stored(3), stored(1), stored(2), stored(4, "b"), stored(31, "b")]
    assert expired(events, SETTINGS, NOW) == [events[0], events[4]]
    assert expired(events, replace(SETTINGS, event_days=0, most_events=0), NOW) == []


def test_a_retained_bundle_keeps_its_receipt_however_old():
    bundle = Bundle.model_validate(BUNDLE)
    receipts = [
        stored(days, **{COMPONENT_LABEL: "receipt"}) | {"data": {"key": "other"}}
        for days in range(13)
    ]
    receipts[12]["data"]["key"] = receipt_key(bundle)
    assert outdated_receipts([*receipts, stored(99)], [bundle]) == [receipts[11], receipts[10]]
