"""A workload's requests, taken in turn and for ever, on an engine that no client uses."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.step import Engine

# Apart from live requests' and the bench's, since they all share a proposer.
_REQUEST_IDS = itertools.count(-(2**61))


class ClosedLoop:
    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self.engine = engine
        self._requests = itertools.cycle(requests)

    def fill(self, concurrency: int) -> list[int]:
        """Start requests until that many are open, and return their IDs."""
        missing = max(concurrency - len(self.engine.scheduler), 0)
        fresh = [
            replace(it, id=next(_REQUEST_IDS)) for it in itertools.islice(self._requests, missing)
        ]
        for request in fresh:
            self.engine.add(request)
        return [request.id for request in fresh]
