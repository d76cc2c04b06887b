"""Every Hold and ClusterHold, listed once for all releases."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from kubernetes.aio.client import ApiClient

from specrelease_api.holds import Hold
from specrelease_api.wire import Json
from specrelease_operator.cluster import CALL_ERRORS, ClusterError, Kind, Namespace
from specrelease_operator.settings import ChartValues

log = logging.getLogger(__name__)

_RELIST_SECONDS = 60  # A watch that is made again does not tell of what was deleted meanwhile.
_RETRY_SECONDS = 1


class Holds:
    def __init__(self, client: ApiClient, settings: ChartValues) -> None:
        self.changed = asyncio.Event()
        self._client = client
        self._settings = settings
        self._listing = asyncio.Lock()
        self._by_namespace: dict[str, list[Hold]] | None = None

    def on(self, namespace: str, release: str) -> tuple[Hold, ...]:
        """Also those that are not in force."""
        known = self._by_namespace or {}
        holds = (*known.get(Namespace.EVERY, ()), *known.get(namespace, ()))
        return tuple(it for it in holds if it.covers(release))

    async def know(self) -> None:
        """An operator that has just started must decide nothing before this returns."""
        if self._by_namespace is None:
            async with self._listing:
                if self._by_namespace is None:
                    await self._list()

    async def keep_following(self, tell: Callable[[], Awaitable[None]]) -> None:
        """Tells after each list, and whenever a hold starts or ends."""
        while True:
            self.changed.clear()
            pause = _RELIST_SECONDS
            try:
                async with self._listing:
                    await self._list()
            except CALL_ERRORS as error:
                log.warning("cannot list the Holds: %r", error)
                pause = _RETRY_SECONDS
            now = datetime.now(UTC)
            await tell()
            holds = (it for own in (self._by_namespace or {}).values() for it in own)
            times = (time for it in holds for time in (it.starts, it.ends) if time and time > now)
            soonest = min([pause, *((time - now).total_seconds() for time in times)])
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), soonest)

    async def _list(self) -> None:
        places = [(Kind.Hold, it) for it in self._settings.watched or (Namespace.EVERY,)]
        found = defaultdict(list)
        for kind, name in (*places, (Kind.ClusterHold, Namespace.EVERY)):
            try:
                async for item in Namespace(self._client, name).each(kind):
                    hold = self._read(item | {"kind": kind.name})
                    found[item["metadata"].get("namespace", Namespace.EVERY)].append(hold)
            except ClusterError as error:  # With no CRD there are none, and rollbacks must go on.
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                log.error("%s has no CRD: apply crds/, and restart the operator", kind.name)
        self._by_namespace = found

    def _read(self, stored: Json) -> Hold:
        hold = Hold.of(stored)
        if self._settings.vouches:
            return hold
        return hold.replace(by=None, lifted=hold.lifted and hold.lifted.replace(by=None))
