"""`helm test`: under the operator's own account, see that it leads and has the rights it needs."""

import asyncio
import sys

from kubernetes.aio.client import ApiClient

from specrelease_operator.cluster import ClusterError, Kind, Namespace, in_cluster
from specrelease_operator.observe.objects import LISTED_KINDS
from specrelease_operator.settings import ChartValues

_PATIENCE_SECONDS = 30


async def faults(settings: ChartValues) -> list[str]:
    found = []
    async with ApiClient(in_cluster()) as client:
        if not await _is_renewed(Namespace(client, settings.namespace), settings.name):
            found.append(f"no operator has renewed the Lease in {_PATIENCE_SECONDS} s")
        kinds = Kind.SpeculativeRelease, Kind.DisableEvent, Kind.LogEntry, Kind.Hold, *LISTED_KINDS
        places = [(kind, it) for it in settings.watched or (settings.namespace,) for kind in kinds]
        for kind, name in (*places, (Kind.ClusterHold, Namespace.EVERY)):
            try:
                await Namespace(client, name).find(kind, "specrelease.io/test")
            except ClusterError as error:
                found.append(f"{kind.plural} in {name or 'the cluster'}: {error}")
    if settings.prometheus.url:
        reading = await asyncio.to_thread(settings.prometheus.read, "1", settings.namespace)
        found += [reading.problem] if reading.problem else []
    return found


async def _is_renewed(home: Namespace, name: str) -> bool:
    renewals = set()
    for _ in range(2 * _PATIENCE_SECONDS):
        lease = await home.get(Kind.Lease, name)
        if lease and lease["spec"].get("holderIdentity"):
            renewals.add(lease["spec"]["renewTime"])
        if len(renewals) > 1:
            return True
        await asyncio.sleep(0.5)
    return False


if __name__ == "__main__":
    sys.exit("\n".join(asyncio.run(faults(ChartValues.from_environment()))) or None)
