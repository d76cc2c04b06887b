"""Whether an operator keeps a release's status current. At rest it writes none to say so."""

from datetime import UTC, datetime

from specrelease_api.commands import waiting_commands
from specrelease_api.names import GROUP
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_cli.text import moment
from specrelease_operator.cluster import CALL_ERRORS, Kind, Namespace

_SILENT_SECONDS = 30  # Three times the Lease's own duration, which leaves room for a clock's error.


async def why_stale(cluster: Namespace, snapshot: Snapshot) -> str | None:
    annotations = snapshot.stored["metadata"].get("annotations", {})
    waiting = waiting_commands(snapshot.status.commands, annotations)
    reasons = [await _silence(cluster, snapshot.status.operator)]
    reasons += [f"the {key.removeprefix(f'{GROUP}/')} is not taken yet" for key in waiting]
    return "; ".join(filter(None, reasons)) or None


async def _silence(cluster: Namespace, operator: str | None) -> str | None:
    if operator is None:
        return None
    namespace, _, name = operator.partition("/")
    try:
        lease = await cluster.beside(namespace).get(Kind.Lease, name)
    except CALL_ERRORS:
        return f"the Lease {operator} cannot be read; is the operator still installed?"
    if lease is None or not lease["spec"].get("holderIdentity"):
        return f"no operator holds the Lease {operator}"
    renewed = datetime.fromisoformat(lease["spec"]["renewTime"])
    is_silent = (datetime.now(UTC) - renewed).total_seconds() > _SILENT_SECONDS
    return f"no operator has run since {moment(renewed)}" if is_silent else None
