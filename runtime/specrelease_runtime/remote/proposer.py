"""Proposes what a remote drafter has sent in time, and else nothing.

The drafter only ever guesses how a request's tokens go on. A guess is used if the tokens that have
been committed since agree with it, and the verifier then judges it like any other.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from specrelease_api.bundle import Coordination
from specrelease_runtime.engine.ledger import Ledger
from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.remote.client import Client
from specrelease_runtime.remote.coordination import Coordinator
from specrelease_runtime.remote.envelope import DraftRequest, Opening, Prefix
from specrelease_runtime.remote.tally import Fate


@dataclass(slots=True)
class _Mirror:
    """What the drafter has been told of one request, and what it last said."""

    prefix: Prefix = field(default_factory=Prefix)
    asked: DraftRequest | None = None
    guess: tuple[int, ...] | None = None
    """What follows the prefix. None until the drafter has read all of that, and answered."""
    is_ahead: bool = False
    offered_at: tuple[int, int, bool] | None = None
    """In its last round that wanted drafts: its generation, its length, and whether it had any."""


class RemoteProposer:
    def __init__(self, client: Client, coordination: Coordination, *, coupled: bool) -> None:
        self._client = client
        self._coordinator = Coordinator(coordination)
        self._coupled = coupled
        self._mirrors: dict[int, _Mirror] = {}
        self._link_number = client.link_number
        self._started_at = 0.0

    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        client, started = self._client, time.monotonic()
        self._observe(entries, started)
        self._collect()
        depth = max(entry.depth for entry in entries)
        parallel = depth > 0 and self._is_parallel(entries, depth)
        ahead = [self._is_ahead(entry) for entry in entries]
        if client.can_ask and not (parallel and any(ahead)):
            requests = [self._request(entry, entry.depth) for entry in entries]
            client.ask(requests, started + client.deadline_seconds)
            ahead = []
            if depth:
                self._collect()
        proposals = [self._proposal(entry) for entry in entries]
        for entry, was_ahead, proposal in zip(entries, ahead, proposals, strict=False):
            if was_ahead and entry.depth and proposal.read == entry.end:
                self._coordinator.invalidated.append(not proposal.drafts)
                client.tally.lookaheads[Fate.REUSED if proposal.drafts else Fate.INVALIDATED] += 1
        if parallel and client.can_ask:
            requests = list(map(self._lookahead, entries, proposals))
            client.ask(requests, time.monotonic() + client.deadline_seconds)
        return proposals

    def forget(self, request_id: int) -> None:
        if mirror := self._mirrors.pop(request_id, None):
            self._client.ended.append(request_id)
            self._client.tally.lookaheads[Fate.CANCELLED] += mirror.is_ahead

    def _observe(self, entries: Sequence[Entry], now: float) -> None:
        """What the round since the last call took and gave, if these requests were in it."""
        batch, accepted = 0, []
        for entry in entries:
            mirror = self._mirrors.get(entry.ledger.request.id)
            if mirror and mirror.offered_at and not entry.ledger.table.is_scratch:
                generation, length, had_drafts = mirror.offered_at
                if entry.generation == generation + 1:
                    batch += 1
                    accepted += [len(entry.ledger.tokens) - length] * had_drafts
        self._coordinator.observe(batch, accepted, now - self._started_at)
        self._started_at = now

    def _is_parallel(self, entries: Sequence[Entry], depth: int) -> bool:
        if entries[0].ledger.table.is_scratch:
            return False  # A profile is of ordinary rounds.
        coordinator, tally = self._coordinator, self._client.tally
        coordinator.choose(sum(entry.depth > 0 for entry in entries), depth)
        tally.invalidation = coordinator.invalidation
        tally.critical_invalidation = coordinator.critical
        mode = Coordination.PARALLEL if coordinator.is_parallel else Coordination.ORDINARY
        tally.rounds[mode] += 1
        return coordinator.is_parallel

    def _is_ahead(self, entry: Entry) -> bool:
        """Whether it was drafted for during its last round."""
        mirror = self._mirrors.get(entry.ledger.request.id)
        if not (mirror and mirror.asked and mirror.is_ahead):
            return False
        return mirror.asked.base_state_generation + 1 == entry.generation

    def _collect(self) -> None:
        client = self._client
        results = client.collect()
        if self._link_number != client.link_number:
            self._link_number = client.link_number
            self._mirrors.clear()
        for result in results:
            mirror = self._mirrors.get(result.request_id)
            if not (mirror and (asked := mirror.asked)):
                continue
            base = asked.base_state_generation, asked.prefix_digest
            if (result.base_state_generation, result.prefix_digest) != base:
                client.tally.stale += 1
                self.forget(result.request_id)  # So that it is told again from the start.
            elif result.read >= mirror.prefix.length + len(asked.assumed):
                mirror.guess = asked.assumed + result.proposal_tokens

    def _proposal(self, entry: Entry) -> Proposal:
        ledger = entry.ledger
        mirror = self._mirrors.get(ledger.request.id)
        if mirror is None or mirror.guess is None:
            return Proposal(ledger.draft_length)
        since = tuple(ledger.tokens[mirror.prefix.length :])
        holds = mirror.guess[: len(since)] == since
        drafts = mirror.guess[len(since) :][: entry.depth] if holds else ()
        if entry.depth:
            mirror.offered_at = entry.generation, len(ledger.tokens), bool(drafts)
        return Proposal(entry.end, drafts)

    def _lookahead(self, entry: Entry, proposal: Proposal) -> DraftRequest:
        """The round will end in a token of the target's own, so that is guessed as well."""
        request = self._request(entry, entry.depth and entry.depth + 1, proposal.drafts)
        self._mirrors[request.request_id].is_ahead = entry.depth > 0
        return request

    def _request(self, entry: Entry, depth: int, assumed: tuple[int, ...] = ()) -> DraftRequest:
        ledger = entry.ledger
        if (mirror := self._mirrors.get(ledger.request.id)) is None:
            mirror = self._mirrors[ledger.request.id] = _Mirror()
        opening = None if mirror.asked else self._opening(ledger)
        mirror.prefix.extend(tokens := tuple(ledger.tokens[mirror.prefix.length :]))
        mirror.guess, mirror.is_ahead = None, False
        mirror.asked = DraftRequest(
            request_id=ledger.request.id,
            base_state_generation=entry.generation,
            prefix_digest=mirror.prefix.digest,
            max_depth=depth,
            tokens=tokens,
            assumed=assumed,
            opening=opening,
        )
        return mirror.asked

    def _opening(self, ledger: Ledger) -> Opening:
        request = ledger.request
        sampling = request.sampling
        return Opening(
            prompt_length=len(request.prompt),
            # Rejection sampling takes a draft with no probabilities as certain.
            sampling=sampling if self._coupled else replace(sampling, temperature=0.0),
            stop_tokens=request.stop_tokens,
            choice=request.choice,
            cache_salt=request.cache_salt,
            scratch=ledger.table.is_scratch,
        )
