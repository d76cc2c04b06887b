"""Carries a plan out. Toward less exposure it acts first; toward more, it stores first."""

import asyncio
import logging
from dataclasses import dataclass

from specrelease_api.commands import acknowledgement
from specrelease_api.control import Directive
from specrelease_api.status import ReleaseStatus
from specrelease_api.wire import Json
from specrelease_operator.act.outbox import Outbox
from specrelease_operator.act.records import Records
from specrelease_operator.act.workloads import Workloads
from specrelease_operator.cluster import ClusterError, Kind, Namespace, without_managers
from specrelease_operator.cluster.lease import Lease
from specrelease_operator.decide import Plan
from specrelease_operator.links import Link, Links
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.observe.objects import Objects
from specrelease_operator.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Actor:
    plan: Plan
    objects: Objects
    manifests: Manifests
    namespace: Namespace
    links: Links
    lease: Lease
    outbox: Outbox

    async def begin(self) -> tuple[World | None, list[str]]:
        """What comes before status, and why any of it was refused.

        Where the plan rests on what was refused, it also returns the world to decide on instead.
        """
        await self._lower_pods()
        world = self.plan.state.world
        records = Records(self.plan, self.objects, self.manifests, self.namespace)
        refusals = await records.set_latches() + await records.reclaim()
        if (unstored := await records.store_receipts()) and world.can_store_seals:
            return world.with_no_news_to_store(tuple(unstored)), refusals + unstored
        if (unlifted := await records.lift_latches()) and world.may_lift_latches:
            return world.with_no_latch_to_lift(), refusals + unlifted
        if (unsealed := await records.store_seals()) and world.can_store_seals:
            return world.with_no_news_to_store(tuple(unsealed)), refusals + unsealed
        return None, refusals + unstored + unlifted + unsealed

    async def finish(self, *, defers_log: bool = False) -> list[str]:
        """Returns why any object could not be written, for the next plan to report."""
        release, summary, before = (
            self.objects.release,
            self.plan.summary,
            self.plan.state.world.status,
        )
        status, refusals = summary.status, list[str]()
        if status != before or summary.is_settled or not self.outbox.may_linger:
            status = self.outbox.tidy(status)
        if status != before:
            release = await self._store_status(release, status)
        await self._direct_pods()
        if defers_log:
            await self._announce()
        else:
            _, (flushed, refusals) = await asyncio.gather(
                self._announce(), self.outbox.flush(status, release)
            )
            if flushed != status:
                release = await self._store_status(release, self.outbox.tidy(flushed))
        await self._remove_annotations(release)
        workloads = Workloads(self.plan, self.objects, self.manifests, self.namespace)
        return refusals + await workloads.converge()

    async def _lower_pods(self) -> None:
        await self.lease.assure()
        await asyncio.gather(
            *(
                link.send(full.only_lowering(), self.lease.term)
                for link, full in self._directives()
                if link.report and full.rung.is_below(link.report.rung)
            )
        )

    async def _direct_pods(self) -> None:
        directives = self._directives()
        if not all(link.has_been_directed for link, _ in directives):
            await self.lease.confirm()  # A new pod knows no term to refuse a deposed leader by.
        await self.lease.assure()
        await asyncio.gather(*(link.send(full, self.lease.term) for link, full in directives))

    def _directives(self) -> list[tuple[Link, Directive]]:
        directives = self.plan.desired.directives.items()
        return [(self.links.by_pod[pod], full) for pod, full in directives]

    async def _store_status(self, release: Json, status: ReleaseStatus) -> Json:
        stored = without_managers(release) | {"status": status.to_json()}
        return await self.namespace.replace(stored, "status")

    async def _announce(self) -> None:
        for notice in self.plan.summary.notices:
            log.info("%s: %s", notice.reason, notice.message)
            try:
                await self.namespace.create(self.manifests.event(notice, self.plan.state.now))
            except ClusterError as error:
                log.warning("cannot write an Event: %s", error)

    async def _remove_annotations(self, release: Json) -> None:
        state, version = self.plan.state, release["metadata"]["resourceVersion"]
        if changes := acknowledgement(state.commands, state.world.annotations):
            patch = {"metadata": {"resourceVersion": version, "annotations": changes}}
            await self.namespace.merge(Kind.SpeculativeRelease, self.manifests.name, patch)
