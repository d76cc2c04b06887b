"""Notes on a user's route, pool or Service, of what was written there before a release changed it.

A note holds all that is needed to put that back, and a label lets the operator find it. So the
release needs no finalizer, and nothing waits for an operator that has been uninstalled.
"""

import json
import re
from dataclasses import dataclass

from specrelease_api.names import LENT_LABEL
from specrelease_api.wire import DNS_LABEL, Json
from specrelease_operator.cluster import annotation


@dataclass(frozen=True)
class Notes:
    """One annotation, with a note for each release: several may share a route."""

    key: str

    def on(self, item: Json) -> dict[str, Json]:
        try:
            notes = json.loads(annotation(item, self.key))
            named = ((name, it) for name, it in notes.items() if re.fullmatch(DNS_LABEL, name))
            return {release: it for release, it in named if isinstance(it, dict)}
        except (AttributeError, RecursionError, ValueError):
            return {}

    def put(self, item: Json, release: str, note: Json | None) -> Json:
        """A copy with that note. None takes it off, and the last takes the label with it."""
        notes = {name: it for name, it in (self.on(item) | {release: note}).items() if it}
        ours = {"annotations": (self.key, json.dumps(notes)), "labels": (LENT_LABEL, "true")}
        metadata = dict(item["metadata"])
        for part, (key, text) in ours.items():
            theirs = {name: it for name, it in metadata.pop(part, {}).items() if name != key}
            if both := theirs | ({key: text} if notes else {}):
                metadata[part] = both
        return item | {"metadata": metadata}
