from collections import defaultdict

from specrelease_pod.permit import Permit, PermitMode
from specrelease_runtime.engine.governed import GovernedEngine
from tests.runtime.engines import Received, decode_plainly, make_engine, make_request

REQUEST = make_request(max_tokens=40)


def run_under(permit, model):
    """The target drafts for itself, so every draft is accepted."""
    engine = make_engine(model, model, depth=4)
    engine.add(REQUEST)
    governed, received = GovernedEngine(engine), defaultdict(Received)
    records, departures = [], []
    while not departures:
        round_, record, departures = governed.step(permit, now=1.0)
        received[0].extend(*round_.outputs)
        records.append(record)
    assert received[0] == decode_plainly(model, REQUEST)
    return records


def test_the_engine_counts_its_budget_down_and_then_runs_at_depth_zero(target_model):
    records = run_under(Permit(1, PermitMode.ON, (4,), budget=18, expires_at=2), target_model)
    speculated = sum(it.requests[0].committed for it in records if it.mode is PermitMode.ON)
    assert 18 - 5 < speculated <= 18
    assert not any(it.requests[0].drafted for it in records if it.mode is PermitMode.OFF)
    assert sum(it.prompt_tokens for it in records) == len(REQUEST.prompt)


def test_the_permit_caps_the_depth_that_the_policy_chooses(target_model):
    records = run_under(Permit(1, PermitMode.ON, (2,), budget=None, expires_at=2), target_model)
    assert max(it.requests[0].drafted for it in records) == max(it.depth for it in records) == 2


def test_an_expired_permit_drafts_nothing(target_model):
    records = run_under(Permit(1, PermitMode.ON, (4,), budget=None, expires_at=1), target_model)
    assert {(it.permit_id, it.mode, it.depth) for it in records} == {(1, PermitMode.OFF, 0)}
