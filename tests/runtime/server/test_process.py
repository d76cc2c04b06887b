import asyncio
import socket
from unittest import mock

import uvloop

from specrelease_runtime.link import Fatal, Ping, Ready
from specrelease_runtime.server.process import EngineProcess


def test_what_is_sent_to_an_engine_that_has_just_died_does_not_hide_its_end():
    async def run():
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        engine = EngineProcess(mock.Mock(wait=mock.AsyncMock(return_value=-9)), reader, writer)
        engine.ready = mock.Mock(Ready)
        engine.send(Ping())
        await asyncio.sleep(0.01)
        theirs.close()  # With that unread, which resets the connection.
        while not writer.is_closing():
            engine.send(Ping())
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        engine.send(Ping())
        return [it async for it in engine.events()]

    assert uvloop.run(run()) == [Fatal("the engine process ended with status -9")]
