"""A release as the cluster has it now."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from typing import Self

from pydantic import ValidationError

from specrelease_api.bundle import Bundle
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.findings import StageReport
from specrelease_api.log_entry import LogEntrySpec
from specrelease_api.names import RECORD, RELEASE_LABEL, REVISION_LABEL
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import describe, revision_in, revisions_named
from specrelease_api.status import ReleaseStatus, Revision
from specrelease_api.wire import Json
from specrelease_cli.connection import names_in, on_cluster
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.disables import Disable, disables_of
from specrelease_cli.place import Place
from specrelease_operator.cluster import (
    CALL_ERRORS,
    ClusterError,
    Kind,
    Namespace,
    annotation,
    is_owned,
    label,
)

ANSWER_SECONDS = 20  # Long enough for another replica of the operator to take over.
_POLL_SECONDS = (0.2, 2)
_NAMES_OFFERED = 8
_IN_BRIEF = {
    "phase",
    "state",
    "stage",
    "attempt",
    "releaseId",
    "message",
    "serving",
    "heldBy",
    "saved",
}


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
        found = zip(kinds, await asyncio.gather(*listings), strict=True)
        parts = {kind: listing.items for kind, listing in found}
        if release is None and not (parts.get(Kind.DisableEvent) or parts.get(Kind.LogEntry)):
            raise CliError(await _not_found(cluster, name))
        return cls(cluster.name, name, release, _status_of(release), parts, flags)

    async def again(self, cluster: Namespace) -> Self | None:
        """None while the API server is away, which must not end a wait."""
        try:
            return await self.read(cluster, self.name, *self.parts, flags=self.flags)
        except CALL_ERRORS as error:
            if not is_passing(error):
                raise
        return None

    async def follow(self, cluster: Namespace, seconds: float) -> AsyncIterator[Self]:
        deadline, (pause, longest) = time.monotonic() + seconds, _POLL_SECONDS
        while True:
            if snapshot := await self.again(cluster):
                yield snapshot
            if (left := deadline - time.monotonic()) <= 0:
                return
            await asyncio.sleep(min(pause, left))
            pause = min(1.1 * pause, longest)

    @property
    def stored(self) -> Json:
        if self.release is None:
            raise CliError(f"{self.name} is deleted; why and history still read its log")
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

    @property
    def standing(self) -> str:
        status = self.status
        if not self.is_observed:
            return "the operator has not seen the latest spec"
        return f"{status.phase}{f' at {status.state}' if status.state else ''}: {status.message}"

    @property
    def in_brief(self) -> Json:
        status = {key: it for key, it in self.status.to_json().items() if key in _IN_BRIEF}
        return {"namespace": self.namespace, "name": self.name} | status

    @property
    def log(self) -> list[LogEntrySpec]:
        """With the entries that the operator has yet to write, and without the disables."""
        stored = self.parts.get(Kind.LogEntry, [])
        written = [LogEntrySpec.model_validate(item["spec"]) for item in stored]
        return written + [it for it in self.status.ledger.unwritten if it not in written]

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

    def bundle_of(self, revision: str) -> str | None:
        """In words."""
        if seal := self.seals.get(revision):
            return describe(Bundle.model_validate(seal["data"]["sealed"], extra="ignore"))
        is_current = self.current is not None and self.current.name == revision
        return describe(self.spec.bundle) if is_current else None

    def written_as(self, revision: str) -> Json | None:
        """The `bundle` and `template` that make it the revision in `spec`, if it was sealed."""
        if (seal := self.seals.get(revision)) is None:
            return None
        # One with no record runs the template in `spec`.
        record = json.loads(annotation(seal, RECORD) or "null") or self.stored["spec"]
        template = {"template": record["template"]} if record.get("template") else {}
        return {"bundle": seal["data"]["bundle"]} | template

    def revision_named(self, which: str) -> str:
        """By role, or by the start of its name or its release ID."""
        revisions = self.status.revisions
        found = [it for it in revisions if which == self.role_of(it.name)]
        if len(found := found or revisions_named(which, revisions)) != 1:
            known = ", ".join(f"{it.name} ({self.role_of(it.name)})" for it in revisions)
            raise CliError(f"{which} does not name one revision of {self.name}, which has {known}")
        return found[0].name

    def is_same_revision(self, other: Self) -> bool:
        return revision_in(self.stored["spec"], ()) == revision_in(other.stored["spec"], ())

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


async def snapshots_in(cluster: Namespace) -> list[Snapshot]:
    return [
        Snapshot(it["metadata"]["namespace"], it["metadata"]["name"], it, _status_of(it))
        async for it in cluster.each(Kind.SpeculativeRelease)
    ]


def is_passing(error: Exception) -> bool:
    return not isinstance(error, ClusterError) or error.status >= HTTPStatus.TOO_MANY_REQUESTS


def _status_of(release: Json | None) -> ReleaseStatus:
    try:
        return ReleaseStatus.model_validate(release["status"] if release else {})
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise CliError(f"cannot read status.{where}; is the operator newer than this?") from None


async def _not_found(cluster: Namespace, name: str) -> str:
    message = f"namespace {cluster.name} has no release {name}"
    with suppress(ClusterError):
        if others := (await names_in(cluster))[:_NAMES_OFFERED]:
            return f"{message}; it has {', '.join(others)}"
    return f"{message}; kubectl get specrel -A lists them all"
