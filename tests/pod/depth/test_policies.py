import pytest

from specrelease_api.bundle import Bundle
from specrelease_pod.depth.decision import Demand, Why
from specrelease_pod.depth.policies import BatchSchedule, Fixed
from specrelease_runtime.assembly import policy_of, settings_of


def test_a_schedule_gives_each_range_its_depth_and_zero_beyond():
    policy = BatchSchedule([(8, 2), (2, 5)])
    assert [policy.choose(Demand(batch)).depth for batch in (1, 2, 3, 8, 9)] == [5, 5, 2, 2, 0]


def test_a_batch_that_hovers_at_a_step_does_not_flap_the_schedule():
    policy = BatchSchedule([(2, 5), (8, 2)])
    assert {policy.choose(Demand(batch)).depth for batch in [3, 2, 2] * 100} == {2}
    assert [policy.choose(Demand(2)).depth for _ in range(40)][-1] == 5


def test_a_fixed_depth_still_yields_to_memory():
    assert Fixed(4).choose(Demand(1, room=0))[:2] == (0, Why.MEMORY)


def test_the_log_is_bounded_but_keeps_what_a_disable_names():
    policy, ids = Fixed(0), []
    for round_ in range(3000):
        policy.depth = round_ % 2
        policy.choose(Demand(1))
        ids.append(policy.decision_id)
        if round_ == 5:
            policy.log.keep(policy.decision_id)
    assert len(set(ids)) == 3000
    assert [it.id for it in policy.log] == [ids[5], *ids[-1024:]]
    assert (policy.log.find(ids[5]).choice.depth, policy.log.find(ids[6])) == (1, None)


def test_a_bundle_s_schedule_is_capped_by_its_greatest_depth():
    steps = [{"upToBatch": 2, "depth": 9}, {"upToBatch": 4, "depth": 1}]
    policy = policy_of(bundle(policy="batch_schedule", schedule=steps))
    assert [policy.choose(Demand(batch)).depth for batch in (1, 4, 5)] == [3, 1, 0]


@pytest.mark.parametrize(
    "controller", [{"policy": "batch_schedule"}, {"schedule": [{"upToBatch": 1, "depth": 1}]}]
)
def test_a_schedule_and_its_policy_come_together(controller):
    with pytest.raises(ValueError, match="needs a schedule, and no other takes one"):
        bundle(**controller)


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"verifier": {"promise": "BoundedNumerical"}}, False),
        ({"runtime": {"graphBuckets": [1, 4]}}, False),
        ({"runtime": {"maxBatch": 2}, "verifier": {"auditPercent": 5}}, True),
    ],
)
def test_a_profile_s_identity_has_what_chooses_kernels_and_no_limit(change, same):
    changed = Bundle.model_validate(bundle().to_json() | change)
    assert (settings_of(changed, 10).identity == settings_of(bundle(), 10).identity) is same


def bundle(**controller):
    parts = {"target": {"model": "any"}, "proposer": {"method": "ngram", "maxDepth": 3}}
    return Bundle.model_validate(parts | {"controller": controller})
