"""Repeats a canary on the real engine, block scheduler and gate, under a closed loop of copying.

    python -m hack.calibration.real [--candidate NAME] [--runs N]

Run it on an otherwise idle machine.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Iterator

from hack.calibration.rates import rate, row
from hack.calibration.trials import Ending, run_canary
from hack.support.hub import fetch
from specrelease_api.blocks import Pair
from specrelease_api.canary import Gate
from specrelease_api.control import Grant, Mode
from specrelease_api.findings import Peak
from specrelease_evidence.table import Table
from specrelease_pod.depth.policies import Fixed
from specrelease_pod.governor.exposure import Exposure
from specrelease_pod.governor.governor import toss
from specrelease_runtime.certify.closed_loop import ClosedLoop
from specrelease_runtime.certify.prompts import PROMPTS
from specrelease_runtime.certify.replay import GovernedLoop
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.settings import Settings
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import load_target
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.ngram import NgramProposer
from specrelease_runtime.server.text import Text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GATE = Gate(looks=(10, 20), tail_quantile=0.9, peak_concurrency=3)
DEPTHS = {"no-gain": 0, "ngram": 4, "self-draft": 1}
"""At depth 0 the arms differ in name alone. A target that drafts for itself does its work twice."""
_CLIENTS = 3
_BLOCK_SECONDS = 0.2
_TRUTH_TURNS, _TRUTH_SECONDS = 3, 1.5
_RELABELLINGS = 2000


class RealPod:
    def __init__(self, candidate: str) -> None:
        folder, drafts = fetch(MODEL), candidate == "self-draft"
        target = load_target(folder, Settings(max_depth=4, has_draft_model=drafts, max_context=512))
        engine, text = Engine(target, Fixed(DEPTHS[candidate])), Text(folder)
        engine.use_proposer(DraftProposer.load(folder, target) if drafts else NgramProposer())
        requests = [
            Request(0, tuple(text.encode(prompt, add_special_tokens=True)), max_tokens)
            for max_tokens in (61, 97, 79)
            for prompt in PROMPTS
        ]
        self.runs: list[list[Pair]] = []
        self._exposure = Exposure(toss, lambda now: now)
        self._loop = GovernedLoop(ClosedLoop(engine, requests), self._exposure)

    def true_gain(self) -> float:
        """In percent, from long turns with speculation always on and always off."""
        tokens = {Mode.ON: 0.0, Mode.OFF: 0.0}
        for turn, mode in enumerate([Mode.ON, *[Mode.OFF, Mode.ON] * _TRUTH_TURNS]):
            self._exposure.regrant(Grant(mode=mode, trial=f"turn-{turn}"))
            began = time.monotonic()
            while time.monotonic() < began + _TRUTH_SECONDS:
                self._round()
            if turn:  # The first warms up.
                tokens[mode] += self._exposure.trial.meter.tokens / (time.monotonic() - began)
        return 100 * (tokens[Mode.ON] / tokens[Mode.OFF] - 1)

    def looks(self) -> Iterator[tuple[Table, float]]:
        pairs: list[Pair] = []
        self.runs.append(pairs)
        grant = Grant(mode=Mode.BLOCKS, trial=str(len(self.runs)), allowance=sys.maxsize)
        self._exposure.regrant(grant.replace(block_seconds=_BLOCK_SECONDS, block_decode_times=0))
        began = time.monotonic()
        for size in GATE.looks:
            while len(pairs) < size:
                self._round()
                pairs += self._exposure.trial.pop_pairs()
                if time.monotonic() > began + 10 * _BLOCK_SECONDS * size:
                    sys.exit("rounds outlast the blocks: this machine is too slow or too busy")
            yield Table.of(pairs), time.monotonic() - began

    def _round(self) -> None:
        round_, _ = self._loop.step(time.monotonic(), _CLIENTS, enabled=True)
        if round_.failure:
            raise RuntimeError(f"a round failed with {round_.failure}")


def relabelled(pairs: list[Pair]) -> Iterator[tuple[Table, float]]:
    """Where the arms are the same, this is the run that other tosses of the coin would give."""
    tossed = [
        pair.replace(speculative=pair.baseline, baseline=pair.speculative)
        if random.random() < 0.5
        else pair
        for pair in pairs
    ]
    return ((Table.of(tossed[:size]), 0) for size in GATE.looks if size <= len(tossed))


def _judged(looks: Iterator[tuple[Table, float]]) -> Ending:
    return run_canary(looks, Peak(concurrency=GATE.peak_concurrency), GATE)


def _row(name: str, truth: str, endings: list[Ending]) -> str:
    return row(
        name,
        str(len(endings)),
        truth,
        f"{statistics.median(ending.first_estimate for ending in endings):+.0f}%",
        rate(ending.promoted for ending in endings),
        rate(ending.disabled for ending in endings),
        rate(ending.first_estimate > GATE.min_gain_percent for ending in endings),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hack.calibration.real", description=__doc__)
    parser.add_argument("--candidate", choices=DEPTHS, action="append")
    parser.add_argument("--runs", type=int, choices=range(1, 1001), default=20, metavar="N")
    given = parser.parse_args()
    heads = ["Candidate", "Runs", "In long turns", "At the first look", "Promoted", "Disabled"]
    print(row(*heads, "Threshold promotes"), row(*["---"] * (len(heads) + 1)), sep="\n")
    for name in given.candidate or DEPTHS:
        pod = RealPod(name)
        truth = f"{pod.true_gain():+.0f}%"
        print(_row(name, truth, [_judged(pod.looks()) for _ in range(given.runs)]), flush=True)
        if not DEPTHS[name]:
            again = (pod.runs[index % given.runs] for index in range(_RELABELLINGS))
            print(_row(f"{name}, relabelled", "", [_judged(relabelled(run)) for run in again]))


if __name__ == "__main__":
    main()
