"""Pods that misbehave, on real sockets."""

import asyncio
import contextlib
import itertools

import aiohttp
import pytest
from aiohttp import web

from specrelease_api.control import CONTROL_PATH, Report
from specrelease_api.ladder import Rung
from specrelease_operator import links as links_module
from specrelease_operator.links import Links, Peer
from tests.links import OURS
from tests.runtime.pods import eventually, free_ports

REPORT = Report(release_id="r", boot_id="b", rung=Rung.ENABLED)


@contextlib.asynccontextmanager
async def pods(monkeypatch, **scripts):
    """One pod for each script, at an address of its own, and the links of each one's release."""
    dials = dict.fromkeys(scripts, 0)
    names = {f"127.0.0.{number}": name for number, name in enumerate(scripts, 1)}

    async def connect(request):
        name, socket = names[request.url.host], web.WebSocketResponse()
        await socket.prepare(request)
        dials[name] += 1
        with contextlib.suppress(ConnectionError):
            for text in scripts[name]():
                await socket.send_str(text)
                await asyncio.sleep(0)
            await socket.receive()
        return socket

    app, (port,) = web.Application(), free_ports(1)
    app.router.add_get(CONTROL_PATH, connect)
    monkeypatch.setattr(links_module, "CONTROL_PORT", port)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    tls = OURS.pod.accepting(OURS.operator.certificate)
    for address in names:
        await web.TCPSite(runner, address, port, ssl_context=tls).start()
    async with aiohttp.ClientSession() as session:
        releases = {name: Links(session, OURS, lambda: None) for name in scripts}
        for address, name in names.items():
            releases[name].follow({"pod": Peer(address)})
        yield {name: links.by_pod["pod"] for name, links in releases.items()}, dials
        for links in releases.values():
            links.follow({})
    await runner.cleanup()


async def test_a_malformed_report_is_no_report_and_troubles_no_other_release(monkeypatch, caplog):
    good = REPORT.model_dump_json()
    scripts = {
        "text": lambda: [good, "a secret"],
        "nested": lambda: [good, "[" * 100_000],
        "rung": lambda: [good, good.replace("ENABLED", "a secret")],
        "huge": lambda: [good, REPORT.replace(obstacle="x" * 3_000_000).model_dump_json()],
        "sound": lambda: [good],
    }
    async with pods(monkeypatch, **scripts) as (links, dials):

        async def are_dialled_again():
            return sorted(dials.values())[1] > 1

        await eventually(are_dialled_again)
        assert (links["sound"].report, dials["sound"]) == (REPORT, 1)
    assert "a secret" not in caplog.text


@pytest.mark.timeout(60)
async def test_a_pod_that_floods_is_read_no_faster_than_the_limit(monkeypatch):
    def flood():
        return (REPORT.replace(disable_count=it).model_dump_json() for it in itertools.count())

    loop = asyncio.get_running_loop()
    started = loop.time()
    async with pods(monkeypatch, loud=flood) as (links, _):

        async def is_past_its_burst():
            return links["loud"].report and links["loud"].report.disable_count > 90

        await eventually(is_past_its_burst)
        assert links["loud"].report.disable_count <= 82 + 20 * (loop.time() - started)
