"""An experiment from start to end: probe, calibrate, freeze, then play block after block."""

from collections import Counter
from collections.abc import Callable, Sequence
from random import Random
from time import monotonic

from specrelease_api.wire import Json
from specrelease_evidence.evaluation.client import ModelServer, TimedReply, bundle_of, with_model
from specrelease_evidence.evaluation.design import EvaluationError, PromptState, Traffic
from specrelease_evidence.evaluation.experiment import (
    Contender,
    Manifest,
    PlayedBlock,
    ReplyOutcome,
    Unit,
    freeze,
)
from specrelease_evidence.evaluation.folder import Folder
from specrelease_evidence.evaluation.replay import Playback, priming
from specrelease_evidence.evaluation.schedule import Schedule, ScheduledBlock, ScheduledRequest
from specrelease_evidence.evaluation.verdicts import decide

_INPUTS = {
    "design": "design",
    "policies": "model or release, or other names",
    "unit": "way of counting output",
    "split_digest": "workload",
    "requests_digest": "workload",
    "arrivals_digest": "trace",
}
_GREETING = "Hello"


class EndpointLost(EvaluationError):
    """In the middle of a run. The block that lost it stays in the evidence."""


class Run:
    def __init__(
        self,
        schedule: Schedule,
        endpoints: Sequence[ModelServer],
        folder: Folder,
        say: Callable[[str], None],
    ) -> None:
        """The first endpoint is the baseline."""
        if len({endpoint.name for endpoint in endpoints}) < len(endpoints):
            raise EvaluationError("two policies have the same name")
        self._schedule = schedule
        self._design = schedule.design
        self._endpoints = list(endpoints)
        self._folder = folder
        self._say = say

    async def finish(self) -> None:
        """Goes on from what the folder holds. If it is cancelled, all that it measured is there."""
        manifest, blocks = await self._frozen()
        trials = self._folder.trials(manifest)
        done = {(trial.cell, trial.block) for trial in trials if trial.whole}
        due = [
            (cell, number)
            for number in range(max(map(len, blocks)))
            for cell, row in enumerate(blocks)
            if number < len(row) and (cell, number) not in done
        ]
        self._say(f"Experiment {manifest.id}: {len(done)} of {len(done) + len(due)} blocks done")
        if not due or _is_over(manifest, trials):
            return
        await self._warm_up()
        seconds: dict[int, float] = {}
        for step, (cell, number) in enumerate(due):
            start = monotonic()
            # A run that was cut off may have cached this block's prompts under one policy only.
            resumed = step == 0 and bool(trials)
            trials.append(await self._trial(manifest, cell, number, blocks[cell][number], resumed))
            seconds[cell] = monotonic() - start
            if _is_over(manifest, trials):
                return
            for name, arm in trials[-1].arms.items():
                if all(it.outcome is ReplyOutcome.FAILED and not it.status for it in arm.samples):
                    raise EndpointLost(f"{name} can no longer be reached")
            if step + 1 < len(due) and due[step + 1][1] != number:
                left = sum(seconds.get(it, 0) for it, _ in due[step + 1 :]) / 60
                self._say(f"Block {number + 1} is done in every cell; about {left:.1f} min to go")

    async def _frozen(self) -> tuple[Manifest, list[list[ScheduledBlock]]]:
        earlier = self._folder.manifest()
        other = f"{self._folder.path} holds an experiment with another %s; give another --out"
        if earlier and earlier.design.to_json() != self._design.to_json():
            raise EvaluationError(other % "design")
        self._endpoints = [await with_model(endpoint) for endpoint in self._endpoints]
        replies = [await self._probe(endpoint) for endpoint in self._endpoints]
        policies = [
            Contender(name=it.name, model=str(it.model), fingerprint=reply.fingerprint)
            for it, reply in zip(self._endpoints, replies, strict=True)
        ]
        unit: Unit = "token" if all(it.tokens is not None for it in replies) else "character"
        capacities = [it.capacity for it in earlier.cells] if earlier else await self._capacities()
        manifest, blocks = freeze(self._schedule, policies, unit, capacities)
        if not earlier:
            self._folder.freeze(manifest)
        elif earlier.id != manifest.id:
            changed = (
                it for key, it in _INPUTS.items() if getattr(earlier, key) != getattr(manifest, key)
            )
            raise EvaluationError(other % next(changed, "workload"))
        named = zip(self._endpoints, policies, strict=True)
        bundles = {it.name: await bundle_of(server, it.fingerprint) for server, it in named}
        self._folder.keep_bundles(bundles)
        return manifest, blocks

    async def _probe(self, endpoint: ModelServer) -> TimedReply:
        """Each mix's options on a prompt of our own, so that a refusal can be shown in full."""
        requests = [
            _with_greeting(self._schedule.rehearsal("probe", traffic, 1, 1).requests[0])
            for traffic in dict.fromkeys(cell.traffic for cell in self._design.cells())
        ]
        playback = await self._play(endpoint, priming(ScheduledBlock(requests, 1)))
        for reply in playback.replies.values():
            if reply.outcome is not ReplyOutcome.COMPLETED:
                raise EvaluationError(
                    f"{endpoint.name} did not answer a test request: {reply.problem}"
                )
        return playback.replies[0]

    async def _capacities(self) -> list[float | None]:
        cells, concurrency = self._design.cells(), self._design.saturation_concurrency
        found: dict[Traffic, float] = {}
        for traffic in dict.fromkeys(cell.traffic for cell in cells if cell.arrivals.load):
            if not found:
                await self._warm_up()
            block = self._schedule.rehearsal("capacity", traffic, 3 * concurrency, concurrency)
            if traffic.state is PromptState.PREFIX_HIT:
                await self._play(self._endpoints[0], priming(block))
            served, seconds = await self._rehearse(self._endpoints[0], block)
            found[traffic] = float(f"{served / seconds:.3g}")
            self._say(f"Capacity for {str(traffic) or 'the workload'}: {found[traffic]} requests/s")
        return [found[cell.traffic] if cell.arrivals.load else None for cell in cells]

    async def _warm_up(self) -> None:
        cells = self._design.cells()
        concurrency = max(cell.arrivals.concurrency or 1 for cell in cells)
        block = self._schedule.rehearsal(
            "warm-up", cells[0].traffic, self._design.warmup_requests, concurrency
        )
        for endpoint in self._endpoints:
            await self._rehearse(endpoint, block)

    async def _rehearse(self, endpoint: ModelServer, block: ScheduledBlock) -> tuple[int, float]:
        playback = await self._play(endpoint, block)
        replies = playback.replies.values()
        served = sum(reply.outcome is ReplyOutcome.COMPLETED for reply in replies)
        if not served:
            ends = Counter(
                f"{it.outcome} (HTTP {it.status})" if it.status else it.outcome for it in replies
            )
            told = ", ".join(f"{count} {end}" for end, count in ends.items())
            raise EvaluationError(f"{endpoint.name} completed no calibration request: {told}")
        return served, playback.seconds

    async def _trial(
        self, manifest: Manifest, cell: int, number: int, block: ScheduledBlock, resumed: bool
    ) -> PlayedBlock:
        primed = resumed or manifest.cells[cell].cell.traffic.state is PromptState.PREFIX_HIT
        policies = {policy.name: policy for policy in manifest.policies}
        played: dict[str, Playback] = {}
        whole = False
        try:
            for endpoint in _in_turn(self._endpoints, self._design.seed, cell, number):
                if primed:
                    await self._play(endpoint, priming(block))
                playback = played[endpoint.name] = Playback(block)
                await playback.play(endpoint, self._design.timeout_seconds)
            whole = True
        finally:
            baseline = played.get(manifest.baseline)
            arms = {name: it.arm(manifest, policies[name], baseline) for name, it in played.items()}
            trial = PlayedBlock(
                experiment=manifest.id, cell=cell, block=number, whole=whole, arms=arms
            )
            self._folder.append(trial)
        return trial

    async def _play(self, endpoint: ModelServer, block: ScheduledBlock) -> Playback:
        playback = Playback(block)
        await playback.play(endpoint, self._design.timeout_seconds)
        return playback


