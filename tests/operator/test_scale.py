"""What each release costs, in counts that must not grow with the number of releases."""

import asyncio
import gc
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from unittest import mock

import pytest

from specrelease_api.control import HEARTBEAT_SECONDS, Meter, Report
from specrelease_api.holds import Hold
from specrelease_api.ladder import Rung
from specrelease_api.log_entry import LogEntrySpec
from specrelease_api.status import ReleaseStatus
from specrelease_cli.on_call import holds
from specrelease_operator import reconciler
from specrelease_operator.act import actor, outbox
from specrelease_operator.cluster import Kind
from specrelease_operator.manifests import receipts
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.observe.lister import Lister
from specrelease_operator.observe.mirror import Mirror
from specrelease_operator.observe.objects import Objects, Reader
from tests.links import CHART, OURS
from tests.operator.decide.test_evidence import RECEIPT
from tests.operator.observe.test_lister import Listed, ask
from tests.operator.stand_in import Cluster, bundle

METADATA = {"namespace": "a", "name": "chat", "uid": "1", "resourceVersion": "1"}
RELEASE = {"metadata": METADATA | {"managedFields": [{}]}, "spec": {}}


def test_a_receipt_is_digested_once_however_many_releases_take_turns(monkeypatch):
    stored = Manifests(RELEASE, None, OURS, CHART).receipt("key", RECEIPT)
    stored["metadata"]["resourceVersion"] = "1"
    monkeypatch.setattr(receipts, "digest_of", digest := mock.Mock(wraps=receipts.digest_of))
    reader = Reader(mock.Mock(), "chat", None)
    reader.hear(Kind.ConfigMap, stored)
    assert reader.last_known(RELEASE).receipts() == (("key", RECEIPT),)
    digest.reset_mock()
    for number in range(300):
        receipts.kept_receipts(f"r{number}", [stored | {"data": {"receipt.json": "{}"}}], set())
    assert reader.last_known(RELEASE).receipts() == (("key", RECEIPT),) and not digest.called

    stored["metadata"]["resourceVersion"], stored["data"]["key"] = "2", "altered"
    reader.hear(Kind.ConfigMap, stored)
    assert not reader.last_known(RELEASE).receipts()


def test_what_is_mirrored_gives_the_collector_nothing_to_walk():
    mirror = Mirror()
    mirror.take({"metadata": METADATA, "spec": {"containers": [{"env": [{}]}]}})
    assert not any(map(gc.is_tracked, vars(mirror).values()))


async def test_releases_that_are_applied_one_after_another_share_their_lists():
    lister, namespace, asked = Lister(), Listed(), []
    namespace.may_answer.set()
    for number in range(20):
        asked.append(ask(lister, namespace, f"r{number}"))
        for _ in range(5):  # Long enough for an answer.
            await asyncio.sleep(0)
    await asyncio.gather(*asked)
    assert namespace.requests <= 3


@pytest.mark.parametrize("rung", [Rung.ENABLED, Rung.TARGET_ONLY, Rung.UNLOADED])
def test_a_stop_makes_no_pod_report_more_often(rung):
    report = Report(release_id="r", boot_id="b", rung=rung)
    in_canary = report.replace(meter=Meter(trial="t"))
    assert report.heartbeat_seconds == 4 and in_canary.heartbeat_seconds == HEARTBEAT_SECONDS


class Passes:
    """Of a release whose plan changes nothing but what it is told to."""

    def __init__(self):
        cluster = Cluster()
        cluster.promote(bundle())
        self.plan, self.status, self.writes = cluster.step(), cluster.status, Counter()
        self.outbox = outbox.Outbox(self, mock.Mock())
        self.name = "a"

    async def create(self, manifest):
        self.writes[manifest["kind"]] += 1

    async def replace(self, release, _):
        assert "managedFields" not in release["metadata"]
        self.writes["status"] += 1
        self.status = ReleaseStatus.model_validate(release["status"])
        return release

    async def run(self, *, logs=False, is_settled=False, **options):
        status, plan = self.status, self.plan
        if logs:
            entry = LogEntrySpec(event="Held", message="", time=datetime.now(UTC), revision="r")
            entries = (*status.ledger.unwritten, entry)
            status = status.replace(ledger=status.ledger.replace(unwritten=entries))
        plan = replace(
            plan,
            state=replace(plan.state, world=replace(plan.state.world, status=self.status)),
            desired=replace(plan.desired, directives={}),
            summary=replace(plan.summary, status=status, is_settled=is_settled),
        )
        self.writes.clear()
        objects, lease = Objects(RELEASE, [], [], {}), mock.AsyncMock()
        with mock.patch.object(actor.Workloads, "converge", return_value=[]):
            await actor.Actor(plan, objects, None, self, None, lease, self.outbox).finish(**options)
        return dict(self.writes)


async def test_written_entries_get_a_write_of_their_own_only_once_nothing_else_comes(monkeypatch):
    passes = Passes()
    for _ in range(2):
        assert await passes.run(logs=True) == {"status": 1, "LogEntry": 1}
        assert await passes.run() == await passes.run() == {}
        assert len(passes.status.ledger.unwritten) == 1
    assert await passes.run(is_settled=True) == {"status": 1}
    await passes.run(logs=True)
    monkeypatch.setattr(outbox, "_LINGER_SECONDS", 0)
    assert await passes.run() == {"status": 1} and not passes.status.ledger.unwritten


async def test_a_log_that_is_deferred_waits_in_status():
    passes = Passes()
    assert await passes.run(logs=True, defers_log=True) == {"status": 1}
    assert await passes.run(is_settled=True) == {"LogEntry": 1}


@pytest.mark.parametrize("is_crowded", [False, True])
async def test_a_holds_log_gives_way_once_and_only_while_others_queue(monkeypatch, is_crowded):
    cluster = Cluster()
    cluster.promote(bundle())
    shared = mock.MagicMock(turns=asyncio.Semaphore(0 if is_crowded else 1))
    shared.holds.on.return_value = (Hold(name="ClusterHold/a", type="Stop"),)
    loop = reconciler.Reconciler(shared, mock.Mock(), "chat")
    loop.task.cancel()
    loop._links_for, loop._carry_out = mock.Mock(), mock.AsyncMock(return_value=cluster.step())
    monkeypatch.setattr(reconciler, "observe", lambda *_: cluster.world())
    monkeypatch.setattr(reconciler, "RELEASES", mock.Mock())
    loop.take_holds()
    pauses = [await loop._reconcile(Objects(RELEASE, [], [], {})) for _ in range(2)]
    deferred = [it.kwargs["defers_log"] for it in loop._carry_out.call_args_list]
    assert deferred == [is_crowded, False] and (pauses[0] == 0) == is_crowded


async def test_a_stop_of_many_is_awaited_by_a_few_of_them_and_not_by_listing_all(monkeypatch):
    monkeypatch.setattr(holds, "_POLL_SECONDS", 0)
    monkeypatch.setattr(holds, "_TELL_SECONDS", 3600)
    asked = Counter()

    def release(name):
        status = {"message": "stopped"} if asked.total() > 100 else {}
        return {"metadata": {"namespace": "a", "name": name}, "status": status}

    async def each(_):
        asked["lists"] += 1
        for number in range(200):
            yield release(f"r{number}")

    async def get(_, name):
        asked["gets"] += 1
        return release(name)

    cluster = mock.Mock(each=each, get=get)
    cluster.beside.return_value = cluster
    heard = await holds._hear(cluster, holds.Reach(None, True), lambda it: bool(it.message), 3600)
    assert len(heard) == 200 and asked["lists"] == 2 and asked["gets"] < 150
