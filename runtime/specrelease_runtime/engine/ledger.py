"""Each request's three prefixes (output, target KV, proposer cache), and how a round moves them.

The token that ends a round, the frontier, is output at once but gets its KV row only in the next
round's forward. So the target is one token behind the output, and a draft model one or two.
"""

import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise, takewhile
from operator import eq
from typing import NamedTuple

from specrelease_pod.fault import FaultError, FaultKind
from specrelease_runtime.engine.pages import PageTable
from specrelease_runtime.engine.request import Finish, Guide, Logprobs, Request


class CacheState(StrEnum):
    PREFILLING = "PREFILLING"
    """Waiting, or reading a prompt."""
    ALIGNED = "ALIGNED"
    """Within a round only: the proposer has read every token, so it may propose."""
    TARGET_FRONTIER = "TARGET_FRONTIER"
    """After a speculative round, both caches lack the frontier alone."""
    DRAFT_BEHIND = "DRAFT_BEHIND"
    """After a speculative round, the proposer lacks accepted drafts too."""
    SPEC_DISABLED_SYNCED = "SPEC_DISABLED_SYNCED"
    """At K=0, with the proposer's cache kept up."""
    SPEC_DISABLED_UNSYNCED = "SPEC_DISABLED_UNSYNCED"
    """At K=0; the proposer must backfill before it proposes."""
    PREEMPTED = "PREEMPTED"
    FINISHED = "FINISHED"


_AFTER_DRAFTS = {CacheState.TARGET_FRONTIER, CacheState.DRAFT_BEHIND}
_AT_DEPTH_ZERO = {CacheState.SPEC_DISABLED_SYNCED, CacheState.SPEC_DISABLED_UNSYNCED}
DECODING = frozenset(_AFTER_DRAFTS | _AT_DEPTH_ZERO)
# What a round may do. Preemption and the end of a request may follow any state but FINISHED.
_TRANSITIONS: dict[CacheState, set[CacheState]] = {
    CacheState.PREFILLING: {CacheState.PREFILLING, *_AT_DEPTH_ZERO, CacheState.FINISHED},
    CacheState.ALIGNED: {*_AFTER_DRAFTS, CacheState.FINISHED},
    **{state: {CacheState.ALIGNED, *_AT_DEPTH_ZERO, CacheState.FINISHED} for state in DECODING},
    CacheState.PREEMPTED: set(),
    CacheState.FINISHED: set(),
}


class Lengths(NamedTuple):
    """Prefixes of a request's tokens, prompt included."""

    output: int
    target: int
    draft: int


@dataclass(eq=False, slots=True)
class Ledger:
    """One request's committed state."""

    request: Request
    tokens: list[int] = field(repr=False)
    target_length: int = 0
    draft_length: int = 0
    state: CacheState = CacheState.PREFILLING
    table: PageTable = field(default_factory=PageTable)
    may_speculate: bool = True
    generation: int = 0
    """Counts every change, so that a result built on an older state can be told."""
    failed_rounds: int = 0
    """Rounds in a row that it was part of and that could not be published."""
    record: float = 0.6
    """The share of its recent drafts that were right."""
    wasted_rows: int = 0
    """The rows that its rejected drafts took."""
    arrived: float = 0.0
    first_token_at: float | None = None
    guide: Guide | None = None

    def __post_init__(self) -> None:
        salt = self.request.cache_salt
        self.table.salt = secrets.token_bytes() if salt is None else salt.encode()

    @property
    def lengths(self) -> Lengths:
        return Lengths(len(self.tokens), self.target_length, self.draft_length)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - self.generated

    def forget_draft(self) -> None:
        self.draft_length = 0
        if self.state in DECODING:
            self.state = CacheState.SPEC_DISABLED_UNSYNCED


@dataclass(frozen=True, slots=True)
class DraftVerdict:
    """The verifier's word on one request. The ledger checks it before believing it."""

    tokens: tuple[int, ...] = field(default=(), repr=False)
    """The accepted drafts and then the frontier, up to a stop; none in the middle of a prompt."""
    accepted: int = 0
    logprobs: tuple[Logprobs, ...] = ()


@dataclass(frozen=True, slots=True)
class Settlement:
    """All that one round changes in one ledger."""

    tokens: tuple[int, ...] = field(repr=False)
    proposed: int
    accepted: int
    """Drafts that were accepted and also emitted."""
    lengths: Lengths
    state: CacheState
    finish: Finish | None


