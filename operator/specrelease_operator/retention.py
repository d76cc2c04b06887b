"""DisableEvents have no owner to collect them, so they are deleted here when their time is up."""

import asyncio
import logging
from collections import Counter
from datetime import UTC, datetime, timedelta

from aiohttp import ClientError
from kubernetes.aio.client import ApiClient

from specrelease_api.names import RELEASE_LABEL
from specrelease_api.wire import Json
from specrelease_operator.cluster import ApiError, Kind, Namespace
from specrelease_operator.objects import label
from specrelease_operator.settings import Settings

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 3600


async def keep_sweeping(client: ApiClient, settings: Settings) -> None:
    while True:
        for name in settings.watched or (Namespace.EVERY,):
            try:
                events = [
                    _identity(it) async for it in Namespace(client, name).each(Kind.DisableEvent)
                ]
                for event in expired(events, settings, datetime.now(UTC)):
                    await Namespace(client, event["metadata"]["namespace"]).delete(event)
            except (ApiError, ClientError, TimeoutError) as error:
                log.warning("cannot delete old DisableEvents: %s", error)
        await asyncio.sleep(_SWEEP_SECONDS)


def expired(events: list[Json], settings: Settings, now: datetime) -> list[Json]:
    """Those that are too old, or have too many after them. A limit of 0 is no limit."""
    later: Counter[tuple[str, str]] = Counter()
    doomed = []
    for event in sorted(events, key=_order, reverse=True):
        release = event["metadata"]["namespace"], label(event, RELEASE_LABEL)
        later[release] += 1
        is_old = settings.event_days and now - _order(event)[0] > timedelta(settings.event_days)
        if is_old or 0 < settings.most_events < later[release]:
            doomed.append(event)
    return doomed


def _order(event: Json) -> tuple[datetime, str]:
    return datetime.fromisoformat(event["metadata"]["creationTimestamp"]), event["metadata"]["name"]


def _identity(event: Json) -> Json:
    kept = ("namespace", "name", "uid", "labels", "creationTimestamp")
    return Kind.DisableEvent.manifest({k: v for k, v in event["metadata"].items() if k in kept})
