"""Reads a release and what it owns from the API server."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from http import HTTPStatus
from itertools import starmap

from specrelease_api.bundle import Bundle
from specrelease_api.names import COMPONENT_LABEL, MANIFEST_DIGEST, RELEASE_LABEL, RUNTIME_CONTAINER
from specrelease_api.receipts import Receipt
from specrelease_api.wire import Json
from specrelease_operator.cluster import ClusterError, Kind, Namespace, annotation, is_owned, label
from specrelease_operator.cluster.conditions import waits_unexplained
from specrelease_operator.manifests.owned import service_names
from specrelease_operator.manifests.receipts import kept_receipts, offered_evidence
from specrelease_operator.manifests.sealing_job import ending_of
from specrelease_operator.manifests.seals import SEAL, StoredRevision, read_revisions
from specrelease_operator.manifests.workloads import WORKLOADS
from specrelease_operator.manifests.workloads.leader_worker_set import set_of
from specrelease_operator.observe.complaints import Complaints
from specrelease_operator.observe.lister import Lister
from specrelease_operator.observe.mirror import Mirror
from specrelease_operator.traffic import http_route as routes
from specrelease_operator.world import Route

OWNED_KINDS = (
    Kind.ConfigMap,
    Kind.ControllerRevision,
    Kind.Deployment,
    Kind.Job,
    Kind.NetworkPolicy,
    Kind.PodDisruptionBudget,
    Kind.Service,
)
LISTED_KINDS = (Kind.Pod, Kind.Latch, *OWNED_KINDS)


@dataclass(frozen=True)
class Objects:
    """A release as it is stored, with what is its own and the pods that carry its label."""

    release: Json
    owned: list[Json]
    """Also what an earlier release of the same name has left behind."""
    pods: list[Json]
    evidence: dict[str, Receipt | None]
    http_route: Json | None = None
    route: Route | None = None
    adopted: Json | None = None
    """The Service, where it is someone else's and labelled for this release."""
    latches: Sequence[Json] = ()
    complaints: Mapping[str, str] = field(default_factory=dict)
    """By the name of what waits."""
    checked_receipts: set[int] = field(default_factory=set)

    @property
    def is_going(self) -> bool:
        return "deletionTimestamp" in self.release["metadata"]

    def of(self, kind: Kind) -> list[Json]:
        return [item for item in self.owned if item["kind"] == kind.name]

    def workloads_of(self, component: str) -> list[Json]:
        every = (it for it in self.owned if it["kind"] in WORKLOADS)
        return [it for it in every if label(it, COMPONENT_LABEL) == component]

    @property
    def spans_nodes(self) -> bool:
        has_groups = any(it.runtime.topology.nodes for it in self.seals().values())
        return has_groups or any(map(set_of, self.pods))

    def pods_of(self, component: str) -> list[Json]:
        """Without those that have ended: an evicted pod stays listed, with its last state."""
        ours = (pod for pod in self.pods if label(pod, COMPONENT_LABEL) == component)
        return [pod for pod in ours if not _has_ended(pod)]

    def waiting(self) -> list[tuple[str, Json]]:
        """What has not started, and does not say why."""
        jobs = [it for it in self.of(Kind.Job) if not any(is_owned(pod, it) for pod in self.pods)]
        pods = [it for it in self.pods if waits_unexplained(it)]
        sets = ((WORKLOADS[it["kind"]], it) for it in self.workloads_of(RUNTIME_CONTAINER))
        short = [(name, it) for kind, it in sets for name in kind.awaited(it, self.pods)]
        return short + [(it["metadata"]["name"], it) for it in (*jobs, *pods)]

    def seals(self) -> dict[str, Bundle]:
        return {name: stored.sealed for name, stored in self.revisions.items()}

    @cached_property
    def revisions(self) -> dict[str, StoredRevision]:
        copies = (*self.of(Kind.ControllerRevision), *self.of(Kind.ConfigMap))
        return read_revisions(it for it in copies if label(it, COMPONENT_LABEL) == SEAL)

    def receipts(self) -> tuple[tuple[str, Receipt], ...]:
        name = self.release["metadata"]["name"]
        return kept_receipts(name, self.of(Kind.ConfigMap), self.checked_receipts)


