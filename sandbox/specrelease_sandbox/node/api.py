"""The agent's few calls to the API server, on plain JSON."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import aiohttp

Object = dict[str, Any]

_CALL = aiohttp.ClientTimeout(total=30)
_WATCH_SECONDS = 600


class NodeApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def transient(self) -> bool:
        # A server that has just restarted refuses with 401 or 403 until its caches fill.
        return self.status is None or self.status in (401, 403, 429) or self.status >= 500


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def precise_timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Api:
    def __init__(self, server: str, authority: Path, token: str) -> None:
        self._session = aiohttp.ClientSession(
            server,
            headers={"Authorization": f"Bearer {token}"},
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=authority)),
            read_bufsize=1 << 22,  # A watch sends a whole object on one line.
        )

    async def get(self, path: str) -> Object:
        return await self._call("GET", path)

    async def create(self, path: str, body: Object) -> Object:
        return await self._call("POST", path, body)

    async def patch(self, path: str, body: Object) -> Object:
        return await self._call("PATCH", path, body, "application/strategic-merge-patch+json")

    async def delete(self, path: str, options: Object) -> Object:
        return await self._call("DELETE", path, options)

    async def follow(self, path: str, **query: str) -> AsyncIterator[tuple[Object, bool]]:
        """Each object as it changes, and whether it still exists, through any outage."""
        known: dict[str, Object] = {}
        while True:
            with suppress(NodeApiError, aiohttp.ClientError, TimeoutError):
                listing = await self._call("GET", path, query=query)
                before, known = known, {item["metadata"]["uid"]: item for item in listing["items"]}
                for uid, item in (before | known).items():
                    yield item, uid in known
                async for kind, item in self._watch(path, query, listing):
                    known[item["metadata"]["uid"]] = item
                    if kind == "DELETED":
                        del known[item["metadata"]["uid"]]
                    yield item, kind != "DELETED"
            await asyncio.sleep(1)

    async def _watch(
        self, path: str, query: dict[str, str], listing: Object
    ) -> AsyncIterator[tuple[str, Object]]:
        query = query | {
            "watch": "true",
            "resourceVersion": listing["metadata"]["resourceVersion"],
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 30)
        async with self._session.get(path, params=query, timeout=timeout) as response:
            response.raise_for_status()
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                yield event["type"], event["object"]

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        content_type: str = "application/json",
        query: dict[str, str] | None = None,
    ) -> Object:
        headers = {"Content-Type": content_type}
        try:
            async with self._session.request(
                method, path, json=body, params=query, headers=headers, timeout=_CALL
            ) as response:
                is_json = response.content_type == "application/json"
                reply: Object = await response.json() if is_json else {}
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NodeApiError(f"the API server did not answer: {error}") from error
        if not response.ok:
            raise NodeApiError(reply.get("message", str(response.reason)), response.status)
        return reply
