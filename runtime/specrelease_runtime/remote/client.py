"""A target's end of the link: one ask at a time, each with a deadline, and the record of them.

- With no answer by the deadline, or a refusal, the round runs at K=0. Nothing more is asked until
  that answer comes or the link is made again, so a dead drafter costs one deadline.
- A late or duplicate answer, or one from before a disable, is dropped.
- Drafts for another generation or digest are dropped, and that request's tokens are sent again.
- A malformed answer, too many drafts or a token outside the vocabulary drops the whole answer.
- Another version, key or release makes no link.

`DrafterOverloaded` fires when 4 of the last 16 asks had no usable answer in time, or when no
drafter has answered for four deadlines (one second at least). It clears once two probes in a row
have been answered in time.
"""

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from pydantic import ValidationError

from specrelease_api.drafter import Drafters
from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_runtime.remote.connection import Connection
from specrelease_runtime.remote.envelope import Answer, Ask, DraftRequest, DraftResult
from specrelease_runtime.remote.tally import AskOutcome, LinkTally, Part

_WINDOW, _MOST_MISSES = 16, 3
_SILENT_DEADLINES, _LEAST_SILENCE_SECONDS = 4, 1.0
_PROBE_SECONDS = _REDIAL_SECONDS = 0.5
_CLEAR_ANSWERS = 2


@dataclass(slots=True)
class _Pending:
    ask: Ask
    sent_at: float
    due_at: float
    is_abandoned: bool = False
    timely: Future[bool] | None = None
    """Of a probe: whether its answer had come by the deadline, read or not."""

    def was_late(self, read_at: float) -> bool:
        timely = self.timely
        return bool(timely and read_at > self.due_at and not (timely.done() and timely.result()))


