"""The drafter's end of the links: it admits targets, and queues their asks for the model."""

import asyncio
import contextlib
import itertools
import logging
import time
from concurrent.futures import Executor

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from pydantic import ValidationError

from specrelease_api.latency import SHORT_BUCKETS
from specrelease_pod.serving import background
from specrelease_runtime.remote.channel import Channel, LinkError
from specrelease_runtime.remote.drafting import Drafting, QueuedAsk
from specrelease_runtime.remote.envelope import Answer, Ask, Refusal

_GREETING_SECONDS = 5.0
# A target asks twice a second even when idle, so one that is silent for this long has gone.
_SILENCE_SECONDS = 120.0
_READ_BYTES, _MOST_ASK_BYTES = 1 << 16, 64 << 20
_MOST_LINKS = 1024
_PREFIX = "specrelease_drafter"
_log = logging.getLogger(__name__)


class Desk:
    """Each link has one ask in the queue at most, and only `worker` touches the model."""

    def __init__(self, release_id: str, worker: Executor) -> None:
        self.key: str | None = None
        self.registry = registry = CollectorRegistry()
        self._release_id = release_id
        self._worker = worker
        self._drafting: Drafting | None = None
        self._links: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count()
        self._queue: asyncio.Queue[tuple[QueuedAsk, asyncio.Future[Answer]]] = asyncio.Queue()
        self._asks = Counter(
            f"{_PREFIX}_asks",
            "Calls answered. The label is empty unless one was refused.",
            ["refusal"],
            registry=registry,
        )
        for refusal in ("", *Refusal):
            self._asks.labels(refusal)
        self._refused = Counter(
            f"{_PREFIX}_refused_links",
            "Links closed for their key, version or form.",
            registry=registry,
        )
        self._waits, self._batches = (
            Histogram(f"{_PREFIX}_{name}_seconds", text, buckets=SHORT_BUCKETS, registry=registry)
            for name, text in (
                ("queue", "A call's wait for the model."),
                ("batch", "The time of one batch."),
            )
        )
        for name, text, read in (
            ("links", "Serving pods connected.", lambda: len(self._links)),
            ("requests", "Requests whose tokens it holds.", lambda: len(self._drafting or ())),
        ):
            Gauge(f"{_PREFIX}_{name}", text, registry=registry).set_function(read)

    def open(self, drafting: Drafting) -> None:
        self._drafting = drafting

    async def close(self) -> None:
        """Returns once no target is linked and the model is idle."""
        drafting, self._drafting = self._drafting, None
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)
        if drafting is not None:
            await asyncio.wrap_future(self._worker.submit(drafting.pool.forget_prefixes))

    def admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._drafting is None or self.key is None or len(self._links) >= _MOST_LINKS:
            writer.close()
            return
        serving = self._serve(self.key, self._drafting, reader, writer)
        link = background.start("a link", serving, lambda _: writer.transport.abort())
        self._links.add(link)
        link.add_done_callback(self._links.discard)
        link.add_done_callback(lambda _: writer.close())

    async def work(self) -> None:
        while True:
            waiting = [await self._queue.get()]
            waiting += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
            await self._answer([it for it in waiting if not it[1].cancelled()])

    async def _answer(self, waiting: list[tuple[QueuedAsk, asyncio.Future[Answer]]]) -> None:
        if self._drafting is None or not waiting:
            return
        batch = [queued for queued, _ in waiting]
        answers = await asyncio.wrap_future(self._worker.submit(self._drafting.answer, batch))
        if any(queued.ask.requests for queued in batch):
            self._batches.observe(answers[0].drafter_compute_ms / 1000)
        for (queued, future), answer in zip(waiting, answers, strict=True):
            if queued.ask.requests:
                self._waits.observe(answer.drafter_queue_ms / 1000)
            if not future.cancelled():
                future.set_result(answer)

    async def _serve(
        self,
        key: str,
        drafting: Drafting,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        number, patience = next(self._numbers), _GREETING_SECONDS
        channel = Channel(key, is_drafter=True)
        with contextlib.suppress(OSError):
            try:
                while True:
                    async with asyncio.timeout(patience):
                        text = await _next_frame(channel, reader, writer)
                    answer = await self._ask(number, Ask.model_validate_json(text))
                    self._asks.labels(answer.refusal or "").inc()
                    channel.send(answer)
                    writer.write(channel.outgoing())
                    patience = _SILENCE_SECONDS
            except (LinkError, ValidationError) as error:
                self._refused.inc()
                why = error if isinstance(error, LinkError) else "an ask is malformed"
                _log.warning("closed a link: %s", why)
            finally:
                background.watch("dropping a link", self._worker.submit(drafting.drop, number))

    async def _ask(self, link: int, ask: Ask) -> Answer:
        if ask.manifest_hash != self._release_id:
            return Answer(
                disable_count=ask.disable_count,
                target_iteration=ask.target_iteration,
                refusal=Refusal.OTHER_RELEASE,
            )
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((QueuedAsk(link, ask, time.monotonic()), answer))
        return await answer


async def _next_frame(
    channel: Channel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> bytes:
    await writer.drain()
    while (frame := channel.next_frame(_MOST_ASK_BYTES)) is None:
        if not (data := await reader.read(_READ_BYTES)):
            raise ConnectionResetError
        channel.feed(data)
        writer.write(channel.outgoing())
    return frame
