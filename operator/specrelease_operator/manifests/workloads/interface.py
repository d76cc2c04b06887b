"""All that the operator asks of a kind of workload.

Whatever the kind, a replica has one pod that serves and is directed, and the decision sees only it.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Protocol

from specrelease_api.bundle import Bundle
from specrelease_api.release import ReleaseSpec
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind

Failure = tuple[str, datetime]
"""Why pods are not made, and since when."""


class Workload(Protocol):
    kind: Kind
    template_label: str
    """By which its controller tells the pods of one template from those of another."""

    def suits(self, sealed: Bundle) -> bool: ...

    def spec(
        self, pod: Json, labels: Json, sealed: Bundle, replicas: int, release: ReleaseSpec
    ) -> Json:
        """`pod` is the template of the one that serves, and `labels` select it."""

    def annotations(self, pod: Json) -> Json: ...

    def templates(self, stored: Json) -> list[tuple[Json, int]]:
        """Each with its pods in one replica. The first is of the one that serves."""

    def awaited(self, stored: Json, pods: list[Json]) -> list[str]:
        """The names of the objects whose Events say why pods are missing."""

    def failure(self, stored: Json, complaints: Iterable[str]) -> Failure | None:
        """`complaints` are what those Events say."""

    def least_size(self, stored: Json, pods: list[Json], wanted: int) -> int:
        """The size to shrink to, so that as many ready replicas are left as `wanted` can hold."""
