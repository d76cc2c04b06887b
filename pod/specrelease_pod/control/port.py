"""The control port: a WebSocket over mutual TLS, directives down and reports up."""

import contextlib
import logging
from collections.abc import Callable

from aiohttp import WSCloseCode, WSMsgType, web
from pydantic import ValidationError

from specrelease_api.control import CONTROL_PATH, Directive
from specrelease_pod.control.state import Feed, PodState
from specrelease_pod.serving import background
from specrelease_pod.serving.config import ControlPort
from specrelease_pod.serving.listening import listen

_log = logging.getLogger(__name__)


async def listen_for_operator(
    stack: contextlib.AsyncExitStack,
    host: str | None,
    control: ControlPort,
    state: PodState,
    obey: Callable[[Directive], None],
) -> None:
    async def connect(request: web.Request) -> web.WebSocketResponse:
        def hang_up(_: str) -> None:
            if request.transport:
                request.transport.abort()

        socket = web.WebSocketResponse(compress=False)
        await socket.prepare(request)
        with state.feed() as feed:
            # The operator dials again, and does not take silence for a pod with no news.
            reporting = background.start("reporting", _report(socket, feed), hang_up)
            try:
                await _obey(socket, state, obey)
            finally:
                reporting.cancel()
        return socket

    app = web.Application()
    app.router.add_get(CONTROL_PATH, connect)
    await listen(stack, app, host, control.port, control.tls)


async def _report(socket: web.WebSocketResponse, feed: Feed) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            await socket.send_json((await feed.next()).to_json())


async def _obey(
    socket: web.WebSocketResponse, state: PodState, obey: Callable[[Directive], None]
) -> None:
    async for message in socket:
        if message.type is not WSMsgType.TEXT:
            await socket.close(code=WSCloseCode.UNSUPPORTED_DATA, message=b"send text frames")
            return
        try:
            # An image is frozen with its revision, so the operator may be newer than it.
            directive = Directive.model_validate_json(message.data, extra="ignore")
        except ValidationError as error:
            fault = error.errors()[0]
            _log.error("a directive is malformed at %s: %s", fault["loc"], fault["msg"])
            await socket.close(code=WSCloseCode.INVALID_TEXT, message=b"malformed directive")
            return
        if state.admit(directive):
            obey(directive)
