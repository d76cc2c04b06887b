"""Which requests run in a round, and on which pages. It holds no tensor.

One rule covers prompts, decoding and resuming: the target catches up with the known tokens.
Drafts are optional demand, which takes only the pages and memory that no ordinary token needs.

They give their pages back when the round ends, so they never delay or preempt a request. When rows
or pages are short, the drafts with the best lower bound on their chance go first; among equals,
those of the request with the higher priority, and then of the one whose rejected drafts have taken
the fewest rows.
"""

import bisect
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from specrelease_pod.depth.decision import Demand
from specrelease_pod.depth.load import LoadWatch
from specrelease_runtime.engine.ledger import DECODING, CacheState, Ledger
from specrelease_runtime.engine.pages import PagePool
from specrelease_runtime.engine.request import Request

_NEAR_THE_CAP = 0.9
# With nothing to do but wait for a grammar, a round that came back at once would spin.
_COMPILING_SECONDS = 0.02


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


RoundPlan = tuple[Entry, ...]
Chances = Callable[[Ledger], Sequence[float]]
"""For each of a request's drafts, the chance that its row becomes a token."""


class Scheduler:
    """The queue, and each round's share of it.

    A round reads a bounded number of prompt tokens, so a long prompt does not stop other streams.
    Up to half of those go to prompts that are shorter than the first in line and have its priority,
    shortest first, so a short request does not wait for a long one's prompt.
    """

    def __init__(self, pool: PagePool, max_batch: int, prefill_rows: int) -> None:
        self._pool = pool
        self._max_batch = max_batch
        self._prefill_rows = prefill_rows
        self._queue: list[Ledger] = []
        self._by_id: dict[int, Ledger] = {}
        self.preemptions = 0
        self.reused_tokens = 0
        self.watch = LoadWatch(time.monotonic())

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Ledger]:
        return iter(self._queue)

    def find(self, request_id: int) -> Ledger | None:
        return self._by_id.get(request_id)

    def add(self, request: Request) -> Ledger:
        ledger = Ledger(request, list(request.prompt), may_speculate=request.may_speculate)
        ledger.arrived, ledger.guide = time.monotonic(), request.new_guide()
        self.watch.tick.arrivals += 1
        self._by_id[request.id] = ledger
        bisect.insort(self._queue, ledger, key=lambda it: (it.request.priority, it.request.id))
        return ledger

    def remove(self, ledger: Ledger) -> None:
        self._queue.remove(self._by_id.pop(ledger.request.id))
        self._pool.shrink(ledger.table, 0)
        ledger.state = CacheState.FINISHED
        ledger.generation += 1
        self.watch.tick.departures += 1

    def preempt(self, ledger: Ledger) -> None:
        """Give up the request's caches. Its tokens are all that resuming needs."""
        self._pool.shrink(ledger.table, 0)
        self.watch.tick.preemptions += 1
        self.watch.tick.lost_rows += ledger.target_length
        ledger.target_length = ledger.draft_length = 0
        ledger.state = CacheState.PREEMPTED
        ledger.generation += 1
        self.preemptions += 1

    def schedule(self) -> RoundPlan:
        """Every request's ordinary rows, in order of priority and then of arrival."""
        plan: list[Entry] = []
        running = self._queue[: self._max_batch]
        running = [it for it in running if not it.guide or it.guide.is_ready()]
        if not running and self._queue and (guide := self._queue[0].guide):
            guide.is_ready(_COMPILING_SECONDS)
        shares = self._shares([it for it in running if it.state not in DECODING])
        budget = self._prefill_rows - sum(shares.values())
        for ledger in running:
            decoding = ledger.state in DECODING
            budget += shares.get(ledger, 0)
            if not decoding and not budget:
                continue
            if not self._make_room(ledger):
                break
            rows = len(ledger.tokens) - ledger.target_length
            if not decoding:
                rows = min(rows, budget)
                budget -= rows
            pages = tuple(ledger.table.pages)
            plan.append(Entry(ledger, ledger.generation, ledger.target_length, rows, pages))
        return tuple(plan)

    def demand(self, plan: RoundPlan, draft_rows: int) -> Demand:
        """`draft_rows` is what scratch memory allows. The free pages may allow fewer."""
        batch = context = prompt_rows = spare = 0
        page_tokens = self._pool.page_tokens
        for entry in plan:
            if entry.ledger.state in DECODING:
                batch += 1
                context += entry.start + 1
                spare += len(entry.pages) * page_tokens - entry.start - 1
            else:
                prompt_rows += entry.rows
        room = min(draft_rows, spare + self._pool.available * page_tokens)
        crowded = len(self) >= _NEAR_THE_CAP * self._max_batch or self.watch.load.is_saturated
        batch = batch or 1
        return Demand(batch, context // batch, prompt_rows, room, crowded)

    def deepen(
        self,
        plan: RoundPlan,
        depth: int,
        room: int | None = None,
        chances_of: Chances | None = None,
    ) -> RoundPlan:
        """Reserve pages for up to `depth` drafts for each request, and at most `room` in all."""
        if not depth:
            return plan
        ledgers = [entry.ledger for entry in plan]
        depths = [min(depth, it.remaining - 1) if can_speculate(it) else 0 for it in ledgers]
        room = sum(depths) if room is None else room
        if sum(depths) > room or len(plan) * self._pool.pages_for(depth) > self._pool.available:
            depths = self._ration(plan, depths, room, chances_of)
        return tuple(map(self._reserve, plan, depths))

    def drop_branch(self, ledger: Ledger) -> None:
        """Return the pages that only drafts needed."""
        self._pool.shrink(ledger.table, len(ledger.tokens))

    def pages_wanted(self, depth: int) -> int:
        """The most pages that the next round could take from the pool."""
        return sum(
            self._pool.pages_for(len(ledger.tokens) + depth) - len(ledger.table.pages)
            for ledger in self._queue[: self._max_batch]
        )

    @property
    def waiting(self) -> int:
        return sum(not ledger.table.pages for ledger in self._queue)

    def _shares(self, reading: Sequence[Ledger]) -> dict[Ledger, int]:
        """Half of a round's prompt rows are kept for prompts shorter than the first in line.

        Even shares would make a burst of like prompts all late, and each read their common prefix.
        """
        if len(reading) < 2:
            return {}
        first, pool = reading[0], self._pool
        unread = {it: len(it.tokens) - self._known_rows(it) for it in reading}
        ahead = first.tokens[: len(first.tokens) - unread[first] + pool.page_tokens]
        shares, spare = {}, self._prefill_rows // 2
        for ledger in sorted(reading, key=unread.__getitem__):
            if ledger is first or not spare:
                break
            # It will find the first one's next page in the cache.
            follows = ledger.table.salt == first.table.salt and ledger.tokens[: len(ahead)] == ahead
            fits = ledger.table.pages or pool.pages_for(len(ledger.tokens)) <= pool.available
            if fits and not follows and ledger.request.priority == first.request.priority:
                shares[ledger] = min(unread[ledger], spare)
                spare -= shares[ledger]
        return shares

    def _known_rows(self, ledger: Ledger) -> int:
        if ledger.table.pages:
            return ledger.target_length
        cached = self._pool.find_prefix(ledger.table.salt, ledger.tokens[:-1])
        return len(cached.pages) * self._pool.page_tokens

    def _ration(
        self, plan: RoundPlan, wanted: Sequence[int], room: int, chances_of: Chances | None
    ) -> list[int]:
        """The rows most likely to become tokens go first; then those of whoever wasted least."""
        bids = []
        for place, (entry, most) in enumerate(zip(plan, wanted, strict=True)):
            ledger = entry.ledger
            chances = chances_of(ledger)[:most] if chances_of and most else [1.0] * most
            standing = ledger.request.priority, ledger.wasted_rows, place
            bids += [(-chance, depth, *standing) for depth, chance in enumerate(chances)]
        depths = [0] * len(plan)
        for _, depth, *_, place in sorted(bids):
            entry = plan[place]
            if room and depths[place] == depth:
                granted = self._pool.grow(entry.ledger.table, entry.end + depth + 1)
                depths[place] += granted
                room -= granted
        return depths

    def _reserve(self, entry: Entry, depth: int) -> Entry:
        if not depth:
            return entry
        ledger, pages = entry.ledger, entry.pages
        if entry.end + depth > len(pages) * self._pool.page_tokens:
            self._pool.grow(ledger.table, entry.end + depth)
            pages = tuple(ledger.table.pages)
        return Entry(ledger, entry.generation, entry.start, entry.rows, pages, depth)

    def _make_room(self, ledger: Ledger) -> bool:
        """Hold pages for all of the request's tokens, at the cost of those behind it."""
        starting = not ledger.table.pages
        # The last token is always read afresh: its logits are needed.
        reused = self._pool.adopt_prefix(ledger.table, ledger.tokens[:-1]) if starting else 0
        while not self._pool.grow(ledger.table, len(ledger.tokens)):
            behind = reversed(self._queue[self._queue.index(ledger) + 1 :])
            if victim := next((other for other in behind if other.table.pages), None):
                self.preempt(victim)
                continue
            if starting:
                self._pool.shrink(ledger.table, 0)
            else:
                self.preempt(ledger)
            return False
        if starting:
            if ledger.state is not CacheState.PREEMPTED:
                self.watch.tick.admissions += 1
                self.watch.tick.admission_seconds += time.monotonic() - ledger.arrived
            ledger.target_length, ledger.state = reused, CacheState.PREFILLING
            self.reused_tokens += reused
        return True


def can_speculate(ledger: Ledger) -> bool:
    return ledger.state in DECODING and ledger.may_speculate and ledger.remaining > 1
