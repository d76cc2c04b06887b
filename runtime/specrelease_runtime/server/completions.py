"""Answering one completion or chat completion, whole or as a stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from specrelease_api.latency import Latency
from specrelease_api.outcomes import Ending
from specrelease_api.wire import Json
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError, invalid, unavailable
from specrelease_runtime.engine.request import Finish, Output, Request
from specrelease_runtime.engine.settings import Limits
from specrelease_runtime.server.admission import Admission
from specrelease_runtime.server.calls import CallReader
from specrelease_runtime.server.choice import Choice, Delta
from specrelease_runtime.server.delivery import read_body, send_events, send_json
from specrelease_runtime.server.metrics import Metrics
from specrelease_runtime.server.options import (
    ChatOptions,
    CompletionOptions,
    Options,
    StreamOptions,
)
from specrelease_runtime.server.process import EngineProcess
from specrelease_runtime.server.replies import ChatFormat, CompletionFormat, ReplyFormat, usage_of
from specrelease_runtime.server.text import Text

# Tokenizing less than this takes no longer than handing it to a thread.
_SMALL_BODY_BYTES = 4096
_TOKENIZING_THREADS = 4
_COMPILING_THREADS = 2
_T = TypeVar("_T")


def _engine_stopped() -> ApiError:
    return unavailable("the engine has stopped")


@dataclass(frozen=True, slots=True)
class _Job:
    choices: dict[int, Choice]
    """By the ID of each one's request."""
    prompt_tokens: int
    arrived: float
    ending: Ending
    readers: Sequence[CallReader]
    """For each choice, if it may call tools."""

    @property
    def usage(self) -> Json:
        return usage_of(self.prompt_tokens, list(self.choices.values()))


class Completions:
    def __init__(
        self,
        config: Config,
        release_id: str,
        text: Text,
        limits: Limits,
        engine: EngineProcess,
        metrics: Metrics,
    ) -> None:
        self._config = config
        self._release_id = release_id
        self._text = text
        self._engine = engine
        self._metrics = metrics
        self._admission = Admission(config, release_id, text, limits)
        self._capacity = limits.max_batch + config.max_queue
        self._threads = ThreadPoolExecutor(_TOKENIZING_THREADS, thread_name_prefix="tokenize")
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS, thread_name_prefix="schema")
        self._preparing: dict[Future[Any], int] = {}
        """The choices of each. They keep their place until the work ends, even with no client."""

    async def answer(
        self, http: web.Request, kind: type[CompletionOptions | ChatOptions], ending: Ending
    ) -> web.StreamResponse:
        arrived = time.monotonic()
        body = await read_body(http)
        options = kind.parse(body)
        model = options.model or self._config.model_names[0]
        if model not in self._config.model_names:
            message = f"this server has only {', '.join(self._config.model_names)}"
            raise ApiError(404, "model_not_found", message, "model")
        self._check_room(options.choices)
        if len(body) < _SMALL_BODY_BYTES:
            prompts = self._admission.prompts(options)
        else:
            prompts = await self._aside(
                self._threads.submit(self._admission.prompts, options), options
            )
        grammar = None
        if options.response_format or options.functions:
            grammar = await self._aside(
                self._compiling.submit(self._admission.grammar, options), options
            )
        requests = self._admission.requests(options, prompts, self._engine.request_ids, grammar)
        self._check_room(len(requests))

        choices, readers = self._choices(options, requests), self._readers(options)
        job = _Job(choices, sum(map(len, prompts)), arrived, ending, readers)
        self._metrics.prompt_tokens.inc(job.prompt_tokens)
        self._metrics.uncertified.inc(not requests[0].may_speculate)
        shape = ChatFormat if isinstance(options, ChatOptions) else CompletionFormat
        reply = shape(model, self._release_id, self._text, logprobs=options.likeliest is not None)
        with self._engine.submit(requests, arrived) as inbox:
            deltas = self._deltas(job, inbox)
            if options.stream:
                chunks = _chunks(reply, deltas, job, options.stream_options)
                return await send_events(http, chunks, ending)
            return await send_json(http, reply.whole([it async for it in deltas], job.usage))

    async def _aside(self, work: Future[_T], options: Options) -> _T:
        loop = asyncio.get_running_loop()
        self._preparing[work] = options.choices
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(self._preparing.pop, work))
        return await asyncio.wrap_future(work)

    def _check_room(self, choices: int) -> None:
        if not self._engine.ready:
            raise _engine_stopped()
        if choices > self._capacity:
            raise invalid("n", f"this server holds at most {self._capacity} choices at once")
        preparing = sum(count for work, count in self._preparing.items() if not work.done())
        if self._engine.open_requests + preparing + choices > self._capacity:
            raise ApiError(429, "queue_full", f"the queue of {self._config.max_queue} is full")

    def _choices(
        self, options: CompletionOptions | ChatOptions, requests: list[Request]
    ) -> dict[int, Choice]:
        runs_on = isinstance(options, CompletionOptions)
        tokenizer, stops, least = self._text.tokenizer, options.stops, options.min_tokens
        shown: Container[int] = () if options.skip_special_tokens else range(self._text.vocabulary)
        if options.functions and options.skip_special_tokens:
            shown = {self._text.added_tokens.get(self._text.dialect.marker, -1)}
        return {
            request.id: Choice(
                index, tokenizer, stops, least, request.prompt if runs_on else (), shown
            )
            for index, request in enumerate(requests)
        }

    def _readers(self, options: Options) -> list[CallReader]:
        if not (names := [function.name for function in options.functions]):
            return []
        dialect, after_text = self._text.dialect, options.response_format is None
        return [CallReader(dialect, names, after_text=after_text) for _ in range(options.n)]

    async def _deltas(self, job: _Job, inbox: asyncio.Queue[Output]) -> AsyncIterator[Delta]:
        unfinished, first_token = len(job.choices), None
        while unfinished:
            output = await inbox.get()
            choice = job.choices[output.request_id]
            if choice.finish:
                continue
            if output.finish is Finish.ERROR:
                failed = ApiError(500, "generation_failed", "the engine failed on this request")
                raise failed if self._engine.ready else _engine_stopped()
            if output.finish is Finish.DEAD_END:
                message = "the reply came to a place where its schema is too costly to follow"
                raise ApiError(400, "schema_too_complex", message)
            if first_token is None:
                first_token = time.monotonic()
                self._metrics.requests.time(Latency.FIRST_TOKEN, first_token - job.arrived)
            delta = choice.add(output)
            if delta.finish:
                unfinished -= 1
                self._engine.cancel(output.request_id)
            if not unfinished:
                self._end(job, first_token)
            yield job.readers[delta.index].read(delta) if job.readers else delta

    def _end(self, job: _Job, first_token: float) -> None:
        job.ending.whole, ended = True, time.monotonic()
        self._metrics.requests.time(Latency.DURATION, ended - job.arrived)
        if later := max(it.tokens for it in job.choices.values()) - 1:
            self._metrics.requests.time(Latency.PER_TOKEN, (ended - first_token) / later)


async def _chunks(
    reply: ReplyFormat, deltas: AsyncIterator[Delta], job: _Job, wanted: StreamOptions
) -> AsyncIterator[Json]:
    async for delta in deltas:
        chunk = reply.chunk(delta)
        if wanted.include_usage:
            chunk["usage"] = job.usage if wanted.continuous_usage_stats else None
        yield chunk
    if wanted.include_usage:
        yield reply.usage_chunk(job.usage)
