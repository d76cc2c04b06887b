"""Replay, audits and profiling share a pod's pages and proposer with its clients."""

import time
from dataclasses import replace

import pytest

from specrelease_api.bundle import release_id
from specrelease_api.control import Directive, Grant, Mode, Replayed, Seen
from specrelease_api.ladder import Rung
from specrelease_api.reasons import Reason
from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.request import Finish
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.link import Direct, Inject, Workload
from specrelease_runtime.proposers.ngram import NgramProposer
from specrelease_runtime.safety import audit
from tests.runtime.pods import PATIENCE
from tests.runtime.safety.test_supervisor import REQUEST, Supervised

TIGHT = {"maxBatch": 2, "maxContext": 128, "kvCacheTokens": 128}
SECRET = "a prompt that must stay private"


def turn_until(pod, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the pod is stuck"
        pod.supervisor.turn()


def replay(pod, prompt_tokens, trial="first", **fields):
    request = replace(
        REQUEST,
        prompt=(*range(50, 60), *[10] * (prompt_tokens - 10)),
        max_tokens=14,
        release_id=release_id(pod.bundle),
    )
    pod.supervisor.handle(Workload(None, (request,)))
    directive = Directive(
        release_id="unchecked",
        rung=Rung.ENABLED,
        seen=Seen(boot_id="boot", disable_count=len(pod.disables)),
        grant=Grant(mode=Mode.ON, trial=trial, replay=Replayed()),
        **fields,
    )
    pod.supervisor.handle(Direct(directive, time.monotonic()))


@pytest.fixture
def pod(target_model, target_folder):
    pod = Supervised(target_model, target_folder, runtime=TIGHT)
    pod.direct(Rung.ENABLED)
    return pod


def test_a_replay_gives_up_the_pages_that_an_audit_needs(pod):
    replay(pod, 66)
    # The client fits beside the replay, since it shares the replay's prefix. Its audit does not.
    pod.supervisor.turn()
    pod.submit(0, prompt=(*range(50, 60), *[10] * 30), max_tokens=30)
    turn_until(pod, lambda: pod.supervisor.chores.audit.results["match"])


def test_a_replay_gives_up_its_pages_to_a_profile(pod):
    replay(pod, 113)
    pod.supervisor.turn()
    assert pod.supervisor.engine.target.pool.available == 0
    pod.supervisor.chores.profiles.quarantine()
    turn_until(pod, lambda: pod.supervisor.chores.profiles.profile)
    assert pod.supervisor.chores.profiles.profile.surface["rounds"]


def test_a_replay_gives_up_its_pages_to_certification(pod):
    chores = pod.supervisor.chores
    chores._boot = replace(chores._boot, certification_prompts=((10, 11),))
    replay(pod, 113)
    pod.supervisor.turn()
    replay(pod, 113, certify="1")
    turn_until(pod, lambda: pod.supervisor.chores.certification.receipt)


def test_a_replay_that_keeps_failing_is_given_up_until_the_next_trial(pod, monkeypatch, caplog):
    def accept(engine, *arguments, sound=Engine.accept):
        if engine is not pod.supervisor.engine:
            raise ValueError(SECRET)
        return sound(engine, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "accept", accept)
        replay(pod, 20)
        turn_until(pod, lambda: pod.reports[-1].obstacle)
        assert "the replay stopped" in pod.reports[-1].obstacle
        assert "ValueError" in caplog.text
        assert SECRET not in pod.reports[-1].obstacle + caplog.text
        pod.supervisor.engine.target.pool.check([])
        pod.submit(0)
        assert pod.answer(0).finish is Finish.LENGTH
    replay(pod, 20, trial="second")
    turn_until(pod, lambda: pod.reports[-1].meter.replayed_requests)
    assert pod.reports[-1].obstacle is None


def test_a_correctness_fault_in_profiling_latches(target_model, target_folder, monkeypatch):
    def one_too_many(_, entries):
        return [Proposal(entry.end, (10,) * (entry.depth + 1)) for entry in entries]

    monkeypatch.setattr(NgramProposer, "propose", one_too_many)
    pod = Supervised(target_model, target_folder, controller={}, runtime=TIGHT)
    pod.direct(Rung.ENABLED, then=Rung.TARGET_ONLY)
    turn_until(pod, lambda: pod.disables)
    assert [(it.cause.reason_code, it.latches) for it in pod.disables] == [
        (Reason.INVALID_PROPOSAL, True)
    ]
    assert Rung.ENABLED not in {it.rung for it in pod.reports}


def test_no_engine_keeps_a_row_after_a_broken_cache(pod):
    replay(pod, 20)
    pod.supervisor.turn()
    pod.submit(0, max_tokens=20)
    pod.supervisor.handle(Inject(Reason.CACHE_INVARIANT, 0))
    turn_until(pod, lambda: pod.disables)
    pod.supervisor.engine.target.pool.check([])


def test_an_audit_that_raises_is_skipped(pod, monkeypatch):
    def rescore(*_):
        yield True
        raise ValueError(SECRET)

    monkeypatch.setattr(audit, "rescore", rescore)
    pod.submit(0)
    turn_until(pod, lambda: pod.supervisor.chores.audit.results["skipped"])


def test_a_drill_of_an_objective_that_has_been_unset_slows_nothing(pod):
    pod.supervisor.handle(Inject(Reason.TPOT_ABOVE_OBJECTIVE, 0))
    pod.submit(0, max_tokens=4)
    assert pod.answer(0).finish is Finish.LENGTH
