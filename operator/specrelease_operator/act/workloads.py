"""Brings Services, Deployments and the rest in line with a plan. No failure blocks the others."""

from collections.abc import Awaitable
from dataclasses import dataclass, field

from specrelease_api.drafter import DRAFTER
from specrelease_api.names import COMPONENT_LABEL, REVISION_LABEL, SPECULATIVE_LABEL
from specrelease_api.wire import Json
from specrelease_operator.act.drift import is_up_to_date
from specrelease_operator.cluster import (
    ClusterError,
    Kind,
    Namespace,
    about,
    key_of,
    label,
    refusal_of,
)
from specrelease_operator.decide import Plan
from specrelease_operator.decide.control import control_of
from specrelease_operator.decide.judge.sealing import is_discarding
from specrelease_operator.decide.placement import Placement
from specrelease_operator.decide.state import State
from specrelease_operator.manifests import pool as pools
from specrelease_operator.manifests.adoption import as_patch, leads_to_release, redirected
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.receipts import RECEIPT, outdated_receipts
from specrelease_operator.manifests.route import Backends
from specrelease_operator.observe.objects import Objects, belongs_to


@dataclass(frozen=True)
class Workloads:
    plan: Plan
    objects: Objects
    manifests: Manifests
    namespace: Namespace
    _refusals: list[str] = field(default_factory=list)
    _errors: list[ClusterError] = field(default_factory=list)

    @property
    def _state(self) -> State:
        return self.plan.state

    @property
    def _placed(self) -> Placement:
        return self.plan.desired.placement

    async def converge(self) -> list[str]:
        """Returns why any object was refused. Other errors are raised once all have been tried."""
        placed, world = self._placed, self._state.world
        live = {key_of(item): item for item in self.objects.owned}
        # Traffic comes first, so that no Service selects a pod by accident or loses its last one.
        is_routed = await self._route(live)
        is_moving = (placed.selected, placed.split) != (world.selected, world.split)
        may_shrink = is_routed or not (world.has_service and is_moving)
        may_shrink &= await self._lead_pool()
        for manifest in self._wanted():
            found = live.pop(key_of(manifest), None)
            if found and not may_shrink and found["kind"] == Kind.Deployment.name:
                replicas = max(found["spec"]["replicas"], manifest["spec"]["replicas"])
                manifest["spec"]["replicas"] = replicas
            await self._try(self._ensure(manifest, found))
        for item in live.values():
            if self._is_obsolete(item):
                await self._try(refusal_of(item, self.namespace.delete(item)))
            elif item["kind"] == Kind.Deployment.name and may_shrink:
                await self._try(refusal_of(item, self._scale(item)))
        for item in outdated_receipts(self.objects.of(Kind.ConfigMap), self._state.seals.values()):
            await self._try(refusal_of(item, self.namespace.delete(item)))
        for pod in self.objects.pods if may_shrink else ():
            if pod["metadata"]["name"] in self.plan.desired.evictions:
                await self._try(refusal_of(pod, self.namespace.evict(pod)))
        if self._errors:
            raise self._errors[0]
        return self._refusals

    async def _try(self, write: Awaitable[str | None]) -> None:
        try:
            if why := await write:
                self._refusals.append(why)
        except ClusterError as error:
            self._errors.append(error)

    async def _route(self, live: dict[tuple[str, str], Json]) -> bool:
        """Takes the Services out of `live`. False if any was refused."""
        placed, manifests = self._placed, self.manifests
        if not placed.replicas:
            return True
        services = [manifests.service(placed.selected)]
        if self.plan.summary.status.route:
            selected = placed.split.revision if placed.split else placed.selected
            services.append(manifests.candidate_service(selected))
        if adopted := self.objects.adopted:
            self._refusals.extend(await self._redirect(adopted, services.pop(0)))
        for service in services:
            if why := await self._ensure(service, live.pop(key_of(service), None)):
                self._refusals.append(why)
        if not self._refusals or placed.split is None:  # Taking a share away needs no Service.
            self._refusals.extend(await self._set_weights())
        return not self._refusals

    def _wanted(self) -> list[Json]:
        state, desired, manifests = self._state, self.plan.desired, self.manifests
        wanted = [manifests.seal_job(state.world.revision)] if state.awaits_seal_job else []
        wanted += (
            manifests.guards({it.template_hash for it in state.turn_takers})
            if self._placed.replicas
            else []
        )
        wanted += manifests.drafter_policy() if desired.drafter_replicas else []
        for name in (self._placed.replicas.keys() & desired.records.keys()) - desired.only_scaled:
            own, sealed = manifests.under(desired.records[name]), state.seals[name]
            control = control_of(state, sealed)
            shim = control.has_shim(state, state.revisions[name])
            for kind in control.kinds(sealed):
                pods = self._placed.pods_of_kind(name, speculative=kind)
                wanted.append(own.deployment(name, sealed, pods, speculative=kind, shim=shim))
            if name in desired.drafter_replicas:
                wanted.append(own.drafter(name, sealed, desired.drafter_replicas[name]))
        return wanted

    async def _redirect(self, service: Json, wanted: Json) -> list[str]:
        """Its owner's pods keep the traffic until ours can take all of it."""
        port = self._state.spec.service.port
        if (changed := redirected(service, wanted)) is None:
            return [about(service, f"it has no port {port}; set spec.service.port")]
        if changed == service or not (leads_to_release(service) or self._can_take_over):
            return []
        write = self.namespace.merge(Kind.Service, key_of(service)[1], as_patch(service, changed))
        return [why] if (why := await refusal_of(service, write)) else []

    @property
    def _can_take_over(self) -> bool:
        placed, world = self._placed, self._state.world
        ready = sum(world.serving(it) for it in placed.replicas if placed.selected in (None, it))
        return ready >= world.spec.replicas > 0

    async def _lead_pool(self) -> bool:
        """False while it may still select pods that the Service has left, which must then stay."""
        name = self._state.spec.service.inference_pool
        if not (name and self._placed.replicas):
            return True
        named = Kind.InferencePool.manifest({"name": name})
        try:
            if (pool := await self.namespace.get(Kind.InferencePool, name)) is None:
                self._refusals.append(about(named, "it does not exist in this namespace"))
                return True
            wanted = pools.redirected(pool, self.manifests.service(self._placed.selected))
            if wanted != pool and (
                pools.leads_to(pool, self.manifests.name) or self._can_take_over
            ):
                await self.namespace.replace(wanted)
        except ClusterError as error:
            if error.is_conflict:
                self._errors.append(error)
            else:
                self._refusals.append(about(named, error))
            return False
        return True

    async def _set_weights(self) -> list[str]:
        if (route := self.objects.http_route) is None:
            return []
        percent = self._placed.split.percent if self._placed.split else 0
        is_ours = route["metadata"]["name"] == self._state.spec.service.http_route
        wanted = Backends.of(self.objects.release).split(route, percent if is_ours else None)
        try:
            if wanted != route:
                await self.namespace.replace(wanted)
        except ClusterError as error:
            if error.is_conflict:
                raise
            return [about(route, error)]
        return []

    async def _ensure(self, manifest: Json, live: Json | None) -> str | None:
        kind, name = key_of(manifest)
        if live is None:
            live = await self.namespace.get(Kind[kind], name)
            if live is not None and "deletionTimestamp" in live["metadata"]:
                return None  # It is made again once it has gone.
            if live is not None and not belongs_to(live, self.objects.release):
                return about(manifest, "it exists, and belongs to something else")
        if live is not None:
            if is_up_to_date(live, manifest):
                return None
            if Kind[kind] is Kind.Job:  # A Job's pod cannot be edited.
                return await refusal_of(live, self.namespace.delete(live))
            manifest["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"]
        return await refusal_of(manifest, self.namespace.apply(manifest))

    async def _scale(self, deployment: Json) -> None:
        """Of a revision whose pods must stay as they are."""
        name, kind = label(deployment, REVISION_LABEL), label(deployment, SPECULATIVE_LABEL)
        replicas = self._placed.pods_of_kind(name, speculative=kind == "true")
        if label(deployment, COMPONENT_LABEL) == DRAFTER:
            kept = deployment["spec"]["replicas"] if replicas else 0
            replicas = self.plan.desired.drafter_replicas.get(name, kept)
        if replicas != deployment["spec"]["replicas"]:
            patch = {"spec": {"replicas": replicas}}
            await self.namespace.merge(Kind.Deployment, deployment["metadata"]["name"], patch)

    def _is_obsolete(self, item: Json) -> bool:
        """Of the objects that the plan has no manifest for."""
        state, placed = self._state, self._placed
        revision = label(item, REVISION_LABEL)
        if Kind[item["kind"]] in (Kind.Job, Kind.NetworkPolicy, Kind.PodDisruptionBudget):
            return True
        if Kind[item["kind"]] is Kind.Service:
            return bool(placed.replicas) and not (self._refusals or self._errors)
        if label(item, COMPONENT_LABEL) == RECEIPT:
            return False
        kept = state.revisions.keys() | placed.replicas.keys()
        return revision not in kept or (revision == state.world.revision and is_discarding(state))
