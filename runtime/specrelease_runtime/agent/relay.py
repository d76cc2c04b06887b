"""The serving port: every request goes to the engine, and its reply comes back as it is made."""

import math
import time
from collections.abc import Callable

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from specrelease_runtime.agent.engine import UNREACHABLE, Engine
from specrelease_runtime.agent.replies import Reply, with_usage
from specrelease_runtime.server.errors import ApiError

_COMPLETIONS = ("/v1/completions", "/v1/chat/completions")
_OF_ONE_HOP = {"connection", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}


class Relay:
    def __init__(
        self, engine: Engine, on_arrival: Callable[[], None], on_end: Callable[[Reply], None]
    ) -> None:
        self.open_requests = 0
        self.last_arrival = -math.inf
        self._engine = engine
        self._on_arrival = on_arrival
        self._on_end = on_end

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Other routes than the completions are drained like them, but not measured."""
        reply = Reply(self._engine.driver, time.time())
        measured = request.method == "POST" and request.path in _COMPLETIONS
        if request.method != "GET":
            self.last_arrival = time.monotonic()
        if measured:
            self._on_arrival()
        self.open_requests += 1
        try:
            return await self._forward(request, reply, measured=measured)
        finally:
            self.open_requests -= 1
            reply.ended = time.time()
            if measured:
                self._on_end(reply)

    async def _forward(
        self, request: web.Request, reply: Reply, *, measured: bool
    ) -> web.StreamResponse:
        reply.outcome = "refused"
        body = await request.read()
        reply.outcome = "cancelled"
        if measured and reply.driver.streams_need_usage and (changed := with_usage(body)):
            body, reply.hides_usage = changed, True
        # The body has been decoded, and the reply must be readable here.
        dropped = ("accept-encoding", "content-encoding", "content-length")
        try:
            answer = await self._engine.session.request(
                request.method,
                URL(f"{self._engine.url}{request.rel_url.raw_path_qs}", encoded=True),
                headers=_end_to_end(request.headers, *dropped),
                data=body or None,
                allow_redirects=False,
            )
        except UNREACHABLE:
            reply.outcome = "failed"
            raise _unreachable() from None
        async with answer:
            if answer.content_type == "text/event-stream":
                return await _stream(request, answer, reply)
            return await _whole(answer, reply, measured=measured)


async def _whole(answer: aiohttp.ClientResponse, reply: Reply, *, measured: bool) -> web.Response:
    try:
        body = await answer.read()
    except UNREACHABLE:
        reply.outcome = "failed"
        raise _unreachable() from None
    reply.complete(answer.status)
    if measured and answer.ok:
        reply.read(body)
    headers = _end_to_end(answer.headers, "content-length")
    return web.Response(body=body, status=answer.status, headers=headers)


async def _stream(
    request: web.Request, answer: aiohttp.ClientResponse, reply: Reply
) -> web.StreamResponse:
    headers = _end_to_end(answer.headers, "content-length")
    response = web.StreamResponse(status=answer.status, headers=headers)
    try:
        await response.prepare(request)
        while chunk := await _next_chunk(answer):
            if events := reply.pass_on(chunk, time.time()):
                await response.write(events)
        await response.write(reply.rest())
    except ConnectionError:
        return response  # The client has left.
    if chunk is None:
        # The client must see it cut short, and not take it for whole.
        reply.outcome = "failed"
        if request.transport:
            request.transport.close()
    else:
        reply.complete(answer.status)
    return response


async def _next_chunk(answer: aiohttp.ClientResponse) -> bytes | None:
    """Empty at the end, and None if the engine broke off."""
    try:
        return await answer.content.readany()
    except UNREACHABLE:
        return None


def _unreachable() -> ApiError:
    return ApiError(503, "unavailable", "the engine does not answer")


def _end_to_end(headers: CIMultiDictProxy[str], *dropped: str) -> CIMultiDict[str]:
    unwanted = _OF_ONE_HOP.union(dropped)
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in unwanted)
