"""All that is true of the pod, and the feeds that carry it to each control connection."""

import asyncio
import contextlib
import uuid
from collections import Counter, deque
from collections.abc import Iterator

from specrelease_api.blocks import Pair
from specrelease_api.control import Directive, LocalDisable, Report
from specrelease_api.ladder import Rung
from specrelease_api.outcomes import RequestOutcome, counts_of
from specrelease_pod.control.disables import Disables

# A holdback never ends, so old pairs must go. The gate's last look needs far fewer.
_MOST_PAIRS = 1024
_PAIRS_IN_A_REPORT = 64
_MOST_UNSENT = 64


class PodState:
    def __init__(self, release_id: str, disables: Disables) -> None:
        self.release_id = release_id
        self.boot_id = uuid.uuid4().hex
        self.open_streams = 0
        self.terminating = False
        self.pairs: deque[tuple[int, Pair]] = deque(maxlen=_MOST_PAIRS)
        """The current trial's, each with a number that counts up within the boot."""
        self.outcomes: Counter[RequestOutcome] = Counter()
        """The current trial's. Not the engine's to count: it sees no refusal, and may die."""
        self._pair_count = 0
        self._disables = disables
        self._engine = Report(release_id=release_id, boot_id=self.boot_id, rung=Rung.UNLOADED)
        self._last_directive = (-1, -1)
        self._feeds: set[Feed] = set()
        self._announced = _news(self.report)

    @property
    def report(self) -> Report:
        return self._engine.replace(
            terminating=self.terminating,
            open_streams=self.open_streams,
            disable_count=self._disables.stored.disable_count,
            disables=self._disables.unseen,
            meter=self._engine.meter.replace(**counts_of(self.outcomes)),
            pairs=(),
        )

    @property
    def last_disables(self) -> tuple[LocalDisable, ...]:
        return self._disables.stored.last_of_each_reason

    def admit(self, directive: Directive) -> bool:
        """Whether a directive is for this release and newer than the last. Takes its `seen`."""
        order = directive.term, directive.sequence
        if directive.release_id != self.release_id or order <= self._last_directive:
            return False
        self._last_directive = order
        if directive.seen and directive.seen.boot_id == self.boot_id:
            self._disables.acknowledge(directive.seen.disable_count)
            self._announce()
        return True

    def confirm(self, report: Report) -> None:
        """Take the engine's word, in which only new disables and pairs appear."""
        if report.meter.trial != self._engine.meter.trial:
            self.pairs.clear()
            self.outcomes.clear()
        self.pairs.extend(enumerate(report.pairs, self._pair_count))
        self._pair_count += len(report.pairs)
        self._disables.add(report.disables)
        self._engine = report
        self._announce(force=bool(report.pairs))

    def lose_engine(self, why: str) -> None:
        self.confirm(self._engine.replace(rung=Rung.UNLOADED, obstacle=why, disables=(), pairs=()))

    def terminate(self) -> None:
        self.terminating = True
        self._announce()

    @contextlib.contextmanager
    def feed(self) -> Iterator["Feed"]:
        feed = Feed(self)
        self._feeds.add(feed)
        try:
            yield feed
        finally:
            self._feeds.remove(feed)

    def _announce(self, *, force: bool = False) -> None:
        report = self.report
        if force or _news(report) != self._announced:
            self._announced = _news(report)
            for feed in self._feeds:
                feed.push(report)


class Feed:
    """One connection's reports: each change of state in turn, and heartbeats between them."""

    def __init__(self, state: PodState) -> None:
        self._state = state
        self._unsent = deque([state.report], maxlen=_MOST_UNSENT)
        self._pushed = asyncio.Event()
        self._next_pair = 0

    def push(self, report: Report) -> None:
        self._unsent.append(report)
        self._pushed.set()

    async def next(self) -> Report:
        self._pushed.clear()
        if not self._unsent:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._state.report.heartbeat_seconds):
                    await self._pushed.wait()
        current = self._state.report
        report = self._unsent.popleft() if self._unsent else current
        if report.meter.trial != current.meter.trial:
            return report
        new = [it for it in self._state.pairs if it[0] >= self._next_pair][:_PAIRS_IN_A_REPORT]
        if new:
            self._next_pair = new[-1][0] + 1
        return report.replace(pairs=tuple(pair for _, pair in new))


def _news(report: Report) -> object:
    """What cannot wait for a heartbeat."""
    state = report.rung, report.hardware, report.obstacle, report.terminating, report.disables
    return (
        state,
        report.stamp,
        report.suspended_for,
        report.receipt,
        report.agent,
        report.profile_generation,
        report.meter.trial,
    )
