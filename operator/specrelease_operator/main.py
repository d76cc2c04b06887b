"""The operator's process. kopf watches the cluster, and its handlers tell a reconciler."""

import os
import signal

if __name__ == "__main__":
    # A container's first process loses a signal that it has no handler for, and imports are slow.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

import asyncio
import asyncio.sslproto
import gc
import itertools
import logging
import uuid
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

import aiohttp
import kopf
from aiohttp import web
from kubernetes.aio.client import ApiClient
from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics

from specrelease_api.logs import start_logging
from specrelease_api.names import API_VERSION, RELEASE_LABEL
from specrelease_operator.act.retention import keep_sweeping
from specrelease_operator.act.webhook import Webhook
from specrelease_operator.cluster import CALL_ERRORS, Kind, Namespace, in_cluster
from specrelease_operator.cluster.lease import LeadersClient, LeadershipLost, Lease
from specrelease_operator.cluster.lost_rights import LostRights
from specrelease_operator.credentials import ControlKey, KeyUnusable, load_control_key
from specrelease_operator.metrics import LEADER, exposition
from specrelease_operator.observe.holds import Holds
from specrelease_operator.observe.objects import LISTED_KINDS
from specrelease_operator.reconciler import Reconcilers
from specrelease_operator.settings import ChartValues

log = logging.getLogger("specrelease_operator")

HEALTH_PORT = 8080
# The server ends each watch after this long. One that outlives it has stalled, and is made again.
WATCH_SECONDS = 10
_RETRY_SECONDS = 2


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each object that changes, for handlers of a kind that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


async def main() -> None:
    # asyncio gives each TLS connection a buffer of 256 KiB, and we have one to every pod.
    asyncio.sslproto.SSLProtocol.max_size = 16 << 10
    settings = ChartValues.from_environment()
    name = settings.name
    async with (
        ApiClient(in_cluster()) as client,
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=5)
        ) as session,
    ):
        home = Namespace(client, settings.namespace)
        key = await _wait_for_key(home, settings)
        settings = await _wait_for_crds(home, settings)
        lease = Lease(home, name, f"{os.environ['SPECRELEASE_POD']}_{uuid.uuid4().hex[:8]}")
        await _serve_health()
        await lease.acquire()
        log.info("leading in term %d", lease.term)
        LEADER.set(1)
        fenced = LeadersClient(in_cluster(), lease)
        webhook = Webhook(settings.webhook_file, session, settings.webhook_events)
        holds = Holds(fenced, settings)
        await _lead(Reconcilers(fenced, session, lease, key, settings, webhook, holds))


async def _wait_for_key(home: Namespace, settings: ChartValues) -> ControlKey:
    """To exit during an outage would leave the pod in a back-off that outlasts it."""
    name = settings.key_secret or f"{settings.name}-control-key"
    while True:
        try:
            return await load_control_key(home, name, is_supplied=bool(settings.key_secret))
        except (KeyUnusable, *CALL_ERRORS) as error:
            log.warning("cannot read the control key yet: %r", error)
        await asyncio.sleep(_RETRY_SECONDS)


async def _wait_for_crds(home: Namespace, settings: ChartValues) -> ChartValues:
    """A watch is started only for a kind that is served by then. An upgrade waits here too."""
    ours = [kind for kind in Kind if kind.api_version == API_VERSION]
    while True:
        try:
            if not (missing := [kind.plural for kind in ours if not await home.serves(kind)]):
                return replace(settings, assigns_users=await home.assigns_users())
            advice = "apply crds/, or set crds.install=true"
            log.warning("the CRDs of %s are not served yet: %s", ", ".join(missing), advice)
        except CALL_ERRORS as error:
            log.warning("cannot ask for the CRDs yet: %r", error)
        await asyncio.sleep(_RETRY_SECONDS)


async def _lead(reconcilers: Reconcilers) -> NoReturn:
    """Until a duty ends, as one of kopf's does on SIGTERM. The process then ends, with no teardown.

    The Lease fences every write, so no task has to stop first. kopf's own runner would keep a
    standby waiting five seconds, and a watch that is cancelled in mid-event fails as it closes.
    """
    settings = reconcilers.settings
    duties = [
        asyncio.create_task(reconcilers.lease.hold()),
        asyncio.create_task(keep_sweeping(reconcilers.client, settings)),
        asyncio.create_task(reconcilers.returns.keep_making(reconcilers.client, settings)),
        asyncio.create_task(reconcilers.webhook.keep_posting()),
        asyncio.create_task(reconcilers.holds.keep_following(reconcilers.heed_holds)),
        *await start_watching(reconcilers, settings.watched),
    ]
    exit_code = 0
    try:
        await next(asyncio.as_completed(duties))
    except LeadershipLost:
        log.warning("another replica leads now; starting over as a standby")
    except Exception:
        log.exception("cannot go on leading")
        exit_code = 1
    await reconcilers.lease.release()
    os._exit(exit_code)


async def start_watching(
    reconcilers: Reconcilers, namespaces: tuple[str, ...]
) -> Collection[asyncio.Task[Any]]:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True
    settings.networking.request_timeout = 10
    settings.networking.connect_timeout = 5
    # By default it would be up to 34 s late after an outage, and give up on a long one.
    settings.networking.error_backoffs = itertools.repeat(_RETRY_SECONDS)
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = 1.5 * WATCH_SECONDS

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        # kopf's own login needs cluster DNS, or a client version that it knows.
        own = in_cluster()
        token = own.api_key["BearerToken"].partition(" ")[2].strip()
        return kopf.ConnectionInfo(server=own.host, ca_path=own.ssl_ca_cert, token=token)

    releases = Kind.SpeculativeRelease

    @kopf.on.event(releases.api_version, releases.plural, registry=registry)
    async def release_changed(event: kopf.RawEvent, **_: Any) -> None:
        await reconcilers.hear(dict(event["object"]), is_gone=event["type"] == "DELETED")

    async def hold_changed(**_: Any) -> None:
        reconcilers.holds.changed.set()

    for kind in (Kind.Hold, Kind.ClusterHold):
        kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)(
            hold_changed
        )

    async def part_changed(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        reconcilers.hear_of_part(param, dict(event["object"]), is_gone=event["type"] == "DELETED")
        if event["type"] is None:  # It comes from the list with which a watch starts.
            reconcilers.hear_of_gap(param)

    for kind in LISTED_KINDS:
        settings.watching.label_selectors[kind.api_version, kind.plural] = RELEASE_LABEL
        on_event = kopf.on.event(
            kind.api_version,
            kind.plural,
            id=kind.plural,
            param=kind,
            labels={RELEASE_LABEL: kopf.PRESENT},
            registry=registry,
        )
        on_event(part_changed)
    return await kopf.spawn_tasks(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


async def _serve_health() -> None:
    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def metrics(_: web.Request) -> web.Response:
        body = await asyncio.to_thread(exposition)  # Of many releases, it takes a while.
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    disable_created_metrics()  # type: ignore[no-untyped-call]
    app = web.Application()
    app.add_routes([web.get("/health", healthy), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=HEALTH_PORT).start()


if __name__ == "__main__":
    start_logging("specrelease_operator")
    for retrying in (Lease.__module__, "kopf._cogs.clients.watching"):
        logging.getLogger(retrying).addFilter(LostRights())
    # A full collection over a thousand releases would hold a rollback up, so make them rare.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    asyncio.run(main())
