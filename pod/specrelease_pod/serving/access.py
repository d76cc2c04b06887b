"""Every reply's request ID, and the access log. Of what a client wrote, only that ID is logged.

Every reply has an `X-Request-Id`: the client's own, if that is up to 128 letters, digits and
`_.:=/+-`, or else a new one. With `SPECRELEASE_ACCESS_LOG=true`, each request but probes and
scrapes gets a line, on any engine.

- `requestId`, `method`, `status`, `seconds`, `remote`: As usual. The ID is the only text of a
  client's that is logged.
- `route`: Such as `/v1/completions`. Never a query, or a path that is not known.
- `whole`: False if the reply was cut off, as when its client hung up.
"""

import logging
import re
import time
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler

REQUEST_ID = "X-Request-Id"
ROUTE = web.RequestKey("route", str)
"""For a handler of any path to say which known one this is."""
_WELL_FORMED = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
_UNLOGGED = ("/health", "/metrics")
_ID, _STATUS = web.RequestKey("request_id", str), web.RequestKey("status", int)
_log = logging.getLogger(__name__)


def request_id(request: web.Request) -> str:
    """The client's own, unless it could be other than an ID."""
    if _ID not in request:
        given = request.headers.get(REQUEST_ID, "")
        request[_ID] = given if _WELL_FORMED.fullmatch(given) else uuid.uuid4().hex
    return request[_ID]


def trace(app: web.Application, *, logs: bool) -> None:
    async def echo(request: web.Request, response: web.StreamResponse) -> None:
        response.headers[REQUEST_ID], request[_STATUS] = request_id(request), response.status

    @web.middleware
    async def log(request: web.Request, handler: Handler) -> web.StreamResponse:
        """aiohttp's own would leave out a request whose client has hung up."""
        began, response = time.monotonic(), None
        try:
            response = await handler(request)
            return response
        finally:
            if request.path not in _UNLOGGED:
                _write(request, response, time.monotonic() - began)

    app.on_response_prepare.append(echo)
    if logs:
        app.middlewares.insert(0, log)


def _write(request: web.Request, response: web.StreamResponse | None, seconds: float) -> None:
    status = request.get(_STATUS) if response is None else response.status
    # A path that was not served, or the variable part of one, is a client's own text.
    resource = request.match_info.route.resource
    route = request.get(ROUTE) or (resource.canonical if resource is not None else None)
    line = {
        "requestId": request_id(request),
        "method": request.method,
        "route": route,
        "status": status,
        "whole": response is not None,
        "seconds": round(seconds, 4),
        "remote": request.remote,
    }
    words = " ".join(str(line[it] or "-") for it in ("method", "route", "status", "requestId"))
    _log.info("%s in %.3f s", words, seconds, extra={"fields": line})
