"""Carries a plan out. Toward less exposure it acts first; toward more, it stores first."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from specrelease_api.control import Directive
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.names import COMPONENT_LABEL, REVISION_LABEL
from specrelease_api.wire import Json
from specrelease_operator.adoption import as_patch, leads_to_release, redirected
from specrelease_operator.cluster import ApiError, Kind, Namespace
from specrelease_operator.decide.plan import Plan
from specrelease_operator.drift import is_up_to_date
from specrelease_operator.lease import Lease
from specrelease_operator.links import Link, Links
from specrelease_operator.manifests import Manifests
from specrelease_operator.objects import Objects, is_owned, label
from specrelease_operator.receipts import RECEIPT, outdated_receipts
from specrelease_operator.route import Backends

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

    async def begin(self) -> tuple[str, ...]:
        """What comes before status. Returns why a seal or a receipt could not be stored."""
        await self._lower_pods()
        plan, world, manifests = self.plan, self.plan.world, self.manifests
        records = [manifests.receipt(*kept) for kept in plan.receipts if kept not in world.receipts]
        records += [
            manifests.controller_revision(name, sealed, plan.attempt)
            for name, sealed in plan.seals.items()
            if name not in world.seals
        ]
        return tuple([why for record in records if (why := await self._create(record))])

    async def finish(self) -> tuple[str, ...]:
        """Returns why any object could not be written, for the next plan to report."""
        unwritten, refusals = await self._write_disable_events()
        version = await self._store_status(unwritten)
        await self._direct_pods()
        await self._announce()
        await self._remove_annotations(version)
        return (*refusals, *await self._converge())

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
        unwritten = self.plan.world.status.unwritten_events
        for index, stored in enumerate(unwritten):
            event = DisableEventSpec.model_validate(stored)
            if why := await self._create(self.manifests.disable_event(event)):
                return unwritten[index:], [why]
            self.on_disable(event)
        return (), []

    async def _create(self, manifest: Json) -> str | None:
        return await _refusal(manifest, self.namespace.create(manifest))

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

    async def _converge(self) -> tuple[str, ...]:
        plan, manifests = self.plan, self.manifests
        services = [manifests.service(plan.selected)] if plan.replicas else []
        if services and plan.status.route:
            selected = plan.split.revision if plan.split else plan.selected
            services.append(manifests.candidate_service(selected))
        others = [manifests.seal_job(plan.world.revision)] if plan.wants_seal_job else []
        others += manifests.guards() if plan.replicas else []
        for name in plan.replicas.keys() & plan.seals.keys():
            others.append(manifests.seal(name, plan.seals[name]))
            pods = plan.replicas[name], plan.speculating.get(name, 0)
            others += manifests.deployments(name, plan.seals[name], *pods)
        others += manifests.drafters(plan.drafter_replicas, plan.seals)

        # Traffic comes first, so that no Service selects a pod by accident or loses its last one.
        live = {_key(item): item for item in self.objects.owned}
        adopted = self.objects.adopted if services else None
        refusals = await self._redirect(adopted, services[0]) if adopted else []
        refusals += await self._ensure_all(services[bool(adopted) :], live)
        if services and not refusals:
            refusals += await self._set_weights()
        refusals += await self._ensure_all(others, live)
        for item in live.values():
            if self._is_obsolete(item, all_written=not refusals):
                await self.namespace.delete(item)
        for item in outdated_receipts(self.objects.of(Kind.ConfigMap), plan.seals.values()):
            await self.namespace.delete(item)
        for pod in self.objects.pods:
            if pod["metadata"]["name"] in plan.evictions:
                await self.namespace.delete(pod)
        return tuple(refusals)

    async def _redirect(self, service: Json, wanted: Json) -> list[str]:
        """Its owner's pods keep the traffic until ours can take all of it."""
        plan, port = self.plan, self.plan.spec.service.port
        if (changed := redirected(service, wanted)) is None:
            return [_about(service, f"it has no port {port}; set spec.service.port")]
        ready = sum(plan.world.serving(it) for it in plan.replicas if plan.selected in (None, it))
        if changed == service or not (leads_to_release(service) or ready >= plan.spec.replicas > 0):
            return []
        write = self.namespace.merge(Kind.Service, _key(service)[1], as_patch(service, changed))
        return [why] if (why := await _refusal(service, write)) else []

    async def _set_weights(self) -> list[str]:
        if (route := self.objects.http_route) is None:
            return []
        percent = self.plan.split.percent if self.plan.split else 0
        is_ours = route["metadata"]["name"] == self.plan.spec.service.http_route
        wanted = Backends.of(self.objects.release).split(route, percent if is_ours else None)
        try:
            if wanted != route:
                await self.namespace.replace(wanted)
        except ApiError as error:
            if error.is_conflict:
                raise
            return [_about(route, error)]
        return []

    async def _ensure_all(self, wanted: list[Json], live: dict[tuple[str, str], Json]) -> list[str]:
        """Takes each of them out of `live`, and returns why any was refused."""
        return [why for it in wanted if (why := await self._ensure(it, live.pop(_key(it), None)))]

    async def _ensure(self, manifest: Json, live: Json | None) -> str | None:
        kind, name = _key(manifest)
        if live is None:
            live = await self.namespace.get(Kind[kind], name)
            if live is not None and not is_owned(live, self.objects.release):
                return _about(manifest, "it exists, and belongs to something else")
        if live is not None:
            if is_up_to_date(live, manifest):
                return None
            if Kind[kind] is Kind.Job:  # A Job's pod cannot be edited.
                await self.namespace.delete(live)
                return None
            manifest["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"]
        return await _refusal(manifest, self.namespace.apply(manifest))

    def _is_obsolete(self, item: Json, *, all_written: bool) -> bool:
        """Of the objects that the plan has no manifest for."""
        if Kind[item["kind"]] in (Kind.Job, Kind.NetworkPolicy, Kind.PodDisruptionBudget):
            return True
        if Kind[item["kind"]] is Kind.Service:
            return all_written and bool(self.plan.replicas)
        kept = self.plan.revisions.keys() | self.plan.replicas.keys()
        return label(item, COMPONENT_LABEL) != RECEIPT and label(item, REVISION_LABEL) not in kept


def _key(item: Json) -> tuple[str, str]:
    return item["kind"], item["metadata"]["name"]


async def _refusal(item: Json, write: Awaitable[object]) -> str | None:
    """Why the API server will not take the write. Other errors are raised, to be retried."""
    try:
        await write
    except ApiError as error:
        if not error.is_refusal:
            raise
        return _about(item, error)
    return None


def _about(item: Json, problem: object) -> str:
    return f"{' '.join(_key(item))}: {problem}"
