"""Leadership, and the fences that keep a deposed leader from changing anything.

The client's own election neither counts transitions nor gives the Lease up on a clean stop.

There are three fences. A leader that has not renewed for `_TRUSTED_SECONDS` must do so before any
write or directive. Updates carry a resource version and deletions a UID, which stops those already
on their way. Directives carry the term, and a pod refuses an older one. A creation or a deletion
that is held up for the rest of the Lease's duration can still land, and the new leader repairs it
as drift.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime
from typing import Any

from kubernetes.aio.client import ApiClient, Configuration

from specrelease_api.wire import Json
from specrelease_operator.cluster import CALL_ERRORS, Kind, Namespace

log = logging.getLogger(__name__)

_DURATION_SECONDS = 10
_TRUSTED_SECONDS = 7  # The rest of the duration is for a write to arrive in.
_RENEW_SECONDS = 2
_POLL_SECONDS = 0.25


class LeadershipLost(Exception):
    def __init__(self) -> None:
        super().__init__("this replica no longer holds the Lease")


class Lease:
    def __init__(
        self,
        namespace: Namespace,
        name: str,
        identity: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._clock = clock
        self._seen: Json | None = None
        self._seen_since = clock()
        self._trusted_until = -math.inf
        self._renewing = asyncio.Lock()
        self._writes: set[asyncio.Event] = set()
        self.term = 0

    async def acquire(self) -> None:
        while True:
            try:
                if await self.try_to_acquire():
                    return
                await asyncio.sleep(_POLL_SECONDS)
            except CALL_ERRORS as error:
                log.warning("cannot take the Lease yet: %r", error)
                await asyncio.sleep(_RENEW_SECONDS)

    async def try_to_acquire(self) -> bool:
        """Expiry is judged by how long the Lease stays unchanged here, not by others' clocks."""
        live = await self._namespace.get(Kind.Lease, self._name)
        # The holder of a Lease that was deleted may not know yet, so that one must expire too.
        if live is not None and live != self._seen:
            self._seen, self._seen_since = live, self._clock()
        holder = self._seen["spec"].get("holderIdentity") if self._seen else None
        expired = self._clock() - self._seen_since > _DURATION_SECONDS
        # It is ours already if we took it and the answer was lost.
        return (not holder or holder == self._identity or expired) and await self._claim(live)

    async def hold(self) -> None:
        """Renew until another takes over. An outage only holds writes back, and does not end it."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            try:
                async with self._renewing:
                    await self._renew()
            except CALL_ERRORS as error:
                log.warning("cannot renew the Lease: %r", error)

    async def assure(self) -> None:
        """Returns only while no other can lead. That costs no call, unless renewals have lapsed."""
        while self._clock() >= self._trusted_until:
            async with self._renewing:
                if self._clock() >= self._trusted_until:
                    await self._renew()

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        await self.assure()
        self._writes.add(ended := asyncio.Event())
        try:
            yield
        finally:
            self._writes.remove(ended)
            ended.set()

    async def confirm(self) -> Json:
        live = await self._namespace.get(Kind.Lease, self._name)
        if live is None or live["spec"].get("holderIdentity") != self._identity:
            self._trusted_until = -math.inf
            raise LeadershipLost
        return live

    async def release(self) -> None:
        """Writes that are under way end first. Later ones wait, and are then refused."""
        try:
            async with asyncio.timeout(_DURATION_SECONDS), self._renewing:
                self._trusted_until = -math.inf
                for ended in tuple(self._writes):
                    await ended.wait()
                await self._write(await self.confirm(), holderIdentity="")
        except LeadershipLost:
            pass
        except CALL_ERRORS as error:
            log.warning("the Lease is left to expire: %r", error)

    async def _renew(self) -> None:
        began = self._clock()
        await self._write(await self.confirm(), renewTime=_now())
        self._trusted_until = began + _TRUSTED_SECONDS

    async def _claim(self, live: Json | None) -> bool:
        began = self._clock()
        term = (self._seen["spec"].get("leaseTransitions", 0) if self._seen else 0) + 1
        if live is None:
            # Pods remember the last term, so a Lease that was deleted must not count from zero.
            term = max(term, int(time.time()) // 10)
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
        self.term, self._trusted_until = term, began + _TRUSTED_SECONDS
        return True

    async def _write(self, live: Json, **spec: object) -> None:
        await self._namespace.replace(live | {"spec": live["spec"] | spec})


class LeadersClient(ApiClient):
    """Writes only while the Lease is held: a creation or a deletion has no version to fence it."""

    def __init__(self, configuration: Configuration, lease: Lease) -> None:
        super().__init__(configuration)
        self._lease = lease

    async def call_api(self, method: str, *arguments: Any, **options: Any) -> Any:
        async with nullcontext() if method == "GET" else self._lease.writing():
            return await super().call_api(method, *arguments, **options)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
