"""The simulated pod against the real governor, which a pod in Python drives round by round."""

import random
from collections import deque

import numpy as np
import pytest

from hack.calibration import loads, pod
from specrelease_api.control import Grant, Mode
from specrelease_evidence import goodput
from specrelease_evidence.table import Table
from specrelease_pod.governor.exposure import Exposure
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import Arrival, Departure, RequestTokens, RoundRecord

DEPTH, PAIRS, SEEDS = 4, 20, (1, 2, 3)


class GovernedPod:
    def __init__(self, model, load, start, seed):
        self.model, self.chance = model, random.Random(seed)
        self.exposure = Exposure(lambda: self.chance.random() < 0.5, lambda now: now)
        first = load.request_at(start)
        times = load.tape[first + 1 :, 0].cumsum().tolist()
        self.coming = deque(zip([0.0, *times], load.tape[first:, 1:].tolist(), strict=True))
        self.now, self.queue, self.batch, self.ids = 0.0, deque(), {}, iter(range(10**9))

    def pairs(self):
        found, granted, trial = [], -1, self.exposure.trial
        while len(found) < PAIRS:
            if self.now > granted + 0.5:
                granted, earned = self.now, int(self.model.exposure * trial.counts["tokens"])
                self.exposure.regrant(Grant(mode=Mode.BLOCKS, trial="a", allowance=earned))
            self.round()
            found += trial.pop_pairs()
        return found

    def round(self):
        if not (self.batch or self.queue):
            self.now = max(self.now, self.coming[0][0])
        while self.coming[0][0] <= self.now:
            arrived, request = self.coming.popleft()
            self.queue.append((id_ := next(self.ids), request))
            self.exposure.requests.arrive(Arrival(id_, arrived))
        model, start, size = self.model, self.now, len(self.batch)
        permit = self.exposure.permit(start, size + 1, (DEPTH,), enabled=True)
        depth = DEPTH * (permit.mode is PermitMode.ON and size <= model.speculates_up_to)
        made = [self.decode(id_, depth) for id_ in self.batch]
        self.now += model.speculative_fixed if depth else model.fixed
        self.now += size * (model.speculative_each if depth else model.each)
        while self.queue and len(self.batch) < model.batch_cap:
            id_, (prompt, output, acceptance) = self.queue.popleft()
            self.batch[id_] = [max(round(output), 1), acceptance]
            self.now += prompt * model.prefill
            made.append(RequestTokens(id_, 1))
        record = RoundRecord(permit.id, permit.mode, start, self.now, tuple(made), depth=depth)
        self.exposure.record_round(record)
        for id_ in [id_ for id_, (left, _) in self.batch.items() if left <= 0]:
            del self.batch[id_]
            self.exposure.requests.depart(Departure(id_, self.now))

    def decode(self, id_, depth):
        request, tokens = self.batch[id_], 1
        while tokens <= depth and self.chance.random() < request[1]:
            tokens += 1
        request[0] -= tokens
        return RequestTokens(id_, tokens)


@pytest.mark.parametrize("make", [loads.steady, loads.bursty])
def test_it_takes_as_long_and_reads_the_same_gain_as_the_real_governor(make):
    load = make(np.random.default_rng(0), 1)
    model, real, simulated = pod.with_gain(pod.fading, 20, load), [], []
    for seed in SEEDS:
        real.append(GovernedPod(model, load, 3600 * seed, seed).pairs())
        blocks = pod.new_blocks(PAIRS)
        twin = pod.Pod(model, load, 3600 * seed - 60, 2**60 + seed)
        simulated.append((twin.run_pairs(blocks), blocks))
    ours = Table.of([pair for pairs in real for pair in pairs])
    theirs = pod.table_of(np.concatenate([blocks for _, blocks in simulated]))
    seconds = sum(pairs[-1].ended_at for pairs in real), sum(it for it, _ in simulated)
    knock_on = [it.weights.sum() / it.demand.sum() for it in (ours, theirs)]
    gains = [goodput.gain(it, 0.01) for it in (ours, theirs)]
    assert seconds[0] == pytest.approx(seconds[1], rel=0.15)
    assert knock_on[0] == pytest.approx(knock_on[1], rel=0.06)
    assert gains[0].estimate == pytest.approx(gains[1].estimate, abs=5)
    assert gains[0].lower < 20 < gains[0].upper
