import asyncio
from unittest import mock

import aiohttp
import pytest

from specrelease_api.ladder import Rung
from specrelease_api.names import REVISION_LABEL, ROLLBACK, RUNTIME_CONTAINER
from specrelease_operator import links, reconciler
from specrelease_operator.cluster import ClusterError, Kind
from specrelease_operator.reconciler import Reconciler, Reconcilers, _count_failure
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.state import PodState
from tests.links import KEY, control_port
from tests.operator.observe.test_snapshot import pod
from tests.operator.stand_in import Cluster, bundle
from tests.runtime.pods import free_ports


@pytest.mark.parametrize(
    ("error", "level"),
    [
        (TimeoutError(), "WARNING"),
        (ClusterError(429, "too many requests"), "WARNING"),
        (ClusterError(504, "timeout"), "WARNING"),
        (ClusterError(500, "failed to create typed patch object"), "ERROR"),
        (ClusterError(403, "forbidden"), "ERROR"),
        (KeyError("status"), "ERROR"),
    ],
)
def test_an_outage_is_a_warning_and_anything_else_has_its_traceback(caplog, error, level):
    _count_failure(error)
    (record,) = caplog.records
    assert (record.levelname, bool(record.exc_info)) == (level, level == "ERROR")


async def test_the_operators_own_write_of_status_does_not_wake_it():
    loop = Reconciler(mock.MagicMock(), mock.Mock(), "chat")
    loop.task.cancel()

    async def wakes(metadata, **status):
        loop.woken.clear()
        release = {"metadata": {"uid": "1"} | metadata, "spec": {}, "status": {"uid": "1"} | status}
        await loop.hear(release, is_gone=False)
        return loop.woken.is_set()

    assert await wakes({"generation": 1, "resourceVersion": "1"})
    assert not await wakes({"generation": 1, "resourceVersion": "2"}, message="news")
    assert await wakes({"generation": 2})
    assert await wakes({"generation": 2}, uid="a backup's")
    assert await wakes({"generation": 2, "annotations": {"a": "b"}}, uid="a backup's")


@pytest.mark.parametrize("broken", ["a list", "the Holds", "the decision"])
async def test_a_rollback_reaches_the_pods_whatever_else_fails(monkeypatch, broken):
    cluster, obeyed, (port,) = Cluster(), asyncio.Queue(), free_ports(1)
    revision, identity = cluster.promote(bundle()), cluster.status.release_id
    metadata = {"namespace": "a", "name": "chat", "uid": cluster.uid, "generation": 1}
    release = {"metadata": metadata, "spec": cluster.spec, "status": cluster.status.to_json()}
    stored = pod(RUNTIME_CONTAINER, "Running")
    stored["metadata"]["labels"][REVISION_LABEL] = revision
    stored["metadata"]["resourceVersion"] = "1"

    forbidden = ClusterError(403, "forbidden")

    async def find(_, kind, name):
        if broken == "a list" and kind is Kind.Job:
            raise forbidden
        return [stored] * (kind is Kind.Pod), 1

    monkeypatch.setattr(links, "CONTROL_PORT", port)
    monkeypatch.setattr(reconciler, "decide", mock.Mock(side_effect=KeyError))
    state = PodState(identity, Disables(None))
    state.confirm(state.report.replace(rung=Rung.ENABLED))
    server = control_port(port, state, obeyed.put_nowait, KEY.grant(release, []))
    async with server, aiohttp.ClientSession() as session, asyncio.timeout(60):
        shared = mock.MagicMock(session=session, key=KEY, lister=mock.Mock(find=find))
        shared.lease.term = 1
        shared.holds.know = mock.AsyncMock(side_effect=forbidden if broken == "the Holds" else None)
        loop = Reconciler(shared, mock.Mock(get=mock.AsyncMock(return_value=release)), "chat")
        metadata["annotations"] = {ROLLBACK: "target-only"}
        await loop.hear(release, is_gone=False)
        assert (await obeyed.get()).rung is Rung.TARGET_ONLY
        loop.task.cancel()
        await asyncio.wait([loop.task])


async def test_what_was_deleted_while_a_watch_was_down_is_forgotten(monkeypatch):
    monkeypatch.setattr(reconciler, "_RELIST_SECONDS", 0)
    lister = mock.Mock(find=mock.AsyncMock(return_value=([], 1)))
    shared = Reconcilers(*[mock.MagicMock()] * 7, lister=lister)
    loop = shared.running["a", "chat"] = Reconciler(shared, mock.Mock(), "chat")
    loop.task.cancel()
    await loop.reader.catch_up()
    lister.find.reset_mock()
    for _ in range(3):
        shared.hear_of_gap(Kind.Pod)
    await asyncio.wait_for(loop.woken.wait(), 60)
    await loop.reader.catch_up()
    assert [it.args[1] for it in lister.find.await_args_list] == [Kind.Pod]


async def test_a_release_that_is_made_again_while_it_is_found_gone_keeps_its_loop():
    shared = mock.MagicMock(lister=mock.Mock(find=mock.AsyncMock(return_value=([], 1))))
    shared.holds.know = mock.AsyncMock()
    loop = Reconciler(shared, mock.Mock(), "chat")
    loop.task.cancel()
    loop.stop_pods = asyncio.Event().wait  # Its old pods are slow to answer.
    release = {"metadata": {"uid": "2"}, "spec": {}}
    hearing = []

    async def read():
        hearing.append(asyncio.create_task(loop.hear(release, is_gone=False)))
        await asyncio.sleep(0)

    loop.reader.read = read
    assert await loop._take_turn() == 0
    hearing[0].cancel()
