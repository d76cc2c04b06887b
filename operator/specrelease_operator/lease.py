"""Leadership, and the term that fences a deposed leader's directives.

The client's own election neither counts transitions nor gives the Lease up on a clean stop.
"""

import asyncio
import logging
import time
from datetime import UTC, datetime

from aiohttp import ClientError

from specrelease_api.wire import Json
from specrelease_operator.cluster import ApiError, Kind, Namespace

log = logging.getLogger(__name__)

_DURATION_SECONDS = 12
_RENEW_SECONDS = 3
_POLL_SECONDS = 1
_TRANSIENT = (ApiError, ClientError, TimeoutError)


class LeadershipLost(Exception):
    pass


class Lease:
    def __init__(self, namespace: Namespace, name: str, identity: str) -> None:
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self.term = 0

    async def acquire(self) -> None:
        """Expiry is judged by how long the Lease stays unchanged here, not by others' clocks."""
        version, unchanged_since = None, time.monotonic()
        while True:
            try:
                live = await self._namespace.get(Kind.Lease, self._name)
                if live is not None and live["metadata"]["resourceVersion"] != version:
                    version, unchanged_since = live["metadata"]["resourceVersion"], time.monotonic()
                expired = time.monotonic() - unchanged_since > _DURATION_SECONDS
                vacant = live is None or not live["spec"].get("holderIdentity")
                if (vacant or expired) and await self._take(live):
                    return
            except _TRANSIENT as error:
                log.warning("cannot take the Lease yet: %s", error)
            await asyncio.sleep(_POLL_SECONDS)

    async def hold(self) -> None:
        """Renew until another takes over. Writes carry versions, so an outage need not end it."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            try:
                await self._write(await self.confirm(), renewTime=_now())
            except _TRANSIENT as error:
                log.warning("cannot renew the Lease: %s", error)

    async def confirm(self) -> Json:
        live = await self._namespace.get(Kind.Lease, self._name)
        if live is None or live["spec"].get("holderIdentity") != self._identity:
            raise LeadershipLost("the Lease is no longer ours")
        return live

    async def release(self) -> None:
        try:
            await self._write(await self.confirm(), holderIdentity="")
        except (*_TRANSIENT, LeadershipLost) as error:
            log.warning("the Lease is left to expire: %s", error)

    async def _take(self, live: Json | None) -> bool:
        # Pods remember the last term, so a Lease that was deleted must not count from zero again.
        term = live["spec"].get("leaseTransitions", 0) + 1 if live else int(time.time()) // 10
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "leaseTransitions": term,
            "acquireTime": _now(),
            "renewTime": _now(),
        }
        if live is not None:
            await self._write(live, **spec)
        elif not await self._namespace.create(Kind.Lease.manifest({"name": self._name}, spec=spec)):
            return False
        self.term = term
        return True

    async def _write(self, live: Json, **spec: object) -> None:
        await self._namespace.replace(live | {"spec": live["spec"] | spec})


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
