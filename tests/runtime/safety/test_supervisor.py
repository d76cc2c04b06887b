import time
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest

from hack.support.tiny import TOKENIZER_SIZE
from specrelease_api.bundle import Bundle, release_id
from specrelease_api.control import Directive, Grant, Mode, Seen
from specrelease_api.ladder import Rung, Scope, Trigger
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Recovery, Triggers
from specrelease_pod.governor.governor import Governor
from specrelease_pod.governor.holds import StoredDisables
from specrelease_runtime.assembly import settings_of
from specrelease_runtime.engine.request import Finish
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.target import place_target
from specrelease_runtime.link import Direct, EngineStart, Inject, Status, Submit
from specrelease_runtime.proposers.ngram import NgramProposer
from specrelease_runtime.safety import supervisor
from specrelease_runtime.safety.supervisor import Supervisor
from tests.runtime.engines import SAMPLINGS, Received, decode_plainly, make_request

REQUEST = make_request(sampling=SAMPLINGS[2], max_tokens=60, prompt=range(10, 50))
HASTY = Triggers(recovery=Recovery(backoff_seconds=0.001))


class Supervised:
    def __init__(self, model, folder, **bundle):
        self.bundle = Bundle.model_validate(
            {
                "target": {"model": str(folder)},
                "proposer": {"method": "ngram"},
                "controller": {"policy": "fixed_k"},
                "verifier": {"auditPercent": 100},
            }
            | bundle
        )
        self.events = []
        target = place_target(model, settings_of(self.bundle, TOKENIZER_SIZE))
        boot = EngineStart(
            self.bundle, folder, TOKENIZER_SIZE, "boot", StoredDisables(), (), allows_drills=True
        )
        self.supervisor = Supervisor(boot, target, self.events.append)

    @property
    def reports(self):
        return [event.report for event in self.events if isinstance(event, Status)]

    @property
    def disables(self):
        return [disable for report in self.reports for disable in report.disables]

    @property
    def received(self):
        received = defaultdict(Received)
        for event in self.events:
            for output in event.outputs if isinstance(event, Round) else ():
                received[output.request_id].extend(output)
        return received

    def direct(self, rung, then=None, **fields):
        seen, grant = Seen(boot_id="boot", disable_count=len(self.disables)), Grant(mode=Mode.ON)
        directive = Directive(release_id="unchecked", rung=rung, seen=seen, grant=grant, **fields)
        self.supervisor.handle(Direct(directive, time.monotonic()))
        self.until(lambda: self.reports[-1].rung is (then or rung))

    def submit(self, id_, **fields):
        request = replace(REQUEST, **{"id": id_, "release_id": release_id(self.bundle)} | fields)
        self.supervisor.handle(Submit((request,), time.monotonic()))

    def until(self, condition):
        while not condition():
            self.supervisor.turn()

    def answer(self, id_):
        self.until(lambda: self.received[id_].finish)
        return self.received[id_]


@pytest.fixture
def pod(target_model, target_folder):
    pod = Supervised(target_model, target_folder)
    pod.direct(Rung.ENABLED)
    return pod


def test_an_audit_mismatch_disables_the_release_and_the_bad_row_is_never_reused(pod, target_model):
    engine = pod.supervisor.engine
    pod.submit(0)
    pod.supervisor.turn()
    keys, _ = engine.target.kv.row(engine.scheduler.find(0).table.pages[0], 3)
    keys.neg_()
    expected = decode_plainly(target_model, REQUEST)
    assert pod.answer(0) != expected

    pod.until(lambda: pod.disables)
    (disable,) = pod.disables
    assert (disable.cause.trigger, disable.cause.reason_code) == ("Correctness", "AuditMismatch")
    assert (disable.scope, pod.reports[-1].rung) == (Scope.RELEASE, Rung.TARGET_ONLY)
    pod.submit(1)
    assert pod.answer(1) == expected
    assert pod.received[1].accepted == 0


@pytest.mark.parametrize("news", ["cached prefixes", "directives"])
def test_a_stream_of_news_to_report_does_not_keep_the_triggers_from_being_read(
    pod, monkeypatch, news
):
    pod.submit(0)
    pod.answer(0)
    now, looks = time.monotonic(), []
    monkeypatch.setattr(supervisor, "time", mock.Mock(wraps=time, monotonic=lambda: now))
    monkeypatch.setattr(Governor, "look", lambda *_, **__: looks.append(now))
    for number in range(1, 101):
        now += 0.03
        if news == "directives":
            pod.direct(Rung.ENABLED)
        else:
            pod.submit(number, max_tokens=1)
        pod.supervisor.turn()
    assert len(looks) >= 24


