"""A real drafter on loopback whose answers a test can tamper with, and targets for it."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from hack.support.tiny import TOKENIZER_SIZE
from specrelease_api.bundle import Coordination
from specrelease_api.drafter import Address, Drafters
from specrelease_runtime.engine.settings import Algorithm, Settings
from specrelease_runtime.remote import desk
from specrelease_runtime.remote.channel import Channel
from specrelease_runtime.remote.client import Client
from specrelease_runtime.remote.drafting import Drafting
from specrelease_runtime.remote.proposer import RemoteProposer
from tests.runtime.engines import make_engine

KEY, RELEASE = "a key for tests", "sha256:1"
PATIENT = 60.0


class Drafter:
    def __init__(self, model, monkeypatch, kv_tokens=2048):
        settings = Settings(TOKENIZER_SIZE, 4, page_tokens=4, kv_tokens=kv_tokens)
        self.drafting = Drafting(model, settings, None)
        self.worker = ThreadPoolExecutor(1)
        self.tamper = lambda answer: [answer]
        """From an answer with results to the documents that are sent in its place."""
        drafter = self

        class Tampered(Channel):
            def send(self, message):
                for it in drafter.tamper(message) if message.results else [message]:
                    text = it if isinstance(it, str) else it.model_dump_json(warnings=False)
                    self.write(text.encode())

        monkeypatch.setattr(desk, "Channel", Tampered)
        self._listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        self._thread.start()
        self._listening.wait()

    async def _serve(self):
        self.loop, self.desk = asyncio.get_running_loop(), desk.Desk(RELEASE, self.worker)
        self.desk.key = KEY
        self.desk.open(self.drafting)
        async with await asyncio.start_server(self.desk.admit, "127.0.0.1", 0) as server:
            self.address = Address(host="127.0.0.1", port=server.sockets[0].getsockname()[1])
            self._work = asyncio.create_task(self.desk.work())
            self._listening.set()
            await asyncio.wait([self._work])
            await self.desk.close()

    def quiesce(self):
        asyncio.run_coroutine_threadsafe(self.desk.close(), self.loop).result()

    def stop(self):
        self.loop.call_soon_threadsafe(self._work.cancel)
        self._thread.join()

    @contextlib.contextmanager
    def stalled(self):
        go_on = threading.Event()
        self.worker.submit(go_on.wait)
        try:
            yield
        finally:
            go_on.set()

    def client(self, key=KEY, release=RELEASE):
        client = Client(release, TOKENIZER_SIZE, PATIENT)
        client.follow(Drafters(key=key, addresses=(self.address,)))
        client.reach()
        return client

    def target(self, model, coordination=Coordination.ORDINARY, **settings):
        engine, client = make_engine(model, depth=3, **settings), self.client()
        coupled = engine.target.settings.algorithm is Algorithm.COUPLED
        engine.use_proposer(RemoteProposer(client, coordination, coupled=coupled))
        return engine, client
