"""The manifest, frozen before the evaluation split is opened, and what is measured under it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Literal

from specrelease_api.bundle import digest_of
from specrelease_api.wire import Digest, Value
from specrelease_evidence.evaluation.design import Cell, Design
from specrelease_evidence.evaluation.schedule import Schedule, ScheduledBlock

Unit = Literal["token", "character"]


class Contender(Value):
    name: str
    model: str
    fingerprint: str | None = None
    """The endpoint's `system_fingerprint`, which for the built-in engine is the release ID."""


class PlannedCell(Value):
    cell: Cell
    capacity: float | None = None
    """The baseline's requests a second on the calibration split, where a load needed it."""
    blocks: int
    requests_per_block: int
    conversations: int
    reuses_conversations: bool
    segments: dict[str, int]


class Manifest(Value):
    """A field added here or to the design defaults to None, so that stored IDs still hold."""

    manifest_version: Literal[1] = 1
    design: Design
    policies: tuple[Contender, ...]
    """The first is the baseline."""
    unit: Unit
    """Characters, if an endpoint does not count its tokens."""
    cells: tuple[PlannedCell, ...]
    calibration_conversations: int
    evaluation_conversations: int
    split_digest: Digest
    requests_digest: Digest
    """Of every request's body, seed included."""
    arrivals_digest: Digest
    inferential_unit: Literal["block"] = "block"
    multiplicity: Literal["holm"] = "holm"

    @property
    def id(self) -> str:
        return digest_of(self.to_json())

    @property
    def baseline(self) -> str:
        return self.policies[0].name

    @property
    def candidates(self) -> list[str]:
        return [policy.name for policy in self.policies[1:]]


class ReplyOutcome(StrEnum):
    COMPLETED = "completed"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    SHED = "shed"
    FAILED = "failed"
    UNSENT = "unsent"
    """The generator ran out of sockets."""


class Sample(Value):
    """One request under one policy. Times run from when it was due, not from when it was sent."""

    segment: str
    outcome: ReplyOutcome
    lag: float = 0
    seconds: float
    tokens: int = 0
    status: int | None = None
    ttft: float | None = None
    tpot: float | None = None
    prompt_tokens: int | None = None
    accepted: int | None = None
    proposed: int | None = None
    foreign: bool = False
    """Whether another release than the manifest's answered."""
    keeps_promise: bool | None = None
    """Unset where the reply could not be compared with the baseline's."""


class Arm(Value):
    seconds: float
    samples: tuple[Sample, ...]
    counters: dict[str, float] | None = None


class PlayedBlock(Value):
    """One block of one cell, under every policy."""

    experiment: str
    cell: int
    block: int
    whole: bool
    """If not, it was interrupted: its requests are counted, and it is run again."""
    arms: dict[str, Arm]
    """In the order that they ran."""


def freeze(
    schedule: Schedule,
    policies: Sequence[Contender],
    unit: Unit,
    capacities: Sequence[float | None],
) -> tuple[Manifest, list[list[ScheduledBlock]]]:
    cells = list(zip(schedule.design.cells(), capacities, strict=True))
    blocks = [schedule.blocks(cell, rate_of(cell, capacity)) for cell, capacity in cells]
    every = [block for row in blocks for block in row]
    splits = (schedule.calibration, schedule.evaluation)
    manifest = Manifest(
        design=schedule.design,
        policies=tuple(policies),
        unit=unit,
        cells=tuple(_planned(*cell, row) for cell, row in zip(cells, blocks, strict=True)),
        calibration_conversations=len(schedule.calibration),
        evaluation_conversations=len(schedule.evaluation),
        split_digest=_digest([turns[0].conversation for turns in side] for side in splits),
        requests_digest=_digest(it.body for block in every for it in block.requests),
        arrivals_digest=_digest((block.concurrency, block.offsets) for block in every),
    )
    return manifest, blocks


def rate_of(cell: Cell, capacity: float | None) -> float | None:
    return cell.arrivals.load * capacity if cell.arrivals.load and capacity else cell.arrivals.rate


def _planned(cell: Cell, capacity: float | None, blocks: Sequence[ScheduledBlock]) -> PlannedCell:
    names = [{it.prompt.conversation for it in block.requests} for block in blocks]
    conversations = len(set().union(*names))
    segments = Counter(it.prompt.segment for block in blocks for it in block.requests)
    return PlannedCell(
        cell=cell,
        capacity=capacity,
        blocks=len(blocks),
        requests_per_block=len(blocks[0].requests),
        conversations=conversations,
        reuses_conversations=conversations < sum(map(len, names)),
        segments=dict(segments.most_common()),
    )


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, sort_keys=True).encode() + b"\n")
    return f"sha256:{digest.hexdigest()}"
