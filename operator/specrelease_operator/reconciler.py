"""One loop for each release: observe, decide, act, and sleep until woken."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import aiohttp
from kubernetes.aio.client import ApiClient
from pydantic import ValidationError

from specrelease_api.holds import Hold
from specrelease_api.logs import log_release, own_log_fields
from specrelease_api.names import RELEASE_LABEL
from specrelease_api.status import Condition, ReleaseStatus
from specrelease_api.wire import Json
from specrelease_operator.act.actor import Actor
from specrelease_operator.act.outbox import Outbox
from specrelease_operator.act.pod_secret import PodSecret
from specrelease_operator.act.records import Records
from specrelease_operator.act.returns import Returns
from specrelease_operator.act.webhook import Webhook
from specrelease_operator.cluster import CALL_ERRORS, ClusterError, Kind, Namespace, label
from specrelease_operator.cluster.lease import LeadershipLost, Lease
from specrelease_operator.credentials import ControlKey
from specrelease_operator.decide import Plan, decide
from specrelease_operator.links import Links
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.metrics import RECONCILE_SECONDS, RECONCILES, RELEASES
from specrelease_operator.observe.holds import Holds
from specrelease_operator.observe.lister import Lister
from specrelease_operator.observe.objects import LISTED_KINDS, Objects, Reader
from specrelease_operator.observe.snapshot import control_peers, observe
from specrelease_operator.prometheus import Readings
from specrelease_operator.settings import ChartValues
from specrelease_operator.stop import Stop, stop_of
from specrelease_operator.world import World

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_IDLE_TICK_SECONDS = 5  # Well within the life of a canary's grant.
_ROUTE_SECONDS = 45  # A route, a pool and a LeaderWorkerSet are all that is not watched.
_RESYNC_SECONDS = (300, 600)
_RESYNC_STEP_SECONDS = 30  # Those that fall in one step share their requests.
_CONFLICT_SECONDS = 0.05
_GATHER_SECONDS = 0.1  # One change of a Deployment comes as a burst of events.
_RELIST_SECONDS = 1  # A watch that starts over tells of all its objects in a burst.
_ANSWER_SECONDS_EACH, _LONGEST_ANSWER_SECONDS = 0.01, 2
_LONGEST_BACKOFF_SECONDS = 10
_TURNS_AT_ONCE = 64  # A stop of the cluster wakes thousands, whose requests would time out.
_NEWS = {"namespace", "name", "uid", "generation", "annotations", "deletionTimestamp"}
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
    settings: ChartValues
    webhook: Webhook
    holds: Holds
    lister: Lister = field(default_factory=Lister)
    returns: Returns = field(default_factory=Returns)
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_TURNS_AT_ONCE))
    running: dict[tuple[str, str], "Reconciler"] = field(default_factory=dict)
    _gaps: set[Kind] = field(default_factory=set)
    _relisting: asyncio.TimerHandle | None = None

    def hear_of_gap(self, kind: Kind) -> None:
        """A watch that starts over does not tell of what was deleted meanwhile."""
        self._gaps.add(kind)
        if self._relisting is not None:
            self._relisting.cancel()
        self._relisting = asyncio.get_running_loop().call_later(_RELIST_SECONDS, self._relist)

    def hear_of_part(self, kind: Kind, item: Json, *, is_gone: bool) -> None:
        reconciler = self._of(item["metadata"]["namespace"], label(item, RELEASE_LABEL))
        reconciler.reader.hear(kind, item, is_gone=is_gone)
        asyncio.get_running_loop().call_later(_GATHER_SECONDS, reconciler.look_at_news)

    async def hear(self, release: Json, *, is_gone: bool) -> None:
        metadata = release["metadata"]
        await self._of(metadata["namespace"], metadata["name"]).hear(release, is_gone=is_gone)

    async def heed_holds(self) -> None:
        """Every pod is lowered before any release's loop takes time from that."""
        changed = [it for it in self.running.values() if it.take_holds()]
        await asyncio.gather(*(it.stop_pods() for it in changed))
        # A pod's answer wakes its release, which then needs one pass and not two.
        seconds = min(len(changed) * _ANSWER_SECONDS_EACH, _LONGEST_ANSWER_SECONDS)
        for reconciler in changed:
            asyncio.get_running_loop().call_later(seconds, reconciler.look_at_holds)

    def _relist(self) -> None:
        for reconciler in self.running.values():
            reconciler.reader.unlisted.update(self._gaps)
            reconciler.woken.set()
        self._gaps.clear()

    def _of(self, namespace: str, name: str) -> "Reconciler":
        key = (namespace, name)
        if key not in self.running or self.running[key].task.done():
            self.running[key] = Reconciler(self, Namespace(self.client, namespace), name)
        return self.running[key]


