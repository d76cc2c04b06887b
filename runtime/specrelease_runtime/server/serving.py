"""What any process that serves clients needs: our own front, or a stock engine's agent."""

import contextlib
import logging

from aiohttp import web
from prometheus_client import disable_created_metrics

from specrelease_api.bundle import release_id
from specrelease_api.logs import log_release, start_logging
from specrelease_runtime.server.config import Config

# Proxies learn late that a pod is going, and send it requests meanwhile.
QUIET_SECONDS = 2.0
SHORT_BUCKETS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
LONG_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
OUTCOMES = ("completed", "cancelled", "refused", "shed", "failed")


class FatalError(Exception):
    """The server cannot start, or cannot go on."""


def prepare(config: Config) -> None:
    start_logging("specrelease_runtime")
    log_release(release_id(config.bundle), failure_epoch=0)
    # An empty key would leave the server open, and no header can carry white space at its end.
    if (key := config.api_key) is not None and (not key or key != key.strip()):
        raise FatalError("the API key is empty, or has white space or a line break around it")
    # Its complaints about malformed HTTP quote the bytes that were sent.
    logging.getLogger("aiohttp.server").addFilter(_without_traceback)
    disable_created_metrics()  # type: ignore[no-untyped-call]


async def listen(
    stack: contextlib.AsyncExitStack, app: web.Application, host: str | None, port: int
) -> None:
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.25)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        where = f"{host} port {port}" if host else f"port {port}"
        raise FatalError(f"cannot listen on {where}: {error.strerror}") from error


def _without_traceback(record: logging.LogRecord) -> bool:
    record.exc_info = None
    return True
