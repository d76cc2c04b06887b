"""Tells the front what is true of the engine process, whenever that has changed."""

from collections import Counter
from collections.abc import Callable

from specrelease_api.control import LocalDisable
from specrelease_pod.governor.governor import Governor
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.link import Census, Event, Status
from specrelease_runtime.remote.placement import RemotePlacement
from specrelease_runtime.safety.chores import Chores
from specrelease_runtime.safety.decisions import Decisions
from specrelease_runtime.safety.injection import DrilledEngine


class Reporter:
    def __init__(
        self,
        governor: Governor,
        engine: Engine,
        ladder: Ladder,
        chores: Chores,
        remote: RemotePlacement | None,
        send: Callable[[Event], None],
    ) -> None:
        self.signals = engine.signals()
        """As of the last look."""
        self.decisions = Decisions(engine)
        self._governor = governor
        self._engine = engine
        self._ladder = ladder
        self._chores = chores
        self._remote = remote
        self._send = send
        self._disables: list[LocalDisable] = []
        self._sent: Status | None = None

    def add_disable(self, disable: LocalDisable) -> None:
        """For the next report, with what the engine was going by at the time."""
        engine, cause, decision = self._engine, disable.cause, self.decisions.cite()
        is_drill = isinstance(engine, DrilledEngine) and engine.fault == cause.reason_code
        cause = cause.replace(
            profile_generation=self._chores.profiles.generation,
            controller_decision_id=decision["id"],
            controller_decision=decision,
            drill=is_drill or None,
        )
        self._disables.append(disable.replace(cause=cause))

    def report(self) -> None:
        target, chores, decision = self._engine.target, self._chores, self.decisions.latest()
        report = self._governor.report(target.settings.release_id)
        report = report.replace(
            hardware=target.model.kernels.hardware_class,
            obstacle=self._ladder.obstacle or chores.obstacle,
            disables=tuple(self._disables),
            profile_generation=chores.profiles.generation,
            controller_decision_id=decision["id"],
            controller_decision=decision,
            meter=chores.replay.meter(report.meter),
            pairs=(*report.pairs, *chores.replay.pop_pairs()),
            receipt=chores.certification.receipt if chores.certification else None,
        )
        self._disables.clear()
        if (status := Status(report, self._census())) != self._sent:
            self._sent = status
            self._send(status)

    def _census(self) -> Census:
        pool, scheduler = self._engine.target.pool, self._engine.scheduler
        return Census(
            free_pages=pool.available,
            pages=pool.size,
            cache_states=Counter(ledger.state.value for ledger in scheduler),
            preemptions=scheduler.preemptions,
            reused_tokens=scheduler.reused_tokens,
            audits=dict(self._chores.audit.results),
            unready=self._governor.unready,
            signals=self.signals,
            remote=self._remote.tally if self._remote else None,
        )
