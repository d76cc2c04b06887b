from dataclasses import dataclass, field, replace

import pytest

from specrelease_api.control import Report
from specrelease_api.ladder import Rung
from specrelease_api.status import Phase
from specrelease_operator.world import Pod
from tests.operator.stand_in import Cluster, bundle

REMOTE = bundle(proposer={"method": "draft", "model": "org/draft", "placement": "remote"})


@dataclass
class WithDrafters(Cluster):
    drafters: dict = field(default_factory=dict)
    drafters_start: bool = True

    def world(self):
        return replace(super().world(), drafters=tuple(self.drafters.values()))

    def step(self):
        deaf, self.deaf_pods = self.deaf_pods, self.deaf_pods | self.drafters.keys()
        plan, self.deaf_pods = super().step(), deaf
        for name, pod in list(self.drafters.items()):
            if name in plan.desired.evictions or not plan.desired.drafter_replicas.get(
                pod.revision
            ):
                del self.drafters[name]
            elif name not in deaf:
                report = pod.report.replace(rung=plan.desired.directives[name].rung)
                self.drafters[name] = replace(pod, report=report)
        for revision, count in plan.desired.drafter_replicas.items() if self.drafters_start else ():
            for _ in range(count - sum(it.revision == revision for it in self.drafters.values())):
                name = f"drafter-{next(self._numbers)}"
                report = Report(release_id="", boot_id=name, rung=Rung.UNLOADED)
                pod = Pod(name, revision, self.now, True, True, report=report, address=name)
                self.drafters[name] = pod
        return plan

    def rungs(self):
        return [{it.report.rung for it in pods.values()} for pods in (self.pods, self.drafters)]


@pytest.fixture
def remote():
    cluster = WithDrafters()
    cluster.promote(REMOTE, replicas=4, drafter={"replicas": 2})
    assert cluster.status.phase is Phase.PROMOTED
    return cluster


def test_pods_are_dealt_out_among_the_drafters_with_the_others_as_spares(remote):
    told = [remote.plan.desired.directives[pod].drafters for pod in remote.pods]
    one, other = remote.drafters
    orders = sorted([it.host for it in drafters.addresses] for drafters in told)
    assert orders == sorted([[one, other], [other, one]] * 2)
    assert remote.rungs() == [{Rung.ENABLED}, {Rung.TARGET_ONLY}]


def test_no_pod_certifies_or_climbs_until_a_drafter_serves():
    cluster = WithDrafters(drafters_start=False)
    assert "no drafter" in cluster.apply(REMOTE).message
    assert cluster.rungs() == [{Rung.UNLOADED}, set()] and not cluster.receipts
    cluster.drafters_start = True
    assert cluster.settle().phase is Phase.CANARY


def test_drafters_go_down_after_their_pods_and_come_back(remote):
    remote.deaf_pods = {next(iter(remote.pods))}
    remote.apply(maxState="PROPOSER_QUIESCED")
    assert remote.rungs()[1] == {Rung.TARGET_ONLY}
    remote.deaf_pods = set()
    remote.settle()
    assert remote.rungs() == [{Rung.PROPOSER_QUIESCED}] * 2
    remote.apply(maxState="UNLOADED")
    assert remote.rungs() == [{Rung.UNLOADED}, set()]
    assert remote.events[-1].state_after is Rung.UNLOADED
    remote.apply(maxState="ENABLED")
    assert remote.rungs() == [{Rung.ENABLED}, {Rung.TARGET_ONLY}]


def test_a_rung_is_not_recorded_until_a_deaf_drafter_has_been_deleted(remote):
    remote.deaf_pods = {deaf := next(iter(remote.drafters))}
    remote.apply(maxState="PROPOSER_QUIESCED")
    assert remote.events[-1].state_after is Rung.TARGET_ONLY
    remote.wait(61)
    assert deaf not in remote.drafters
    assert remote.events[-1].state_after is Rung.PROPOSER_QUIESCED


def test_a_revision_that_has_been_replaced_keeps_no_drafter(remote):
    remote.promote(bundle(2))
    remote.settle()
    assert not remote.drafters
    assert all(it.drafters is None for it in remote.plan.desired.directives.values())