def _in_turn(endpoints: list[ModelServer], seed: int, cell: int, number: int) -> list[ModelServer]:
    """A random Latin square: in every few blocks, each policy runs once in each place."""
    square, row = divmod(number, len(endpoints))
    order = Random(f"{seed}/order/{cell}/{square}").sample(endpoints, len(endpoints))
    return order[row:] + order[:row]


def _is_over(manifest: Manifest, trials: Sequence[PlayedBlock]) -> bool:
    """Early only if every candidate has broken its promise, or was decided at an interim look."""
    design = manifest.design
    broken = {
        name
        for trial in trials
        for name, arm in trial.arms.items()
        if any(it.keeps_promise is False and not it.foreign for it in arm.samples)
    }
    if broken >= set(manifest.candidates):
        return True
    counts = Counter(trial.cell for trial in trials if trial.whole)
    done = {counts[at] for at, it in enumerate(manifest.cells) if it.cell.is_primary}
    at_a_look = len(done) == 1 and done <= set(design.looks[:-1])
    return at_a_look and all(decision.is_final for decision in decide(manifest, trials))


def _with_greeting(request: ScheduledRequest) -> ScheduledRequest:
    chat: Json = {"messages": [{"role": "user", "content": _GREETING}]}
    content = chat if "messages" in request.body else {"prompt": _GREETING}
    private = ("stop", "tools", "tool_choice", "response_format", "chat_template_kwargs")
    body = {key: value for key, value in request.body.items() if key not in private}
    return ScheduledRequest(request.prompt, body | content)
