"""Opens a status from before the ledger, which had the operator's bookkeeping among its fields."""

from specrelease_api.reasons import BY_HAND
from specrelease_api.wire import Json

_UNKNOWN_TIME = "1970-01-01T00:00:00Z"


def with_ledger(status: Json) -> Json:
    if "ledger" in status or not isinstance(progress := status.get("progress"), dict):
        return status
    revisions = {it["name"]: it for it in status.get("revisions", ())}
    ledger = {
        "tallies": progress.get("tallies", ()),
        # Each takes the fields that it knows.
        "revisions": {name: it | it.get("holdback", {}) for name, it in revisions.items()},
        "raisedPods": {name: it.get("raisedPods", ()) for name, it in revisions.items()},
        "untold": status.get("untoldLatches", ()),
    }
    asked_at = next((it["time"] for it in reversed(status.get("commands", ()))), _UNKNOWN_TIME)
    waiting = [
        {"revision": name, "rung": rung, "cause": BY_HAND, "time": asked_at}
        for name, it in revisions.items()
        if (rung := it.get("rollbackOnceSealed"))
    ]
    return status | {"ledger": ledger, "latches": [*status.get("latches", ()), *waiting]}
