"""Reads revisions back. Each is kept twice: in a ControllerRevision, and in its pods' ConfigMap."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.names import RECORD, REVISION_LABEL, WRITTEN
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, annotation
from specrelease_operator.manifests.pod_template import SEAL_KEY
from specrelease_operator.world import SealRecord

SEAL = "seal"
"""The value of the component label."""


@dataclass(frozen=True)
class StoredRevision:
    sealed: Bundle
    written: Json | None
    record: SealRecord | None
    """None on one that an operator stored before it kept records."""


def read_revisions(copies: Iterable[Json]) -> dict[str, StoredRevision]:
    """Of each revision, the first copy that can be read."""
    revisions: dict[str, StoredRevision] = {}
    for copy in copies:
        name = copy["metadata"]["labels"].get(REVISION_LABEL)
        if name and name not in revisions and (stored := _read_copy(copy)):
            revisions[name] = stored
    return revisions


def holds_seal(copy: Json, sealed: Bundle) -> bool:
    with suppress(KeyError, TypeError, ValueError):
        if copy["kind"] == Kind.ConfigMap.name:
            return Bundle.model_validate_json(copy["data"][SEAL_KEY]) == sealed
        # As one with no record is spelt, it takes no patch, not even the garbage collector's.
        is_patchable = bool(annotation(copy, RECORD))
        return is_patchable and Bundle.model_validate(copy["data"]["sealed"]) == sealed
    return False


def _read_copy(copy: Json) -> StoredRevision | None:
    notes, data = copy["metadata"].get("annotations", {}), copy.get("data")
    with suppress(KeyError, TypeError, ValueError):
        record = SealRecord.model_validate_json(notes[RECORD]) if RECORD in notes else None
        if data and copy["kind"] == Kind.ControllerRevision.name:
            return StoredRevision(Bundle.model_validate(data["sealed"]), data["bundle"], record)
        sealed = Bundle.model_validate_json(copy["data"][SEAL_KEY])
        if record is None or record.standing.release_id == release_id(sealed):
            return StoredRevision(sealed, json.loads(notes.get(WRITTEN, "null")), record)
    return None
