"""The split, and each block's requests, seeds and arrival times: pure functions of the design."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from random import Random

from specrelease_api.bundle import Promise
from specrelease_api.wire import Json
from specrelease_evidence.arrivals import mean_rate, random_arrivals, traced_arrivals
from specrelease_evidence.evaluation.design import (
    ALL,
    DRIFT,
    ArrivalKind,
    Cell,
    Design,
    EvaluationError,
    LengthMix,
    PromptState,
    SamplingMix,
    Traffic,
)
from specrelease_evidence.workloads import Prompt, short_digest

_DEFAULT_BURSTINESS = 3.0

Conversation = list[Prompt]


@dataclass(frozen=True, slots=True)
class ScheduledRequest:
    prompt: Prompt
    body: Json = field(repr=False)

    @property
    def is_greedy(self) -> bool:
        return self.body.get("temperature") == 0


@dataclass(frozen=True, slots=True)
class ScheduledBlock:
    requests: Sequence[ScheduledRequest]
    concurrency: int | None = None
    offsets: Sequence[float] = ()
    """When each request of an open loop is due."""


class Schedule:
    def __init__(self, design: Design, prompts: Sequence[Prompt], trace: Sequence[float]) -> None:
        self.design = design
        self.trace = trace
        self.calibration, self.evaluation = split(prompts, design.calibration_percent, design.seed)
        self._measured = self.evaluation if design.split == "evaluation" else self.calibration
        self._median_size = statistics.median(prompt.size for prompt in prompts)
        for cell in design.cells():
            self._check(cell)
        if trace and all(it.arrivals.process is not ArrivalKind.TRACE for it in design.cells()):
            raise EvaluationError("--trace is given, but no arrivals in the matrix are a trace")

    def rehearsal(
        self, purpose: str, traffic: Traffic, count: int, concurrency: int
    ) -> ScheduledBlock:
        """A closed loop on the calibration split, for warming up and for measuring capacity."""
        pool = self._pool(self.calibration, traffic) or self.calibration
        random = self._random(purpose, traffic)
        prompts = next(_deal(pool, count, random))
        return ScheduledBlock([self._request(it, traffic, random) for it in prompts], concurrency)

    def blocks(self, cell: Cell, rate: float | None) -> list[ScheduledBlock]:
        """Cells that differ only in arrivals are dealt the same prompts."""
        traffic, count = cell.traffic, self.design.requests_in(cell)
        dealer = self._random("deal", traffic.segment, traffic.lengths)
        hands = _deal(self._pool(self._measured, traffic), count, dealer)
        random = self._random("requests", cell)
        blocks = []
        for offsets, prompts in zip(self._arrivals(cell, rate), hands, strict=False):
            if traffic.segment == DRIFT:
                prompts.sort(key=lambda prompt: prompt.segment)
            requests = [self._request(prompt, traffic, random) for prompt in prompts]
            blocks.append(ScheduledBlock(requests, cell.arrivals.concurrency, offsets))
        return blocks

    def _arrivals(self, cell: Cell, rate: float | None) -> list[list[float]]:
        count, blocks = self.design.requests_in(cell), self.design.blocks_of(cell)
        random, arrivals = self._random("arrivals", cell), cell.arrivals
        if arrivals.process is ArrivalKind.TRACE:
            speed = rate / mean_rate(self.trace) if rate else 1.0
            starts = random.sample(range(0, len(self.trace) - count + 1, count), blocks)
            return [traced_arrivals(self.trace[at : at + count], speed) for at in starts]
        if rate is None:
            return [[]] * blocks
        bursty = arrivals.process is ArrivalKind.BURSTY
        burstiness = arrivals.burstiness or (_DEFAULT_BURSTINESS if bursty else 1.0)
        return [random_arrivals(count, rate, burstiness, random) for _ in range(blocks)]

    def _request(self, prompt: Prompt, traffic: Traffic, random: Random) -> ScheduledRequest:
        design, options = self.design, dict(prompt.options)
        if chosen := traffic.sampling.options():
            options = {
                k: v for k, v in options.items() if k not in SamplingMix.model_fields
            } | chosen
        body: Json = {"temperature": 0, "max_tokens": design.max_tokens} | options
        if not 0 <= body.get("seed", -1) < 1 << 63:  # Some engines take -1 to mean a random seed.
            body["seed"] = random.getrandbits(31)
        if traffic.lengths is not LengthMix.RECORDED:
            short = traffic.lengths.endswith("short")
            body["max_tokens"] = design.short_tokens if short else design.long_tokens
        if traffic.state is PromptState.PREEMPT:
            body["priority"] = random.randrange(3)
        if traffic.state is PromptState.ADAPTER_MIX:
            body["model"] = random.choice(design.adapters)
        if design.promise is Promise.BOUNDED_NUMERICAL:
            body["logprobs"] = 1 if isinstance(prompt.content, str) else True
        # Prompts recur between blocks and cells. A mark of its own keeps each out of the cache.
        mark = "" if traffic.state is PromptState.RECORDED else f"[{random.getrandbits(24):06x}]\n"
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body |= _content(prompt, mark) | streaming | design.extra_body
        return ScheduledRequest(
            prompt, {key: value for key, value in body.items() if value is not None}
        )

    def _pool(self, conversations: list[Conversation], traffic: Traffic) -> list[Conversation]:
        def fits(prompt: Prompt) -> bool:
            return traffic.segment in (ALL, DRIFT, prompt.segment) and (
                traffic.lengths is LengthMix.RECORDED
                or traffic.lengths.startswith("long") == (prompt.size > self._median_size)
            )

        return [kept for turns in conversations if (kept := list(filter(fits, turns)))]

    def _check(self, cell: Cell) -> None:
        segments = sorted({prompt.segment for turns in self._measured for prompt in turns})
        if not self._pool(self._measured, cell.traffic):
            raise EvaluationError(
                f"no prompt of the {self.design.split} split fits the cell '{cell}'; "
                f"its segments are {', '.join(segments[:20])}"
            )
        if cell.traffic.segment == DRIFT and len(segments) < 2:
            raise EvaluationError("drift needs a workload with at least two segments")
        needed = self.design.requests_in(cell) * self.design.blocks_of(cell)
        if cell.arrivals.process is ArrivalKind.TRACE and len(self.trace) < needed:
            has = f"the trace has {len(self.trace)}" if self.trace else "give a --trace"
            raise EvaluationError(f"the cell '{cell}' needs {needed} arrivals; {has}")

    def _random(self, *purpose: object) -> Random:
        return Random("/".join(map(str, (self.design.seed, *purpose))))


def split(
    prompts: Sequence[Prompt], percent: float, seed: int
) -> tuple[list[Conversation], list[Conversation]]:
    """Whole conversations for calibration and for evaluation, each segment in proportion."""
    by_name: dict[str, Conversation] = {}
    for prompt in prompts:
        by_name.setdefault(prompt.conversation, []).append(prompt)
    if len(by_name) < 2:
        raise EvaluationError(
            "the workload needs at least two conversations, one for each split, but its records "
            "share one ID or continue each other; give each conversation a conversation_id"
        )
    by_segment: dict[str, list[Conversation]] = {}
    for name in sorted(by_name, key=lambda name: short_digest(f"{seed}/{name}")):
        by_segment.setdefault(by_name[name][0].segment, []).append(by_name[name])
    calibration: list[Conversation] = []
    evaluation: list[Conversation] = []
    for _, group in sorted(by_segment.items()):
        share = min(max(round(len(group) * percent / 100), 1), len(group) - 1)
        calibration += group[:share]
        evaluation += group[share:]
    return calibration or [evaluation.pop()], evaluation


def _deal(pool: list[Conversation], count: int, random: Random) -> Iterator[list[Prompt]]:
    """No conversation is in two blocks until the pool runs out: turns that overflow are dropped."""

    def deck() -> Iterator[Conversation]:
        while True:
            yield from random.sample(pool, len(pool))

    conversations = deck()
    while True:
        yield list(islice((prompt for turns in conversations for prompt in turns), count))


def _content(prompt: Prompt, mark: str) -> Json:
    if isinstance(prompt.content, str):
        return {"prompt": mark + prompt.content}
    first, *rest = prompt.content
    content = first["content"]
    if mark and isinstance(content, list):
        content = [{"type": "text", "text": mark}, *content]
    elif mark:
        content = mark + (content or "")
    return {"messages": [{**first, "content": content}, *rest]}
