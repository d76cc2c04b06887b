import asyncio
from datetime import UTC, datetime

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client import REGISTRY

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.log_entry import LogEntrySpec
from specrelease_api.reasons import Reason
from specrelease_operator.act import webhook
from tests.runtime.pods import free_ports

EVENT = DisableEventSpec(
    **dict(Reason.PROPOSER_FAILED.cause("<!channel> & <https://example.com|click>")) | {"pod": "a"},
    release_id="sha256:0",
    revision="0",
    attempt=1,
    scope="Pod",
    failure_epoch=2,
    state_before="ENABLED",
    state_after="TARGET_ONLY",
    time=datetime.now(UTC),
)


def count(result):
    return REGISTRY.get_sample_value("specrelease_operator_webhook_posts_total", {"result": result})


async def post(url_file, result):
    before = count(result)
    async with aiohttp.ClientSession() as session, asyncio.timeout(30):
        hook = webhook.Webhook(str(url_file), session, ("Disabled",))
        hook.offer(("team", "chat"), EVENT)
        posting = asyncio.create_task(hook.keep_posting())
        while count(result) == before:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        posting.cancel()


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(webhook, "_RETRY_SECONDS", (0.001,) * 3)


@pytest.mark.parametrize(
    ("answers", "result"),
    [
        ([200], "sent"),
        ([503, 429, 204], "sent"),
        ([500] * 4, "failed"),
        ([404], "failed"),
        ([307], "failed"),
    ],
)
async def test_it_tries_again_only_where_that_can_help(tmp_path, answers, result):
    received = []

    async def answer(request):
        received.append(await request.json())
        headers = {"Retry-After": "0", "Location": "/hook"}
        return web.Response(status=answers[len(received) - 1], headers=headers)

    app = web.Application()
    app.router.add_post("/hook", answer)
    async with TestServer(app) as server:
        (tmp_path / "url").write_text(f"{server.make_url('/hook')}\n")
        await post(tmp_path / "url", result)
    assert len(received) == len(answers)
    assert "team/chat: speculation was disabled in pod a automatically" in received[0]["text"]
    assert "&lt;!channel&gt; &amp; &lt;https" in received[0]["text"]


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}/secret", "secret", None])
async def test_a_url_that_does_not_work_is_never_logged(tmp_path, caplog, url):
    if url:
        (tmp_path / "url").write_text(url.format(*free_ports(1)))
    await post(tmp_path / "url", "failed")
    assert "cannot post" in caplog.text and "secret" not in caplog.text


async def test_a_storm_is_dropped_and_counted():
    hook, before = webhook.Webhook("url", None, ("Disabled",)), count("dropped")
    for _ in range(10_005):
        hook.offer(("team", "chat"), EVENT)
    assert count("dropped") - before == 5


async def test_a_stop_of_a_thousand_releases_is_told_whole_in_forty_posts(tmp_path):
    received = asyncio.Queue()

    async def answer(request):
        received.put_nowait((await request.json())["text"])
        return web.Response()

    app = web.Application()
    app.router.add_post("/hook", answer)
    async with TestServer(app) as server, aiohttp.ClientSession() as session, asyncio.timeout(30):
        (tmp_path / "url").write_text(str(server.make_url("/hook")))
        hook = webhook.Webhook(str(tmp_path / "url"), session, ("Disabled",))
        for number in range(1000):
            hook.offer(("team", f"r{number}"), EVENT)
        posting = asyncio.create_task(hook.keep_posting())
        told = "".join([await received.get() for _ in range(40)])
        posting.cancel()
    assert all(f"team/r{number}:" in told for number in range(1000))


async def test_only_the_chosen_events_of_the_log_are_posted():
    hook = webhook.Webhook("url", None, ("Held",))
    entry = LogEntrySpec(time=EVENT.time, event="Held", revision="0", message="it stops", by="ann")
    for told in (EVENT, entry.replace(event="Sealed"), entry.replace(reason="<!here>\nINC-1")):
        hook.offer(("team", "chat"), told)
    text = hook._waiting.get_nowait()
    assert text.startswith("team/chat: Held by ann: it stops\nReason: &lt;!here&gt; INC-1\n")
    assert hook._waiting.empty()
