"""Bytes from and to one client, who may be slow or gone."""

import asyncio
import json
from collections.abc import AsyncIterator

from aiohttp import web

from specrelease_api.wire import Json
from specrelease_runtime.server.errors import ApiError

STALL_SECONDS = 60.0
"""How long a client may take to send its body, or to make room for the next part of its reply."""
_PART_BYTES = 1 << 16
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

Delivered = tuple[web.StreamResponse, str]
"""A response that has been sent, and how its request ended."""


async def read_body(http: web.Request) -> bytes:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await http.read()
    except TimeoutError:
        message = f"the body took more than {STALL_SECONDS:.0f} seconds"
        raise ApiError(408, "body_timeout", message) from None


async def send_json(http: web.Request, document: Json) -> Delivered:
    body = json.dumps(document).encode()

    async def parts() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _PART_BYTES):
            yield body[start : start + _PART_BYTES]

    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    response = web.StreamResponse(headers=headers)
    return response, "completed" if await _send(http, response, parts()) else "cancelled"


async def send_events(http: web.Request, documents: AsyncIterator[Json]) -> Delivered:
    """The status has gone by the time that anything fails, so an error is the last event."""
    response, outcome = web.StreamResponse(headers=_EVENT_HEADERS), "completed"

    async def parts() -> AsyncIterator[bytes]:
        nonlocal outcome
        try:
            async for document in documents:
                yield f"data: {json.dumps(document)}\n\n".encode()
        except ApiError as error:
            outcome = "failed"
            yield f"data: {json.dumps(error.to_json())}\n\n".encode()
        yield b"data: [DONE]\n\n"

    arrived = await _send(http, response, parts())
    return response, outcome if arrived else "cancelled"


async def _send(
    http: web.Request, response: web.StreamResponse, parts: AsyncIterator[bytes]
) -> bool:
    if (transport := http.transport) is None:
        return False
    # Then the last write returns only when the kernel has every byte, and a drain may end.
    transport.set_write_buffer_limits(0)
    try:
        await response.prepare(http)
        async for part in parts:
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(part)
        async with asyncio.timeout(STALL_SECONDS):
            await response.write_eof()
    except (ConnectionError, TimeoutError):
        transport.abort()
        return False
    except Exception:
        # Too late for another status, and the client must not take half a reply for all of it.
        transport.abort()
        raise
    return True
