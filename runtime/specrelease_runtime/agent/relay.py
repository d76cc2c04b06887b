"""The serving port: every request goes to the engine, and its reply comes back as it is made."""

import math
import time
from collections.abc import Callable

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from specrelease_runtime.agent.engine import UNREACHABLE, Engine
from specrelease_runtime.agent.replies import Reply, as_object, choices_asked, with_usage
from specrelease_runtime.server.errors import ApiError

_COMPLETIONS = ("/v1/completions", "/v1/chat/completions")
_OF_ONE_HOP = {"connection", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}


class Relay:
    def __init__(self, engine: Engine, on_arrival: Callable[[], None]) -> None:
        self.open_requests = 0
        self.last_arrival = -math.inf
        self._engine = engine
        self._on_arrival = on_arrival

    async def handle(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        """Other routes than the completions are drained like them, but not measured."""
        if request.method != "GET":
            self.last_arrival = time.monotonic()
        self.open_requests += 1
        try:
            return await self._forward(request, reply, measured=is_measured(request))
        finally:
            self.open_requests -= 1

    async def _forward(
        self, request: web.Request, reply: Reply, *, measured: bool
    ) -> web.StreamResponse:
        body, engine = await request.read(), self._engine
        if engine.hang:
            raise ApiError(503, "unavailable", engine.hang)
        if measured:
            body = _prepared(body, reply)
            self._on_arrival()
        # The body has been decoded, and the reply must be readable here.
        dropped = ("accept-encoding", "content-encoding", "content-length")
        try:
            async with engine.waiting(for_tokens=measured):
                answer = await engine.session.request(
                    request.method,
                    URL(f"{engine.url}{request.rel_url.raw_path_qs}", encoded=True),
                    headers=_end_to_end(request.headers, *dropped),
                    data=body or None,
                    allow_redirects=False,
                )
        except UNREACHABLE:
            raise _unreachable() from None
        reply.ending.note(answer.status)
        async with answer:
            if answer.content_type == "text/event-stream":
                return await _stream(engine, request, answer, reply)
            return await _whole(engine, answer, reply, measured=measured)


def is_measured(request: web.Request) -> bool:
    return request.method == "POST" and request.path in _COMPLETIONS


def _prepared(body: bytes, reply: Reply) -> bytes:
    # llama.cpp answers this with 500, which would let any client make its pods fail.
    if (asked := as_object(body)) is None:
        raise ApiError(400, "invalid_body", "the body is not a JSON object")
    reply.unfinished = choices_asked(asked)
    changed = with_usage(asked) if reply.driver.streams_need_usage else None
    reply.hides_usage = changed is not None
    return changed or body


async def _whole(
    engine: Engine, answer: aiohttp.ClientResponse, reply: Reply, *, measured: bool
) -> web.Response:
    try:
        async with engine.waiting(for_tokens=measured):
            body = await answer.read()
    except UNREACHABLE:
        raise _unreachable() from None
    reply.ending.whole = True
    if measured and answer.ok:
        reply.read(body)
    headers = _end_to_end(answer.headers, "content-length")
    return web.Response(body=body, status=answer.status, headers=headers)


async def _stream(
    engine: Engine, request: web.Request, answer: aiohttp.ClientResponse, reply: Reply
) -> web.StreamResponse:
    headers = _end_to_end(answer.headers, "content-length")
    measured = is_measured(request)
    response = web.StreamResponse(status=answer.status, headers=headers)
    try:
        await response.prepare(request)
        while chunk := await _next_chunk(engine, answer, measured=measured):
            events = reply.pass_on(chunk, time.time())
            engine.follow(reply)
            if events:
                await response.write(events)
        await response.write(reply.rest())
    except ConnectionError:
        return response  # The client has left.
    if chunk is None:
        # The client must see it cut short, and not take it for whole.
        reply.ending.fail()
        if request.transport:
            request.transport.close()
    else:
        reply.end_stream()
    return response


async def _next_chunk(
    engine: Engine, answer: aiohttp.ClientResponse, *, measured: bool
) -> bytes | None:
    """Empty at the end, and None if the engine broke off."""
    try:
        async with engine.waiting(for_tokens=measured):
            return await answer.content.readany()
    except UNREACHABLE:
        return None


def _unreachable() -> ApiError:
    return ApiError(503, "unavailable", "the engine does not answer")


def _end_to_end(headers: CIMultiDictProxy[str], *dropped: str) -> CIMultiDict[str]:
    unwanted = _OF_ONE_HOP.union(dropped)
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in unwanted)
