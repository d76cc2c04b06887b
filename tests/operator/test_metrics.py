from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from specrelease_operator import metrics as module
from specrelease_operator.metrics import ReleaseMetrics
from tests.operator.stand_in import Cluster, bundle

KEY = ("team", "chat")


def families(metrics):
    return list(text_string_to_metric_families(metrics.text().decode()))


def samples(metrics, name):
    (family,) = (it for it in families(metrics) if it.name == f"specrelease_release_{name}")
    return family.samples


@pytest.fixture
def canary():
    cluster = Cluster(now=datetime.now(UTC))
    cluster.promote(bundle(1))
    cluster.apply(bundle(2))
    return cluster


def test_a_canary_shows_its_gain_with_its_bounds(canary):
    metrics = ReleaseMetrics()
    metrics.observe(KEY, canary.measure(10, gain=0.05))
    ratios = {it.labels["bound"]: it.value for it in samples(metrics, "goodput_ratio")}
    assert ratios["lower"] < ratios["mean"] == pytest.approx(1.05, abs=0.02)
    assert not samples(metrics, "latched") and not samples(metrics, "stalled")


def test_a_latch_shows_until_another_bundle_takes_its_place(canary):
    metrics = ReleaseMetrics()
    metrics.observe(KEY, canary.measure(10, gain=-0.5))
    (latched,), (stalled,) = samples(metrics, "latched"), samples(metrics, "stalled")
    assert latched.labels["reason"] == stalled.labels["reason"] == "GoodputBelowBaseline"
    metrics.observe(KEY, canary.apply(bundle(3)))
    assert not samples(metrics, "latched")
    metrics.forget(KEY)
    assert not any(family.samples for family in families(metrics))


def test_a_descent_is_one_mark_and_marks_are_bounded(canary):
    metrics = ReleaseMetrics()
    canary.measure(10, gain=-0.5)
    assert [metrics.mark(KEY, event) for event in canary.events] == [True] + [False] * 4
    first = canary.events[0]
    for epoch in range(2, 50):
        metrics.mark(KEY, first.replace(failure_epoch=epoch))
    metrics.mark(KEY, first.replace(time=first.time - timedelta(hours=2)))
    assert len(samples(metrics, "disable_timestamp_seconds")) == 15


def test_a_release_that_wants_no_pods_is_not_unready(canary):
    metrics = ReleaseMetrics()
    metrics.observe(KEY, canary.apply(replicas=0), wants_pods=False)
    assert not samples(metrics, "ready")


def test_a_scrape_has_each_family_once_and_spells_only_what_has_changed(canary, monkeypatch):
    monkeypatch.setattr(module, "_lines_of", spell := mock.Mock(wraps=module._lines_of))
    metrics, odd = ReleaseMetrics(), 'a"\\\n'
    for number in range(50):
        metrics.observe(("team", f"r{number}"), canary.status)
    assert len(families(metrics)) == len(module._FAMILIES) and spell.call_count == 50
    metrics.observe(KEY, canary.measure(10, gain=-0.5))
    metrics.mark(KEY, canary.events[0].replace(reason_code=odd))
    metrics.forget(("team", "r1"))
    names = {it.labels["release_name"] for it in samples(metrics, "info")}
    assert len(names) == 50 and "r1" not in names
    (mark,) = samples(metrics, "disable_timestamp_seconds")
    assert mark.labels["reason"] == odd and spell.call_count == 51