def test_a_proposer_out_of_memory_is_the_pod_s_own_trouble(pod, target_model, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(NgramProposer, "propose", exhausted)
    pod.submit(0)
    assert pod.answer(0) == decode_plainly(target_model, REQUEST)
    (disable,) = pod.disables
    assert (disable.cause.trigger, disable.scope) == (Trigger.CAPACITY, Scope.POD)


@pytest.mark.parametrize("reason", [it for it in Reason if it.trigger is Trigger.CORRECTNESS])
def test_no_round_after_a_correctness_fault_has_drafts_whatever_is_directed(pod, reason):
    pod.submit(0, max_tokens=150, prompt=tuple(range(20, 60)))
    pod.until(lambda: pod.received[0].accepted)
    pod.supervisor.handle(Inject(reason, 1))
    pod.submit(1, max_tokens=12)
    pod.until(lambda: pod.disables)
    pod.supervisor.handle(Inject(None))
    since = next(
        at for at, it in enumerate(pod.events) if isinstance(it, Status) and it.report.disables
    )
    pod.direct(Rung.ENABLED, then=Rung.TARGET_ONLY, triggers=HASTY)
    pod.submit(2)
    assert [pod.answer(id_).finish for id_ in range(3)] == [Finish.LENGTH] * 3
    rounds = [event for event in pod.events[since:] if isinstance(event, Round)]
    assert len(rounds) >= 60
    assert not any(round_.depth or round_.drafts for round_ in rounds)
    assert [it.cause.reason_code for it in pod.disables] == [reason]


def test_a_request_that_fails_at_any_depth_never_latches_the_release(pod, monkeypatch):
    engine = pod.supervisor.engine
    accept = engine.accept

    def poisoned(plan, *rest):
        if any(entry.ledger.request.id % 2 for entry in plan):
            raise ValueError
        return accept(plan, *rest)

    monkeypatch.setattr(engine, "accept", poisoned)
    for id_ in range(0, 8, 2):
        pod.direct(Rung.ENABLED, triggers=HASTY)
        pod.submit(id_)
        pod.until(lambda id_=id_: pod.received[id_].accepted)
        pod.submit(id_ + 1)
        assert pod.answer(id_ + 1).finish is Finish.ERROR
    assert [(it.occurrence, it.latches) for it in pod.disables] == [(1, False)] * 4


def test_a_flood_of_uncertified_requests_is_counted_and_told_once(pod):
    for id_ in range(10):
        pod.submit(id_, may_speculate=False, max_tokens=2)
    pod.direct(Rung.ENABLED)
    assert [(it.scope, it.cause.reason_code) for it in pod.disables] == [
        (Scope.REQUEST, "SamplerNotCertified")
    ]
    assert pod.events[-1].census.unready == {"SamplerNotCertified": 10}


def test_no_round_after_a_lowering_directive_has_drafts(pod):
    pod.submit(0)
    pod.until(lambda: pod.received[0].accepted)
    before = len(pod.events)
    pod.direct(Rung.DRAINING)
    pod.answer(0)
    rounds = [event for event in pod.events[before:] if isinstance(event, Round)]
    assert len(rounds) > 10
    assert not any(round_.depth or round_.drafts for round_ in rounds)


def test_a_foreign_request_gets_an_error_and_disables_nothing(pod):
    pod.submit(0, release_id="another")
    assert pod.answer(0).finish is Finish.ERROR
    pod.submit(1)
    assert pod.answer(1).finish is not Finish.ERROR
    assert pod.reports[-1].rung is Rung.ENABLED


def test_a_bundle_pinned_to_other_hardware_never_speculates(target_model, target_folder):
    pod = Supervised(target_model, target_folder, runtime={"hardware": "cuda-other"})
    pod.direct(Rung.ENABLED, then=Rung.TARGET_ONLY)
    pod.submit(0)
    assert pod.answer(0).accepted == 0
    assert "pinned to hardware cuda-other" in pod.reports[-1].obstacle
