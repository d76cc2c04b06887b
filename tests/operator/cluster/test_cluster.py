from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio.client import ApiClient, Configuration

from specrelease_operator.cluster import ClusterError, Kind, Namespace


@asynccontextmanager
async def answering(status, text):
    async def answer(_):
        return web.Response(status=status, text=text)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with (
        TestServer(app) as server,
        ApiClient(Configuration(f"http://127.0.0.1:{server.port}")) as client,
    ):
        yield Namespace(client, "team")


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
    async with answering(status, text) as namespace:
        with pytest.raises(ClusterError, match=words):
            await namespace.get(Kind.Pod, "a")


async def test_a_write_to_what_was_just_deleted_is_a_conflict():
    async with answering(404, '{"kind": "Status", "message": "not found"}') as namespace:
        manifest = Kind.Service.manifest({"name": "a"})
        for write in (namespace.replace(manifest), namespace.merge(Kind.Service, "a", {})):
            with pytest.raises(ClusterError) as caught:
                await write
            assert caught.value.is_conflict
