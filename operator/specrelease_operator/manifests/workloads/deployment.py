"""A replica that is one pod."""

from collections.abc import Iterable
from datetime import datetime

from specrelease_api.bundle import Bundle
from specrelease_api.release import ReleaseSpec
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind
from specrelease_operator.cluster.conditions import condition_of, explain
from specrelease_operator.manifests.workloads.interface import Failure


class Deployments:
    kind = Kind.Deployment
    template_label = "pod-template-hash"

    def suits(self, sealed: Bundle) -> bool:
        return True

    def spec(
        self, pod: Json, labels: Json, sealed: Bundle, replicas: int, release: ReleaseSpec
    ) -> Json:
        rollout = release.rollout
        pace = {"maxSurge": rollout.max_surge, "maxUnavailable": rollout.max_unavailable}
        return {
            "replicas": replicas,
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": labels},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
            "template": pod,
        }

    def annotations(self, pod: Json) -> Json:
        return {}

    def templates(self, stored: Json) -> list[tuple[Json, int]]:
        return [(stored["spec"]["template"], 1)]

    def awaited(self, stored: Json, pods: list[Json]) -> list[str]:
        return []  # It has a condition for that.

    def failure(self, stored: Json, complaints: Iterable[str]) -> Failure | None:
        if not (failure := condition_of(stored, "ReplicaFailure")):
            return None
        since = datetime.fromisoformat(failure["lastTransitionTime"])
        return explain(failure["reason"], failure.get("message")), since

    def least_size(self, stored: Json, pods: list[Json], wanted: int) -> int:
        return wanted  # It takes unready pods first.
