"""Closed-loop streaming clients for any OpenAI server, which count a stream only if it is whole."""

import itertools
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import requests

from specrelease_evidence.evaluation.client import event_data

_COUNTED = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}


@dataclass
class Streams:
    url: str
    bodies: list[dict[str, Any]]
    clients: int = 2
    pause: float = 0
    ended: list[tuple[float, float, str]] = field(default_factory=list)
    """When each began and ended, and the model that it named."""
    failures: list[str] = field(default_factory=list)

    def __enter__(self) -> Self:
        self._stopping, tape = threading.Event(), itertools.cycle(self.bodies)
        self._threads = [
            threading.Thread(target=self._keep_asking, args=(tape,)) for _ in range(self.clients)
        ]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _keep_asking(self, tape: Iterator[dict[str, Any]]) -> None:
        while not self._stopping.wait(self.pause):
            body, began = next(tape) | _COUNTED, time.time()
            try:
                reply = requests.post(f"{self.url}/v1/completions", json=body, timeout=300)
                assert reply.ok, f"{reply.status_code} {reply.text:.200}"
                *_, event, done = filter(None, map(event_data, reply.content.split(b"\n")))
                last = json.loads(event)
                assert done == b"[DONE]", "cut short"
                assert last["usage"]["completion_tokens"] == body["max_tokens"], "too few tokens"
            except (requests.RequestException, AssertionError, KeyError, ValueError) as error:
                self.failures.append(f"{time.strftime('%T')} {error!r}")
                self._stopping.wait(0.2)
            else:
                self.ended.append((began, time.time(), last["model"]))
