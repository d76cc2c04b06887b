"""Stores what must outlast status: latches, seals and receipts. It comes before status does."""

from dataclasses import dataclass

from specrelease_api.names import SEALED_AT
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, Namespace, annotation, is_owned, key_of, refusal_of
from specrelease_operator.decide import Plan
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.seals import holds_seal
from specrelease_operator.observe.objects import Objects
from specrelease_operator.world import SealRecord


@dataclass(frozen=True)
class Records:
    """Each method returns why anything was refused."""

    plan: Plan
    objects: Objects
    manifests: Manifests
    namespace: Namespace

    async def set_latches(self) -> list[str]:
        new = (
            it for it in self.plan.state.latches.values() if it not in self.plan.state.world.latches
        )
        wanted = [self.manifests.latch(latch) for latch in new]
        return [why for it in wanted if (why := await refusal_of(it, self.namespace.apply(it)))]

    async def lift_latches(self) -> list[str]:
        stored = zip(self.objects.latches, self.plan.state.world.latches, strict=True)
        lifted = [item for item, latch in stored if latch.key not in self.plan.state.latches]
        return [why for it in lifted if (why := await refusal_of(it, self.namespace.delete(it)))]

    async def reclaim(self) -> list[str]:
        """Becomes the owner of what an earlier release of this name has left behind."""
        left = [it for it in self.objects.owned if not is_owned(it, self.objects.release)]
        owners = {"ownerReferences": self.manifests.owners}
        return [why for it in left if (why := await refusal_of(it, self._amend(it, owners)))]

    async def store_receipts(self) -> list[str]:
        new = (
            kept for kept in self.plan.state.receipts if kept not in self.plan.state.world.receipts
        )
        wanted = [self.manifests.receipt(*kept) for kept in new]
        return [why for it in wanted if (why := await refusal_of(it, self.namespace.create(it)))]

    async def store_seals(self) -> list[str]:
        live, refusals = {key_of(item): item for item in self.objects.owned}, []
        for name, record in self.plan.desired.records.items():
            # A new seal counts once it has a ControllerRevision. Replacing that needs the other.
            kinds = Kind.ConfigMap, Kind.ControllerRevision
            for kind in kinds if name in self.objects.revisions else reversed(kinds):
                copy = kind.manifest({"name": f"{self.manifests.name}-{name}"})
                write = self._store(kind, record, live.get(key_of(copy)))
                if why := await refusal_of(copy, write):
                    refusals.append(why)
                    break
        return refusals

    async def _store(self, kind: Kind, record: SealRecord, live: Json | None) -> None:
        state, name = self.plan.state, record.standing.name
        sealed, notes = state.seals[name], self.manifests.seal_notes(record)
        if live is not None and holds_seal(live, sealed):
            if any(annotation(live, key) != note for key, note in notes.items()):
                await self._amend(live, {"annotations": notes})
            return
        stored = self.objects.revisions.get(name)
        written = (stored and stored.written) or sealed.to_json()
        if name == state.world.revision:
            written = self.objects.release["spec"]["bundle"]
        copy = self.manifests.seal_copy(kind, sealed, written, record)
        notes = copy["metadata"]["annotations"]
        if live is not None:  # Its data cannot be changed.
            notes[SEALED_AT] = annotation(live, SEALED_AT) or live["metadata"]["creationTimestamp"]
            await self.namespace.delete(live)
        if kind is Kind.ConfigMap:
            await self.namespace.create(copy)
        else:  # The API server then spells `data` as it will in every later patch.
            await self.namespace.apply(copy)

    async def _amend(self, live: Json, metadata: Json) -> None:
        version = {"resourceVersion": live["metadata"]["resourceVersion"]}
        kind, name = key_of(live)
        amended = await self.namespace.merge(Kind[kind], name, {"metadata": version | metadata})
        live["metadata"] = amended["metadata"]  # Later writes of this pass need its version.
