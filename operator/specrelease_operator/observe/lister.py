"""Lists what releases own. Those that ask at about the same time share one request.

An API server may read a whole namespace to answer a selector, so a request for each release would
cost it the square of their number.
"""

import asyncio
from collections import defaultdict
from itertools import islice

from specrelease_api.names import RELEASE_LABEL
from specrelease_operator.cluster import Kind, Listing, Namespace

_RELEASES_IN_A_REQUEST = 100
_REQUESTS_AT_ONCE = 32
_GATHER_SECONDS = 0.25  # After a request, for the releases that are applied one after another.

_Waiting = dict[asyncio.Future[Listing], str]


class Lister:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._queues: dict[tuple[str, Kind], tuple[_Waiting, asyncio.Task[None]]] = {}

    async def find(self, namespace: Namespace, kind: Kind, release: str) -> Listing:
        """From a request that is sent after this call, so it misses no earlier write."""
        if (key := (namespace.name, kind)) not in self._queues:
            waiting: _Waiting = {}
            self._queues[key] = waiting, asyncio.create_task(self._serve(namespace, kind, waiting))
        answer: asyncio.Future[Listing] = asyncio.get_running_loop().create_future()
        self._queues[key][0][answer] = release
        return await answer

    async def _serve(self, namespace: Namespace, kind: Kind, waiting: _Waiting) -> None:
        try:
            while waiting:
                async with self._slots:
                    first = list(islice(waiting, _RELEASES_IN_A_REQUEST))
                    await _answer(namespace, kind, {it: waiting.pop(it) for it in first})
                if len(waiting) < _RELEASES_IN_A_REQUEST:
                    await asyncio.sleep(_GATHER_SECONDS)
        finally:
            del self._queues[namespace.name, kind]


async def _answer(namespace: Namespace, kind: Kind, batch: _Waiting) -> None:
    names, found = ",".join(sorted(set(batch.values()))), defaultdict(list)
    try:
        items, version = await namespace.find(kind, f"{RELEASE_LABEL} in ({names})")
        for item in items:
            found[item["metadata"]["labels"][RELEASE_LABEL]].append(item)
    except Exception as error:  # Each reconciler deals with it.
        for answer in batch:
            if not answer.done():
                answer.set_exception(error)
    for answer, release in batch.items():
        if not answer.done():
            answer.set_result(Listing(found[release], version))
