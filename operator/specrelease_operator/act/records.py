"""Stores what must outlast status: latches, seals and receipts. It comes before status does."""

from dataclasses import dataclass

from specrelease_api.names import CONTROL_SUBJECT, RECORD, SEALED_AT
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, Namespace, annotation, is_owned, key_of, refusal_of
from specrelease_operator.decide.plan import Plan
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.seals import read_copy
from specrelease_operator.observe.objects import Objects


@dataclass(frozen=True)
class Records:
    """Each method returns why anything was refused."""

    plan: Plan
    objects: Objects
    manifests: Manifests
    namespace: Namespace

    async def set_latches(self) -> list[str]:
        new = (it for it in self.plan.latches.values() if it not in self.plan.world.latches)
        wanted = [self.manifests.latch(latch) for latch in new]
        return [why for it in wanted if (why := await refusal_of(it, self.namespace.apply(it)))]

    async def lift_latches(self) -> list[str]:
        stored = zip(self.objects.latches, self.plan.world.latches, strict=True)
        lifted = [item for item, latch in stored if latch.key not in self.plan.latches]
        return [why for it in lifted if (why := await refusal_of(it, self.namespace.delete(it)))]

    async def take_back(self) -> list[str]:
        """Becomes the owner of what an earlier release of this name has left behind."""
        left = [it for it in self.objects.owned if not is_owned(it, self.objects.release)]
        owners = {"ownerReferences": self.manifests.owners}
        return [why for it in left if (why := await refusal_of(it, self._amend(it, owners)))]

    async def store_receipts(self) -> list[str]:
        new = (kept for kept in self.plan.receipts if kept not in self.plan.world.receipts)
        wanted = [self.manifests.receipt(*kept) for kept in new]
        return [why for it in wanted if (why := await refusal_of(it, self.namespace.create(it)))]

    async def store_seals(self) -> list[str]:
        live, refusals = {key_of(item): item for item in self.objects.owned}, []
        for name, record in self.plan.records.items():
            sealed, stored = self.plan.seals[name], self.objects.revisions.get(name)
            written = (stored and stored.written) or sealed.to_json()
            if name == self.plan.world.revision:
                written = self.objects.release["spec"]["bundle"]
            copies = self.manifests.seal_copies(sealed, written, record)
            # A new seal counts once it has a ControllerRevision. Replacing that needs the other.
            for copy in copies if stored else reversed(copies):
                if why := await refusal_of(copy, self._store(copy, live.get(key_of(copy)))):
                    refusals.append(why)
                    break
        return refusals

    async def _store(self, copy: Json, live: Json | None) -> None:
        notes = copy["metadata"]["annotations"]
        if live is not None and _holds_the_same_seal(live, copy):
            if any(annotation(live, key) != notes[key] for key in (RECORD, CONTROL_SUBJECT)):
                await self._amend(live, {"annotations": notes})
            return
        if live is not None:  # Its data cannot be changed.
            notes[SEALED_AT] = annotation(live, SEALED_AT) or live["metadata"]["creationTimestamp"]
            await self.namespace.delete(live)
        if Kind[copy["kind"]] is Kind.ConfigMap:
            await self.namespace.create(copy)
        else:  # The API server then spells `data` as it will in every later patch.
            await self.namespace.apply(copy)

    async def _amend(self, live: Json, metadata: Json) -> None:
        version = {"resourceVersion": live["metadata"]["resourceVersion"]}
        kind, name = key_of(live)
        amended = await self.namespace.merge(Kind[kind], name, {"metadata": version | metadata})
        live["metadata"] = amended["metadata"]  # Later writes of this pass need its version.


def _holds_the_same_seal(live: Json, copy: Json) -> bool:
    if live["kind"] == Kind.ControllerRevision.name and not annotation(live, RECORD):
        return False  # As it is spelt, it takes no patch, not even the garbage collector's.
    if live.get("data") == copy["data"]:
        return True
    ours, theirs = read_copy(copy), read_copy(live)
    return ours is not None and theirs is not None and ours.sealed == theirs.sealed
