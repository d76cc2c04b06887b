"""Gives back the routes, pools and Services of releases that have gone, whenever they went."""

import asyncio
import logging
from contextlib import suppress
from http import HTTPStatus

from kubernetes.aio.client import ApiClient

from specrelease_api.names import LENT_LABEL, RELEASE_LABEL
from specrelease_api.wire import Json
from specrelease_operator.cluster import (
    CALL_ERRORS,
    ClusterError,
    Kind,
    Namespace,
    about,
    refusal_of,
)
from specrelease_operator.settings import ChartValues
from specrelease_operator.traffic import PROVIDERS, http_route
from specrelease_operator.traffic.interface import Provider

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 3600
_RETRY_SECONDS = 2
_GATHER_SECONDS = 1  # The releases of a namespace that is deleted share their lists.


class Returns:
    def __init__(self) -> None:
        self._gone: set[tuple[str, str]] = set()
        self._woken = asyncio.Event()

    def expect(self, namespace: str, release: str) -> None:
        self._gone.add((namespace, release))
        self._woken.set()

    async def keep_making(self, client: ApiClient, settings: ChartValues) -> None:
        """For every release at first, since some may have gone while no operator ran."""
        only: set[tuple[str, str]] | None = None
        while True:
            places = {it for it, _ in only} if only else settings.watched or (Namespace.EVERY,)
            try:
                for place in places:
                    await give_back(Namespace(client, place), only)
            except CALL_ERRORS as error:
                log.warning("cannot give back what deleted releases had changed yet: %r", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            await asyncio.sleep(_GATHER_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _SWEEP_SECONDS)
            self._woken.clear()
            only, self._gone = self._gone or None, set()


async def give_back(place: Namespace, only: set[tuple[str, str]] | None = None) -> None:
    for provider in PROVIDERS:
        for item in await _lent(place, provider.KIND):
            namespace = place.beside(item["metadata"]["namespace"])
            noted = provider.NOTES.on(item)
            for release in (it for it in noted if only is None or (namespace.name, it) in only):
                try:
                    why = await refusal_of(item, _return(namespace, provider, item, release))
                except (LookupError, TypeError, ValueError) as error:  # Anyone may edit a note.
                    why = about(item, f"its note cannot be read: {type(error).__name__}")
                if why:
                    log.warning("cannot put back what %s had changed in %s", release, why)


async def _lent(place: Namespace, kind: Kind) -> list[Json]:
    try:
        return (await place.find(kind, LENT_LABEL)).items
    except ClusterError as error:
        if error.is_refusal:
            log.warning("cannot list %s: %s", kind.plural, error)
        elif error.status != HTTPStatus.NOT_FOUND:  # Most clusters lack one of these kinds.
            raise
        return []


async def _return(namespace: Namespace, provider: Provider, item: Json, name: str) -> None:
    release = await namespace.get(Kind.SpeculativeRelease, name)
    if release and "deletionTimestamp" not in release["metadata"]:
        # One that was made again may not know of the route. Its own loop sees to any that it names.
        if provider.KIND is not Kind.HTTPRoute or item["metadata"]["name"] in _routes(release):
            return
    elif provider.KIND is not Kind.HTTPRoute and await _are_orphaned(namespace, name, release):
        return  # Its pods go on serving.
    # Read again, since another release's note may have just come off.
    if latest := await namespace.get(provider.KIND, item["metadata"]["name"]):
        await provider.hand_back(namespace, latest, name)


def _routes(release: Json) -> tuple[str | None, ...]:
    return http_route.name_of(release), release["spec"].get("service", {}).get("httpRoute")


async def _are_orphaned(namespace: Namespace, name: str, release: Json | None) -> bool:
    if release and "orphan" in release["metadata"].get("finalizers", ()):
        return True
    seals, _ = await namespace.find(Kind.ControllerRevision, f"{RELEASE_LABEL}={name}")
    return any(not it["metadata"].get("ownerReferences") for it in seals)
