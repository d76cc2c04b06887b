"""The serving port: a request goes to the engine, and its reply comes back as it is made.

The agent measures the routes that generate. The others are drained, but count toward neither the
gate nor exposure. To count a stream's tokens on vLLM and SGLang, it sets
`stream_options.include_usage`, and drops the extra event unless the client asked for it. A reply
that is not streamed shows no first token, so its whole time counts as decoding, which understates a
gain.
"""

import contextlib
import json
import math
import time
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from specrelease_pod.agent.adapters import Loading
from specrelease_pod.agent.chat_shape import check_chat
from specrelease_pod.agent.engine import UNREACHABLE, StockEngine
from specrelease_pod.agent.fairness import Fairness
from specrelease_pod.agent.plain_text import PlainText
from specrelease_pod.agent.relayed import Relayed, generates, infers, is_templated
from specrelease_pod.agent.replies import Reply, as_object, choices_asked, with_usage
from specrelease_pod.serving.access import ROUTE
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError, unavailable

_OF_ONE_HOP = {"connection", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}


class Relay:
    def __init__(self, config: Config, engine: StockEngine, on_arrival: Callable[[], None]) -> None:
        self.open_requests = 0
        self.last_arrival = -math.inf
        self._loading = Loading(config)
        self._relayed = Relayed([*config.relay_routes, *self._loading.routes])
        self._fairness = Fairness(config)
        self._plain_text = PlainText(config.special_tokens)
        self._checks_chats = config.bundle.runtime.engine == "llama.cpp"
        self._name, *others = config.model_names
        self._aliases = others if engine.driver.has_one_name else []
        self._proxy_lag = config.proxy_lag_seconds
        self._engine = engine
        self._on_arrival = on_arrival

    def is_quiet(self, since: float) -> bool:
        """Proxies cannot be asked whether they have stopped sending, so this waits and sees."""
        latest = max(since, self.last_arrival)
        return not self.open_requests and time.monotonic() >= latest + self._proxy_lag

    async def handle(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        """Routes that generate nothing are drained too, but not measured."""
        is_alias = any(request.path == f"/v1/models/{it}" for it in self._aliases)
        named = f"/v1/models/{self._name}" if is_alias else request.path
        path = self._relayed.path_for(request.method, named)
        if is_measured(request):
            request[ROUTE] = path
        query = request.rel_url.raw_query_string
        url = URL(f"{self._engine.url}{path}{'?' if query else ''}{query}", encoded=True)
        if request.method != "GET":
            self.last_arrival = time.monotonic()
        self.open_requests += 1
        try:
            return await self._forward(request, url, reply, measured=is_measured(request))
        finally:
            self.open_requests -= 1

    async def _forward(
        self, request: web.Request, url: URL, reply: Reply, *, measured: bool
    ) -> web.StreamResponse:
        body, engine = await self._prepared(request, reply), self._engine
        if engine.hang:
            raise unavailable(engine.hang)
        if measured:
            self._on_arrival()
        # The body has been decoded, and the reply must be readable here.
        dropped = ("accept-encoding", "content-encoding", "content-length")
        barred = self._fairness.barred_headers(request.headers)
        headers = _end_to_end(request.headers, *dropped, *barred)
        headers.update(engine.credentials)
        if isinstance(body, aiohttp.Payload):
            headers["Content-Type"] = body.content_type
        try:
            async with engine.waiting(for_tokens=measured):
                answer = await engine.session.request(
                    request.method, url, headers=headers, data=body or None, allow_redirects=False
                )
        except UNREACHABLE:
            raise _unreachable() from None
        reply.ending.note(answer.status)
        async with answer:
            if answer.content_type == "text/event-stream":
                return await _stream(engine, request, answer, reply)
            response = await _whole(engine, answer, reply, measured=measured)
            if self._aliases and request.path == "/v1/models" and answer.ok and response.body:
                response.body = self._with_aliases(await answer.read())
            return response

    async def _prepared(self, request: web.Request, reply: Reply) -> bytes | aiohttp.Payload:
        """Written anew, so that the engine cannot read in it what the checks did not."""
        path, is_inference = request.path, infers(request.method, request.path)
        if is_inference and path.endswith("/transcriptions"):
            return await self._form(request)
        body = await request.read()
        asked = as_object(body)
        if request.method == "POST":
            self._loading.check(path, asked)
        if asked is None:
            # llama.cpp answers this with 500, which would let any client make its pods fail.
            if is_inference:
                raise ApiError(400, "invalid_body", "the body is not a JSON object")
            return body
        if is_templated(path, asked):
            self._plain_text.check(asked)
        if is_inference and self._checks_chats:
            check_chat(path, asked)
        sent = self._fairness.ranked(asked)
        if is_inference:
            sent = self._fairness.salted(sent)
        if asked.get("model") in self._aliases:
            sent = sent | {"model": self._name}
        reply.unfinished = choices_asked(asked)
        # With this, llama.cpp leaves out what would show a stream's end.
        reply.ending.whole = "response_fields" in asked
        if reply.driver.streams_need_usage and path.endswith("/completions"):
            counted = with_usage(sent)
            reply.hides_usage, sent = counted is not None, counted or sent
        return json.dumps(sent).encode()

    async def _form(self, request: web.Request) -> aiohttp.Payload:
        form = aiohttp.FormData(default_to_multipart=True)
        try:
            for name, it in (await request.post()).items():
                if isinstance(it, web.FileField):
                    form.add_field(
                        name, it.file, filename=it.filename, content_type=it.content_type
                    )
                else:
                    text = it if isinstance(it, str) else it.decode()
                    self._plain_text.check({name: text})
                    form.add_field(name, text)
        except (ValueError, LookupError):
            raise ApiError(400, "invalid_body", "the body is not a form") from None
        return form()

    def _with_aliases(self, body: bytes) -> bytes:
        listing = as_object(body) or {}
        cards = listing.get("data", [])
        cards += [card | {"id": alias} for card in cards[:1] for alias in self._aliases]
        return json.dumps(listing).encode()


def is_measured(request: web.Request) -> bool:
    return generates(request.method, request.path)


async def _whole(
    engine: StockEngine, answer: aiohttp.ClientResponse, reply: Reply, *, measured: bool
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
    engine: StockEngine, request: web.Request, answer: aiohttp.ClientResponse, reply: Reply
) -> web.StreamResponse:
    headers = _end_to_end(answer.headers, "content-length")
    measured = is_measured(request)
    response = web.StreamResponse(status=answer.status, headers=headers)
    with contextlib.suppress(_ClientLeft):
        await _to_client(response.prepare(request))
        try:
            async with engine.waiting(for_tokens=measured) as wait:
                while chunk := await answer.content.readany():
                    events = reply.pass_on(chunk, time.time())
                    engine.follow(reply)
                    if events:
                        wait.for_tokens = False
                        await _to_client(response.write(events))
                        wait.for_tokens = measured
        except UNREACHABLE:
            # The client must see it cut short, and not take it for whole.
            reply.ending.fail()
            if request.transport:
                request.transport.close()
        else:
            await _to_client(response.write(reply.rest()))
            reply.end_stream()
    return response


class _ClientLeft(Exception):
    """Apart from the same errors of the engine's connection."""


async def _to_client(write: Awaitable[object]) -> None:
    try:
        await write
    except ConnectionError:
        raise _ClientLeft from None


def _unreachable() -> ApiError:
    return unavailable("the engine does not answer")


def _end_to_end(headers: CIMultiDictProxy[str], *dropped: str) -> CIMultiDict[str]:
    unwanted = _OF_ONE_HOP.union(dropped)
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in unwanted)