class Client:
    def __init__(self, release_id: str, vocabulary: int, deadline_seconds: float) -> None:
        self.tally = LinkTally()
        self.deadline_seconds = deadline_seconds
        self.disable_count = 0
        self.link_number = 0
        """A drafter forgets a link's requests with the link."""
        self.ended: list[int] = []
        self._release_id = release_id
        self._vocabulary = vocabulary
        self._drafters: Drafters | None = None
        self._connection: Connection | None = None
        self._dialler = ThreadPoolExecutor(1, thread_name_prefix="dial-drafter")
        self._dialling: Future[Connection] | None = None
        self._pending: _Pending | None = None
        self._results: Sequence[DraftResult] = ()
        self._misses: deque[bool] = deque(maxlen=_WINDOW)
        self._iteration = self._streak = 0
        self._transfer_seconds = self._next_try = 0.0
        self._lost_at: float | None = None
        self._problem = "it has not been dialled"

    @property
    def can_ask(self) -> bool:
        return self._connection is not None and self._pending is None

    @property
    def is_clear(self) -> bool:
        """Whether the drafter has lately answered in time."""
        return self._streak >= _CLEAR_ANSWERS

    def follow(self, drafters: Drafters) -> None:
        before, self._drafters = self._drafters, drafters
        if not (self._connection and before):
            return
        address, first = self._connection.address, drafters.addresses[:1]
        is_dealt_another = first not in (before.addresses[:1], (address,))
        if address not in drafters.addresses or is_dealt_another or drafters.key != before.key:
            self._lose("it was taken away")

    def reach(self) -> None:
        """Blocks until a drafter has answered, and raises ConnectionError if none does."""
        if self._connection is None:
            dialling = self._dialling = self._dialling or self._dialler.submit(self._dial)
            try:
                dialling.result()
            except ConnectionError:
                self._dialling = None
                raise

    def ask(self, requests: Sequence[DraftRequest], due_at: float) -> None:
        """Only if `can_ask`. It does not wait."""
        assert self._connection is not None
        started = time.monotonic()
        self._iteration += 1
        ask = Ask(
            manifest_hash=self._release_id,
            disable_count=self.disable_count,
            target_iteration=self._iteration,
            deadline_ms=1000 * max(due_at - started, 0.0),
            requests=tuple(requests),
            ended=tuple(self.ended),
        )
        self.ended.clear()
        self._pending, self._next_try = _Pending(ask, started, due_at), started + _PROBE_SECONDS
        try:
            self._connection.send(ask)
        except OSError as error:
            self._lose(str(error))
        else:
            self._pending.sent_at = time.monotonic()
            self.tally.seconds[Part.SERIALIZATION] += self._pending.sent_at - started

    def collect(self) -> Sequence[DraftResult]:
        """The last ask's results, or none. It waits for them until their deadline at most."""
        self._adopt_dialled()
        started, pending = time.monotonic(), self._pending
        if pending:
            self._listen(0.0 if pending.is_abandoned else pending.due_at)
            self.tally.idle_seconds += time.monotonic() - started
        results, self._results = self._results, ()
        return results

    def enter(self, disable_count: int) -> None:
        """Nothing that was asked before a disable is used after it."""
        if disable_count != self.disable_count:
            self.disable_count, self._results = disable_count, ()

    def tend(self) -> None:
        """Between rounds: keep a link up, and find out whether an idle one is sound."""
        self._adopt_dialled()
        self._listen(0.0)
        now, pending = time.monotonic(), self._pending
        if pending and now > pending.sent_at + self._silence_seconds:
            self._lose("it has stopped answering", since=pending.sent_at)
        if now < self._next_try:
            return
        if self.can_ask:
            self._probe(now + self.deadline_seconds)
        elif not (self._connection or self._dialling):
            self._lost_at = self._lost_at or now
            self._dialling = self._dialler.submit(self._dial)

    def hang_up(self) -> None:
        self._adopt_dialled()
        if self._connection:
            self._lose("the proposer was quiesced")
        self._lost_at = None

    def overload(self) -> Cause | None:
        if self._lost_at and (silent := time.monotonic() - self._lost_at) > self._silence_seconds:
            message = f"no drafter has answered for {silent:.1f} s: {self._problem}"
            return Reason.DRAFTER_OVERLOADED.cause(message, silent, self._silence_seconds)
        if (misses := sum(self._misses)) > _MOST_MISSES:
            message = f"{misses} of the last {len(self._misses)} asks had no usable answer in time"
            return Reason.DRAFTER_OVERLOADED.cause(message, misses, _MOST_MISSES)
        return None

    def forgive(self) -> None:
        """What led to one disable is no evidence for the next."""
        self._misses.clear()

    @property
    def _silence_seconds(self) -> float:
        return max(_SILENT_DEADLINES * self.deadline_seconds, _LEAST_SILENCE_SECONDS)

    def _probe(self, due_at: float) -> None:
        """No round waits for its answer, which may lie unread until long after the deadline."""
        self.ask((), due_at)
        if self._connection and self._pending:
            self._pending.timely = self._dialler.submit(self._connection.is_readable_by, due_at)

    def _dial(self) -> Connection:
        drafters, problems = self._drafters or Drafters(), []
        for address in drafters.addresses:
            try:
                return Connection(address, drafters.key, self._release_id)
            except (OSError, ValidationError) as error:
                problems.append(f"{address}: {getattr(error, 'strerror', None) or error}")
        raise ConnectionError("; ".join(problems[:3]) or "none is serving")

    def _adopt_dialled(self) -> None:
        if not ((dialling := self._dialling) and dialling.done()):
            return
        self._dialling = None
        if error := dialling.exception():
            self._problem, self._next_try = str(error), time.monotonic() + _REDIAL_SECONDS
        else:
            self._connection, self._lost_at = dialling.result(), None
            self.tally.is_connected = True

    def _lose(self, problem: str, since: float | None = None) -> None:
        if self._pending and not self._pending.is_abandoned:
            self._count(AskOutcome.DISCONNECTED)
        if self._connection:
            self._connection.close()
        self._connection = self._pending = None
        self._problem, self._lost_at = problem, since or time.monotonic()
        self._results, self._streak, self._next_try = (), 0, 0.0
        self.tally.is_connected = False
        self.link_number += 1
        self.ended.clear()

    def _listen(self, until: float) -> None:
        try:
            while self._connection:
                frame = self._connection.receive(0.0)
                waited = frame is None
                if (frame := self._connection.receive(until) if waited else frame) is None:
                    break
                self._read_answer(frame, waited=waited)
                if self._pending is None or time.monotonic() > until:
                    break
        except OSError as error:
            self._lose(str(error))
        pending = self._pending
        if pending and not pending.is_abandoned and time.monotonic() >= pending.due_at:
            # Nothing more is asked until it is answered, so a dead drafter costs one deadline.
            pending.is_abandoned = True
            self._count(AskOutcome.TIMEOUT)

    def _read_answer(self, frame: bytes, *, waited: bool) -> None:
        arrived, pending, answer = time.monotonic(), self._pending, None
        with contextlib.suppress(ValidationError):
            answer = Answer.model_validate_json(frame)
        self.tally.seconds[Part.SERIALIZATION] += time.monotonic() - arrived
        if pending is None or (answer and not _is_reply(answer, pending.ask)):
            self.tally.stale += 1
            return
        self._pending = None
        if pending.is_abandoned or pending.ask.disable_count != self.disable_count:
            self.tally.stale += 1
        elif pending.was_late(arrived):
            self._count(AskOutcome.TIMEOUT)
        elif answer and answer.refusal:
            self._count(AskOutcome.REFUSED)
        elif answer is None or not self._fits(answer, pending.ask):
            self._count(AskOutcome.MALFORMED)
        else:
            self._count(AskOutcome.ANSWERED)
            if answer.results:
                self._results = answer.results
                self._time(answer, arrived - pending.sent_at, waited=waited)

    def _fits(self, answer: Answer, ask: Ask) -> bool:
        return len(answer.results) == len(ask.requests) and all(
            result.request_id == request.request_id
            and len(result.proposal_tokens) <= request.max_depth
            and max(result.proposal_tokens, default=0) < self._vocabulary
            for request, result in zip(ask.requests, answer.results, strict=True)
        )

    def _time(self, answer: Answer, elapsed: float, *, waited: bool) -> None:
        queue, compute = answer.drafter_queue_ms / 1000, answer.drafter_compute_ms / 1000
        transfer = max(elapsed - queue - compute, 0.0)
        # An answer that lay in the socket while the target verified tells nothing of the network.
        if waited or transfer < self._transfer_seconds:
            self._transfer_seconds = transfer
        self.tally.seconds[Part.TRANSFER] += self._transfer_seconds
        self.tally.seconds[Part.QUEUE] += queue
        self.tally.seconds[Part.COMPUTE] += compute
        self.tally.neighbours += answer.neighbours

    def _count(self, outcome: AskOutcome) -> None:
        missed = outcome is not AskOutcome.ANSWERED
        self.tally.asks[outcome] += 1
        self._misses.append(missed)
        self._streak = 0 if missed else self._streak + 1


def _is_reply(answer: Answer, ask: Ask) -> bool:
    asked = ask.disable_count, ask.target_iteration
    return (answer.disable_count, answer.target_iteration) == asked
