import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio.client import ApiClient, Configuration

from specrelease_operator.cluster import ApiError, Kind, Namespace


@pytest.mark.parametrize(
    ("status", "text", "words"),
    [
        (200, "<html>Sign in</html>", "not a Kubernetes API server"),
        (200, "[]", "not a Kubernetes API server"),
        (503, '{"error": "x"}', "HTTP 503"),
        (403, '{"kind": "Status", "message": "not you"}', "^not you$"),
    ],
)
async def test_whatever_a_proxy_answers_is_an_api_error(status, text, words):
    async def answer(_):
        return web.Response(status=status, text=text)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with (
        TestServer(app) as server,
        ApiClient(Configuration(f"http://127.0.0.1:{server.port}")) as client,
    ):
        with pytest.raises(ApiError, match=words):
            await Namespace(client, "team").get(Kind.Pod, "a")
