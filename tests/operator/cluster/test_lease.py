"""The election's logic on a clock of the test's own. test_operator.py has the real API server."""

import asyncio
import itertools

import pytest
from kubernetes.aio.client import ApiClient, Configuration

from specrelease_operator.cluster import ClusterError
from specrelease_operator.cluster.lease import LeadersClient, LeadershipLost, Lease


class Store:
    """One object under an optimistic lock."""

    def __init__(self):
        self.live, self.now, self.calls = None, 0.0, 0
        self.is_down = self.loses_answers = False
        self.answer_seconds = []
        self._versions = itertools.count()

    def lease(self, identity):
        return Lease(self, "lease", identity, lambda: self.now)

    async def get(self, kind, name):
        self.calls += 1
        await asyncio.sleep(0)
        if self.is_down:
            raise TimeoutError
        return self.live

    async def create(self, manifest):
        return self.live is None and bool(self._store(manifest))

    async def replace(self, manifest):
        await asyncio.sleep(0)
        if manifest["metadata"] != self.live["metadata"]:
            raise ClusterError(409, "conflict")
        return self._store(manifest)

    def _store(self, manifest):
        self.live = manifest | {"metadata": {"resourceVersion": next(self._versions)}}
        self.now += self.answer_seconds.pop() if self.answer_seconds else 0
        if self.loses_answers:
            raise TimeoutError
        return self.live


@pytest.fixture
def store():
    return Store()


@pytest.fixture
async def leader(store):
    lease = store.lease("leader")
    assert await lease.try_to_acquire()
    return lease


@pytest.fixture
async def standby(store, leader):
    lease = store.lease("standby")
    assert not await lease.try_to_acquire()
    return lease


async def test_a_lease_is_taken_only_after_its_whole_duration_unchanged(store, leader, standby):
    for _ in range(5):
        store.now += 9
        await leader.assure()
        assert not await standby.try_to_acquire()
    store.now += 10
    assert not await standby.try_to_acquire()
    store.now += 0.1
    assert await standby.try_to_acquire()
    assert standby.term == leader.term + 1


async def test_a_clean_stop_hands_over_at_once(leader, standby):
    await leader.release()
    assert await standby.try_to_acquire()
    with pytest.raises(LeadershipLost):
        await leader.assure()


@pytest.mark.parametrize("steps", range(4))
async def test_a_renewal_under_way_neither_outlasts_a_clean_stop_nor_holds_it_up(
    store, leader, standby, steps
):
    store.now += 8
    renewal = asyncio.create_task(leader.assure())
    for _ in range(steps):
        await asyncio.sleep(0)
    await asyncio.gather(leader.release(), renewal, return_exceptions=True)
    assert await standby.try_to_acquire()
    with pytest.raises(LeadershipLost):
        await leader.assure()


async def test_a_clean_stop_hands_over_only_after_the_writes_under_way(leader, standby):
    async with leader.writing():
        stop = asyncio.create_task(leader.release())
        for _ in range(10):
            assert not await standby.try_to_acquire()
    await stop
    assert await standby.try_to_acquire()


async def test_a_deposed_leader_leaves_its_successors_lease_alone(store, leader, standby):
    store.now += 11
    assert await standby.try_to_acquire()
    await leader.release()
    await standby.confirm()


async def test_a_paused_leader_reads_but_writes_nothing(store, leader, standby, monkeypatch):
    sent = []

    async def send(_, method, *arguments):
        sent.append(method)

    monkeypatch.setattr(ApiClient, "call_api", send)
    async with LeadersClient(Configuration(), leader) as client:
        await client.call_api("POST", "/before")
        store.now += 11
        assert await standby.try_to_acquire()
        await client.call_api("GET", "/after")
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            with pytest.raises(LeadershipLost):
                await client.call_api(method, "/after")
    assert sent == ["POST", "GET"]


async def test_an_outage_holds_writes_back_and_one_renewal_frees_them_all(store, leader):
    store.is_down = True
    await leader.assure()
    store.now += 3600
    with pytest.raises(TimeoutError):
        await leader.assure()
    store.is_down, store.calls = False, 0
    await asyncio.gather(*(leader.assure() for _ in range(100)))
    assert store.calls == 1


async def test_a_renewal_that_is_answered_late_is_not_trusted(store, leader):
    store.now, store.calls, store.answer_seconds = 8, 0, [11]
    await leader.assure()
    assert store.calls == 2


async def test_a_deleted_lease_must_expire_too_and_its_term_goes_on(store, leader, standby):
    store.live = None
    assert not await standby.try_to_acquire()
    store.now += 11
    assert await standby.try_to_acquire()
    assert standby.term > leader.term


async def test_a_takeover_whose_answer_was_lost_is_not_waited_out(store, standby):
    store.now, store.loses_answers = 11, True
    with pytest.raises(TimeoutError):
        await standby.try_to_acquire()
    store.loses_answers = False
    assert await standby.try_to_acquire()
