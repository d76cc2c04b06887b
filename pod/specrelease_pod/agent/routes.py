"""The routes that the agent answers by itself.

The agent answers `/health` and `/metrics` itself, with no key. The limits on the body and the
headers apply as on the built-in engine.
"""

import asyncio
import time

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from specrelease_api import pod
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.relay import is_measured
from specrelease_pod.agent.replies import Reply
from specrelease_pod.serving.access import trace
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import unavailable
from specrelease_pod.serving.keys import Keys
from specrelease_pod.serving.listening import close_after, explain, refuse

_REPLY = web.RequestKey("reply", Reply)
_HEALTH_SECONDS = 3  # Within the five of the kubelet's probes.


def serving_app(config: Config, agent: Agent) -> web.Application:
    keys = Keys(config, agent.metrics.requests, fallback=agent.engine.keys)

    async def health(_: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                is_healthy = await agent.engine.is_healthy()
        except TimeoutError:
            # Load alone must fail no probe, and the watchdog judges an engine that has work.
            is_healthy = agent.engine.has_work
        if not is_healthy:
            raise unavailable(agent.engine.hang or "the engine is loading, or has stopped")
        return web.json_response({"status": "ok"})

    async def metrics(_: web.Request) -> web.Response:
        theirs = await agent.engine.metrics()
        body = agent.metrics.text(agent.state.report, agent.engine.drafts(theirs)) + theirs.encode()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def relay(request: web.Request) -> web.StreamResponse:
        keys.check(request)
        return await agent.relay.handle(request, request[_REPLY])

    async def close_if_due(_: web.Request, response: web.StreamResponse) -> None:
        close_after(response, leaving=agent.state.terminating or not agent.takes_requests)

    app = web.Application(
        client_max_size=config.max_body_bytes, middlewares=[_count(agent), _guard(config)]
    )
    app.on_response_prepare.append(close_if_due)
    trace(app, logs=config.access_log)
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", metrics)
    app.router.add_route("*", "/{path:.*}", relay)
    return app


def kubelet_app(agent: Agent) -> web.Application:
    """Its routes change nothing, so they need no certificate."""

    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if agent.takes_requests else 503)

    async def drained(_: web.Request) -> web.Response:
        await agent.drained()
        return web.Response()

    app = web.Application()
    app.router.add_get(pod.READY_PATH, ready)
    app.router.add_get(pod.DRAINED_PATH, drained)
    return app


def _count(agent: Agent) -> Middleware:
    @web.middleware
    async def count(request: web.Request, handler: Handler) -> web.StreamResponse:
        reply = request[_REPLY] = Reply(agent.engine.driver, time.time())
        try:
            response = await handler(request)
            reply.ending.note(response.status)
            return response
        except Exception:
            reply.ending.fail()
            raise
        finally:
            reply.ended = time.time()
            if is_measured(request):
                agent.count(reply)

    return count


def _guard(config: Config) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except Exception as error:
            refusal = explain(error, config)
            if request.writer.output_size:
                raise  # A stream has begun, and the client must see it cut short.
            return refuse(refusal)

    return guard