class Reader:
    """The release is read afresh each time. What it owns is listed once, and then watched.

    An answer to our own write is taken in, and an object whose write had none is read again. So
    nothing older than that write is ever seen.
    """

    def __init__(self, namespace: Namespace, name: str, lister: Lister) -> None:
        self.unlisted = set(LISTED_KINDS)
        self.has_news = False
        self._namespace = namespace
        self._name = name
        self._lister = lister
        self._complaints = Complaints(namespace)
        self._mirrors = {kind: Mirror() for kind in LISTED_KINDS}
        self._in_doubt: set[tuple[Kind, str]] = set()
        self._checked_receipts: set[int] = set()
        namespace.after_write = self._written

    def hear(self, kind: Kind, item: Json, *, is_gone: bool = False) -> None:
        mirror, metadata = self._mirrors[kind], item["metadata"]
        if is_gone or label(item, RELEASE_LABEL) != self._name:
            self.has_news |= mirror.drop(metadata["name"], int(metadata["resourceVersion"]))
            return
        self.has_news |= mirror.take(kind.manifest(**item))
        if kind is Kind.Job and ending_of(item):
            # Its answer is in its pod, of which another watch tells.
            own = [pod for pod in self._mirrors[Kind.Pod].items if is_owned(pod, item)]
            if not own or not all(map(_has_ended, own)):
                self.unlisted.add(Kind.Pod)

    async def catch_up(self) -> None:
        """Whatever fails, all else is read."""
        reads = [*map(self._list, self.unlisted), *starmap(self._read_again, self._in_doubt)]
        for error in await asyncio.gather(*reads, return_exceptions=True):
            if error is not None:
                raise error

    async def read(self) -> Objects | None:
        """None once the release is gone."""
        await self.catch_up()
        if (release := await self._namespace.get(Kind.SpeculativeRelease, self._name)) is None:
            return None
        http_route, route = await routes.read(self._namespace, release)
        while Kind.Pod in self.unlisted:
            await self._list(Kind.Pod)
        known, self.has_news = self.last_known(release), False
        adopted = _adopted(release, self._mirrors[Kind.Service].items)
        if known.spans_nodes:
            known = replace(known, owned=known.owned + await self._read_groups(release))
        complaints = await self._complaints.about(known.waiting())
        return replace(
            known, http_route=http_route, route=route, adopted=adopted, complaints=complaints
        )

    async def _read_groups(self, release: Json) -> list[Json]:
        """They are not watched, since their CRD may come later or never. Their pods are."""
        kind, ours = Kind.LeaderWorkerSet, f"{RELEASE_LABEL}={self._name}"
        try:
            found = await self._namespace.find(kind, ours)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return []
        return [it for it in found.items if belongs_to(it, release)]

    def last_known(self, release: Json) -> Objects:
        listings = {kind: mirror.items for kind, mirror in self._mirrors.items()}
        return Objects(
            release,
            [item for kind in OWNED_KINDS for item in listings[kind] if belongs_to(item, release)],
            listings[Kind.Pod],
            offered_evidence(listings[Kind.ConfigMap]),
            latches=listings[Kind.Latch],
            checked_receipts=self._checked_receipts,
        )

    def _written(self, kind: Kind, name: str, stored: Json | None) -> None:
        if kind not in LISTED_KINDS:
            return
        if stored is None:
            self._in_doubt.add((kind, name))
        else:
            self.hear(kind, stored)

    async def _list(self, kind: Kind) -> None:
        self.unlisted.discard(kind)  # First, so that a call for another is not lost.
        try:
            self._mirrors[kind].take_list(
                *await self._lister.find(self._namespace, kind, self._name)
            )
        except BaseException:
            self.unlisted.add(kind)
            raise
        if kind is Kind.Job and any(map(ending_of, self._mirrors[kind].items)):
            self.unlisted.add(Kind.Pod)

    async def _read_again(self, kind: Kind, name: str) -> None:
        """As a list, which dates an absence too."""
        items, version = await self._namespace.find(kind, RELEASE_LABEL, f"metadata.name={name}")
        if items:
            self.hear(kind, items[0])
        else:
            self._mirrors[kind].drop(name, version)
        self._in_doubt.discard((kind, name))


def _has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


def _adopted(release: Json, labelled: list[Json]) -> Json | None:
    named = (it for it in labelled if it["metadata"]["name"] == service_names(release)[0])
    return next((service for service in named if not belongs_to(service, release)), None)


def belongs_to(item: Json, release: Json) -> bool:
    """Also if it was made for a release of this name, and nothing else has claimed it since."""
    if is_owned(item, release):
        return True
    name, owners = release["metadata"]["name"], item["metadata"].get("ownerReferences", [])
    namesake = Kind.SpeculativeRelease.name, name
    is_free = all((owner["kind"], owner["name"]) == namesake for owner in owners)
    was_ours = label(item, RELEASE_LABEL) == name and annotation(item, MANIFEST_DIGEST)
    return bool(is_free and was_ours and "deletionTimestamp" not in item["metadata"])
