"""A TCP proxy whose open connections can fall silent, as behind a NAT that has forgotten them."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress


class StallingProxy:
    def __init__(self, upstream_port):
        self.port = None
        self._upstream_port, self._stalls = upstream_port, 0

    def stall(self):
        self._stalls += 1

    @asynccontextmanager
    async def running(self):
        server = await asyncio.start_server(self._forward, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        with closing(server):
            yield self

    async def _forward(self, client, to_client):
        stalls = self._stalls
        server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream_port)

        async def copy(source, sink):
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    if stalls == self._stalls:
                        sink.write(data)
            if stalls == self._stalls or sink is to_server:
                sink.close()

        with closing(to_client), suppress(asyncio.CancelledError):
            await asyncio.gather(copy(client, to_server), copy(server, to_client))
