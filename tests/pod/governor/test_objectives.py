import pytest
from scipy.stats import binom

from specrelease_api.triggers import Performance, Triggers
from specrelease_pod.governor.triggers.objectives import Objective
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import Arrival, Departure, RequestTokens, RoundRecord
from tests.pod.governor.stand_in import GovernedPod


@pytest.mark.parametrize("quantile", [0.5, 0.9, 0.95, 0.99, 0.999])
def test_the_bound_is_the_tightest_order_statistic_with_95_percent_coverage(quantile):
    objective = Objective(1, quantile)
    missed = binom(objective.samples, 1 - quantile).cdf
    assert missed(objective.rank - 1) <= 0.05 < missed(objective.rank)


def test_five_misses_among_two_hundred_fire_with_the_fifth_largest():
    objective = Objective(1, 0.95)
    assert [objective.add(value) for value in (9, 0.5, 3, 7, 1, 8, 5)] == [None] * 6 + [3]


def test_rare_misses_never_add_up():
    objective = Objective(1, 0.95)
    assert not any(objective.add(9 if index % 50 == 0 else 0.1) for index in range(5000))


def serve(governor, id_, *, drafts, failed=False):
    governor.record(Arrival(id_, 0))
    governor.record(RoundRecord(1, PermitMode.ON, 0, 2, (RequestTokens(id_, 1),)))
    governor.record(RoundRecord(1, PermitMode.ON, 2, 5, (RequestTokens(id_, 10, drafts),)))
    disable = governor.record(Departure(id_, 9, failed))
    return disable and disable.cause


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        (Performance(max_tpot_seconds=0.25), ("TpotAboveObjective", 0.3, 0.25)),
        (Performance(max_request_seconds=4), ("DurationAboveObjective", 5, 4)),
    ],
)
def test_only_requests_that_used_drafts_and_did_not_fail_count(settings, found):
    governor = GovernedPod(triggers=Triggers(performance=settings)).governor
    assert not any(serve(governor, id_, drafts=0) for id_ in range(20))
    assert not any(serve(governor, id_, drafts=1, failed=True) for id_ in range(20))
    *early, cause = (serve(governor, id_, drafts=1) for id_ in range(5))
    assert not any(early)
    assert (cause.reason_code, cause.observed_value, cause.threshold) == found
