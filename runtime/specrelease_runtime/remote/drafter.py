"""The drafter's process. Like a target it boots UNLOADED, and climbs only when directed.

- `SPECRELEASE_DRAFTER_KEY` (none): Outside a cluster, the secret that a remote drafter and its
  servers share.
"""

import asyncio
import contextlib
import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from specrelease_api.bundle import release_id
from specrelease_api.control import Directive, Report
from specrelease_api.drafter import DRAFTER_PORT, Address
from specrelease_api.ladder import Rung, lowest
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.port import listen_for_operator
from specrelease_pod.control.state import PodState
from specrelease_pod.serving import background
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.listening import FatalError, listen, prepare
from specrelease_runtime.kernels.memory import release_memory
from specrelease_runtime.remote.desk import Desk
from specrelease_runtime.remote.drafting import Drafting

_RETRY_SECONDS = 30.0
_log = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Serve until a signal. With no control port, at the first of `config.drafters`."""
    prepare(config)
    asyncio.run(_run(config))
    # A download must not keep the process.
    os._exit(0)


async def _run(config: Config) -> None:
    drafter, stop = _Drafter(config), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    # The operator first moves the targets to another drafter.
    loop.add_signal_handler(signal.SIGTERM, loop.call_later, config.proxy_lag_seconds, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        address = Address(host=config.host or "", port=DRAFTER_PORT)
        if control := config.control:
            await listen_for_operator(stack, config.host, control, drafter.state, drafter.obey)
        elif config.drafters:
            address = config.drafters.addresses[0]
            await drafter.start(config.drafters.key)
        try:
            server = await asyncio.start_server(drafter.desk.admit, address.host, address.port)
        except OSError as error:
            raise FatalError(f"cannot listen on {address}: {error.strerror}") from error
        stack.callback(server.close)
        await listen(stack, drafter.app(), config.host, config.port)
        _log.info("drafting for release %s on %s", drafter.state.release_id, address)
        await background.until_one_ends(
            {
                "drafting": drafter.desk.work(),
                "following orders": drafter.follow(),
                "waiting for a signal": stop.wait(),
            }
        )


class _Drafter:
    """At TARGET_ONLY it answers: whether a target asks is that target's own rung."""

    def __init__(self, config: Config) -> None:
        self.state = PodState(release_id(config.bundle), Disables(None))
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="draft")
        self.desk = Desk(self.state.release_id, self._worker)
        self._bundle = config.bundle
        self._drafting: Drafting | None = None
        self._rung = self._goal = Rung.UNLOADED
        self._directed = asyncio.Event()
        self._retry_at = 0.0

    def app(self) -> web.Application:
        async def health(_: web.Request) -> web.Response:
            return web.json_response({"rung": self._rung})

        async def metrics(_: web.Request) -> web.Response:
            body = generate_latest(self.desk.registry)
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.add_routes([web.get("/health", health), web.get("/metrics", metrics)])
        return app

    def obey(self, directive: Directive) -> None:
        is_seen = directive.seen is not None and directive.seen.boot_id == self.state.boot_id
        self._goal = lowest(directive.rung, Rung.TARGET_ONLY if is_seen else self._goal)
        if is_seen and directive.drafters:
            self.desk.key = directive.drafters.key
        self._directed.set()

    async def start(self, key: str) -> None:
        self.desk.key, self._goal = key, Rung.TARGET_ONLY
        while await self._step():
            if obstacle := self.state.report.obstacle:
                raise FatalError(obstacle)

    async def follow(self) -> None:
        while True:
            self._directed.clear()
            if not await self._step():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._directed.wait(), _RETRY_SECONDS)

    async def _step(self) -> bool:
        """One rung toward the goal. False if there is none to take now."""
        descends = self._goal.is_below(self._rung)
        if self._rung is Rung.TARGET_ONLY and descends:
            await self.desk.close()
            self._confirm(Rung.PROPOSER_QUIESCED)
        elif self._rung is Rung.PROPOSER_QUIESCED and descends:
            await asyncio.wrap_future(self._worker.submit(self._unload))
            self._confirm(Rung.UNLOADED)
        elif not self._rung.is_below(self._goal) or time.monotonic() < self._retry_at:
            return False
        elif self._drafting is None:
            await self._load()
        else:
            self.desk.open(self._drafting)
            self._confirm(Rung.TARGET_ONLY)
        return True

    async def _load(self) -> None:
        self._confirm(Rung.PROPOSER_QUIESCED)
        try:
            loading = self._worker.submit(Drafting.load, self._bundle)
            self._drafting = await asyncio.wrap_future(loading)
        except Exception as error:  # No request is involved, so the message is safe to show.
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._confirm(Rung.UNLOADED, f"the draft model did not load: {error}")

    def _unload(self) -> None:
        if self._drafting is not None:
            device, self._drafting = self._drafting.device, None
            release_memory(device)

    def _confirm(self, rung: Rung, obstacle: str | None = None) -> None:
        state, self._rung = self.state, rung
        _log.info("now at %s%s", rung, f": {obstacle}" if obstacle else "")
        state.confirm(
            Report(release_id=state.release_id, boot_id=state.boot_id, rung=rung, obstacle=obstacle)
        )
