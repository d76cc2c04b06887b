"""A shim's half that knows no engine: the depth of each step, and the records that it leaves.

It spends a step's worst case as the step is scheduled, so that steps which overlap keep the budget.
It says when none from before a change is left, and only then is a rung confirmed.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from specrelease_pod.permit import PermitHolder, PermitMode, depth_at, most_tokens
from specrelease_pod.records import Arrival, Departure, RequestTokens, RoundRecord
from specrelease_pod.shim.messages import Settled, Step, Terms

# Of a step. What is told a step late may partly have fallen while the engine was idle.
_MOST_OVERHEAD = 0.9


@dataclass(slots=True, eq=False)
class Flight:
    """A step that is scheduled and has not ended. An asynchronous engine has several."""

    terms: Terms
    holder: PermitHolder
    began: float
    mode: PermitMode = PermitMode.OFF
    depth: int = 0
    reserved: int = 0
    batch: int = 0
    prompt_tokens: int = 0

    def covers(self, name: str) -> bool:
        return not self.terms.for_own or self.terms.mark in name


class Switch:
    """`accept` is called by the link's thread, and all else by the engine's."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._terms = Terms()
        self._mark = ""
        self._holder = self._clients = PermitHolder()
        self._flights: deque[Flight] = deque()
        self._settled = 0
        self._ids: dict[str, int] = {}
        self._count = itertools.count(1)
        self._last_end: float | None = None

    def accept(self, terms: Terms) -> None:
        with self._lock:
            if terms.mark not in ("", self._mark):  # A new agent, which counts from 0.
                self._mark, self._clients = terms.mark, PermitHolder()
            # What clients were given stays counted when the same agent comes back.
            self._holder = self._clients if terms.mark and not terms.for_own else PermitHolder()
            self._holder.accept(terms.permit)
            self._terms = terms
            self._settle()

    def begin(self, most_requests: int) -> Flight:
        """All that the step could output is spent now, so steps that overlap keep the budget."""
        with self._lock:
            holder = self._holder
            flight = Flight(self._terms, holder, time.monotonic())
            if most_requests and holder.mode_for(flight.began, most_requests) is PermitMode.ON:
                depths = holder.permit.depths
                flight.mode, flight.depth = PermitMode.ON, depth_at(depths, most_requests)
                flight.reserved = most_tokens(depths, most_requests)
                holder.spend(flight.reserved)
            self._flights.append(flight)
        return flight

    def cancel(self, flight: Flight) -> None:
        """Nothing was scheduled."""
        self._land(flight, 0)

    def end(
        self, flight: Flight, made: Iterable[tuple[str, int, int]], waiting: int, overhead: float
    ) -> None:
        """`made` has each request's name, and its tokens committed and drafted."""
        now, start, tokens = time.monotonic(), self._last_end or flight.began, flight.reserved
        is_plain = flight.mode is PermitMode.OFF
        try:
            requests = tuple(
                RequestTokens(self._ids[name], committed, drafted, min(committed - 1, drafted))
                for name, committed, drafted in made
            )
            record = RoundRecord(
                permit_id=flight.terms.permit.id,
                mode=flight.mode,
                start=start,
                end=now,
                requests=requests,
                batch=flight.batch,
                prompt_tokens=flight.prompt_tokens,
                depth=flight.depth,
                seconds=now - max(start, flight.began),
                overhead=min(overhead, _MOST_OVERHEAD * (now - start)) * is_plain,
            )
            self._send(Step(record, flight.terms.for_own, waiting))
            self._last_end, tokens = now, sum(it.committed for it in requests)
        finally:
            self._land(flight, tokens)

    def arrive(self, name: str, adapter: str = "") -> None:
        if name not in self._ids:
            sign = -1 if self._mark and self._mark in name else 1
            self._ids[name] = id_ = sign * next(self._count)
            self._send(Arrival(id_, time.monotonic(), adapter))

    def depart(self, name: str, *, failed: bool) -> None:
        """After the record of its last step."""
        self._send(Departure(self._ids.pop(name), time.monotonic(), failed))
        if not self._ids:
            self._last_end = None  # Time in which nothing waits belongs to no round.

    def _land(self, flight: Flight, tokens: int) -> None:
        with self._lock:
            if flight.mode is PermitMode.ON:
                flight.holder.spend(tokens - flight.reserved)
            self._flights.remove(flight)
            self._settle()

    def _settle(self) -> None:
        oldest = (self._flights[0].terms if self._flights else self._terms).number
        if oldest != self._settled:
            self._settled = oldest
            self._send(Settled(oldest))