class Reconciler:
    def __init__(self, shared: Reconcilers, namespace: Namespace, name: str) -> None:
        self._shared = shared
        self._namespace = namespace
        self._key = namespace.name, name
        self._links: Links | None = None
        self._secret = PodSecret(namespace)
        self._outbox = Outbox(namespace, shared.webhook)
        self._stop = Stop()
        self._holds: tuple[Hold, ...] = ()
        """Those in force."""
        self._is_awaited = False
        """Whether a hold has come or gone, and so someone waits for status to say so."""
        self._heard: Json | None = None
        """Of the release as its watch last had it, what our own status does not change."""
        self._refusals: tuple[str, ...] = ()
        self._tick = _TICK_SECONDS
        self._resync_at = 0.0
        self.reader = Reader(namespace, name, shared.lister)
        self.woken = asyncio.Event()
        self._readings = Readings(shared.settings.prometheus, namespace.name, self.woken.set)
        self.task = asyncio.create_task(self._run())

    async def hear(self, release: Json, *, is_gone: bool) -> None:
        """Takes the release from its watch, and stops its pods before anything else is read."""
        metadata = {key: it for key, it in release["metadata"].items() if key in _NEWS}
        heard = {"metadata": metadata, "of": release.get("status", {}).get("uid"), "gone": is_gone}
        stop = self._stop if is_gone else stop_of(release)
        is_news, self._heard, self._stop = (heard, stop) != (self._heard, self._stop), heard, stop
        await self.stop_pods()
        if is_news and (is_gone or "deletionTimestamp" in metadata):
            self._shared.returns.expect(*self._key)
        if is_news:
            self.woken.set()

    def take_holds(self) -> bool:
        """Whether others are in force than before."""
        now, before = datetime.now(UTC), self._holds
        self._holds = tuple(it for it in self._shared.holds.on(*self._key) if it.is_in_force(now))
        self._is_awaited |= self._holds != before
        return self._holds != before

    async def stop_pods(self) -> None:
        if self._links is not None:
            await self._links.hold(self._stop.under(self._holds), self._shared.lease.term)

    def look_at_news(self) -> None:
        if self.reader.has_news:
            self.woken.set()

    def look_at_holds(self) -> None:
        if self._is_awaited:
            self.woken.set()

    async def _run(self) -> None:
        own_log_fields(namespace=self._key[0], release=self._key[1])
        backoff = 0.0
        try:
            while True:
                try:
                    if (pause := await self._take_turn()) is None:
                        if self._heard and not self._heard["gone"]:  # Its watch missed that.
                            self._shared.returns.expect(*self._key)
                        return
                    backoff = 0
                    RECONCILES.labels("done").inc()
                except Exception as error:  # One release's trouble must not stop the others.
                    backoff = min(2 * backoff or _CONFLICT_SECONDS, _LONGEST_BACKOFF_SECONDS)
                    pause = backoff
                    if _count_failure(error) and backoff == _LONGEST_BACKOFF_SECONDS:
                        await self._report(error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.woken.wait(), pause)
        finally:
            self._readings.follow({})
            if self._links is not None:
                self._links.follow({})
            RELEASES.forget(self._key)
            del self._shared.running[self._key]

    async def _take_turn(self) -> float | None:
        """Returns the seconds until the next, or None once the release is gone."""
        self.woken.clear()
        if time.monotonic() >= self._resync_at:  # In case a watch has missed something.
            due = time.monotonic() + random.uniform(*_RESYNC_SECONDS)
            self._resync_at = due - due % _RESYNC_STEP_SECONDS
            self.reader.unlisted.update(LISTED_KINDS)
        try:
            await self.reader.catch_up()  # Before the queue, so that many share each list.
            await self._shared.holds.know()
            if self.take_holds():
                await self.stop_pods()
            if self._links is None:
                self._link_unread()
            async with self._shared.turns:
                self.woken.clear()
                heard = self._heard
                with RECONCILE_SECONDS.time():
                    if objects := await self.reader.read():
                        return await self._reconcile(objects)
                    # One that is made again meanwhile wakes us only once its pods are stopped.
                    return 0 if self.woken.is_set() or self._heard != heard else None
        except Exception:
            self._link_unread()
            raise

    def _link_unread(self) -> None:
        """The stop needs links, and waits neither for a turn nor for what cannot be read."""
        if self._heard is not None:
            self._links_for(self.reader.last_known(self._heard))

    async def _reconcile(self, objects: Objects) -> float:
        """Returns the seconds until the next look."""
        shared = self._shared
        until_resync = self._resync_at - time.monotonic()
        if self._namespace.name == shared.settings.namespace:
            await self._stall(objects.release, "OperatorNamespace", _OWN_NAMESPACE)
            return until_resync
        if objects.is_going and "orphan" not in objects.release["metadata"].get("finalizers", ()):
            return until_resync  # The garbage collector drains its pods.
        links = self._links_for(objects)
        lease = f"{shared.settings.namespace}/{shared.settings.name}"
        try:
            world = observe(objects, links, self._readings.latest, self._refusals, lease)
        except ValidationError as error:
            await self._stall(objects.release, "Unreadable", _unreadable(error))
            return until_resync
        world = replace(world, holds=shared.holds.on(*self._key), vouches=shared.settings.vouches)
        manifests = Manifests(objects.release, world.spec, links.credentials, shared.settings)
        if objects.is_going:
            # What is orphaned must take the collector's patch, and be fit to be taken back.
            records = Records(decide(world, datetime.now(UTC)), objects, manifests, self._namespace)
            await records.set_latches()
            if not all(it.record for it in objects.revisions.values()):
                await records.store_seals()
            return until_resync

        # While others queue, every release's answer goes before any one's log.
        defers_log = self._is_awaited and shared.turns.locked() and not self._refusals
        self._is_awaited = False
        plan = await self._carry_out(world, objects, manifests, links, defers_log=defers_log)
        RELEASES.observe(self._key, plan.summary.status, wants_pods=world.spec.replicas > 0)
        self._readings.follow(dict(plan.desired.queries))
        links.forget_other_trials(plan.state.trial)

        changed = plan.summary.status != world.status or self._refusals != world.refusals
        self._tick = _TICK_SECONDS if changed else min(2 * self._tick, _IDLE_TICK_SECONDS)
        if defers_log:
            is_new = plan.summary.status.held_by != world.status.held_by
            self._is_awaited |= is_new and plan.state.ledger.is_descending
            return 0
        if self._refusals != world.refusals:
            return _GATHER_SECONDS  # They are reported by the next pass.
        if changed or self._outbox.is_untidy or not plan.summary.is_settled:
            return self._tick
        is_routed = world.route or world.spec.service.inference_pool or objects.spans_nodes
        return min(until_resync, _ROUTE_SECONDS) if is_routed else until_resync

    async def _carry_out(
        self,
        world: World,
        objects: Objects,
        manifests: Manifests,
        links: Links,
        *,
        defers_log: bool,
    ) -> Plan:
        """Status rests on nothing that could not be stored: the plan is made again without it."""
        shared, now, refusals = self._shared, datetime.now(UTC), list[str]()
        while True:
            plan = decide(world, now)
            log_release(plan.summary.status.release_id, plan.state.failure_epoch)
            actor = Actor(
                plan, objects, manifests, self._namespace, links, shared.lease, self._outbox
            )
            lesser, refused = await actor.begin()
            refusals += refused
            if lesser is None:
                break
            world = lesser
        # Side by side: the Secret is there before its first pod, and no rollback waits for it.
        unmade, unwritten = await asyncio.gather(
            self._secret.ensure(plan, manifests), actor.finish(defers_log=defers_log)
        )
        self._refusals = tuple(dict.fromkeys((*unmade, *refusals, *unwritten)))
        return plan

    async def _report(self, error: Exception) -> None:
        """A failure that keeps coming is for a person to see."""
        why = (
            str(error)
            if isinstance(error, ClusterError)
            else f"{type(error).__name__}; see its log"
        )
        message = f"the operator can only stop this release's pods, since it keeps failing: {why}"
        with suppress(*CALL_ERRORS, LeadershipLost):
            if release := await self._namespace.get(Kind.SpeculativeRelease, self._key[1]):
                await self._stall(release, "OperatorFailing", message)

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
        credentials = self._shared.key.grant(objects.release, objects.owned)
        if self._links is None or self._links.credentials != credentials:
            if self._links is not None:  # The release was deleted and made again.
                self._links.follow({})
                RELEASES.forget(self._key)
            self._links = Links(self._shared.session, credentials, self.woken.set)
            self._links.stop = self._stop.under(self._holds)
            self._links.term = self._shared.lease.term
        self._links.follow(control_peers(objects))
        return self._links


def _count_failure(error: Exception) -> bool:
    """Whether it is a fault, as opposed to a conflict or an outage."""
    if isinstance(error, LeadershipLost) or (isinstance(error, ClusterError) and error.is_conflict):
        RECONCILES.labels("conflict").inc()
        return False
    RECONCILES.labels("failed").inc()
    is_outage = isinstance(error, ClusterError) and error.is_outage
    if is_outage or isinstance(error, aiohttp.ClientError | TimeoutError):
        log.warning("cannot reach the API server: %r", error)
        return False
    log.error("will try again", exc_info=error)
    return True


def _unreadable(error: ValidationError) -> str:
    first = error.errors()[0]
    path = ".".join(map(str, first["loc"]))
    return f"this operator cannot read {error.title} {path}: {first['msg']}"
