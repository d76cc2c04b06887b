"""Which requests run in a round, and on which pages. It holds no tensor.

One rule covers prompts, decoding and resuming: the target catches up with the known tokens.
Drafts are optional demand, which takes only pages that no ordinary token needs.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from specrelease_runtime.engine.ledger import DECODING, CacheState, Ledger
from specrelease_runtime.engine.pages import PagePool
from specrelease_runtime.engine.request import Request


@dataclass(frozen=True, slots=True)
class Entry:
    """One request's part in a round's plan."""

    ledger: Ledger
    generation: int
    start: int
    rows: int
    """Known tokens that the target reads, from position `start`."""
    pages: tuple[int, ...] = field(repr=False)
    depth: int = 0
    """The most drafts that may follow them."""

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def samples(self) -> bool:
        return self.end == len(self.ledger.tokens)

    @property
    def is_current(self) -> bool:
        return self.generation == self.ledger.generation


Plan = tuple[Entry, ...]


class Scheduler:
    def __init__(self, pool: PagePool, max_batch: int, prefill_rows: int) -> None:
        self._pool = pool
        self._max_batch = max_batch
        self._prefill_rows = prefill_rows
        self._queue: list[Ledger] = []
        self._by_id: dict[int, Ledger] = {}
        self.preemptions = 0
        self.reused_tokens = 0

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Ledger]:
        return iter(self._queue)

    def find(self, request_id: int) -> Ledger | None:
        return self._by_id.get(request_id)

    def add(self, request: Request) -> None:
        ledger = Ledger(request, list(request.prompt), may_speculate=request.may_speculate)
        self._by_id[request.id] = ledger
        bisect.insort(self._queue, ledger, key=lambda it: (it.request.priority, it.request.id))

    def remove(self, ledger: Ledger) -> None:
        self._queue.remove(self._by_id.pop(ledger.request.id))
        self._pool.shrink(ledger.table, 0)
        ledger.state = CacheState.FINISHED
        ledger.generation += 1

    def preempt(self, ledger: Ledger) -> None:
        """Give up the request's caches. Its tokens are all that resuming needs."""
        self._pool.shrink(ledger.table, 0)
        ledger.target_length = ledger.draft_length = 0
        ledger.state = CacheState.PREEMPTED
        ledger.generation += 1
        self.preemptions += 1

    def schedule(self) -> Plan:
        """Every request's ordinary rows, in order of priority and then of arrival."""
        plan: list[Entry] = []
        budget = self._prefill_rows
        for place, ledger in enumerate(self._queue[: self._max_batch]):
            decoding = ledger.state in DECODING
            if not decoding and not budget:
                continue
            if not self._make_room(ledger, place):
                break
            rows = len(ledger.tokens) - ledger.target_length
            if not decoding:
                rows = min(rows, budget)
                budget -= rows
            pages = tuple(ledger.table.pages)
            plan.append(Entry(ledger, ledger.generation, ledger.target_length, rows, pages))
        return tuple(plan)

    def deepen(self, plan: Plan, depth: int) -> Plan:
        """Reserve pages for up to `depth` drafts for each request that can use them."""
        return tuple(self._deepen(entry, depth) for entry in plan) if depth else plan

    def drop_branch(self, ledger: Ledger) -> None:
        """Return the pages that only drafts needed."""
        self._pool.shrink(ledger.table, len(ledger.tokens))

    def pages_wanted(self, depth: int) -> int:
        """The most pages that the next round could take from the pool."""
        return sum(
            self._pool.pages_for(len(ledger.tokens) + depth) - len(ledger.table.pages)
            for ledger in self._queue[: self._max_batch]
        )

    def _deepen(self, entry: Entry, depth: int) -> Entry:
        ledger = entry.ledger
        if not can_speculate(ledger):
            return entry
        room = (len(entry.pages) + self._pool.available) * self._pool.page_tokens - entry.end
        depth = min(depth, ledger.remaining - 1, room)
        self._pool.grow(ledger.table, entry.end + depth)
        return replace(entry, depth=depth, pages=tuple(ledger.table.pages))

    def _make_room(self, ledger: Ledger, place: int) -> bool:
        """Hold pages for all of the request's tokens, at the cost of those behind it."""
        starting = not ledger.table.pages
        # The last token is always read afresh: its logits are needed.
        reused = self._pool.adopt_prefix(ledger.table, ledger.tokens[:-1]) if starting else 0
        while not self._pool.grow(ledger.table, len(ledger.tokens)):
            behind = reversed(self._queue[place + 1 :])
            if victim := next((other for other in behind if other.table.pages), None):
                self.preempt(victim)
                continue
            if starting:
                self._pool.shrink(ledger.table, 0)
            else:
                self.preempt(ledger)
            return False
        if starting:
            ledger.target_length, ledger.state = reused, CacheState.PREFILLING
            self.reused_tokens += reused
        return True


def can_speculate(ledger: Ledger) -> bool:
    return ledger.state in DECODING and ledger.may_speculate and ledger.remaining > 1
