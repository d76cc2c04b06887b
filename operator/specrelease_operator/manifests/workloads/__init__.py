"""What can run a revision's pods. Each kind of workload is one file."""

from specrelease_api.bundle import Bundle
from specrelease_operator.manifests.workloads.deployment import Deployments
from specrelease_operator.manifests.workloads.interface import Workload
from specrelease_operator.manifests.workloads.leader_worker_set import LeaderWorkerSets

WORKLOADS: dict[str, Workload] = {it.kind.name: it for it in (LeaderWorkerSets(), Deployments())}
"""A seal gets the first that suits it."""


def workload_of(sealed: Bundle) -> Workload:
    return next(it for it in WORKLOADS.values() if it.suits(sealed))
