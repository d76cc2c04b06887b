"""Brings Services, Deployments and the rest in line with a plan. No failure blocks the others."""

from collections.abc import Awaitable
from dataclasses import dataclass, field, replace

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
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.receipts import RECEIPT, outdated_receipts
from specrelease_operator.manifests.workloads import WORKLOADS
from specrelease_operator.observe.objects import Objects, belongs_to
from specrelease_operator.traffic import PROVIDERS
from specrelease_operator.traffic.interface import Course, Led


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
        live = {key_of(item): item for item in self.objects.owned}
        # Traffic comes first, so that no Service selects a pod by accident or loses its last one.
        may_shrink = not self._placed.replicas or await self._lead_traffic(live)
        for manifest in self._wanted():
            found = live.pop(key_of(manifest), None)
            if found and found["kind"] in WORKLOADS:
                size = self._size(found, manifest["spec"]["replicas"], may_shrink=may_shrink)
                manifest["spec"]["replicas"] = size
            await self._try(self._ensure(manifest, found))
        for item in live.values():
            if self._is_obsolete(item):
                await self._try(refusal_of(item, self.namespace.delete(item)))
            elif item["kind"] in WORKLOADS and may_shrink:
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

    async def _lead_traffic(self, live: dict[tuple[str, str], Json]) -> bool:
        """Takes the Services out of `live`. False while pods that traffic has left must stay."""
        placed, world, manifests = self._placed, self._state.world, self.manifests
        candidate = placed.split.revision if placed.split else placed.selected
        ready = sum(world.serving(it) for it in placed.replicas if placed.selected in (None, it))
        is_routed = self.plan.summary.status.route is not None
        is_moving = (placed.selected, placed.split) != (world.selected, world.split)
        course = Course(
            self.namespace,
            self.objects.release,
            world.spec.service,
            service=manifests.service(placed.selected),
            candidate=manifests.candidate_service(candidate) if is_routed else None,
            percent=placed.split.percent if placed.split else 0,
            can_take_over=ready >= world.spec.replicas > 0,
            is_moving=world.has_service and is_moving,
            adopted=self.objects.adopted,
            http_route=self.objects.http_route,
            ensure=lambda manifest: self._ensure(manifest, live.pop(key_of(manifest), None)),
        )
        may_shrink = True
        for provider in PROVIDERS:
            try:
                is_blocked = bool(self._refusals or self._errors)
                led = await provider.lead(replace(course, is_blocked=is_blocked))
            except ClusterError as error:
                self._errors.append(error)
                led = Led(holds_pods=True)
            self._refusals.extend(led.refusals)
            may_shrink &= not led.holds_pods
        return may_shrink

    def _wanted(self) -> list[Json]:
        state, desired, manifests = self._state, self.plan.desired, self.manifests
        wanted = [manifests.seal_job(state.world.revision)] if state.awaits_seal_job else []
        if self._placed.replicas:
            names = {it.name for it in state.turn_takers}
            resting = [it for it in self.objects.pods if it["metadata"]["name"] in names]
            running = (it for name, it in state.seals.items() if self._placed.replicas.get(name))
            wanted += manifests.guards(running, resting)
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

    def _size(self, stored: Json, wanted: int, *, may_shrink: bool) -> int:
        if not may_shrink:
            return max(int(stored["spec"]["replicas"]), wanted)
        return WORKLOADS[stored["kind"]].least_size(stored, self.objects.pods, wanted)

    async def _scale(self, deployment: Json) -> None:
        """Of a revision whose pods must stay as they are."""
        name, kind = label(deployment, REVISION_LABEL), label(deployment, SPECULATIVE_LABEL)
        replicas = self._placed.pods_of_kind(name, speculative=kind == "true")
        if label(deployment, COMPONENT_LABEL) == DRAFTER:
            kept = deployment["spec"]["replicas"] if replicas else 0
            replicas = self.plan.desired.drafter_replicas.get(name, kept)
        replicas = self._size(deployment, replicas, may_shrink=True)
        if replicas != deployment["spec"]["replicas"]:
            patch = {"spec": {"replicas": replicas}}
            await self.namespace.merge(Kind[deployment["kind"]], key_of(deployment)[1], patch)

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
