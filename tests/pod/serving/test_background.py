import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import pytest

from specrelease_api.control import CONTROL_PATH
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.state import Feed, PodState
from specrelease_pod.serving import background
from specrelease_pod.serving.listening import FatalError
from tests.links import OURS, control_port
from tests.runtime.pods import free_ports


async def succeed():
    pass


async def fail(*_):
    raise KeyError("a prompt")


def test_no_task_is_started_and_no_job_handed_to_a_thread_with_nobody_to_see_it_fail():
    unwatched = re.compile(
        r"(asyncio|loop|\(\))\.(create_task|ensure_future)\(|^ *[\w.]+\.submit\(", re.MULTILINE
    )
    files = Path(background.__file__).parents[1].rglob("*.py")
    assert [it.name for it in files if unwatched.search(it.read_text())] == ["background.py"]


async def test_a_vital_part_that_fails_ends_the_rest_even_as_another_ends_well():
    parts = {"one": succeed(), "two": fail(), "three": asyncio.Event().wait()}
    with pytest.raises(FatalError, match=r"^two stopped with KeyError at test_background.py:\d+$"):
        await background.until_one_ends(parts)
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=30)
    assert len(asyncio.all_tasks()) == 1


def test_a_job_that_fails_in_a_thread_is_logged_without_its_words(caplog):
    with ThreadPoolExecutor() as pool:
        background.watch("a job", pool.submit(int, "a prompt"))
    assert "a job stopped with ValueError" in caplog.text and "prompt" not in caplog.text


async def test_a_control_connection_whose_reports_fail_is_closed(monkeypatch, caplog):
    monkeypatch.setattr(Feed, "next", fail)
    (port,) = free_ports(1)
    server = control_port(port, PodState("r", Disables(None)), print)
    async with server, aiohttp.ClientSession(f"https://127.0.0.1:{port}") as client:
        socket = await client.ws_connect(CONTROL_PATH, ssl=OURS.tls)
        assert (await socket.receive(30)).type is aiohttp.WSMsgType.CLOSED
    assert "reporting stopped with KeyError" in caplog.text
