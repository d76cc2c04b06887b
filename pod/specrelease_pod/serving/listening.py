"""What any process that serves clients needs: our own front, or a stock engine's agent."""

import contextlib
import logging
import ssl
from http import HTTPStatus

from aiohttp import web
from prometheus_client import disable_created_metrics

from specrelease_api.bundle import release_id
from specrelease_api.logs import log_release, start_logging
from specrelease_pod.fault import describe
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError, too_large
from specrelease_pod.serving.malformed import ApiRunner

LOGGED_PACKAGES = "specrelease_pod", "specrelease_runtime"
_log = logging.getLogger(__name__)


class FatalError(Exception):
    """The server cannot start, or cannot go on."""


def prepare(config: Config) -> None:
    start_logging(*LOGGED_PACKAGES)
    log_release(release_id(config.bundle), failure_epoch=0)
    # An empty key would leave the server open, and no header can carry white space at its end.
    if (key := config.api_key) is not None and (not key or key != key.strip()):
        raise FatalError("the API key is empty, or has white space or a line break around it")
    # Its complaints about malformed HTTP quote the bytes that were sent.
    logging.getLogger("aiohttp.server").addFilter(_without_traceback)
    disable_created_metrics()  # type: ignore[no-untyped-call]


def explain(error: Exception, config: Config) -> ApiError:
    match error:
        case ApiError():
            return error
        case web.HTTPRequestEntityTooLarge():
            return too_large(config.max_body_bytes)
        case web.HTTPException():
            return ApiError(error.status, error.reason.lower().replace(" ", "_"), error.reason)
        case web.RequestPayloadError() | ConnectionError():
            return ApiError(400, "invalid_body", "the body could not be read")
    _log.error("a request failed with %s", describe(error))
    return ApiError(500, "internal_error", "the server failed on this request")


def refuse(error: ApiError) -> web.Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else {}
    return web.json_response(error.to_json(), status=error.status, headers=headers)


def close_after(response: web.StreamResponse, *, leaving: bool) -> None:
    """A connection that is kept open brings all its requests to one pod. That pod may be leaving,
    or would seem to refuse more than the others only because one client's mistakes stay with it.
    """
    if leaving or response.status >= HTTPStatus.BAD_REQUEST:
        response.force_close()
        response.headers["Connection"] = "close"


async def listen(
    stack: contextlib.AsyncExitStack,
    app: web.Application,
    host: str | None,
    port: int,
    tls: ssl.SSLContext | None = None,
) -> None:
    runner = ApiRunner(app, handler_cancellation=True, shutdown_timeout=0.25)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, port, backlog=1024, ssl_context=tls).start()
    except OSError as error:
        where = f"{host} port {port}" if host else f"port {port}"
        raise FatalError(f"cannot listen on {where}: {error.strerror}") from error


def _without_traceback(record: logging.LogRecord) -> bool:
    record.exc_info = None
    return True
