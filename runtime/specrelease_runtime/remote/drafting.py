"""The drafter's model and cache. The asks that wait, of whichever targets, make one batch."""

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq

from tokenizers import Tokenizer

from specrelease_api.bundle import Bundle, Remote
from specrelease_pod.fault import describe
from specrelease_pod.sealing.sources import fetch_draft
from specrelease_runtime.assembly import settings_of
from specrelease_runtime.engine.ledger import Ledger
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.engine.settings import Algorithm, Settings
from specrelease_runtime.engine.target import place_target
from specrelease_runtime.kernels.select import select_kernels
from specrelease_runtime.model.decoder import Model, load_model
from specrelease_runtime.model.device import wanted_device
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.remote.envelope import (
    Answer,
    Ask,
    DraftRequest,
    DraftResult,
    Opening,
    Prefix,
    Refusal,
)

_MOST_SESSIONS = 1 << 16
_log = logging.getLogger(__name__)

SessionKey = tuple[int, int]
"""A link, and a request's ID on it."""


@dataclass(frozen=True, slots=True)
class QueuedAsk:
    link: int
    ask: Ask
    arrived: float


@dataclass(slots=True)
class _Session:
    ledger: Ledger
    """Its tokens are the committed ones, and then those last assumed and drafted."""
    prefix: Prefix = field(default_factory=Prefix)
    drafts: tuple[int, ...] = field(default=(), repr=False)


