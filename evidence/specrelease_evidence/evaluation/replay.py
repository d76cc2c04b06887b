"""Plays one block against one endpoint, and compares the replies of two."""

import asyncio
from dataclasses import dataclass, field
from time import monotonic

from specrelease_api.bundle import Promise
from specrelease_evidence.evaluation import counters
from specrelease_evidence.evaluation.client import ModelServer, TimedReply, send
from specrelease_evidence.evaluation.design import Design
from specrelease_evidence.evaluation.experiment import (
    Arm,
    Contender,
    Manifest,
    ReplyOutcome,
    Sample,
    Unit,
)
from specrelease_evidence.evaluation.schedule import ScheduledBlock, ScheduledRequest


@dataclass
class Playback:
    """Holds every request that was sent, even if `play` is cancelled."""

    block: ScheduledBlock
    replies: dict[int, TimedReply] = field(default_factory=dict)
    counters: dict[str, float] | None = None

    @property
    def seconds(self) -> float:
        replies = self.replies.values()
        return max(it.ended for it in replies) - min(it.due for it in replies) if replies else 0

    async def play(self, endpoint: ModelServer, patience: float) -> None:
        block = self.block
        waiting = iter(range(len(block.requests)))

        async def ask(place: int, due: float) -> None:
            reply = self.replies[place] = TimedReply(due)
            await send(session, endpoint, block.requests[place].body, reply, patience)

        async def keep_asking() -> None:
            for place in waiting:
                await ask(place, monotonic())

        async with endpoint.session() as session:
            before = await counters.scrape(session, endpoint)
            async with asyncio.TaskGroup() as group:
                for _ in range(block.concurrency or 0):
                    group.create_task(keep_asking())
                start = monotonic()
                for place, offset in enumerate(block.offsets):
                    await asyncio.sleep(start + offset - monotonic())
                    group.create_task(ask(place, start + offset))
            if before:
                self.counters = counters.increase(before, await counters.scrape(session, endpoint))

    def arm(self, manifest: Manifest, policy: Contender, baseline: "Playback | None") -> Arm:
        samples = []
        for place, reply in sorted(self.replies.items()):
            request = self.block.requests[place]
            expected = baseline.replies.get(place) if baseline and baseline is not self else None
            kept = expected and keeps_promise(manifest.design, request, reply, expected)
            foreign = reply.fingerprint not in (None, policy.fingerprint)
            sample = _sample(request, reply, manifest.unit)
            samples.append(sample.replace(keeps_promise=kept, foreign=foreign))
        return Arm(seconds=round(self.seconds, 6), samples=tuple(samples), counters=self.counters)


def priming(block: ScheduledBlock) -> ScheduledBlock:
    """Puts the block's prompts in the prefix cache."""
    brief = {"max_tokens": 1}
    requests = [
        ScheduledRequest(it.prompt, {k: v for k, v in it.body.items() if k != "min_tokens"} | brief)
        for it in block.requests
    ]
    return ScheduledBlock(requests, block.concurrency or 4)


def keeps_promise(
    design: Design, request: ScheduledRequest, reply: TimedReply, expected: TimedReply
) -> bool | None:
    if not reply.outcome == expected.outcome == ReplyOutcome.COMPLETED:
        return None
    if design.promise is Promise.BOUNDED_NUMERICAL:
        return _within(design.logprob_tolerance, reply, expected, greedy=request.is_greedy)
    if design.promise is Promise.DISTRIBUTION and not request.is_greedy:
        return None
    counts = {reply.tokens, expected.tokens} - {None}
    return (reply.text, reply.finish) == (expected.text, expected.finish) and len(counts) < 2


def _within(
    tolerance: float, reply: TimedReply, expected: TimedReply, *, greedy: bool
) -> bool | None:
    """Replies can be compared until they part, and greedy ones may part only at a near tie."""
    verdict = None
    for (token, logprob), (other, its) in zip(reply.logprobs, expected.logprobs, strict=False):
        if token == other or greedy:
            verdict = abs(logprob - its) <= tolerance
        if token != other or not verdict:
            break
    return verdict


def _sample(request: ScheduledRequest, reply: TimedReply, unit: Unit) -> Sample:
    count = len(reply.text) if unit == "character" else reply.tokens
    uncounted = reply.outcome is ReplyOutcome.COMPLETED and count is None
    # The first chunk is taken for one token. With one chunk in all, there is nothing to time.
    later = (count or 0) - (len(reply.pieces[0]) if unit == "character" and reply.pieces else 1)
    timed = reply.first is not None and len(reply.pieces) > 1 and later > 0
    return Sample(
        segment=request.prompt.segment,
        outcome=ReplyOutcome.FAILED if uncounted else reply.outcome,
        lag=round(max(reply.sent - reply.due, 0), 6),
        seconds=round(reply.ended - reply.due, 6),
        tokens=count or 0,
        status=reply.status,
        ttft=reply.first and round(reply.first - reply.due, 6),
        tpot=round((reply.last - reply.first) / later, 9) if timed and reply.first else None,
        prompt_tokens=reply.prompt_tokens,
        accepted=reply.accepted,
        proposed=reply.proposed,
    )
