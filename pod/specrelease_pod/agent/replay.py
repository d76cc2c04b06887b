"""Replayed traffic: a closed loop of the agent's own, which waits while any client is served."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from specrelease_api.control import Grant, Replayed
from specrelease_api.wire import Json
from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.records import UnreadableData
from specrelease_evidence.workloads import Prompt, read_workload
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.replies import Reply
from specrelease_pod.serving import background

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_OUTPUT_TOKENS = 256
_PAUSE_SECONDS = 0.2


class StockReplay:
    def __init__(
        self, engine: StockEngine, may_ask: Callable[[], bool], on_end: Callable[[Reply], None]
    ) -> None:
        self.problem: str | None = None
        self.open_requests = 0
        self._engine = engine
        self._may_ask = may_ask
        self._on_end = on_end
        self._following: object = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, grant: Grant | None) -> None:
        replayed = grant.replay if grant else None
        if (wanted := grant and replayed and (grant.trial, replayed)) == self._following:
            return
        if self._task:
            self._task.cancel()
        self._following, self.problem = wanted, None
        if replayed:
            self._task = background.start("the replay", self._run(replayed), self._fail)

    def _fail(self, problem: str) -> None:
        self.problem = problem

    async def _run(self, replayed: Replayed) -> None:
        path = replayed.workload
        try:
            prompts = await asyncio.to_thread(read_workload, Path(path)) if path else BUILT_IN
        except UnreadableData as error:
            self.problem = f"the workload {path} cannot be read: {error}"
            return
        tape, defaults = itertools.cycle(prompts), {} if path else {"temperature": 0}
        async with asyncio.TaskGroup() as clients:
            for _ in range(replayed.concurrency):
                clients.create_task(self._ask(tape, defaults))

    async def _ask(self, tape: Iterator[Prompt], defaults: Json) -> None:
        for prompt in tape:
            while not self._may_ask():  # noqa: ASYNC110
                await asyncio.sleep(_PAUSE_SECONDS)
            is_text = isinstance(prompt.content, str)
            request = {"max_tokens": _OUTPUT_TOKENS, **defaults, **prompt.options, **_STREAMED}
            request["prompt" if is_text else "messages"] = prompt.content
            self.open_requests += 1
            try:
                path = "/v1/completions" if is_text else "/v1/chat/completions"
                reply, _ = await self._engine.ask(path, request)
            finally:
                self.open_requests -= 1
            self._on_end(reply)
            if not reply.served:
                await asyncio.sleep(_PAUSE_SECONDS)