def settle(
    ledger: Ledger, rows: int, drafts: tuple[int, ...], draft_read: int, verdict: DraftVerdict
) -> Settlement:
    """Check a round's invariants and derive the new prefixes, changing nothing.

    The target has read `rows` known tokens and then `drafts`; the proposer, `draft_read` in all.
    """
    known = len(ledger.tokens)
    tokens, accepted = verdict.tokens, verdict.accepted
    finish = _finish(ledger, tokens)
    _check_caches(ledger, rows, drafts, draft_read)
    _check_verdict(verdict, drafts, finish, due=ledger.target_length + rows == known)
    target = ledger.target_length + rows + accepted
    lengths = Lengths(known + len(tokens), target, min(draft_read, target))
    synced = lengths.draft == target
    if finish:
        state = CacheState.FINISHED
    elif not tokens:
        state = CacheState.PREFILLING
    elif drafts:
        state = CacheState.TARGET_FRONTIER if synced else CacheState.DRAFT_BEHIND
    else:
        state = CacheState.SPEC_DISABLED_SYNCED if synced else CacheState.SPEC_DISABLED_UNSYNCED
    _check_path(ledger.state, *([CacheState.ALIGNED] if drafts else []), state)
    return Settlement(tokens, len(drafts), accepted, lengths, state, finish)


def apply(ledger: Ledger, settled: Settlement) -> None:
    """Cannot fail, so a round's commits become visible together or not at all."""
    ledger.tokens.extend(settled.tokens)
    _, ledger.target_length, ledger.draft_length = settled.lengths
    ledger.state = settled.state
    ledger.generation += 1
    ledger.failed_rounds = 0
    ledger.wasted_rows += settled.proposed - settled.accepted


def _finish(ledger: Ledger, tokens: tuple[int, ...]) -> Finish | None:
    stops = ledger.request.stop_tokens
    if len(tokens) > ledger.remaining or not stops.isdisjoint(tokens[:-1]):
        message = "tokens follow the end of the request"
        most = min([ledger.remaining, *(at for at, it in enumerate(tokens, 1) if it in stops)])
        raise FaultError(FaultKind.INVALID_VERDICT, message, len(tokens), most)
    if tokens and tokens[-1] in stops:
        return Finish.STOP
    return Finish.LENGTH if len(tokens) == ledger.remaining else None


def _check_caches(ledger: Ledger, rows: int, drafts: tuple[int, ...], draft_read: int) -> None:
    known, target, draft = ledger.lengths
    if not 0 <= draft <= target < target + rows <= known:
        message = f"the prefixes are out of order: {ledger.lengths} with {rows} rows to read"
        crossed = _outside(draft, 0, target) or _outside(rows, 1, known - target)
        raise FaultError(FaultKind.CACHE_INVARIANT, message, *crossed)
    if ledger.state in DECODING and target != known - 1:
        message = "the target's cache lacks more than the frontier"
        raise FaultError(FaultKind.CACHE_INVARIANT, message, known - target, 1)
    if drafts and (crossed := _outside(draft_read, known, known + len(drafts))):
        message = "the proposer had not read exactly the request's tokens"
        raise FaultError(FaultKind.INVALID_PROPOSAL, message, *crossed)


def _check_verdict(
    verdict: DraftVerdict, drafts: tuple[int, ...], finish: Finish | None, *, due: bool
) -> None:
    tokens, accepted = verdict.tokens, verdict.accepted
    if not 0 <= accepted <= len(drafts) or tokens[:accepted] != drafts[:accepted]:
        message = "the accepted tokens are not a prefix of the proposal"
        agreed = sum(takewhile(bool, map(eq, tokens, drafts)))
        raise FaultError(FaultKind.INVALID_VERDICT, message, *_outside(accepted, 0, agreed))
    frontiers = len(tokens) - accepted
    if frontiers != due and not (finish and accepted and frontiers == 0):
        message = "one frontier must follow the last known token and its accepted drafts"
        raise FaultError(FaultKind.INVALID_VERDICT, message, frontiers, int(due))


def _outside(value: int, least: int, most: int) -> tuple[int, ...]:
    """The value and the bound that it crossed, or nothing."""
    return (value, least) if value < least else (value, most) if value > most else ()


def _check_path(*states: CacheState) -> None:
    for before, after in pairwise(states):
        if after not in _TRANSITIONS[before]:
            raise FaultError(
                FaultKind.CACHE_INVARIANT, f"a cache cannot go from {before} to {after}"
            )
