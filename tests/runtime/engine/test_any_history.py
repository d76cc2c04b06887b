"""Whatever happens to an engine, each request receives what the plain decoder gives it."""

import itertools
from collections import Counter, defaultdict
from concurrent.futures import wait
from dataclasses import replace
from functools import cache
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from specrelease_api.ladder import LADDER, Rung
from specrelease_pod.permit import PermitMode
from specrelease_runtime import ladder
from specrelease_runtime.engine.settings import Prefill
from specrelease_runtime.model.decoder import Model
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.ngram import NgramProposer
from tests.runtime.engines import (
    SAMPLINGS,
    Received,
    advance,
    decode_plainly,
    make_engine,
    make_proposer,
    make_request,
)

MAX_DEPTH = 6
REQUESTS = st.builds(
    make_request,
    id_=st.integers(0, 2),
    sampling=st.sampled_from(SAMPLINGS),
    max_tokens=st.sampled_from([30, 40, 1, 7]),
    stop_tokens=st.sampled_from([frozenset(), frozenset(), frozenset({12})]),
    choice=st.integers(0, 1),
)
PLACES = st.integers(0, 7)


class History(RuleBasedStateMachine):
    def __init__(self, target_model, draft_model, plainly, seen):
        super().__init__()
        self.target_model, self.draft_model = target_model, draft_model
        self.plainly, self.seen = plainly, seen
        self.ids = itertools.count()
        self.expected, self.received = {}, defaultdict(Received)
        self.engine = None

    @initialize(
        drafts=st.booleans(),
        prefill=st.sampled_from(Prefill),
        kv_tokens=st.sampled_from([56, 96, 400]),
        prefill_rows=st.sampled_from([64, 5]),
        requests=st.lists(REQUESTS, min_size=1, max_size=4),
    )
    def boot(self, drafts, requests, **settings):
        self.engine = make_engine(self.target_model, depth=MAX_DEPTH, max_batch=3, **settings)
        proposer = self.draft_model if drafts else "ngram"
        self.ladder = ladder.Ladder(
            self.engine, lambda: make_proposer(proposer, self.engine.target)
        )
        self.move(Rung.ENABLED)
        for request in requests:
            self.arrive(request, priority=0)

    @property
    def permit(self):
        return PermitMode.ON if self.ladder.rung is Rung.ENABLED else PermitMode.OFF

    def live(self):
        return self.engine is not None and len(self.engine.scheduler) > 0

    def pick(self, place):
        ledgers = list(self.engine.scheduler)
        return ledgers[place % len(ledgers)]

    @rule(request=REQUESTS, priority=st.integers(-1, 1))
    def arrive(self, request, priority):
        id_ = next(self.ids)
        self.expected[id_] = self.plainly(request)
        self.engine.add(replace(request, id=id_, priority=priority))

    @precondition(live)
    @rule(rounds=st.integers(1, 4), shadow=st.sampled_from([False, False, False, True]))
    def play(self, rounds, shadow):
        for _ in range(rounds):
            permit = PermitMode.SHADOW if shadow and self.permit is PermitMode.ON else self.permit
            round_ = advance(self.engine, self.received, permit=permit)
            assert round_.failure is None
            assert permit is PermitMode.ON or not round_.drafts
            self.seen.update(ledger.state for ledger in self.engine.scheduler)

    @precondition(live)
    @rule(place=PLACES)
    def cancel(self, place):
        id_ = self.pick(place).request.id
        self.engine.cancel(id_)
        del self.expected[id_]

    @precondition(live)
    @rule(place=PLACES)
    def preempt(self, place):
        self.engine.scheduler.preempt(self.pick(place))

    @rule(depth=st.integers(0, MAX_DEPTH))
    def change_depth(self, depth):
        self.engine.policy.depth = depth

    @rule(goal=st.sampled_from([Rung.ENABLED] * 3 + list(LADDER[1:-1])))
    def move(self, goal):
        while self.ladder.rung is not goal or self.ladder.is_loading:
            self.ladder.step_toward(goal)
            if self.ladder.is_loading:
                wait([self.ladder._loading])
        self.seen[goal] += 1

    @precondition(live)
    @rule(place=PLACES, event=st.sampled_from(["cancel", "preempt", "rollback"]))
    def overtake_a_round(self, place, event):
        engine = self.engine
        plan, *_ = engine.schedule(self.permit)
        proposals = engine.propose(plan, self.permit)
        results = engine.accept(plan, proposals, engine.verify(plan, proposals))
        if event == "rollback":
            self.move(Rung.UNLOADED)
        else:
            getattr(self, event)(place)
        round_ = engine.publish(results)
        for output in round_.outputs:
            self.received[output.request_id].extend(output)
        self.seen["late"] += round_.discarded
        assert engine.publish(results).discarded == len(results)

    @precondition(
        lambda self: self.live() and not any(it.failed_rounds for it in self.engine.scheduler)
    )
    @rule(part=st.sampled_from(["proposer", "forward", "accept"]))
    def fail_a_round(self, part):
        kernels = type(self.target_model.kernels)
        forward, accept = Model.forward, kernels.accept

        def fail_after_writing(*arguments):
            forward(*arguments)
            raise MemoryError

        def miscount(*arguments):
            *commits, last = accept(*arguments)
            return [*commits, replace(last, kv_length=last.kv_length + 1)]

        patches = {
            "proposer": [
                mock.patch.object(kind, "propose", side_effect=RuntimeError)
                for kind in (NgramProposer, DraftProposer)
            ],
            "forward": [mock.patch.object(Model, "forward", fail_after_writing)],
            "accept": [mock.patch.object(kernels, "accept", miscount)],
        }[part]
        for patch in patches:
            patch.start()
        try:
            round_ = advance(self.engine, self.received, permit=self.permit)
        finally:
            mock.patch.stopall()
        if round_.failure:
            assert not round_.outputs
            self.seen[part] += 1

    @invariant()
    def every_page_is_free_or_owned(self):
        pool = self.engine.target.pool
        pool.check(ledger.table for ledger in self.engine.scheduler)
        for ledger in self.engine.scheduler:
            assert len(ledger.table.pages) <= pool.pages_for(len(ledger.tokens))

    @invariant()
    def every_request_has_received_a_prefix_of_its_plain_output(self):
        for id_, expected in self.expected.items():
            received = self.received[id_]
            assert received.tokens == expected.tokens[: len(received.tokens)]
            assert received.logprobs == expected.logprobs[: len(received.tokens)]

    def teardown(self):
        if self.engine is None:
            return
        while self.live():
            self.play(1, shadow=False)
        assert {id_: self.received[id_] for id_ in self.expected} == self.expected
        assert self.engine.target.pool.available == self.engine.target.pool.size
        self.seen["accepted"] += sum(it.accepted for it in self.received.values())
        self.seen["rejected"] += sum(it.rejected for it in self.received.values())


def test_no_history_changes_output_or_loses_a_page(target_model, draft_model, monkeypatch):
    # A full collection takes longer than a whole history, and the ladder's own tests cover it.
    monkeypatch.setattr(ladder, "release_memory", lambda device: None)
    plainly, seen = cache(lambda request: decode_plainly(target_model, request)), Counter()
    run_state_machine_as_test(
        lambda: History(target_model, draft_model, plainly, seen),
        settings=settings(
            derandomize=True, max_examples=150, stateful_step_count=40, deadline=None
        ),
    )
    states = ["TARGET_FRONTIER", "DRAFT_BEHIND", "SPEC_DISABLED_SYNCED", "PREEMPTED"]
    events = ["accepted", "rejected", "late", "proposer", "forward", "accept"]
    assert all(seen[it] for it in (*states, *events, *LADDER[:-1])), seen
