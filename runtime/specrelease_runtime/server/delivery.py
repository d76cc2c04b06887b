"""Bytes from and to one client, who may be slow or gone."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator

from aiohttp import web

from specrelease_api.outcomes import Ending
from specrelease_api.wire import Json
from specrelease_pod.serving.errors import ApiError

STALL_SECONDS = 60.0
"""How long a client may take to send its body, or to make room for the next part of its reply."""
_PART_BYTES = 1 << 16
_TURN_BYTES = 1 << 12
_encode = json.JSONEncoder(default=list, check_circular=False).encode
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def read_body(http: web.Request) -> bytes:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await http.read()
    except TimeoutError:
        message = f"the body took more than {STALL_SECONDS:.0f} seconds"
        raise ApiError(408, "body_timeout", message) from None


async def send_json(http: web.Request, document: Json) -> web.StreamResponse:
    """A long reply is encoded as it is sent, so that other clients do not wait for all of it."""

    async def parts() -> AsyncIterator[bytes]:
        part = bytearray()
        for piece in _pieces(document):
            part += piece.encode()
            if len(part) >= _PART_BYTES:
                yield bytes(part)
                part.clear()
        yield bytes(part)

    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await _send(http, response, parts())
    return response


async def send_events(
    http: web.Request, documents: AsyncIterator[Json], ending: Ending
) -> web.StreamResponse:
    """The status has gone by the time that anything fails, so an error is the last event."""
    response = web.StreamResponse(headers=_EVENT_HEADERS)

    async def parts() -> AsyncIterator[bytes]:
        try:
            async for document in documents:
                yield f"data: {_encode(document)}\n\n".encode()
        except ApiError as error:
            ending.note(error.status)
            yield f"data: {json.dumps(error.to_json())}\n\n".encode()
        yield b"data: [DONE]\n\n"

    await _send(http, response, parts())
    return response


def _pieces(value: object) -> Iterator[str]:
    """JSON in which an iterator is an array, whose items are made and encoded one at a time."""
    if isinstance(value, dict):
        yield "{"
        for place, (key, member) in enumerate(value.items()):
            yield f"{', ' if place else ''}{json.dumps(key)}: "
            yield from _pieces(member)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for place, item in enumerate(value):
            yield ", " if place else ""
            yield from _pieces(item) if isinstance(value, list) else [json.dumps(item)]
        yield "]"
    else:
        yield json.dumps(value)


async def _send(
    http: web.Request, response: web.StreamResponse, parts: AsyncIterator[bytes]
) -> None:
    if (transport := http.transport) is None:
        return
    # Then the last write returns only when the kernel has every byte, and a drain may end.
    transport.set_write_buffer_limits(0)
    try:
        await response.prepare(http)
        written = 0
        async for part in parts:
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(part)
            # With parts at hand and a quick reader, nothing above lets another client have a turn.
            if (written := written + len(part)) >= _TURN_BYTES:
                written = 0
                await asyncio.sleep(0)
        async with asyncio.timeout(STALL_SECONDS):
            await response.write_eof()
    except (ConnectionError, TimeoutError):
        transport.abort()
    except Exception:
        # Too late for another status, and the client must not take half a reply for all of it.
        transport.abort()
        raise
