"""Reads a release and what it owns from the API server."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from specrelease_api.bundle import Bundle
from specrelease_api.names import COMPONENT_LABEL, MANIFEST_DIGEST, RELEASE_LABEL
from specrelease_api.receipts import Receipt
from specrelease_api.wire import Json
from specrelease_operator.cluster import ClusterError, Kind, Namespace, annotation, is_owned, label
from specrelease_operator.cluster.conditions import waits_unexplained
from specrelease_operator.manifests.receipts import kept_receipts, offered_evidence
from specrelease_operator.manifests.route import Backends
from specrelease_operator.manifests.seals import SEAL, StoredRevision, read_revisions
from specrelease_operator.observe.complaints import Complaints
from specrelease_operator.observe.lister import Lister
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

    @property
    def is_going(self) -> bool:
        return "deletionTimestamp" in self.release["metadata"]

    def of(self, kind: Kind) -> list[Json]:
        return [item for item in self.owned if item["kind"] == kind.name]

    def deployments_of(self, component: str) -> list[Json]:
        return [it for it in self.of(Kind.Deployment) if label(it, COMPONENT_LABEL) == component]

    def pods_of(self, component: str) -> list[Json]:
        """Without those that have ended: an evicted pod stays listed, with its last state."""
        ours = (pod for pod in self.pods if label(pod, COMPONENT_LABEL) == component)
        return [pod for pod in ours if pod["status"].get("phase") not in ("Failed", "Succeeded")]

    def waiting(self) -> list[tuple[str, Json]]:
        """What has not started, and does not say why."""
        jobs = [it for it in self.of(Kind.Job) if not any(is_owned(pod, it) for pod in self.pods)]
        pods = [it for it in self.pods if waits_unexplained(it)]
        return [(it["metadata"]["name"], it) for it in (*jobs, *pods)]

    def seals(self) -> dict[str, Bundle]:
        return {name: stored.sealed for name, stored in self.revisions.items()}

    @cached_property
    def revisions(self) -> dict[str, StoredRevision]:
        copies = (*self.of(Kind.ControllerRevision), *self.of(Kind.ConfigMap))
        return read_revisions(it for it in copies if label(it, COMPONENT_LABEL) == SEAL)

    def receipts(self) -> tuple[tuple[str, Receipt], ...]:
        return kept_receipts(self.release["metadata"]["name"], self.of(Kind.ConfigMap))


class Reader:
    """The release is read afresh each time, and a kind is listed again once it is stale.

    Our own write makes its kind stale before it is sent, so nothing older than it is ever seen.
    """

    def __init__(self, namespace: Namespace, name: str, lister: Lister) -> None:
        self.stale = set(LISTED_KINDS)
        self._namespace = namespace
        self._name = name
        self._lister = lister
        self._complaints = Complaints(namespace)
        self._listings: dict[Kind, list[Json]] = {kind: [] for kind in LISTED_KINDS}
        namespace.before_write = self.mark_stale

    def mark_stale(self, kind: Kind) -> None:
        if kind in LISTED_KINDS:
            self.stale.add(kind)

    async def read(self) -> Objects | None:
        """None once the release is gone. Whatever fails, all else is listed."""
        if Kind.Job in self.stale:
            self.stale.add(Kind.Pod)  # A Job's answer is in its pod.
        lists = [self._list(kind) for kind in tuple(self.stale)]
        for error in await asyncio.gather(*lists, return_exceptions=True):
            if error is not None:
                raise error
        if (release := await self._namespace.get(Kind.SpeculativeRelease, self._name)) is None:
            return None
        http_route, route = await self._read_route(release)
        adopted = _adopted(release, self._listings[Kind.Service])
        known = self.last_known(release)
        complaints = await self._complaints.about(known.waiting())
        return replace(
            known, http_route=http_route, route=route, adopted=adopted, complaints=complaints
        )

    def last_known(self, release: Json) -> Objects:
        """From the latest list of each kind that has succeeded."""
        listings = self._listings
        return Objects(
            release,
            [item for kind in OWNED_KINDS for item in listings[kind] if belongs_to(item, release)],
            listings[Kind.Pod],
            offered_evidence(listings[Kind.ConfigMap]),
            latches=listings[Kind.Latch],
        )

    async def _list(self, kind: Kind) -> None:
        self.stale.discard(kind)  # First, so that a change in the meantime is not lost.
        try:
            self._listings[kind] = await self._lister.find(self._namespace, kind, self._name)
        except BaseException:
            self.stale.add(kind)
            raise

    async def _read_route(self, release: Json) -> tuple[Json | None, Route | None]:
        """The route in status comes first: one that `spec` has left is handed back first."""
        remembered = release.get("status", {}).get("route", {}).get("name")
        if not (name := remembered or release["spec"].get("service", {}).get("httpRoute")):
            return None, None
        try:
            stored = await self._namespace.get(Kind.HTTPRoute, name)
        except ClusterError as error:  # No trouble with a route may keep a rollback from the pods.
            return None, Route(name, f"it cannot be read: {error}", bool(remembered))
        if stored is None:
            return None, Route(name, "it does not exist in this namespace")
        return stored, Backends.of(release).read(stored)


def _adopted(release: Json, labelled: list[Json]) -> Json | None:
    named = (it for it in labelled if it["metadata"]["name"] == Backends.of(release).stable)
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