class Drafting:
    def __init__(self, model: Model, settings: Settings, min_confidence: float | None) -> None:
        # Only its sizes are kept: the proposer has the cache. A target that is not coupled asks
        # for greedy drafts, so no distributions are ever needed.
        settings = replace(settings, algorithm=Algorithm.COUPLED, has_draft_model=True)
        sized = place_target(model, settings)
        self.device = model.kernels.device
        self.pool = sized.pool
        self._limits = sized.limits
        self._proposer = DraftProposer(model, sized, min_confidence)
        self._sessions: OrderedDict[SessionKey, _Session] = OrderedDict()

    @classmethod
    def load(cls, bundle: Bundle) -> "Drafting":
        proposer, runtime, folder = bundle.proposer, bundle.runtime, fetch_draft(bundle)
        tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        settings = settings_of(bundle, max(tokens.values()) + 1)
        settings = replace(settings, kv_tokens=(proposer.remote or Remote()).kv_cache_tokens)
        model = load_model(
            folder,
            kernels=select_kernels(device=wanted_device(), graph_buckets=runtime.graph_buckets),
            max_positions=runtime.max_context,
            quantized=bool(proposer.quantization),
        )
        return cls(model, settings, proposer.min_confidence)

    def __len__(self) -> int:
        return len(self._sessions)

    def answer(self, batch: Sequence[QueuedAsk]) -> list[Answer]:
        started = time.monotonic()
        refusals: dict[int, Refusal] = {}
        wanted: dict[SessionKey, int] = {}
        for queued in batch:
            # Even a late ask's tokens are kept, since the next will go on from them.
            for request_id in queued.ask.ended:
                self._end((queued.link, request_id))
            known = [
                it for it in queued.ask.requests if self._update((queued.link, it.request_id), it)
            ]
            if started > queued.arrived + queued.ask.deadline_ms / 1000:
                refusals[queued.link] = Refusal.OVERLOADED
            else:
                wanted |= {(queued.link, it.request_id): it.max_depth for it in known}
        try:
            self._draft({key: depth for key, depth in wanted.items() if key in self._sessions})
        except Exception as error:
            _log.error("drafting failed with %s", describe(error))
            refusals = {queued.link: Refusal.FAILED for queued in batch}
            self._distrust_cache()
        compute = time.monotonic() - started
        return [
            Answer(
                disable_count=queued.ask.disable_count,
                target_iteration=queued.ask.target_iteration,
                drafter_queue_ms=1000 * (started - queued.arrived),
                drafter_compute_ms=1000 * compute,
                neighbours=sum(link != queued.link for link, _ in wanted),
                refusal=refusals.get(queued.link),
                results=() if queued.link in refusals else self._results(queued),
            )
            for queued in batch
        ]

    def drop(self, link: int) -> None:
        for key in [key for key in self._sessions if key[0] == link]:
            self._end(key)

    def _update(self, key: SessionKey, request: DraftRequest) -> bool:
        """False, and nothing is kept, unless both sides then hold the same tokens."""
        if request.opening:
            self._end(key)
            if len(self._sessions) < _MOST_SESSIONS:
                self._sessions[key] = _open(request, request.opening)
        if (session := self._sessions.get(key)) is None:
            return False
        ledger, committed = session.ledger, session.prefix.length
        fresh = request.tokens + request.assumed
        agreed = sum(takewhile(bool, map(eq, ledger.tokens[committed:], fresh)))
        ledger.tokens[committed:] = fresh
        # The last token is always read afresh: its logits are needed.
        ledger.draft_length = min(ledger.draft_length, committed + agreed, len(ledger.tokens) - 1)
        session.prefix.extend(request.tokens)
        session.drafts = ()
        is_readable = ledger.tokens and max(fresh, default=0) < self._limits.vocabulary
        if session.prefix.digest != request.prefix_digest or not is_readable:
            self._end(key)
            return False
        self._sessions.move_to_end(key)
        return True

    def _draft(self, wanted: dict[SessionKey, int]) -> None:
        sessions, entries = [], []
        for key, depth in wanted.items():
            ledger = self._sessions[key].ledger
            depth = min(depth, self._limits.max_context - len(ledger.tokens))
            if depth >= 0 and self._make_room(ledger, depth, wanted):
                sessions.append(self._sessions[key])
                pages = tuple(ledger.table.pages)
                entries.append(Entry(ledger, 0, 0, len(ledger.tokens), pages, depth))
        for session, proposal in zip(sessions, self._proposer.propose(entries), strict=True):
            ledger = session.ledger
            session.drafts = tuple(takewhile(lambda it: it >= 0, proposal.on_host().drafts))
            ledger.tokens += session.drafts
            ledger.draft_length = min(proposal.read, len(ledger.tokens))
            settled = min(proposal.read, session.prefix.length - 1)
            self.pool.offer_prefix(ledger.table, ledger.tokens, settled)

    def _make_room(self, ledger: Ledger, depth: int, wanted: dict[SessionKey, int]) -> bool:
        """At the cost of the requests that were drafted for longest ago."""
        table = ledger.table
        if table.is_scratch:
            ledger.draft_length = len(ledger.tokens) - 1
        elif not table.pages:
            ledger.draft_length = self.pool.adopt_prefix(table, ledger.request.prompt[:-1])
        idle = (it.ledger for key, it in self._sessions.items() if key not in wanted)
        while not self.pool.grow(table, len(ledger.tokens) + depth):
            if (victim := next(idle, None)) is None:
                self._evict(ledger)
                return False
            self._evict(victim)
        return True

    def _results(self, queued: QueuedAsk) -> tuple[DraftResult, ...]:
        results = []
        for request in queued.ask.requests:
            session = self._sessions.get((queued.link, request.request_id))
            results.append(
                DraftResult(
                    request_id=request.request_id,
                    base_state_generation=request.base_state_generation,
                    prefix_digest=session.prefix.digest if session else "",
                    read=session.ledger.draft_length if session else 0,
                    proposal_tokens=session.drafts if session else (),
                )
            )
        return tuple(results)

    def _distrust_cache(self) -> None:
        for session in self._sessions.values():
            self._evict(session.ledger)
        self.pool.forget_prefixes()

    def _evict(self, ledger: Ledger) -> None:
        self.pool.shrink(ledger.table, 0)
        ledger.draft_length = 0

    def _end(self, key: SessionKey) -> None:
        if session := self._sessions.pop(key, None):
            self._evict(session.ledger)


def _open(request: DraftRequest, opening: Opening) -> _Session:
    prompt = request.tokens[: opening.prompt_length]
    rest = opening.sampling, opening.stop_tokens, opening.choice
    ledger = Ledger(
        Request(request.request_id, prompt, 0, *rest, cache_salt=opening.cache_salt), []
    )
    ledger.table.is_scratch = opening.scratch
    return _Session(ledger)
