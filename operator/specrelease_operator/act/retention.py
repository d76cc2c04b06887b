"""The log and Latches have no owner to collect them, so they are deleted here in time."""

import asyncio
import logging
from collections import Counter
from datetime import UTC, datetime, timedelta

from kubernetes.aio.client import ApiClient

from specrelease_api.ladder import Scope
from specrelease_api.names import RELEASE_LABEL
from specrelease_api.wire import Json
from specrelease_operator.cluster import CALL_ERRORS, Kind, Namespace, label
from specrelease_operator.settings import ChartValues

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 3600


async def keep_sweeping(client: ApiClient, settings: ChartValues) -> None:
    suspects: dict[str, set[str]] = {}
    while True:
        for name in settings.watched or (Namespace.EVERY,):
            try:
                suspects[name] = await _sweep(client, name, settings, suspects.get(name, set()))
            except CALL_ERRORS as error:
                log.warning("cannot delete old records: %s", error)
        await asyncio.sleep(_SWEEP_SECONDS)


async def _sweep(
    client: ApiClient, name: str, settings: ChartValues, suspects: set[str]
) -> set[str]:
    """A latch goes only if two sweeps find its release missing, and not as that is replaced."""

    async def listed(kind: Kind) -> list[Json]:
        return [_identity(kind, it) async for it in Namespace(client, name).each(kind)]

    now, latches = datetime.now(UTC), await listed(Kind.Latch)
    releases = await listed(Kind.SpeculativeRelease)
    abandoned = {it["metadata"]["uid"]: it for it in forsaken(latches, releases, settings, now)}
    doomed = expired(await listed(Kind.DisableEvent), settings, now)
    doomed += outdated(await listed(Kind.LogEntry), releases, settings, now)
    for item in (*doomed, *(abandoned[uid] for uid in suspects & abandoned.keys())):
        await Namespace(client, item["metadata"]["namespace"]).delete(item)
    return set(abandoned)


def expired(events: list[Json], settings: ChartValues, now: datetime) -> list[Json]:
    """Those that are too old, or have too many ahead of them. A limit of 0 is no limit."""
    ahead: Counter[tuple[str, str]] = Counter()
    doomed = []
    for event in sorted(events, key=lambda it: (it["isOfRelease"], _order(it)), reverse=True):
        is_old = _is_older(event, settings.event_days, now)
        ahead[_release_of(event)] += not is_old
        if is_old or 0 < settings.most_events < ahead[_release_of(event)]:
            doomed.append(event)
    return doomed


def outdated(
    entries: list[Json], releases: list[Json], settings: ChartValues, now: datetime
) -> list[Json]:
    """Without the last to say what served, which held until one that is kept says otherwise."""
    doomed = expired(entries, settings, now)
    last = {_release_of(it): it for it in sorted(doomed, key=_order) if it["tellsWhatServes"]}
    kept = (last.get((it["metadata"]["namespace"], it["metadata"]["name"])) for it in releases)
    spared = set(map(id, kept))
    return [it for it in doomed if id(it) not in spared]


def forsaken(
    latches: list[Json], releases: list[Json], settings: ChartValues, now: datetime
) -> list[Json]:
    """The old ones of releases that no longer exist. A release bounds its own."""
    existing = {(it["metadata"]["namespace"], it["metadata"]["name"]) for it in releases}
    loose = (latch for latch in latches if _release_of(latch) not in existing)
    return [latch for latch in loose if _is_older(latch, settings.latch_days, now)]


def _is_older(item: Json, days: int, now: datetime) -> bool:
    return days > 0 and now - _order(item)[0] > timedelta(days)


def _release_of(item: Json) -> tuple[str, str]:
    return item["metadata"]["namespace"], label(item, RELEASE_LABEL)


def _order(event: Json) -> tuple[datetime, str]:
    return datetime.fromisoformat(event["metadata"]["creationTimestamp"]), event["metadata"]["name"]


def _identity(kind: Kind, item: Json) -> Json:
    """All that a sweep needs of it, since there may be very many."""
    kept = ("namespace", "name", "uid", "labels", "creationTimestamp")
    metadata = {key: it for key, it in item["metadata"].items() if key in kept}
    spec = item.get("spec", {})
    is_of_release = spec.get("scope") == Scope.RELEASE
    return kind.manifest(metadata, isOfRelease=is_of_release, tellsWhatServes="serving" in spec)
