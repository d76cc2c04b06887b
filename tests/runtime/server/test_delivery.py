import asyncio
import contextlib
import socket

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from specrelease_api.outcomes import Ending, RequestOutcome
from specrelease_pod.serving.errors import ApiError
from specrelease_runtime.server import delivery


@contextlib.asynccontextmanager
async def idle_client(handler, request):
    """One that sends `request`, and then neither sends nor reads."""
    async with RawTestServer(handler, host="127.0.0.1") as server:
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(("127.0.0.1", server.port))
            client.sendall(request)
            yield


async def test_a_reader_that_stalls_is_dropped(monkeypatch):
    monkeypatch.setattr(delivery, "STALL_SECONDS", 0.1)
    outcome = asyncio.Future()

    async def endless():
        while True:
            yield {"text": "x" * 10_000}

    async def handler(http):
        response = await delivery.send_events(http, endless(), ending := Ending())
        outcome.set_result(ending.outcome)
        return response

    async with idle_client(handler, b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"):
        assert await outcome is RequestOutcome.ABANDONED


async def test_a_body_that_never_comes_is_given_up_on(monkeypatch):
    monkeypatch.setattr(delivery, "STALL_SECONDS", 0.1)
    status = asyncio.Future()

    async def handler(http):
        try:
            await delivery.read_body(http)
        except ApiError as error:
            status.set_result(error.status)
        return web.Response()

    async with idle_client(handler, b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"):
        assert await status == 408


@pytest.mark.parametrize("streamed", [False, True])
async def test_others_have_turns_while_a_long_reply_is_made(streamed):
    items, turns = [{"text": letter * 1000} for letter in "abcd" * 50], []

    def make():
        for number, item in enumerate(items):
            asyncio.get_running_loop().call_soon(turns.append, number)
            assert number - len(turns) < 100
            yield item

    async def backlog():
        for item in make():
            yield item

    async def handler(http):
        if streamed:
            return await delivery.send_events(http, backlog(), Ending())
        return await delivery.send_json(http, {"all": [{}, {"items": make()}], "none": []})

    async with (
        RawTestServer(handler, host="127.0.0.1") as server,
        aiohttp.request("GET", server.make_url("/")) as response,
    ):
        if streamed:
            assert (await response.text()).count("data: {") == len(items)
        else:
            assert await response.json() == {"all": [{}, {"items": items}], "none": []}
