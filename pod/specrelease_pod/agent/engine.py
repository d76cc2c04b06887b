"""The engine beside the agent, over the pod's loopback."""

import asyncio
import contextlib
import os
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from specrelease_api.bundle import Bundle
from specrelease_api.engines import driver_of
from specrelease_api.engines.driver import Drafts
from specrelease_api.wire import Json
from specrelease_pod.agent.replies import Reply, choices_asked

UNREACHABLE = (aiohttp.ClientError, OSError)
_BRIEF_SECONDS = 10
_PATIENT = aiohttp.ClientTimeout(sock_read=300)


class Page(NamedTuple):
    ok: bool
    text: str


@dataclass(slots=True)
class Wait:
    for_tokens: bool
    """False while a stream waits for its client, which is no work of the engine's."""


class StockEngine:
    def __init__(self, bundle: Bundle, model: str, url: URL) -> None:
        self.driver = driver_of(bundle)
        self.url = url
        self.session = aiohttp.ClientSession(
            # An engine may close an idle connection just as a request is sent on it.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.hang: str | None = None
        """Why it was given up on, until it answers again."""
        self.mark: str | None = None
        """By which a shim knows the agent's own requests."""
        self._waits: dict[asyncio.Timeout, Wait] = {}
        self._progressed = False
        self._bundle = bundle
        self._model = model
        self._replied = Drafts()
        own = os.environ.get(self.driver.key_variable or "", "")
        keys = own.split(",") if bundle.runtime.engine == "llama.cpp" else [own]
        self.keys = [key for key in map(str.strip, keys) if key]
        """The engine's own, which it asks for on only some routes."""
        self.credentials = {"Authorization": f"Bearer {self.keys[0]}"} if self.keys else {}

    @property
    def has_work(self) -> bool:
        return any(it.for_tokens for it in self._waits.values())

    @contextlib.asynccontextmanager
    async def waiting(self, *, for_tokens: bool = True) -> AsyncIterator[Wait]:
        """Around a wait for the engine. A hang makes it UNREACHABLE."""
        async with asyncio.timeout(None) as limit:
            wait = self._waits[limit] = Wait(for_tokens)
            try:
                yield wait
            finally:
                self._waits.pop(limit, None)

    def give_up(self, why: str) -> None:
        self.hang = why
        while self._waits:
            self._waits.popitem()[0].reschedule(0)

    def follow(self, reply: Reply) -> None:
        """After more of a stream has come. A refusal is no progress: it needs no engine core."""
        self._progressed |= reply.has_advanced

    def pop_progress(self) -> bool:
        progressed, self._progressed = self._progressed, False
        return progressed

    async def is_healthy(self) -> bool:
        page = None if self.hang else await self.get(self.driver.health_path)
        return page is not None and page.ok

    async def metrics(self) -> str:
        page = None if self.hang else await self.get(self.driver.metrics_path)
        return page.text if page and page.ok else ""

    def note(self, reply: Reply) -> None:
        self._progressed |= reply.served
        self._replied = Drafts(*map(sum, zip(self._replied, reply.drafts, strict=True)))

    def drafts(self, metrics: str) -> Drafts:
        """So far. An engine gives them either in its metrics or in its replies."""
        totals: Counter[str] = Counter()
        lines = (line for line in metrics.splitlines() if "_bucket{" not in line)
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                totals[sample.name] += int(sample.value) if sample.name.endswith("_total") else 0
        return max(self.driver.drafts_in_metrics(totals, self._bundle), self._replied)

    async def ask(self, path: str, request: Json) -> tuple[Reply, Json]:
        """A request of the agent's own. A stream's document is not kept."""
        reply, document = Reply(self.driver, time.time(), unfinished=choices_asked(request)), {}
        named = {"X-Request-Id": f"{self.mark}-{uuid.uuid4().hex}"} if self.mark else {}
        try:
            async with (
                self.waiting(),
                self.session.post(
                    self.url.with_path(path),
                    json=request | {"model": self._model},
                    headers=self.credentials | named | {"Content-Type": "application/json"},
                    timeout=_PATIENT,
                ) as response,
            ):
                reply.ending.note(response.status)
                if response.content_type == "text/event-stream":
                    async for chunk in response.content.iter_any():
                        reply.pass_on(chunk, time.time())
                        self.follow(reply)
                    reply.end_stream()
                else:
                    document = reply.read(await response.read())
                    reply.ending.whole = True
        except UNREACHABLE:
            reply.ending.fail()
        reply.ended = time.time()
        self.note(reply)
        return reply, document

    async def get(self, path: str, seconds: float = _BRIEF_SECONDS) -> Page | None:
        url, timeout = self.url.with_path(path), aiohttp.ClientTimeout(total=seconds)
        try:
            async with self.session.get(url, headers=self.credentials, timeout=timeout) as response:
                return Page(response.ok, await response.text())
        except UNREACHABLE:
            return None
