"""The routes that the agent answers by itself."""

from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from specrelease_api import pod
from specrelease_runtime.server.config import Config
from specrelease_runtime.server.control import bears
from specrelease_runtime.server.errors import ApiError

if TYPE_CHECKING:
    from specrelease_runtime.agent.agent import Agent


def serving_app(config: Config, agent: "Agent") -> web.Application:
    async def health(_: web.Request) -> web.Response:
        if not await agent.engine.is_healthy():
            raise ApiError(503, "unavailable", "the engine is loading, or has stopped")
        return web.json_response({"status": "ok"})

    async def metrics(_: web.Request) -> web.Response:
        theirs = await agent.engine.metrics()
        body = agent.metrics.text(agent.state.report, agent.engine.drafts(theirs)) + theirs.encode()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def close_if_leaving(_: web.Request, response: web.StreamResponse) -> None:
        """A connection that is kept open would go on bringing requests to an unready pod."""
        if agent.state.terminating or not agent.takes_requests:
            response.force_close()
            response.headers["Connection"] = "close"

    app = web.Application(client_max_size=config.max_body_bytes, middlewares=[_guard(config)])
    app.on_response_prepare.append(close_if_leaving)
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", metrics)
    app.router.add_route("*", "/{path:.*}", agent.relay.handle)
    return app


def add_pod_routes(app: web.Application, agent: "Agent") -> None:
    """For the kubelet. They change nothing, so they need no token."""

    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if agent.takes_requests else 503)

    async def drained(_: web.Request) -> web.Response:
        await agent.drained()
        return web.Response()

    app.router.add_get(pod.READY_PATH, ready)
    app.router.add_get(pod.DRAINED_PATH, drained)


def _guard(config: Config) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            key = None if request.path in ("/health", "/metrics") else config.api_key
            if key and not bears(request, pod.token_hash(key)):
                raise ApiError(401, "invalid_api_key", "a valid API key is needed")
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            message = f"the body is larger than {config.max_body_bytes} bytes"
            refusal = ApiError(413, "body_too_large", message)
        except (web.RequestPayloadError, ConnectionError):
            refusal = ApiError(400, "invalid_body", "the body could not be read")
        except ApiError as error:
            refusal = error
        return web.json_response(refusal.to_json(), status=refusal.status)

    return guard
