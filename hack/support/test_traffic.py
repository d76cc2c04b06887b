import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hack.support.traffic import Ask, Stream

TEXT = {"system_fingerprint": "release", "choices": [{"text": "ab"}]}
USAGE = TEXT | {"choices": [], "usage": {"speculation": {"accepted": 3, "rejected": 1}}}


async def heard(*events, status=200, breaks=False):
    async def complete(request):
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        for event in events:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        if breaks:
            request.transport.close()
        return response

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    async with TestServer(app) as server:
        url = f"http://{server.host}:{server.port}"
        return await asyncio.to_thread(Stream(Ask(0, 2)).run, url, "model")


async def test_a_whole_stream_gives_its_text_its_release_and_its_drafts():
    it = await heard(TEXT, TEXT, USAGE)
    assert (it.error, it.text, it.served_by) == (None, "abab", "release")
    assert (it.accepted, it.rejected) == (3, 1)


@pytest.mark.parametrize(
    ("events", "options", "words"),
    [
        ([TEXT], {}, "cut short"),
        ([TEXT, USAGE], {"breaks": True}, "Error"),
        ([TEXT, {"error": {"message": "the engine failed"}}], {}, "the engine failed"),
        ([], {"status": 503}, "HTTP 503"),
    ],
)
async def test_a_stream_that_is_not_whole_has_an_error(events, options, words):
    assert words in (await heard(*events, **options)).error
