"""HTTP that cannot be parsed reaches no middleware, yet is refused in the API's shape too."""

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from specrelease_pod.serving.errors import ApiError

MAX_LINE_BYTES = 8190
MAX_HEADERS = 128


class ApiRunner(web.AppRunner):
    async def _make_server(self) -> web.Server:
        usual = await super()._make_server()
        return _Server(
            usual.request_handler,
            request_factory=usual.request_factory,
            handler_cancellation=usual.handler_cancellation,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
            max_headers=MAX_HEADERS,
            access_log=None,
        )


class _Server(web.Server):
    def __call__(self) -> web.RequestHandler:
        return _Connection(self, loop=self._loop, **self._kwargs)


class _Connection(web.RequestHandler):
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        response = super().handle_error(request, status, exc, message)
        if isinstance(exc, HttpProcessingError):
            response = web.json_response(_explain(exc).to_json(), status=400)
            response.force_close()
        return response


def _explain(error: HttpProcessingError) -> ApiError:
    """The parser's own message quotes the bytes, which may be a key."""
    if isinstance(error, LineTooLong):
        message = f"a header or the URL is longer than {MAX_LINE_BYTES} bytes"
        return ApiError(400, "header_too_large", message)
    if error.message.startswith("Too many headers"):
        return ApiError(400, "too_many_headers", f"there are more than {MAX_HEADERS} headers")
    return ApiError(400, "invalid_http", "the request is not valid HTTP")
