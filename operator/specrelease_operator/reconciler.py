"""One loop for each release: observe, decide, act, and sleep until woken."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp
from kubernetes.aio.client import ApiClient
from pydantic import ValidationError

from specrelease_api.status import Condition
from specrelease_api.wire import Json
from specrelease_operator.act import Actor
from specrelease_operator.cluster import ApiError, Namespace
from specrelease_operator.decide import decide
from specrelease_operator.lease import Lease
from specrelease_operator.links import Links
from specrelease_operator.manifests import Manifests
from specrelease_operator.observe import Objects, control_addresses, observe, read_objects
from specrelease_operator.prometheus import Endpoint, Readings
from specrelease_operator.tokens import ControlKey
from specrelease_operator.world import World

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_IDLE_TICK_SECONDS = 5  # Well within the life of a canary's grant.
_RESYNC_SECONDS = 60
_CONFLICT_SECONDS = 0.05
_LONGEST_BACKOFF_SECONDS = 10


@dataclass
class Reconcilers:
    client: ApiClient
    session: aiohttp.ClientSession
    lease: Lease
    key: ControlKey
    default_image: str
    prometheus: Endpoint
    running: dict[tuple[str, str], "Reconciler"] = field(default_factory=dict)

    def wake(self, namespace: str, name: str) -> None:
        key = (namespace, name)
        if key not in self.running or self.running[key].task.done():
            self.running[key] = Reconciler(self, Namespace(self.client, namespace), name)
        self.running[key].woken.set()

    async def stop(self) -> None:
        tasks = [reconciler.task for reconciler in self.running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Reconciler:
    def __init__(self, shared: Reconcilers, namespace: Namespace, name: str) -> None:
        self._shared = shared
        self._namespace = namespace
        self._name = name
        self._links: Links | None = None
        self._refusals: tuple[str, ...] = ()
        self._unwritten_events: dict[str, Json] = {}
        self._tick = _TICK_SECONDS
        self.woken = asyncio.Event()
        self._readings = Readings(shared.prometheus, namespace.name, self.woken.set)
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        backoff = 0.0
        try:
            while True:
                self.woken.clear()
                try:
                    objects = await read_objects(self._namespace, self._name)
                    if objects is None and not self.woken.is_set():
                        return
                    pause = await self._reconcile(objects) if objects else 0
                    backoff = 0
                except Exception as error:  # One release's trouble must not stop the others.
                    backoff = min(2 * backoff or _CONFLICT_SECONDS, _LONGEST_BACKOFF_SECONDS)
                    pause = backoff
                    self._log(error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.woken.wait(), pause)
        finally:
            self._readings.follow({})
            if self._links is not None:
                self._links.follow({})
            del self._shared.running[self._namespace.name, self._name]

    async def _reconcile(self, objects: Objects) -> float:
        """Returns the seconds until the next look."""
        shared = self._shared
        links = self._links_for(objects)
        try:
            world = observe(objects, links, self._readings.latest, self._refusals)
        except ValidationError as error:
            await self._report_unreadable(objects.release, error)
            return _RESYNC_SECONDS
        manifests = Manifests(objects.release, world.spec, links.token, shared.default_image)

        def actor_for(world: World) -> Actor:
            plan = decide(world, datetime.now(UTC))
            return Actor(plan, objects, manifests, self._namespace, links, shared.lease)

        actor = actor_for(world)
        if unstored := await actor.begin():
            actor = actor_for(world.with_no_news_to_store(unstored))
        self._refusals = (*unstored, *await actor.finish(self._unwritten_events))
        self._readings.follow(actor.plan.queries)
        links.forget_other_trials(actor.plan.trial)

        changed = actor.plan.status != world.status or self._refusals != world.refusals
        self._tick = _TICK_SECONDS if changed else min(2 * self._tick, _IDLE_TICK_SECONDS)
        return _RESYNC_SECONDS if actor.plan.settled and not changed else self._tick

    async def _report_unreadable(self, release: Json, error: ValidationError) -> None:
        first = error.errors()[0]
        path = ".".join(map(str, first["loc"]))
        message = f"this operator cannot read {error.title} {path}: {first['msg']}"
        status, generation = release["status"], release["metadata"]["generation"]
        if (status.get("message"), status["observedGeneration"]) == (message, generation):
            return
        stalled = Condition(
            type="Stalled",
            status="True",
            reason="Unreadable",
            message=message,
            observed_generation=generation,
            last_transition_time=datetime.now(UTC),
        )
        status = status | {
            "message": message,
            "observedGeneration": generation,
            "conditions": [stalled.to_json()],
        }
        await self._namespace.replace(release | {"status": status}, "status")

    def _links_for(self, objects: Objects) -> Links:
        token = self._shared.key.token_for(objects.release["metadata"]["uid"])
        if self._links is None or self._links.token != token:
            if self._links is not None:
                self._links.follow({})  # The release was deleted and made again.
            self._links = Links(self._shared.session, token, self.woken.set)
        self._links.follow(control_addresses(objects))
        return self._links

    def _log(self, error: Exception) -> None:
        if not (isinstance(error, ApiError) and error.is_conflict):
            log.error("%s/%s: will try again", self._namespace.name, self._name, exc_info=error)
