"""Reads a release and what it owns from the API server."""

import asyncio
from dataclasses import dataclass

from specrelease_api.bundle import Bundle
from specrelease_api.names import COMPONENT_LABEL, REVISION_LABEL
from specrelease_api.receipts import Receipt
from specrelease_api.wire import Json
from specrelease_operator.cluster import ApiError, Kind, Namespace
from specrelease_operator.lister import Lister
from specrelease_operator.receipts import kept_receipts, offered_evidence
from specrelease_operator.route import Backends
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
LISTED_KINDS = (Kind.Pod, *OWNED_KINDS)


@dataclass(frozen=True)
class Objects:
    """A release as it is stored, with what it owns and the pods that carry its label."""

    release: Json
    owned: list[Json]
    pods: list[Json]
    evidence: dict[str, Receipt | None]
    http_route: Json | None = None
    route: Route | None = None
    adopted: Json | None = None
    """The Service, where it is someone else's and labelled for this release."""

    def of(self, kind: Kind) -> list[Json]:
        return [item for item in self.owned if item["kind"] == kind.name]

    def deployments_of(self, component: str) -> list[Json]:
        return [it for it in self.of(Kind.Deployment) if label(it, COMPONENT_LABEL) == component]

    def pods_of(self, component: str) -> list[Json]:
        """Without those that have ended: an evicted pod stays listed, with its last state."""
        ours = (pod for pod in self.pods if label(pod, COMPONENT_LABEL) == component)
        return [pod for pod in ours if pod["status"].get("phase") not in ("Failed", "Succeeded")]

    def seals(self) -> dict[str, Bundle]:
        return {
            label(item, REVISION_LABEL): Bundle.model_validate(item["data"]["sealed"])
            for item in self.of(Kind.ControllerRevision)
        }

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
        self._listings: dict[Kind, list[Json]] = {}
        namespace.before_write = self.mark_stale

    def mark_stale(self, kind: Kind) -> None:
        if kind in LISTED_KINDS:
            self.stale.add(kind)

    async def read(self) -> Objects | None:
        """None once the release is gone or going: the garbage collector then drains its pods."""
        if Kind.Job in self.stale:
            self.stale.add(Kind.Pod)  # A Job's answer is in its pod.
        async with asyncio.TaskGroup() as group:
            for kind in tuple(self.stale):
                group.create_task(self._list(kind))
        release = await self._namespace.get(Kind.SpeculativeRelease, self._name)
        if release is None or "deletionTimestamp" in release["metadata"]:
            return None
        listings = self._listings
        return Objects(
            release,
            [item for kind in OWNED_KINDS for item in listings[kind] if is_owned(item, release)],
            listings[Kind.Pod],
            offered_evidence(listings[Kind.ConfigMap]),
            *await self._read_route(release),
            adopted=_adopted(release, listings[Kind.Service]),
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
        except ApiError as error:  # No trouble with a route may keep a rollback from the pods.
            return None, Route(name, f"it cannot be read: {error}", bool(remembered))
        if stored is None:
            return None, Route(name, "it does not exist in this namespace")
        return stored, Backends.of(release).read(stored)


def _adopted(release: Json, labelled: list[Json]) -> Json | None:
    named = (it for it in labelled if it["metadata"]["name"] == Backends.of(release).stable)
    return next((service for service in named if not is_owned(service, release)), None)


def is_owned(item: Json, owner: Json) -> bool:
    references = item["metadata"].get("ownerReferences", [])
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def label(item: Json, key: str) -> str:
    return str(item["metadata"].get("labels", {}).get(key, ""))
