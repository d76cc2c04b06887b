"""Carries a plan out. Toward less exposure it acts first; toward more, it stores first."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from specrelease_api.control import Directive
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.wire import Json
from specrelease_operator.act.records import Records
from specrelease_operator.act.workloads import Workloads
from specrelease_operator.cluster import ApiError, Kind, Namespace, refusal_of
from specrelease_operator.cluster.lease import Lease
from specrelease_operator.decide import decide
from specrelease_operator.decide.plan import Plan
from specrelease_operator.links import Link, Links
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.observe.objects import Objects
from specrelease_operator.world import World

log = logging.getLogger(__name__)

_MOST_UNWRITTEN = 200  # Status must stay small enough to store, however long events are refused.


@dataclass(frozen=True)
class Actor:
    plan: Plan
    objects: Objects
    manifests: Manifests
    namespace: Namespace
    links: Links
    lease: Lease
    on_disable: Callable[[DisableEventSpec], None]
    _refusals: list[str] = field(default_factory=list)

    async def begin(self) -> World | None:
        """What comes before status. If any of it is refused, the world to decide on instead."""
        await self._lower_pods()
        records, world = Records(self.plan, self.objects, self.manifests, self.namespace), None
        self._refusals.extend(await records.set_latches() + await records.take_back())
        if unstored := await records.store_receipts():
            world = self.plan.world.with_no_news_to_store(tuple(unstored))
        if unlifted := await records.lift_latches():
            world = (world or self.plan.world).with_no_latch_to_lift()
        if world is not None:  # The records must be those of the plan that is carried out.
            records = replace(records, plan=decide(world, self.plan.now))
        if unsealed := await records.store_seals():
            world = (world or self.plan.world).with_no_news_to_store((*unstored, *unsealed))
        self._refusals.extend(unstored + unlifted + unsealed)
        return world

    def instead(self, plan: Plan) -> "Actor":
        return replace(self, plan=plan)

    async def finish(self) -> tuple[str, ...]:
        """Returns why any object could not be written, for the next plan to report."""
        unwritten, refusals = await self._write_disable_events()
        version = await self._store_status(unwritten)
        await self._direct_pods()
        await self._announce()
        await self._remove_annotations(version)
        workloads = Workloads(self.plan, self.objects, self.manifests, self.namespace)
        return (*self._refusals, *refusals, *await workloads.converge())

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
        return [(self.links.by_pod[pod], full) for pod, full in self.plan.directives.items()]

    async def _write_disable_events(self) -> tuple[tuple[Json, ...], list[str]]:
        """Only those that status holds, so a plan that is never stored leaves none behind.

        One that is refused must not keep a latch from being stored. Returns what is left, and why.
        """
        unwritten = self.plan.before.unwritten_events
        for index, stored in enumerate(unwritten):
            event = DisableEventSpec.model_validate(stored)
            manifest = self.manifests.disable_event(event)
            if why := await refusal_of(manifest, self.namespace.create(manifest)):
                return unwritten[index:], [why]
            self.on_disable(event)
        return (), []

    async def _store_status(self, unwritten: tuple[Json, ...]) -> str:
        """Returns the release's resource version."""
        release, status = self.objects.release, self.plan.status
        events = (*unwritten, *status.unwritten_events)[:_MOST_UNWRITTEN]
        if (status := status.replace(unwritten_events=events)) != self.plan.world.status:
            release = await self.namespace.replace(release | {"status": status.to_json()}, "status")
        return str(release["metadata"]["resourceVersion"])

    async def _announce(self) -> None:
        for notice in self.plan.notices:
            log.info("%s: %s", notice.reason, notice.message)
            try:
                await self.namespace.create(self.manifests.event(notice, self.plan.now))
            except ApiError as error:
                log.warning("cannot write an Event: %s", error)

    async def _remove_annotations(self, version: str) -> None:
        if changes := self.plan.annotation_patch:
            patch = {"metadata": {"resourceVersion": version, "annotations": changes}}
            await self.namespace.merge(Kind.SpeculativeRelease, self.manifests.name, patch)
