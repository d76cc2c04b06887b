"""Who gets through on the control link, between the operator's own end and the pod's."""

import asyncio
import contextlib
import ssl

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from specrelease_api.control import CONTROL_PATH, Directive
from specrelease_api.drafter import Drafters
from specrelease_api.ladder import Rung
from specrelease_operator import links as links_module
from specrelease_operator.links import Links, Peer
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.state import PodState
from tests.links import ANOTHER, OURS, control_port, relay
from tests.runtime.pods import eventually, free_ports

pytestmark = pytest.mark.timeout(60)

RELEASE = "the ID of a release"
DIRECTIVE = Directive(release_id=RELEASE, rung=Rung.TARGET_ONLY, drafters=Drafters())


@contextlib.asynccontextmanager
async def dialling(monkeypatch, port, **peer):
    monkeypatch.setattr(links_module, "CONTROL_PORT", port)
    async with aiohttp.ClientSession() as session:
        links = Links(session, OURS, lambda: None)
        links.follow({"pod": Peer("127.0.0.1", **peer)})
        yield links.by_pod["pod"]
        links.follow({})


async def until(holds):
    async def probe():
        return holds()

    await eventually(probe)


def with_no_certificate():
    context = ssl.create_default_context(cadata=OURS.pod.certificate)
    context.check_hostname = False
    return context


@pytest.mark.parametrize(
    "tls",
    [
        pytest.param(None, id="plain text with the token"),
        pytest.param(with_no_certificate(), id="no certificate"),
        pytest.param(ANOTHER.operator.dialling(OURS.pod.certificate), id="another release's"),
        pytest.param(OURS.pod.dialling(OURS.pod.certificate), id="the pod's own"),
    ],
)
async def test_a_pod_talks_to_nobody_but_its_operator(tls):
    (port,), token = free_ports(1), {"Authorization": f"Bearer {OURS.token}"}
    where = f"127.0.0.1:{port}{CONTROL_PATH}"
    async with (
        control_port(port, PodState(RELEASE, Disables(None)), print),
        aiohttp.ClientSession(headers=token) as session,
    ):
        with pytest.raises(aiohttp.ClientConnectionError):
            await session.ws_connect(f"{'https' if tls else 'http'}://{where}", ssl=tls or True)
        async with session.ws_connect(f"https://{where}", ssl=OURS.tls) as socket:
            assert (await socket.receive_json())["releaseId"] == RELEASE


@pytest.mark.parametrize(
    "tls",
    [
        pytest.param(None, id="plain text"),
        pytest.param(ANOTHER.pod.accepting(OURS.operator.certificate), id="another release's"),
    ],
)
async def test_the_operator_says_nothing_to_a_stranger_however_often_it_fails(
    monkeypatch, caplog, tls
):
    asked, (port,) = [], free_ports(1)

    async def answer(request):
        asked.append(request.path)
        return web.Response()

    monkeypatch.setattr(links_module, "_REDIAL_SECONDS", (0.01, 0.01))
    server = RawTestServer(answer, port=port)
    await server.start_server(ssl=tls)
    async with dialling(monkeypatch, port) as link:
        await until(lambda: caplog.text.count("does not prove its key") >= 3)
        assert link.report is None and CONTROL_PATH not in asked
    await server.close()


async def test_a_pod_cannot_redirect_the_operator_to_plain_text(monkeypatch, caplog):
    async def report(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_json(PodState(RELEASE, Disables(None)).report.to_json())
        await socket.receive()
        return socket

    async def redirect(_):
        raise web.HTTPTemporaryRedirect(plain.make_url(CONTROL_PATH))

    server = RawTestServer(redirect)
    await server.start_server(ssl=OURS.pod.accepting(OURS.operator.certificate))
    async with RawTestServer(report) as plain, dialling(monkeypatch, server.port) as link:
        await until(lambda: link.report or "plain text" in caplog.text)
        assert link.report is None
    await server.close()


async def test_the_wire_shows_no_token_key_directive_or_report(monkeypatch):
    obeyed, (port,) = asyncio.Queue(), free_ports(1)
    async with control_port(port, PodState(RELEASE, Disables(None)), obeyed.put_nowait):
        with relay(port) as (near, seen):
            async with dialling(monkeypatch, near) as link:
                await until(lambda: link.report)
                await link.send(DIRECTIVE, term=1)
                key = (await obeyed.get()).drafters.key
    assert key == OURS.drafter_key(RELEASE, is_first_generation=False) and seen
    for words in (OURS.token, key, RELEASE, "TARGET_ONLY", "Bearer", CONTROL_PATH):
        assert words.encode() not in seen


async def test_a_pod_of_the_first_generation_gets_its_token_and_its_own_drafter_key(monkeypatch):
    heard, (port,) = asyncio.Queue(), free_ports(1)

    async def answer(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_json(PodState(RELEASE, Disables(None)).report.to_json())
        heard.put_nowait((request.headers["Authorization"], await socket.receive_json()))
        return socket

    async with (
        RawTestServer(answer, port=port),
        dialling(monkeypatch, port, is_first_generation=True) as link,
    ):
        await until(lambda: link.report)
        await link.send(DIRECTIVE, term=1)
        token, directive = await heard.get()
    assert token == f"Bearer {OURS.token}"
    assert directive["drafters"]["key"] == OURS.drafter_key(RELEASE, is_first_generation=True)
