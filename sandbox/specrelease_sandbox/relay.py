"""Serves one of the host's loopback ports from a port inside the namespace.

A socket stays in the network namespace where it was made, so the listener that `up` bound on the
host accepts from there, while the connections made here dial inside.
"""

import asyncio
import socket
from contextlib import closing, suppress

from specrelease_sandbox.home import Door


async def relay(door: Door, port: int) -> None:
    async def forward(client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            server, to_server = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            to_client.close()
        else:
            await asyncio.gather(_copy(client, to_server), _copy(server, to_client))

    async with asyncio.TaskGroup() as connections:

        def accept(client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
            connections.create_task(forward(client, to_client))

        listener = await asyncio.start_server(accept, sock=socket.socket(fileno=door.fd))
        await listener.serve_forever()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    """Closing the sink also ends the copy that runs the other way."""
    with closing(sink), suppress(OSError):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()
