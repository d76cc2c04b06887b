"""Keeps the Secret with the pods' identity in being.

The operator may create a Secret, but not read, list or watch one. So it offers this one whenever a
pod is about to need it, and an answer that it exists is as good.
"""

import time
from contextlib import suppress

from specrelease_operator.cluster import CALL_ERRORS, Namespace, refusal_of
from specrelease_operator.decide import Plan
from specrelease_operator.manifests.owned import Manifests

_AGAIN_SECONDS = 60


class PodSecret:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._offered_for: set[str] = set()
        self._offered_at = 0.0

    async def ensure(self, plan: Plan, manifests: Manifests) -> tuple[str, ...]:
        """Returns why it was refused. It raises nothing, so that no other write depends on it."""
        waiting = _waiting(plan)
        is_recent = time.monotonic() - self._offered_at < _AGAIN_SECONDS
        if not waiting or (is_recent and waiting <= self._offered_for):
            return ()
        secret = manifests.pod_secret()
        with suppress(*CALL_ERRORS):  # The next pass tries again.
            if why := await refusal_of(secret, self._namespace.create(secret)):
                return (why,)
            self._offered_for, self._offered_at = waiting, time.monotonic()
        return ()


def _waiting(plan: Plan) -> set[str]:
    """The pods that mount it and have not started, and the revisions that await their first."""
    world, replicas = plan.state.world, plan.desired.placement.replicas
    seals, pods = plan.state.seals.items(), (*world.pods, *world.drafters)
    mounting = {name for name, sealed in seals if not sealed.runtime.is_first_generation}
    without_pods = {it for it in mounting if replicas.get(it)} - {it.revision for it in pods}
    return without_pods | {it.name for it in pods if it.revision in mounting and not it.running}
