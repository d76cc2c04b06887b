"""What the front and the engine process say to each other, over a socket that only they hold."""

import pickle
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from typing import cast

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive, Report
from specrelease_api.wire import Json
from specrelease_pod.depth.signals import Signals
from specrelease_pod.governor.holds import StoredDisables
from specrelease_pod.governor.requests import RequestRecord
from specrelease_runtime.engine.request import Output, Request
from specrelease_runtime.engine.round import Round, Stages
from specrelease_runtime.engine.settings import Limits
from specrelease_runtime.grammar import Vocabulary
from specrelease_runtime.remote.tally import LinkTally

HEADER = struct.Struct("!i")
"""Each message is its length and then its pickle, as `multiprocessing`'s Connection has it."""


@dataclass(frozen=True, slots=True)
class EngineStart:
    """The first command."""

    bundle: Bundle
    folder: Path
    vocabulary: int
    boot_id: str
    disables: StoredDisables
    certification_prompts: tuple[tuple[int, ...], ...]
    allows_drills: bool = False
    for_grammars: Vocabulary | None = None


@dataclass(frozen=True, slots=True)
class Submit:
    requests: tuple[Request, ...]
    """The choices of one client request."""
    arrived: float
    """On the monotonic clock, which both processes share."""


@dataclass(frozen=True, slots=True)
class Cancel:
    request_id: int


@dataclass(frozen=True, slots=True)
class Direct:
    directive: Directive
    received_at: float


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests to replay. The built-in workload has no path."""

    path: str | None
    requests: tuple[Request, ...] = ()
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Inject:
    fault: str | None
    """None ends the drill."""
    request_id: int | None = None
    """The drill's own request, which follows."""


@dataclass(frozen=True, slots=True)
class Recall:
    """Asks for one decision, or for the latest few. `Recalled` answers, in order."""

    decision_id: str | None


@dataclass(frozen=True, slots=True)
class Ping:
    """The engine sends it back between two turns, so that an idle one is never silent."""


Instruction = Ping | Inject | Recall | Submit | Cancel | RequestRecord | Direct | Workload


@dataclass(frozen=True, slots=True)
class Ready:
    limits: Limits
    hardware: str
    row_invariant: bool
    graph_rows: int
    """The most rows that a CUDA graph holds."""


@dataclass(frozen=True, slots=True)
class Fatal:
    message: str


@dataclass(frozen=True, slots=True)
class Census:
    """The engine's own counts, for the metrics."""

    free_pages: int = 0
    pages: int = 0
    cache_states: Mapping[str, int] = field(default_factory=dict)
    preemptions: int = 0
    reused_tokens: int = 0
    audits: Mapping[str, int] = field(default_factory=dict)
    unready: Mapping[str, int] = field(default_factory=dict)
    signals: Signals = field(default_factory=Signals)
    remote: LinkTally | None = None


@dataclass(frozen=True, slots=True)
class Status:
    report: Report
    """The engine's part of it, with only those disables and pairs that are new."""
    census: Census


@dataclass(frozen=True, slots=True)
class Recalled:
    records: tuple[Json, ...]


Event = Ping | Recalled | Ready | Fatal | Status | Round


def encode(message: EngineStart | Instruction) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


_OUTPUT_FIELDS, _ROUND_FIELDS = (
    attrgetter(*(f.name for f in fields(it))) for it in (Output, Round)
)
_STAGES = [it.name for it in fields(Round)].index("stages")


def pickle_event(event: Event) -> bytes:
    """A round goes as plain tuples, since naming its classes would cost more than all the rest."""
    if not isinstance(event, Round):
        return pickle.dumps(event, pickle.HIGHEST_PROTOCOL)
    values = list(_ROUND_FIELDS(event))
    values[0], values[_STAGES] = list(map(_OUTPUT_FIELDS, event.outputs)), tuple(event.stages)
    return pickle.dumps(values, pickle.HIGHEST_PROTOCOL)


def unpickle_event(body: bytes) -> Event:
    if not isinstance(values := pickle.loads(body), list):
        return cast("Event", values)
    values[0], values[_STAGES] = tuple(starmap(Output, values[0])), Stages(*values[_STAGES])
    return Round(*values)
