import re
from dataclasses import replace

import pytest
from pydantic import ValidationError

from specrelease_api.checks import CheckState, Prometheus
from specrelease_api.findings import Verdict
from specrelease_api.latency import Latency
from specrelease_api.status import Phase
from specrelease_operator.world import QueryResult
from tests.operator.stand_in import ONE_STAGE, Cluster, bundle

CHECK = {"name": "ratings", "query": 'x{pod=~"$candidatePods",a="$1 $releases"}', "max": 0}
SLO = {"slo": {"maxTtftSeconds": 2}}


class Watched(Cluster):
    readings = older = None

    def world(self):
        world = super().world()
        pods = tuple(
            replace(it, report=it.report.replace(protocol=2))
            if it.report and it.revision == self.older
            else it
            for it in world.pods
        )
        return replace(world, readings=self.readings or {}, pods=pods)

    def answer(self, *values):
        for value in values:
            reading = QueryResult(self.now, value, None if value is not None else "NaN came back")
            self.readings = dict.fromkeys(self.plan.desired.queries, reading)
            self.settle()
        return self.status


def start(**prometheus):
    cluster = Watched()
    cluster.promote(bundle(1))
    cluster.apply(bundle(2), canary=ONE_STAGE | {"prometheus": prometheus or {"checks": [CHECK]}})
    return cluster


def test_only_our_own_names_are_filled_in():
    cluster = start()
    pods = f"chat-{cluster.revision}-.([^r].*)?"
    assert cluster.plan.desired.queries == {f'x{{pod=~"{pods}",a="$1 $releases"}}': 30}


@pytest.mark.parametrize(
    ("settings", "side"),
    [
        ({"checks": [CHECK]}, "candidate"),
        ({"checks": [CHECK | {"query": 'x{pod=~"$stablePods"}'}]}, "stable"),
        (SLO, "candidate"),
        (SLO, "stable"),
    ],
)
def test_a_pattern_for_pods_matches_those_that_serve_and_no_drafter(settings, side):
    cluster = start(**settings)
    (pattern,) = set(re.findall(r'pod=~"(.*?)"', min(cluster.plan.desired.queries)))
    revision = getattr(cluster.status, side).revision
    # The last two are as Kubernetes cuts them for the longest name of a release.
    serving = ["d7f9c5b6d4-rx2kq", "spec-d7f9c5b6d4-rx2kq", "d7f9c5rx2kq", "spec-drx2kq"]
    ends = [*serving, "drafter-d7f9c5b6d4-rx2kq", "drafterx2kq"]
    assert [it for it in ends if re.fullmatch(pattern, f"chat-{revision}-{it}")] == serving


def test_a_proven_gain_waits_for_a_reading_within_bounds():
    cluster = start()
    assert "ratings is waiting for a reading" in cluster.measure(10, gain=0.5).message
    status = cluster.answer(None, None, None, None)
    assert status.progress.stages[-1].verdict is Verdict.UNAVAILABLE
    assert "NaN came back, for the query x{" in status.message
    assert "0.5 is above 0" in cluster.answer(0.5).message
    assert cluster.answer(0).phase is Phase.PROMOTED
    assert not cluster.plan.desired.queries


def test_an_old_reading_passes_nothing():
    cluster = start()
    cluster.answer(0)
    cluster.wait(100)
    assert cluster.measure(10, gain=0.5).phase is Phase.CANARY


def test_only_breaches_in_a_row_fail_and_the_event_has_the_reading():
    cluster = start()
    assert cluster.answer(1, 1, 0, 1, None, 2).phase is Phase.CANARY
    assert cluster.answer(3).phase is Phase.ROLLED_BACK
    assert {(e.reason_code, e.observed_value, e.threshold) for e in cluster.events} == {
        ("CheckFailed", 3, 0)
    }


def test_the_gate_still_disables_while_prometheus_is_down():
    cluster = start()
    cluster.answer(None)
    assert cluster.measure(10, gain=-0.5).phase is Phase.ROLLED_BACK


def test_an_slo_that_breaks_during_the_canary_fails_it():
    cluster = start(**SLO)
    assert cluster.answer(1, 5, 5, 5).phase is Phase.ROLLED_BACK
    assert cluster.events[0].reason_code == "SloGuardFailed"


@pytest.mark.parametrize(("own", "phase"), [(1, Phase.PROMOTED), (5, Phase.ROLLED_BACK)])
def test_where_the_service_was_broken_already_the_candidate_is_judged_alone(own, phase):
    cluster = start(**SLO)
    assert cluster.revision not in min(cluster.plan.desired.queries)
    assert cluster.answer(9).progress.checks[0].state is CheckState.BREACHED
    assert cluster.revision in min(cluster.plan.desired.queries)
    cluster.measure(10, gain=0.5)
    assert cluster.answer(own, own, own).phase is phase


def test_a_latency_guard_allows_exactly_the_share_that_its_quantile_leaves():
    cluster = start(slo={"maxTtftSeconds": 2, "quantile": 0.9})
    assert cluster.answer(10.000000000000002).progress.checks[0].state is CheckState.MET
    message = cluster.answer(10.5).progress.checks[0].message
    assert message == "10.5% of requests took over 2 s, which is above 10"


def test_an_edited_limit_reaches_every_pod_in_its_directive_and_replaces_none():
    cluster = start(**SLO)
    pods = set(cluster.plan.desired.directives)
    cluster.apply(canary=ONE_STAGE | {"prometheus": {"slo": {"maxTpotSeconds": 0.07}}})
    limits = {name: it.latency_limits for name, it in cluster.plan.desired.directives.items()}
    assert pods and limits == {name: {Latency.PER_TOKEN: 0.07} for name in pods}


@pytest.mark.parametrize("side", ["stable", "candidate"])
def test_only_pods_that_count_no_limit_are_read_by_their_histograms(side):
    cluster = start(**SLO)
    assert "_bucket" not in min(cluster.plan.desired.queries)
    cluster.older = getattr(cluster.status, side).revision
    cluster.settle()
    (query,) = cluster.plan.desired.queries
    assert f'pod=~"chat-({cluster.older})-.([^r].*)?",le="2.5"' in query
    assert ('le="1.0"' in query) == (side == "candidate")


def test_refusals_are_compared_between_the_candidate_and_the_revision_that_serves():
    cluster = start(slo={"maxErrorPercent": 1})
    sides = re.findall(r'by \(outcome\).*?pod=~"chat-(\w+)-', min(cluster.plan.desired.queries))
    assert sides == [cluster.revision, cluster.status.stable.revision]


def test_editing_a_check_starts_a_new_attempt():
    cluster = start()
    attempt = cluster.answer(1, 1).attempt
    cluster.readings = None
    status = cluster.apply(canary=ONE_STAGE | {"prometheus": {"checks": [CHECK | {"max": 9}]}})
    assert (status.attempt, status.progress.checks) == (attempt + 1, ())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "give slo or checks"),
        ({"slo": {"quantile": 0.9}}, "could never fail"),
        ({"checks": [{"name": "a", "query": "1"}]}, "could never fail"),
        ({"checks": [CHECK | {"min": 1}]}, "could never pass"),
        ({"checks": [CHECK, CHECK]}, "names must differ"),
    ],
)
def test_a_check_that_decides_nothing_is_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        Prometheus.model_validate(settings)
