"""A workload's prompts as the engine's requests, by the path that a client's would take."""

import asyncio
import itertools
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from specrelease_api.control import Grant
from specrelease_api.wire import Json
from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.records import UnreadableData
from specrelease_evidence.workloads import Prompt, read_workload
from specrelease_pod.serving import background
from specrelease_pod.serving.errors import ApiError
from specrelease_runtime.engine.request import Request
from specrelease_runtime.link import Workload
from specrelease_runtime.server.admission import Admission
from specrelease_runtime.server.options import ChatOptions, CompletionOptions

MOST_PROMPTS = 1000
_OUTPUT_TOKENS = 256
_log = logging.getLogger(__name__)


class WorkloadReader:
    """Reads, off the event loop, each workload that the operator names, and hands it over."""

    def __init__(self, admission: Admission, send: Callable[[Workload], None]) -> None:
        self._admission = admission
        self._send = send
        self._reading: dict[tuple[str, str | None], asyncio.Task[None]] = {}
        send(load_workload(None, admission))

    def follow(self, grant: Grant) -> None:
        """Once for each trial, so that a retry finds a file that has been mended."""
        path = grant.replay.workload if grant.replay else None
        if path and (path, grant.trial) not in self._reading:
            reading = background.start(
                f"reading the workload {path}",
                self._read(path),
                lambda problem: self._send(Workload(path, problem=problem)),
            )
            self._reading = {(path, grant.trial): reading}

    async def _read(self, path: str) -> None:
        self._send(await asyncio.to_thread(load_workload, path, self._admission))


def load_workload(path: str | None, admission: Admission) -> Workload:
    """With no path, the built-in one, which is greedy. Prompts that the server refuses are left."""
    try:
        prompts = BUILT_IN if path is None else read_workload(Path(path))[:MOST_PROMPTS]
    except UnreadableData as error:
        return Workload(path, problem=f"the workload {path} cannot be read: {error}")
    requests, refusals = _admit(prompts, admission, {} if path else {"temperature": 0})
    name = f"the workload {path}" if path else "the built-in workload"
    if not requests:
        return Workload(path, problem=f"every prompt of {name} is refused: {refusals[0]}")
    if refusals and path:
        _log.warning("%d prompts of %s are left out: %s", len(refusals), name, refusals[0])
    return Workload(path, tuple(requests))


def _admit(
    prompts: Sequence[Prompt], admission: Admission, defaults: Json
) -> tuple[list[Request], list[str]]:
    requests, refusals = [], []
    for prompt in prompts:
        is_chat = admission.has_chat_template and not isinstance(prompt.content, str)
        kind = ChatOptions if is_chat else CompletionOptions
        body = {"messages": prompt.content} if is_chat else {"prompt": prompt.text}
        output = {"max_tokens": min(_OUTPUT_TOKENS, admission.max_context // 2)}
        try:
            options = kind.parse(json.dumps(output | defaults | body | {**prompt.options}).encode())
            encoded, grammar = admission.prompts(options), admission.grammar(options)
            requests += admission.requests(options, encoded, itertools.count(), grammar)
        except ApiError as error:  # Its message could quote the prompt.
            refusals.append(f"{error.code} in {error.param}")
    return requests, refusals
