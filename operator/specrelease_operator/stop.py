"""The emergency stop: how low a release's pods must be, read from the release and its Holds.

Lowering a pod is always safe, so it waits for no other object, no decision and no write.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from specrelease_api.commands import addressee, rung_asked_for, waiting_commands
from specrelease_api.holds import Hold
from specrelease_api.ladder import Rung, highest, lowest, parse_rung
from specrelease_api.names import ROLLBACK
from specrelease_api.revisions import latch_on, revision_in
from specrelease_api.status import ReleaseStatus
from specrelease_api.wire import Json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stop:
    everyone: Rung = Rung.ENABLED
    revisions: dict[str, Rung] = field(default_factory=dict)

    def of(self, revision: str) -> Rung:
        rung = lowest(self.everyone, self.revisions.get(revision, Rung.ENABLED))
        return highest(rung, Rung.UNLOADED)

    def under(self, holds: Iterable[Hold]) -> "Stop":
        return Stop(lowest(self.everyone, *(it.rung for it in holds)), self.revisions)


def stop_of(release: Json) -> Stop:
    ceiling = parse_rung(release["spec"].get("maxState", "")) or Rung.ENABLED
    asked = rung_asked_for(release["metadata"].get("annotations", {}).get(ROLLBACK, ""))
    if asked is None and not release.get("status", {}).get("latches"):
        return Stop(ceiling)
    try:
        return Stop(ceiling, _held(release, asked))
    except Exception as error:  # Whatever is wrong with it, the stop goes ahead.
        log.warning("cannot tell which revision to stop, so all are: %s", type(error).__name__)
        return Stop(lowest(ceiling, asked or Rung.TARGET_ONLY))


def rollback_follows_edit(release: Json) -> bool:
    """Whether the annotation was written apart from the bundle and the template, and no earlier."""
    asked, edits = None, []
    for entry in release["metadata"].get("managedFields", []):
        fields, time = entry.get("fieldsV1", {}), entry.get("time", "")
        has_edited = bool({"f:bundle", "f:template"} & fields.get("f:spec", {}).keys())
        if f"f:{ROLLBACK}" in fields.get("f:metadata", {}).get("f:annotations", {}):
            asked = None if has_edited else time
        edits += [time] * has_edited
    return asked is not None and all(edited <= asked for edited in edits)


def _held(release: Json, asked: Rung | None) -> dict[str, Rung]:
    status = ReleaseStatus.model_validate(release.get("status", {}))
    latches = ((it.name, latch_on(it, status.latches)) for it in status.revisions)
    held = {name: latch.rung for name, latch in latches if latch}
    if asked and ROLLBACK in waiting_commands(status.commands, release["metadata"]["annotations"]):
        in_spec, is_later = (
            revision_in(release["spec"], status.revisions),
            rollback_follows_edit(release),
        )
        if meant := addressee(status, in_spec, asked, follows_edit=is_later):
            held[meant.name] = lowest(asked, held.get(meant.name, asked))
    return held
