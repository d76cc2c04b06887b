"""A release as the cluster has it now."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from typing import Self

from aiohttp import ClientError
from pydantic import ValidationError

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.findings import StageReport
from specrelease_api.names import RELEASE_LABEL, REVISION_LABEL
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import revision_in
from specrelease_api.status import ReleaseStatus, Revision
from specrelease_api.wire import Json
from specrelease_cli.connection import names_in, on_cluster
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.disables import Disable, disables_of
from specrelease_cli.place import Place
from specrelease_operator.cluster import ClusterError, Kind, Namespace, is_owned, label

_NAMES_OFFERED = 8


@dataclass(frozen=True)
class Snapshot:
    namespace: str
    name: str
    release: Json | None
    """None once it is deleted, which its DisableEvents outlive."""
    status: ReleaseStatus = field(default_factory=ReleaseStatus)
    parts: dict[Kind, list[Json]] = field(default_factory=dict)
    flags: str = ""
    """What a suggested command needs, to reach the same cluster."""

    @classmethod
    async def read(cls, cluster: Namespace, name: str, *kinds: Kind, flags: str = "") -> Self:
        release = await cluster.get(Kind.SpeculativeRelease, name)
        listings = (cluster.find(kind, f"{RELEASE_LABEL}={name}") for kind in kinds)
        parts = dict(zip(kinds, await asyncio.gather(*listings), strict=True))
        if release is None and not parts.get(Kind.DisableEvent):
            raise CliError(await _not_found(cluster, name))
        try:
            status = ReleaseStatus.model_validate(release["status"] if release else {})
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise CliError(
                f"cannot read status.{where}; is the operator newer than this?"
            ) from None
        return cls(cluster.name, name, release, status, parts, flags)

    async def again(self, cluster: Namespace) -> Self | None:
        """None while the API server is away, which must not end a wait."""
        try:
            return await self.read(cluster, self.name, *self.parts, flags=self.flags)
        except ClusterError as error:
            if error.status < HTTPStatus.TOO_MANY_REQUESTS:
                raise
        except (ClientError, TimeoutError):
            pass
        return None

    @property
    def stored(self) -> Json:
        if self.release is None:
            raise CliError(f"{self.name} is deleted; why and history still read its DisableEvents")
        return self.release

    @property
    def spec(self) -> ReleaseSpec:
        """Without the fields that only a newer operator knows."""
        return ReleaseSpec.model_validate(self.stored["spec"], extra="ignore")

    @property
    def current(self) -> Revision | None:
        """The revision in `spec`, once the operator has seen it."""
        if self.release is None:
            return None
        return self.status.revision(self.in_spec)

    @property
    def in_spec(self) -> str:
        """The name of its revision."""
        return revision_in(self.stored["spec"], self.status.revisions).name

    @property
    def running_stage(self) -> StageReport | None:
        status = self.status
        ended = {it.stage.name for it in status.reports if it.attempt == status.attempt}
        entered = status.progress.stages if status.progress else ()
        return entered[-1] if entered and entered[-1].name not in ended else None

    @property
    def is_observed(self) -> bool:
        return bool(self.status.observed_generation == self.stored["metadata"]["generation"])

    @property
    def is_serving(self) -> bool | None:
        """None where the operator does not say."""
        return self.status.is_true("Ready")

    @cached_property
    def disables(self) -> list[Disable]:
        """Oldest first, with the events that the operator has yet to write."""
        stored = self.parts.get(Kind.DisableEvent, [])
        written = [DisableEventSpec.model_validate(item["spec"]) for item in stored]
        waiting = [it for it in self.status.unwritten_events if it not in written]
        return disables_of(written + waiting, self.status)

    @property
    def seals(self) -> dict[str, Json]:
        """Each ControllerRevision, by the name of its revision."""
        items = self.parts.get(Kind.ControllerRevision, [])
        ours = (it for it in items if self.release and is_owned(it, self.release))
        return {label(it, REVISION_LABEL): it for it in ours}

    def role_of(self, revision: str) -> str:
        status = self.status
        roles = {"stable": status.stable, "candidate": status.candidate, "prior": status.prior}
        return next((role for role, it in roles.items() if it and it.revision == revision), "old")

    def command(self, verb: str, *flags: str) -> str:
        return self.kubectl(f"specrelease {verb}", *flags)

    def kubectl(self, verb: str, *flags: str) -> str:
        words = "kubectl", verb, self.name, "-n", self.namespace, self.flags, *flags
        return " ".join(filter(None, words))


def read_snapshot(place: Place, name: str, *kinds: Kind) -> Snapshot:
    return on_cluster(place, lambda it: Snapshot.read(it, name, *kinds, flags=place.flags))


async def _not_found(cluster: Namespace, name: str) -> str:
    message = f"namespace {cluster.name} has no release {name}"
    with suppress(ClusterError):
        if others := (await names_in(cluster))[:_NAMES_OFFERED]:
            return f"{message}; it has {', '.join(others)}"
    return f"{message}; kubectl get specrel -A lists them all"
