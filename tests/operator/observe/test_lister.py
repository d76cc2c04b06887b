import asyncio
import re

from specrelease_api.names import RELEASE_LABEL
from specrelease_operator.cluster import ClusterError, Kind
from specrelease_operator.observe.lister import Lister


class Listed:
    name, error = "team", None

    def __init__(self):
        self.requests, self.is_asked, self.may_answer = 0, asyncio.Event(), asyncio.Event()

    async def find(self, kind, selector):
        self.requests += 1
        self.is_asked.set()
        await self.may_answer.wait()
        if self.error:
            raise self.error
        names = re.fullmatch(rf"{RELEASE_LABEL} in \((.+)\)", selector)[1].split(",")
        return [{"metadata": {"labels": {RELEASE_LABEL: it}}} for it in names], self.requests


def ask(lister, namespace, release):
    return asyncio.create_task(lister.find(namespace, Kind.Pod, release))


async def test_a_thousand_releases_share_ten_requests_and_each_gets_its_own():
    lister, namespace = Lister(), Listed()
    namespace.may_answer.set()
    found = await asyncio.gather(*(ask(lister, namespace, f"r{n}") for n in range(1000)))
    assert [it["metadata"]["labels"][RELEASE_LABEL] for (it,), _ in found] == [
        f"r{n}" for n in range(1000)
    ]
    assert namespace.requests == 10


async def test_nobody_gets_the_answer_to_a_request_that_was_already_under_way():
    lister, namespace = Lister(), Listed()
    early = ask(lister, namespace, "chat")
    await namespace.is_asked.wait()
    late = ask(lister, namespace, "chat")
    await asyncio.sleep(0)
    early.cancel()
    namespace.may_answer.set()
    assert (await late).version == 2


async def test_an_error_reaches_all_who_asked_and_nobody_later():
    lister, namespace = Lister(), Listed()
    namespace.may_answer.set()
    namespace.error = ClusterError(500, "away")
    asked = ask(lister, namespace, "a"), ask(lister, namespace, "b")
    assert await asyncio.gather(*asked, return_exceptions=True) == [namespace.error] * 2
    namespace.error = None
    assert (await ask(lister, namespace, "a")).items
