"""Times real rounds over a grid of batch, context and depth.

A round's time does not depend on what its KV rows hold. So no prompt is read: each request starts
at its context, on scratch pages, and its drafts are padded to the depth. That is what makes a long
context cheap to measure.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from specrelease_api.receipts import Profile
from specrelease_pod.depth.policies import Fixed
from specrelease_pod.fault import Fault
from specrelease_pod.permit import PermitMode
from specrelease_runtime.certify.bench import REQUEST_IDS, Steps
from specrelease_runtime.certify.surface import RoundSample, Samples, write_profile
from specrelease_runtime.engine.ledger import CacheState, Ledger
from specrelease_runtime.engine.pages import PageTable
from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.scheduler import Entry, RoundPlan
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.kernels.build import kernel_build
from specrelease_runtime.kernels.memory import resident_bytes
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.proposers.ngram import NgramProposer

_SHORTEST_CONTEXT = 64
# A short profile's time is that of this many of the smallest rounds, within these seconds.
_SHORT_ROUNDS, _SHORT_SECONDS = 250, (1.0, 20.0)
# Scratch pages stay resident on a CPU, so past this a context's pages repeat.
_CPU_SCRATCH_BYTES = 96 << 20
_INDEXED_TOKENS = 16

Shape = tuple[int, int]
"""A batch and a context."""


@dataclass(frozen=True, slots=True)
class Grid:
    shapes: tuple[Shape, ...]
    """Cheapest first, so that a time budget cuts off the dearest."""
    depths: tuple[int, ...]
    blocks: int
    seconds: float | None
    """The budget. None is a short one, in proportion to the model's speed."""

    @classmethod
    def short(cls, target: LoadedTarget) -> "Grid":
        deepest = target.settings.max_depth
        depths = tuple(sorted({0, min(1, deepest), (deepest + 1) // 2, deepest}))
        return cls(_shapes(target, depths, 4, 16), depths, 3, None)

    @classmethod
    def full(cls, target: LoadedTarget, blocks: int, seconds: float) -> "Grid":
        depths = tuple(range(target.settings.max_depth + 1))
        return cls(_shapes(target, depths, 2, 4), depths, blocks, seconds)


class _Rig(Engine):
    """Verifies as many drafts as it asks for, whatever the proposer has to say."""

    def propose(self, plan: RoundPlan, mode: PermitMode) -> list[Proposal]:
        indexes = isinstance(self.proposer, NgramProposer)
        proposals = super().propose(tuple(map(_end_of, plan)) if indexes else plan, mode)
        self._wait()
        return list(map(_padded, plan, proposals))

    def verify(self, plan: RoundPlan, proposals: Sequence[Proposal]) -> Tensor:
        logits = super().verify(plan, proposals)
        self._wait()
        return logits

    def _wait(self) -> None:
        """So that the device's work is timed in the stage that launched it."""
        if (device := self.target.model.kernels.device).type == "cuda":
            torch.cuda.synchronize(device)


@dataclass
class Profiler:
    target: LoadedTarget
    grid: Grid
    samples: Samples = field(default_factory=dict)
    seconds: float = 0.0
    progress: float = 0.0
    failure: str | None = None
    """What stopped a round. Nothing is measured after it."""
    fault: Fault | None = None

    def __post_init__(self) -> None:
        self._policy = Fixed(0)
        self.engine = _Rig(self.target, self._policy)
        self._random = random.Random(0)
        self._fastest = float("inf")

    def profile(self) -> Profile:
        hardware, identity = self.target.model.kernels.hardware_class, self.target.settings.identity
        return write_profile(self.samples, hardware, kernel_build(), identity)

    def beside(self, ladder: Ladder) -> Steps[Samples]:
        """With the ladder's proposer, which is taken away if the ladder goes down."""
        ladder.join(self.engine)
        try:
            return (yield from self.run())
        finally:
            ladder.leave(self.engine)

    def run(self) -> Steps[Samples]:
        """Each block visits every shape, and there every depth, in an order of its own."""
        shapes, visits = list(self.grid.shapes), 0
        for block in range(self.grid.blocks):
            for place, shape in enumerate(shapes):
                if self.failure or (visits and self.seconds >= self._budget):
                    return self.samples
                yield from self._visit(*shape)
                visits += 1
                done = (block + (place + 1) / len(shapes)) / self.grid.blocks
                self.progress = min(max(done, self.seconds / self._budget), 1.0)
            # A short budget may end within a block, and cheap shapes gain most from another.
            if self.grid.seconds is not None:
                self._random.shuffle(shapes)
        return self.samples

    @property
    def _budget(self) -> float:
        least, most = _SHORT_SECONDS
        return self.grid.seconds or max(least, min(_SHORT_ROUNDS * self._fastest, most))

    def _visit(self, batch: int, context: int) -> Steps[None]:
        depths = self.grid.depths
        try:
            if not self._start(batch, context):
                return
            # Untimed, to warm what this shape touches. The very first round warms everything.
            yield from self._round(min(depths[-1], 1) if self.samples else depths[-1])
            for depth in self._random.sample(depths, len(depths)):
                round_ = yield from self._round(depth)
                if round_.rows == batch * (depth + 1) and len(round_.outputs) == batch:
                    sample = self._sample(round_, batch, context, depth)
                    self.samples.setdefault((batch, context, depth), []).append(sample)
        finally:
            self.engine.cancel_all()

    def _round(self, depth: int) -> Steps[Round]:
        for ledger in list(self.engine.scheduler):
            ledger.draft_length = ledger.target_length
            if ledger.state is CacheState.PREEMPTED:
                self.engine.cancel(ledger.request.id)
        self._policy.depth = depth
        round_ = Round() if self.failure else self.engine.step(PermitMode.ON)
        self.failure, self.fault = self.failure or round_.failure, self.fault or round_.fault
        self.seconds += round_.seconds
        self._fastest = min(self._fastest, round_.seconds or self._fastest)
        yield True
        return round_

    def _start(self, batch: int, context: int) -> bool:
        """False if live requests leave too few pages."""
        target, pool, scratch = self.target, self.target.pool, PageTable()
        shared = (context - 1) // pool.page_tokens
        own = pool.pages_for(context + _growth(self.grid.depths)) - shared
        pages = min(batch * shared, (pool.available - batch * own) // 2)
        if target.model.kernels.device.type == "cpu":
            page_bytes = target.model.bytes_per_page(pool.page_tokens)
            pages = min(pages, max(_CPU_SCRATCH_BYTES // page_bytes, 1))
        if pages < min(shared, 1):
            return False
        pool.grow(scratch, pages * pool.page_tokens)
        cycle = itertools.cycle(scratch.pages)
        tokens = self._random.choices(range(target.limits.vocabulary), k=min(context, 64))
        prompt = tuple(tokens * -(-context // len(tokens)))[:context]
        written = list(scratch.pages)
        for _ in range(batch):
            request = Request(next(REQUEST_IDS), prompt, target.limits.max_context - context)
            ledger = self.engine.scheduler.add(request)
            pool.lend(ledger.table, list(itertools.islice(cycle, shared)))
            pool.grow(ledger.table, context)
            written.append(ledger.table.pages[-1])
            ledger.target_length, ledger.state = context - 1, CacheState.SPEC_DISABLED_SYNCED
        pool.shrink(scratch, 0)
        # Memory that was never written is all one page to the system, and too quick to read.
        target.kv.pages.keys[:, written] = 0
        target.kv.pages.values[:, written] = 0
        return True

    def _sample(self, round_: Round, batch: int, context: int, depth: int) -> RoundSample:
        target, memory = self.target, self.engine.memory
        row_bytes = target.model.bytes_per_page(1)
        return RoundSample(
            stages=round_.stages,
            committed_kv_bytes=batch * context * row_bytes,
            branch_kv_bytes=batch * depth * row_bytes,
            workspace_bytes=target.model.workspace_bytes(batch, batch)
            + batch * depth * memory.row_bytes,
            resident_bytes=resident_bytes(target.model.kernels.device),
        )


def _growth(depths: Sequence[int]) -> int:
    """The most tokens that one visit can add to a request."""
    return sum(depth + 1 for depth in (*depths, depths[-1])) + 1


def _shapes(
    target: LoadedTarget, depths: Sequence[int], batch_step: int, context_step: int
) -> tuple[Shape, ...]:
    limits, shapes = target.limits, []
    # In a context too short for the worst case, most drafts are rejected and most rounds fit.
    longest = max(limits.max_context - _growth(depths), 1)
    for batch in _geometric(1, limits.max_batch, batch_step):
        top = min(longest, limits.kv_tokens // batch)
        shapes += [(batch, it) for it in _geometric(_SHORTEST_CONTEXT, top, context_step) if it]
    return tuple(sorted(shapes, key=lambda it: it[0] * (it[1] + 1024)))


def _geometric(value: int, last: int, step: int) -> Iterator[int]:
    while value == 1 < last or 2 * value <= last:
        yield value
        value *= step
    yield last


def _end_of(entry: Entry) -> Entry:
    """An index costs the same at any context, once built, and building one is not a round's."""
    ledger = entry.ledger
    cut = max(len(ledger.request.prompt) - _INDEXED_TOKENS, 0)
    short = Ledger(ledger.request, ledger.tokens[cut:], entry.start - cut)
    return replace(entry, ledger=short, start=entry.start - cut)


def _padded(entry: Entry, proposal: Proposal) -> Proposal:
    read = max(proposal.read, entry.end)
    padding = (proposal.drafts[-1:] or (0,)) * (entry.depth - len(proposal.drafts))
    return replace(proposal, read=read, drafts=proposal.drafts + padding)
