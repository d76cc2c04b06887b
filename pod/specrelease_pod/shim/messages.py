"""What passes between a shim and its agent: lines of JSON on a socket in a folder that they share.

Both come from one image, so the lines have no version. Workers, which may be other processes, each
leave a note in that folder.
"""

import json
import os
from dataclasses import astuple
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from specrelease_pod.fault import Fault, FaultKind
from specrelease_pod.permit import Permit, PermitMode
from specrelease_pod.records import Arrival, Departure, RequestTokens, RoundRecord

FOLDER_VARIABLE = "SPECRELEASE_SHIM_FOLDER"  # As in the API package, which is not here.
SOCKET = "agent.sock"


def shared_folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


class Terms(NamedTuple):
    """The agent's only message. Each replaces the last."""

    number: int = 0
    permit: Permit = Permit()
    mark: str = ""
    """It is in the name of each of the agent's own requests, whose IDs in records are negative."""
    for_own: bool = False
    """Whether the permit is for those requests alone. Clients' then run at K=0."""
    quiet: bool = True
    """Whether at K=0 the proposer does not even read prompts."""
    unload: bool = False
    """Whether to free its weights. The engine then stays at K=0 until it starts anew."""


class Hello(NamedTuple):
    """The shim's first message on each connection."""

    refusal: str | None = None
    """Why it has left the engine as it was."""
    doubt: str | None = None
    """Why it should be trusted only if the user insists."""


class Settled(NamedTuple):
    """No step that began under terms before these is still running."""

    number: int


class Step(NamedTuple):
    record: RoundRecord
    for_own: bool
    waiting: int
    """The requests that the engine has not yet admitted."""


class Weights(StrEnum):
    """A proposer's, in one worker."""

    LOADED = "loaded"
    KEPT = "kept"
    """It has none, or they cannot be freed in place."""
    FREED = "freed"
    STUCK = "stuck"
    """Freeing them has failed."""


class WorkerNote(NamedTuple):
    """Written when a worker first skips the proposer, and again when it frees it."""

    workers: int
    weights: Weights
    freed_bytes: int = 0
    doubt: str | None = None

    def write(self, path: Path) -> None:
        (partial := path.with_suffix(".new")).write_text(json.dumps(self))
        partial.replace(path)


def note_path(folder: Path, rank: int) -> Path:
    return folder / f"worker-{rank}.json"


def read_notes(folder: Path) -> list[WorkerNote]:
    """Every worker's, or none."""
    notes: list[WorkerNote] = []
    while not notes or len(notes) < notes[0].workers:
        try:
            workers, weights, *rest = json.loads(note_path(folder, len(notes)).read_bytes())
        except FileNotFoundError:
            return []
        notes.append(WorkerNote(workers, Weights(weights), *rest))
    return notes


Message = Terms | Hello | Settled | Step | Arrival | Departure | Fault
_PLAIN = {kind.__name__: kind for kind in (Hello, Settled, Arrival, Departure)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, message], default=astuple).encode() + b"\n"


def decode(line: bytes) -> Message:
    name, fields = json.loads(line)
    if name == "Terms":
        number, (id_, mode, depths, *rest), *others = fields
        return Terms(number, Permit(id_, PermitMode(mode), tuple(depths), *rest), *others)
    if name == "Step":
        return Step(_record(*fields[0]), *fields[1:])
    if name == "Fault":
        return Fault(FaultKind(fields[0]), *fields[1:])
    message: Message = _PLAIN[name](*fields)
    return message


def _record(id_: int, mode: str, start: float, end: float, rows: Any, *rest: Any) -> RoundRecord:
    requests = tuple(RequestTokens(*row) for row in rows)
    return RoundRecord(id_, PermitMode(mode), start, end, requests, *rest)
