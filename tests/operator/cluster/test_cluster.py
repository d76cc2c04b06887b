from contextlib import asynccontextmanager
from unittest import mock

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio.client import ApiClient, Configuration

from specrelease_operator import cluster
from specrelease_operator.cluster import ClusterError, Kind, Namespace


@asynccontextmanager
async def answering(status, text, headers=None):
    async def answer(_):
        return web.Response(status=status, text=text, headers=headers)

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


async def test_after_a_429_no_call_is_made_for_as_long_as_was_asked(monkeypatch):
    now, waits = [0.0], []

    async def sleep(seconds):
        waits.append(seconds)
        now[0] += seconds

    monkeypatch.setattr(cluster, "time", mock.Mock(monotonic=lambda: now[0]))
    monkeypatch.setattr(cluster, "asyncio", mock.Mock(sleep=sleep))
    async with answering(429, "slow down", {"Retry-After": "8"}) as namespace:
        await namespace.evict({"metadata": {"name": "a", "uid": "1"}})
        for asking in (namespace, namespace.beside("other")):
            with pytest.raises(ClusterError):
                await asking.get(Kind.Pod, "a")
    assert waits == [8]
