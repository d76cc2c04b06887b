from dataclasses import dataclass

import pytest

from specrelease_api.names import COMPONENT_LABEL, REVISION_LABEL
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_operator.cluster import Kind
from tests.operator.stand_in import Cluster, bundle


@dataclass
class Watched(Cluster):
    def snapshot(self):
        metadata = {"generation": 1, "uid": "1", "annotations": dict(self.annotations)}
        parts = {
            Kind.DisableEvent: [{"spec": event.to_json()} for event in self.events],
            Kind.LogEntry: [{"spec": entry.to_json()} for entry in self.log],
            Kind.Pod: [self._stored(pod) for pod in self.pods.values()],
        }
        release = {"metadata": metadata, "spec": self.spec}
        return Snapshot("team", "chat", release, self.status, parts)

    @staticmethod
    def _stored(pod):
        labels = {COMPONENT_LABEL: "runtime", REVISION_LABEL: pod.revision}
        status = {"conditions": [{"type": "Ready", "status": str(pod.ready)}]}
        return {"metadata": {"name": pod.name, "labels": labels}, "status": status}


@pytest.fixture
def serving():
    cluster = Watched()
    cluster.promote(bundle(1))
    return cluster


@pytest.fixture
def canary(serving):
    serving.apply(bundle(2))
    return serving
