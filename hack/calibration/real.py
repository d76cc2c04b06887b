"""A canary on a real engine under open-loop bursts, against long runs with speculation on and off.

    python -m hack.calibration.real [specrelease | vllm] [--closed-loop] [--turns N]

The release is an example, in a sandbox, with one stage that ends at 20 pairs of default blocks. Its
clients ask for a text back, at the times of the simulation's bursty load, thinned to what one
thread can carry. Then each minute of that load is played twice more: at ENABLED, and rolled back to
TARGET_ONLY. The clients time those themselves.

With --closed-loop the release has no `canary` section, and must be promoted by its gate.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from hack.calibration import loads
from hack.calibration.rates import row
from hack.support import ROOT
from hack.support.cluster import checked_sandbox
from hack.support.kubectl import Kubectl, is_stuck
from hack.support.traffic import NOTES, Ask
from specrelease_api.findings import StageReport
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, RETRY, ROLLBACK
from specrelease_api.status import Phase, ReleaseStatus
from specrelease_api.wire import Json
from specrelease_evidence.evaluation.client import ModelServer, TimedReply, send
from specrelease_evidence.table import Array

_NAME = "chat"
_TURN_SECONDS, _PATIENCE_SECONDS = 60, 3600
_EXAMPLES = {"specrelease": "cpu.yaml", "vllm": "vllm-cpu.yaml"}
_REQUESTS_A_SECOND = {"specrelease": 0.45, "vllm": 0.3}


@dataclass
class Clients:
    server: ModelServer
    times: Array | None
    """When requests are due. With none, two clients each ask as soon as they are answered."""

    @property
    def tokens(self) -> int:
        """Of a reply. Long ones would swamp one thread in a burst."""
        return 96 if self.times is None else 48

    async def play(self, start: float, seconds: float) -> list[TimedReply]:
        began, replies = time.monotonic(), list[TimedReply]()

        async def ask(due: float) -> None:
            await asyncio.sleep(due - time.monotonic())
            body = Ask(len(replies) % len(NOTES), self.tokens, temperature=0).body
            replies.append(TimedReply(due))
            await send(session, self.server, body, replies[-1], 300)

        async def keep_asking() -> None:
            while (now := time.monotonic()) < began + seconds:
                await ask(now)

        async with self.server.session() as session:
            if self.times is None:
                await asyncio.gather(keep_asking(), keep_asking())
            else:
                part = self.times[slice(*self.times.searchsorted([start, start + seconds]))]
                await asyncio.gather(*(ask(began + it - start) for it in part))
        return replies


def release_of(engine: str, *, is_default: bool) -> Json:
    release = dict(yaml.safe_load((ROOT / "examples" / _EXAMPLES[engine]).read_text()))
    del release["spec"]["canary"]
    if not is_default:
        release["spec"]["bundle"].setdefault("runtime", {})["maxBatch"] = 16
        stages = [{"name": "full", "exposure": 50}]
        release["spec"]["canary"] = {
            "stages": stages,
            "gate": {"looks": [20], "peakConcurrency": 0.1},
        }
    return release


async def canary(kubectl: Kubectl, clients: Clients) -> ReleaseStatus:
    shown = set()

    def show(status: ReleaseStatus) -> None:
        if (progress := status.progress) and progress.stages:
            if (step := (status.stage, progress.stages[-1].pairs)) not in shown:
                print(time.strftime("%T"), status.message, file=sys.stderr, flush=True)
            shown.add(step)

    def has_ended(status: ReleaseStatus) -> bool:
        return status.phase is not Phase.CANARY or is_stuck(status)

    playing = asyncio.create_task(clients.play(0, _PATIENCE_SECONDS))
    try:
        return await asyncio.to_thread(kubectl.follow, _NAME, has_ended, show, _PATIENCE_SECONDS)
    finally:
        playing.cancel()


def long_runs(kubectl: Kubectl, clients: Clients, start: float, turns: int) -> Array:
    """[turn, (on, off), (tokens, request-seconds)], in the order on, off, off, on."""
    sums, now = np.zeros((turns, 2, 2)), Rung.ENABLED
    for turn in range(turns):
        for arm in (1, 0) if turn % 2 else (0, 1):
            if (rung := (Rung.ENABLED, Rung.TARGET_ONLY)[arm]) is not now:
                _steer(kubectl, now := rung)
            for it in asyncio.run(clients.play(start + turn * _TURN_SECONDS, _TURN_SECONDS)):
                if it.tokens != clients.tokens or it.first is None:
                    sys.exit(f"a request ended as {it.outcome}")
                sums[turn, arm] += it.tokens - 1, it.last - it.first
    return sums


def _steer(kubectl: Kubectl, rung: Rung) -> None:
    attempt = kubectl.get("specrel", _NAME)["status"]["attempt"]
    order = f"{RETRY}={attempt}" if rung is Rung.ENABLED else f"{ROLLBACK}={rung}"
    kubectl("annotate", "--overwrite", "specrel", _NAME, order)
    kubectl.follow(_NAME, lambda it: it.state is rung and it.phase is not Phase.CANARY)


def _last_stage(status: ReleaseStatus) -> StageReport:
    if status.phase is Phase.CANARY and status.progress:
        return status.progress.stages[-1]
    return status.reports[-1].stage


def _gain(sums: Array) -> float:
    on, off = sums[:, 0] / sums[:, 1]
    return float(100 * (on / off - 1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hack.calibration.real", description=__doc__)
    parser.add_argument("engine", nargs="?", choices=_EXAMPLES, default="specrelease")
    parser.add_argument(
        "--closed-loop", action="store_true", help="two clients, in place of bursts"
    )
    parser.add_argument("--turns", type=int, choices=range(1, 61), default=6, metavar="N")
    given, rng = parser.parse_args(), np.random.default_rng(0)
    times, share = loads.bursty(rng, 1).times, _REQUESTS_A_SECOND[given.engine]
    times = times[rng.random(len(times)) < share / loads.REQUESTS_A_SECOND]
    with tempfile.TemporaryDirectory() as home, checked_sandbox(Path(home)) as sandbox:
        kubectl, applied = Kubectl(sandbox.env()), time.time()
        release = release_of(given.engine, is_default=given.closed_loop)
        kubectl("apply", "-f", "-", stdin=yaml.safe_dump(release))
        kubectl.follow(_NAME, lambda it: it.stage, seconds=_PATIENCE_SECONDS)
        server = ModelServer.parse(sandbox.url(_NAME), _NAME, _NAME, None)
        clients = Clients(server, None if given.closed_loop else times)
        began, status = time.time(), asyncio.run(canary(kubectl, clients))
        minutes, stage = (time.time() - applied) / 60, _last_stage(status)
        print(f"after {minutes:.1f} min, {status.phase}: {stage.message}", file=sys.stderr)
        if not (look := stage.look) or (given.closed_loop and not status.holds("Promoted")):
            sys.exit(f"it was not promoted: {status.message}")
        if not status.holds("Promoted"):
            kubectl("annotate", "specrel", _NAME, f"{PROMOTE}={status.attempt}")
        kubectl.follow(_NAME, lambda it: it.holds("Promoted") and it.state is Rung.ENABLED)
        start = max(stage.started_at.timestamp() - began, 0)
        sums = long_runs(kubectl, clients, start, given.turns)
    heads = ["Engine", "Minutes from `apply`", "Pairs", "The canary's gain", "In long runs"]
    each = [_gain(it) for it in sums]
    truth = f"{_gain(sums.sum(axis=0)):+.0f}% ({min(each):+.0f}% to {max(each):+.0f}%)"
    print(row(*heads), row(*["---"] * len(heads)), sep="\n")
    print(row(given.engine, f"{minutes:.0f}", str(look.pairs), str(look.gain), truth))


if __name__ == "__main__":
    main()
