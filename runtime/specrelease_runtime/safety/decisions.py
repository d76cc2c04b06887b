"""The depth controller's decisions, as the records that events keep and people fetch."""

from specrelease_api.wire import Json
from specrelease_pod.depth.decision import LISTED, Decision
from specrelease_runtime.engine.step import Engine


class Decisions:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._start: Json = {"id": engine.policy.decision_id, "depth": 0, "why": "start"}
        """In force until a round is first offered drafts."""
        self._latest = self._start

    def latest(self) -> Json:
        return self._record_of(self._engine.policy.decision)

    def cite(self) -> Json:
        """The one in force, which the log then keeps when newer ones push it out."""
        record = self._record_of(self._engine.signals().decision)
        self._engine.policy.log.keep(record["id"])
        return record

    def recall(self, decision_id: str | None) -> tuple[Json, ...]:
        log = self._engine.policy.log
        if decision_id is None:
            return tuple(it.to_json() for it in list(log)[-LISTED:]) or (self._start,)
        if decision := log.find(decision_id):
            return (decision.to_json(),)
        return (self._start,) if decision_id == self._start["id"] else ()

    def _record_of(self, decision: Decision | None) -> Json:
        if decision and decision.id != self._latest["id"]:
            self._latest = decision.to_json()
        return self._latest
