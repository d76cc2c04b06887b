"""One loop for each release: observe, decide, act, and sleep until woken."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp
from kubernetes.aio.client import ApiClient
from pydantic import ValidationError

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Trigger
from specrelease_api.logs import log_release, own_log_fields
from specrelease_api.status import Condition, ReleaseStatus
from specrelease_api.wire import Json
from specrelease_operator.act import Actor
from specrelease_operator.cluster import ApiError, Kind, Namespace
from specrelease_operator.decide import decide
from specrelease_operator.lease import LeadershipLost, Lease
from specrelease_operator.links import Links
from specrelease_operator.lister import Lister
from specrelease_operator.manifests import Manifests
from specrelease_operator.metrics import RECONCILE_SECONDS, RECONCILES, RELEASES
from specrelease_operator.objects import LISTED_KINDS, Objects, Reader
from specrelease_operator.observe import control_addresses, observe
from specrelease_operator.prometheus import Readings
from specrelease_operator.settings import Settings
from specrelease_operator.tokens import ControlKey
from specrelease_operator.webhook import Webhook
from specrelease_operator.world import World

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_IDLE_TICK_SECONDS = 5  # Well within the life of a canary's grant.
_ROUTE_SECONDS = 60  # A route is the one thing that is not watched.
_RESYNC_SECONDS = (300, 600)
_RESYNC_STEP_SECONDS = 15  # Those that fall in one step share their requests.
_CONFLICT_SECONDS = 0.05
_GATHER_SECONDS = 0.1  # One change of a Deployment comes as a burst of events.
_LONGEST_BACKOFF_SECONDS = 10
_OWN_NAMESPACE = (
    "a release cannot run in the operator's namespace, where its pods could take the operator's "
    "credentials"
)


@dataclass
class Reconcilers:
    client: ApiClient
    session: aiohttp.ClientSession
    lease: Lease
    key: ControlKey
    settings: Settings
    webhook: Webhook
    lister: Lister = field(default_factory=Lister)
    running: dict[tuple[str, str], "Reconciler"] = field(default_factory=dict)

    def wake(self, namespace: str, name: str, changed: Kind | None = None) -> None:
        key = (namespace, name)
        if key not in self.running or self.running[key].task.done():
            self.running[key] = Reconciler(self, Namespace(self.client, namespace), name)
        reconciler = self.running[key]
        if changed is None:
            reconciler.woken.set()
            return
        reconciler.reader.mark_stale(changed)
        asyncio.get_running_loop().call_later(_GATHER_SECONDS, reconciler.look_if_stale)


class Reconciler:
    def __init__(self, shared: Reconcilers, namespace: Namespace, name: str) -> None:
        self._shared = shared
        self._namespace = namespace
        self._key = namespace.name, name
        self._links: Links | None = None
        self._refusals: tuple[str, ...] = ()
        self._tick = _TICK_SECONDS
        self._resync_at = 0.0
        self.reader = Reader(namespace, name, shared.lister)
        self.woken = asyncio.Event()
        self._readings = Readings(shared.settings.prometheus, namespace.name, self.woken.set)
        self.task = asyncio.create_task(self._run())

    def look_if_stale(self) -> None:
        if self.reader.stale:
            self.woken.set()

    async def _run(self) -> None:
        own_log_fields(namespace=self._key[0], release=self._key[1])
        backoff = 0.0
        try:
            while True:
                self.woken.clear()
                try:
                    with RECONCILE_SECONDS.time():
                        objects = await self._read()
                        if objects is None and not self.woken.is_set():
                            return
                        pause = await self._reconcile(objects) if objects else 0
                    backoff = 0
                    RECONCILES.labels("done").inc()
                except Exception as error:  # One release's trouble must not stop the others.
                    backoff = min(2 * backoff or _CONFLICT_SECONDS, _LONGEST_BACKOFF_SECONDS)
                    pause = backoff
                    _count_failure(error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.woken.wait(), pause)
        finally:
            self._readings.follow({})
            if self._links is not None:
                self._links.follow({})
            RELEASES.forget(self._key)
            del self._shared.running[self._key]

    async def _read(self) -> Objects | None:
        """Now and then all is read again, in case a watch has missed something."""
        if time.monotonic() >= self._resync_at:
            due = time.monotonic() + random.uniform(*_RESYNC_SECONDS)
            self._resync_at = due - due % _RESYNC_STEP_SECONDS
            self.reader.stale.update(LISTED_KINDS)
        return await self.reader.read()

    async def _reconcile(self, objects: Objects) -> float:
        """Returns the seconds until the next look."""
        shared = self._shared
        until_resync = self._resync_at - time.monotonic()
        if self._namespace.name == shared.settings.namespace:
            await self._stall(objects.release, "OperatorNamespace", _OWN_NAMESPACE)
            return until_resync
        links = self._links_for(objects)
        try:
            world = observe(objects, links, self._readings.latest, self._refusals)
        except ValidationError as error:
            await self._stall(objects.release, "Unreadable", _unreadable(error))
            return until_resync
        manifests = Manifests(objects.release, world.spec, links.token, shared.settings)

        def actor_for(world: World) -> Actor:
            plan = decide(world, datetime.now(UTC))
            log_release(plan.status.release_id, plan.failure_epoch)
            return Actor(plan, objects, manifests, self._namespace, links, shared.lease, self._tell)

        actor = actor_for(world)
        if unstored := await actor.begin():
            actor = actor_for(world.with_no_news_to_store(unstored))
        self._refusals = (*unstored, *await actor.finish())
        RELEASES.observe(self._key, actor.plan.status, wants_pods=world.spec.replicas > 0)
        self._readings.follow(actor.plan.queries)
        links.forget_other_trials(actor.plan.trial)

        changed = actor.plan.status != world.status or self._refusals != world.refusals
        self._tick = _TICK_SECONDS if changed else min(2 * self._tick, _IDLE_TICK_SECONDS)
        if changed or not actor.plan.settled:
            return self._tick
        return min(until_resync, _ROUTE_SECONDS) if world.route else until_resync

    async def _stall(self, release: Json, reason: str, message: str) -> None:
        status, generation = release["status"], release["metadata"]["generation"]
        stalled = Condition(
            type="Stalled",
            status="True",
            reason=reason,
            message=message,
            observed_generation=generation,
            last_transition_time=datetime.now(UTC),
        )
        RELEASES.observe(self._key, ReleaseStatus(conditions=(stalled,)))
        if (status.get("message"), status["observedGeneration"]) == (message, generation):
            return
        status = status | {
            "message": message,
            "observedGeneration": generation,
            "conditions": [stalled.to_json()],
        }
        await self._namespace.replace(release | {"status": status}, "status")

    def _links_for(self, objects: Objects) -> Links:
        token = self._shared.key.token_for(objects.release["metadata"]["uid"])
        if self._links is None or self._links.token != token:
            if self._links is not None:  # The release was deleted and made again.
                self._links.follow({})
                RELEASES.forget(self._key)
            self._links = Links(self._shared.session, token, self.woken.set)
        self._links.follow(control_addresses(objects))
        return self._links

    def _tell(self, event: DisableEventSpec) -> None:
        """Of a disable, once. Readiness is none: it tells of what already ran at K=0."""
        if event.trigger is not Trigger.READINESS and RELEASES.mark(self._key, event):
            fields = {"releaseId": event.release_id, "failureEpoch": event.failure_epoch}
            whose = {"fields": fields | {"scope": event.scope, "pod": event.pod}}
            log.warning("disabled for %s: %s", event.reason_code, event.message, extra=whose)
            self._shared.webhook.offer(self._key, event)


def _count_failure(error: Exception) -> None:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, LeadershipLost) or (isinstance(error, ApiError) and error.is_conflict):
        RECONCILES.labels("conflict").inc()
        return
    RECONCILES.labels("failed").inc()
    is_outage = isinstance(error, ApiError) and error.is_outage
    if is_outage or isinstance(error, aiohttp.ClientError | TimeoutError):
        log.warning("cannot reach the API server: %r", error)
    else:
        log.error("will try again", exc_info=error)


def _unreadable(error: ValidationError) -> str:
    first = error.errors()[0]
    path = ".".join(map(str, first["loc"]))
    return f"this operator cannot read {error.title} {path}: {first['msg']}"
